"""The training loss of a whole run, in bounded space."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..core.devices import read_scalars
from ..core.window import Totals
from ..engine.collectives import gather_objects, has_ranks
from ..engine.framework import pl

_MOST_POINTS = 2048
_MOST_UNREAD_LOSSES = 4096


@dataclass
class LossHistory:
    """Means over ranks and over ``stride`` updates. The stride doubles whenever there are too many."""

    stride: int = 1
    points: dict[int, tuple[int, Totals]] = field(default_factory=dict)  # by (update - 1) // stride, with the latest
    # This rank's losses, by the update that they lead to: first on their device, then read but not yet pooled.
    unread: list[tuple[int, Tensor | float]] = field(default_factory=list)
    unpooled: dict[int, Totals] = field(default_factory=dict)

    def add(self, update: int, loss: Tensor | None) -> None:
        self.unread.append((update, math.nan if loss is None else loss))
        if len(self.unread) >= _MOST_UNREAD_LOSSES:
            self._read()

    def pool(self, trainer: pl.Trainer, updates: int) -> None:
        """Pool the ranks' losses up to this many updates, in one read and one collective. Call it on every rank."""
        self._read()
        due = [(update, self.unpooled.pop(update)) for update in list(self.unpooled) if update <= updates]
        ranks = gather_objects(due) if has_ranks(trainer) else [due]
        self._extend(sorted(point for points in ranks for point in points))

    def with_own_losses(self) -> "LossHistory":
        """A copy that also has this rank's pending losses, for a checkpoint to which the other ranks may not come."""
        self._read()
        history = LossHistory(self.stride, dict(self.points))
        history._extend(sorted(self.unpooled.items()))
        return history

    def _read(self) -> None:
        losses = read_scalars([loss for _, loss in self.unread])
        for (update, _), loss in zip(self.unread, losses, strict=True):
            totals = self.unpooled.get(update, Totals())
            self.unpooled[update] = totals.plus(loss, 1, 0, loss) if math.isfinite(loss) else totals
        self.unread = []

    def _extend(self, points: list[tuple[int, Totals]]) -> None:
        for update, totals in points:
            place = (update - 1) // self.stride
            self.points[place] = update, (self.points[place][1].plus(*totals) if place in self.points else totals)
        if len(self.points) > _MOST_POINTS:
            points = list(self.points.values())
            self.stride *= 2
            self.points = {}
            self._extend(points)

    def state(self) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "step": [int(update) for update, _ in self.points.values()],
            "loss": [totals.mean for _, totals in self.points.values()],
            "count": [int(totals.weight) for _, totals in self.points.values()],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "LossHistory":
        history = cls(state["stride"])
        columns = zip(state["step"], state["loss"], state["count"], strict=True)
        history._extend([(update, Totals(loss * count if count else 0.0, count)) for update, loss, count in columns])
        return history
