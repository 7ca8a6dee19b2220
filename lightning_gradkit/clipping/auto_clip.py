"""Clipping to a percentile of the norms so far (Seetharaman et al. 2020)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import arguments
from ..core.gradients import clip_factor
from ..core.sharding import Norms
from ..engine.step import StepRecord
from .adaptive import AdaptiveClipper, State


class AutoClip(AdaptiveClipper):
    """Add the norm to the history, then clip to a percentile of it. Logs the same keys as ``GradClip``.

    Args:
        percentile: From 0 to 100, interpolated linearly.
        history_size: How many of the latest norms count, up to a million.
    """

    def __init__(
        self,
        percentile: float = 10.0,
        history_size: int = 10_000,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.percentile = arguments.number("percentile", percentile, at_least=0, at_most=100)
        self.history_size = arguments.integer("history_size", history_size, at_most=1_000_000)

    def fit_state(self, state: State, step: StepRecord) -> State:
        # The host does not know whether this norm will count, so it makes room. NaN is an empty place.
        room = step.edited.present.new_full((1,), math.nan)
        return {"history": torch.cat([room, *state.values()])[-self.history_size :]}

    def advance(self, state: State, measured: Norms) -> tuple[Tensor, State]:
        norm = measured.total()
        history = torch.cat([state["history"][1:], norm[None]])
        history = history.where(history > 0, math.nan)  # version 0.1 also kept zeros
        return clip_factor(norm, _quantile(history, self.percentile / 100)), {"history": history}


def _quantile(values: Tensor, share: float) -> Tensor:
    """``nanquantile`` in the values' own dtype. That of torch 2.16 takes float64, which a device may lack."""
    last = (~values.isnan()).sum().sub(1).clamp_min(0)
    place = last.to(values.dtype) * share
    neighbours = torch.stack([place.floor(), place.ceil()]).long()
    below, above = values.sort().values.index_select(0, neighbours)  # NaN sorts last
    return below.lerp(above, place.frac())
