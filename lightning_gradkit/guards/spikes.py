"""Telling a step that is far outside recent history from an ordinary one."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import Any

_LEVEL_SPAN = 25  # short, so that the level follows a falling loss
_NOISE_SPAN = 128
_NORM_RATIO = 5.0
_LOSS_SHARE = 0.1
_WILD_DEVIATION = 0.6
_WARMUP_RATIO = 4.0


class _Series:
    """A running median, and how far recent values lay from it."""

    def __init__(self, values: Iterable[float] = (), offsets: Iterable[float] = ()) -> None:
        self.values, self.offsets = deque(values, _LEVEL_SPAN), deque(offsets, _NOISE_SPAN)
        self.level = median(self.values) if self.values else math.nan

    def add(self, value: float) -> None:
        if self.values:
            self.offsets.append(value - self.level)
        self.values.append(value)
        self.level = median(self.values)

    def noise(self, z: float) -> float:
        """``z`` robust standard deviations, and more while few values stand behind the estimate."""
        centre = median(self.offsets)
        deviation = 1.4826 * median(abs(offset - centre) for offset in self.offsets)
        return z * deviation * (1 + 10 / len(self.offsets))

    def recurring(self) -> float:
        """The height that two values have reached: a rare kind of batch, say."""
        return sorted(self.offsets)[-2]

    def is_wild(self) -> bool:
        """For logarithms: whether values often differ by a factor of two, as a well-fitted classifier's do.

        There, one hard sample makes a batch look like those of the first steps.
        """
        return self.noise(1) > _WILD_DEVIATION

    def log_margin(self, z: float, least: float = 2) -> float:
        """For logarithms, whose deviation the tiny values inflate: ``least`` to 20 times what recurs."""
        recurring = max(self.recurring(), 0.0)
        return min(max(self.noise(z), recurring + math.log(least)), recurring + math.log(20))


class SpikeDetector:
    """Judges one optimizer's gradient norms and losses. It takes finite numbers only.

    A spike has to pass every one of several limits, each of which covers a way in which healthy runs vary.
    """

    def __init__(self, z_threshold: float, warmup_steps: int, patience: int) -> None:
        self.z_threshold, self.warmup_steps, self.patience = z_threshold, warmup_steps, patience
        self._series = {name: _Series() for name in ("log_norm", "loss", "log_loss")}
        self._start: dict[str, float] = {}  # where each series stood at the end of warm-up
        self._recent: deque[tuple[float, float | None, bool]] = deque(maxlen=3 * patience)

    @property
    def usual_norm(self) -> float:
        return math.exp(self._series["log_norm"].level)

    @property
    def usual_loss(self) -> float:
        return self._series["loss"].level

    @property
    def highest_loss(self) -> float:
        return max(self._series["loss"].values, default=math.inf)

    @property
    def recent_spikes(self) -> int:
        return sum(spike for _, _, spike in self._recent)

    def is_norm_spike(self, norm: float, slack: float = 1.0) -> bool:
        if norm <= 0 or "log_norm" not in self._start:
            return False
        series = self._series["log_norm"]
        height = math.log(norm / slack) - series.level
        return (
            height > math.log(_NORM_RATIO)
            and height > series.log_margin(self.z_threshold)
            # Near zero, any ratio is harmless.
            and norm / slack > math.exp(self._start["log_norm"]) * (3 if series.is_wild() else 0.5)
        )

    def is_loss_spike(self, loss: float | None, slack: float = 1.0) -> bool:
        if loss is None or "loss" not in self._start:
            return False
        series, logs = self._series["loss"], self._series["log_loss"]
        height = (loss - series.level) / slack
        if height <= _LOSS_SHARE * max(abs(series.level), self._start["loss"] - series.level, 1e-6):
            return False
        if height <= max(series.noise(self.z_threshold), 2 * series.recurring()):
            return False
        # A positive loss near zero varies by factors, not by amounts.
        by_factors = min(series.values) > 0 and loss > 0 and len(logs.offsets) >= len(series.offsets)
        if not by_factors:
            return True
        if logs.is_wild() and loss <= self._start["loss"]:
            return False
        return math.log(loss / slack) - logs.level > logs.log_margin(self.z_threshold, 1)

    def dwarfs_warmup(self, loss: float | None) -> bool:
        """Whether it is still warm-up, and this loss is out of all proportion to the earlier ones."""
        values = self._series["loss"].values
        if loss is None or "loss" in self._start or len(values) < 3:
            return False
        high = max(values)
        return loss > high + _WARMUP_RATIO * max(abs(high), high - min(values), 1e-6)

    def strict_loss_limit(self) -> float:
        """A loss clearly above the recent ones, though perhaps no spike."""
        series = self._series["loss"]
        if len(series.values) < 3:
            return math.inf
        high = max(series.values)
        return high + max(high - series.level, 0.02 * abs(series.level), 1e-6)

    def learn(self, norm: float, loss: float | None) -> None:
        self._recent.append((norm, loss, False))
        self._add(norm, loss)

    def tolerate(self, norm: float, loss: float | None) -> bool:
        """Note a spike. After ``patience`` of them close together, take them as the new level and return True."""
        self._recent.append((norm, loss, True))
        if self.recent_spikes <= self.patience:
            return False
        steps = list(self._recent)
        first = next(place for place, (_, _, spike) in enumerate(steps) if spike)
        self._series = {name: _Series() for name in self._series}
        self._recent.clear()
        for earlier_norm, earlier_loss, _ in steps[first:]:
            self._add(earlier_norm, earlier_loss)
        self._start = {name: value for name, value in self._start.items() if len(self._series[name].offsets) > 1}
        return True

    def _add(self, norm: float, loss: float | None) -> None:
        values = {"log_norm": _logarithm(norm), "loss": loss, "log_loss": _logarithm(loss)}
        for name, value in values.items():
            if value is not None:
                (series := self._series[name]).add(value)
                if name not in self._start and len(series.offsets) + 1 >= min(self.warmup_steps, _NOISE_SPAN):
                    self._start[name] = sorted(series.values)[len(series.values) * 3 // 4]

    def state_dict(self) -> dict[str, Any]:
        series = {name: [list(each.values), list(each.offsets)] for name, each in self._series.items()}
        return {"series": series, "start": dict(self._start), "recent": list(self._recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._series = {name: _Series(*lists) for name, lists in state["series"].items()}
        self._start = dict(state["start"])
        self._recent = deque(state["recent"], self._recent.maxlen)


def _logarithm(value: float | None) -> float | None:
    return math.log(value) if value is not None and value > 0 else None
