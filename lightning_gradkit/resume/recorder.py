"""Follows a ``fit``, so that it can say at any moment where this rank stands."""

import dis
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..engine import compat
from ..engine.framework import pl
from . import compat_loader
from .compat_loops import Loops, is_running
from .compat_parameters import pending_gradients, trainable
from .loader_tap import LoaderTap, length_of, tap
from .random_streams import States, Streams, read_device

Point = dict[str, Any]

# Where a checkpoint was taken. Each stage names what has been done; the rest is done on resuming.
FRESH = "fresh"  # no batch yet
IN_BATCH = "in_batch"
TRAINED = "trained"  # validation may be due
VALIDATED = "validated"  # plateau schedulers and the loggers' step are due
BETWEEN = "between_batches"
EPOCH_ENDING = "epoch_ending"  # the epoch's plateau schedulers are due
EPOCH_OVER = "epoch_over"


class Recorder:
    def __init__(self, trainer: pl.Trainer, undo: ExitStack) -> None:
        self.trainer, self.loops = trainer, Loops(trainer)
        self.taps: list[LoaderTap] = []
        self.stage, self.epoch = FRESH, 0
        self.resuming = False
        # Once a run stops, Lightning closes the epoch and the loaders. This is where it stood before that.
        self.frozen: Point | None = None
        self.outputs: Any = None
        self.epoch_streams: States = {}
        self.built: dict[str, Any] = {}
        self.stepped = True
        self._batch_start: dict[str, Any] = {}
        self._before_validation: States = {}
        self._trainable: dict[str, bool] = {}
        self._host = Streams()
        undo.callback(self.untap)
        self.loops.wrap_all(
            undo,
            run=self._run,
            build=self._build,
            built=self._built,
            start_epoch=self._start_epoch,
            batch=self._batch,
            after_batch=self._after_batch,
            end_epoch=self._end_epoch,
        )

    def point(self) -> Point:
        if self.frozen is not None:
            return self.frozen
        if self.stage == FRESH:
            return {"stage": FRESH}
        trainer, loops = self.trainer, self.loops
        validation = loops.validation_loaders
        point: Point = {
            "stage": self.stage,
            "epoch": self.epoch,
            "counters": loops.counters(),
            "layout": self.layout(),
            "fetcher": loops.fetcher_state(),
            "loaders": [each.state() for each in self.taps],
            "streams": [each.streams.read() for each in self.taps],
            "other_streams": self.other_streams().read(),
            "device": [trainer.strategy.root_device.type, read_device(trainer.strategy.root_device)],
            "epoch_streams": self.epoch_streams,
            "built": self.built,
            "validation_workers": validation and [compat_loader.has_live_workers(v) for v in validation],
            "metrics": {
                key: value.detach()
                for key, value in loops.latest_metrics().items()
                if type(value) is Tensor and value.numel() == 1
            },
            "epoch_sums": [] if self.stage in (EPOCH_ENDING, EPOCH_OVER) else loops.epoch_sums(),
            "module_hook": None,
            "gradients": None,
            # Only what the run itself froze or thawed: the resuming script's own choice stands.
            "trainable": dict(sorted(trainable(trainer.lightning_module).items() - self._trainable.items())),
            "problems": [],
        }
        ahead = point["fetcher"]["ahead"]
        point["ahead"] = [ahead] * len(self.taps)
        accumulating = compat.is_accumulating(trainer)
        if self.stage == IN_BATCH:
            accumulating = self._inside_batch(point)
        elif self.stage == TRAINED:
            point["streams"] = [{**states, **self._before_validation} for states in point["streams"]]
        if not trainer.lightning_module.automatic_optimization:
            accumulating = not self.stepped
        if accumulating:
            point["gradients"] = pending_gradients(trainer)
            if point["gradients"] is None:
                point["problems"].append(
                    "the checkpoint was taken during gradient accumulation, and sharded gradients are not saved"
                )
        return point

    def layout(self) -> dict[str, Any]:
        """What has to stay the same for a position to mean the same."""
        loaders = [each.loader for each in self.taps]
        return {
            "world size": self.trainer.world_size,
            "batch size": [_batch_size(loader) for loader in loaders],
            "number of batches": [length_of(loader) for loader in loaders],
            "accumulate_grad_batches": self.trainer.accumulate_grad_batches,
        }

    def other_streams(self) -> Streams:
        return Streams([self.trainer.lightning_module, self.loops.validation_loaders, self.loops.trainer.datamodule])

    def untap(self) -> None:
        if self.taps and self.loops.loaders == self.taps:
            self.loops.set_loaders([each.loader for each in self.taps])

    def _run(self, run: Callable) -> None:
        self.frozen, self._trainable = None, trainable(self.trainer.lightning_module)
        if self.loops.loaders != self.taps:
            self.loops.forget_loaders()
        try:
            run()
        finally:
            try:
                self.frozen = None if self.resuming else self.point()
            finally:
                self.untap()
                for each in self.taps:
                    each.close()

    def _build(self, build: Callable) -> None:
        if self.loops.will_build():
            self.untap()
            self.built = {"epoch": self.trainer.current_epoch, "streams": self._host.read()}
        build()

    def _built(self, load_states: Callable) -> None:
        known = {id(each.loader): each for each in self.taps}  # a reload may hand back the same loader
        self.taps = [known.pop(id(each)) if id(each) in known else tap(each) for each in self.loops.loaders]
        looks_ahead = any(length_of(each) is None for each in self.taps)
        for each in self.taps:
            each.parked, each.looks_ahead = self.resuming, looks_ahead
        self.loops.set_loaders(list(self.taps))
        load_states()

    def _start_epoch(self, start: Callable) -> None:
        self.frozen = None
        self.frozen = self.point()  # until its first batch, an epoch is best begun again
        self.loops.fit.setup_data()
        self.epoch, self.epoch_streams = self.trainer.current_epoch, self._host.read()
        start()

    def _batch(self, advance: Callable, fetcher: Any) -> None:
        self.frozen, self.stage, self.outputs = None, IN_BATCH, None
        self._batch_start = {
            "step": self.trainer.global_step,
            "counters": self.loops.counters(),
            "fetcher": self.loops.fetcher_state(),
            "accumulating": compat.is_accumulating(self.trainer),
            "handed": [each.handed for each in self.taps],
            "device": read_device(self.trainer.strategy.root_device),
        }
        advance(fetcher)
        self.stage, self.outputs, self._before_validation = TRAINED, None, {}
        self.stepped = self.trainer.global_step != self._batch_start["step"]

    def _after_batch(self, finish: Callable, fetcher: Any) -> None:
        if self.loops.validates_only_to_stop():
            self.frozen = self.point()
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
        counters = self.loops.counters()
        if self.frozen is not None:
            self.frozen.update(stage=BETWEEN, counters=counters)
        elif self.loops.epoch.done and not counters["last_batch"]:
            self.frozen = self.point()

    def _end_epoch(self, end: Callable) -> None:
        self.stage = EPOCH_ENDING
        try:
            end()
        finally:
            if self.trainer.fit_loop.epoch_progress.current.completed > self.epoch:
                self.stage = EPOCH_OVER

    def _inside_batch(self, point: Point) -> bool:
        """Settle a point inside a batch on its start or its end. Returns whether gradients are pending."""
        trainer, start = self.trainer, self._batch_start
        begun = point["counters"]["total_batches"] > start["counters"]["total_batches"]
        phase = self.loops.batch_phase() if begun else "fetching"
        if phase in ("processed", "completed") or trainer.global_step != start["step"]:
            point["stage"] = TRAINED
            self.stepped = trainer.global_step != start["step"]
            hook = type(trainer.lightning_module).on_train_batch_end
            if phase == "started":
                point["problems"].append("the checkpoint was taken in the middle of an update")
            elif phase == "processed" and hook is not pl.LightningModule.on_train_batch_end and not is_running(hook):
                point["module_hook"] = {"outputs": _plain(self.outputs), "batch": _reads_batch(hook)}
            return compat.is_accumulating(trainer)
        fetched = [each.handed - handed for each, handed in zip(self.taps, start["handed"], strict=True)]
        point.update(stage=BETWEEN, counters=start["counters"], fetcher=start["fetcher"])
        point["ahead"] = [start["fetcher"]["ahead"] + count for count in fetched]
        point["device"][1] = start["device"]
        if all(fetched):
            point["streams"] = [each.after_fetch for each in self.taps]
        accumulating = start["accumulating"]
        has_buffers = next(trainer.lightning_module.buffers(), None) is not None
        if not all(fetched):
            point["problems"].append("the checkpoint was taken while a batch was being loaded")
        elif phase == "started" and (has_buffers or accumulating):
            point["problems"].append(
                "the checkpoint was taken during a batch, which may have reached buffers or gradients already"
            )
        return accumulating


def _batch_size(loader: Any) -> int | None:
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), None)


def _plain(value: Any) -> Any:
    """Tensors and primitives only, as a checkpoint may hold nothing else."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.detach()
    return value if type(value) in (int, float, bool, str) else None


def _reads_batch(hook: Callable) -> bool:
    """Whether an ``on_train_batch_end`` looks at its batch. Most do not, and it may be dear to read again."""
    code = getattr(inspect.unwrap(hook), "__code__", None)
    if code is None or code.co_argcount < 3:
        return True
    used = (op.argval if isinstance(op.argval, tuple) else (op.argval,) for op in dis.get_instructions(code))
    return any(code.co_varnames[2] in names for names in used)
