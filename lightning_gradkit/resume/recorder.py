"""Follows a ``fit``, so that it can say at any moment where this rank stands."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..core.devices import generator_state
from ..engine import compat
from ..engine.framework import pl
from . import callback_states, compat_loader, training_state
from .batch_progress import BatchProgress
from .compat_loops import Loops
from .compat_parameters import pending_gradients, trainable
from .layout import layout_of
from .loader_tap import LoaderTap, length_of, tap
from .module_hooks import ModuleHooks
from .others import foreign_callbacks
from .random_streams import States, Streams
from .stages import (
    BETWEEN,
    EPOCH_ENDING,
    EPOCH_OVER,
    FRESH,
    IN_BATCH,
    TRAINED,
    VALIDATED,
    Point,
    is_inside_epoch,
    unreadable,
)
from .swapped_weights import is_after_training
from .weight_watch import WeightWatch


class Recorder:
    def __init__(self, trainer: pl.Trainer, undo: ExitStack, weights: WeightWatch, has_companions: bool) -> None:
        """``has_companions``: whether there are other kit callbacks, whose state follows each batch."""
        self.trainer = trainer
        self.loops = Loops(trainer)
        self._weights = weights
        self.module_hooks = ModuleHooks(trainer, undo)
        self.taps: list[LoaderTap] = []
        self.stage = FRESH
        self.epoch = 0
        self.resuming = False
        # Once a run stops, Lightning closes the epoch and the loaders. This is where it stood before that.
        self.frozen: Point | None = None
        self.batch: BatchProgress | None = None
        self.has_gradients = False  # that a later update may need, under manual optimization
        self.epoch_streams: States = {}
        self._has_companions = has_companions
        self._build: dict[str, Any] = {}
        self._before_validation: States = {}
        self._first_trainable: dict[str, bool] = {}
        self._host = Streams()
        undo.callback(self._untap)
        self.loops.wrap_all(
            undo,
            run=self._run,
            build=self._build_loaders,
            built=self._tap_loaders,
            start_epoch=self._start_epoch,
            batch=self._train_batch,
            step_schedulers=self._step_schedulers,
            after_batch=self._after_batch,
            end_epoch=self._end_epoch,
            end_training=self._end_training,
        )

    def point(self) -> Point:
        """Never raises: a checkpoint without a position is better than none."""
        if self.frozen is not None:
            return self.frozen
        if self.stage == FRESH:
            return {"stage": FRESH}
        try:
            return self._read_point()
        except Exception as error:  # noqa: BLE001 - after a fault, a loader or the device may raise anything
            return unreadable(error)

    def is_inside_training_step(self) -> bool:
        return self.stage == IN_BATCH and self.loops.batch_phase() == "started"

    def other_streams(self) -> Streams:
        trainer = self.loops.trainer
        callbacks = {callback.state_key: callback for callback in foreign_callbacks(trainer)}
        return Streams([trainer.lightning_module, self.loops.validation_loaders, trainer.datamodule, callbacks])

    def _read_point(self) -> Point:
        trainer = self.trainer
        loops = self.loops
        device = trainer.strategy.root_device
        validation = loops.validation_loaders
        in_epoch = is_inside_epoch(self.stage)
        fetcher = loops.fetcher_state()
        point: Point = {
            "stage": self.stage,
            "epoch": self.epoch,
            "counters": loops.counters(),
            "layout": layout_of(trainer, self.taps),
            "fetcher": fetcher,
            "ahead": [fetcher["ahead"]] * len(self.taps),
            "loaders": [each.state(finished=loops.is_last_batch() or not in_epoch) for each in self.taps],
            "streams": [each.streams.read() for each in self.taps],
            "other_streams": self.other_streams().read(),
            "device": [device.type, generator_state(device)],
            "epoch_streams": self.epoch_streams,
            "built": self._build,
            "validation_workers": validation and [compat_loader.has_live_workers(each) for each in validation],
            "metrics": {
                key: value.detach()
                for key, value in loops.latest_metrics().items()
                if type(value) is Tensor and value.numel() == 1
            },
            "epoch_sums": loops.epoch_sums(),
            "module_hook": None,
            "gradients": None,
            # Only what the run itself froze or thawed: the resuming script's own choice stands.
            "trainable": dict(sorted(trainable(trainer.lightning_module).items() - self._first_trainable.items())),
            "validating": trainer.validating,
            "weights_must_hold": False,  # whether the resume goes back to before hooks that have run since
            "rank_states": callback_states.rank_states(trainer),
            "problems": [],
        }
        accumulating = compat.is_accumulating(trainer)
        if self.stage == IN_BATCH and self.batch is not None:
            self.batch.settle(point, self.module_hooks.batch_end_is_due, self._has_companions)
            if point["stage"] == TRAINED:
                self.has_gradients = self.batch.leaves_gradients()
            else:
                accumulating = self.batch.was_accumulating
        elif self.stage == TRAINED:
            point["streams"] = [{**states, **self._before_validation} for states in point["streams"]]
        elif self.stage == VALIDATED and self.module_hooks.validation_end_is_missed():
            point["problems"].append(
                "the checkpoint was taken before the module's on_validation_end, which draws random numbers or "
                "sets a rate (do that in on_validation_epoch_end)"
            )
        if not trainer.lightning_module.automatic_optimization:
            accumulating = self.has_gradients
        # At the end of the epoch that SWA adds, Lightning steps once more with the last update's gradients.
        if accumulating or (loops.is_last_batch() and is_after_training(trainer, self.epoch + 1)):
            point["gradients"] = pending_gradients(trainer)
            if point["gradients"] is None:
                point["problems"].append(
                    "the checkpoint was taken during gradient accumulation, and sharded gradients are not saved"
                )
        return point

    def _note_stop(self, cuts_epoch: bool = False) -> None:
        """Lightning and the kit are about to do what the unbroken run does not do here. The first call counts."""
        point = self.point()
        if point["stage"] != FRESH and "callbacks" not in point:
            try:
                point = {**point, "callbacks": callback_states.before_closing(self.trainer, cuts_epoch)}
            except Exception as error:  # noqa: BLE001 - it must not take the place of the run's own error
                point = unreadable(error)
        self.frozen = {**point, "weights_must_hold": True} if cuts_epoch else point

    def _untap(self) -> None:
        if self.taps and self.loops.loaders == self.taps:
            self.loops.set_loaders([each.loader for each in self.taps])

    def _run(self, run: Callable) -> None:
        self.frozen = None
        self._first_trainable = trainable(self.trainer.lightning_module)
        if self.loops.loaders != self.taps:
            self.loops.forget_loaders()
        try:
            run()
        finally:
            if not self.resuming:
                self._note_stop()
            self._untap()
            for each in self.taps:
                each.close()

    def _build_loaders(self, build: Callable) -> None:
        if self.loops.will_build():
            self._untap()
            self._build = {"epoch": self.trainer.current_epoch, "streams": self._host.read()}
        build()

    def _tap_loaders(self, load_states: Callable) -> None:
        known = {id(each.loader): each for each in self.taps}  # a reload may hand back the same loader
        self.taps = [known.pop(id(each)) if id(each) in known else tap(each) for each in self.loops.loaders]
        looks_ahead = any(length_of(each) is None for each in self.taps)
        for each in self.taps:
            each.parked = self.resuming
            each.looks_ahead = looks_ahead
        self.loops.set_loaders(list(self.taps))
        load_states()

    def _start_epoch(self, start: Callable) -> None:
        self.frozen = None
        # Until its first batch, an epoch is best begun again, with the rates from before its hooks.
        self.frozen = {**self.point(), "rates": training_state.rates(self.trainer)}
        self.loops.fit.setup_data()
        self.epoch = self.trainer.current_epoch
        self.epoch_streams = self._host.read()
        self.batch = None
        start()

    def _train_batch(self, advance: Callable, fetcher: Any) -> None:
        trainer = self.trainer
        if self.batch is None:
            self._weights.choose_few(trainer)
        self._weights.note_few()
        self.batch = BatchProgress(self.loops, self.taps)
        self.module_hooks.begin_batch()
        self.frozen = None
        self.stage = IN_BATCH
        advance(fetcher)
        self._before_validation = {}
        self.has_gradients = self.batch.leaves_gradients()
        self.stage = TRAINED
        self.batch.outputs = None

    def _step_schedulers(self, step: Callable, interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning calls this between the update and the hooks of the batch's end, and again later."""
        step(interval, update_plateau_schedulers=update_plateau_schedulers)
        is_last_call = interval == "epoch" or not self.loops.is_last_batch()
        if self.stage == IN_BATCH and self.batch is not None and is_last_call:
            self._weights.note_few()
            self.batch.schedulers_have_stepped = True

    def _after_batch(self, finish: Callable, fetcher: Any) -> None:
        loops = self.loops
        if loops.validates_only_to_stop():
            self._note_stop(cuts_epoch=True)
        if loops.validation_is_due():
            self._weights.note_all(self.trainer)
        # A validation that is cut short is made again from its start.
        self._before_validation = self._host.read() if self.trainer.enable_validation else {}
        step = compat.logger_step(self.trainer)
        try:
            finish(fetcher)
        finally:
            # A SIGTERM is raised as the very last thing.
            if compat.logger_step(self.trainer) != step:
                self.stage = BETWEEN
        self.stage = BETWEEN
        if self.frozen is not None:
            if self.frozen["stage"] != FRESH:
                self.frozen.update(stage=BETWEEN, counters=loops.counters())
        elif loops.epoch.done and not loops.is_last_batch():
            self._note_stop(cuts_epoch=True)

    def _end_epoch(self, end: Callable) -> None:
        self.stage = EPOCH_ENDING
        self._weights.note_all(self.trainer)
        try:
            end()
        finally:
            if self.trainer.fit_loop.epoch_progress.current.completed > self.epoch:
                self.stage = EPOCH_OVER

    def _end_training(self, end: Callable) -> None:
        if not self.resuming:
            self._note_stop()
        end()
