"""A short trial of a copy of the module, in which the checks may do what a real run forbids."""

import copy
import inspect
import logging
import os
import random
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

import fsspec
import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..core import arguments
from ..core.devices import generator_state, set_generator_state
from ..core.nested import leaves
from ..core.reachable import places
from ..core.warning import warn
from ..engine.framework import check_import_name, pl
from ..engine.gradient_callback import GradientCallback
from ..engine.kept_state import CannotRepeat, state_kept
from ..engine.losses import batch_loss
from ..engine.parts import parts_of, without_repeats
from ..engine.patches import wrap
from ..engine.second_run import second_run, step_losses
from .callback import Checkup
from .checks.lost_state import LOST, REORDERED, parameter_orders, reordered, unsaved_values
from .inspection import BATCH_NORMS, Samples, arrays_of, generators_in, is_layer, main_output, only_loader
from .run import EARLY_STEPS, WatchedRun
from .tracer import Tracer

if TYPE_CHECKING:
    import pandas as pd

_SECONDS = 5.0
_LEAST_STEPS = 8  # however long they take
_RESUMED_BATCHES = 4
_FIXED: dict[str, Any] = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
_FIXED |= dict.fromkeys(("min_epochs", "min_steps", "val_check_interval", "profiler", "barebones"))
_FIXED |= {"devices": 1, "num_nodes": 1, "strategy": "auto", "fast_dev_run": False, "check_val_every_n_epoch": 1}


@dataclass
class Preflight:
    """What ``preflight`` has found. ``undecided`` gives the reason for each check that could not judge."""

    _findings: list[dict[str, Any]]
    undecided: dict[str, str]

    @property
    def findings(self) -> "pd.DataFrame":
        """As ``run.findings``. It needs pandas, which ``assert_clean`` does not."""
        import pandas as pd

        return pd.DataFrame(self._findings, columns=["check", "step", "names", "message"])

    def assert_clean(self) -> None:
        """Raise an AssertionError that lists the findings, if there are any."""
        __tracebackhide__ = True
        if self._findings:
            raise AssertionError("\n".join(f"{each['check']}: {each['message']}" for each in self._findings))


def preflight(
    module: pl.LightningModule,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    datamodule: pl.LightningDataModule | None = None,
    ignore: str | Sequence[str] | None = (),
    **trainer_arguments: Any,
) -> Preflight:
    """Train a copy for a few seconds under the checkup. It leaves no file, and the module and random streams alone.

    Args:
        ignore: As for ``Checkup``.
        trainer_arguments: Those of the real job. ``max_epochs`` or ``max_steps`` lets it judge the schedule. It runs
            in one process, without loggers. Of a callback that writes files, only the clip, the guards and the
            exact resume take part.

    Example:
        >>> gk.preflight(Model(), train_loader, val_loader, max_epochs=90).assert_clean()
    """
    if not isinstance(module, nn.Module) or not hasattr(module, "training_step"):
        raise TypeError(f"preflight takes a LightningModule, and not {type(module).__name__}.")
    check_import_name(module)
    given = {name: value for name, value in trainer_arguments.items() if value is not None}
    has_ranks = str(given.get("devices", 1)) not in ("1", "auto", "[0]") or given.get("num_nodes", 1) != 1
    has_length = "max_epochs" in given or "max_steps" in given
    checkups = [each for each in arguments.listed(given.get("callbacks")) if isinstance(each, Checkup)]
    ignore = [*arguments.listed(ignore), *(entry for each in checkups for entry in each.ignore)]
    trial = _ShortCheckup(ignore, knows_job_length=has_length and not has_ranks)
    with pl.utilities.seed.isolate_rng(include_cuda=False), ExitStack() as undo:
        _keep_process_settings(undo)
        folder = undo.enter_context(tempfile.TemporaryDirectory())  # for whatever the module itself writes
        settings = {"limit_val_batches": 8, **({} if has_length else {"max_epochs": 1000}), **given, **_FIXED}
        settings |= {"default_root_dir": folder, "logger": _NoLogger(folder)}
        fit = partial(_fit, module, (train_dataloaders, val_dataloaders, datamodule))
        trainer = fit(settings, trial)
        undecided = trial.undecided | trial.not_run
        if has_ranks:
            undecided["replica_drift"] = "preflight runs in one process"
        try:
            if "lost_state" not in trial.ignore:
                undecided.pop("lost_state", None)
                trial._report_finding(trainer, "lost_state", *_resume(fit, settings, undo))
        except CannotRepeat as error:
            undecided["lost_state"] = str(error)
    found = {finding["check"] for finding in trial.findings}
    return Preflight(trial.findings, {check: reason for check, reason in undecided.items() if check not in found})


def _keep_process_settings(undo: ExitStack) -> None:
    """Quieten Lightning, and put back what a Trainer or ``seed_everything`` sets for the whole process."""
    for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")):
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG"):
        if name in os.environ:
            undo.callback(os.environ.update, {name: os.environ[name]})
        undo.callback(os.environ.pop, name, None)
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=warns)
    undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)


class _NoLogger(pl.loggers.logger.DummyLogger):
    save_dir = log_dir = ""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.save_dir = self.log_dir = folder


def _writes(callback: pl.Callback) -> bool:
    writers = (pl.callbacks.Checkpoint, pl.callbacks.ProgressBar, pl.callbacks.ModelSummary, Checkup)
    return isinstance(callback, writers) or hasattr(callback, "dirpath")


def _harmless(callbacks: Any) -> list[pl.Callback]:
    return [each for each in arguments.listed(callbacks) if not _writes(each)]


def _acting_parts(callbacks: Any, trainer: pl.Trainer) -> list[pl.Callback]:
    """Copies of what the callbacks that write also do to training, such as GradKit's clip and an exact resume."""
    parts = [part for each in filter(_writes, arguments.listed(callbacks)) for part in parts_of(each, trainer)]
    guards = [part for part in parts if isinstance(part, GradientCallback) and part.kit_guards]
    acting = [part for part in parts if not part.kit_optional or part in guards]
    return copy.deepcopy(_harmless(without_repeats(acting)))


def _copy(module: pl.LightningModule, *others: Any) -> tuple[Any, ...]:
    """A deep copy that shares only the data. Its lambdas and hooks close over the copy, and not the original."""
    held = [value for _, _, value in places(module, (pl.Trainer, Dataset, DataLoader))]
    copies: dict[int, Any] = {id(each): each for each in held if isinstance(each, Dataset | DataLoader)}
    copies |= {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    attributes = [value for each in module.modules() for _, value in leaves(vars(each), max_depth=3, max_items=1024)]
    closures = {each for each in attributes if type(each) is FunctionType and each.__closure__}
    cells = {id(cell): (cell, CellType()) for each in closures for cell in each.__closure__ or ()}
    for each in closures:
        own = tuple(cells[id(cell)][1] for cell in each.__closure__ or ())
        copies[id(each)] = function = FunctionType(each.__code__, each.__globals__, None, each.__defaults__, own)
        function.__kwdefaults__, function.__dict__ = each.__kwdefaults__, dict(vars(each))
    with torch.no_grad():  # or a scripted layer's weights would be no leaves
        copied = copy.deepcopy((module, *others), copies)
    for new, old in zip(copied[0].parameters(), module.parameters(), strict=False):
        new.requires_grad = old.requires_grad
    for cell, new_cell in cells.values():
        with suppress(ValueError):  # an empty cell
            new_cell.cell_contents = copies.get(id(cell.cell_contents), cell.cell_contents)
    return copied


def _fit(module: Any, data: Any, settings: dict[str, Any], watcher: pl.Callback, **resume: Any) -> pl.Trainer:
    """Train a fresh copy."""
    twin, callbacks, plugins = _copy(module, _harmless(settings.get("callbacks")), settings.get("plugins"))
    own: dict[str, Any] = {"callbacks": [*callbacks, watcher], "plugins": plugins}
    trainer: Any = pl.Trainer(**settings | own)
    trainer.callbacks[:0] = _acting_parts(settings.get("callbacks"), trainer)

    def configure_callbacks(original: Callable[[], Any]) -> list[pl.Callback]:
        configured = original()
        return [*_acting_parts(configured, trainer), *_harmless(configured)]

    with state_kept(trainer, *generators_in([module, *data]).values()), ExitStack() as undo:
        if param_store := getattr(sys.modules.get("pyro"), "get_param_store", None):
            undo.enter_context(param_store().scope())  # it is global, so the real fit would go on to train this copy
        wrap(undo, twin, "configure_callbacks", configure_callbacks)
        trainer.fit(twin, data[0], data[1], copy.copy(data[2]), **resume)
    return trainer


class _ShortCheckup(Checkup):
    """Ends the fit early, and then sees whether the samples of a batch mix."""

    def __init__(self, ignore: Any, knows_job_length: bool) -> None:
        super().__init__(ignore)
        self._make_run = partial(WatchedRun, is_preflight=True, knows_job_length=knows_job_length)
        self._first: tuple[Any, int, float] | None = None  # the first batch, its index and its time

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._first = self._first or (batch, batch_idx, time.monotonic())
        is_late = time.monotonic() > self._first[2] + _SECONDS and self._steps >= _LEAST_STEPS
        schedulers = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
        is_at_the_end = any(each.get("last_epoch", 0) + 1 >= each.get("total_steps", np.inf) for each in schedulers)
        trainer.should_stop |= is_late or is_at_the_end or self._steps > EARLY_STEPS

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        run, check = self._run, "batch_dimension"
        if run is None or self._first is None or run.mixes_on_purpose or check not in set(self.checks_run) - run.found:
            return
        try:
            headline = "The samples of a batch mix, first seen in {names}"
            cure = "Look for a view or reshape in place of a permute, or an operation along dim=0."
            names = _mixing(run, *self._first[:2])
            self._report_finding(trainer, check, names, headline, cure, "Changing one changes the others.")
        except CannotRepeat as error:
            self.undecided[check] = f"no sample could be perturbed: {error}"


def _mixing(run: WatchedRun, batch: Any, batch_idx: int) -> list[str]:
    """Put the second sample in the first one's place. Returns the first layer at which the others' outputs change."""
    shapes = [tensor.shape for tensor in arrays_of(batch)]
    sizes = {shape[0] for shape in shapes}
    if len(sizes) != 1 or (size := sizes.pop()) < 3:
        raise CannotRepeat("the batch has no common first axis of three samples or more")
    widths = {shape[1] if len(shape) > 1 else 1 for shape in shapes}
    may_be_time_or_nodes = size in widths or (len(widths) == 1 and widths != {1})
    if may_be_time_or_nodes and size != getattr(only_loader(run.trainer.train_dataloader), "batch_size", None):
        raise CannotRepeat("the batch's first axis may be time, or the nodes of a graph")
    if any(isinstance(each, BATCH_NORMS) and each.running_mean is None for each in run.modules.values()):
        raise CannotRepeat("a BatchNorm without running statistics mixes them on purpose")
    other = apply_to_collection(batch, Tensor, lambda each: torch.cat([each[1:2], each[1:]]) if each.ndim else each)
    mixes = []
    for (name, old), (_, new) in zip(*(_layer_values(run, each, batch_idx) for each in (batch, other)), strict=False):
        if old.shape == new.shape and len(old) == size and (old.ndim < 3 or old.shape[1] != size):
            changes = (old - new).abs().reshape(size, -1).amax(1)
            if changes.any():
                mixes.append((name, bool(changes[1:].amax() > 1e-2 * changes[0] + 1e-5 * old.abs().amax())))
    # Mixup changes the first layer's input. Whatever mixes behind the last layer is the loss, as a contrastive one.
    is_mistake = mixes and mixes[-1][1] and ("", True) not in mixes
    return [name for name, is_mixed in mixes if is_mistake and is_mixed][:1]


def _layer_values(run: WatchedRun, batch: Any, batch_idx: int) -> list[tuple[str, Tensor]]:
    """Of one step in eval mode, the first layer's input, without a name, and a part of each layer's output."""
    values: list[tuple[str, Tensor]] = []

    def keep(layer: nn.Module, first_input: Any, output: Any) -> None:
        if is_layer(layer) and (features := main_output(output)) is not None:
            name = run.name_of(layer) or type(layer).__name__
            first = [("", first_input)] if isinstance(first_input, Tensor) and first_input.ndim and not values else []
            for key, tensor in [*first, (name, features[..., :16] if features.ndim > 2 else features)]:
                values.append((key, tensor.detach().float().cpu().clone()))

    with second_run(run.trainer):
        run.module.eval()
        with Tracer(run.compilation, keep).watching():
            step_losses(run.trainer, batch, batch_idx)
    return values


class _TwoEpochs(pl.callbacks.Checkpoint):
    """Saves after the first epoch, and notes the second. Given ``batches``, it trains on those, with the same seeds."""

    def __init__(self, path: str, batches: list[Any]) -> None:
        self.path = path
        self.batches = batches
        self.losses: list[float] = []
        self.values: list[Samples] = []  # before and after the second epoch
        self.orders: list[list[int]] = []

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._device_state = generator_state(trainer.strategy.root_device)
        wrap(ExitStack(), trainer.strategy, "training_step", partial(self._step, trainer))
        # With max_steps, Lightning would resume inside the epoch that has ended.
        self._max_steps, trainer.fit_loop.epoch_loop.max_steps = trainer.max_steps, -1

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps

    def _seed(self, trainer: pl.Trainer) -> None:
        set_generator_state(trainer.strategy.root_device, self._device_state)
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(trainer.global_step)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._seed(trainer)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, index: int) -> None:
        self._seed(trainer)
        if trainer.current_epoch and not self.values:
            self.values = [unsaved_values(pl_module)] * 2
            self.orders = parameter_orders(pl_module, trainer.optimizers)

    def _step(self, trainer: pl.Trainer, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if trainer.current_epoch and len(self.batches) <= len(self.losses):
            self.batches.append(copy.deepcopy(batch))
        return step(copy.deepcopy(self.batches[len(self.losses)]) if trainer.current_epoch else batch, *args)

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if trainer.current_epoch:
            loss = batch_loss(trainer, outputs)
            weights = sum(float(each.detach().flatten()[:64].float().abs().sum()) for each in module.parameters())
            self.losses.append(weights if loss is None else float(loss))

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.values:
            self.values[1] = unsaved_values(pl_module)
            trainer.should_stop = True
        else:
            trainer.save_checkpoint(self.path)


def _resume(fit: Callable[..., pl.Trainer], settings: dict[str, Any], undo: ExitStack) -> tuple[Any, str, str, str]:
    """Train for two short epochs, and for the second once more from a checkpoint in memory. Returns a finding."""
    folder = f"memory://preflight-{uuid.uuid4().hex}"
    fsspec.filesystem("memory").mkdir(folder)
    undo.callback(fsspec.filesystem("memory").rm, folder, recursive=True)
    settings = settings | {
        "limit_train_batches": _RESUMED_BATCHES,
        "log_every_n_steps": 1,
        "enable_checkpointing": True,
    }
    settings |= {"max_epochs": 2} if settings.get("max_epochs") == 1 else {}
    loading = {"weights_only": False} if "weights_only" in inspect.signature(pl.Trainer.fit).parameters else {}
    whole = _TwoEpochs(f"{folder}/first.ckpt", [])
    resumed = _TwoEpochs(whole.path, whole.batches)
    try:
        fit(settings, whole)
        trainer = fit(settings, resumed, ckpt_path=whole.path, **loading)
    except Exception as error:
        reason = f"a save and a resume after a short epoch raised {type(error).__name__}: {error}"
        warn(f"In preflight, {reason}. Try both before a long job.")  # assert_clean() does not show what is undecided
        raise CannotRepeat(reason) from error
    if not whole.losses or len(whole.losses) != len(resumed.losses):
        raise CannotRepeat("the fit has no second epoch to resume into")
    if names := reordered(trainer.optimizers, whole.orders, resumed.orders):
        return names, *REORDERED, ""
    start, end = map(_differing, whole.values, resumed.values)
    if _differing({"losses": np.array(whole.losses)}, {"losses": np.array(resumed.losses)}):
        if not start:
            raise CannotRepeat("the resumed losses differ, but nothing that the module holds does")
        return sorted(start & end or start), *LOST, "The losses after it are not those of the run without a resume."
    # An average or a counter leaves these losses alone. It is there from the start and moves with the steps.
    first, last = resumed.values
    moving = start & end & _differing(first, last) & last.keys()
    return sorted(name for name in moving if len(last[name]) > 1 or last[name][0] % 1 == 0), *LOST, "It starts again."


def _differing(ours: Samples, theirs: Samples) -> set[str]:
    comparable = [name for name in ours if np.shape(theirs.get(name, 0)) == ours[name].shape]
    return ours.keys() - {name for name in comparable if np.allclose(ours[name], theirs[name], 1e-5, 0, equal_nan=True)}
