"""What is particular to PyTorch's DataLoader. Every function here passes other iterables by."""

import atexit
import contextlib
import functools
import signal
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from orbit_lite import _context

_with_workers: weakref.WeakSet[Any] = weakref.WeakSet()


def _torch_class(name: str) -> Any:
    return getattr(sys.modules.get("torch.utils.data"), name, ())


def _is_loader(value: Any) -> bool:
    return isinstance(value, _torch_class("DataLoader"))


def is_torch_data(value: Any) -> bool:
    return _is_loader(value) or isinstance(value, _torch_class("Dataset"))


def is_special_tensor(value: Any) -> bool:
    """Whether this is a tensor that has no NumPy form."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return bool(value.layout != torch.strided or value.is_nested or value.is_quantized)


def start(iterable: Any, pass_index: int) -> Iterator[Any]:
    """Returns the iterator of one pass."""
    if not _is_loader(iterable):
        return iter(iterable)  # type: ignore[no-any-return]
    batch_sampler = iterable.batch_sampler
    samplers = [iterable.sampler, batch_sampler, getattr(batch_sampler, "sampler", None)]
    for sampler in {id(sampler): sampler for sampler in samplers}.values():
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(pass_index)
    with _stop_signals_blocked():
        iterator: Iterator[Any] = iter(iterable)
    if iterable.num_workers:
        _with_workers.add(iterator)
        _stop_workers_at_exit()
    return iterator


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers inherit the mask, and so outlive a signal to the group while the run is saved."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _context.current().stop_signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@functools.cache
def _stop_workers_at_exit() -> None:
    # multiprocessing would send them SIGTERM, which they block, and then wait for ever.
    atexit.register(lambda: [iterator._shutdown_workers() for iterator in list(_with_workers)])


def warm_up(iterable: Any, pass_index: int) -> None:
    """Starts persistent workers. That draws a seed, which passes after the first do not."""
    is_plain = _is_loader(iterable) and not hasattr(iterable, "state_dict")
    if is_plain and pass_index and iterable.persistent_workers and iterable._iterator is None:
        start(iterable, pass_index)


def why_inexact(iterable: Any, pass_index: int) -> str | None:
    if not _is_loader(iterable) or not iterable.num_workers:
        return None
    if not getattr(iterable, "in_order", True):
        return "with in_order=False, a DataLoader's order depends on timing. Use in_order=True"
    if iterable.persistent_workers and pass_index:
        return (
            "the order is right, but the generators inside persistent DataLoader workers cannot be "
            "saved, so random augmentation differs. Use persistent_workers=False"
        )
    return None


def is_memoryless(iterable: Any) -> bool:
    """Whether a draw inside a pass serves the present batch alone, as in augmentation."""
    return (
        _is_loader(iterable)
        and not iterable.num_workers
        and not isinstance(iterable.dataset, _torch_class("IterableDataset"))
    )
