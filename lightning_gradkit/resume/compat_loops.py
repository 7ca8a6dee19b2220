"""The private parts of Lightning's loops that saving and resuming use, each with its reason.

Lightning has no hook round the building of a loader's iterator or after all of a batch's hooks, and on a resume it
guesses from its counters where the checkpoint was taken. So a few loop methods are wrapped, on the instances and for
the length of one ``fit``.
"""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from lightning_utilities.core.imports import compare_version
from torch.utils._pytree import tree_unflatten

from ..core.requirements import require
from ..engine.coordinator import coordinator_of
from ..engine.framework import pl
from ..engine.patches import shadow, wrap
from .point import Counters, Point

_call = import_module(f"{pl.__name__}.trainer.call")
_fetchers = import_module(f"{pl.__name__}.loops.fetchers")
_fit_loop = import_module(f"{pl.__name__}.loops.fit_loop")
_COUNTERS = ("ready", "started", "processed", "completed")

_TRAINER_NAMES = (
    "_logger_connector._first_loop_iter",
    "_logger_connector.on_batch_start",
    "_logger_connector.epoch_end_reached",
    "_logger_connector.on_epoch_end",
    "_logger_connector.reset_results",
    "lightning_module._current_fx_name",
)
_FIT_LOOP_NAMES = (
    *("run", "setup_data", "on_advance_start", "on_advance_end", "on_run_end", "_load_combined_loader_states"),
    *("_combined_loader", "_data_fetcher", "_last_train_dl_reload_epoch", "_should_reload_train_dl", "_restarting"),
)
_EPOCH_LOOP_NAMES = (
    *("reset", "on_run_start", "advance", "on_advance_end", "update_lr_schedulers", "_should_check_val_fx"),
    *("_num_ready_batches_reached", "_batches_that_stepped", "_results", "_restarting"),
    *("val_loop._combined_loader", "val_loop._restarting", "val_loop.setup_data", "val_loop.on_run_end"),
)
_RESTART_FLAGS_SINCE = {"_loaded_from_state_dict": "2.5.0", "_resuming_from_checkpoint": "2.5.3"}
_METHODS = {  # by event: the loop, and its method
    "run": ("fit", "run"),
    "build": ("fit", "setup_data"),
    "built": ("fit", "_load_combined_loader_states"),  # the last call before the first iter()
    "start_epoch": ("fit", "on_advance_start"),
    "reset_epoch": ("epoch", "reset"),
    "open_epoch": ("epoch", "on_run_start"),
    "batch": ("epoch", "advance"),
    "step_schedulers": ("epoch", "update_lr_schedulers"),
    "after_batch": ("epoch", "on_advance_end"),
    "validation": ("validation", "run"),
    "end_validation": ("validation", "on_run_end"),
    "end_epoch": ("fit", "on_advance_end"),
    "end_training": ("fit", "on_run_end"),
}
_loops_by_trainer: dict[int, "Loops"] = {}


def loops_of(trainer: pl.Trainer) -> "Loops":
    """The one adapter of this fit. Call it after joining the coordinator."""
    if id(trainer) not in _loops_by_trainer:
        loops = Loops(trainer)
        _loops_by_trainer[id(trainer)] = loops
        loops.undo.callback(_loops_by_trainer.pop, id(trainer))
    return _loops_by_trainer[id(trainer)]


def check(feature: str, trainer: pl.Trainer) -> None:
    """Several of these are only written, which would go unnoticed if Lightning no longer read them."""
    require(feature, trainer, *_TRAINER_NAMES)
    require(feature, trainer.fit_loop, *_FIT_LOOP_NAMES)
    require(feature, trainer.fit_loop.epoch_loop, *_EPOCH_LOOP_NAMES)
    for flag, release in _RESTART_FLAGS_SINCE.items():
        if compare_version(pl.__name__, operator.ge, release, use_base_version=True):
            require(feature, trainer.fit_loop, flag)
    require(feature, _call, "_call_lightning_module_hook")
    require(feature, _fit_loop, "_set_sampler_epoch")
    require(feature, _fetchers, "_PrefetchDataFetcher")
    require(feature, _fetchers._PrefetchDataFetcher(), "fetched", "done", "batches")
    combined = pl.utilities.CombinedLoader([[0]], "max_size_cycle")
    require(feature, iter(combined), "_flattened", "_spec", "_iterator._consumed")
    for checkpoint in trainer.checkpoint_callbacks:
        if isinstance(checkpoint, pl.callbacks.ModelCheckpoint):
            require(feature, checkpoint, "_every_n_train_steps", "_last_global_step_saved")


class Loops:
    """The fit loop's events, counters, loaders and fetcher."""

    def __init__(self, trainer: pl.Trainer) -> None:
        coordinator = coordinator_of(trainer)
        assert coordinator is not None
        self.trainer: Any = trainer
        self.fit: Any = trainer.fit_loop
        self.epoch: Any = self.fit.epoch_loop
        self.validation: Any = self.epoch.val_loop
        self.undo = coordinator.undo
        self._coordinator = coordinator
        self._wrappers: dict[str, list[Callable]] = {}
        self._heard: set[str] = set()

    def listen(self, undo: ExitStack, **wrappers: Callable) -> None:
        """Have each event call ``wrapper(original, ...)``, outside those that listen already.

        The Tuner runs these loops with other callbacks. Its trials call only ``tuning_batch``.
        """
        for event, wrapper in wrappers.items():
            if event not in self._wrappers and event in _METHODS:
                loop, method = _METHODS[event]
                wrap(self.undo, getattr(self, loop), method, partial(self._dispatch, event))
            self._wrappers.setdefault(event, []).append(wrapper)
            undo.callback(self._wrappers[event].remove, wrapper)

    def unheard(self, up_to: str) -> list[str]:
        """The wrapped methods that Lightning should have called by this event, and has called in some other way."""
        events = list(_METHODS)
        due = [each for each in events[: events.index(up_to) + 1] if "validation" not in each]
        return [".".join(_METHODS[each]) for each in due if self._wrappers.get(each) and each not in self._heard]

    def _dispatch(self, event: str, call: Callable, *args: Any, **kwargs: Any) -> Any:
        if not any(each is self._coordinator for each in self.trainer.callbacks):
            event = f"tuning_{event}"
        self._heard.add(event)
        for wrapper in self._wrappers.get(event, ()):
            call = partial(wrapper, call)
        return call(*args, **kwargs)

    @property
    def loaders(self) -> list[Any]:
        return [] if self.fit._combined_loader is None else self.fit._combined_loader.flattened

    def set_loaders(self, loaders: list[Any]) -> None:
        """The public setter would also change ``trainer.train_dataloader``."""
        self.fit._combined_loader._flattened = loaders

    def will_build(self) -> bool:
        return self.fit._combined_loader is None or bool(self.fit._should_reload_train_dl)

    def forget_loaders(self) -> None:
        self.fit._combined_loader = None

    def rebuild(self, epoch: int) -> None:
        """Call ``train_dataloader()`` again as in ``epoch``."""
        counter = self.fit.epoch_progress.current
        now = counter.processed
        _count_finished(counter, epoch)
        self.fit._last_train_dl_reload_epoch = float("-inf")
        self.fit.setup_data()
        _count_finished(counter, now)

    def set_sampler_epochs(self, epoch: int) -> None:
        for loader in self.loaders:
            _fit_loop._set_sampler_epoch(loader, epoch)

    @property
    def validation_loaders(self) -> list[Any] | None:
        combined = self.validation._combined_loader
        return None if combined is None else combined.flattened

    def build_validation_loaders(self) -> None:
        self.trainer.validating = True
        self.validation.setup_data()
        self.trainer.training = True

    def validation_is_due(self) -> bool:
        return self.epoch._should_check_val_fx(self.fit._data_fetcher)

    def is_last_batch(self) -> bool:
        """The public ``is_last_batch`` does not know of ``limit_train_batches``."""
        return bool(self.epoch._num_ready_batches_reached())

    def validates_only_to_stop(self) -> bool:
        """``should_stop`` forces a validation that an uninterrupted run would not make."""
        if not self.trainer.should_stop or not self.validation_is_due():
            return False
        self.trainer.should_stop = False
        due = self.validation_is_due()
        self.trainer.should_stop = True
        return not due

    def fetcher_state(self) -> dict[str, Any]:
        fetcher = self.fit._data_fetcher
        return {
            "fetched": fetcher.fetched,
            "ahead": len(getattr(fetcher, "batches", ())),
            "cycled": list(getattr(self.fit._combined_loader._iterator, "_consumed", ())),
        }

    def continue_epoch(self, undo: ExitStack, point: Point) -> None:
        """Connect the fetcher to loaders that are already in position, and keep Lightning from opening the epoch."""
        fetcher = self.fit._data_fetcher
        iter(fetcher)
        self.epoch._restarting = True  # or on_run_start calls iter() again
        self.epoch.on_run_start(fetcher)
        self.epoch._restarting = False
        fetcher.fetched = point.fetcher["fetched"]
        fetcher.done = point.counters["last_batch"]
        if len(point.fetcher["cycled"]) == len(self.loaders):
            self.fit._combined_loader._iterator._consumed = list(point.fetcher["cycled"])
        self._skip_once(undo, "reset_epoch")
        self._skip_once(undo, "open_epoch")

    def _skip_once(self, undo: ExitStack, event: str) -> None:
        once = undo.enter_context(ExitStack())
        self.listen(once, **{event: lambda *_: once.close()})

    def counters(self) -> Counters:
        progress = self.epoch.batch_progress
        return {
            "batches": progress.current.ready,
            "total_batches": progress.total.ready,
            "last_batch": self.is_last_batch(),
            "logger_step": self.epoch._batches_that_stepped,
        }

    def batch_phase(self) -> str:
        """How far the latest batch got."""
        total = self.epoch.batch_progress.current
        return next(name for name in reversed(_COUNTERS) if getattr(total, name) >= total.ready)

    def set_counters(self, point: Point) -> None:
        """Set them as if the run had never stopped, and switch off Lightning's own restart logic."""
        for loop in (self.fit, self.epoch, self.validation):
            for flag in ("_restarting", *_RESTART_FLAGS_SINCE):
                setattr(loop, flag, False)
        counters = point.counters
        epochs = self.fit.epoch_progress
        batches = self.epoch.batch_progress
        for name in _COUNTERS:
            counts_this_epoch = name in ("ready", "started") or not point.is_inside_epoch
            setattr(epochs.current, name, point.epoch + counts_this_epoch)
            setattr(epochs.total, name, point.epoch + counts_this_epoch)
            setattr(batches.current, name, counters["batches"])
            setattr(batches.total, name, counters["total_batches"])
        batches.is_last_batch = counters["last_batch"]
        self.epoch._batches_that_stepped = counters["logger_step"]
        for checkpoint in self.trainer.checkpoint_callbacks:
            if getattr(checkpoint, "_every_n_train_steps", 0):  # or it saves this step a second time
                checkpoint._last_global_step_saved = self.trainer.global_step

    def finish_batch(self, validate: bool) -> None:
        """Validation, plateau schedulers and the loggers' step: what follows ``on_train_batch_end``."""
        with ExitStack() as undo:
            if not validate:
                wrap(undo, self.epoch, "_should_check_val_fx", lambda *_: False)
            self.epoch.on_advance_end(self.fit._data_fetcher)

    def finish_epoch(self, epoch: int, listeners: list[Callable[[pl.Trainer], None]]) -> None:
        """What follows the checkpoint of an epoch's end: the epoch's metrics, and the schedulers that watch them."""
        counter = self.fit.epoch_progress.current
        _count_finished(counter, epoch)
        for listener in listeners:
            listener(self.trainer)
        connector = self.trainer._logger_connector
        connector.epoch_end_reached()
        connector.on_epoch_end()
        if self.is_last_batch():
            self.epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        connector.reset_results()
        _count_finished(counter, epoch + 1)

    def to_device(self, parts: list[Any]) -> Any:
        """Each loader's part as one batch, on the way that the training loop takes."""
        trainer = self.trainer
        batch = tree_unflatten(parts, self.fit._combined_loader._spec)
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def end_module_batch(self, outputs: Any, batch: Any) -> None:
        trainer = self.trainer
        trainer._logger_connector.on_batch_start(batch)
        _call._call_lightning_module_hook(trainer, "on_train_batch_end", outputs, batch, self.epoch.batch_idx)

    def epoch_sums(self) -> list[dict[str, Any]]:
        """The running sums behind ``self.log(on_epoch=True)``, which Lightning does not save. A Metric has its own."""
        return [
            {
                "options": {
                    **{
                        name: getattr(result.meta, name)
                        for name in ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")
                    },
                    "reduce_fx": result.meta.reduce_fx.__name__,
                    "sync_dist": result.meta.sync.should,
                    "rank_zero_only": result.meta.sync.rank_zero_only,
                },
                "sums": {
                    name: getattr(result, name).detach().clone()
                    for name in ("value", "cumulated_batch_size", "_computed")
                    if isinstance(getattr(result, name, None), torch.Tensor)
                },
            }
            for result in self.epoch._results.values()
            if result.meta.on_epoch and not result.has_reset and result.meta.sync.group is None
        ]

    def restore_epoch_sums(self, entries: list[dict[str, Any]]) -> None:
        results = self.epoch._results
        device = self.trainer.strategy.root_device
        layers = dict(self.trainer.lightning_module.named_modules())
        for entry in entries:
            options = entry["options"]
            # A Metric has no sums here, and is logged itself.
            value = layers.get(options.get("metric_attribute"))
            if value is None and "value" not in entry["sums"]:
                continue
            # The first log of a key fixes its options, and a later one must repeat them, the function too.
            # It also takes the default dtype, which ``64-true`` sets only during a step.
            with ExitStack() as undo:
                if "value" in entry["sums"]:
                    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                    torch.set_default_dtype(entry["sums"]["value"].dtype)
                    value = torch.zeros((), device=device)
                results.log(value=value, batch_size=1, sync_dist_fn=self.trainer.strategy.reduce, **options)
            for name, total in entry["sums"].items():
                setattr(results[f"{options['fx']}.{options['name']}"], name, total.to(device))
            # Or the first batch takes its hook for a new one, and resets the sums.
            self.trainer._logger_connector._first_loop_iter = False

    def validation_metrics(self) -> list[Any]:
        """The logged Metrics that Lightning resets after ``on_validation_end``."""
        return [result.value for result in self.validation._results.values() if not result.is_tensor]


def call_hook(trainer: pl.Trainer, owner: Any, hook: str) -> None:
    """One callback's hook, or the module's. ``self.log`` needs to know in which it is."""
    module = trainer.lightning_module
    with ExitStack() as undo:
        shadow(undo, module, "_current_fx_name", hook)
        if owner is module:
            getattr(module, hook)()
        elif hasattr(owner, hook):
            getattr(owner, hook)(trainer, module)


def _count_finished(counter: Any, epochs: int) -> None:
    counter.processed = epochs
    counter.completed = epochs
