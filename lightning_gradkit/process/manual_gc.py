"""Garbage collection on the same steps on all ranks."""

import gc
from typing import Any

from ..core import arguments
from ..engine.callback import KitCallback
from ..engine.coordinator import status_of
from ..engine.framework import pl
from ..engine.run_status import RunStatus
from .compat import after_worker_fork, require_fork_hook

_YOUNG_GENERATIONS = 1
_ALL_GENERATIONS = 2


class _Suspension:
    """Keeps automatic collection off in this process. A forked worker would inherit that, and never collect."""

    def __init__(self) -> None:
        self.was_enabled = gc.isenabled()
        after_worker_fork(self, _Suspension.end)
        gc.disable()

    def end(self) -> None:
        if self.was_enabled:
            gc.enable()


class ManualGC(KitCallback):
    """Replace Python's automatic garbage collection, whose pause on any one rank holds up all the others.

    Args:
        every_n_steps: How often young objects are collected, which is quick. Validation counts its batches.
        warmup_steps: The first steps of each ``fit``, which keep automatic collection.
        full_every_n_steps: How often all objects are, which takes a tenth of a second or more.
    """

    def __init__(self, *, every_n_steps: int = 25, warmup_steps: int = 5, full_every_n_steps: int = 2000) -> None:
        super().__init__()
        self.every_n_steps = arguments.integer("every_n_steps", every_n_steps)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=0)
        self.full_every_n_steps = arguments.integer("full_every_n_steps", full_every_n_steps)
        self._status = RunStatus()
        self._steps = 0
        self._validation_batches = 0

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        require_fork_hook("ManualGC")
        self._status = status_of(trainer)
        self._steps = 0
        self._validation_batches = 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._kit_prepared and not self.warmup_steps:
            self.kit_undo.callback(_Suspension().end)

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._status.finished_steps > self._status.step:  # the batch has ended a step
            self._steps += 1
            if self._steps == self.warmup_steps:
                self.kit_undo.callback(_Suspension().end)
            self._collect_if_due(self._steps)

    def on_validation_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        # A count of its own: ranks may differ in their validation batches, and must not drift apart by it.
        self._validation_batches += 1
        self._collect_if_due(self._validation_batches)

    def _collect_if_due(self, count: int) -> None:
        if not self._kit_prepared or self._steps < self.warmup_steps:
            return
        if count % self.full_every_n_steps == 0:
            gc.collect(_ALL_GENERATIONS)
        elif count % self.every_n_steps == 0:
            gc.collect(_YOUNG_GENERATIONS)
