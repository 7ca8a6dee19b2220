"""What a rollback does to the learning rate, and how many rollbacks a run may have."""

from dataclasses import asdict, dataclass, field
from enum import IntEnum
from itertools import zip_longest
from typing import Any

from ...engine.collectives import gather_numbers
from ...engine.framework import pl
from ..rates import RateLimiter, configured_rates
from .snapshots import Snapshot

_ASTRAY = 1.5  # times the configured rate, and the highest that has worked
_RISEN = 2.0  # times a snapshot's rate
_FORGIVEN_AFTER = 10  # times recovery_steps


class Rate(IntEnum):
    """The present rate, beside that of a snapshot."""

    STEADY = 0
    RISEN = 1  # as planned, in a warm-up or a restart
    ASTRAY = 2


@dataclass
class Record:
    retries: int = 0
    last_step: int = 0
    last_to_step: int = -1
    worked: dict[int, list[float]] = field(default_factory=dict)  # the highest rates of any best snapshot


class Pacing:
    def __init__(self, limiter: RateLimiter, lr_factor: float, recovery_steps: int) -> None:
        self.limiter = limiter
        self.lr_factor = lr_factor
        self.recovery_steps = recovery_steps
        self.record = Record()

    def note_best(self, snapshot: Snapshot) -> None:
        for index, rates in snapshot.rates.items():
            self.record.worked[index] = _larger(self.record.worked.get(index, []), rates)

    def _expected(self, trainer: pl.Trainer, index: int) -> list[float]:
        return _larger(configured_rates(trainer.optimizers[index]), self.record.worked.get(index, []))

    def rate_since(self, trainer: pl.Trainer, indices: list[int], snapshot: Snapshot) -> Rate:
        """A collective, as a scheduler may give the ranks different rates."""
        verdict = Rate.STEADY
        for index in indices:
            rates = self.limiter.lasting_rates(trainer, index)
            if any(0 < _ASTRAY * top < rate for rate, top in zip(rates, self._expected(trainer, index), strict=False)):
                verdict = Rate.ASTRAY
            elif max(rates) > _RISEN * max(snapshot.rates.get(index, rates)):
                verdict = max(verdict, Rate.RISEN)
        return Rate(int(max(number for (number,) in gather_numbers(trainer, [verdict]))))

    def next_retry(self, step: int) -> int:
        is_forgiven = step - self.record.last_step >= _FORGIVEN_AFTER * self.recovery_steps
        return 1 if is_forgiven else self.record.retries + 1

    def count(self, step: int, to_step: int) -> None:
        self.record.retries = self.next_retry(step)
        self.record.last_step = step
        self.record.last_to_step = to_step

    def lower(self, trainer: pl.Trainer, index: int, rate: Rate, for_good: bool) -> None:
        limit = self.limiter.limit(trainer, index)
        if worked := self.record.worked.get(index):
            limit.note(worked)
        if rate is Rate.ASTRAY:
            limit.cap(self._expected(trainer, index))
        elif for_good:
            self.limiter.lower_for_good(trainer, index, self.lr_factor)
        limit.start_dip(self.lr_factor, self.recovery_steps)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.record)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = Record(**{**state, "worked": dict(state["worked"])})


def _larger(first: list[float], second: list[float]) -> list[float]:
    return [max(pair) for pair in zip_longest(first, second, fillvalue=0.0)]
