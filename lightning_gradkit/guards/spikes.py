"""Telling a step that is far outside recent history from an ordinary one."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median
from typing import Any

MAD_TO_DEVIATION = 1.4826  # for normal noise
_LEVEL_SPAN = 25  # short, so that the level follows a falling loss
_NOISE_SPAN = 128
_NORM_RATIO = 5.0
_LOSS_SHARE = 0.1
_WILD_DEVIATION = 0.6
_LEAST_MARGIN = 2.0  # over what recurs
_WIDEST_MARGIN = 20.0
NEW_HEIGHT = 3.0  # a spike this far above all earlier ones is of a new kind

Sample = tuple[float, float | None]  # a gradient norm and a loss


class _Series:
    """A running median, and how far recent values lay from it."""

    def __init__(self, values: Iterable[float] = (), offsets: Iterable[float] = ()) -> None:
        self.values = deque(values, _LEVEL_SPAN)
        self.offsets = deque(offsets, _NOISE_SPAN)
        self.level = median(self.values) if self.values else math.nan

    def add(self, value: float) -> None:
        if self.values:
            self.offsets.append(value - self.level)
        self.values.append(value)
        self.level = median(self.values)

    def noise(self, z: float) -> float:
        """``z`` robust standard deviations, and more while few values stand behind the estimate."""
        centre = median(self.offsets)
        deviation = MAD_TO_DEVIATION * median(abs(offset - centre) for offset in self.offsets)
        return z * deviation * (1 + 10 / len(self.offsets))

    def recurring(self) -> float:
        """The height that two values have reached: a rare kind of batch, say."""
        return sorted(self.offsets)[-2]

    def is_wild(self) -> bool:
        """For logarithms: whether values often differ by a factor of two, as a well-fitted classifier's do.

        There, one hard sample makes a batch look like those of the first steps.
        """
        return self.noise(1) > _WILD_DEVIATION

    def log_margin(self, z: float, least: float = _LEAST_MARGIN) -> float:
        """For logarithms, whose deviation the tiny values inflate: ``least`` to 20 times what recurs."""
        recurring = max(self.recurring(), 0.0)
        return min(max(self.noise(z), recurring + math.log(least)), recurring + math.log(_WIDEST_MARGIN))


class SpikeDetector:
    """Judges one optimizer's gradient norms and losses, and remembers its spikes. It takes finite numbers only.

    A spike has to pass every one of several limits, each of which covers a way in which healthy runs vary.
    """

    def __init__(self, z_threshold: float, warmup_steps: int, patience: int) -> None:
        self.z_threshold = z_threshold
        self.warmup_steps = warmup_steps
        self.patience = patience
        # The greatest norm and rise of the loss: of any streak's first spike, and of any later one.
        self.records = [[0.0, 0.0], [0.0, 0.0]]
        self.restart()

    def restart(self) -> None:
        """Warm up again."""
        self._series = {name: _Series() for name in ("log_norm", "loss", "log_loss")}
        self._start: dict[str, float] = {}  # where each series stood at the end of warm-up
        self.streak: list[Sample] = []

    @property
    def usual_norm(self) -> float:
        return math.exp(self._series["log_norm"].level)

    @property
    def usual_loss(self) -> float:
        return self._series["loss"].level

    @property
    def is_empty(self) -> bool:
        return not self._series["log_norm"].values

    @property
    def is_warm(self) -> bool:
        return bool(self._start)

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
        series = self._series["loss"]
        logs = self._series["log_loss"]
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

    def note_spike(self, norm: float, loss: float | None, by_norm: bool, by_loss: bool) -> bool:
        """Return whether it is new: far higher than all earlier spikes or, inside a streak, than all streaks."""
        record_norm, record_rise = self.records[bool(self.streak)]
        self.streak.append((norm, loss))
        is_new_loss = by_loss and self._rise(loss) > NEW_HEIGHT * record_rise
        return is_new_loss or (by_norm and norm > NEW_HEIGHT * record_norm)

    def _rise(self, loss: float | None) -> float:
        return 0.0 if loss is None or math.isnan(self.usual_loss) else loss - self.usual_loss

    def _end_streak(self) -> None:
        """Only now is it remembered: one that a rollback ends came from the weights, not from the data."""
        for place, (norm, loss) in enumerate(self.streak):
            record = self.records[place > 0]
            record[:] = max(record[0], norm), max(record[1], self._rise(loss))
        self.streak = []

    def take_streak_as_level(self) -> None:
        streak = self.streak
        self._end_streak()
        self._series = {name: _Series() for name in self._series}
        for norm, loss in streak:
            self.learn(norm, loss)
        self._start = {name: value for name, value in self._start.items() if len(self._series[name].offsets) > 1}

    def learn(self, norm: float, loss: float | None) -> None:
        """Take in a step that is no spike."""
        if self.streak:
            self._end_streak()
        values = {"log_norm": _logarithm(norm), "loss": loss, "log_loss": _logarithm(loss)}
        for name, value in values.items():
            if value is None:
                continue
            series = self._series[name]
            series.add(value)
            if name not in self._start and len(series.offsets) + 1 >= min(self.warmup_steps, _NOISE_SPAN):
                self._start[name] = sorted(series.values)[len(series.values) * 3 // 4]

    def state_dict(self) -> dict[str, Any]:
        series = {name: [list(each.values), list(each.offsets)] for name, each in self._series.items()}
        records = [list(heights) for heights in self.records]
        return {"series": series, "start": dict(self._start), "streak": list(self.streak), "records": records}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._series = {name: _Series(*lists) for name, lists in state["series"].items()}
        self._start = dict(state["start"])
        self.records = [list(heights) for heights in state.get("records", self.records)]
        self.streak = [(norm, loss) for norm, loss in state.get("streak", ())]
        for norm, loss, is_spike in state.get("recent", ()):  # version 1 listed its latest steps
            if is_spike:
                self.streak.append((norm, loss))
            else:
                self._end_streak()


def _logarithm(value: float | None) -> float | None:
    return math.log(value) if value is not None and value > 0 else None
