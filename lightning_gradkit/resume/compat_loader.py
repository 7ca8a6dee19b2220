"""Every access to a private part of torch's DataLoader that resuming makes, each with its reason."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..core.requirements import require
from .worker_streams import WorkerProbe


def check(feature: str) -> None:
    loader = DataLoader([0], generator=torch.Generator())  # type: ignore[arg-type,var-annotated]
    require(feature, loader, "_get_iterator", "_iterator", "_index_sampler", "_auto_collation")
    require(feature, iter(loader), "_next_index", "_next_data", "_num_yielded", "_index_sampler")
    require(feature, torch.utils.data.dataloader, "_MultiProcessingDataLoaderIter._shutdown_workers")
    require(feature, torch.empty(0, device="cpu"), "_version")


def is_standard(loader: Any) -> bool:
    """Whether the loader iterates as torch's or torchdata's does. Any other is treated as a black box."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), name).__module__.startswith(("torch.utils.data.", "torchdata.stateful_"))
        for name in ("__iter__", "_get_iterator")
    )


def is_litdata(loader: Any) -> bool:
    return any(kind.__name__ == "StreamingDataLoader" and "litdata" in kind.__module__ for kind in type(loader).mro())


def load_own_state(loader: Any, state: Any) -> None:
    if is_litdata(loader):
        # Its dataset takes the epoch from a loaded state only inside the workers, and would save a stale one.
        loader.dataset.reset_state_dict()
        loader.dataset.set_epoch(state["current_epoch"])
    loader.load_state_dict(state)


def begin_next_pass(loader: Any) -> None:
    """litdata resumes again at each ``iter()`` until a pass has run dry, and Lightning stops just short of that."""
    if is_litdata(loader):
        loader.restore = False


def has_live_workers(loader: Any) -> bool:
    """Persistent workers that are running: ``iter()`` then draws no seed for them."""
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def drop_iterator(loader: Any) -> None:
    """Make the next ``iter()`` start new workers. Nothing public stops persistent ones."""
    if isinstance(loader, DataLoader) and loader._iterator is not None:
        getattr(loader._iterator, "_shutdown_workers", lambda: None)()
        loader._iterator = None


def skip_indices(iterator: Any, count: int) -> bool:
    """Move a single-process iterator on without loading. False if the sampler runs out."""
    try:
        for _ in range(count):
            iterator._next_index()
            iterator._num_yielded += 1
    except StopIteration:
        return False
    return True


class _LateSampler:
    """A new multi-process iterator asks for the sampler's iterator twice, and uses the second."""

    def __init__(self, sampler: Any, start: Callable[[Any], Iterator]) -> None:
        self._sampler = sampler
        self._start = start
        self._calls = 0

    def __iter__(self) -> Iterator:
        self._calls += 1
        return self._start(self._sampler) if self._calls == 2 else iter(self._sampler)


def start_workers(
    loader: Any,
    probe: WorkerProbe,
    receive: Callable[[Any], Any],
    start_sampler: Callable[[Any], Iterator] | None = None,
    skipped: int = 0,
) -> Iterator:
    """``iter(loader)`` with the probe in each worker, and every batch passed through ``receive``.

    The iterator sends out indices as it is built, so ``start_sampler`` is the only chance to skip some. The
    loader refuses new samplers through ``setattr``; it gets its own attributes back at once.
    """
    sampler = loader._index_sampler
    stand_ins: dict[str, Any] = {"worker_init_fn": probe.start, "collate_fn": probe.collate}
    if start_sampler is not None:
        name = "batch_sampler" if loader._auto_collation else "sampler"
        stand_ins[name] = _LateSampler(sampler, start_sampler)
    originals = {name: vars(loader)[name] for name in stand_ins}
    vars(loader).update(stand_ins)
    try:
        iterator: Any = iter(loader)
    finally:
        vars(loader).update(originals)
    iterator._index_sampler = sampler
    iterator._num_yielded += skipped
    if hasattr(iterator, "_sampler_iter_yielded"):  # torchdata's own count
        iterator._sampler_iter_yielded += skipped
    # On the iterator, because others may read from a persistent one. Weak, or its workers would linger.
    next_data = weakref.WeakMethod(iterator._next_data)
    iterator._next_data = lambda: receive(next_data()())  # type: ignore[misc]
    return iterator
