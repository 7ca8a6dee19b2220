"""Seconds a step, and samples and tokens a second."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..core import arguments
from ..core.batch_size import sample_count
from ..engine import compat
from ..engine.framework import pl
from ..engine.member import Metrics
from .rank_reports import gather_reports, ranks_per_batch
from .step_clock import TimedCallback


@dataclass
class _Work:
    """NaN stands for a part that is unknown, and spreads to the sums."""

    seconds: float = 0.0
    samples: float = 0.0
    tokens: Tensor | float = 0

    def add(self, other: "_Work") -> None:
        self.seconds += other.seconds
        self.samples += other.samples
        self.tokens = self.tokens + other.tokens


class SpeedMonitor(TimedCallback):
    """Log the pace of training. The loader's time counts; warm-up, validation and checkpoints do not.

    ============================ ============================================================
    ``speed/step_seconds``       mean time of an optimizer step, with all its accumulated batches
    ``speed/samples_per_second`` over all ranks
    ``speed/tokens_per_second``  over all ranks, given ``count_tokens``
    ============================ ============================================================

    Args:
        count_tokens: A function that gives a batch's tokens. A tensor that it returns stays on the device.
        count_samples: A function that gives a batch's size. The length of its first tensor by default.
        warmup_steps: The first steps of each ``fit``, which are printed one by one and left out of the means.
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
        self._start()

    def _start(self) -> None:
        self._step, self._window, self._steps = _Work(), _Work(), 0
        self.restart_warmup()

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().prepare(trainer, pl_module)
        self._start()

    def restart_warmup(self) -> None:
        self._warmup_left = self.warmup_steps

    def needs_exact_time(self, trainer: pl.Trainer) -> bool:
        return self._warmup_left > 0 or super().needs_exact_time(trainer)

    def timed_batch(self, trainer: pl.Trainer, batch: Any, seconds: float | None, wait: float) -> None:
        samples = 0 if batch is None else sample_count(batch, self.count_samples)
        tokens = 0 if batch is None or self.count_tokens is None else self.count_tokens(batch)
        if isinstance(tokens, Tensor):
            tokens = tokens.detach().long().sum()  # a sum in half precision would soon stop growing
        self._step.add(
            _Work(math.nan if seconds is None else seconds, math.nan if samples is None else samples, tokens)
        )
        if compat.is_accumulating(trainer):
            return
        step, self._step = self._step, _Work()
        timed = not math.isnan(step.seconds)
        if self._warmup_left:
            self._warmup_left -= 1
            if timed:
                trainer.lightning_module.print(
                    f"gradkit, step {compat.logger_step(trainer)}: {step.seconds:.3f} s (warm-up)"
                )
        elif timed:
            self._window.add(step)
            self._steps += 1

    def collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        window, steps = self._window, self._steps
        self._window, self._steps = _Work(), 0
        own = [float(x) / steps for x in (window.seconds, window.samples, window.tokens)] if steps else None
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
