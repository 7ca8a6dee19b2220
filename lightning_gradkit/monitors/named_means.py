"""Weighted means of named scalars, where each rank may see other names."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ..core.devices import read_scalars, upload, wide_dtype

_FOLD_EVERY = 64
_Key = tuple[str, torch.device]


class Totals(NamedTuple):
    """The state of a ``FiniteMean``, on the host."""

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

    def plus(self, other: "Totals") -> "Totals":
        return Totals(
            self.total + other.total,
            self.weight + other.weight,
            self.nonfinite + other.nonfinite,
            max(self.largest, other.largest),
        )

    def with_value(self, value: float, weight: float) -> "Totals":
        total, earlier_weight, nonfinite, largest = self
        if not math.isfinite(value):
            return Totals(total, earlier_weight, nonfinite + 1, largest)
        return Totals(total + value * weight, earlier_weight + weight, nonfinite, max(largest, value))

    def divided(self, copies: int) -> "Totals":
        return Totals(self.total / copies, self.weight / copies, self.nonfinite / copies, self.largest)


_NO_VALUES = Totals()


def merge(parts: Iterable[Mapping[str, Totals]]) -> dict[str, Totals]:
    merged: dict[str, Totals] = {}
    for part in parts:
        for name, totals in part.items():
            merged[name] = merged.get(name, Totals()).plus(totals)
    return merged


class FiniteMean(Metric):
    """Like ``MeanMetric``, which waits for the device at each update and lets infinities in.

    It does not sync: that would hang as soon as one rank has a name that another lacks.
    """

    full_state_update = False
    total: Tensor
    weight: Tensor
    nonfinite: Tensor
    largest: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__(sync_on_compute=False)
        for name, start in Totals()._asdict().items():
            default = torch.full((), start, dtype=wide_dtype(device), device=device)
            self.add_state(name, default, dist_reduce_fx="max" if name == "largest" else "sum")

    def update(self, values: Tensor, weights: Tensor) -> None:
        finite = values.isfinite()
        self.total = self.total + (values * weights).where(finite, 0).sum()
        self.weight = self.weight + weights.where(finite, 0).sum()
        self.nonfinite = self.nonfinite + (~finite).sum()
        self.largest = self.largest.maximum(values.where(finite, -math.inf).amax())

    def compute(self) -> Tensor:
        return self.total / self.weight


class NamedMeans:
    """Python numbers are summed at once. Tensors wait in short lists, so that ``add`` launches no kernel."""

    def __init__(self, start: Mapping[str, Totals] | None = None) -> None:
        self._numbers = dict(start or {})
        self._metrics: dict[_Key, FiniteMean] = {}
        self._waiting: dict[_Key, list[tuple[Any, float]]] = defaultdict(list)

    def add(self, name: str, value: Tensor | float, weight: float = 1.0) -> None:
        """``value`` is a scalar that nobody changes afterwards."""
        if not isinstance(value, Tensor):
            self._numbers[name] = self._numbers.get(name, _NO_VALUES).with_value(value, weight)
            return
        key = (name, value.device)
        self._waiting[key].append((value, weight))
        if len(self._waiting[key]) >= _FOLD_EVERY:
            self._fold(key)

    def read(self) -> dict[str, Totals]:
        """This rank's totals since the last ``clear``, in one transfer."""
        for key in list(self._waiting):
            self._fold(key)
        used = [(name, metric) for (name, _), metric in self._metrics.items() if metric.update_called]
        values = iter(read_scalars([getattr(metric, field) for _, metric in used for field in Totals._fields]))
        return merge([self._numbers, *({name: Totals(*(next(values) for _ in Totals._fields))} for name, _ in used)])

    def clear(self) -> None:
        self._numbers = {}
        self._waiting.clear()
        for metric in self._metrics.values():
            metric.reset()

    def pop(self) -> dict[str, Totals]:
        totals = self.read()
        self.clear()
        return totals

    def _fold(self, key: _Key) -> None:
        values, weights = zip(*self._waiting.pop(key), strict=True)
        _, device = key
        dtype = wide_dtype(device)
        if key not in self._metrics:
            self._metrics[key] = FiniteMean(device)
        self._metrics[key].update(torch.stack(values).to(dtype), upload(weights, dtype, device))
