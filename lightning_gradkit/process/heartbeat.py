"""A file that shows from outside whether a run is alive, and a watchdog for stalls."""

import json
import os
import re
import socket
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import psutil

from ..core import arguments
from ..engine import compat
from ..engine.callback import KitCallback
from ..engine.collectives import has_ranks, value_of_rank
from ..engine.coordinator import status_of
from ..engine.framework import pl
from ..engine.incidents import Incident, log
from ..engine.run_directory import run_directory
from ..engine.run_status import FAILURES
from ..storage.outages import tolerate_outage
from ..storage.paths import checked_dirpath, is_url, join, open_filesystem, write_atomically
from ..storage.record_format import new_name
from ..storage.secrets import describe_error, without_login, without_secrets
from .compat import require_frames, thread_frames

FORMAT_VERSION = 2
_RUNNING = ("starting", "training", "validating", "saving", "stalled")
_START_UP_SECONDS = 600.0  # loading a model and its data makes no progress that a callback could see
_PATIENCE_SECONDS = 10.0  # for a disk or bucket that hangs
_CHECKS_PER_LIMIT = 4
_LONGEST_CHECK_SECONDS = 5.0
_ERROR_CHARACTERS = 500
_DAY_SECONDS = 86_400

Beat = dict[str, Any]


class _Files:
    """``heartbeat.json`` belongs to one living run. Any other that shares the folder has ``heartbeat_<run>.json``."""

    def __init__(self, directory: str, rank: int) -> None:
        self._directory = directory
        self._suffix = f"_rank{rank}.json" if rank else ".json"
        self._names: set[str] = set()  # of this run. A resumed one learns its lasting name with the checkpoint
        self._has_own_file = False

    def write(self, beat: Beat) -> None:
        shared = join(self._directory, f"heartbeat{self._suffix}")
        if self._names and beat["run"] not in self._names:
            for name in (*self._names, beat["run"]):
                with suppress(OSError):
                    filesystem, path = open_filesystem(self._file_of(name))
                    filesystem.rm_file(path)
            self._has_own_file = False
        self._names.add(beat["run"])
        holder = _read(shared)
        if holder is None or holder["run"] in self._names:
            _write(shared, beat)
        elif _is_alive(holder):
            self._has_own_file = True
        else:
            _write(self._file_of(holder["run"]), holder)
            _write(shared, beat)
        if self._has_own_file:
            _write(self._file_of(beat["run"]), beat)

    def _file_of(self, run: str) -> str:
        return join(self._directory, f"heartbeat_{run}{self._suffix}")


def _write(location: str, beat: Beat) -> None:
    write_atomically(location, json.dumps(beat).encode() + b"\n")


def _read(location: str) -> Beat | None:
    """None for a file that is absent, damaged, closed to this job, or of version 1, which names no run."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        filesystem, path = open_filesystem(location)
        beat = json.loads(filesystem.cat_file(path))
        if re.fullmatch(r"[\w-]+", beat["run"]) and beat["state"] and beat["host"] and beat["pid"] > 0 < beat["time"]:
            return beat
    return None


def _is_alive(beat: Beat) -> bool:
    if beat["host"] != socket.gethostname():
        return beat["state"] in _RUNNING and time.time() - beat["time"] < _START_UP_SECONDS
    with suppress(psutil.Error):  # a restarted container has the same host and pid, but a younger process
        return beat["state"] in _RUNNING and psutil.Process(beat["pid"]).create_time() <= beat["time"] + 1
    return False


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in thread_frames().items()
        if ident != threading.get_ident()
    )


class _Threads:
    """The threads of one ``fit``. The watchdog has its own, because a dead disk may be what stalls the run."""

    def __init__(self, owner: "Heartbeat", trainer: pl.Trainer, directory: str, name: str) -> None:
        self.owner = owner
        self.trainer = trainer
        self.status = status_of(trainer)
        self.directory = directory
        self.name = name
        self.files = _Files(directory, trainer.global_rank)
        self.stopped = threading.Event()
        self.wake = threading.Event()
        self.troubles: Beat = {}  # ``error`` and ``failures``
        self.mark("starting")
        self.stalled_at: object = None
        self.written: Beat = {}
        if is_url(directory):  # a bucket that hangs must not hold up the start
            self.wake.set()
        else:
            self.write()
        jobs = [self.keep_writing] if owner.stall_seconds is None else [self.keep_writing, self.watch]
        self.threads = [threading.Thread(target=job, name="gradkit-heartbeat", daemon=True) for job in jobs]
        for thread in self.threads:
            thread.start()

    def mark(self, state: str) -> None:
        # One assignment, so that the threads read a consistent record.
        self.progress = state, time.monotonic(), time.time()

    def write(self) -> None:
        progress = self.progress
        state, _, unix_time = progress
        beat = {
            "version": FORMAT_VERSION,
            "run": self.status.run or self.name,
            "state": "stalled" if progress is self.stalled_at else state,
            "step": max(self.status.finished_steps, compat.logger_step(self.trainer)),
            "epoch": self.trainer.current_epoch,
            "time": unix_time,
            "rank": self.trainer.global_rank,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            **self.troubles,
        }
        if beat != self.written:  # without progress the file must go stale
            with tolerate_outage("Writing heartbeat.json"):
                self.files.write(beat)
                self.written = beat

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
        while not self.stopped.wait(min(limit / _CHECKS_PER_LIMIT, _LONGEST_CHECK_SECONDS)):
            progress = self.progress
            state, since, _ = progress
            idle = time.monotonic() - since
            allowed = max(limit, _START_UP_SECONDS) if state == "starting" else limit
            if progress is not self.stalled_at and idle > allowed:
                self.stalled_at = progress
                self.wake.set()
                self.raise_alarm(state, idle)

    def raise_alarm(self, state: str, idle: float) -> None:
        rank = self.trainer.global_rank
        stacks = without_secrets(_all_stacks())
        name = f"stacks_rank{rank}.txt"
        log.warning("gradkit: the threads of rank %d are here:\n%s", rank, stacks)
        message = f"Rank {rank} has made no progress for {idle:.3g} s while {state}. Its stacks are in {name}."
        self.owner.kit_report(self.trainer, "stall", message, local=True, seconds=idle, state=state, stacks=name)
        with tolerate_outage(f"Writing {name}"):
            write_atomically(join(self.directory, name), f"{message}\n\n{stacks}".encode(errors="backslashreplace"))

    def stop(self, exception: BaseException | None) -> None:
        if exception is not None:
            self.troubles = {**self.troubles, "error": describe_error(exception, _ERROR_CHARACTERS)}
        self.mark(self.status.ending(exception))
        self.stopped.set()
        self.wake.set()
        for thread in self.threads:
            thread.join(_PATIENCE_SECONDS)


class Heartbeat(KitCallback):
    """Keep ``heartbeat.json`` up to date with the step, the state and the time of the latest progress.

    Ranks above 0 write ``heartbeat_rank<k>.json``. While another living run holds that name, this one writes
    ``heartbeat_<run>.json``. Training and validation batches both count as progress.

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
        self.interval_seconds = arguments.number("interval_seconds", interval_seconds, above=0, at_most=_DAY_SECONDS)
        self.stall_seconds = (
            None if stall_seconds is None else arguments.number("stall_seconds", stall_seconds, above=0)
        )
        self._threads: _Threads | None = None

    def kit_identity(self) -> dict[str, Any]:
        return {} if self.dirpath is None else {"dirpath": without_login(self.dirpath)}

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self.stall_seconds is not None:
            require_frames("Heartbeat")
        # Only rank 0 knows the logger's version. Nothing after this point needs the other ranks.
        own = self.dirpath or (run_directory(trainer) if trainer.is_global_zero else None), new_name()
        directory, name = value_of_rank(trainer, own) if has_ranks(trainer) else own
        self._threads = _Threads(self, trainer, self.dirpath or directory or run_directory(trainer), name)

    def on_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        if (threads := self._threads) is not None and incident.kind in FAILURES:
            message = without_secrets(incident.message)[:_ERROR_CHARACTERS]
            threads.troubles = {"failures": {**threads.troubles.get("failures", {}), incident.kind: message}}
            threads.wake.set()

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        threads = self._threads
        self._threads = None
        if threads is not None:
            threads.stop(exception)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._threads is not None:
            self._threads.mark("training")
            self._threads.wake.set()

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._threads is not None:
            self._threads.mark("training")

    def on_validation_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._mark("validating")

    on_validation_batch_end = on_validation_start

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._mark("starting" if trainer.sanity_checking else "training")

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._mark("saving")

    def _mark(self, state: str) -> None:
        if self._threads is not None:
            self._threads.mark(state)
