"""A checkpoint every N updates, from which a run resumes exactly."""

import os
import re
from pathlib import Path
from typing import Any

from ..core import arguments
from ..engine import checkpoint_files
from ..engine.callback import check_state_version, states_under_other_keys
from ..engine.coordinator import callbacks_of, join, store_parts_after_the_run
from ..engine.framework import check_import_name, pl
from ..engine.losses import batch_loss
from ..engine.member import Member
from ..engine.outages import tolerate_outage
from ..engine.pickling import Picklable
from . import compat_checkpoint
from .exact_resume import ExactResume
from .loss_history import LossHistory

_VERSION = 1
_HISTORY_POINTS = 2048


class StepCheckpoint(Picklable, pl.callbacks.ModelCheckpoint):
    """Save ``iter_<N>.ckpt`` every N updates, and at the end if there was an update since.

    It adds an ``ExactResume`` to the Trainer unless there is one. ``ckpt_path="last"`` finds the newest whole
    file, also after a kill in the middle of a save. Updates are counted as ``global_step`` counts
    them, skipped ones too, but at most one a batch.

    Args:
        every_n_steps: The updates between two checkpoints.
        dirpath: A directory or fsspec URL. By default ModelCheckpoint's, which changes with the logger's
            version: give one to resume with ``"last"``.
        keep_last: Delete all but this many of the run's own checkpoints. None keeps all.
    """

    def __init__(self, every_n_steps: int, dirpath: str | Path | None = None, *, keep_last: int | None = None) -> None:
        self.every_n_steps = arguments.integer("every_n_steps", every_n_steps)
        self.keep_last = None if keep_last is None else arguments.integer("keep_last", keep_last)
        if dirpath:  # ModelCheckpoint takes "file://" for the name of a folder
            dirpath = checkpoint_files.local_path(str(dirpath)) or dirpath
        super().__init__(dirpath=dirpath, every_n_train_steps=self.every_n_steps, save_top_k=-1)
        self._resume = ExactResume()
        self._files: list[str]
        self._history: LossHistory
        self._reset()

    @property
    def loss_history(self) -> dict[str, Any]:
        """Up to the latest checkpoint at least: ``loss`` holds means over ``stride`` updates up to ``step``."""
        return self._history.state_dict()

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{{'every_n_steps': {self.every_n_steps}}}"

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "version": _VERSION,
            "updates": self._updates,
            "global_step": self._global_step,
            "files": list(self._files),
            "loss_history": self.loss_history,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_state_version(type(self).__name__, state_dict, _VERSION)
        self._updates, self._global_step = state_dict["updates"], state_dict["global_step"]
        self._history.load_state_dict(state_dict["loss_history"])
        self._files = list(state_dict["files"]) if state_dict["dirpath"] == self.dirpath else []
        self.best_model_path = self.last_model_path = state_dict["best_model_path"]

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        check_import_name(trainer)
        if stage == "fit" and trainer.global_step == 0:
            self._reset()
        # ModelCheckpoint warns of a directory that is not empty, which is how every resume begins.
        super().setup(trainer, pl_module, "resume")
        join(trainer)

    def kit_parts(self, trainer: pl.Trainer) -> list[Member]:
        return [] if callbacks_of(trainer, ExactResume) else [self._resume]

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for state in states_under_other_keys(self, checkpoint)[:1]:  # every_n_steps was changed
            self.load_state_dict({**state, "files": []})

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._history.settle(trainer)
        checkpoint["callbacks"][self.state_key] = self.state_dict()
        store_parts_after_the_run(self, trainer, checkpoint)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Steps that we did not see: a checkpoint without our state, or one saved just before our hook.
        unseen = trainer.global_step - self._global_step
        self._updates += -(-unseen // max(1, len(trainer.optimizers)))
        self._global_step, self._saved = trainer.global_step, self._updates
        if trainer.is_global_zero and not trainer.global_step and self._on_disk(trainer):
            pl.utilities.rank_zero_warn(
                f"{self.dirpath} holds an earlier run's checkpoints, which this run will overwrite. "
                "Pass ckpt_path='last' to fit() to resume it, or choose another dirpath."
            )

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._history.add(trainer, self._updates + 1, batch_loss(trainer, outputs))
        if trainer.global_step != self._global_step:
            self._updates, self._global_step = self._updates + 1, trainer.global_step
            if self._updates % self.every_n_steps == 0:
                self._save(trainer)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Only updates count."""

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Only updates count."""

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._history.settle(trainer)
        if self._updates > self._saved:
            self._save(trainer)

    def _reset(self) -> None:
        self._updates = self._saved = self._global_step = 0
        self._files = []
        self._history = LossHistory(_HISTORY_POINTS)
        self.best_model_path = self.last_model_path = ""

    def _save(self, trainer: pl.Trainer) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        name = f"iter_{self._updates}{self.FILE_EXTENSION}"
        path, earlier = os.path.join(str(self.dirpath), name), (self.last_model_path, self._saved, self._files)
        self.best_model_path = self.last_model_path = path  # before the save, which stores them
        self._saved = self._updates
        if self.keep_last is not None:
            self._files = [*(each for each in self._files if each != name), name]
        if not checkpoint_files.save(trainer, path):
            self.last_model_path, self._saved, self._files = earlier
            self.best_model_path = self.last_model_path
            return
        if trainer.is_global_zero:
            with tolerate_outage("Deleting old checkpoints"):
                self._prune(trainer)
        trainer.strategy.barrier()
        compat_checkpoint.announce_checkpoint(self, trainer, path)

    def _prune(self, trainer: pl.Trainer) -> None:
        while self.keep_last is not None and len(self._files) > self.keep_last:
            paths = [os.path.join(str(self.dirpath), name) for name in self._files]
            if not any(map(checkpoint_files.is_whole, reversed(paths[1:]))):
                return  # still being written in the background
            trainer.strategy.remove_checkpoint(paths[0])
            del self._files[0]

    def _on_disk(self, trainer: pl.Trainer) -> list[tuple[int, str]]:
        directory = compat_checkpoint.checkpoint_directory(self, trainer)
        return checkpoint_files.newest_first(directory, rf"iter_(\d+){re.escape(self.FILE_EXTENSION)}")

    def _find_last_checkpoints(self, trainer: pl.Trainer) -> set[str]:
        """What ``ckpt_path="last"`` asks each ModelCheckpoint."""
        found = self._on_disk(trainer)
        for position, (updates, path) in enumerate(found):
            if not checkpoint_files.is_whole(path):
                pl.utilities.rank_zero_warn(f"{path} is incomplete, and is passed over.")
                continue
            further, other = max(found[position:])
            if further > updates:
                pl.utilities.rank_zero_warn(
                    f"The last checkpoint is {path}, because it was written after {other}. If the files were "
                    "copied without their times, name the one that you want in ckpt_path."
                )
            return {path}
        return set()
