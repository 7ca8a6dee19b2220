"""Clipping each tensor to its own moving average (AdaGC)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import arguments
from ..core.gradients import clip_factor
from ..core.sharding import Norms
from ..engine.framework import pl
from ..engine.layouts import check_whole_parameters
from ..engine.step import StepRecord
from .adaptive import AdaptiveClipper, State


class AdaGC(AdaptiveClipper):
    """Clip each tensor's gradient to a little above the moving average of its own clipped norm.

    The average starts from the tensor's smallest non-zero norm in warm-up, or else from its first after that.
    It rests while the tensor has no gradient, or only zeros. Logs the same keys as ``GradClip``.

    Args:
        relative_limit: The limit, as a multiple of the average (λ).
        beta: The share of the old average that each step keeps.
        warmup_steps: The finite steps that are clipped globally instead.
        warmup_max_norm: The global limit in warm-up.
    """

    def __init__(
        self,
        relative_limit: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int = 100,
        warmup_max_norm: float = 1.0,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.relative_limit = arguments.number("relative_limit", relative_limit, at_least=1)
        self.beta = arguments.number("beta", beta, at_least=0, below=1)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=0)
        self.warmup_max_norm = arguments.number("warmup_max_norm", warmup_max_norm, above=0)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        check_whole_parameters(trainer, "AdaGC")

    def fit_state(self, state: State, step: StepRecord) -> State:
        unset = torch.zeros_like(step.edited.present)
        average = state.get("average", unset)
        if len(average) != len(unset):  # a new group comes last, unless ranks list tensors of their own
            appended = len(average) < len(unset) and len(unset) == len(step.layout.parameters)
            average = torch.cat([average, unset[len(average) :]]) if appended else unset
        return {"count": state.get("count", unset.new_zeros(())), "average": average}

    def advance(self, state: State, measured: Norms) -> tuple[Tensor, State]:
        norms = measured.per_tensor[2.0]
        warm = state["count"] >= self.warmup_steps
        average = state["average"].where(state["average"] > 0, norms)
        own = (self.relative_limit * average / norms).where(norms > 0, 1.0).clamp_max(1.0)
        factors = own.where(warm, clip_factor(measured.total(), self.warmup_max_norm))
        clipped = factors * norms
        moved = average.lerp(clipped, 1 - self.beta).where(norms > 0, average)
        smallest = average.minimum(clipped).where(norms > 0, average)
        return factors, {"count": state["count"] + 1, "average": moved.where(warm, smallest)}
