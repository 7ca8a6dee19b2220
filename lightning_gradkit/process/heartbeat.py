"""A file that shows from outside whether a run is alive, and a watchdog for stalls."""

import json
import os
import socket
import threading
import time
import traceback
from typing import Any

from ..core import arguments
from ..engine import compat
from ..engine.callback import KitCallback
from ..engine.framework import pl
from ..engine.incidents import log
from ..engine.job import is_interruption
from ..engine.outages import tolerate_outage
from ..engine.paths import checked_dirpath, join, run_directory, write_atomically
from ..engine.record_format import without_secrets
from .compat import thread_frames

FORMAT_VERSION = 1
_START_UP_SECONDS = 600.0  # loading a model and its data makes no progress that a callback could see
_PATIENCE_SECONDS = 10.0  # for a disk or bucket that hangs


def _replace(directory: str, name: str, text: str) -> bool:
    """Readers see the old text or the new; an object store does that by itself. Returns whether it worked."""
    with tolerate_outage(f"Writing {name}") as outage:
        write_atomically(join(directory, name), text.encode(errors="backslashreplace"))
    return not outage.failed


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in thread_frames().items()
        if ident != threading.get_ident()
    )


class _Pulse:
    """The threads of one ``fit``. The watchdog has its own, because a dead disk may be what stalls the run."""

    def __init__(self, owner: "Heartbeat", trainer: pl.Trainer, directory: str) -> None:
        self.owner, self.trainer, self.directory = owner, trainer, directory
        self.stopped, self.wake = threading.Event(), threading.Event()
        self.error: str | None = None
        self.mark("starting")
        self.stalled_at: object = None
        self.written: dict[str, Any] = {}
        if "://" in directory:  # a bucket that hangs must not hold up the start
            self.wake.set()
        else:
            self.write()
        jobs = [self.keep_writing] if owner.stall_seconds is None else [self.keep_writing, self.watch]
        self.threads = [threading.Thread(target=job, name="gradkit-heartbeat", daemon=True) for job in jobs]
        for thread in self.threads:
            thread.start()

    def mark(self, state: str) -> None:
        # One assignment, so that the threads read a consistent record.
        self.progress = (state, time.monotonic(), time.time())

    def status(self) -> dict[str, Any]:
        progress, trainer = self.progress, self.trainer
        return {
            "version": FORMAT_VERSION,
            "state": "stalled" if progress is self.stalled_at else progress[0],
            "step": compat.logger_step(trainer),
            "epoch": trainer.current_epoch,
            "time": progress[2],
            "rank": trainer.global_rank,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            **({} if self.error is None else {"error": self.error}),
        }

    def write(self) -> None:
        status = self.status()
        if status != self.written:  # without progress the file must go stale
            name = f"heartbeat_rank{status['rank']}.json" if status["rank"] else "heartbeat.json"
            if _replace(self.directory, name, json.dumps(status) + "\n"):
                self.written = status

    def keep_writing(self) -> None:
        last = False
        while not last:
            self.wake.wait(self.owner.interval_seconds)
            self.wake.clear()
            last = self.stopped.is_set()
            self.write()

    def watch(self) -> None:
        limit = self.owner.stall_seconds
        assert limit is not None
        while not self.stopped.wait(min(limit / 4, 5.0)):
            state, since, _ = progress = self.progress
            idle = time.monotonic() - since
            if progress is not self.stalled_at and idle > max(limit, _START_UP_SECONDS * (state == "starting")):
                self.stalled_at = progress
                self.wake.set()
                self.raise_alarm(state, idle)

    def raise_alarm(self, state: str, idle: float) -> None:
        rank, stacks = self.trainer.global_rank, _all_stacks()
        name = f"stacks_rank{rank}.txt"
        log.warning("gradkit: the threads of rank %d are here:\n%s", rank, stacks)
        message = f"Rank {rank} has made no progress for {idle:.3g} s while {state}. Its stacks are in {name}."
        self.owner.report(self.trainer, "stall", message, local=True, seconds=idle, state=state, stacks=name)
        _replace(self.directory, name, f"{message}\n\n{stacks}")

    def stop(self, exception: BaseException | None) -> None:
        if exception is None:
            self.mark("finished")
        else:
            self.error = f"{type(exception).__name__}: {exception}"[:500]
            self.mark("interrupted" if is_interruption(exception) else "failed")
        self.stopped.set()
        self.wake.set()
        for thread in self.threads:
            thread.join(_PATIENCE_SECONDS)


class Heartbeat(KitCallback):
    """Keep ``heartbeat.json`` up to date with the step, the state and the time of the latest progress.

    Ranks above 0 write ``heartbeat_rank<k>.json``. Training and validation batches both count as progress.

    Args:
        dirpath: A directory or fsspec URL. The Trainer's log directory by default.
        interval_seconds: The time between two writes.
        stall_seconds: After this long without progress, a rank prints its threads' stacks, writes them to
            ``stacks_rank<k>.txt`` and raises a "stall" incident. The run goes on.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        interval_seconds: float = 30.0,
        stall_seconds: float | None = None,
    ) -> None:
        super().__init__()
        self.dirpath = checked_dirpath(dirpath)
        self.interval_seconds = arguments.number("interval_seconds", interval_seconds, above=0, at_most=86_400)
        self.stall_seconds = (
            None if stall_seconds is None else arguments.number("stall_seconds", stall_seconds, above=0)
        )
        self._pulse: _Pulse | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pulse": None}

    def identity(self) -> dict[str, Any]:
        return {} if self.dirpath is None else {"dirpath": without_secrets(self.dirpath)}

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        # Only rank 0 knows the logger's version. Nothing after this point needs the other ranks.
        directory = self.dirpath or trainer.strategy.broadcast(run_directory(trainer) if trainer.is_global_zero else "")
        self._pulse = _Pulse(self, trainer, directory)

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        pulse, self._pulse = self._pulse, None
        if pulse is not None:
            pulse.stop(exception)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._mark("training")
        if self._pulse is not None:
            self._pulse.wake.set()

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._mark("training")

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._mark("training")

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._mark("validating")

    def on_validation_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._mark("validating")

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._mark("starting" if trainer.sanity_checking else "training")

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._mark("saving")

    def _mark(self, state: str) -> None:
        if self._pulse is not None:
            self._pulse.mark(state)
