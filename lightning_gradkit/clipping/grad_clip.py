"""Clipping to a fixed limit: of the global norm, or of each entry."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import arguments
from ..core.gradients import as_real, by_device_and_dtype, clip_factor
from ..engine.framework import pl
from ..engine.step import StepRecord
from .clipper import Clipper


class GradClip(Clipper):
    """Scale the stepping optimizer's gradients so that their global norm is at most ``max_norm``.

    It runs after accumulation and unscaling. Non-finite gradients are counted and left as they are: add
    ``NonFiniteGuard`` to skip them. Logs ``grad/norm``, ``grad/norm_max``, ``grad/norm_clipped``,
    ``grad/clip_rate``, ``grad/nonfinite`` and ``grad/skipped``.

    Args:
        max_norm: The largest norm that reaches the optimizer.
        norm_type: Any p above 0, or ``inf``.
        exclude: Names or patterns of modules and parameters that neither count towards the limit nor are clipped.
        yields_to_trainer: Only log if the Trainer or the module clips already, where otherwise it refuses.

    Example:
        >>> trainer = L.Trainer(callbacks=[gk.GradClip(1.0)])
    """

    norm_type: float

    def __init__(
        self,
        max_norm: float = 1.0,
        norm_type: float = 2.0,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
        yields_to_trainer: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.max_norm = arguments.number("max_norm", max_norm, above=0, allow_inf=True)
        self.norm_type = arguments.norm_order(norm_type)
        self.yields_to_trainer = arguments.flag("yields_to_trainer", yields_to_trainer)

    def kit_identity(self) -> dict[str, Any]:
        limit = {} if self.max_norm == 1 else {"max_norm": self.max_norm}
        return super().kit_identity() | limit | self._exclusion_identity()

    def kit_check_trainer(self, trainer: pl.Trainer) -> None:
        if self.yields_to_trainer:
            hook = type(trainer.lightning_module).configure_gradient_clipping
            self.kit_clips = not trainer.gradient_clip_val and hook is pl.LightningModule.configure_gradient_clipping
            self.kit_undo.callback(delattr, self, "kit_clips")
        super().kit_check_trainer(trainer)

    def propose(self, step: StepRecord) -> Tensor:
        if not self.exclude:
            return clip_factor(step.edited.total(self.norm_type), self.max_norm)
        norm = self._included_norms(step).total(self.norm_type)
        return self._on_included(step, clip_factor(norm, self.max_norm))


class ValueClip(Clipper):
    """Clamp every gradient entry to ``[-max_value, max_value]``, before any clipping by norm.

    A complex entry's two parts are clamped separately. As in torch, inf is clamped and NaN stays; both count
    in ``grad/nonfinite``. Logs the same keys as ``GradClip``.
    """

    kit_edits = True
    kit_edit_order = 1

    def __init__(
        self,
        max_value: float,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.max_value = arguments.number("max_value", max_value, above=0)

    def kit_identity(self) -> dict[str, Any]:
        return super().kit_identity() | {"max_value": self.max_value} | self._exclusion_identity()

    def edit(self, step: StepRecord) -> bool:
        gradients = step.gradients
        if self.exclude:
            excluded = self._excluded(step)
            gradients = [gradient for name, gradient in zip(step.names, gradients, strict=True) if name not in excluded]
        for group in by_device_and_dtype(as_real(gradients)):
            limit = min(self.max_value, torch.finfo(group[0].dtype).max)
            torch._foreach_clamp_min_(group, -limit)
            torch._foreach_clamp_max_(group, limit)
        return True
