"""Clipping by the z-score of the norm (https://arxiv.org/abs/2504.02507)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import arguments
from ..core.gradients import clip_factor
from ..core.sharding import Norms
from ..engine.step import StepRecord
from .adaptive import AdaptiveClipper, State


class ZClip(AdaptiveClipper):
    """Clip a norm that lies far above the moving average: the further above, the closer to the average.

    Nothing is clipped in warm-up, so add ``GradClip`` for a fixed ceiling. Logs the same keys as ``GradClip``.

    Args:
        alpha: The share of the old mean and variance that each step keeps.
        z_threshold: How many standard deviations above the mean a norm may lie.
        warmup_steps: The finite steps that set the first mean and variance.
    """

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int = 25,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.alpha = arguments.number("alpha", alpha, above=0, below=1)
        self.z_threshold = arguments.number("z_threshold", z_threshold, above=0)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=2)  # one norm has no variance

    def fit_state(self, state: State, step: StepRecord) -> State:
        return state or dict.fromkeys(("count", "mean", "variance"), torch.zeros_like(step.edited.total()))

    def advance(self, state: State, measured: Norms) -> tuple[Tensor, State]:
        norm = measured.total()
        mean = state["mean"]
        variance = state["variance"]
        # A warm-up of nothing but zeros would clip to zero for ever, so it starts again.
        count = state["count"].where((mean > 0) | (state["count"] < self.warmup_steps), 0)
        warm = count >= self.warmup_steps
        deviation = variance.sqrt()
        z = (norm - mean) / (deviation + 1e-6)
        spike = warm & (z > self.z_threshold)
        clipped = (mean + self.z_threshold**2 * deviation / z).where(spike, norm)

        new_count = count + 1
        rate = new_count.reciprocal().masked_fill_(warm, 1 - self.alpha)
        new_mean = mean.lerp(clipped, rate)
        square = (clipped - new_mean) * (clipped - new_mean.where(warm, mean))  # Welford's form in warm-up
        following = {"count": new_count, "mean": new_mean, "variance": variance.lerp(square, rate)}
        return clip_factor(norm, clipped).where(spike, 1.0), following
