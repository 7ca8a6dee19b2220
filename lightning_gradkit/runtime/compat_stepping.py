"""Every private access that step checkpoints and schedules make, each with its reason."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .framework import pl
from .patches import wrap


def checkpoint_directory(callback: Any, trainer: pl.Trainer) -> str:
    """``ckpt_path="last"`` is resolved before ``setup`` has filled in ``dirpath``."""
    return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))


def announce_checkpoint(callback: Any, trainer: pl.Trainer, path: str) -> None:
    """The bookkeeping of ``ModelCheckpoint._save_checkpoint``, which cannot write under another name."""
    callback._last_global_step_saved, callback._last_checkpoint_saved = trainer.global_step, path
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.after_save_checkpoint(callback)


def has_scheduler(optimizer: Any) -> bool:
    """torch's schedulers leave this mark, also those that ``configure_optimizers`` does not return."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def hold_step_schedulers(undo: ExitStack, trainer: pl.Trainer, is_held: Callable[[], bool]) -> None:
    """Under automatic optimization no hook can keep Lightning from stepping a scheduler."""

    def update(original: Callable, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not is_held():
            original(interval=interval, update_plateau_schedulers=update_plateau_schedulers)

    wrap(undo, trainer.fit_loop.epoch_loop, "_update_learning_rates", update)
