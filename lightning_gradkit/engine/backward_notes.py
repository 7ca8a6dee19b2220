"""What the pass needs to know of the backward passes that fed a step."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..core import devices
from ..core.gradients import scale_
from ..core.optimizers import parameters_of
from . import compat
from .framework import pl, warn_on_rank_zero
from .step import StepRecord


def current_scale(trainer: pl.Trainer) -> Tensor | float:
    """The loss scale, or 1 without a scaler."""
    scaler = compat.active_scaler(trainer)
    scale = None if scaler is None else compat.loss_scale(scaler)
    return 1.0 if scale is None else devices.number_if_free(scale)


def has_gradients(trainer: pl.Trainer) -> bool:
    return any(p.grad is not None for optimizer in trainer.optimizers for p in parameters_of(optimizer))


def are_gradients_dropped(trainer: pl.Trainer) -> bool:
    """Whether nothing is left of earlier backward passes. Sharded parameters may show none while theirs add up."""
    strategy = trainer.strategy
    may_be_sharded = trainer.world_size > 1 and not isinstance(strategy, pl.strategies.DDPStrategy)
    return not (may_be_sharded or isinstance(strategy, pl.strategies.DeepSpeedStrategy) or has_gradients(trainer))


@dataclass
class BackwardNotes:
    loss_sum: Tensor | float = 0.0  # unscaled, and divided as Lightning divides for an accumulation
    count: int = 0
    scale: Tensor | float | None = None  # of this batch's latest backward
    ran_in_batch: bool = False
    used: bool = False  # a step has been made since the latest backward
    has_warned: bool = False
    weightless: tuple[int, ...] = ()  # the indices of the batches that add nothing, as they have no tokens

    def start_batch(self) -> None:
        self.scale = None
        self.ran_in_batch = False

    def add(self, trainer: pl.Trainer, loss: Tensor, weight: float, keep_loss: bool) -> None:
        if self.used:
            self.loss_sum = 0.0
            self.count = 0
            self.weightless = ()
        if not weight:
            self.weightless += (trainer.fit_loop.batch_idx,)
        self.ran_in_batch = True
        self.used = False
        if keep_loss or len(trainer.optimizers) > 1:
            self.scale = current_scale(trainer)
        if keep_loss and weight and loss.is_floating_point() and loss.numel():  # backward(gradient) takes any tensor
            own = self._unscaled(loss)
            own = own if weight == 1 else own * weight
            self.loss_sum = self.loss_sum + own if self.count else own
            self.count += 1

    def _unscaled(self, loss: Tensor) -> Tensor | float:
        is_plain = type(loss) is Tensor and loss.is_cpu and not loss.ndim
        scaled = loss.item() if is_plain else devices.number_if_free(compat.plain_scalar(loss))
        if isinstance(self.scale, Tensor):
            return scaled / self.scale
        if self.scale == 1:
            return scaled
        return scaled / self.scale if self.scale else math.nan

    def mend_changed_scale(self, step: StepRecord, may_write: bool) -> None:
        """Lightning updates the scale after each optimizer, and unscales the next one of that backward wrongly."""
        if not self.used or not (isinstance(self.scale, Tensor) or self.scale):
            return
        ratio = current_scale(step.trainer) / self.scale
        if may_write:
            scale_(step.gradients, ratio if isinstance(ratio, Tensor) else devices.host_scalar(ratio))
        elif not self.has_warned and len(step.trainer.optimizers) > 1 and step.gradients and ratio != 1:
            self.has_warned = True
            warn_on_rank_zero(
                f"The loss scale changed between two optimizers that share a backward, so the gradients of optimizer "
                f"{step.optimizer_index} are {1 / float(ratio):g} times their true size. Use "
                "plugins=[gk.SyncedMixedPrecision()], which keeps one scale for the batch."
            )

    def mean_loss(self, trainer: pl.Trainer, correction: float | None) -> Tensor | float | None:
        """``correction`` is that of weighted backward passes, which also allows for a short accumulation."""
        if not self.count:
            return None
        if correction is not None:
            return self.loss_sum * correction
        planned = trainer.accumulate_grad_batches
        is_short = trainer.lightning_module.automatic_optimization and self.count != planned
        return self.loss_sum * planned / self.count if is_short else self.loss_sum
