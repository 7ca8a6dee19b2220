"""Follows a ``fit``, so that it can say at any moment where this rank stands."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.devices import generator_state
from ..engine.compat import callback_metrics, is_accumulating, logger_step
from ..engine.framework import pl
from ..engine.patches import wrap
from . import callbacks, compat, weights
from .batch_progress import BatchProgress
from .compat_loops import loops_of
from .fast_forward import layout_of
from .held_state import HeldState
from .loader_tap import LoaderTap, tap
from .point import BETWEEN, EPOCH_ENDING, EPOCH_OVER, FRESH, IN_BATCH, TRAINED, VALIDATED, Point, brief, or_unreadable
from .streams import States, Streams


class Recorder:
    """Listens to the loops, and shows ``watch`` the weights round each update.

    A resume pauses it, and hands it the point from which to go on.
    """

    def __init__(self, trainer: pl.Trainer, undo: ExitStack, watch: weights.WeightWatch) -> None:
        self.trainer = trainer
        self.loops = loops_of(trainer)
        self.taps: list[LoaderTap] = []
        self.stage = FRESH
        self.batch: BatchProgress | None = None
        self.is_running = False
        self.is_paused = False
        self.problems: list[str] = []  # that spoil every later point
        # Stands for the present one at an epoch's start, and while Lightning closes a run that stops.
        self.earlier_point: Point | None = None
        self._watch = watch
        self._held: HeldState | None = None
        self._host = Streams()
        self._batches = 0  # in this process
        self._has_gradients = False  # that a later update may need, under manual optimization
        self._first_trainable: dict[str, bool] = {}
        self._first_modes: dict[str, bool] = {}
        # What was noted at earlier moments, to which a resume goes back.
        self._built: dict[str, Any] = {}
        self._epoch = 0
        self._epoch_streams: States = {}
        self._before_validation: Point | None = None

        # Lightning calls these hooks of the module after the callbacks', and so after a checkpoint has been saved.
        module = trainer.lightning_module
        wrappers = {"on_train_batch_end": self._end_module_batch, "on_validation_end": self._end_module_validation}
        self._late_hooks = {hook for hook in wrappers if callbacks.overrides(module, hook)}
        self._due_hooks: set[str] = set()  # those of them that have not run since this batch began
        self._validation_end_steers = False  # the module's hook has drawn random numbers, or changed a setting
        for hook in self._late_hooks:
            wrap(undo, module, hook, wrappers[hook])

        self.with_held_state(lambda _: None)
        undo.callback(self._untap)
        self.loops.listen(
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

    # For a resume

    def pause(self) -> None:
        self.stage = FRESH
        self._set_paused(True)

    def go_on(self, point: Point) -> None:
        self.stage = point.stage
        self._epoch = point.epoch
        self._epoch_streams = point.epoch_streams
        self._has_gradients = bool(point.gradients)
        self._set_paused(False)

    def _set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        for each in self.taps:
            each.is_paused = is_paused

    def other_streams(self) -> Streams:
        """Those that the training loaders do not hold. The module comes first, as ``MODULE_STREAMS`` says."""
        trainer = self.loops.trainer
        foreign = {callback.state_key: callback for callback in callbacks.foreign_callbacks(trainer)}
        return Streams([trainer.lightning_module, self.loops.validation_loaders, trainer.datamodule, foreign])

    def with_held_state(self, action: Callable[[HeldState], Any]) -> list[str]:
        """Returns the problem, if the user's objects raise."""
        try:
            self._held = self._held or HeldState(self.trainer)
            action(self._held)
        except Exception as error:  # noqa: BLE001 - an observer's error, which the resume reports
            return [f"what the module holds beside its state_dict could not be compared ({brief(error)})"]
        return []

    # The loops, in the order of a fit. Each gets the method that it wraps first.

    def _run(self, run: Callable) -> None:
        self.earlier_point = None
        self._first_trainable = compat.trainable(self.trainer.lightning_module)
        self._first_modes = _modes(self.trainer.lightning_module)
        if self.loops.loaders != self.taps:
            self.loops.forget_loaders()
        self.is_running = True
        try:
            run()
        finally:
            self.is_running = False
            self._note_stop()
            self._untap()
            for each in self.taps:
                each.close()

    def _build_loaders(self, build: Callable) -> None:
        if self.loops.will_build():
            self._untap()
            self._built = {"epoch": self.trainer.current_epoch, "streams": self._host.read()}
        build()

    def _tap_loaders(self, load_states: Callable) -> None:
        known = {id(each.loader): each for each in self.taps}  # a reload may hand back the same loader
        self.taps = [known.pop(id(each)) if id(each) in known else tap(each) for each in self.loops.loaders]
        looks_ahead = any(each.length is None for each in self.taps)
        for each in self.taps:
            each.is_paused = self.is_paused
            each.looks_ahead = looks_ahead
        self.loops.set_loaders(list(self.taps))
        load_states()

    def _untap(self) -> None:
        if self.taps and self.loops.loaders == self.taps:
            self.loops.set_loaders([each.loader for each in self.taps])

    def _start_epoch(self, start: Callable) -> None:
        self.with_held_state(HeldState.begin)
        self.earlier_point = None
        # Until its first batch, an epoch is best begun again, with the rates from before its hooks.
        self.earlier_point = replace(self.point(), rates=weights.rates(self.trainer))
        self.loops.fit.setup_data()
        self._epoch = self.trainer.current_epoch
        self._epoch_streams = self._host.read()
        self.batch = None
        start()

    def _train_batch(self, advance: Callable, fetcher: Any) -> None:
        if self.batch is None:
            self._watch.choose_few(self.trainer)
        if self._batches.bit_count() == 1:  # after 1, 2, 4, ... batches
            self.with_held_state(HeldState.look)
        self._batches += 1
        self._watch.note_few()
        self.batch = BatchProgress(self.loops, self.taps)
        self._due_hooks = set(self._late_hooks)
        self.earlier_point = None
        self.stage = IN_BATCH
        advance(fetcher)
        self._has_gradients = self.batch.leaves_gradients()
        self.stage = TRAINED
        self.batch.outputs = None

    def _step_schedulers(self, step: Callable, interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning calls this between the update and the hooks of the batch's end, and again later."""
        step(interval, update_plateau_schedulers=update_plateau_schedulers)
        is_last_call = interval == "epoch" or not self.loops.is_last_batch()
        if self.stage == IN_BATCH and self.batch is not None and is_last_call:
            self._watch.note_few()
            self.batch.schedulers_have_stepped = True

    def _end_module_batch(self, hook: Callable, *args: Any, **kwargs: Any) -> Any:
        self._due_hooks.discard("on_train_batch_end")
        return hook(*args, **kwargs)

    def _after_batch(self, finish: Callable, fetcher: Any) -> None:
        loops = self.loops
        if loops.validates_only_to_stop():
            self._note_stop(cuts_epoch=True)
        if loops.validation_is_due():
            self._watch.note_all(self.trainer)
            self._before_validation = or_unreadable(self._read_model_and_streams)
        step = logger_step(self.trainer)
        try:
            finish(fetcher)
        finally:
            # A SIGTERM is raised as the very last thing.
            if logger_step(self.trainer) != step:
                self.stage = BETWEEN
        self.stage = BETWEEN
        self._before_validation = None
        if self.earlier_point is not None:
            if self.earlier_point.stage != FRESH:
                self.earlier_point = replace(self.earlier_point, stage=BETWEEN, counters=loops.counters())
        elif loops.epoch.done and not loops.is_last_batch():
            self._note_stop(cuts_epoch=True)

    def _end_module_validation(self, hook: Callable, *args: Any, **kwargs: Any) -> Any:
        self._due_hooks.discard("on_validation_end")
        before = _steering_values(self.trainer)
        result = hook(*args, **kwargs)
        self._validation_end_steers |= _steering_values(self.trainer) != before
        return result

    def _end_epoch(self, end: Callable) -> None:
        self.stage = EPOCH_ENDING
        self._watch.note_all(self.trainer)
        try:
            end()
        finally:
            if self.trainer.fit_loop.epoch_progress.current.completed > self._epoch:
                self.stage = EPOCH_OVER

    def _end_training(self, end: Callable) -> None:
        self._note_stop()
        end()

    def _note_stop(self, cuts_epoch: bool = False) -> None:
        """Lightning and the kit are about to do what the unbroken run does not do here. The first call counts."""
        if self.is_paused:
            return
        point = self.point()
        if point.stage != FRESH and point.callbacks is None:
            point = or_unreadable(lambda: replace(point, callbacks=callbacks.before_closing(self.trainer, cuts_epoch)))
        self.earlier_point = replace(point, weights_must_hold=True) if cuts_epoch else point

    # For a save

    def point(self) -> Point:
        """It never raises."""
        if self.problems:
            return Point(problems=self.problems)
        if self.earlier_point is not None:
            return self.earlier_point
        return Point() if self.stage == FRESH else or_unreadable(self._read_point)

    def is_inside_training_step(self) -> bool:
        return self.stage == IN_BATCH and self.loops.batch_phase() == "started"

    def _read_point(self) -> Point:
        trainer = self.trainer
        loops = self.loops
        before = self._before_validation
        if before is not None and before.stage == FRESH:  # it could not be read
            return before
        # These come before the streams, as a loader may draw from them to give its state.
        layout = layout_of(trainer, self.taps)
        finished = loops.is_last_batch() or self.stage in (EPOCH_ENDING, EPOCH_OVER)
        loaders = [each.state(finished) for each in self.taps]
        if before is not None and self.stage == TRAINED:  # a validation that is cut short is made again
            point = replace(before, problems=list(before.problems))
        else:
            point = self._read_model_and_streams()
        point.epoch = self._epoch
        point.counters = loops.counters()
        point.validating = trainer.validating
        point.should_stop = bool(trainer.should_stop)
        point.metrics = {key: each.detach() for key, each in callback_metrics(trainer).items() if _is_scalar(each)}
        point.epoch_sums = loops.epoch_sums()
        point.layout = layout
        point.fetcher = loops.fetcher_state()
        point.ahead = [point.fetcher["ahead"]] * len(self.taps)
        point.loaders = loaders
        point.epoch_streams = self._epoch_streams
        point.built = self._built
        point.trainable = _changed(compat.trainable(trainer.lightning_module), self._first_trainable)
        point.rank_states = callbacks.rank_states(trainer)
        batch = self.batch if self.stage == IN_BATCH else None
        if batch is not None:
            batch.settle(point, module_hook_is_due="on_train_batch_end" in self._due_hooks)
        elif before is not None and self.stage == VALIDATED:
            self._close_validation(point, before)
        if self._needs_gradients(point, batch):
            point.gradients = compat.pending_gradients(trainer)
            if point.gradients is None:
                point.problems.append(
                    "the checkpoint was taken during gradient accumulation, and sharded gradients are not saved"
                )
        return point

    def _read_model_and_streams(self) -> Point:
        """The fields that a validation may change."""
        module = self.trainer.lightning_module
        device = self.trainer.strategy.root_device
        validation = self.loops.validation_loaders
        point = Point(self.stage, precision=str(self.trainer.precision))
        point.modes = _changed(_modes(module), self._first_modes)
        point.validation_workers = validation and [compat.has_live_workers(each) for each in validation]
        point.streams = [each.streams.read() for each in self.taps]
        point.other_streams = self.other_streams().read()
        point.device = device.type, generator_state(device)
        has_new_transform = any(each.orders.has_new_transform() for each in self.taps)
        point.problems += self.with_held_state(lambda held: point.held.update(held.read(has_new_transform)))
        if module.device.type == "cuda" and torch.backends.cudnn.enabled and any(map(_drops_out, module.modules())):
            point.problems.append("cuDNN keeps the dropout state of recurrent layers out of reach")
        return point

    def _close_validation(self, point: Point, before: Point) -> None:
        """After ``on_validation_end`` the modes are set back, and what the validation has gathered is cleared."""
        module_hook_is_due = "on_validation_end" in self._due_hooks
        if module_hook_is_due and self._validation_end_steers:
            # A resume cannot call it: it may need what the validation has gathered in plain attributes.
            point.problems.append(
                "the checkpoint was taken before the module's on_validation_end, which draws random numbers or "
                "sets a rate or an attribute (do that in on_validation_epoch_end)"
            )
        point.modes = before.modes
        metrics = () if self._held is None else self._held.paths_of(self.loops.validation_metrics())
        for path, entry in {**before.held, **point.held}.items():
            is_gathered = entry["kind"] == "metric" or isinstance(entry.get("value"), (list, dict))
            if path.startswith(metrics) or (is_gathered and module_hook_is_due):
                point.held.pop(path, None)
                if path in before.held:
                    point.held[path] = before.held[path]

    def _needs_gradients(self, point: Point, batch: BatchProgress | None) -> bool:
        """``batch`` is the one in hand, to whose start or end the point has been moved."""
        trainer = self.trainer
        if self.loops.is_last_batch() and weights.is_swa_statistics_epoch(trainer, self._epoch + 1):
            return True  # at the end of the epoch that SWA adds, Lightning steps once more with these
        if trainer.lightning_module.automatic_optimization:
            return batch.was_accumulating if batch and point.stage == BETWEEN else is_accumulating(trainer)
        return batch.leaves_gradients() if batch and point.stage == TRAINED else self._has_gradients


def _steering_values(trainer: pl.Trainer) -> Any:
    """The global random state, and the numbers among the optimizers' options and the module's attributes."""
    rates = {name: value for name, value in weights.optimizer_options(trainer).items() if not isinstance(value, bool)}
    attributes = vars(trainer.lightning_module)
    numbers = {name: repr(value) for name, value in attributes.items() if type(value) in (int, float)}
    return Streams().read(), rates, numbers


def _modes(module: nn.Module) -> dict[str, bool]:
    return {name: layer.training for name, layer in module.named_modules()}


def _changed(flags: dict[str, bool], first: dict[str, bool]) -> dict[str, bool]:
    return dict(sorted(flags.items() - first.items()))


def _is_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.numel() == 1


def _drops_out(layer: nn.Module) -> bool:
    return isinstance(layer, nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1
