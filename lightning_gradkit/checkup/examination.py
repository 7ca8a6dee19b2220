"""Takes the checks through one fit: when to look, when to judge, and what to do if one of them fails."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..engine import compat
from ..engine.collectives import gather_objects, has_ranks
from ..engine.framework import pl
from .check import Check, Find
from .checks import CHECKS
from .run import EARLY_STEPS, Run
from .tracer import Compilation, Tracer

_FIRST_STEPS = 32
_REVIEW_AT_FIRST = 4  # steps between reviews, also within a look
_REVIEW_EARLY = 16
_REVIEW_LATER = 100  # rounded up to a log step
_POLL_EVERY = 16  # steps between two tests for a thaw, beside the one at the start of each epoch
_VALIDATIONS_TRACED = 3


class Examination:
    """No error of a check or of the shared bookkeeping leaves this class, and none keeps a rank from a collective.

    Attributes:
        not_run: For each check that cannot work, the reason.
    """

    def __init__(self, trainer: pl.Trainer, ignored: Collection[str], find: Find, log_interval: int) -> None:
        self.not_run: dict[str, str] = {}
        self.steps = 0
        self._trainer = trainer
        self._names = [kind.name for kind in CHECKS if kind.name not in ignored]
        self._checks: list[Check] = []
        self._listeners: dict[str, list[Check]] = {}
        interval = max(log_interval, 1)
        self._late_interval = math.ceil(_REVIEW_LATER / interval) * interval
        self._compilation = Compilation(trainer.lightning_module)
        self._tracer: Tracer | None = None
        self._has_failed = False
        self._has_run_a_batch = False  # the first shows whether the model compiles anything
        self._is_in_look = False  # between the start and the end of a batch
        self._wants_trace = False
        self._wants_gradients = True
        self._has_idle_optimizer = True
        self._validations = 0
        self._guarded(self._open, find)

    def _open(self, find: Find) -> None:
        self._run = Run(self._trainer, self._compilation)
        for kind in CHECKS:
            if kind.name not in self._names:
                continue
            strategy = self._trainer.strategy
            if (kind.needs_gradients or kind.needs_ratios) and isinstance(strategy, pl.strategies.DeepSpeedStrategy):
                self.not_run[kind.name] = "DeepSpeed keeps the gradients and the optimizer to itself"
            elif kind.needs_ratios and isinstance(strategy, pl.strategies.FSDPStrategy) and not self._run.matrices():
                self.not_run[kind.name] = "FSDPStrategy flattens the weight matrices"
            elif kind.shares or self._trainer.is_global_zero:
                self._checks.append(kind(self._run, find))

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        if self._has_failed:
            return None
        try:
            return action(*args)
        except Exception as error:  # noqa: BLE001 - an observer must not end the run
            self._has_failed = True
            self.not_run.update(dict.fromkeys(self._names, _failure(error)))
            return None

    def _ask(self, check: Check, event: str, *args: Any) -> Any:
        try:
            return getattr(check, event)(*args)
        except Exception as error:  # noqa: BLE001 - the other checks go on
            check.is_done = True
            self.not_run[check.name] = _failure(error)
            return None

    def _tell(self, event: str, *args: Any) -> None:
        if event not in self._listeners:
            default = getattr(Check, event)
            self._listeners[event] = [check for check in self._checks if getattr(type(check), event) is not default]
        for check in self._listeners[event]:
            if not check.is_done:
                self._ask(check, event, *args)

    def _is_review(self, steps: int) -> bool:
        """It depends on nothing but the step, so that all ranks agree."""
        if steps <= EARLY_STEPS:
            return steps % (_REVIEW_AT_FIRST if steps <= _FIRST_STEPS else _REVIEW_EARLY) == 0
        return (compat.logger_step(self._trainer) + 1) % self._late_interval == 0

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._guarded(self._before_batch, batch, batch_idx)

    def _before_batch(self, batch: Any, batch_idx: int) -> None:
        run = self._run
        if (batch_idx == 0 or self.steps % _POLL_EVERY == 0) and run.has_changed():
            run.begin_look()
            self._tell("begin_look")
        self._is_in_look = run.is_looking
        self._wants_trace = False
        self._wants_gradients = self._is_in_look or self._has_idle_optimizer or bool(run.ledger.waiting)
        if self._is_in_look:
            self._tell("before_batch", batch, batch_idx)
        is_close = run.is_close or (run.is_warming_up and self._is_review(self.steps + 1))
        if is_close and self._trainer.is_global_zero and not compat.is_accumulating(self._trainer):
            run.before_update()
            self._wants_trace = run.is_close and self._has_run_a_batch

    def training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._compilation.encloses_step():
            return step(*args, **kwargs)
        if not self._wants_trace:
            return self._compilation.run(step, *args, **kwargs)
        self._wants_trace = False  # a closure may run the step several times
        return self._trace(("begin_trace", "on_layer", "on_call", "end_trace"), step, args, kwargs)

    def before_validation_batch(self) -> None:
        self._wants_trace = self._validations < _VALIDATIONS_TRACED and self._trainer.is_global_zero

    def validation_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_traced = self._wants_trace and self._has_run_a_batch
        self._wants_trace = False
        self._has_run_a_batch = True
        if not is_traced:
            return self._compilation.run(step, *args, **kwargs)
        self._validations += 1
        events = "begin_validation", "on_validation_layer", "on_validation_call", "end_validation"
        return self._trace(events, step, args, kwargs)

    def _trace(self, events: tuple[str, ...], step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._guarded(self._search_for_compiled_parts)
        if self._has_failed:
            return step(*args, **kwargs)
        begin, on_layer, on_call, end = events
        self._tracer = Tracer(self._compilation, partial(self._tell, on_layer), partial(self._tell, on_call))
        self._tell(begin, args[0] if args else None)
        try:
            return self._tracer.run(step, *args, **kwargs)
        finally:
            self._tracer = None
            self._tell(end)

    def _search_for_compiled_parts(self) -> None:
        compilation = self._compilation
        compilation.search()
        if compilation.obstacle is not None:
            self.not_run.update({check.name: compilation.obstacle for check in self._checks if check.needs_trace})

    def _pause(self, is_paused: bool) -> None:
        if self._tracer is not None:
            self._tracer.is_paused = is_paused

    def wants_gradients(self) -> bool:
        """Manual optimization calls the next three from inside a compiled step, which must not depend on our state."""
        return torch.compiler.is_compiling() or self._wants_gradients

    @torch.compiler.disable
    def before_backward(self, loss: Tensor) -> None:
        if self._is_in_look:
            self._pause(True)
            self._tell("before_backward", loss)

    @torch.compiler.disable
    def after_backward(self) -> None:
        self._guarded(self._note_gradients)
        self._pause(False)

    def _note_gradients(self) -> None:
        self._run.ledger.note_gradients()

    @torch.compiler.disable
    def before_step(self, optimizer: Optimizer) -> None:
        self._pause(True)
        self._guarded(self._before_step, optimizer)
        self._pause(False)

    def _before_step(self, optimizer: Optimizer) -> None:
        run = self._run
        if optimizer not in self._trainer.optimizers:
            return
        run.stepped.add(self._trainer.optimizers.index(optimizer))
        self._has_idle_optimizer = len(run.stepped) < len(self._trainer.optimizers)
        if run.ledger.waiting and not run.module.automatic_optimization:  # gradients may be set by hand
            run.ledger.note_gradients()
        if self._is_in_look:
            self._tell("before_step", optimizer)

    def after_batch(self, outputs: Any) -> None:
        self._has_run_a_batch = True
        if self._wants_trace:  # the step went past us, inside compiled code
            self._guarded(self._search_for_compiled_parts)
        was_in_look = self._is_in_look
        self._is_in_look = False
        if compat.is_accumulating(self._trainer):
            return
        self.steps += 1
        self._guarded(self._count_step, outputs, was_in_look)
        if self._is_review(self.steps):
            self.review(is_last=False)
        elif was_in_look and not self._has_failed and self._run.age % _REVIEW_AT_FIRST == 0:
            self._guarded(self._run.read)
            self._judge(is_last=False)

    def _count_step(self, outputs: Any, was_in_look: bool) -> None:
        run = self._run
        run.after_update()
        run.note_loss(outputs)
        if was_in_look:
            self._tell("after_batch")
        run.steps = self.steps
        run.age += 1

    @np.errstate(all="ignore")  # the weights of a ruined run overflow
    def review(self, is_last: bool) -> None:
        """A collective."""
        self._guarded(self._read)
        if has_ranks(self._trainer):
            sharing = [check for check in self._checks if check.shares and not (check.is_done or self._has_failed)]
            everyone = gather_objects({check.name: self._ask(check, "share") for check in sharing})
            for check in sharing if self._trainer.is_global_zero else ():
                if not check.is_done:
                    self._ask(check, "compare", [shares.get(check.name) for shares in everyone])
        self._judge(is_last)

    def _read(self) -> None:
        self._run.read()
        if not self._run.is_looking:
            self._run.list_parts()  # a layer may have been added or replaced

    @np.errstate(all="ignore")
    def _judge(self, is_last: bool) -> None:
        if self._trainer.is_global_zero and not self._has_failed and self._run.looks:
            self._tell("review", is_last)


def _failure(error: Exception) -> str:
    return f"it met an error of its own, {type(error).__name__}: {str(error)[:200]}"
