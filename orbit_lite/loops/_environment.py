"""The Python values that a traced step can see, and that its program has therefore frozen.

They are the attributes that it reads on trainers and evaluators, the closures and globals of the
user's functions, and all that those reach. Each gets a fingerprint under its Python spelling.
"""

import collections
import contextlib
import dis
import functools
import math
import operator
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from orbit_lite import _arrays, _nest, _state
from orbit_lite._state._generators import generator_slot, global_slots
from orbit_lite._state._search import attributes_of, is_enterable, scratch_names
from orbit_lite.data import DatasetIterator
from orbit_lite.errors import FailedPreconditionError
from orbit_lite.metrics import _Metric
from orbit_lite.variable import Variable

# A larger array is compared by identity alone, since this is done before every loop.
_LARGEST_CHECKSUMMED = 2**20
_ABSENT = object()
_one_trace_at_a_time = threading.RLock()


class _Same:
    """Equal to another that holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class _Draws(NamedTuple):
    checksum: int


class Environment:
    def __init__(self, runner: Any) -> None:
        kinds = [
            kind for kind in type(runner).__mro__ if kind.__module__ not in ("abc", "builtins")
        ]
        self._packages = {_package(kind) for kind in kinds} - {"orbit_lite"} | {"__main__"}
        self._runner = runner
        # For each attribute that was read: its owner, and the fingerprints of what it reaches.
        self._roots: dict[tuple[int, str], tuple[Any, dict[str, Any]]] = {}

    def changed(self) -> str | None:
        """The name of something that is no longer as a trace saw it."""
        for (_, name), (owner, prints) in self._roots.items():
            now = self._prints(owner, name)
            if now != prints:
                return next(key for key in now | prints if now.get(key) != prints.get(key))
        return None

    def name_of(self, value: Any) -> str | None:
        prints = (item for _, prints in self._roots.values() for item in prints.items())
        return next((name for name, each in prints if each == _Same(value)), None)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Notes what the body reads, and raises if it changes any of it."""
        before: dict[int, tuple[Any, dict[str, Any]]] = {}
        thread, is_noting = threading.get_ident(), False

        def read(owner: Any, name: str) -> Any:
            nonlocal is_noting
            if not is_noting and threading.get_ident() == thread:
                is_noting = True
                try:
                    before.setdefault(id(owner), (owner, dict(vars(owner))))
                    self._note(owner, name)
                finally:
                    is_noting = False
            return object.__getattribute__(owner, name)

        before[id(self._runner)] = self._runner, dict(vars(self._runner))
        draws = {name: _draws(slot) for name, slot in global_slots().items()}
        with _one_trace_at_a_time:
            _state.Searchable.__getattribute__ = read  # type: ignore[method-assign]
            try:
                yield
            finally:
                del _state.Searchable.__getattribute__
        for name, slot in global_slots().items():
            if draws.get(name, _draws(slot)) != _draws(slot):
                raise _drawn(f"the global generator of {name}")
        for owner, attributes in before.values():
            for name, value in attributes_of(owner):
                if attributes.get(name, _ABSENT) is not value and not _is_cached(owner, name):
                    raise _changed(f"{self._spelling(owner)}.{name}")
        self._require_unchanged()

    def _note(self, owner: Any, name: str) -> None:
        for each in vars(owner) if name == "__dict__" else [name]:
            if (id(owner), each) not in self._roots and each not in scratch_names(type(owner)):
                self._roots[id(owner), each] = owner, self._prints(owner, each)

    def _require_unchanged(self) -> None:
        for (key, name), (owner, prints) in self._roots.items():
            now = self._prints(owner, name)
            # A new name alone is a cache being filled: a container that grew has a new length.
            for spelling, old in prints.items():
                if now.get(spelling, old) != old and not _is_cached(owner, name):
                    raise (_drawn if isinstance(old, _Draws) else _changed)(spelling)
            for spelling, new in now.items():
                framework = _arrays.of(new.value) if isinstance(new, _Same) else None
                if framework and not framework.is_concrete(new.value):
                    raise _changed(spelling)
            self._roots[key, name] = owner, now

    def _spelling(self, owner: Any) -> str:
        return "self" if owner is self._runner else type(owner).__name__

    def _prints(self, owner: Any, name: str) -> dict[str, Any]:
        namespaces = [vars(owner), *map(vars, type(owner).__mro__)]
        # Several, since a method may call the one that it overrides.
        values = [namespace[name] for namespace in namespaces if name in namespace]
        spelling = f"{self._spelling(owner)}.{name}"
        queue = collections.deque((spelling + "'" * i, value) for i, value in enumerate(values))
        prints: dict[str, Any] = {}
        seen: dict[int, Any] = {}
        while queue:
            spelling, value = queue.popleft()
            while spelling in prints:  # Two functions may have closures of one name.
                spelling += "'"
            prints[spelling] = _fingerprint(value)
            if type(value) not in _nest.SCALAR_TYPES and id(value) not in seen:
                seen[id(value)] = value
                queue.extend(self._reached(spelling, value))
        return prints

    def _reached(self, spelling: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, types.FunctionType):
            if _package(value) in self._packages:
                yield from _closure_and_globals(value)
            if wrapped := vars(value).get("__wrapped__"):
                yield spelling, wrapped
        elif isinstance(value, types.MethodType):
            yield from [(spelling, value.__func__), (f"{spelling}.__self__", value.__self__)]
        elif isinstance(value, property | staticmethod | classmethod):
            yield spelling, value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, functools.partial):
            yield from (
                (f"{spelling}.{n}", getattr(value, n)) for n in ("func", "args", "keywords")
            )
        elif isinstance(value, type | types.ModuleType):
            if _package(value) in self._packages and isinstance(value, type):
                members = vars(value).items()
                yield from ((f"{value.__name__}.{n}", v) for n, v in members if _is_own(n, v))
        elif isinstance(value, dict):
            if _state.digest_of_scalars(value) is None:
                yield from ((f"{spelling}[{key!r}]", item) for key, item in list(value.items()))
        elif isinstance(value, list | tuple | collections.deque):
            if _state.digest_of_scalars(value) is None:
                yield from ((f"{spelling}[{i}]", item) for i, item in enumerate(list(value)))
        elif is_enterable(value) and not _has_own_fingerprint(value):
            yield from ((f"{spelling}.{name}", item) for name, item in attributes_of(value))
            yield f"type({spelling})", type(value)


def _has_own_fingerprint(value: Any) -> bool:
    # A runner's attributes are noted one by one, as they are read.
    own = Variable | _Metric | DatasetIterator | _state.Searchable
    return isinstance(value, own) or generator_slot(value) is not None


def _is_own(name: str, value: Any) -> bool:
    return isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc"))


def _is_cached(owner: Any, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), functools.cached_property)


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _closure_and_globals(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not set yet.
            if name != "__class__":
                yield name, cell.cell_contents
    for name in _global_names(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return tuple(dict.fromkeys(names))


def _fingerprint(value: Any) -> Any:
    if type(value) in _nest.SCALAR_TYPES:
        return type(value), value if isinstance(value, int | str | bytes) else repr(value)
    if framework := _arrays.of(value):
        if framework.name == "jax" or math.prod(framework.shape(value)) > _LARGEST_CHECKSUMMED:
            return _Same(value)
        return framework.dtype_name(value), framework.shape(value), _arrays.checksum(value)
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if isinstance(value, dict | list | tuple | collections.deque):
        return type(value), len(value), _state.digest_of_scalars(value)
    if slot := generator_slot(value):
        return _draws(slot)
    if isinstance(value, DatasetIterator):
        return _Same(value), value._offset + value._consumed
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return _Same(value), frame and (frame.f_lasti, [*map(id, frame.f_locals.values())])
    if isinstance(value, Iterator):
        return _Same(value), operator.length_hint(value)
    return _Same(value)


def _draws(slot: _state.Slot) -> _Draws:
    leaves = (leaf for _, leaf in _nest.leaves(slot.read()))
    return _Draws(
        hash(tuple(each.tobytes() if hasattr(each, "shape") else each for each in leaves))
    )


def _drawn(generator: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"The compiled step draws from {generator}, so every step would get that same draw. Keep a "
        "jax.random key in a Variable and split it, or draw in the dataset's random_map."
    )


def _changed(spelling: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"The compiled step changes `{spelling.rstrip(chr(39))}`, but its Python runs only once, "
        "when it is traced. Keep the value in an ol.Variable or a metric, or change it in a hook."
    )
