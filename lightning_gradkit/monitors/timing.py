"""How fast training goes, and how long it waits for its loader, from one clock."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from ..core import arguments
from ..core.batch_size import sample_count
from ..engine.callback import KitCallback, Metrics
from ..engine.coordinator import members_of, status_of
from ..engine.framework import pl
from ..engine.patches import shadow
from ..engine.rows import gather_reports, ranks_per_batch
from ..engine.run_status import RunStatus
from .loss_monitor import LossMonitor, warn_of_unknown_size

_QUEUEING_DEVICES = ("cuda", "xpu", "mps")
_FETCH = "train_dataloader_next"
_NOTHING = nullcontext()

_Work = tuple[int, float, float, Any]  # steps, seconds, samples and tokens. NaN is unknown, and spreads to the sums
_NO_WORK: _Work = (0, 0.0, 0.0, 0)


class _ListeningProfiler:
    """Stands in for the Trainer's profiler, and passes everything on to it.

    No callback hook brackets a fetch, or comes for a save of weights only. The loops tell the profiler of both.
    """

    def __init__(self, profiler: Any, clock: "StepClock", starts: dict[str, Callable[[], None]]) -> None:
        is_default = type(profiler) is pl.profilers.PassThroughProfiler
        is_idle = is_default and vars(profiler).keys().isdisjoint(("start", "stop", "profile"))
        vars(self).update(_profiler=profiler, _clock=clock, _starts=starts, _is_idle=is_idle)

    def profile(self, name: str) -> Any:
        if name in self._starts:
            self._starts[name]()
        # This runs for every hook of every callback, and the default profiler takes over a microsecond to do nothing.
        return _NOTHING if self._is_idle else self._profiler.profile(name)

    def start(self, name: str) -> None:
        if not self._is_idle:
            self._profiler.start(name)
        if name.endswith(_FETCH):
            self._clock.enter_loader()

    def stop(self, name: str) -> None:
        if name.endswith(_FETCH):
            self._clock.leave_loader()
        if not self._is_idle:
            self._profiler.stop(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._profiler.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._profiler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._profiler, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return getitem, ((self._profiler,), 0)


class StepClock(KitCallback):
    """Times each training batch from the end of the one before, and the loader's part in that.

    The clock stops for validation, checkpoints and the hooks between epochs, and starts again when the loader
    is next asked. A run has one, however many monitors listen to it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._monitors: list[SpeedMonitor | DataWaitMonitor] = []
        self._wait_for_device: Callable[[], None] | None = None
        self._since: float | None = None  # None while the clock stands
        self._in_loader_since: float | None = None
        self._wait = 0.0  # in the loader, for this batch
        self._carried = 0.0  # this batch's time from before a stop
        self._has_begun = False

    def kit_prepare(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        self._monitors = [*members_of(trainer, SpeedMonitor), *members_of(trainer, DataWaitMonitor)]
        device = trainer.strategy.root_device
        if device.type in _QUEUEING_DEVICES:
            synchronize = getattr(torch, device.type).synchronize
            self._wait_for_device = synchronize if device.type == "mps" else partial(synchronize, device)
        starts: dict[str, Callable[[], None]] = {
            "run_training_epoch": self.enter_loader,  # an epoch begins by starting the loader's workers
            "run_training_batch": self._begin_batch,
            f"[LightningModule]{type(pl_module).__name__}.on_save_checkpoint": partial(self._stop, trainer),
        }
        shadow(self.kit_undo, trainer, "profiler", _ListeningProfiler(trainer.profiler, self, starts))

    def enter_loader(self) -> None:
        now = time.perf_counter()
        if not self._has_begun:  # start-up does not count, such as passing over the batches that a resume has used
            self._since = self._in_loader_since = now
            self._wait = 0.0
        if self._in_loader_since is None:
            self._in_loader_since = now
        if self._since is None:
            self._since = now

    def leave_loader(self) -> None:
        if self._in_loader_since is not None:
            self._wait += time.perf_counter() - self._in_loader_since
            self._in_loader_since = None

    def _begin_batch(self) -> None:
        self._has_begun = True
        self.leave_loader()
        if self._since is None:
            self._since = time.perf_counter()

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._wait_for_device is not None and any(each._needs_exact_time(trainer) for each in self._monitors):
            self._wait_for_device()
        now = time.perf_counter()
        seconds = None if self._since is None else self._carried + now - self._since
        for monitor in self._monitors:
            monitor._add_batch(batch, seconds, self._wait)
        self._since = now
        self._wait = self._carried = 0.0

    def _stop(self, trainer: pl.Trainer, pl_module: pl.LightningModule | None = None) -> None:
        """Other work may have begun before this, so only the fetches and the device's backlog are carried over."""
        if self._since is None or trainer.interrupted:  # a device that has failed raises on every wait
            return
        self._since = self._in_loader_since = None
        start = time.perf_counter()
        if self._wait_for_device is not None:
            self._wait_for_device()
        self._carried = max(self._carried, self._wait) + time.perf_counter() - start

    on_validation_start = on_train_epoch_end = _stop


def _added(first: _Work, second: _Work) -> _Work:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]


def _token_count(tokens: Any) -> Tensor | float:
    """A sum in half precision would soon stop growing."""
    return tokens.detach().long().sum() if isinstance(tokens, Tensor) else tokens


class SpeedMonitor(KitCallback):
    """Log the pace of training. The loader's time counts; start-up, validation and checkpoints do not.

    ============================ ============================================================
    ``speed/step_seconds``       mean time of an optimizer step, with all its accumulated batches
    ``speed/samples_per_second`` over all ranks
    ``speed/tokens_per_second``  over all ranks, given ``count_tokens``
    ============================ ============================================================

    Args:
        count_tokens: A function that gives a batch's tokens. A tensor that it returns stays on the device.
        count_samples: A function that gives a batch's size. By default its own length, or its first tensor's.
        warmup_steps: The first steps of each ``fit``, which are left out of the means.
        log_every_n_steps: The Trainer's by default.
    """

    def __init__(
        self,
        *,
        count_tokens: arguments.BatchFunction | str | None = None,
        count_samples: arguments.BatchFunction | str | None = None,
        warmup_steps: int = 3,
        log_every_n_steps: int | None = None,
    ) -> None:
        super().__init__(log_every_n_steps)
        self.count_tokens = arguments.function("count_tokens", count_tokens)
        self.count_samples = arguments.function("count_samples", count_samples)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=0)
        self._status = RunStatus()
        self._step = _NO_WORK  # of the batches that an accumulation has had so far
        self._window = _NO_WORK
        self._warmup_left = self.warmup_steps
        self._may_warn = False

    def kit_parts(self, trainer: pl.Trainer) -> list[KitCallback]:
        return [StepClock()]

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._status = status_of(trainer)
        self._step = self._window = _NO_WORK
        self._may_warn = all(each.count_samples for each in members_of(trainer, LossMonitor))  # or one of them will
        self.kit_restart_warmup()

    def kit_restart_warmup(self) -> None:
        self._warmup_left = self.warmup_steps

    def _needs_exact_time(self, trainer: pl.Trainer) -> bool:
        """Whether the clock waits for the device after this batch. Writing a row would do so anyway."""
        return self._warmup_left == 1 or self.kit_is_log_step(trainer)

    def _add_batch(self, batch: Any, seconds: float | None, wait: float) -> None:
        """``seconds`` includes ``wait``. It is None if a checkpoint was written inside the batch."""
        samples = 0 if batch is None else sample_count(batch, self.count_samples)
        if samples is None and self._may_warn:
            self._may_warn = False
            warn_of_unknown_size(batch)
        tokens = 0 if batch is None or self.count_tokens is None else _token_count(self.count_tokens(batch))
        steps = self._status.finished_steps - self._status.step
        work = steps, math.nan if seconds is None else seconds, math.nan if samples is None else samples, tokens
        if self._step is not _NO_WORK:
            work = _added(self._step, work)
        self._step = _NO_WORK if steps else work
        if steps and self._warmup_left:
            self._warmup_left -= 1
        elif steps and not math.isnan(work[1]):
            self._window = _added(self._window, work)

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        steps, *sums = self._window
        self._window = _NO_WORK
        own = [float(each) / steps for each in sums] if steps else None
        reports = [report for report in gather_reports(trainer, own, across_ranks) if report is not None]
        if not reports:
            return {}
        seconds, samples, tokens = zip(*reports, strict=True)
        # Ranks step together. One that shows more was waiting for another's validation or epoch-end work.
        row = {"speed/step_seconds": min(seconds)}
        if len(reports) == trainer.world_size and min(seconds) > 0:
            divisor = min(seconds) * ranks_per_batch(trainer)
            row["speed/samples_per_second"] = sum(samples) / divisor
            if self.count_tokens is not None:
                row["speed/tokens_per_second"] = sum(tokens) / divisor
        return row


@dataclass
class _Waits:
    batches: int = 0
    total: float = 0.0
    longest: float = 0.0
    timed_wait: float = 0.0  # of the batches whose whole time is known
    timed_seconds: float = 0.0


class DataWaitMonitor(KitCallback):
    """Log the time spent inside the training loader, the start of its workers in later epochs included.

    ========================= ================================================
    ``data/wait_seconds``     mean wait for a batch, on the slowest rank
    ``data/slowest_rank``     that rank
    ``data/wait_share``       the wait's share of that rank's step time, 0 to 1
    ``data/wait_max_seconds`` the longest wait for one batch, on any rank
    ========================= ================================================

    Args:
        log_every_n_steps: The Trainer's by default.

    Attributes:
        rank_table: On rank 0, the latest window's columns, each with one value per rank.
    """

    def __init__(self, *, log_every_n_steps: int | None = None) -> None:
        super().__init__(log_every_n_steps)
        self.rank_table: dict[str, list[float]] = {}
        self._waits = _Waits()

    def kit_parts(self, trainer: pl.Trainer) -> list[KitCallback]:
        return [StepClock()]

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.rank_table = {}
        self._waits = _Waits()

    def _needs_exact_time(self, trainer: pl.Trainer) -> bool:
        return self.kit_is_log_step(trainer)

    def _add_batch(self, batch: Any, seconds: float | None, wait: float) -> None:
        waits = self._waits
        waits.batches += 1
        waits.total += wait
        if wait > waits.longest:
            waits.longest = wait
        if seconds is not None:
            waits.timed_wait += wait
            waits.timed_seconds += seconds

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        waits = self._waits
        self._waits = _Waits()
        share = waits.timed_wait / waits.timed_seconds if waits.timed_seconds else math.nan
        own = (waits.total / waits.batches, waits.longest, share) if waits.batches else None
        reports = [report for report in gather_reports(trainer, own, across_ranks) if report is not None]
        if len(reports) < trainer.world_size:  # the slowest rank may be among the missing
            return {}
        means, longest, shares = (list(column) for column in zip(*reports, strict=True))
        if trainer.is_global_zero:
            self.rank_table = {"wait_seconds": means, "wait_max_seconds": longest, "wait_share": shares}
        slowest = means.index(max(means))
        return {
            "data/wait_seconds": means[slowest],
            "data/slowest_rank": slowest,
            "data/wait_share": shares[slowest],
            "data/wait_max_seconds": max(longest),
        }
