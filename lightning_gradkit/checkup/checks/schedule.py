"""A scheduler whose lengths are in the wrong unit, and a rate that stays at or collapses to 0."""

import math
from collections.abc import Sized
from typing import Any

from torch.optim import lr_scheduler

from .. import compat
from ..check import Check

_LEAST_EPOCH = 4  # steps; with fewer, the two units are nearly the same
_LONG_WARMUP = 10  # nobody means so many epochs in a run that is no longer
_ENDLESS_WARMUP = 200  # nor so many in any run
_COLLAPSED = 1e-4  # of the highest rate
_PATIENCE = 32
_TROUGH = 0.05  # of the run so far; a cycle stays near 0 for less
_LATE = 0.7  # of the run, from where a rate near 0 is what many schedules want
_RUNS_TO_AN_END = ("T_max", "total_iters", "total_steps", "num_training_steps")


class WrongSchedule(Check):
    name = "schedule"
    least_steps = 4

    def begin_fit(self) -> None:
        if not self.run.knows_job_length:
            self.doubt = "without max_epochs or max_steps, the job's length is not known"
        self._first_counts: dict[int, int] = {}
        self._factors: dict[int, dict[int, float]] = {}  # by scheduler, the factor at its first counts
        self._per_epoch = self._total = self._epochs = math.inf  # the plan; the first two are in steps

    def begin_look(self) -> None:
        if self.run.looks == 1:
            self._first_epoch = self.run.trainer.current_epoch
            self._low_since: int | None = 0 if self.run.top_rate() == 0 else None
        for config in self.run.trainer.lr_scheduler_configs:
            self._first_counts.setdefault(id(config), getattr(config.scheduler, "last_epoch", 0))

    def _read_plan(self) -> None:
        trainer = self.run.trainer
        steps = trainer.num_training_batches / trainer.accumulate_grad_batches
        self._per_epoch = math.inf if math.isinf(steps) else max(1, math.ceil(steps))
        if self.run.knows_job_length:
            self._epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 1
            max_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
            self._total = min(self._per_epoch * self._epochs, max_steps)
            if math.isfinite(self._per_epoch + self._total):
                self._epochs = math.ceil(self._total / self._per_epoch)

    def review(self, is_last: bool) -> None:
        run = self.run
        if not run.top_rate() <= _COLLAPSED * run.peak_rate:
            self._low_since = None
        elif self._low_since is None:
            self._low_since = run.steps
        if run.steps < self.least_steps or not run.stepped:
            return
        self._read_plan()
        for config in run.trainer.lr_scheduler_configs:
            if id(config) in self._first_counts and not self.is_done:
                self._judge_scheduler(config, is_last)
        if self._low_since is not None and not self.is_done:
            self._judge_rate(run.steps - self._low_since)

    def _judge_rate(self, low_for: int) -> None:
        run = self.run
        if low_for < max(_PATIENCE, _TROUGH * run.steps):
            return
        configs = run.trainer.lr_scheduler_configs
        names = [type(each).__name__ for each in [c.scheduler for c in configs] or run.trainer.optimizers]
        by_epoch = [config for config in configs if config.interval == "epoch"]
        if not run.peak_rate:
            may_warm_up = by_epoch and run.trainer.current_epoch == 0 and self._epochs > 1
            if not (may_warm_up or any(map(run.has_moved, run.optimized()))):  # it may have a rate of its own
                cure = 'Set a rate above 0, and if a warm-up starts at 0, return its scheduler with "interval": "step".'
                self.conclude(names, f"The learning rate has been 0 for all {run.steps} steps", cure)
            return
        is_early = run.trainer.global_step / len(run.trainer.optimizers) < _LATE * self._total + _PATIENCE
        if is_early and run.knows_job_length and not any(config.reduce_on_plateau for config in by_epoch):
            self.conclude(
                names,
                "The learning rate has collapsed long before the end of the run",
                "Check that the scheduler's lengths and its interval are in the same unit, and cover the whole run.",
                f"It has fallen from {run.peak_rate:.2g} to {run.top_rate():.2g}, so training has stopped.",
            )

    def _judge_scheduler(self, config: Any, is_last: bool) -> None:
        run = self.run
        scheduler = config.scheduler
        if self._per_epoch < _LEAST_EPOCH or config.reduce_on_plateau or not hasattr(scheduler, "last_epoch"):
            return
        names = [type(scheduler).__name__]
        advanced = scheduler.last_epoch - self._first_counts[id(config)]
        finished = run.trainer.current_epoch - self._first_epoch
        automatic = run.module.automatic_optimization
        if advanced >= 0.75 * run.steps:
            if reason := self._meant_for_epochs(scheduler):
                way = 'Return it with "interval": "epoch"' if automatic else "Step it once an epoch"
                cure = f"{way}, or give its lengths in steps."
                self.conclude(names, "{names} is stepped on every step", cure, reason)
            elif automatic and (reason := self._counts_no_steps(scheduler)):
                cure = "Take its length from trainer.estimated_stepping_batches."
                self.conclude(names, "{names} is far longer than the run", cure, reason)
        elif not automatic and scheduler.optimizer not in [run.trainer.optimizers[index] for index in run.stepped]:
            return
        elif not automatic and not advanced:
            is_overdue = finished > 1 if config.interval == "epoch" else run.steps >= _PATIENCE
            if is_overdue and (is_last or config.interval == "step") and run.top_rate() == run.peak_rate:
                details = "Under manual optimization, Lightning leaves that to you."
                self.conclude(names, "{names} is never stepped", "Call self.lr_schedulers().step().", details)
        # A manual step may go with every nth batch, which only the end of an epoch tells from once an epoch.
        elif config.interval == "epoch" if automatic else finished > 0:
            reason = self._meant_for_steps(scheduler)
            if reason and advanced <= finished + 1:
                way = 'Return it with "interval": "step"' if automatic else "Step it after every optimizer step"
                cure = f"{way}, or give its lengths in epochs."
                self.conclude(names, "{names} is stepped once an epoch", cure, reason)

    def _meant_for_steps(self, scheduler: Any) -> str | None:
        warmup = self._warmup(scheduler)
        if warmup >= _ENDLESS_WARMUP or warmup >= max(_LONG_WARMUP, self._epochs):
            return f"So its warm-up lasts {warmup:.0f} epochs."
        is_stream = math.isinf(self._per_epoch)  # its epochs cannot be counted, but they are far fewer than its steps
        for length in _lengths(scheduler, (*_RUNS_TO_AN_END, "T_0")):
            is_in_steps = 0.75 * self._total <= length <= 1.1 * self._total or length == self._per_epoch
            if is_in_steps and (is_stream or length > 2 * self._epochs):
                whole = "an epoch" if length == self._per_epoch else "the run"
                return f"But it is {length:.0f} long, like {whole} in steps."
        return None

    def _meant_for_epochs(self, scheduler: Any) -> str | None:
        if math.isinf(self._total):
            return None
        if isinstance(scheduler, lr_scheduler.MultiStepLR):
            last = max(scheduler.milestones, default=math.inf)
            reason = f"But its last milestone is {last}, in a run of {self._total} steps."
            return reason if last <= self._epochs else None
        if isinstance(scheduler, lr_scheduler.StepLR | lr_scheduler.ExponentialLR) and 0 < scheduler.gamma < 1:
            period = getattr(scheduler, "step_size", 1)
            to_collapse = period * math.log(_COLLAPSED) / math.log(scheduler.gamma)
            if period <= self._epochs and to_collapse < _LATE * self._total:
                return f"At that pace the rate is next to 0 after {to_collapse:.0f} of {self._total} steps."
        is_ramp_up = isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.start_factor < scheduler.end_factor
        length = next((vars(scheduler)[name] for name in _RUNS_TO_AN_END if name in vars(scheduler)), math.inf)
        if abs(length - self._epochs) <= 1 and not is_ramp_up and not isinstance(scheduler, lr_scheduler.ConstantLR):
            return f"But it is {length} long, like the run in epochs, and the run has {self._total} steps."
        return None

    def _counts_no_steps(self, scheduler: Any) -> str | None:
        """A length that is just the run's samples, or its batches on all ranks or before accumulation."""
        trainer = self.run.trainer
        dataset = getattr(trainer.train_dataloader, "dataset", None)
        batches = trainer.num_training_batches
        counts = {batches: "batches", batches * trainer.world_size: "batches"}
        if isinstance(dataset, Sized):
            counts[len(dataset)] = "samples"
        for length in _lengths(scheduler, _RUNS_TO_AN_END) if trainer.max_steps == -1 else ():
            for count, unit in counts.items():
                if length > 1.5 * self._total and 0.9 * count * self._epochs <= length <= 1.02 * count * self._epochs:
                    return f"It is {length} long, like the run in {unit}, and the run has {self._total} steps."
        return None

    def _warmup(self, scheduler: Any) -> float:
        """How many of its own steps the scheduler takes to reach its peak. 0 if that is not known."""
        if isinstance(scheduler, lr_scheduler.LinearLR):
            return scheduler.total_iters if scheduler.start_factor < scheduler.end_factor else 0
        if isinstance(scheduler, lr_scheduler.CyclicLR):
            return scheduler.total_size * scheduler.step_ratio
        parts, switches = compat.sequence_of(scheduler)
        if parts:
            return min([self._warmup(parts[0]), *switches[:1]])
        for name, value in _settings(scheduler).items():
            if "warm" in name and "epoch" not in name and value >= 1:
                return value
        # The slope of a straight ramp shows in its first two factors. With a base of 1, they are the rate itself.
        factors = self._factors.setdefault(id(scheduler), {})
        has_factor = isinstance(scheduler, lr_scheduler.LambdaLR) and 0 < scheduler.base_lrs[0] < 0.5
        if has_factor and scheduler.last_epoch < 2:
            factors.setdefault(scheduler.last_epoch, float(scheduler.get_last_lr()[0] / scheduler.base_lrs[0]))
        is_ramp = len(factors) == 2 and 0 <= 1.99 * factors[0] < factors[1] < 1
        return round(1 / (factors[1] - factors[0])) if is_ramp else 0


def _settings(scheduler: Any) -> dict[str, float]:
    """The numbers of a scheduler, and of a LambdaLR's partial function, as transformers builds it."""
    settings = dict(vars(scheduler))
    for function in getattr(scheduler, "lr_lambdas", ()):
        settings.update(getattr(function, "keywords", {}))
    return {name: value for name, value in settings.items() if type(value) in (int, float)}


def _lengths(scheduler: Any, names: tuple[str, ...]) -> list[float]:
    inner = [length for part in compat.sequence_of(scheduler)[0] for length in _lengths(part, names)]
    return [value for name, value in _settings(scheduler).items() if name in names] + inner
