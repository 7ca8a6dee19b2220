"""Leaving the gradients to the project's own hooks, where the user has asked for no change."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.optim import Optimizer

from ..core.requirements import require
from ..core.sharding import Norms
from .framework import pl
from .patches import wrap
from .step import StepRecord


class SecondLook:
    """A project's hooks may mend a NaN, read ``p.grad`` unchecked, or expect a fused optimizer's scaled gradients.

    So for GradKit's own guard the pass at first only measures. If the norm is not finite, it runs again once the
    hooks and the Trainer's clip have had their turn.

    Attributes:
        may_wait: Whether those hooks are running, so that the pass can still run after them.
        first: The norms of a step that waits for that.
    """

    def __init__(self, run_pass: Callable[[pl.Trainer, Optimizer], None]) -> None:
        self.may_wait = False
        self.first: Norms | None = None
        self._run_pass = run_pass

    def install(self, trainer: pl.Trainer, undo: ExitStack) -> None:
        # No hook follows the module's own and the Trainer's clip.
        require("GradKit", trainer.precision_plugin, "_after_closure")
        wrap(undo, trainer.precision_plugin, "_after_closure", self._run_hooks)

    @property
    def is_waiting(self) -> bool:
        return self.may_wait and self.first is not None

    def postpones(self, step: StepRecord) -> bool:
        """Call it on a measured step. On the second look, a step that is still bad gets its first norms back."""
        is_finite = bool(step.before.total().isfinite())
        if self.may_wait and not is_finite:
            self.first = step.before
        elif self.first is not None and (step.scaler is not None or not is_finite):
            # A clip has spread the NaN to all layers since, and a scaler skips the step whatever was mended.
            step.before = self.first
            step.edited = self.first
        return self.is_waiting

    @torch.compiler.disable(recursive=False)
    def _run_hooks(self, original: Callable[..., None], model: pl.LightningModule, optimizer: Optimizer) -> None:
        try:
            self.may_wait = True
            original(model, optimizer)
            self.may_wait = False
            if self.first is not None:
                self._run_pass(model.trainer, optimizer)
        finally:
            self.may_wait = False
            self.first = None
