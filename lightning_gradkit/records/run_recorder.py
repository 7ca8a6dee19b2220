"""Keeps every row and incident of a run, and what went through ``self.log``, on disk or in a bucket."""

import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import filterfalse
from typing import Any

from ..core import arguments
from ..core.warning import warn
from ..engine import compat
from ..engine.callback import KitCallback, states_under_other_keys
from ..engine.collectives import value_of_rank
from ..engine.coordinator import members_of, status_of
from ..engine.framework import pl
from ..engine.incidents import Incident
from ..engine.rows import KeepsSpikes, Spike
from ..engine.run_directory import run_directory
from ..engine.run_status import FAILURES
from ..storage import record_format as record
from ..storage.paths import checked_dirpath, is_url, join
from ..storage.secrets import describe_error, plain_without_secrets, without_login, without_secrets
from . import branches
from .compat import check_logged_values
from .logged import RowPlace, TakesLoggedValues, is_regular_validation
from .settings import describe_job, describe_optimizers, hparams_of, watched_metric
from .writer import Destination, RecordWriter

_RANK_TABLE_SECONDS = 60.0  # on a large job one table outweighs hundreds of rows
_MOST_EARLY_LINES = 1000
_NAME_LENGTH = 200


@dataclass
class _Attempt:
    """One fit's part of a run. This is the recorder's stored state."""

    run: str
    attempt: str
    folder: str
    local_copies: list[str]
    written: float | None = None  # the time of its latest line


class RunRecorder(TakesLoggedValues, KeepsSpikes):
    """Write the kit's rows and incidents, the hyperparameters and all of ``self.log`` as JSON Lines, for ``load_run``.

    It needs no logger. Each run gets a folder of its own. A resume continues its record, and a branch or fine-tune
    begins another. A record for a URL is written locally first and uploaded from a thread, so an outage only warns.

    Args:
        dirpath: A path or an fsspec URL. By default, ``gradkit`` in the Trainer's log directory.
        name: The run's name in reports.
        upload_seconds: Time between two uploads to a URL.
        storage_options: Passed to the fsspec file system, such as ``{"profile": "lab"}``.

    Example:
        >>> Trainer(callbacks=[GradKit(), RunRecorder("s3://bucket/runs", name="baseline")])
    """

    kit_state_version = 2

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,
        *,
        name: str | None = None,
        upload_seconds: float = 10.0,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.dirpath = checked_dirpath(dirpath)
        self.name = checked_name(name)
        self.upload_seconds = arguments.number("upload_seconds", upload_seconds, above=0, at_most=86_400)
        self.storage_options = dict(storage_options or {})
        # For the current fit, from the GradKit beside this recorder:
        self.kit_default_name: str | None = None
        self.kit_listeners: list[Callable[[Mapping[str, Any]], None]] = []
        self._attempt: _Attempt | None = None  # which the next one continues; it may come from a checkpoint
        self._own_attempt: _Attempt | None = None
        self._is_open = False
        self._uploads = ExitStack()
        self._begin_fit()

    def _begin_fit(self) -> None:
        self._destination: Destination | None = None
        self._writer: RecordWriter | None = None
        self._early_lines: deque[dict[str, Any]] = deque(maxlen=_MOST_EARLY_LINES)
        self._fitted: list[weakref.ref[Any]] = []  # the Trainer and the module whose later tests belong to the run
        self._failures: dict[str, str] = {}
        self._saved_at: int | None = None  # the global step of a save that is not yet known to be over
        self._last_row = RowPlace(0, 0)
        self._has_rows = False
        self._has_begun = False
        self._has_stepped = False
        self._table_time = -math.inf
        self._reset_logged(takes_values=False)

    @property
    def folder(self) -> str | None:
        """Where the record of the current or latest ``fit`` is, for ``load_run``. None if it has none."""
        return None if self._destination is None else without_login(self._destination.folder)

    @property
    def kit_local_folder(self) -> str | None:
        """The same, or for a URL its local copy, which may be gone once all is uploaded."""
        return None if self._destination is None else self._destination.local

    # Stored state

    def kit_identity(self) -> dict[str, Any]:
        return {} if self.dirpath is None else {"dirpath": without_login(self.dirpath)}

    def kit_save_state(self) -> dict[str, Any]:
        self._try_reading_rows()  # a kill may follow, and the resumed run would not log these again
        return {} if self._attempt is None else asdict(self._attempt)

    def kit_load_state(self, state: dict[str, Any]) -> None:
        if not self._is_open:
            self._attempt = _Attempt(
                state["run"], state["attempt"], state["folder"], state["local_copies"], state.get("written")
            )

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A changed dirpath changes the state key, but it is still the same run.
        for state in states_under_other_keys(self, checkpoint)[:1]:
            self.load_state_dict(state)

    # Opening the record

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        status_of(trainer).dirpath = status_of(trainer).dirpath or self.dirpath
        check_logged_values(trainer)
        # ``test(ckpt_path=...)`` loads state too, which says nothing about what this fit continues.
        self._attempt = replace(self._own_attempt, written=None) if trainer.global_step and self._own_attempt else None
        self._begin_fit()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_begun = True

    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin_attempt(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin_attempt(trainer)

    def _begin_attempt(self, trainer: pl.Trainer, alone: bool = False) -> None:
        """Every strategy has loaded its checkpoint by now."""
        if self._is_open or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        start = self._start_line(trainer) if trainer.is_global_zero else {}
        is_branch = trainer.is_global_zero and self._is_branch(trainer, start)
        own = record.new_name(), self._attempt, run_directory(trainer), is_branch
        # Once per fit: a rank that stalls must already know where to say so.
        name, parent, log_directory, is_branch = own if alone else value_of_rank(trainer, own)
        run, earlier_copies = (name, []) if is_branch or parent is None else (parent.run, parent.local_copies)
        status_of(trainer).run = status_of(trainer).run or run

        default_folder = join(log_directory, record.SUBFOLDER, run)
        folder = default_folder if self.dirpath is None else join(self.dirpath, run)
        self._destination = destination = Destination(folder, default_folder, earlier_copies, self.storage_options)
        record.LATEST_RECORDS[log_directory] = without_login(folder) if destination.is_temporary else destination.local
        self._attempt = self._own_attempt = _Attempt(run, name, without_login(folder), destination.local_copies)

        link = parent and {"attempt": parent.attempt, "folder": parent.folder, "written": parent.written}
        header = {"run": run, "attempt": name, "rank": trainer.global_rank, "parent": link, "branched": is_branch}
        self._writer = RecordWriter(destination.local, header)
        self._is_open = True
        self._reset_logged(takes_values=trainer.is_global_zero)
        if trainer.is_global_zero:
            self._write(start)
        while self._early_lines:
            self._write(self._early_lines.popleft())
        self._uploads.enter_context(destination.uploading(trainer.global_rank, self.upload_seconds))

    def _start_line(self, trainer: pl.Trainer) -> dict[str, Any]:
        job = describe_job(trainer) | _given(monitor=watched_metric(trainer))
        line = {"type": "start", "time": time.time(), "job": job, "hparams": hparams_of(trainer)}
        name = self.name or self.kit_default_name
        return {**line, **describe_optimizers(trainer), **_given(name=name and without_secrets(name))}

    def _is_branch(self, trainer: pl.Trainer, start: dict[str, Any]) -> bool:
        """A StepCheckpoint knows best how far the run has gone, as it also knows which of its files are sound."""
        verdict = status_of(trainer).branched
        if (parent := self._attempt) is None or trainer.ckpt_path is None:
            return False
        if verdict:
            return True
        own_place = join(self.dirpath or join(run_directory(trainer), record.SUBFOLDER), parent.run)
        # The checkpoint may be a stranger's, so no URL in it is opened.
        stored_places = filterfalse(is_url, [parent.folder, *parent.local_copies])
        lines = branches.milestones([own_place, *stored_places], self.storage_options)
        has_gone_beyond = verdict is None and branches.has_gone_beyond(lines, trainer.global_step)
        return has_gone_beyond or branches.has_other_settings(lines, start)

    # Its lines

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._takes_values:
            return
        self._catch_up(trainer)
        self._write_checkpoint_line()
        # Only now has Lightning settled the step at which a resumed run goes on.
        if not self._has_stepped:
            self._has_stepped = True
            self._write({"type": "first_step", "step": compat.logger_step(trainer)})

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """As with a logger, the results of ``test`` or ``validate`` go to the run that was just fitted."""
        follows_fit = any(each() is trainer or each() is trainer.lightning_module for each in self._fitted)
        if follows_fit and self._destination is not None and not self._is_open:
            self._is_open = True
            self._reset_logged(takes_values=True)
            self.kit_undo.callback(self._close)
            self._uploads.enter_context(self._destination.uploading(0, self.upload_seconds))
        self._catch_up(trainer)

    on_test_start = on_validation_start

    def kit_write_row(self, trainer: pl.Trainer, step: int, row: Mapping[str, float]) -> None:
        if trainer.validating:
            is_regular = is_regular_validation(trainer)
        else:
            intervals = {member.kit_log_interval(trainer) for member in members_of(trainer, KitCallback)} - {0}
            is_regular = any((step + 1) % interval == 0 for interval in intervals)
        self._write_row(None, RowPlace(step, int(row.get("epoch", 0)), not is_regular), row)
        if time.monotonic() - self._table_time >= _RANK_TABLE_SECONDS:
            self._write_rank_table(trainer)

    def _write_row(self, stage: str | None, place: RowPlace, metrics: Mapping[str, float]) -> None:
        self._has_rows = True
        self._last_row = max(self._last_row, RowPlace(place.step, place.epoch))
        line = {"type": "row", "step": place.step, "time": time.time(), "metrics": {**metrics, "epoch": place.epoch}}
        self._write(line | _given(stage=stage, provisional=place.provisional))

    def _write_rank_table(self, trainer: pl.Trainer) -> None:
        if table := rank_table(trainer):
            self._table_time = time.monotonic()
            self._write({"type": "ranks", "time": time.time(), "columns": table})

    def kit_write_spike(self, spike: Spike) -> None:
        self._write({"type": "spike", "time": time.time(), **spike._asdict()})

    def on_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        line = {"type": "incident", **plain_without_secrets(vars(incident))}
        if incident.kind in FAILURES:
            self._failures[incident.kind] = line["message"]
        self._write(line)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved_at = trainer.global_step if self._kit_prepared else None

    def _write_checkpoint_line(self) -> None:
        if self._saved_at is not None:
            self._write({"type": "checkpoint", "time": time.time(), "global_step": self._saved_at})
            self._saved_at = None

    def _write(self, line: dict[str, Any]) -> None:
        if not (self._is_open and self._writer and self._own_attempt):
            self._early_lines.append(line)
            return
        self._writer.write(line)
        self._own_attempt.written = time.time()
        for listener in self.kit_listeners:
            listener(line)

    # Closing it

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        try:
            if exception is not None and self._has_begun and trainer.is_global_zero:
                self._begin_attempt(trainer, alone=True)  # a run that fails before it trains has a record too
            if self._takes_values:
                self._take_the_rest(trainer)
                self._try_reading_rows()
                self._write_rank_table(trainer)
                self._fitted = [weakref.ref(trainer), weakref.ref(trainer.lightning_module)]
            if trainer.is_global_zero or exception is not None:
                self._write_end(trainer, exception)
        finally:
            self.kit_default_name = None
            self.kit_listeners = []
            self._close()
        if self._has_stepped and not self._has_rows and exception is None and not status_of(trainer).stood_down:
            warn(
                "RunRecorder had no metrics to keep: the module logs none, and no other callback of the kit measures "
                "any. Use GradKit() or basic_callbacks()."
            )

    def _write_end(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        if exception is None:
            self._write_checkpoint_line()
        status = status_of(trainer)
        line = {"type": "end", "time": time.time(), "status": status.ending(exception)}
        line |= {"step": max(status.finished_steps, compat.logger_step(trainer)), "global_step": trainer.global_step}
        error = None if exception is None else describe_error(exception)
        self._write(line | _given(error=error, failures=self._failures))

    def _close(self) -> None:
        self._is_open = False
        self._reset_logged(takes_values=False)
        self._uploads.close()


def rank_table(trainer: pl.Trainer) -> dict[str, list[float]]:
    """The monitors' latest per-rank tables side by side: column -> one value per rank. For rank 0."""
    return {
        column: list(values)
        for callback in members_of(trainer, KitCallback)
        for column, values in getattr(callback, "rank_table", {}).items()
    }


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def checked_name(name: Any) -> str | None:
    """YAML reads ``name: 3`` as a number."""
    if name is not None and (isinstance(name, bool) or not isinstance(name, (str, int, float, os.PathLike))):
        raise ValueError(f"name must be a text such as 'baseline', or None; got {name!r}.")
    return None if name is None else str(name).strip()[:_NAME_LENGTH] or None
