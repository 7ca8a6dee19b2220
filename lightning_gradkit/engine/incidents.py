"""Incidents: what changed a run unasked, or needs the user's attention."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from ..storage.outages import tolerate_outage, warn_of_outage
from . import compat
from .framework import pl


class _OnItsOwnLine(logging.LoggerAdapter):
    """A message would otherwise continue the line of a tqdm bar. A thread that reports a stall leaves the bar alone."""

    def log(self, *args: Any, **kwargs: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        with tqdm.external_write_mode(nolock=True) if is_main else nullcontext():
            super().log(*args, **kwargs)


log = _OnItsOwnLine(logging.getLogger("lightning_gradkit"))

_ALWAYS_PRINTED = 4  # of one kind; then the 8th, the 16th and so on


@dataclass(frozen=True)
class Incident:
    """What happened, and where in the run. Any callback or module gets it in ``on_incident(trainer, incident)``.

    Attributes:
        kind: A word such as "nonfinite", "spike", "rollback" or "finding".
        message: What happened, in a sentence or two.
        step: On the loggers' axis.
        rank: The rank that it is about.
        details: JSON values. Gradient incidents give ``loss``, ``norm``, ``usual_norm``, ``lr`` and ``layers``,
            each where it is known.
        time: In seconds since 1970.
    """

    kind: str
    message: str
    step: int
    epoch: int
    batch_idx: int
    rank: int
    details: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


class Moment(NamedTuple):
    step: int  # on the loggers' axis
    epoch: int
    batch_idx: int

    @classmethod
    def now(cls, trainer: pl.Trainer) -> "Moment":
        return cls(compat.logger_step(trainer), trainer.current_epoch, trainer.fit_loop.batch_idx)


class Announcer:
    """Prints a run's incidents and hands them to their listeners, on the rank and thread that report them."""

    def __init__(self, members: Sequence[pl.Callback]) -> None:
        self.counts: Counter[str] = Counter()  # by kind
        self._members = members
        self._episodes: Counter[str] = Counter()
        self._latest_step: dict[str, int] = {}
        self._moment: Moment | None = None

    @contextmanager
    def dated(self, moment: Moment | None) -> Iterator[None]:
        """The incidents inside the block are about an earlier step."""
        self._moment = moment
        try:
            yield
        finally:
            self._moment = None

    def report(
        self,
        trainer: pl.Trainer,
        kind: str,
        message: str,
        *,
        local: bool = False,
        rank: int | None = None,
        batch_idx: int | None = None,
        quiet: bool = False,
        **details: Any,
    ) -> None:
        """Raise an incident, about another ``rank`` or ``batch_idx`` if given.

        Rank 0 speaks for all, unless the incident is ``local``: known to this rank alone. A ``quiet`` one reaches
        the record and the listeners, but is not printed.
        """
        if not (local or trainer.is_global_zero):
            return
        now = self._moment or Moment.now(trainer)
        rank = trainer.global_rank if rank is None else rank
        batch_idx = now.batch_idx if batch_idx is None else batch_idx
        incident = Incident(kind, message, now.step, now.epoch, batch_idx, rank, details)
        self.counts[incident.kind] += 1
        if not quiet:
            with tolerate_outage("The console"):
                self._print(incident)
        everyone: list[Any] = [*self._members, *trainer.callbacks, trainer.lightning_module]  # type: ignore[attr-defined]
        for listener in {id(each): each for each in everyone if hasattr(each, "on_incident")}.values():
            try:
                listener.on_incident(trainer, incident)
            except Exception as error:  # noqa: BLE001 - a pager that is down must not end the run
                warn_of_outage(f"{type(listener).__name__}.on_incident", error)

    def _print(self, incident: Incident) -> None:
        """Incidents of one kind on successive steps are one episode, and only its first is printed."""
        kind = incident.kind
        if kind == "finding":  # each is another matter, and comes once
            log.warning("gradkit, step %d: %s", incident.step, incident.message)
            return
        continues = self._latest_step.get(kind) in (incident.step, incident.step - 1)
        self._latest_step[kind] = incident.step
        if continues:
            return
        self._episodes[kind] += 1
        count = self._episodes[kind]
        if count < _ALWAYS_PRINTED:
            log.warning("gradkit, step %d: %s", incident.step, incident.message)
        elif count.bit_count() == 1:  # a power of two
            more = f"({self.counts[kind]} of this kind so far; not all are printed.)"
            log.warning("gradkit, step %d: %s %s", incident.step, incident.message, more)
