"""The one way out for the kit's numbers: rows of metrics."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..core.devices import read_scalars
from . import compat
from .collectives import gather_objects, has_ranks
from .framework import pl
from .loggers import Loggers
from .meetings import Meetings, Stage, watchers_of
from .run_status import RunStatus

if TYPE_CHECKING:
    from .callback import KitCallback, Metrics

_PER_LAYER = re.compile(r"(grad|weight|update_ratio|activation/\w+)/(opt\d+/)?layer/")
_Report = TypeVar("_Report")


class Spike(NamedTuple):
    """A step that stands out of its window. docs/records.md describes the fields."""

    step: int
    epoch: int
    batch_idx: int
    loss: float | None
    usual_loss: float | None
    grad_norm: float
    usual_norm: float
    layer: str | None
    optimizer: int


class KeepsSpikes:
    """A member that wants the spikes. Without one, nobody looks for them."""

    def kit_write_spike(self, spike: Spike) -> None:
        """Receive a spike on rank 0, just before the row that covers its step."""
        raise NotImplementedError


def gather_reports(trainer: pl.Trainer, report: _Report, across_ranks: bool) -> list[_Report]:
    """For ``kit_collect``: every rank's report, on every rank. Unless ``across_ranks``, this rank's alone."""
    return gather_objects(report) if across_ranks and has_ranks(trainer) else [report]


def ranks_per_batch(trainer: pl.Trainer) -> int:
    """How many ranks see the same batch: more than one under tensor parallelism."""
    sampler = trainer.distributed_sampler_kwargs or {}
    return max(1, trainer.world_size // sampler.get("num_replicas", trainer.world_size))


class Rows:
    """Collects the members' windows, reads them in one transfer, and hands the row to all who want it."""

    def __init__(self, members: Sequence[KitCallback]) -> None:
        self._members = members
        self._loggers = Loggers()
        self._unreported: dict[int, tuple[int, int]] = {}  # by a member's id: its latest step and epoch
        # What divides all the members' intervals, by the Trainer's interval and the count of members.
        self._common_interval: dict[tuple[int, int], int] = {}

    def mark_unreported(self, trainer: pl.Trainer, members: Iterable[KitCallback]) -> None:
        """Have ``collect`` called for the current step, at the latest when training ends."""
        now = compat.logger_step(trainer), trainer.current_epoch
        self._unreported.update(dict.fromkeys(map(id, members), now))

    def end_batch(self, trainer: pl.Trainer, status: RunStatus) -> None:
        """Ask Lightning where the run stands, once for all members."""
        status.step = step = compat.logger_step(trainer)
        status.epoch = trainer.current_epoch
        status.finished_steps = step + (trainer.accumulate_grad_batches == 1 or not compat.is_accumulating(trainer))
        self._unreported = dict.fromkeys(map(id, self._members), (step, status.epoch))

    def flush_due(self, trainer: pl.Trainer, status: RunStatus) -> None:
        """At the end of a batch. All ranks reach a log step, as it follows an optimizer step."""
        done = status.step + 1
        self._loggers.end_batch(status.step)
        key = trainer.log_every_n_steps, len(self._members)  # type: ignore[attr-defined]
        if key not in self._common_interval:
            intervals = (member.kit_log_interval(trainer) for member in self._members)
            self._common_interval[key] = math.gcd(*intervals) or 1
        if done % self._common_interval[key]:
            return
        due = [
            each for each in self._members if (interval := each.kit_log_interval(trainer)) > 0 and done % interval == 0
        ]
        if due and status.finished_steps == done:
            self.flush(trainer, due, across_ranks=True)

    def flush_watched(self, trainer: pl.Trainer, meetings: Meetings | None, stage: Stage) -> None:
        """Between two rows, EarlyStopping, ModelCheckpoint and ReduceLROnPlateau would find no value or a stale one.

        A rank's validations and epochs are its own, so the row is written only if all ranks are here.
        """
        keys = [key for watcher in watchers_of(trainer) if isinstance(key := getattr(watcher, "monitor", None), str)]
        watched = [member for member in self._members if any(map(member.kit_logs, keys))]
        if watched and not trainer.sanity_checking and (meetings is None or meetings.everyone_comes(stage)):
            self.flush(trainer, watched, across_ranks=True)

    def close(self) -> None:
        self._loggers.close()

    def flush(self, trainer: pl.Trainer, members: Iterable[KitCallback], across_ranks: bool) -> None:
        metrics: dict[str, Tensor | float] = {}
        latest = 0, 0
        # Where two give one key, the shorter window wins: it is the one since that key's last row.
        for member in sorted(members, key=lambda member: -member.kit_log_interval(trainer)):
            if id(member) in self._unreported:
                latest = max(latest, self._unreported.pop(id(member)))
                metrics.update(member.kit_collect(trainer, across_ranks))
        if metrics:
            self.publish(trainer, metrics, *latest)

    def publish(self, trainer: pl.Trainer, metrics: Metrics, step: int, epoch: int) -> None:
        """Send one row to ``callback_metrics``, every logger and every member."""
        tensors = {key: value for key, value in metrics.items() if type(value) is not float}
        has_transfer = any(isinstance(value, Tensor) and not value.is_cpu for value in tensors.values())
        waiting = [(member, unread) for member in self._members if has_transfer and (unread := member.kit_unread())]
        values = iter(read_scalars([*(value for _, unread in waiting for value in unread), *tensors.values()]))
        for member, unread in waiting:
            member.kit_take_read([next(values) for _ in unread])
        numbers: dict[str, Any] = {**metrics, **dict(zip(tensors, values, strict=True))}
        row = {key: value for key, value in numbers.items() if not math.isnan(value)}
        if not row:
            return
        # A name that the module logs keeps its meaning, for its schedulers, checkpoints and charts.
        taken = compat.names_logged_by_module(trainer)
        public = {key: value for key, value in row.items() if key not in taken}
        watchable = {key: value for key, value in public.items() if not _PER_LAYER.match(key)}
        scalars = torch.tensor(list(watchable.values()), dtype=torch.float32, device="cpu")
        compat.callback_metrics(trainer).update(zip(watchable, scalars.unbind(), strict=True))
        if not trainer.is_global_zero:
            return
        row["epoch"] = epoch
        for member in self._members:
            member.kit_write_row(trainer, step, row)
        self._loggers.write(trainer.loggers, public, step, epoch, taken)
