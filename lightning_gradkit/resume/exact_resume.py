"""Resuming a run bit for bit, from a checkpoint taken anywhere."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..core import arguments
from ..core.names import short_list
from ..core.requirements import TESTED_VERSIONS
from ..core.warning import warn
from ..engine.callback import KitCallback, check_state_version
from ..engine.coordinator import meetings_of
from ..engine.framework import pl
from ..engine.incidents import log
from ..engine.meetings import Meetings
from . import compat, compat_loops
from .batch_progress import BatchProgress
from .callbacks import lasting_stop
from .point import FRESH, TRAINED, VALIDATED, Point, absent_ranks, pack, unreadable
from .recorder import Recorder
from .resumption import Resumption
from .weights import WeightWatch

_CHECKED_BATCHES = ("step_schedulers", "after_batch")  # the last event that is due by the end of each


class ExactResume(KitCallback):
    """Make a resumed run see the same samples, and reach the same weights, as one that never stopped.

    Every checkpoint of the Trainer gains each rank's data position and random state. The callback must be
    present both when the checkpoint is saved and when it is loaded, and it changes nothing in a run that
    does not stop. A resume checks itself against fingerprints of the weights and the optimizer's state, puts
    back what start-up hooks have changed, and where it cannot be exact, warns and says why.

    Args:
        fast_forward: How to pass over the used batches of an epoch. ``"auto"`` skips their indices, checks the
            last batch against the checkpoint, and loads them all only if it differs. ``"skip"`` never falls
            back to loading, and ``"load"`` never skips. Iterable datasets have no indices to skip.
        repeat_epoch_start: Call ``on_train_epoch_start`` again when resuming inside an epoch, so that what it
            sets up is there. Its effects on anything that the checkpoint holds are undone.

    Example::

        trainer = L.Trainer(callbacks=[gk.ExactResume(), ModelCheckpoint(every_n_train_steps=500)])
        trainer.fit(model, loader, ckpt_path="epoch=0-step=1500.ckpt")
    """

    kit_state_version = 3

    def __init__(self, *, fast_forward: str = "auto", repeat_epoch_start: bool = True) -> None:
        super().__init__()
        self.fast_forward = arguments.choice("fast_forward", fast_forward, ("auto", "skip", "load"))
        self.repeat_epoch_start = arguments.flag("repeat_epoch_start", repeat_epoch_start)
        self._recorder: Recorder | None = None  # during a fit
        self._resuming = ExitStack()  # holds a Resumption's wrappers, which a second load replaces
        self._loaded: dict[str, Any] | None = None  # passed on until the run has moved
        self._batches = 0
        # These outlast the fit, for a checkpoint that is saved after it.
        self._final: Point | None = None
        self._weights = WeightWatch()
        self._meetings: Meetings | None = None

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        feature = type(self).__name__
        compat_loops.check(feature, trainer)
        compat.check(feature, pl_module)
        self._batches = 0
        self._final = None
        self._loaded = None
        self._meetings = meetings_of(trainer)
        self._weights = WeightWatch()
        self._recorder = Recorder(trainer, self.kit_undo, self._weights)
        self.kit_undo.callback(self._resuming.close)

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        if self._recorder is not None:
            self._final = self._recorder.point() if self._recorder.problems else self._recorder.earlier_point
            self._recorder = None

    @torch.compiler.disable
    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._batch is not None:
            self._batch.has_run_backward = True

    @torch.compiler.disable
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._batch is not None:
            self._batch.stepped_optimizers.add(id(optimizer))

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._batch is not None:
            self._batch.outputs = outputs
            self._batch.kit_has_seen_it = True
        if self._batches < len(_CHECKED_BATCHES):
            self._check_wrappers(_CHECKED_BATCHES[self._batches])
            self._batches += 1

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._recorder is not None and self._recorder.stage == TRAINED:
            self._recorder.stage = VALIDATED

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._recorder is None:
            return
        self._check_wrappers("end_epoch" if self._batches > 1 else "open_epoch")
        if any(each.jumped_again() for each in self._recorder.taps):
            problem = "the epoch after it was as short as the rest of the resumed one (load_state_dict must act once)"
            self._resumed(trainer, [problem])

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not in `state_dict`, which anyone may call on one rank alone.
        if self._loaded is not None:
            checkpoint["callbacks"][self.state_key] = self._loaded
            return
        point = self._final if self._recorder is None else self._recorder.point()
        if point is None:
            return
        is_mid_step = self._recorder is not None and self._recorder.is_inside_training_step()
        emergency = trainer.interrupted or is_mid_step or sys.exc_info()[1] is not None
        own = self._packed(trainer, point)
        ranks = None if self._meetings is None else self._meetings.gather_for_save(self.state_key, own, emergency)
        ranks = ranks or [own if rank == trainer.global_rank else None for rank in range(trainer.world_size)]
        if trainer.is_global_zero:
            if emergency:  # a rank that was caught elsewhere would wait for the others in the resumed run
                ranks = [each if each and _moment(each) == _moment(ranks[0]) else None for each in ranks]
            if absent := absent_ranks(ranks):
                log.warning("gradkit: this checkpoint lacks the data position and random state of rank %s.", absent)
        checkpoint["callbacks"][self.state_key] = {"version": self.kit_state_version, "ranks": ranks}

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._recorder is not None and self._recorder.is_running:
            return  # no resume: a BatchSizeFinder or LearningRateFinder takes back its trial
        self._final = None
        self._loaded = None
        if self._recorder is None:
            return
        self._resuming.close()
        self._recorder.go_on(Point())
        state = checkpoint["callbacks"].get(self.state_key)
        if state is None:
            if checkpoint.get("global_step") and trainer.is_global_zero:
                self._resumed(trainer, ["the checkpoint was saved without ExactResume"])
            return
        check_state_version(type(self).__name__, state, self.kit_state_version)
        ranks = state["ranks"]
        first = next(each for each in ranks if each is not None)
        if first["stage"] == FRESH:
            self._resumed(trainer, first.get("problems", []) if trainer.is_global_zero else [])
            return
        self._loaded = state
        report = partial(self._resumed, trainer)
        Resumption(
            self._recorder, self._resuming, checkpoint, ranks, self.fast_forward, self.repeat_epoch_start, report
        )

    @property
    def _batch(self) -> BatchProgress | None:
        return None if self._recorder is None else self._recorder.batch

    def _packed(self, trainer: pl.Trainer, point: Point) -> dict[str, Any]:
        if point.stage == FRESH:
            return pack(point)
        try:
            return pack(
                replace(
                    point,
                    fingerprints=self._weights.fingerprints(trainer, point),
                    callbacks=point.callbacks if trainer.is_global_zero else {},
                    stopped_by=lasting_stop(trainer) if point.should_stop else None,
                )
            )
        except Exception as error:  # noqa: BLE001 - whatever Lightning can still save must be saved
            return pack(unreadable(error))

    def _check_wrappers(self, up_to: str) -> None:
        """A patch on a loop's instance does nothing if Lightning calls that method through its class."""
        recorder = self._recorder
        if recorder is None or recorder.problems or not (names := recorder.loops.unheard(up_to)):
            return
        problem = f"Lightning went round the kit's wrapper of its loop method {short_list(names)}"
        recorder.problems.append(problem)
        if recorder.is_paused:
            recorder.go_on(Point())
        if recorder.trainer.ckpt_path is not None:
            self._resumed(recorder.trainer, [problem])
        warn(
            f"{problem}. So a resume from this run's checkpoints is not exact, and a signal may not save. Use the "
            f"stock loops, with {TESTED_VERSIONS}."
        )

    def _resumed(self, trainer: pl.Trainer, problems: list[str]) -> None:
        self._loaded = None
        if problems:
            message = f"This resume is not exact: {'; '.join(dict.fromkeys(problems))}."
            warn(message)
            self.kit_report(trainer, "inexact_resume", message, local=True)


def _moment(packed: dict[str, Any]) -> tuple[str, int | None]:
    return packed["stage"], packed["logger_step"]
