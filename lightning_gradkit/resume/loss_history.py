"""The training loss of a whole run, in bounded space."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.devices import wide_dtype
from ..engine.collectives import has_ranks
from ..engine.framework import pl

_MAX_PENDING = 256


class LossHistory:
    """Means over ranks and over ``stride`` updates. The stride doubles whenever there are too many."""

    def __init__(self, max_points: int) -> None:
        self.max_points = max_points
        self.stride = 1
        self._points: dict[int, list[float]] = {}  # by (update - 1) // stride: last update, sum, count
        self._pending: list[tuple[int, Tensor | None]] = []

    def add(self, trainer: pl.Trainer, update: int, loss: Tensor | None) -> None:
        self._pending.append((update, loss))
        if len(self._pending) >= _MAX_PENDING:
            self.settle(trainer)

    def settle(self, trainer: pl.Trainer) -> None:
        """One collective and one host read for all pending losses. Call it on every rank."""
        if not self._pending:
            return
        pending, self._pending, device = self._pending, [], trainer.strategy.root_device
        missing = torch.full((), math.nan, dtype=wide_dtype(device), device=device)
        losses = torch.stack([missing if loss is None else loss.to(missing) for _, loss in pending])
        finite = losses.isfinite()
        table = torch.stack([losses.where(finite, 0), finite.to(losses)], dim=1)
        if has_ranks(trainer):
            torch.distributed.all_reduce(table)
        for (update, _), (total, count) in zip(pending, table.tolist(), strict=True):
            self._merge(update, total, count)
        while len(self._points) > self.max_points:
            self.stride *= 2
            points, self._points = self._points, {}
            for point in points.values():
                self._merge(*point)

    def _merge(self, update: float, total: float, count: float) -> None:
        point = self._points.setdefault((int(update) - 1) // self.stride, [0, 0.0, 0.0])
        point[:] = update, point[1] + total, point[2] + count

    def state_dict(self) -> dict[str, Any]:
        points = list(self._points.values())
        return {
            "stride": self.stride,
            "step": [int(update) for update, _, _ in points],
            "loss": [total / count if count else math.nan for _, total, count in points],
            "count": [int(count) for _, _, count in points],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stride, self._points, self._pending = state["stride"], {}, []
        for update, loss, count in zip(state["step"], state["loss"], state["count"], strict=True):
            self._merge(update, loss * count if count else 0.0, count)
