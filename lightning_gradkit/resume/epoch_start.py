"""Calls ``on_train_epoch_start`` a second time, without a second effect on what the checkpoint holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..core.compat import local_shard
from ..engine.framework import pl
from . import training_state
from .compat_loops import Loops
from .others import copy_of, is_ours
from .random_streams import States, Streams


def start_epoch_again(loops: Loops, streams: States) -> None:
    """Hooks set up an epoch (a dataset's epoch, frozen layers, loss weights), and that is not saved."""
    trainer = loops.trainer
    callbacks = list(filter(_needs_the_call, trainer.callbacks))
    with _saved_state_kept(trainer, callbacks):
        Streams().write(streams)
        loops.start_epoch_again(callbacks)


def _needs_the_call(callback: pl.Callback) -> bool:
    if isinstance(callback, pl.callbacks.LearningRateMonitor):  # it would log the epoch's rate twice
        return False
    return isinstance(callback, pl.callbacks.ProgressBar) or not is_ours(callback)


def _may_change_state(owner: Any) -> bool:
    hook = getattr(owner.on_train_epoch_start, "__func__", None)
    idle = hook in (pl.Callback.on_train_epoch_start, pl.LightningModule.on_train_epoch_start)
    return not idle and not isinstance(owner, pl.callbacks.ProgressBar)


def _weights(trainer: pl.Trainer) -> dict[str, Tensor]:
    named = training_state.parameters(trainer) | training_state.buffers(trainer)
    return {name: local_shard(tensor).detach() for name, tensor in named.items()}


@contextmanager
def _saved_state_kept(trainer: pl.Trainer, callbacks: list[Any]) -> Iterator[None]:
    """Undo what a repeated hook does to anything in the checkpoint, which holds its first call's effect."""
    active = list(filter(_may_change_state, callbacks))
    if not active and not _may_change_state(trainer.lightning_module):
        yield
        return
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in _weights(trainer).items()}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    options = [copy_of({key: value for key, value in group.items() if key != "params"}) for group in groups]
    # Not the moments' values, which are large: the check that follows names one that was changed in place.
    tables = [getattr(optimizer, "state", {}) for optimizer in trainer.optimizers]
    entries = [{key: dict(each) for key, each in table.items() if isinstance(each, dict)} for table in tables]
    owners = [*active, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    states = [copy_of(owner.state_dict()) for owner in owners]
    yield
    for name, tensor in _weights(trainer).items():
        if name in weights and tensor.shape == weights[name].shape:
            tensor.copy_(weights[name])
    for group, saved in zip(groups, options, strict=True):
        group.update(saved)
    for optimizer, saved in zip(trainer.optimizers, entries, strict=False):
        for key, entry in saved.items():
            optimizer.state.setdefault(key, {}).update(entry)
    for owner, state in zip(owners, states, strict=True):
        if state:
            owner.load_state_dict(state)
