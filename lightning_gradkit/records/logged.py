"""Takes what went through ``self.log`` from Lightning's own store, without computing or reading anything."""

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..core import devices
from ..core.compat import local_shard
from ..core.warning import warn
from ..engine.callback import KitCallback
from ..engine.compat import logger_step
from ..engine.coordinator import status_of
from ..engine.framework import pl
from . import compat

_TRAIN = "train"
# Where no row is read from the device, the values are read on their own after so many rows, or so long.
_MOST_UNREAD = 256
_LONGEST_UNREAD_SECONDS = 10.0


class RowPlace(NamedTuple):
    """Where on a run's axis a row belongs."""

    step: int
    epoch: int
    provisional: bool = False  # only the end of the fit made this a row, so an unbroken run lacks it


class _UnreadRow(NamedTuple):
    stage: str
    place: RowPlace
    values: dict[str, Tensor]
    taken: float


class TakesLoggedValues(KitCallback):
    """The half of RunRecorder that makes a row of each log step, validation and epoch, as a logger gets them.

    Of a key that a log step did not log, it gives the latest value, once and at its own step. Values on an
    accelerator wait until something else is read from it.
    """

    _last_row: RowPlace  # which the subclass keeps

    def _write_row(self, stage: str | None, place: RowPlace, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def _reset_logged(self, takes_values: bool) -> None:
        self._takes_values = takes_values
        self._last_taken: dict[tuple[str, str], weakref.ref[Tensor]] = {}  # by hook and name
        self._has_ended_batch = False
        self._between_log_steps: dict[str, tuple[RowPlace, Tensor]] = {}
        self._ended_epoch: tuple[RowPlace, dict[str, Tensor]] | None = None  # with the values of the one before
        self._batch_sums: dict[str, tuple[Tensor, int]] = {}
        self._unread_rows: list[_UnreadRow] = []

    # Training

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._catch_up(trainer)

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._takes_values:
            self._has_ended_batch = True
            self._take_step_values(trainer, late=False)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.kit_end_epoch(trainer)

    def kit_end_epoch(self, trainer: pl.Trainer) -> None:
        """ExactResume calls it too, after a checkpoint that came before the epoch's values were computed."""
        if self._takes_values:
            self._catch_up(trainer)
            place = RowPlace(max(logger_step(trainer) - 1, 0), trainer.current_epoch, not trainer.is_last_batch)
            self._ended_epoch = (place, compat.training_epoch_values(trainer))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._take_the_rest(trainer)

    def _take_the_rest(self, trainer: pl.Trainer) -> None:
        """Also the last values since the last log step, which a logger never gets."""
        self._catch_up(trainer)
        self._add_rows_between_log_steps(provisional=True)

    def _catch_up(self, trainer: pl.Trainer) -> None:
        """Take what was logged after the callbacks' last hook of a batch or an epoch."""
        if self._has_ended_batch:
            self._take_step_values(trainer, late=True)
            self._has_ended_batch = False
        if self._ended_epoch is not None:
            place, earlier = self._ended_epoch
            self._ended_epoch = None
            values = compat.training_epoch_values(trainer)
            new = {name: value for name, value in values.items() if value is not earlier.get(name)}
            self._add_row(_TRAIN, place, new)

    def _take_step_values(self, trainer: pl.Trainer, late: bool) -> None:
        if not (results := compat.training_results(trainer)):
            return
        status = status_of(trainer)
        place = RowPlace(status.step, status.epoch)
        values = self._new_step_values(results, late)
        interval = self.kit_log_interval(trainer)
        if interval <= 0 or status.finished_steps == status.step or status.finished_steps % interval:
            for name, value in values.items():
                self._between_log_steps[name] = (place, value)
            return
        for name in values:
            self._between_log_steps.pop(name, None)
        self._add_row(_TRAIN, place, values)
        if late:
            self._add_rows_between_log_steps(provisional=False)
            if self._unread_rows and time.monotonic() - self._unread_rows[0].taken >= _LONGEST_UNREAD_SECONDS:
                self._read_rows()

    def _new_step_values(self, results: object, late: bool | None = None) -> dict[str, Tensor]:
        """Lightning keeps a value until the next one, and loggers get it again and again."""
        values = {}
        for hook, name, value in compat.step_values(results, late):
            taken = self._last_taken.get((hook, name))
            if taken is None or taken() is not value:
                self._last_taken[hook, name] = weakref.ref(value)
                values[name] = value.detach() if value.requires_grad else value
        return values

    def _add_rows_between_log_steps(self, provisional: bool) -> None:
        by_place: dict[RowPlace, dict[str, Tensor]] = {}
        for name, (place, value) in self._between_log_steps.items():
            by_place.setdefault(place._replace(provisional=provisional), {})[name] = value
        self._between_log_steps = {}
        for place, values in by_place.items():
            self._add_row(_TRAIN, place, values)

    # Validating and testing

    def on_validation_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._sum_evaluation_values(trainer)

    on_test_batch_end = on_validation_batch_end

    def _sum_evaluation_values(self, trainer: pl.Trainer) -> None:
        """Batches of a validation have no place on the step axis, so their values are averaged."""
        if self._takes_values and not trainer.sanity_checking:
            for name, value in self._new_step_values(compat.evaluation_results(trainer)).items():
                total, count = self._batch_sums.get(name, (0, 0))
                self._batch_sums[name] = (total + value, count + 1)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_evaluation(trainer, "validation" if self._kit_prepared else "validate")

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_evaluation(trainer, "test")

    def _end_evaluation(self, trainer: pl.Trainer, stage: str) -> None:
        if not self._takes_values or trainer.sanity_checking:
            return
        self._sum_evaluation_values(trainer)
        values = {name: total / count for name, (total, count) in self._batch_sums.items()}
        values |= compat.evaluation_epoch_values(compat.evaluation_results(trainer))
        self._batch_sums = {}
        if self._kit_prepared:
            place = RowPlace(logger_step(trainer), trainer.current_epoch, not is_regular_validation(trainer))
            self._add_row(stage, place, values)
        else:  # after the fit
            self._add_row(stage, self._last_row, values)
            self._try_reading_rows()

    # From the device to the record

    def _add_row(self, stage: str, place: RowPlace, values: Mapping[str, Tensor]) -> None:
        # A torchmetrics metric may give a vector, which no logger takes either.
        scalars = {
            name: local_shard(value.detach())
            for name, value in values.items()
            if value.numel() == 1 and not value.is_complex()
        }
        if not scalars:
            return
        self._unread_rows.append(_UnreadRow(stage, place, scalars, time.monotonic()))
        is_free = all(devices.is_host(value.device) for value in self.kit_unread())
        if is_free or len(self._unread_rows) >= _MOST_UNREAD:
            self._read_rows()

    def kit_unread(self) -> list[Tensor]:
        return [value for row in self._unread_rows for value in row.values.values()]

    def kit_take_read(self, numbers: Sequence[float]) -> None:
        rows = self._unread_rows
        self._unread_rows = []
        remaining = iter(numbers)
        for row in rows:
            self._write_row(row.stage, row.place, {name: next(remaining) for name in row.values})

    def _read_rows(self) -> None:
        self.kit_take_read(devices.read_scalars(self.kit_unread()))

    def _try_reading_rows(self) -> None:
        try:
            self._read_rows()
        except RuntimeError as error:  # as after a device-side assert, which the record's last line must still tell
            warn(f"The last values of self.log could not be read from the device. {error}")


def is_regular_validation(trainer: pl.Trainer) -> bool:
    """Not one that an exception has ended, or that ``should_stop`` may have forced."""
    return trainer.validating and not trainer.interrupted and not trainer.should_stop
