"""Compares a resumed run with the fingerprints in its checkpoint, and puts back what hooks changed a second time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.compat import local_shard, reshard
from ..core.names import short_list, without_wrappers
from ..core.sample import is_readable
from ..engine.compat import is_sharded
from ..engine.framework import pl
from ..engine.incidents import log
from ..engine.pickling import is_ours
from . import weights
from .callbacks import copy_of, foreign_callbacks, overrides, tensors_in
from .compat_loops import call_hook
from .streams import States, Streams
from .weights import checksums

_OPTIONS_NAMED = 3


class SelfCheck:
    """Hooks such as ``on_fit_start`` and ``on_train_start`` run again after the checkpoint is loaded.

    Args:
        trainer: The Trainer that has just loaded the model from ``checkpoint``.
        checkpoint: Its tensors are held, not copied, until ``put_back``.
        own: This rank's fingerprints.
        first: Rank 0's, which describe the checkpoint's tensors.
    """

    def __init__(self, trainer: Any, checkpoint: dict[str, Any], own: dict, first: dict) -> None:
        self._trainer = trainer
        self._own = own
        self._first = first
        self._weight_edit = own["edit"]  # what a hook did to the weights after the last update, as an EMA does
        self._weight_edit_is_undone = False
        self._problems: list[str] = []
        self._weights = _loaded_weights(trainer, checkpoint)
        self._optimizer_states = checkpoint.get("optimizer_states")
        self._callback_states = checkpoint["callbacks"]
        self._precision_state = checkpoint.get(type(trainer.precision_plugin).__qualname__)

    def put_back(self, validates_again: bool) -> None:
        """Call it after the start-up hooks, and before loader workers fork and inherit the checkpoint."""
        reshard(self._trainer.strategy.model)  # after a validation, FSDP shows gathered weights
        self._weight_edit_is_undone = bool(self._weight_edit) and not validates_again and self._has_training_weights()
        restored = []
        if not self._weight_edit_is_undone:
            restored += self._put_back_weights()
            if restored:
                self._put_back_modes()
                self._put_back_precision()
            restored += self._put_back_optimizers() + self._put_back_callbacks()
        if self._weight_edit and validates_again:
            self._swap_average_out()
        if restored and self._trainer.is_global_zero:
            log.info("gradkit: %s changed after the checkpoint was loaded, and got put back.", short_list(restored))
        self._weights = {}
        self._optimizer_states = None
        self._callback_states = {}
        self._precision_state = None

    def differences(self) -> list[str]:
        """Call it when the run should stand exactly where the checkpoint was taken."""
        trainer = self._trainer
        problems = list(self._problems)
        if moved := self._own.get("moved_by_validation"):
            problems.append(f"the validation that is made again had already changed {short_list(moved)}")
        if keys := self._differing_optimizer_keys():
            problems.append(f"the optimizer's state differs from the stopped run's in {short_list(keys)}")
        if self._weight_edit_is_undone:
            return problems
        names = _differing(self._own["parameters"], checksums(weights.parameters(trainer)))
        # DDP overwrites the other ranks' buffers before each step.
        if trainer.is_global_zero or not getattr(trainer.strategy.model, "broadcast_buffers", False):
            names += _differing(self._own["buffers"], checksums(weights.buffers(trainer)))
        if names:
            problems.append(f"the weights differ from the stopped run's in {short_list(names)}")
        return problems + self._changed_options()[:_OPTIONS_NAMED]

    def at_first_batch(self) -> list[str]:
        """By now, whoever swapped an average in has had the chance to swap it out."""
        if not self._weight_edit or not self._weight_edit["is_temporary"]:
            return []
        reshard(self._trainer.strategy.model)
        if self._has_training_weights():
            return []
        names = ", ".join(self._weight_edit["names"])
        return [
            f"the checkpoint holds other values of {names} than the last update left, as "
            "when an average is swapped in, and training goes on from those (save at the end of a training "
            "batch, as StepCheckpoint does)"
        ]

    def _has_training_weights(self) -> bool:
        edit = self._weight_edit
        name = edit["name"]
        now = weights.entries_of({name: weights.parameters(self._trainer).get(name)}).get(name, b"")
        if edit["needs_same_bits"]:
            return now == edit["trained"]
        # A schedule-free optimizer computes its way back, with rounding, in the unbroken run too.
        return _distance(now, edit["trained"]) < _distance(edit["saved"], edit["trained"]) / 2

    def _swap_average_out(self) -> None:
        """Lightning's WeightAveraging would take the average for the training weights in the new validation."""
        trainer = self._trainer
        for callback in foreign_callbacks(trainer):
            if isinstance(callback, getattr(pl.callbacks, "WeightAveraging", ())):  # from Lightning 2.6 on
                callback.on_validation_epoch_end(trainer, trainer.lightning_module)
                self._weight_edit_is_undone = self._has_training_weights()
                if self._weight_edit_is_undone:
                    return
                callback.on_validation_epoch_end(trainer, trainer.lightning_module)

    @torch.no_grad()
    def _put_back_weights(self) -> list[str]:
        """Only with tensors that the fingerprints vouch for. All entries are compared, not just the sampled."""
        live = weights.with_buffers(self._trainer)
        own = self._own["parameters"] | self._own["buffers"]
        first = self._first["parameters"] | self._first["buffers"]
        found = checksums(live)
        restored = []
        for name, checksum in checksums(self._weights).items():
            if name not in found or checksum not in (own.get(name), first.get(name)):
                continue
            if checksum != own.get(name) and found[name] == own.get(name):
                continue  # a hook has loaded this rank's own values
            target = local_shard(live[name])
            values = self._weights[name].to(target)
            if values.shape == target.shape and not target.is_inference() and not torch.equal(values, target):
                target.copy_(values)
                restored.append(name)
        return restored

    def _put_back_modes(self) -> None:
        """A schedule-free optimizer's flag says which of two sets of weights the model holds."""
        for index, optimizer in enumerate(self._trainer.optimizers):
            for number, group in enumerate(optimizer.param_groups):
                for key in group:
                    if isinstance(saved := self._own["options"].get(f"{index}/{number}/{key}"), bool):
                        group[key] = saved

    def _put_back_precision(self) -> None:
        """Master weights may have followed the hook's edit."""
        if self._precision_state and not is_sharded(self._trainer):
            self._trainer.precision_plugin.load_state_dict(self._precision_state)

    def _put_back_optimizers(self) -> list[str]:
        """Their state, and not their options: a hook that sets the rate is how people change it on a resume."""
        optimizers = self._trainer.optimizers
        # A sharding strategy loads with collectives, and the ranks may not agree that it is needed.
        if is_sharded(self._trainer) or not self._optimizer_states or not self._differing_optimizer_keys():
            return []
        for optimizer, state in zip(optimizers, self._optimizer_states, strict=False):
            sizes = [len(group["params"]) for group in optimizer.param_groups]
            if sizes != [len(group["params"]) for group in state.get("param_groups", ())]:
                continue
            groups = [dict(group) for group in optimizer.param_groups]
            optimizer.load_state_dict(state)
            for group, options in zip(optimizer.param_groups, groups, strict=True):
                group.update(options)
        return [] if self._differing_optimizer_keys() else ["the optimizer's state"]

    def _put_back_callbacks(self) -> list[str]:
        """An average that a callback keeps, or its copy of the training weights."""
        restored = []
        for callback in foreign_callbacks(self._trainer):
            saved = self._callback_states.get(callback.state_key)
            if not tensors_in(saved) or not _tensors_differ(saved, now := callback.state_dict()):
                continue
            callback.load_state_dict(copy_of(saved, like=now))
            name = f"the state of {type(callback).__name__}"
            if _tensors_differ(saved, callback.state_dict()):
                self._problems.append(f"{name} differs from the stopped run's")
            else:
                restored.append(name)
        return restored

    def _differing_optimizer_keys(self) -> list[str]:
        names = _differing(self._own["optimizers"], weights.optimizer_checksums(self._trainer))
        return list(dict.fromkeys(name.rpartition("/")[2] for name in names))

    def _changed_options(self) -> list[str]:
        then = self._own["options"]
        now = weights.optimizer_options(self._trainer)
        changes = [
            f"the optimizer's {name.rpartition('/')[2]} changed from {then[name]} to {now[name]}"
            for name in then
            if name in now and repr(then[name]) != repr(now[name])
        ]
        return list(dict.fromkeys(changes))


def _loaded_weights(trainer: pl.Trainer, checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """The checkpoint's own tensors, which in ``64-true`` have digits that Lightning drops as it loads them.

    Where it has none that fit, as with shards, a copy of what was loaded.
    """
    # Lightning's WeightAveraging keeps the training weights under the first key.
    stored = checkpoint.get("current_model_state") or checkpoint.get("state_dict") or {}
    loaded = {without_wrappers(name): each for name, each in stored.items() if is_readable(each)}
    for name, tensor in weights.with_buffers(trainer).items():
        live = local_shard(tensor)
        if not is_readable(live):
            continue
        fits = name in loaded and loaded[name].shape == live.shape
        if is_sharded(trainer) or (not fits and live.requires_grad):
            loaded[name] = live.detach().to("cpu", copy=True)
    return loaded


def _differing(expected: Mapping[str, int], found: Mapping[str, int]) -> list[str]:
    return [name for name in expected if found.get(name) != expected[name]]


def _tensors_differ(saved: Any, live: Any) -> bool:
    """Where both have a tensor of one shape."""
    counterparts = tensors_in(live)
    for path, tensor in tensors_in(saved).items():
        other: Any = counterparts.get(path)
        if is_readable(tensor) and is_readable(other) and tensor.shape == other.shape:
            ours = tensor.detach().to(other)
            if not ((ours == other) | (ours.isnan() & other.isnan())).all():
                return True
    return False


def _distance(first: bytes, second: bytes) -> float:
    if len(first) != len(second):
        return float("inf")
    return float(np.linalg.norm(np.frombuffer(first) - np.frombuffer(second)))


def start_epoch_again(trainer: Any, streams: States) -> None:
    """Hooks set up an epoch (a dataset's epoch, frozen layers, loss weights), and that is not saved."""
    owners = [*filter(_needs_the_call, trainer.callbacks), trainer.lightning_module]
    overriding = [each for each in owners if overrides(each, "on_train_epoch_start")]
    suspects = [each for each in overriding if not isinstance(each, pl.callbacks.ProgressBar)]
    with _saved_state_kept(trainer, suspects) if suspects else nullcontext():
        Streams().write(streams)
        for owner in owners:
            call_hook(trainer, owner, "on_train_epoch_start")


def _needs_the_call(callback: pl.Callback) -> bool:
    # The first would log the epoch's rate twice, and the others would search again.
    once = (pl.callbacks.LearningRateMonitor, pl.callbacks.BatchSizeFinder, pl.callbacks.LearningRateFinder)
    if isinstance(callback, once):
        return False
    return isinstance(callback, pl.callbacks.ProgressBar) or not is_ours(type(callback))


def _local_weights(trainer: pl.Trainer) -> dict[str, Tensor]:
    return {name: local_shard(tensor).detach() for name, tensor in weights.with_buffers(trainer).items()}


@contextmanager
def _saved_state_kept(trainer: pl.Trainer, suspects: list[Any]) -> Iterator[None]:
    """Undo what a repeated hook does to anything in the checkpoint, which holds its first call's effect."""
    values = {name: tensor.to("cpu", copy=True) for name, tensor in _local_weights(trainer).items()}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    options = [copy_of({key: value for key, value in group.items() if key != "params"}) for group in groups]
    # Not the moments' values, which are large: the check that follows names one that was changed in place.
    tables = [getattr(optimizer, "state", {}) for optimizer in trainer.optimizers]
    entries = [{key: dict(each) for key, each in table.items() if isinstance(each, dict)} for table in tables]
    callbacks = [each for each in suspects if each is not trainer.lightning_module]
    owners = [*callbacks, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    states = [copy_of(owner.state_dict()) for owner in owners]
    yield
    for name, tensor in _local_weights(trainer).items():
        if name in values and tensor.shape == values[name].shape:
            tensor.copy_(values[name])
    for group, saved in zip(groups, options, strict=True):
        group.update(saved)
    for optimizer, saved in zip(trainer.optimizers, entries, strict=False):
        for key, entry in saved.items():
            optimizer.state.setdefault(key, {}).update(entry)
    for owner, state in zip(owners, states, strict=True):
        if state:
            owner.load_state_dict(state)
