"""Getting the training weights back from whoever has swapped an average in for validation."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..core.compat import local_shard
from ..engine.coordinator import Coordinator, callbacks_of
from ..engine.framework import pl
from ..engine.member import Member
from . import compat_checkpoint

_SAMPLED_TENSORS = 8
_SAMPLED_VALUES = 64
_START_HOOKS = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_END_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_validation_model_train")
_NEVER_SWAP = (Coordinator, Member, pl.callbacks.Checkpoint, pl.callbacks.EarlyStopping, pl.callbacks.ProgressBar)


class TrainingWeights:
    """Made before a validation. It keeps a few of the weights' values, on their device."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        callbacks = [each for each in callbacks_of(trainer, pl.Callback) if not isinstance(each, _NEVER_SWAP)]
        self._suspects = [each for each in (*callbacks, trainer.lightning_module) if _acts_before_validation(each)]
        self._samples = self._sample() if self._suspects else []

    def put_back(self) -> None:
        """Call the suspects' hooks for a validation's end, but only until the weights are as they were."""
        for hook in _END_HOOKS:
            for suspect in self._suspects:
                if self._are_in_place():
                    return
                try:
                    compat_checkpoint.call_hook(self._trainer, suspect, hook)
                except Exception as error:  # noqa: BLE001 - it expects a whole validation, and must not cost the save
                    name = f"{type(suspect).__name__}.{hook}"
                    warnings.warn(f"{name} failed in a validation that was cut short: {error!r}", stacklevel=2)

    def _are_in_place(self) -> bool:
        now = self._sample()
        return len(now) == len(self._samples) and all(map(torch.equal, now, self._samples))

    def _sample(self) -> list[Tensor]:
        trained = [each for each in self._trainer.lightning_module.parameters() if each.requires_grad]
        rows = [local_shard(each.detach()).reshape(-1) for each in _spread(trained, _SAMPLED_TENSORS)]
        return [_spread(row, _SAMPLED_VALUES).clone() for row in rows]


def _spread(items: Any, count: int) -> Any:
    return items[:: max(1, len(items) // count)]


def _acts_before_validation(owner: Any) -> bool:
    base = pl.Callback if isinstance(owner, pl.Callback) else pl.LightningModule
    return any(getattr(type(owner), hook, None) is not getattr(base, hook, None) for hook in _START_HOOKS)
