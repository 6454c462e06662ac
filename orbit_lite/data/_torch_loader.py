"""What is particular to PyTorch's DataLoader. Every function here passes other iterables by."""

import atexit
import contextlib
import functools
import os
import signal
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from orbit_lite import _context, _extras

# Workers that block SIGTERM end only when asked through their queues. Held here, an iterator is
# never collected as part of a cycle, which would close those queues first.
_finalizers: dict[Any, Callable[[], Any]] = {}


def _torch_class(name: str) -> Any:
    return _extras.loaded_class("torch.utils.data", name)


def is_loader(value: Any) -> bool:
    return isinstance(value, _torch_class("DataLoader"))


def is_torch_data(value: Any) -> bool:
    return is_loader(value) or isinstance(value, _torch_class("Dataset"))


def start(iterable: Any, pass_index: int, reader: object) -> Iterator[Any]:
    """Returns the iterator of one pass."""
    if not is_loader(iterable):
        return iter(iterable)  # type: ignore[no-any-return]
    batch_sampler = iterable.batch_sampler
    samplers: list[Any] = [iterable.sampler, batch_sampler, getattr(batch_sampler, "sampler", None)]
    for sampler in {id(sampler): sampler for sampler in samplers}.values():
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(pass_index)
    if iterable.num_workers:
        _start_resource_tracker(iterable.multiprocessing_context)
    with _stop_signals_blocked():
        iterator: Iterator[Any] = iter(iterable)
    if iterable.num_workers and iterator not in _finalizers:
        owner = iterable if iterable.persistent_workers else reader
        _finalizers[iterator] = weakref.finalize(owner, _stop_workers, iterator, os.getpid())
        _stop_workers_at_exit()
    return iterator


def end(iterator: Any) -> None:
    """Stops the workers of a pass, unless they are to serve the next."""
    if any(iterator is known for known in list(_finalizers)) and not iterator._persistent_workers:
        _finalizers[iterator]()


def _stop_workers(iterator: Any, process: int) -> None:
    del _finalizers[iterator]
    if os.getpid() == process:
        iterator._shutdown_workers()


def _start_resource_tracker(context: Any) -> None:
    """Spawning starts it otherwise, and that unblocks the stop signals before the workers start."""
    import multiprocessing.resource_tracker

    if (context or multiprocessing).get_start_method() != "fork":
        multiprocessing.resource_tracker.ensure_running()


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
    atexit.register(lambda: [stop() for stop in list(_finalizers.values())])


def warm_up(iterable: Any, pass_index: int) -> None:
    """Starts persistent workers. That draws a seed, which passes after the first do not."""
    is_plain = is_loader(iterable) and not hasattr(iterable, "state_dict")
    if is_plain and pass_index and iterable.persistent_workers and iterable._iterator is None:
        start(iterable, pass_index, iterable)


def why_inexact(iterable: Any, pass_index: int) -> str | None:
    if not is_loader(iterable) or not iterable.num_workers:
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
        is_loader(iterable)
        and not iterable.num_workers
        and not isinstance(iterable.dataset, _torch_class("IterableDataset"))
    )
