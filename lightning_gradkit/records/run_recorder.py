"""Keeps every row and incident of a run, on disk or in a bucket."""

import math
import os
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..core import arguments
from ..engine import compat
from ..engine import record_format as record
from ..engine.callback import KitCallback, states_under_other_keys
from ..engine.coordinator import members_of
from ..engine.framework import pl
from ..engine.incidents import Incident
from ..engine.job import describe_job, is_interruption, rank_table
from ..engine.paths import checked_dirpath, join, run_directory
from .uploader import RecordUploader
from .writer import RecordWriter

_RANK_TABLE_SECONDS = 60.0  # on a large job one table outweighs hundreds of rows


class RunRecorder(KitCallback):
    """Write the kit's rows and incidents as JSON Lines, for ``load_run``. It needs no logger.

    Each run gets a folder of its own, and a run resumed from one of its checkpoints continues its record. A
    record for a URL is written locally first and uploaded from a thread, so an outage only warns.

    Args:
        dirpath: A path or an fsspec URL. By default, ``gradkit`` in the Trainer's log directory.
        upload_seconds: Time between two uploads to a URL.
        storage_options: Passed to the fsspec file system, such as ``{"profile": "lab"}``.

    Example:
        >>> Trainer(callbacks=[GradMonitor(), RunRecorder("s3://bucket/runs")])
    """

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,
        *,
        upload_seconds: float = 10.0,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.dirpath = checked_dirpath(dirpath)
        self.upload_seconds = arguments.number("upload_seconds", upload_seconds, above=0, at_most=86_400)
        self.storage_options = dict(storage_options or {})
        self._state: dict[str, Any] = {}  # names the attempt that the next one continues
        self._own_state: dict[str, Any] = {}
        self._early_lines: deque[dict[str, Any]] = deque(maxlen=1000)
        self._writer: RecordWriter | None = None
        self._uploader: RecordUploader | None = None
        self._stepped = False
        self._table_time = -math.inf

    def identity(self) -> dict[str, Any]:
        return {} if self.dirpath is None else {"dirpath": record.without_secrets(self.dirpath)}

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # ``test(ckpt_path=...)`` loads state too, which says nothing about what this fit continues.
        self._state = self._own_state if trainer.global_step else {}
        self._early_lines.clear()
        self._stepped, self._table_time = False, -math.inf

    def save_state(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state(self, state: dict[str, Any]) -> None:
        if self._writer is None:
            self._state = {key: state[key] for key in ("run", "attempt", "folder", "local_copies")}

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A changed dirpath changes the state key, but it is still the same run.
        for state in states_under_other_keys(self, checkpoint)[:1]:
            self.load_state_dict(state)

    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._open(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._open(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Only now has Lightning settled the step at which a resumed run goes on.
        if not self._stepped and trainer.is_global_zero:
            self._stepped = True
            self._write({"type": "first_step", "step": compat.logger_step(trainer)})

    def write_row(self, trainer: pl.Trainer, step: int, row: Mapping[str, float]) -> None:
        self._write({"type": "row", "step": step, "time": time.time(), "metrics": dict(row)})
        if time.monotonic() - self._table_time >= _RANK_TABLE_SECONDS:
            self._write_rank_table(trainer)

    def on_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        self._write({"type": "incident", **vars(incident)})

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        try:
            if trainer.is_global_zero:
                self._write_rank_table(trainer)
            if trainer.is_global_zero or exception is not None:
                self._write(_last_line(exception))
        finally:
            uploader, self._writer, self._uploader = self._uploader, None, None
            if uploader is not None:
                uploader.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None, "_uploader": None}

    def _write(self, line: dict[str, Any]) -> None:
        if (writer := self._writer) is not None:
            writer.write(line)
        else:
            self._early_lines.append(line)

    def _write_rank_table(self, trainer: pl.Trainer) -> None:
        if table := rank_table(trainer):
            self._table_time = time.monotonic()
            self._write({"type": "ranks", "time": time.time(), "columns": table})

    def _open(self, trainer: pl.Trainer) -> None:
        """Begin an attempt. Every strategy has loaded its checkpoint by now."""
        if self._writer is not None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        # Once per fit: a rank that stalls must already know where to say so.
        attempt, parent, log_directory = trainer.strategy.broadcast(
            (record.new_name(), self._state, run_directory(trainer))
        )
        run, rank = parent.get("run", attempt), trainer.global_rank
        default_folder = join(log_directory, record.SUBFOLDER, run)
        folder = local = default_folder if self.dirpath is None else join(self.dirpath, run)
        local_copies = []
        if "://" in folder:
            local = _local_copy(default_folder)
            earlier = [path for path in parent.get("local_copies", []) if os.path.isdir(path)]
            local_copies = list(dict.fromkeys([local, *earlier]))
        self._state = self._own_state = {
            "run": run,
            "attempt": attempt,
            "folder": record.without_secrets(folder),
            "local_copies": local_copies,
        }
        continues = {key: parent[key] for key in ("attempt", "folder")} if parent else None
        self._writer = RecordWriter(local, {"run": run, "attempt": attempt, "rank": rank, "parent": continues})
        if trainer.is_global_zero:
            self._write({"type": "start", "time": time.time(), "job": describe_job(trainer)})
        while self._early_lines:
            self._write(self._early_lines.popleft())
        if local_copies:
            self._uploader = RecordUploader(
                local_copies,
                folder,
                self.storage_options,
                rank=rank,
                seconds=self.upload_seconds,
                temporary=local != default_folder,
            )
        if trainer.is_global_zero and all(isinstance(c, RunRecorder) for c in members_of(trainer, KitCallback)):
            warnings.warn(
                "RunRecorder keeps what the kit's other callbacks measure, and this Trainer has none. Add "
                "GradMonitor() and LossMonitor(), or use basic_callbacks().",
                stacklevel=2,
            )


def _local_copy(preferred: str) -> str:
    """The folder that uploads are made from: in the log directory if that is local and writable."""
    if "://" not in preferred:
        with suppress(OSError):
            os.makedirs(preferred, exist_ok=True)
            return preferred
    return tempfile.mkdtemp(prefix="gradkit-")


def _last_line(exception: BaseException | None) -> dict[str, Any]:
    line = {"type": "end", "time": time.time(), "status": "finished"}
    if exception is not None:
        line["status"] = "interrupted" if is_interruption(exception) else "failed"
        line["error"] = f"{type(exception).__name__}: {exception}"[:2000]
    return line
