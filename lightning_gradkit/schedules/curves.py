"""Learning-rate factors as functions of the number of updates made so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass

NAMES = ("cosine", "sgdr", "linear", "wsd")


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then a named curve or the user's function, never below ``floor``.

    ``sgdr`` is from Loshchilov and Hutter (arXiv 1608.03983), ``wsd`` from Hu et al. (arXiv 2404.06395).
    """

    curve: str | Callable[[int], float]
    warmup_steps: int
    total_steps: int | None
    floor: float
    cycle_steps: int | None = None
    t_mult: float = 2.0
    decay_share: float = 0.1

    @property
    def needs_total(self) -> bool:
        return not callable(self.curve) and not (self.curve == "sgdr" and self.cycle_steps)

    def factor(self, step: int) -> float:
        value = step / self.warmup_steps if step < self.warmup_steps else self._after_warmup(step)
        return max(self.floor, value)

    def _after_warmup(self, step: int) -> float:
        if callable(self.curve):
            value = float(self.curve(step))
            if not 0 <= value < math.inf:
                raise ValueError(
                    f"The schedule's function returned {value} for update {step}. It must return a finite "
                    "factor on the learning rate, at least 0."
                )
            return value
        position = step - self.warmup_steps
        if self.curve == "sgdr" and self.cycle_steps:
            return _cosine(_cycle_progress(position, self.cycle_steps, self.t_mult))
        assert self.total_steps is not None
        span = max(1, self.total_steps - self.warmup_steps)
        if position >= span:
            return 0.0
        if self.curve == "sgdr":  # three cycles fill the run
            first = math.ceil(span / (1 + self.t_mult + self.t_mult**2))
            return _cosine(_cycle_progress(position, first, self.t_mult))
        if self.curve == "cosine":
            return _cosine(position / span)
        decay = span if self.curve == "linear" else max(1.0, span * self.decay_share)
        return min(1.0, (span - position) / decay)


def _cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


def _cycle_progress(position: float, length: float, growth: float) -> float:
    if growth == 1:
        return position % length / length
    while position >= length:  # logarithms would misplace a restart by rounding
        position -= length
        length *= growth
    return position / length
