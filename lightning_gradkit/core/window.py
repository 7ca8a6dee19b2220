"""The running mean of the kit: sums that stay on the device between two rows of metrics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .devices import beside, read_lists, upload, wide_dtype
from .storable import storable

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
        total, count, maximum = self.totals()
        self._totals = None
        return total / count, maximum.where(count > 0, math.nan), count

    def totals(self) -> Tensor:
        """The sums, counts and maxima, stacked along dimension 0."""
        self._fold()
        assert self._totals is not None, "an empty window has no values"
        return self._totals

    def widen(self, length: int) -> None:
        """Go on with vectors of this length, whose added entries have seen no value yet."""
        if self and (added := length - self.totals().shape[1]):
            empty = self.totals().new_zeros(3, added)
            empty[2].fill_(-math.inf)
            self._totals = torch.cat([self.totals(), empty], dim=1)

    def state_dict(self) -> dict[str, Any]:
        self._fold()
        return {"totals": storable(self._totals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = []
        self._totals = state["totals"]

    def add_rows(self, values: Tensor) -> None:
        """Add several values at once, stacked along dimension 0."""
        self._fold()
        values = values.detach().to(wide_dtype(values.device))
        finite = values.abs() < math.inf  # half the operations of isfinite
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
        total = sums.cumsum(0)[-1] if sums.is_cpu else sums.sum(0)
        self._totals = torch.stack([total, count, maximum])

    def _fold(self) -> None:
        if self._waiting:
            values = torch.stack(self._waiting)
            self._waiting = []
            self.add_rows(values)


class Totals(NamedTuple):
    """The sums behind a weighted mean, on the host. Those of several ranks add up."""

    total: float = 0.0
    weight: float = 0.0
    nonfinite: float = 0.0
    largest: float = -math.inf

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else math.nan

    @property
    def maximum(self) -> float:
        return self.largest if self.weight else math.nan

    def plus(self, total: float, weight: float, nonfinite: float, largest: float) -> "Totals":
        return Totals(self.total + total, self.weight + weight, self.nonfinite + nonfinite, max(self.largest, largest))


def merge(parts: Iterable[Mapping[str, Sequence[float]]], copies: int = 1) -> dict[str, Totals]:
    """Add up totals by name, of which each was reported ``copies`` times."""
    merged: dict[str, Totals] = defaultdict(Totals)
    for part in parts:
        for name, (total, weight, nonfinite, largest) in part.items():
            merged[name] = merged[name].plus(total / copies, weight / copies, nonfinite / copies, largest)
    return dict(merged)


class NamedMeans:
    """Weighted means of scalars, under names that may differ from rank to rank.

    Values wait and are summed together, tensors in a ``Window``, so that ``add`` never waits for the device.
    """

    def __init__(self, start: Mapping[str, Sequence[float]] | None = None) -> None:
        self._numbers: dict[str, Totals] = defaultdict(Totals, merge([start or {}]))
        self._waiting: dict[tuple[str, torch.device], list[tuple[Tensor, float]]] = defaultdict(list)
        self._windows: dict[str, Window] = defaultdict(Window)
        self._unsummed: list[tuple[str, float, float]] = []

    def add(self, name: str, value: Tensor | float, weight: float = 1.0) -> None:
        """``value`` is a scalar that nobody changes afterwards."""
        if type(value) is not float and isinstance(value, Tensor):
            waiting = self._waiting[name, value.device]
            waiting.append((value, weight))
            if len(waiting) >= FOLD_EVERY:
                self._fold(name, value.device)
        else:
            self._unsummed.append((name, value, weight))
            if len(self._unsummed) >= FOLD_EVERY:
                self._sum_numbers()

    def _sum_numbers(self) -> None:
        for name, value, weight in self._unsummed:
            added = (value * weight, weight, 0, value) if math.isfinite(value) else (0, 0, 1, -math.inf)
            self._numbers[name] = self._numbers[name].plus(*added)
        self._unsummed = []

    def read(self) -> dict[str, list[float]]:
        """The fields of each name's ``Totals``, in one transfer."""
        self._sum_numbers()
        for key in list(self._waiting):
            self._fold(*key)
        lists = read_lists([window.totals() for window in self._windows.values()])
        from_device = {}
        for name, totals in zip(self._windows, lists, strict=True):
            _, total, weight, count, finite, _, _, _, largest, _, _, _ = totals
            from_device[name] = total, weight, count - finite, largest
        merged = merge([self._numbers, from_device])
        return {name: list(totals) for name, totals in merged.items()}

    def _fold(self, name: str, device: torch.device) -> None:
        scalars, factors = zip(*self._waiting.pop((name, device)), strict=True)
        values = torch.stack(scalars).to(wide_dtype(device))
        weights = upload(factors, values.dtype, device)
        columns = [values, values * weights, weights.where(values.isfinite(), 0), torch.ones_like(values)]
        self._windows[name].add_rows(torch.stack(columns, dim=1))
