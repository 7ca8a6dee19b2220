"""A scheduler that is stepped in the wrong unit, and a rate that stays at or collapses to 0."""

import math
from typing import Any

from torch.optim import lr_scheduler

from .. import compat, source
from ..check import Check, Find
from ..run import Run

_LEAST_STEPS = 4
_LEAST_EPOCH = 4  # steps; with fewer, the two units are nearly the same
_LONG_WARMUP = 10  # nobody means so many epochs in a run that is no longer
_ENDLESS_WARMUP = 200  # nor so many in any run
_COLLAPSED = 1e-4  # of the highest rate
_PATIENCE = 32
_TROUGH = 0.05  # of the run so far; a cycle stays near 0 for less
_LATE = 0.7  # of the run, from where a rate near 0 is what many schedules want
_RUNS_TO_AN_END = ("T_max", "total_iters", "total_steps")
_LENGTHS = (*_RUNS_TO_AN_END, "T_0", "num_training_steps")


class Schedule(Check):
    name = "schedule"

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._first_counts: dict[int, int] = {}
        self._first_epoch = 0
        self._factors: dict[int, dict[int, float]] = {}  # by scheduler, the factor at its first counts
        self._low_since: int | None = None

    def begin_look(self) -> None:
        if self.run.looks == 1:
            self._first_epoch = self.run.trainer.current_epoch
            self._note_rate()
        for config in self.run.trainer.lr_scheduler_configs:
            self._first_counts.setdefault(id(config), getattr(config.scheduler, "last_epoch", 0))

    def _note_rate(self) -> None:
        if not self.run.top_rate() <= _COLLAPSED * self.run.peak_rate:
            self._low_since = None
        elif self._low_since is None:
            self._low_since = self.run.steps

    def review(self, is_last: bool) -> None:
        run = self.run
        self._note_rate()
        if run.steps < _LEAST_STEPS or not run.stepped:
            return
        for config in run.trainer.lr_scheduler_configs:
            if id(config) in self._first_counts and (problem := self._problem(config, is_last)):
                self.conclude([type(config.scheduler).__name__], f"{type(config.scheduler).__name__} {problem}.")
                return
        self._judge_rate()

    def _judge_rate(self) -> None:
        run = self.run
        if self._low_since is None or run.steps - self._low_since < max(_PATIENCE, _TROUGH * run.steps):
            return
        configs = run.trainer.lr_scheduler_configs
        names = [type(each).__name__ for each in [c.scheduler for c in configs] or run.trainer.optimizers]
        if not run.peak_rate:
            if run.trainer.current_epoch == 0 and any(map(self._warms_up_by_epoch, configs)):
                return
            if not any(map(run.has_moved, run.parts.optimized())):  # else the optimizer has a rate of its own
                self.conclude(
                    names,
                    f"The learning rate has been 0 for all {run.steps} steps, so nothing is trained. Set a rate "
                    'above 0, and if a warm-up starts at 0, return its scheduler with "interval": "step".',
                )
            return
        has_converged = any(config.reduce_on_plateau and config.interval == "epoch" for config in configs)
        total = run.planned()[1]
        if not has_converged and run.trainer.global_step / len(run.trainer.optimizers) < _LATE * total + _PATIENCE:
            self.conclude(
                names,
                f"The learning rate has fallen from {run.peak_rate:.2g} to {run.top_rate():.2g} long before the end of "
                "the run, so training has stopped. Check that the scheduler's lengths and its interval are in the "
                "same unit, and cover the whole run.",
            )

    def _warms_up_by_epoch(self, config: Any) -> bool:
        """Whether its function holds only a few epochs, and the run's. Its first epoch is then idle on purpose."""
        functions = getattr(config.scheduler, "lr_lambdas", ())
        numbers = {number for function in functions for number in source.numbers_in(function)}
        longest = max(numbers - {self.run.trainer.max_epochs}, default=0)
        return config.interval == "epoch" and 1 < longest < min(_LONG_WARMUP, self.run.trainer.max_epochs or math.inf)

    def _problem(self, config: Any, is_last: bool) -> str | None:
        run = self.run
        scheduler = config.scheduler
        per_epoch, total = run.planned()
        if per_epoch < _LEAST_EPOCH or config.reduce_on_plateau or not hasattr(scheduler, "last_epoch"):
            return None
        advanced = scheduler.last_epoch - self._first_counts[id(config)]
        finished = run.trainer.current_epoch - self._first_epoch
        epochs = run.trainer.max_epochs if math.isinf(per_epoch) else total / per_epoch
        epochs = math.inf if epochs is None or epochs < 0 or math.isinf(epochs) else math.ceil(epochs)
        automatic = run.module.automatic_optimization
        if advanced >= 0.75 * run.steps:
            reason = _meant_for_epochs(scheduler, epochs, total)
            way = 'Return it with "interval": "epoch"' if automatic else "Step it once an epoch"
            return reason and f"is stepped on every step, but {reason}. {way}, or give its lengths in steps"
        if not automatic and scheduler.optimizer not in [run.trainer.optimizers[index] for index in run.stepped]:
            return None
        # A manual step may go with every nth batch, which only the end of an epoch tells from once an epoch.
        is_by_epoch = config.interval == "epoch" if automatic else finished > 0
        if not automatic and not advanced:
            is_overdue = finished > 1 if config.interval == "epoch" else run.steps >= _PATIENCE
            if is_overdue and (is_last or config.interval == "step") and run.top_rate() == run.peak_rate:
                return "is never stepped, as Lightning leaves that to manual optimization. Call lr_schedulers().step()"
        elif is_by_epoch and advanced <= finished + 1:
            reason = self._meant_for_steps(scheduler, epochs, per_epoch, total)
            way = 'Return it with "interval": "step"' if automatic else "Step it after every optimizer step"
            return reason and f"is stepped once an epoch, but {reason}. {way}, or give its lengths in epochs"
        return None

    def _meant_for_steps(self, scheduler: Any, epochs: float, per_epoch: float, total: float) -> str | None:
        run_length = f"the run has {epochs:.0f} epoch{'s' * (epochs > 1)}" if epochs < math.inf else "that is in epochs"
        warmup = self._warmup(scheduler)
        if warmup >= _ENDLESS_WARMUP or warmup >= max(_LONG_WARMUP, epochs):
            return f"its warm-up is {warmup:.0f} long, and {run_length}"
        is_stream = math.isinf(per_epoch)  # its epochs cannot be counted, but they are far fewer than its steps
        for length in _lengths(scheduler, per_epoch, total):
            is_in_steps = 0.75 * total <= length <= 1.1 * total or length == per_epoch
            if is_in_steps and (is_stream or length > 2 * epochs):
                return f"it is {length:.0f} long, like {'an epoch' if length == per_epoch else 'the run'} in steps"
        return None

    def _warmup(self, scheduler: Any) -> float:
        """How many of its own steps the scheduler takes to reach its peak. 0 if that is not known."""
        if isinstance(scheduler, lr_scheduler.LinearLR):
            return scheduler.total_iters if scheduler.start_factor < scheduler.end_factor else 0
        if isinstance(scheduler, lr_scheduler.CyclicLR):
            return scheduler.total_size * scheduler.step_ratio
        if inner := compat.inner_schedulers(scheduler):
            return min([self._warmup(inner[0]), *compat.switch_points(scheduler)[:1]])
        named = _named_numbers(scheduler)
        for name, value in named.items():
            if "warm" in name and "epoch" not in name and value >= 1:
                return value
        return self._observed_warmup(scheduler) if isinstance(scheduler, lr_scheduler.LambdaLR) else 0

    def _observed_warmup(self, scheduler: Any) -> float:
        """The length of a straight ramp, from its first factors. One factor will do if the function holds it."""
        base = float(scheduler.base_lrs[0])
        factors = self._factors.setdefault(id(scheduler), {})
        if 0 < base < 0.5 and scheduler.last_epoch < 3:  # with a base of 1, the function gives the rate itself
            factors.setdefault(scheduler.last_epoch, float(scheduler.get_last_lr()[0]) / base)
        for count, factor in factors.items():
            for start in (0, 1) if 0 < factor < 1 else ():
                length = (count + start) / factor
                is_held = any(math.isclose(length, n) for n in source.numbers_in(scheduler.lr_lambdas[0]))
                fits = [math.isclose(value, (other + start) / max(length, 1)) for other, value in factors.items()]
                if all(fits) and (is_held or len(fits) > 1):
                    return length
        return 0


def _named_numbers(scheduler: Any) -> dict[str, float]:
    """The settings of a scheduler, and of a LambdaLR's partial function, as transformers builds it."""
    settings = dict(vars(scheduler))
    for function in getattr(scheduler, "lr_lambdas", ()):
        settings.update(getattr(function, "keywords", {}))
    return {name: value for name, value in settings.items() if type(value) in (int, float)}


def _lengths(scheduler: Any, per_epoch: float, total: float) -> list[float]:
    lengths = [value for name, value in _named_numbers(scheduler).items() if name in _LENGTHS]
    for function in getattr(scheduler, "lr_lambdas", ()):
        numbers = source.numbers_in(function)
        if total in numbers and (per_epoch == total or per_epoch not in numbers):  # else it converts the units itself
            lengths.append(total)
    inner = compat.inner_schedulers(scheduler)
    return lengths + [length for part in inner for length in _lengths(part, per_epoch, total)]


def _meant_for_epochs(scheduler: Any, epochs: float, total: float) -> str | None:
    if math.isinf(total):
        return None
    if isinstance(scheduler, lr_scheduler.MultiStepLR):
        last = max(scheduler.milestones, default=math.inf)
        return f"its last milestone is {last} and the run has {total:.0f} steps" if last <= epochs else None
    if isinstance(scheduler, lr_scheduler.StepLR | lr_scheduler.ExponentialLR) and 0 < scheduler.gamma < 1:
        period = getattr(scheduler, "step_size", 1)
        to_collapse = period * math.log(_COLLAPSED) / math.log(scheduler.gamma)
        if period <= epochs and to_collapse < _LATE * total:
            return f"at that pace the rate is next to 0 after {to_collapse:.0f} of {total:.0f} steps"
    is_ramp_up = isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.start_factor < scheduler.end_factor
    length = next((vars(scheduler)[name] for name in _RUNS_TO_AN_END if name in vars(scheduler)), math.inf)
    if abs(length - epochs) <= 1 and not is_ramp_up and not isinstance(scheduler, lr_scheduler.ConstantLR):
        return f"it is {length} long, like the run in epochs, and the run has {total:.0f} steps"
    return None
