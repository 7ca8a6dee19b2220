"""How the ranks agree on a signal and on the clock, without waiting for each other.

A signal reaches the ranks at different moments, and their clocks differ. So each *posts* a few numbers, and they act
only on the result of such a *round*, which is the same on all of them. All ranks must post equally many.
"""

import enum
from contextlib import ExitStack
from typing import NamedTuple

from ..engine.collectives import Agreement
from ..engine.framework import pl
from .saver import Saver
from .signals import Signals


class NextStep(enum.Enum):
    """What a rank does after it has posted."""

    TRAIN = enum.auto()
    END_TRAINING = enum.auto()
    VALIDATE = enum.auto()
    WAIT_FOR_VALIDATION = enum.auto()  # it has no validation batches left
    LEAVE_VALIDATION = enum.auto()  # it has none left, and cannot wait
    NO_BATCH = enum.auto()  # the signal has killed its loader's workers


class Round(NamedTuple):
    has_signal: bool  # on any rank
    next_steps: set[NextStep]
    due: list[Saver]  # by any rank's clock
    written: list[Saver]  # their latest save is over on all ranks


class Rounds:
    """A rank that ``owes_one`` posts it once it knows whether it validates next, which the others may not do."""

    def __init__(self, trainer: pl.Trainer, undo: ExitStack, savers: list[Saver], signals: Signals) -> None:
        self.owes_one = False
        self._savers = savers
        self._signals = signals
        self._next_step = NextStep.TRAIN
        self._agreement = Agreement(trainer, undo, self._own_numbers)

    def post(self, next_step: NextStep) -> None:
        self.owes_one = False
        self._next_step = next_step
        self._agreement.post()

    def post_if_owed(self) -> None:
        if self.owes_one:
            self.post(NextStep.TRAIN)

    def exchange(self, next_step: NextStep) -> Round:
        """Post, and wait for the others."""
        self.post(next_step)
        return self.latest()

    def _own_numbers(self) -> list[int]:
        """A round gives the largest of each."""
        return [
            self._signals.has_come,
            *(step is self._next_step for step in NextStep),
            *(saver.is_due_by_the_clock for saver in self._savers),
            *(-saver.saves_ended for saver in self._savers),
        ]

    def latest(self) -> Round:
        numbers = iter(self._agreement.read())
        return Round(
            has_signal=bool(next(numbers)),
            next_steps={step for step in NextStep if next(numbers)},
            due=[saver for saver in self._savers if next(numbers)],
            written=[saver for saver in self._savers if -next(numbers) == saver.saves_begun],
        )
