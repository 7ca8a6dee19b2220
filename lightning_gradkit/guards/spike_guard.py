"""Skipping steps that are far outside recent history."""

import math
from collections.abc import Sequence
from pathlib import Path

from ..core import arguments
from ..engine.step import StepRecord
from .watch import Watch


class SpikeGuard(Watch):
    """Skip a step whose gradient norm or loss is far above the recent ones, on all ranks together.

    The limits come from running medians of the steps that were taken. Without a ``NonFiniteGuard`` beside it,
    it also skips non-finite steps. Logs the same keys as ``NonFiniteGuard``.

    Args:
        z_threshold: How many robust standard deviations above the median a spike lies, at the least.
        warmup_steps: The steps that it only learns from.
        patience: After this many spikes within three times as many steps, it takes them as the new level.
        restore_buffers: Undo what a skipped batch did to buffers such as BatchNorm's.
        save_batches: True or a folder, to save the first five offending batches.
        locate: Run a non-finite batch again to name the first module at fault.
    """

    def __init__(
        self,
        z_threshold: float = 6.0,
        warmup_steps: int = 25,
        patience: int = 25,
        *,
        restore_buffers: bool = True,
        save_batches: bool | str | Path = False,
        locate: bool = False,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        shared = optimizers, log_every_n_steps, rank_local
        super().__init__(z_threshold, warmup_steps, patience, *shared, restore_buffers, save_batches, locate)
        self.joint = arguments.flag("joint", joint)
        self.reset()

    def judge(self, step: StepRecord) -> bool:
        vetoed, self._was_spike = super().judge(step), False
        if not step.finite:
            return vetoed
        detector, (norm, loss) = self.detector(step.optimizer_index), self.sample(step)
        findings = []
        if self.is_norm_spike(step, norm):
            findings.append(f"The gradient norm is {norm:.3g}, against a usual {detector.usual_norm:.3g}.")
        if self.is_loss_spike(step, loss):
            findings.append(f"The loss is {loss:.3g}, against a usual {detector.usual_loss:.3g}.")
        if not findings:
            return False
        self._was_spike = True
        levels = {"usual_norm": detector.usual_norm, "usual_loss": detector.usual_loss}
        usual = {name: level for name, level in levels.items() if not math.isnan(level)}
        if detector.tolerate(norm, loss):
            kind, action = "new_level", f"After {self.patience} skipped steps, this is taken as the new level."
        else:
            kind, action = "spike", "The step was skipped."
        self.flag(step, kind, " ".join([*findings, action]), None, **usual)
        return kind == "spike"

    def observe(self, step: StepRecord) -> None:
        if not self._was_spike and step.healthy:
            self.detector(step.optimizer_index).learn(*self.sample(step))
