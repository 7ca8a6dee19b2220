"""The private parts of ModelCheckpoint that StepCheckpoint uses, each with its reason."""

from typing import Any

from ..engine.framework import pl


def checkpoint_directory(callback: Any, trainer: pl.Trainer) -> str:
    """``ckpt_path="last"`` is resolved before ``setup`` has filled in ``dirpath``."""
    return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))


def announce_checkpoint(callback: Any, trainer: pl.Trainer, path: str) -> None:
    """The bookkeeping of ``ModelCheckpoint._save_checkpoint``, which cannot write under another name."""
    callback._last_global_step_saved, callback._last_checkpoint_saved = trainer.global_step, path
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.after_save_checkpoint(callback)
