"""The checks, by subject, and the one place through which events reach them."""

from contextlib import ExitStack
from functools import cache
from typing import Any

from torch import nn

from ...engine.collectives import gather_on_rank_zero
from ...engine.framework import pl
from ...storage.secrets import describe_error
from ..check import Check
from ..run import WatchedRun
from ..tracer import Call, Fields, Tracer
from .data import DataOrder, DataOverwritten, ValidationData
from .layers import BatchDimension, DeadUnits
from .losses import Broadcast, LossInput
from .lost_state import LostState
from .metric import Metric
from .no_gradient import NoGradient
from .optimizer import NotInOptimizer, NotUpdated, StaleGradients
from .progress import NotLearning, RateTooHigh
from .replicas import RepeatedBatches, ReplicaDrift
from .schedule import WrongSchedule
from .tokens import Labels, Padding, SeesAnswer
from .wrong_mode import DropoutInValidation, TrainsInEvalMode

# Causes come before their symptoms. Two classes may report under one name.
_KINDS: tuple[type[Check], ...] = (
    *(NotInOptimizer, NoGradient, NotUpdated, StaleGradients, WrongSchedule, LossInput, Broadcast, BatchDimension),
    *(SeesAnswer, Labels, Padding, ValidationData, DataOrder, DataOverwritten, RepeatedBatches, ReplicaDrift),
    *(Metric, LostState, TrainsInEvalMode, DropoutInValidation, DeadUnits, RateTooHigh, NotLearning),
)
CHECKS = tuple(dict.fromkeys(kind.name for kind in _KINDS))


class Checks:
    """The checks of one fit. No error of a check leaves this class: the check stands down, and is ``failed``."""

    def __init__(self) -> None:
        self.not_run: dict[str, str] = {}
        self.failed: set[str] = set()
        self._checks: list[Check] = []

    def start(self, run: WatchedRun, names: list[str]) -> None:
        strategy = run.trainer.strategy
        for kind in (kind for kind in _KINDS if kind.name in names):
            if kind.needs in ("gradients", "ratios") and isinstance(strategy, pl.strategies.DeepSpeedStrategy):
                self.not_run[kind.name] = "DeepSpeed keeps the gradients and the optimizer to itself"
            elif kind.needs == "ratios" and isinstance(strategy, pl.strategies.FSDPStrategy) and not run.matrices():
                self.not_run[kind.name] = "FSDPStrategy flattens the weight matrices"
            elif kind.shares or run.trainer.is_global_zero:
                self._checks.append(kind(run))
        self.tell("begin_fit")

    def fail(self, error: Exception, check: Check | None = None) -> None:
        """Stand one check down, or all."""
        for each in self._checks if check is None else [check]:
            each.is_done = True
            self.failed.add(each.name)
            self.not_run[each.name] = f"it met an error of its own, {describe_error(error, 240)}"

    def tell(self, event: str, *args: Any, to: list[Check] | None = None) -> dict[str, Any]:
        """Call a method of ``Check`` on those that are not done. Returns their answers, by name."""
        answers = {}
        for check in self._checks if to is None else to:
            try:
                if not check.is_done:
                    answers[check.name] = getattr(check, event)(*args)
            except Exception as error:  # noqa: BLE001 - the other checks go on
                self.fail(error, check)
        return answers

    def trace(self, stack: ExitStack, run: WatchedRun, batch: Any) -> None:
        """Show the step to the checks that ask for it, until ``stack`` closes."""
        stage = "training" if run.trainer.training else "validation"
        checks = [check for check in self._checks if stage in check.traces and not check.is_done]
        shown_layers = [check for check in checks if type(check).on_layer is not Check.on_layer]
        shown_calls = [check for check in checks if type(check).on_call is not Check.on_call]
        asking_for = cache(lambda name: [check for check in shown_calls if check.calls is None or name in check.calls])

        def on_layer(module: nn.Module, first_input: Any, output: Any) -> None:
            self.tell("on_layer", module, first_input, output, to=shown_layers)

        def on_call(call: Call) -> None:
            if call.name == "backward" and run.is_looking:  # Lightning knows of none but its own
                self.tell("before_backward")
            try:
                run.fields.follow(call)
            except Exception as error:  # noqa: BLE001 - an observer must not end the run
                self.fail(error)
            self.tell("on_call", call, to=asking_for(call.name))

        run.fields = Fields(batch)
        run.tracer = Tracer(run.compilation, on_layer, on_call)
        self.tell("begin_trace", batch, to=checks)
        stack.callback(self.tell, "end_trace", to=checks)
        stack.enter_context(run.tracer.watching())

    def compare_ranks(self) -> None:
        """A collective."""
        sharing = [check for check in self._checks if check.shares]
        everyone = gather_on_rank_zero(self.tell("share", to=sharing))
        for check in sharing if everyone else ():
            self.tell("compare", [shares.get(check.name) for shares in everyone or ()], to=[check])

    def review(self, run: WatchedRun, is_last: bool) -> tuple[list[str], dict[str, str], list[str]]:
        """Returns the checks that have judged, the others with their reasons, and those that only lacked steps."""
        for needs, obstacle in (("trace", run.compilation.obstacle), ("gradients", run.unseen_steps())):
            blind = [check for check in self._checks if obstacle and check.needs == needs]
            self.not_run.update({check.name: str(obstacle) for check in blind if check.name not in self.failed})
        self.tell("review", is_last)
        able = {check.name: check for check in self._checks if check.applies and check.name not in self.not_run}
        silent = [check for name, check in able.items() if name not in run.found]
        too_short = [check.name for check in silent if run.steps < check.least_steps]
        undecided = {check.name: check.doubt for check in silent if check.doubt}
        undecided |= dict.fromkeys(too_short, "the run was too short")
        return [name for name in able if name not in undecided], undecided, too_short
