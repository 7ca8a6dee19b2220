"""The loss scale of one fp16 probe."""

import math
from dataclasses import dataclass

_TARGET = 12  # the largest entry should be near 2**12, which leaves a factor of 16 for the next batch
_TOO_SMALL = 2.0**7
_LIMIT = 40
_THAW = 0.01  # a ceiling doubles in 100 probes


@dataclass(frozen=True)
class ProbeScale:
    """A power of two that keeps one loss's gradient inside fp16's range.

    The GradScaler's scale will not do: it fits the weighted total, while a single loss can be 1e4 times
    smaller or any amount larger.
    """

    exponent: int = 12
    ceiling: float = _LIMIT

    @property
    def factor(self) -> float:
        return 2.0**self.exponent

    def after(self, peak: float, attempt: int) -> tuple["ProbeScale", bool]:
        """The next scale given the largest scaled entry, and whether this probe must be repeated with it."""
        if not math.isfinite(peak):
            # The overflow may be anywhere on the way to the layer, so the ceiling remembers it.
            return ProbeScale(max(self.exponent - 3 * (attempt + 1), -_LIMIT), self.exponent - 1), True
        wanted = self.exponent + (math.floor(_TARGET - math.log2(peak)) if peak else 16)
        exponent = min(wanted, math.floor(self.ceiling))
        again = peak < _TOO_SMALL and exponent >= self.exponent + 3
        return ProbeScale(exponent, min(self.ceiling + _THAW, _LIMIT)), again
