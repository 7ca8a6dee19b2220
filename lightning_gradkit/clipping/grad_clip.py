"""Clipping by the global norm."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core import arguments
from ..core.gradients import clip_factor
from ..engine.gradient_callback import GradientCallback
from ..engine.step import GradientStep


class GradClip(GradientCallback):
    """Scale the stepping optimizer's gradients so that their global norm is at most ``max_norm``.

    It runs after accumulation and unscaling. Non-finite gradients are counted and left as they are: add
    ``NonFiniteGuard`` to skip them. Logs ``grad/norm``, ``grad/norm_max``, ``grad/norm_clipped``,
    ``grad/clip_rate``, ``grad/nonfinite`` and ``grad/skipped``.

    Args:
        max_norm: The largest norm that reaches the optimizer.
        norm_type: Any p above 0, or ``inf``.

    Example:
        >>> trainer = L.Trainer(callbacks=[gk.GradClip(1.0)])
    """

    clips = True
    norm_type: float

    def __init__(
        self,
        max_norm: float = 1.0,
        norm_type: float = 2.0,
        *,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local)
        self.max_norm = arguments.number("max_norm", max_norm, above=0, allow_inf=True)
        self.norm_type = arguments.norm_order(norm_type)

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({} if self.max_norm == 1 else {"max_norm": self.max_norm})

    def propose(self, step: GradientStep) -> Tensor:
        return clip_factor(step.edited.total(self.norm_type), self.max_norm)
