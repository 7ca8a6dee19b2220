"""The loss scale of one fp16 probe."""

import math
from dataclasses import dataclass

# All numbers here are powers of two. fp16 ends at 16, and starts to lose digits at -14.
_TARGET = 12  # for the gradient's largest entry
_FLOOR = 7.0  # for the same; high, because that entry sums many far smaller gradients of activations
_SLACK = 4
_LIMIT = 40
_FIRST_DESCENT = 4  # after an overflow
_RISE_FROM_ZERO = 16
_CLOSE_ENOUGH = 2  # between a scale that fits and one that overflows


@dataclass(frozen=True)
class ProbeScale:
    """A power of two that keeps one loss's gradient inside fp16's range.

    The GradScaler's scale will not do: it fits the weighted total, while a single loss can be 1e4 times
    smaller or any amount larger.
    """

    exponent: int = _TARGET
    floor: float = _FLOOR  # lower where an overflow on the way to the layer puts the usual one out of reach


class ScaleSearch:
    """Finds the scale for one batch. The last batch's scale usually fits at the first attempt."""

    def __init__(self, start: ProbeScale) -> None:
        self.result = start  # for the next batch
        self._exponent = start.exponent
        self._floor = start.floor
        self._fits: int | None = None
        self._overflows = _LIMIT + 1
        self._descent = _FIRST_DESCENT
        self._done = False

    @property
    def factor(self) -> float:
        return 2.0**self._exponent

    def must_repeat(self, peak: float) -> bool:
        """Take in the largest scaled entry. True if the probe must run again, with the new ``factor``."""
        if not self._done:
            tried = self._exponent
            self._exponent = self._after_fit(peak) if math.isfinite(peak) else self._after_overflow()
            self._done = self._exponent == tried
        return not self._done

    def _after_fit(self, peak: float) -> int:
        exponent = self._exponent
        self._fits = exponent
        size = math.log2(peak) if peak else -math.inf
        if size < self._floor and self._overflows - exponent > _CLOSE_ENOUGH:
            self._floor = _FLOOR
            wanted = min(exponent + (math.floor(_TARGET - size) if peak else _RISE_FROM_ZERO), _LIMIT)
            return wanted if wanted < self._overflows else (exponent + self._overflows) // 2
        if peak:  # a zero gradient, like a NaN, says nothing about the next batch
            floor = self._floor if size >= self._floor else -math.inf
            self.result = ProbeScale(exponent, min(_FLOOR, max(floor, size - _SLACK)))
        return exponent

    def _after_overflow(self) -> int:
        self._overflows = self._exponent
        self._floor = _FLOOR
        if self._fits is None:
            lower = self._exponent - self._descent
            self._descent *= 2
            return max(lower, -_LIMIT)
        return (self._fits + self._overflows) // 2 if self._overflows - self._fits > _CLOSE_ENOUGH else self._fits
