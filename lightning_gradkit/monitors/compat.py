"""The private accesses of the run-health callbacks, each with its reason."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..engine.framework import pl
from ..engine.patches import shadow

_Hook = Callable[[], None]


def _in_turn(first: _Hook, second: Callable[..., Any]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return second(*args, **kwargs)

    return both


def watch_checkpoints(trainer: pl.Trainer, begin: _Hook, undo: ExitStack) -> None:
    """Call ``begin`` before each checkpoint is put together. ``on_save_checkpoint`` misses those of weights only."""
    connector = trainer._checkpoint_connector
    shadow(undo, connector, "dump_checkpoint", _in_turn(begin, connector.dump_checkpoint))


def watch_training_loader(trainer: pl.Trainer, enter: _Hook, leave: _Hook, opened: _Hook, undo: ExitStack) -> None:
    """Call ``enter`` and ``leave`` round all work of the training loader. The calls can nest.

    ``opened`` follows the opening of each epoch.

    No callback hook brackets it: between two batches also lie checkpoints, loggers and the progress bar. The
    loop tells its profiler about each ``next``, and makes each later epoch's iterator in ``on_run_start``.
    """
    loop = trainer.fit_loop.epoch_loop
    start_epoch = loop.on_run_start

    @functools.wraps(start_epoch)
    def timed_start(*args: Any, **kwargs: Any) -> None:
        enter()
        try:
            start_epoch(*args, **kwargs)
        finally:
            leave()
        opened()

    shadow(undo, loop, "_on_before_fetch", _in_turn(loop._on_before_fetch, enter))
    shadow(undo, loop, "_on_after_fetch", _in_turn(leave, loop._on_after_fetch))
    shadow(undo, loop, "on_run_start", timed_start)


def checkpoint_is_due(trainer: pl.Trainer) -> bool:
    """Whether a ModelCheckpoint saves by step count after this batch. Its interval has no public name."""
    intervals = (getattr(callback, "_every_n_train_steps", 0) for callback in trainer.checkpoint_callbacks)
    return any(interval and trainer.global_step % interval == 0 for interval in intervals)


def nvml_index(device: torch.device) -> int:
    """The physical index behind CUDA_VISIBLE_DEVICES, for releases of torch that give no device UUID."""
    return torch.cuda._get_nvml_device_index(device)
