"""Resuming's accesses to private parts of loaders, FSDP and gradients, each with its reason."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..core.compat import fsdp1_handles
from ..core.reachable import places
from ..core.requirements import require
from ..engine.exact_weights import digit_keeper
from ..engine.framework import pl
from .streams import NOT_THE_USERS, WorkerProbe

_STREAM_DEPTH = 32  # each map, filter or shuffle wraps the step before it


def check(feature: str, module: pl.LightningModule) -> None:
    require(feature, module, "_param_requires_grad_state", "_non_persistent_buffers_set", "_on_before_batch_transfer")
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


def hugging_face_streams(loader: Any) -> list[Any]:
    """Their ``load_state_dict`` only keeps the state, which every later pass with the same epoch starts from."""
    held = (value for _, _, value in places(loader, NOT_THE_USERS))
    return [each for each in held if _is_hugging_faces(each, "IterableDataset")]


def has_shuffle_buffer(stream: Any) -> bool:
    """Its state leaves out the samples in the buffer, so a jump would lose them."""
    held = (value for _, _, value in places(stream, max_depth=_STREAM_DEPTH))
    return any(_is_hugging_faces(each, "BufferShuffledExamplesIterable") for each in held)


def _is_hugging_faces(value: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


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


def forget_loaded_state(loader: Any) -> None:
    """After a pass that jumped. The copies of a Hugging Face stream in running workers can only be replaced."""
    for stream in hugging_face_streams(loader):
        stream.load_state_dict(None)
        if has_live_workers(loader):
            drop_iterator(loader)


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


def trainable(module: pl.LightningModule) -> dict[str, bool]:
    """``toggle_optimizer`` freezes for a moment only, and keeps the true flags to itself."""
    toggled: dict[Any, bool] = module._param_requires_grad_state
    return {name: toggled.get(parameter, parameter.requires_grad) for name, parameter in module.named_parameters()}


def pending_gradients(trainer: pl.Trainer) -> dict[str, Any] | None:
    """The micro-batches so far, which under DDP only this rank knows. None if they are sharded.

    MasterWeightsPrecision keeps their sum aside in fp32.
    """
    named = dict(trainer.lightning_module.named_parameters())
    gradients = {name: parameter.grad for name, parameter in named.items() if parameter.grad is not None}
    sharded = (pl.strategies.FSDPStrategy, pl.strategies.DeepSpeedStrategy)
    if isinstance(trainer.strategy, sharded) or any(type(each) is not Tensor for each in gradients.values()):
        return None
    sums = {} if (keeper := digit_keeper(trainer)) is None else keeper.gradient_sums()
    aside = {name: sums[parameter] for name, parameter in named.items() if parameter in sums}
    return {"grad": {name: each for name, each in gradients.items() if name not in aside}, "aside": aside}


def restore_gradients(trainer: pl.Trainer, state: dict[str, Any]) -> None:
    named = dict(trainer.lightning_module.named_parameters())
    for name in state["grad"].keys() & named.keys():
        named[name].grad = state["grad"][name].to(named[name])
    if (keeper := digit_keeper(trainer)) is not None:
        # Release 0.2.0 left the latest micro-batch out of the sum, and saved it as the gradient.
        sums = {name: total + state["grad"].get(name, 0) for name, total in state.get("aside", {}).items()}
        keeper.restore_gradient_sums({named[name]: total for name, total in sums.items() if name in named})


def flat_shards(model: Any) -> dict[str, Tensor]:
    """What FSDP1 trains. The module's own parameters are views of these, or of gathered copies."""
    flat = [handle.flat_param for handle in fsdp1_handles(model)]
    shards = [getattr(each, "_local_shard", each) for each in flat]  # set lazily
    return {f"FSDP unit {number}": shard for number, shard in enumerate(shards)}


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Buffers with ``persistent=False``. Asking ``state_dict()`` would gather a sharded model."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, child in module.named_modules()
        for name in child._non_persistent_buffers_set
    }
