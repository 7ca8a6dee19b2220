"""One optimizer's recent losses, and what in them gives cause for suspicion."""

import math
from collections import deque
from enum import Enum
from statistics import median
from typing import Any

from ..spikes import MAD_TO_DEVIATION

LEVEL_SPAN = 25
_NOISE_SPAN = 64
_FIRST_LOSSES = 3
_LOSS_SHARE = 0.2  # a loss is clearly worse by this share of itself,
_PROGRESS_SHARE = 0.05  # and by this share of all that the run has gained
_JUMP_STEPS = 2
_RISE_STEPS = 8
_RISE_DEVIATIONS = 1 / 3  # of z_threshold
_BLOW_UP = 4.0  # a loss has blown up once it has risen by this many times its size, or its size at the start
_GAME_BLOW_UP = 9.0  # the losses of optimizers that play against each other swing by design


class Sign(str, Enum):
    JUMP = "jump"  # two steps in a row far above the level, or non-finite
    RISE = "rise"  # eight in a row clearly above the lowest level


class LossHistory:
    """The level is the median of the last 25 losses, and the noise comes from their successive differences."""

    def __init__(self, z_threshold: float, warmup_steps: int) -> None:
        self.z_threshold = z_threshold
        self.warmup_steps = warmup_steps
        self.start = math.nan  # the level of the first steps
        self.level = math.nan
        self.lowest = math.inf  # the lowest level since the data last changed
        self.nonfinite = 0  # steps in a row, as the next two
        self.jumps = 0
        self.rises = 0
        self._count = 0
        self._telling_jumps = _JUMP_STEPS  # more, once such streaks have passed by themselves
        self._recent: deque[float] = deque(maxlen=LEVEL_SPAN)
        self._differences: deque[float] = deque(maxlen=_NOISE_SPAN)
        self._far_out: deque[float] = deque(maxlen=LEVEL_SPAN)

    @property
    def sign(self) -> Sign | None:
        if self.nonfinite >= _JUMP_STEPS or self.jumps >= self._telling_jumps:
            return Sign.JUMP
        return Sign.RISE if self.rises >= _RISE_STEPS else None

    @property
    def is_in_known_streak(self) -> bool:
        """Of a length that has passed by itself before, and so is not worth a comparison."""
        return _JUMP_STEPS <= self.jumps < self._telling_jumps

    @property
    def is_calm(self) -> bool:
        return not (self.jumps or self.rises)

    def noise(self) -> float:
        """A robust standard deviation, and more while few values stand behind it."""
        if not self._differences:
            return 0.0
        return MAD_TO_DEVIATION * median(self._differences) / math.sqrt(2) * (1 + 10 / len(self._differences))

    def progress(self, loss: float) -> float:
        return self.start - loss if self.start > loss else 0.0

    def margin(self, loss: float) -> float:
        """By how much another loss must differ from this one to matter."""
        return max(_LOSS_SHARE * abs(loss), _PROGRESS_SHARE * self.progress(loss))

    def is_above(self, loss: float, level: float, deviations: float) -> bool:
        return loss - level > self.margin(level) and loss - level > deviations * self.noise()

    def is_clearly_above(self, loss: float, level: float) -> bool:
        return self.is_above(loss, level, _RISE_DEVIATIONS * self.z_threshold)

    def level_of(self, level: float) -> float:
        """Weights from before the first step have no level of their own."""
        return self.start if math.isnan(level) else level

    def is_odd(self, loss: float, level: float, noise: float) -> bool:
        """Whether weights that had this level and noise have met other data."""
        level = self.level_of(level)
        return loss - level > max(self.margin(level), _RISE_DEVIATIONS * self.z_threshold * noise)

    def has_blown_up(self, loss: float, good_loss: float, is_game: bool = False) -> bool:
        size = max(abs(good_loss), 0.0 if math.isnan(self.start) else abs(self.start))
        return not loss - good_loss <= (_GAME_BLOW_UP if is_game else _BLOW_UP) * size

    def add_nonfinite(self) -> None:
        self.nonfinite += 1
        self.jumps += 1

    def add(self, loss: float, is_game: bool) -> None:
        self.nonfinite = 0
        if self._count >= self.warmup_steps and not is_game:
            has_jumped = self.is_above(loss, self.level, self.z_threshold)
        else:
            has_jumped = self._count >= _FIRST_LOSSES and self.has_blown_up(loss, max(map(abs, self._recent)), is_game)
        self.rises = self.rises + 1 if not is_game and self.is_clearly_above(loss, self.lowest) else 0
        if has_jumped:
            self.jumps += 1
            self._far_out.append(loss)
        else:
            self._telling_jumps = min(_RISE_STEPS, max(self._telling_jumps, len(self._far_out) + 1))
            self._learn(loss)

    def _learn(self, loss: float) -> None:
        self.jumps = 0
        self._far_out.clear()
        if self._recent and self.rises <= 1:  # a fault must not pass for noise
            self._differences.append(abs(loss - self._recent[-1]))
        self._recent.append(loss)
        self._count += 1
        self.level = median(self._recent)
        if self._count <= _FIRST_LOSSES:
            self.start = self.level
        if self._count >= _FIRST_LOSSES:
            self.lowest = min(self.lowest, self.level)

    def accept(self) -> None:
        """Take the present losses as normal."""
        self.rises = 0
        if len(self._far_out) >= _JUMP_STEPS:
            losses = list(self._far_out)
            self._recent.clear()
            self._differences.clear()
            for loss in losses:
                self._learn(loss)
        self.lowest = self.level if self._recent else math.inf
        self.jumps = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "levels": [self.start, self.level, self.lowest],
            "counts": [self.nonfinite, self.jumps, self.rises, self._count, self._telling_jumps],
            "recent": list(self._recent),
            "differences": list(self._differences),
            "far_out": list(self._far_out),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start, self.level, self.lowest = state["levels"]
        self.nonfinite, self.jumps, self.rises, self._count, self._telling_jumps = state["counts"]
        self._recent = deque(state["recent"], LEVEL_SPAN)
        self._differences = deque(state["differences"], _NOISE_SPAN)
        self._far_out = deque(state["far_out"], LEVEL_SPAN)
