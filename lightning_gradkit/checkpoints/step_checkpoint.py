"""A checkpoint every N updates and on pre-emption, from which a run resumes exactly."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ..core import arguments
from ..engine.callback import KitCallback, check_state_version, states_under_other_keys
from ..engine.checkpoint_files import Checkpoint, has_own_plugin, refuse_url_without_plugin, writing_plugin
from ..engine.collectives import has_ranks, value_of_rank
from ..engine.coordinator import (
    callbacks_of,
    coordinator_of,
    join,
    refuse_latecomer,
    status_of,
    store_parts_after_the_run,
)
from ..engine.framework import check_import_name, pl, warn_on_rank_zero
from ..engine.losses import batch_loss
from ..engine.patches import shadow, wrap
from ..engine.pickling import Picklable
from ..resume.exact_resume import ExactResume
from ..resume.weights import is_swa_statistics_epoch
from ..storage import paths
from ..storage.outages import tolerate_outage, warn_of_outage
from ..storage.secrets import without_login
from . import compat
from .folder import Folder, OwnFiles
from .loss_history import LossHistory
from .save_points import SavePoints
from .saver import RunSoFar, Saver, count_nonfinite
from .start import Start

_VERSION = 3
_POOL_LOSSES_EVERY = 256  # updates
_PATH_FIELDS = ("dirpath", "best_model_path", "last_model_path")
_asking_for_last: "WeakSet[pl.Trainer]" = WeakSet()  # from Lightning's question until ``setup``


def _left_to_the_other_checkpoint(name: str) -> Any:
    """Lightning asks only the first checkpoint callback for the best, and that may be a StepCheckpoint."""

    def read(self: "StepCheckpoint") -> Any:
        return self._own_best[name] if self._other is None else getattr(self._other, name)

    def write(self: "StepCheckpoint", value: Any) -> None:
        self._own_best[name] = value

    return property(read, write)


class StepCheckpoint(Picklable, pl.callbacks.ModelCheckpoint):
    """Save ``iter_<N>.ckpt`` every N updates, on SIGTERM or SLURM's requeue signal, and after the last update.

    It brings an ``ExactResume`` unless the Trainer has one. ``ckpt_path="last"`` finds the newest sound file, also
    after a kill in the middle of a save. Updates are counted as ``global_step`` counts them, skipped ones too, but
    at most one a batch. Beside a ``ModelCheckpoint``, the best checkpoint is that one's. A fit that goes back to an
    earlier checkpoint is a run of its own, and leaves the other run's files alone.

    Args:
        every_n_steps: The updates between two checkpoints. None saves by the clock alone.
        dirpath: A directory or fsspec URL. By default ModelCheckpoint's, which changes with the logger's
            version: give one to resume with ``"last"``.
        keep_last: Delete all but this many of the run's own checkpoints. None keeps all. The newest with
            finite weights stays too, as does one that ``ckpt_path`` names. If that one ended its run, so do that run's.
        every_n_minutes: Also save when the last checkpoint is this old.
        background: Write from a copy in host memory while training goes on.

    Example::

        trainer = L.Trainer(callbacks=[gk.StepCheckpoint(500, "checkpoints", keep_last=2, background=True)])
        trainer.fit(model, loader, ckpt_path="last")
    """

    best_model_path = _left_to_the_other_checkpoint("best_model_path")
    best_model_score = _left_to_the_other_checkpoint("best_model_score")
    best_k_models = _left_to_the_other_checkpoint("best_k_models")
    kth_best_model_path = _left_to_the_other_checkpoint("kth_best_model_path")

    def __init__(
        self,
        every_n_steps: int | None,
        dirpath: str | Path | None = None,
        *,
        keep_last: int | None = None,
        every_n_minutes: float | None = None,
        background: bool = False,
    ) -> None:
        if every_n_steps is None and every_n_minutes is None:
            raise ValueError("every_n_steps and every_n_minutes are both None. Give at least one of them.")
        self.every_n_steps = None if every_n_steps is None else arguments.integer("every_n_steps", every_n_steps)
        self.keep_last = None if keep_last is None else arguments.integer("keep_last", keep_last)
        self.every_n_minutes = (
            None if every_n_minutes is None else arguments.number("every_n_minutes", every_n_minutes, above=0)
        )
        self.background = arguments.flag("background", background)
        self._own_best: dict[str, Any] = {}
        self._other: pl.callbacks.ModelCheckpoint | None = None
        super().__init__(every_n_train_steps=self.every_n_steps or 0, save_top_k=-1)
        # Not through ModelCheckpoint, which takes "file://" for a folder's name and "a::b" for a chain of URLs.
        location = paths.checked_dirpath(dirpath or None)
        self.dirpath = location if location is None or paths.is_url(location) else os.path.realpath(location)
        self._is_dirpath_given = location is not None
        self._resume = ExactResume()
        self._run_so_far = RunSoFar()
        self._saver: Saver | None = None  # these two during a fit
        self._points: SavePoints | None = None

    # Stored state

    @property
    def loss_history(self) -> dict[str, Any]:
        """Up to the latest checkpoint at least: ``loss`` holds means over ``stride`` updates up to ``step``."""
        return self._run_so_far.history.state()

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{{'every_n_steps': {self.every_n_steps}}}"

    def state_dict(self) -> dict[str, Any]:
        run = self._run_so_far
        state = {**super().state_dict(), **self._own_best}
        return {
            **state,
            **{name: state[name] and without_login(str(state[name])) for name in _PATH_FIELDS},
            "version": _VERSION,
            "updates": int(run.updates),
            "global_step": int(run.global_step),
            "files": [file.name for file in run.files.files],
            "loss_history": self.loss_history,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_state_version(type(self).__name__, state_dict, _VERSION)
        run = self._run_so_far
        run.updates = state_dict["updates"]
        run.global_step = state_dict["global_step"]
        run.history = LossHistory.from_state(state_dict["loss_history"])
        run.files = OwnFiles.from_state(state_dict) if self._is_own_folder(state_dict["dirpath"]) else OwnFiles()
        latest = state_dict["best_model_path"]
        if latest and self._is_own_folder(os.path.dirname(latest)):  # a stored URL has lost its password
            latest = paths.join(str(self.dirpath), os.path.basename(latest))
        self._name_latest(latest)

    # The start of a run

    def kit_parts(self, trainer: pl.Trainer) -> list[KitCallback]:
        return [] if callbacks_of(trainer, ExactResume) else [self._resume]

    def _find_last_checkpoints(self, trainer: pl.Trainer) -> set[str]:
        """What "last" asks on every rank, before they are connected. ``Start`` answers later, for all of them."""
        _asking_for_last.add(trainer)
        return {compat.LAST_PLACEHOLDER}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        check_import_name(trainer)
        compat.require_lightning(self, trainer)
        self.dirpath = trainer.strategy.broadcast(paths.absolute(compat.checkpoint_directory(self, trainer)))
        others = callbacks_of(trainer, pl.callbacks.ModelCheckpoint)
        self._other = next((other for other in others if not isinstance(other, StepCheckpoint)), None)
        join(trainer)
        coordinator = coordinator_of(trainer)
        assert coordinator is not None
        if stage == "fit":
            self._prepare_saver(trainer, coordinator.undo)
        group = callbacks_of(trainer, StepCheckpoint)
        if self is group[-1]:  # all have their folders by now
            _connect(trainer, coordinator.undo, group, stage)

    def _prepare_saver(self, trainer: pl.Trainer, undo: ExitStack) -> None:
        if self.every_n_minutes is not None and trainer.world_size > 1 and not has_ranks(trainer):
            raise ValueError("every_n_minutes needs torch.distributed to agree on the time. Use every_n_steps alone.")
        refuse_url_without_plugin(trainer, str(self.dirpath))
        if trainer.global_step == 0:
            self._run_so_far = RunSoFar()
            self._name_latest("")
        shadow(undo, self, "_saver", Saver(self, self._run_so_far, trainer, undo, partial(self._announce, trainer)))

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        """Decide which of the stored run's files become this fit's. Lightning then loads the state as it is left."""
        states = checkpoint["callbacks"]
        is_own_state = self.state_key in states
        stored = states[self.state_key] if is_own_state else next(iter(states_under_other_keys(self, checkpoint)), None)
        self._run_so_far.files = OwnFiles()
        if stored is None:
            return
        check_state_version(type(self).__name__, stored, _VERSION)
        states[self.state_key] = state = {**stored, "run": None, "files": []}
        if self._points is None:  # no fit, so the weights have gone back without the run
            return
        is_branch = value_of_rank(trainer, trainer.is_global_zero and self._is_branch(trainer, checkpoint, stored))
        status_of(trainer).branched = status_of(trainer).branched or is_branch
        if is_branch is not False or not is_own_state:  # a branch, or what may be one, inherits no file
            return
        state["run"] = stored.get("run")
        # A file that the script names stays, so that the same command can run again. So do all of a finished run's.
        named = os.path.basename(_resolved(self._points.start.named_path))
        if not (named and stored.get("is_final")):
            state["files"] = [name for name in stored["files"] if name != named]

    def _is_branch(self, trainer: pl.Trainer, checkpoint: Checkpoint, stored: dict[str, Any]) -> bool | None:
        """Whether the stored run has gone beyond this checkpoint. None if it may have done so in another folder."""
        source = _resolved(trainer.ckpt_path)
        is_listable = source and not source.startswith(("http://", "https://"))
        with tolerate_outage("Looking for later checkpoints"):
            locations = {str(self.dirpath), *([os.path.dirname(source)] if is_listable else [])}
            folders = [Folder(trainer, location, self.FILE_EXTENSION) for location in locations]
            if any(folder.goes_beyond(stored, checkpoint.get("global_step")) for folder in folders):
                return True
            if self._is_own_folder(stored["dirpath"]):
                return False
        return None

    def _is_own_folder(self, folder: str | None) -> bool:
        return _public_form(folder) == _public_form(self.dirpath)

    # Training

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Steps that we did not see: a checkpoint without our state, or one saved just before our hook.
        run = self._run_so_far
        run.updates += math.ceil((trainer.global_step - run.global_step) / max(1, len(trainer.optimizers)))
        run.global_step = trainer.global_step
        if self._saver is None:
            return
        self._saver.start_training()
        if points := self._points_if_first():
            points.start_training()
        if trainer.is_global_zero and not trainer.global_step:
            self._warn_of_earlier_runs(self._saver.folder)

    def _warn_of_earlier_runs(self, folder: Folder) -> None:
        with tolerate_outage(f"Looking into {folder.location}"):
            if folder.checkpoints():
                warn_on_rank_zero(
                    f"{without_login(folder.location)} holds an earlier run's checkpoints. They are kept, but "
                    "ckpt_path='last' cannot tell the runs apart. Pass ckpt_path='last' to fit() to resume that run, "
                    "or choose another dirpath."
                )

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._saver is None:
            refuse_latecomer(self)
        if points := self._points_if_first():
            points.before_training_batch()

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if is_swa_statistics_epoch(trainer, trainer.current_epoch):
            return
        run = self._run_so_far
        run.history.add(run.updates + 1, batch_loss(trainer, outputs))
        if trainer.global_step == run.global_step:
            return
        run.updates += 1
        run.global_step = trainer.global_step
        if run.updates % _POOL_LOSSES_EVERY == 0:  # all ranks are here, however their numbers of batches differ
            run.history.pool(trainer, run.updates)
        is_due = self.every_n_steps is not None and run.updates % self.every_n_steps == 0
        if is_due and self._points is not None and self._saver is not None:
            self._points.save(self._saver)

    def on_validation_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if points := self._points_if_first():
            points.before_validation_batch()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Only updates count."""

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Only updates count."""

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._run_so_far.history.pool(trainer, self._run_so_far.updates)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if points := self._points_if_first():
            points.start.remove_note()

    def _points_if_first(self) -> SavePoints | None:
        """Of several StepCheckpoints, one passes the hooks on."""
        return self._points if self._points is not None and self._points.savers[0] is self._saver else None

    # A save

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        # No collective: this may be an emergency checkpoint of one rank.
        run = self._run_so_far
        if trainer.world_size == 1:
            run.history.pool(trainer, run.updates)
        state = {
            **self.state_dict(),
            **run.files.state(),  # not in state_dict: a copy of this callback is another run
            "loss_history": run.history.with_own_losses().state(),
            "is_final": bool(self._points is None or trainer.should_stop or self._points.is_last_update()),
        }
        if trainer.is_global_zero and len(trainer.checkpoint_callbacks) > 1:  # "last" may have to judge another's file
            state["nonfinite"] = list(count_nonfinite(checkpoint, pl_module))
        checkpoint["callbacks"][self.state_key] = state
        store_parts_after_the_run(self, trainer, checkpoint)

    def _name_latest(self, path: str) -> None:
        self.last_model_path = path
        self.best_model_path = path

    def _announce(self, trainer: pl.Trainer, path: str) -> None:
        self._name_latest(path)
        if points := self._points_if_first():
            points.start.leave_note(points.savers[0])
        compat.note_checkpoint(self, trainer, path)
        with ExitStack() as undo:
            if self._other is not None:  # a logger would upload the other's files, or label ours as the best
                shadow(undo, self, "_other", None)
                shadow(undo, self, "_own_best", {**self._own_best, "best_model_path": ""})
            for logger in trainer.loggers if trainer.is_global_zero else ():
                try:
                    logger.after_save_checkpoint(self)
                except Exception as error:  # noqa: BLE001 - the checkpoint is there, whatever becomes of its upload
                    warn_of_outage(f"Handing a checkpoint to {type(logger).__name__}", error)


def _connect(trainer: pl.Trainer, undo: ExitStack, group: list[StepCheckpoint], stage: str) -> None:
    """Build what a run's StepCheckpoints share."""
    if not has_own_plugin(trainer):
        wrap(undo, writing_plugin(trainer), "load_checkpoint", _load_to_host)
    # A pre-emption saves with the most frequent one, which is the likeliest to delete that file in time.
    group = sorted(group, key=lambda each: each.every_n_steps or 0)
    folders = [Folder(trainer, str(each.dirpath), each.FILE_EXTENSION) for each in group]
    folders_stay = all(each._is_dirpath_given for each in group)
    start = Start(trainer, undo, folders, trainer in _asking_for_last, folders_stay)
    _asking_for_last.discard(trainer)
    if stage == "fit":
        points = SavePoints(trainer, undo, [each._saver for each in group if each._saver is not None], start)
        for each in group:
            shadow(undo, each, "_points", points)


def _load_to_host(load: Callable, path: Any, map_location: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
    """The plugin's default is a function, with which torch cannot load a tensor subclass."""
    return load(path, map_location, *args, **kwargs)


def _public_form(folder: Any) -> str:
    return without_login(_resolved(folder)).rstrip("/")


def _resolved(location: str | Path | None) -> str:
    """Through any link, such as ``last.ckpt``."""
    path = str(location or "")
    return path if not path or paths.is_url(path) else os.path.realpath(path)
