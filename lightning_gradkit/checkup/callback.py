"""The callback that takes the checks through a fit: when to look, when to judge, and what to do if one fails."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import arguments
from ..core.names import matches, short_list
from ..core.warning import warn
from ..engine.callback import KitCallback
from ..engine.collectives import has_ranks
from ..engine.compat import is_accumulating, logger_step
from ..engine.framework import pl
from ..engine.patches import wrap
from . import compat
from .checks import CHECKS, Checks
from .run import EARLY_STEPS, WatchedRun

_ANNOUNCE_AFTER = 8  # steps, by when it is known which checks cannot run
_FIRST_STEPS = 32
_REVIEW_AT_FIRST = 4  # steps between reviews, also within a look
_REVIEW_EARLY = 16
_REVIEW_LATER = 100  # rounded up to a log step
_POLL_EVERY = 16  # steps between two tests for a thaw, beside the one at the start of each epoch
_VALIDATIONS_TRACED = 3


def _entry(value: Any) -> str:
    check, colon, pattern = str(value).partition(":")
    check = arguments.choice("ignore", check.replace("-", "_"), CHECKS)
    if colon and not pattern.strip():
        raise ValueError(f"ignore={value!r} names nothing after the colon. Write {check!r}, or '{check}:head'.")
    return check + colon + pattern.strip()


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    """For a method that takes the run. An error in the work that the checks share makes them all stand down."""

    @wraps(method)
    def guarded(self: "Checkup", *args: Any) -> None:
        if self._run is not None:
            try:
                method(self, self._run, *args)
            except Exception as error:  # noqa: BLE001 - an observer must not end the run
                self._checks.fail(error)
                self._run = None

    return guarded


class Checkup(KitCallback):
    """Watch the real run for bugs that raise no error, and name each once, as an incident of the kind ``finding``.

    It changes neither weights nor random streams. docs/checkup.md describes the checks.

    Args:
        ignore: Checks to leave out, such as ``"dead_units"``. ``"no_gradient:heads.*"`` leaves out only the
            parameters, modules or lines that the pattern names.

    Attributes:
        findings: On rank 0, a dict of ``check``, ``step``, ``names``, ``message``, ``headline`` and ``cure`` each.
        checks_run: The checks that have reached a verdict.
        not_run: For each check that could not work in this set-up, the reason.
        undecided: For each check that had too little to judge by, the reason.
        too_short: Those of them that only lacked steps.
    """

    kit_state_version = 2
    _step_patch: ExitStack | None = None  # only during a look

    def __init__(self, ignore: str | Sequence[str] | None = ()) -> None:
        super().__init__()
        self.ignore = tuple(map(_entry, arguments.listed(ignore)))
        self._make_run: Callable[..., WatchedRun] = WatchedRun
        self._checks = Checks()
        self._run: WatchedRun | None = None
        self._steps = 0
        self._validation_trace = ExitStack()
        self._is_resting = False  # nothing is to be done before a batch, but for the regular tests
        self._wants_trace = False
        self._wants_gradients = False
        self._announced: set[str] = set()  # as not run, before a resume
        self.kit_reset()

    def kit_reset(self) -> None:
        self.findings: list[dict[str, Any]] = []
        self.checks_run: list[str] = []
        self.not_run: dict[str, str] = {}
        self.undecided: dict[str, str] = {}
        self.too_short: list[str] = []
        self._stored: dict[str, Any] = {}

    def kit_save_state(self) -> dict[str, Any]:
        """A resumed run is examined afresh, as its code may have changed, but nothing is said twice."""
        self._checks.tell("save")
        return {"findings": list(map(dict, self.findings)), "not_run": dict(self.not_run), "stored": dict(self._stored)}

    def kit_load_state(self, state: dict[str, Any]) -> None:
        self.kit_reset()
        self.findings = [{"headline": each["message"], "cure": "", **each} for each in state["findings"]]
        self.not_run = dict(state["not_run"])
        self._stored = dict(state.get("stored", {}))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._steps = 0
        self._checks = Checks()
        names = [name for name in CHECKS if name not in self.ignore]
        try:
            compat.check_requirements("Checkup")
            self._run = self._make_run(trainer, self.kit_undo)
            self._checks.start(self._run, names)
        except Exception as error:  # noqa: BLE001 - an observer must not end the run
            self._run = None
            self._checks.not_run = dict.fromkeys(names, str(error))
            if trainer.is_global_zero:
                warn(f"No check of the checkup runs, and training goes on. {error}")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Under FSDP, the checkpoint is loaded only after ``on_fit_start``."""
        self._announced = set(self.not_run)
        self.not_run = {}
        if self._run is not None:
            self._run.stored = self._stored

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        is_poll = batch_idx == 0 or self._steps % _POLL_EVERY == 0
        is_last = batch_idx + 1 == trainer.num_training_batches
        if is_poll or is_last or not self._is_resting:
            self._begin_batch(batch, batch_idx, is_poll, is_last)

    @_guarded
    def _begin_batch(self, run: WatchedRun, batch: Any, batch_idx: int, is_poll: bool, is_last: bool) -> None:
        trainer = run.trainer
        if is_poll and run.begin_look_if_changed():
            self._checks.tell("begin_look")
        if batch_idx == 0:
            self._checks.tell("begin_epoch")
        if is_last:
            self._checks.tell("before_last_batch")
        is_looking = run.is_looking
        if is_looking:
            self._checks.tell("before_batch", batch, batch_idx)
            if self._step_patch is None:
                run.compilation.note_unwatched_compiles()
                self._step_patch = ExitStack()
                wrap(self._step_patch, trainer.strategy, "training_step", self._run_step)
        elif self._step_patch is not None and not run.compilation.has_hidden_code:  # else it would compile again
            self._lift_patch()
        self._is_resting = not (is_looking or run.is_warming_up)
        self._wants_trace = False
        self._wants_gradients = is_looking or bool(run.without_gradient) or len(run.stepped) < len(trainer.optimizers)
        is_traced = is_looking and run.is_traced_step
        is_measured = is_traced or (run.is_warming_up and self._is_review(trainer, self._steps + 1))
        if is_measured and trainer.is_global_zero and not is_accumulating(trainer):
            run.before_update()
            self._wants_trace = is_traced

    def _lift_patch(self) -> None:
        if self._step_patch is not None:
            self._step_patch.close()
            self._step_patch = None

    def _run_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._run is None or self._run.compilation.encloses_step():
            return step(*args, **kwargs)
        with ExitStack() as stack:
            self._watch_training(stack, args[0] if args else None)
            return step(*args, **kwargs)

    @_guarded
    def _watch_training(self, run: WatchedRun, stack: ExitStack, batch: Any) -> None:
        """The first step is not traced, as it shows what gets compiled."""
        if self._wants_trace and run.has_trained:
            self._checks.trace(stack, run, batch)
        else:
            stack.enter_context(run.compilation.watching())
        run.has_trained = True
        self._wants_trace = False  # a closure may run the step several times

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._validation_trace.close()  # a step that fetches its own batches ends without its hook
        if trainer.is_global_zero:
            self._begin_validation_batch(batch, batch_idx, dataloader_idx)

    @_guarded
    def _begin_validation_batch(self, run: WatchedRun, batch: Any, batch_idx: int, loader_index: int) -> None:
        self._checks.tell("before_validation_batch", batch, batch_idx, loader_index)
        if not run.compilation.has_run:
            self._validation_trace.enter_context(run.compilation.watching())
        elif run.validations_traced < _VALIDATIONS_TRACED:
            run.validations_traced += 1
            self._checks.trace(self._validation_trace, run, batch)

    def on_validation_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._validation_trace.close()

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._validation_trace.close()
        self._checks.tell("end_validation")

    # Manual optimization calls the next three from inside a compiled step, which must not depend on our state.

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if torch.compiler.is_compiling() or not self._is_resting:
            self._before_backward()

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if torch.compiler.is_compiling() or self._wants_gradients:
            self._after_backward()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if torch.compiler.is_compiling() or self._wants_gradients:
            self._before_step(optimizer)

    @torch.compiler.disable
    @_guarded
    def _before_backward(self, run: WatchedRun) -> None:
        if run.is_looking:
            run.tracer.is_paused = True
            self._checks.tell("before_backward")

    @torch.compiler.disable
    @_guarded
    def _after_backward(self, run: WatchedRun) -> None:
        run.note_gradients()
        run.tracer.is_paused = False

    @torch.compiler.disable
    @_guarded
    def _before_step(self, run: WatchedRun, optimizer: Optimizer) -> None:
        if optimizer in run.trainer.optimizers:
            run.tracer.is_paused = True
            run.note_step(optimizer)
            if run.is_looking:
                self._checks.tell("before_step", optimizer)
            run.tracer.is_paused = False

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if is_accumulating(trainer):
            return
        self._steps += 1
        is_review = self._is_review(trainer, self._steps)
        self._count_step(outputs, is_review)
        if is_review:
            self._review(trainer, is_last=False)
        self._announce(trainer, is_settled=self._steps >= _ANNOUNCE_AFTER)

    @_guarded
    def _count_step(self, run: WatchedRun, outputs: Any, is_review: bool) -> None:
        was_looking = run.is_looking
        run.after_update(outputs)
        if was_looking:
            self._checks.tell("after_batch")
        run.steps = self._steps
        run.age += 1
        if was_looking and run.age % _REVIEW_AT_FIRST == 0 and not is_review:
            run.read()
            self._judge(False)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._checks.tell("end_epoch")

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._review(trainer, is_last=True)
        self._checks.tell("save")
        self._announce(trainer, is_settled=True)

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._validation_trace.close()
        self._lift_patch()
        self._checks = Checks()
        self._run = None

    def _is_review(self, trainer: pl.Trainer, steps: int) -> bool:
        """It depends on nothing but the step, so that all ranks agree."""
        if steps <= EARLY_STEPS:
            return steps % (_REVIEW_AT_FIRST if steps <= _FIRST_STEPS else _REVIEW_EARLY) == 0
        interval = max(self.kit_log_interval(trainer), 1)
        return (logger_step(trainer) + 1) % (math.ceil(_REVIEW_LATER / interval) * interval) == 0

    def _review(self, trainer: pl.Trainer, is_last: bool) -> None:
        """A collective, which a rank also enters if its checks have stood down."""
        self._read()
        if has_ranks(trainer):
            self._checks.compare_ranks()
        self._judge(is_last)

    @_guarded
    def _read(self, run: WatchedRun) -> None:
        self._is_resting = False  # a warm-up may have begun, or the last gradient have come
        run.read()
        if run.steps > EARLY_STEPS:
            run.list_model()

    @_guarded
    @np.errstate(all="ignore")  # the weights of a ruined run overflow
    def _judge(self, run: WatchedRun, is_last: bool) -> None:
        if run.trainer.is_global_zero and run.looks:
            self.checks_run, self.undecided, self.too_short = self._checks.review(run, is_last)

    def _announce(self, trainer: pl.Trainer, is_settled: bool) -> None:
        """Between steps, so that no listener runs inside a trace."""
        while self._run is not None and self._run.waiting:
            self._report_finding(trainer, *self._run.waiting.pop(0))
        if not is_settled or self._checks.not_run.keys() <= self.not_run.keys():
            return
        self.not_run = dict(self._checks.not_run)
        self.checks_run = [name for name in self.checks_run if name not in self.not_run]
        if new := {name: reason for name, reason in self.not_run.items() if name not in self._announced}:
            self._announced.update(new)
            message = f"Checkup could not run {', '.join(new)}: {'; '.join(dict.fromkeys(new.values()))}."
            self.kit_report(trainer, "checks_not_run", message, quiet=self._checks.failed.isdisjoint(new), checks=new)

    def _report_finding(self, trainer: pl.Trainer, check: str, names: list[str], *texts: str) -> None:
        patterns = [entry.partition(":")[2] for entry in self.ignore if entry.startswith(f"{check}:")]
        known = {name for finding in self.findings if finding["check"] == check for name in finding["names"]}
        new = [name for name in names if name not in known and not matches(name, patterns)]
        if new:
            headline, cure, details = (text.replace("{names}", short_list(new)) for text in texts)
            message = " ".join(filter(None, (f"{headline}.", details, cure)))
            finding: dict[str, Any] = {"check": check, "names": new, "headline": headline, "cure": cure}
            self.findings.append({**finding, "message": message, "step": logger_step(trainer)})
            self.kit_report(trainer, "finding", message, **finding)
