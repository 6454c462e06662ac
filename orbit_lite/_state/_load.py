"""Loading saved state into a graph: check everything first, and put back what a refusal undid."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from orbit_lite import _nest
from orbit_lite._context import logger
from orbit_lite._state._graph import Group, Source, pair, slots_of
from orbit_lite._state._slots import EXTRA, MISSING, Misfits, Slot, Undo, copy_leaf
from orbit_lite.errors import InvalidTypeError, StateMismatchError

_MISFITS_SHOWN = 8
_PARTIAL_HINT = "Use a new directory, or restore(path, partial=True) to skip what does not fit."


class InMemory:
    """A state dict as a source."""

    is_value = True

    def __init__(self, state: Any) -> None:
        self._state = state

    @functools.cached_property
    def children(self) -> Mapping[Any, Source] | None:
        branch = _nest.split(self._state)
        if branch is None:
            return None
        return dict(zip(branch.keys, map(InMemory, branch.children), strict=True))

    def read(self, like: Any) -> Any:
        return _nest.map_leaves(functools.partial(copy_leaf, False), self._state)


def load(
    graph: Group,
    source: Source,
    origin: str,
    *,
    partial: bool = False,
    hint: str = _PARTIAL_HINT,
    hold: Callable[[Slot], Undo] = lambda slot: slot.hold(),
    redirect: Callable[[Slot, Source], Source | None] = lambda slot, source: source,
    before_writing: Callable[[], None] = lambda: None,
) -> dict[str, str]:
    """Loads `source`, and returns the paths that a partial load skipped, each with the reason."""
    pairing = pair(graph, source)
    misfits: Misfits = dict.fromkeys(pairing.missing, MISSING)
    misfits.update(dict.fromkeys(pairing.extra, EXTRA))
    plans = {}
    for slot, sources in pairing.matches.items():
        (path, first), *others = sources
        chosen = redirect(slot, first)
        if chosen is None:
            continue
        state = _fitted_state(slot, [(path, chosen), *others], origin, misfits)
        if state is not _NOTHING:
            plans[slot] = state
    before_writing()
    if misfits and not partial:
        raise StateMismatchError(_explain(misfits, origin, hint))

    undos: list[Undo] = []
    try:
        for slot in [slot for slot in plans if slot.may_refuse]:
            undos.append(hold(slot))
            try:
                slot.write(plans[slot])
            except MemoryError:
                raise
            except Exception as error:
                path = pairing.matches[slot][0][0]
                misfits[path] = f"the object refused it ({type(error).__name__}: {error})"
                if not partial:
                    raise StateMismatchError(_explain(misfits, origin, hint)) from error
                undos.pop()()
                del plans[slot]
        if partial:
            _require_some_match(graph, plans, misfits, origin)
    except BaseException:
        for undo in reversed(undos):
            undo()
        raise
    for slot, state in plans.items():
        if not slot.may_refuse:
            slot.write(state)

    if misfits:
        logger.warning("The partial restore from %s skipped:%s", origin, _listing(misfits, None))
    if pairing.fresh:
        names = ", ".join(map(_nest.format_path, pairing.fresh))
        logger.warning("%s has no state for these, which start afresh: %s", origin, names)
    return {_nest.format_path(path): reason for path, reason in misfits.items()}


_NOTHING = object()


def _fitted_state(
    slot: Slot, sources: list[tuple[_nest.Path, Source]], origin: str, misfits: Misfits
) -> Any:
    (path, source), *others = sources
    try:
        like = slot.read()
    except InvalidTypeError as error:
        where = _nest.format_path(path)
        raise InvalidTypeError(f"Cannot restore '{where}' from {origin}: {error}") from error
    saved = source.read(like)
    for other_path, other in others:
        if not _nest.equal(saved, other.read(like)):
            misfits[other_path] = (
                f"it is now the same object as '{_nest.format_path(path)}', but the two were "
                "saved with different values"
            )
    state = slot.fit(saved, path, misfits)
    return _NOTHING if state is None and not (saved is None and slot.may_refuse) else state


def _require_some_match(
    graph: Group, loaded: Mapping[Slot, Any], misfits: Misfits, origin: str
) -> None:
    wanted = [slot for slot in slots_of(graph) if not slot.incidental]
    if wanted and not any(slot in loaded for slot in wanted):
        raise StateMismatchError(
            f"The partial restore from {origin} matches nothing. Check the folder, and compare the "
            f"names with those that ol.checkpoint.load(path) gives.{_listing(misfits)}"
        )


def _listing(misfits: Misfits, most: int | None = _MISFITS_SHOWN) -> str:
    lines = [f"\n  '{_nest.format_path(path)}': {why}" for path, why in misfits.items()][:most]
    rest = len(misfits) - len(lines)
    return "".join(lines) + (f"\n  and {rest} more" if rest else "")


def _explain(misfits: Misfits, origin: str, hint: str) -> str:
    if len(misfits) > 1:
        return f"Cannot restore {len(misfits)} values from {origin}:{_listing(misfits)}\n{hint}"
    ((path, reason),) = misfits.items()
    return f"Cannot restore '{_nest.format_path(path)}' from {origin}: {reason}. {hint}"
