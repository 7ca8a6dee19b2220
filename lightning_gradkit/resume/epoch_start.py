"""Calls ``on_train_epoch_start`` a second time, without a second effect on what the checkpoint holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..core.compat import local_shard
from ..engine.framework import pl
from . import training_state
from .compat_loops import call_hook
from .others import copy_of, is_ours, overrides
from .random_streams import States, Streams


def start_epoch_again(trainer: Any, streams: States) -> None:
    """Hooks set up an epoch (a dataset's epoch, frozen layers, loss weights), and that is not saved."""
    callbacks = list(filter(_needs_the_call, trainer.callbacks))
    with _saved_state_kept(trainer, callbacks):
        Streams().write(streams)
        for owner in (*callbacks, trainer.lightning_module):
            call_hook(trainer, owner, "on_train_epoch_start")


def _needs_the_call(callback: pl.Callback) -> bool:
    if isinstance(callback, pl.callbacks.LearningRateMonitor):  # it would log the epoch's rate twice
        return False
    return isinstance(callback, pl.callbacks.ProgressBar) or not is_ours(callback)


def _may_change_state(owner: Any) -> bool:
    return overrides(owner, "on_train_epoch_start") and not isinstance(owner, pl.callbacks.ProgressBar)


def _weights(trainer: pl.Trainer) -> dict[str, Tensor]:
    return {name: local_shard(tensor).detach() for name, tensor in training_state.weights(trainer).items()}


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
