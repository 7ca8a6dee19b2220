"""Running sums that stay on the device between two rows of metrics."""

import math
from typing import Any

import torch
from torch import Tensor

from .devices import beside, is_host, to_host, wide_dtype

FOLD_EVERY = 64


class Window:
    """Mean, maximum and count, entry by entry, of tensors of one shape. Non-finite entries are left out.

    ``add`` launches no kernel: values wait in a short list and are folded together. The caller must not
    change a tensor after adding it.
    """

    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._totals: Tensor | None = None  # rows: sum, count, maximum

    def __bool__(self) -> bool:
        return bool(self._waiting) or self._totals is not None

    def add(self, value: Tensor) -> None:
        if self._waiting and self._waiting[0].device != value.device:
            self._fold()
        self._waiting.append(value)
        if len(self._waiting) >= FOLD_EVERY:
            self._fold()

    def pop(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return (mean, maximum, count) and start again. Entries that saw no finite value are NaN."""
        self._fold()
        assert self._totals is not None, "an empty window has no values"
        total, count, maximum = self._totals
        self._totals = None
        return total / count, maximum.where(count > 0, math.nan), count

    def state_dict(self) -> dict[str, Any]:
        self._fold()
        return {"totals": to_host(self._totals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = []
        self._totals = state["totals"]

    def add_rows(self, values: Tensor) -> None:
        """Add several values at once, stacked along dimension 0."""
        self._fold()
        values = values.detach().to(wide_dtype(values.device))
        finite = values.isfinite()
        maximum = values.where(finite, -math.inf).amax(0)
        self._add_totals(values.where(finite, 0), finite.sum(0, dtype=values.dtype), maximum)

    def absorb(self, other: "Window") -> None:
        """Take over the other's values, and leave it empty."""
        other._fold()
        if other._totals is not None:
            self._fold()
            total, count, maximum = other._totals
            other._totals = None
            self._add_totals(total[None], count, maximum)

    def _add_totals(self, sums: Tensor, count: Tensor, maximum: Tensor) -> None:
        if self._totals is not None:
            earlier = beside(self._totals, sums)
            sums = torch.cat([earlier[:1], sums])
            count = count + earlier[1]
            maximum = maximum.maximum(earlier[2])
        # cumsum adds in order, so a checkpoint, which folds early, does not change the rounding. On CUDA, older
        # releases of torch refuse it under Trainer(deterministic=True).
        total = sums.cumsum(0)[-1] if is_host(sums.device) else sums.sum(0)
        self._totals = torch.stack([total, count, maximum])

    def _fold(self) -> None:
        if self._waiting:
            values = torch.stack(self._waiting)
            self._waiting = []
            self.add_rows(values)
