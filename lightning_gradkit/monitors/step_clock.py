"""The stopwatch that SpeedMonitor and DataWaitMonitor share."""

import time
from typing import Any

import torch

from ..engine.callback import KitCallback
from ..engine.framework import pl
from .compat import watch_checkpoints, watch_training_loader


def wait_for_device(trainer: pl.Trainer) -> bool:
    """Let an accelerator finish its queue. Returns whether there is one."""
    device = trainer.strategy.root_device
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    else:
        return False
    return True


class TimedCallback(KitCallback):
    """Times each training batch from the end of the one before, and the loader's part in that.

    The clock stops for validation, checkpoints and the hooks between epochs, and starts again when the loader
    is next asked.
    """

    def __init__(self, log_every_n_steps: int | None = None) -> None:
        super().__init__(log_every_n_steps)
        self._reset_clock()

    def _reset_clock(self) -> None:
        self._since: float | None = None  # None while the clock stands
        self._carried = 0.0  # this batch's time from before a stop
        self._wait = 0.0  # in the loader, for this batch
        self._backlog = 0.0  # what the device still needed at a stop
        self._asked, self._depth = 0.0, 0  # of the calls into the loader
        self._begun = self._in_batch = self._spoiled = False

    def timed_batch(self, trainer: pl.Trainer, batch: Any, seconds: float | None, wait: float) -> None:
        """``seconds`` includes ``wait``. It is None if a checkpoint was written inside the batch."""

    def needs_exact_time(self, trainer: pl.Trainer) -> bool:
        """Whether to wait for the device at the end of this batch. Writing a row would do so anyway."""
        return self.is_log_step(trainer)

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._reset_clock()
        watch_training_loader(trainer, self._enter_loader, self._leave_loader, self._epoch_opened, self.undo)
        watch_checkpoints(trainer, lambda: self._stop(trainer), self.undo)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._begun, self._in_batch, self._spoiled = True, True, False
        if self._since is None:
            self._since = time.perf_counter()

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.needs_exact_time(trainer):
            wait_for_device(trainer)
        now = time.perf_counter()
        seconds = None if self._spoiled or self._since is None else self._carried + now - self._since
        wait = self._wait
        self._since, self._carried, self._wait, self._backlog = now, 0.0, 0.0, 0.0
        self._in_batch = self._spoiled = False
        self.timed_batch(trainer, batch, seconds, wait)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop(trainer)

    def _epoch_opened(self) -> None:
        if not self._begun:  # start-up, such as passing over the batches that a resumed run has used
            self._reset_clock()

    def _stop(self, trainer: pl.Trainer) -> None:
        if self._since is None or not self._prepared or trainer.interrupted:
            return
        # Other work may have begun before this hook (starting the validation workers, say), so the time since
        # the last batch is dropped. What the device still has to do belongs to training.
        start = time.perf_counter()
        if wait_for_device(trainer):
            self._backlog += time.perf_counter() - start
        self._since, self._carried, self._spoiled = None, self._wait + self._backlog, self._in_batch

    def _enter_loader(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._asked = time.perf_counter()
            if self._since is None:
                self._since = self._asked

    def _leave_loader(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._wait += time.perf_counter() - self._asked
