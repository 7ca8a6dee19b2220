"""The base of the kit's callbacks, and the one way out for their numbers and incidents."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ..core import arguments
from ..core.devices import read_scalars
from . import compat
from .framework import check_import_name, pl
from .incidents import Console, Incident
from .outages import tolerate_outage

Metrics = Mapping[str, Tensor | float]
_Kind = TypeVar("_Kind")


def callbacks_of(trainer: pl.Trainer, kind: type[_Kind]) -> list[_Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def check_state_version(owner: str, state: Mapping[str, Any], known: int) -> None:
    if state["version"] > known:
        raise ValueError(
            f"The checkpoint holds version {state['version']} of {owner}'s state, and this release reads up "
            f"to version {known}. Upgrade lightning-gradkit."
        )


def states_under_other_keys(callback: pl.Callback, checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
    """If the checkpoint has no state for this callback, those of its class: a changed setting changes the key."""
    states, name = checkpoint.get("callbacks", {}), type(callback).__qualname__
    return [] if callback.state_key in states else [s for k, s in states.items() if str(k).partition("{")[0] == name]


class KitCallback(pl.Callback):
    """Gives a callback versioned state, clean-up on every way out, and the shared metrics path.

    The first kit callback of a Trainer drives all of them at the end of a batch, so that their numbers leave
    as one row whatever their order. Subclasses fill in the methods from ``reset`` to ``load_state``, and leave
    ``setup``, ``on_train_batch_end``, ``on_train_end``, ``on_exception`` and ``teardown`` to this class.
    """

    state_version: ClassVar[int] = 1

    def __init__(self, log_every_n_steps: int | None = None) -> None:
        self.log_every_n_steps = (
            None if log_every_n_steps is None else arguments.integer("log_every_n_steps", log_every_n_steps)
        )
        self._console = Console()
        self._has_run = False
        self._prepared = False
        self._unreported: tuple[int, int] | None = None  # step and epoch

    def reset(self) -> None:
        """Forget the run. Called when a used callback meets a Trainer at step 0, as in a notebook."""

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Check the set-up of a ``fit``. The model is not wrapped yet, and no checkpoint is loaded."""

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Take in a training batch, before any row is written for it."""

    def collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        """Return and empty the window. Runs on all ranks. NaN means "not measured" and is left out.

        ``across_ranks`` is False after an exception, when a collective could hang.
        """
        return {}

    def logs(self, key: str) -> bool:
        """Whether ``collect`` gives this key. If EarlyStopping or the like watches it, rows also come in time."""
        return False

    def write_row(self, trainer: pl.Trainer, step: int, row: Mapping[str, float]) -> None:
        """Receive each row, on rank 0."""

    def write_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        """Receive each incident, on the rank that reports it and possibly from another thread."""

    def restart_warmup(self) -> None:
        """The next steps will take untypically long, as after a compilation."""

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        """Undo what was changed in the process. Runs once per ``prepare``, after the last row."""

    def save_state(self) -> dict[str, Any]:
        """Return tensors and primitives."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Take what ``save_state`` returned, now or in an earlier release."""

    def save_statistics(self) -> Any:
        """Return what was learnt from the weights, and so goes back with them in a rollback."""
        return None

    def load_statistics(self, statistics: Any) -> None:
        """Take a copy of what ``save_statistics`` returned."""

    def identity(self) -> dict[str, Any]:
        """The settings that tell two instances apart in a checkpoint."""
        return {}

    def log_interval(self, trainer: pl.Trainer) -> int:
        return self.log_every_n_steps or trainer.log_every_n_steps  # type: ignore[attr-defined]

    def is_log_step(self, trainer: pl.Trainer) -> bool:
        """Whether this callback's row is due at the end of the current batch."""
        interval = self.log_interval(trainer)
        due = interval > 0 and (compat.logger_step(trainer) + 1) % interval == 0
        return due and not compat.is_accumulating(trainer)

    def mark_unreported(self, trainer: pl.Trainer) -> None:
        """Have ``collect`` called for the current step, at the latest when training ends."""
        self._unreported = compat.logger_step(trainer), trainer.current_epoch

    def report(
        self,
        trainer: pl.Trainer,
        kind: str,
        message: str,
        *,
        local: bool = False,
        rank: int | None = None,
        **details: Any,
    ) -> None:
        """Raise an incident, about ``rank`` if given.

        Rank 0 speaks for all, unless the incident is ``local``: known to this rank alone.
        """
        if not (local or trainer.is_global_zero):
            return
        incident = Incident(
            kind,
            message,
            step=compat.logger_step(trainer),
            epoch=trainer.current_epoch,
            batch_idx=trainer.fit_loop.batch_idx,
            rank=trainer.global_rank if rank is None else rank,
            details=details,
        )
        self._console.show(incident)
        for callback in callbacks_of(trainer, KitCallback):
            callback.write_incident(trainer, incident)

    @cached_property  # Lightning asks for it at every hook
    def state_key(self) -> str:
        identity = self.identity()
        return self._generate_state_key(**identity) if identity else type(self).__qualname__

    def state_dict(self) -> dict[str, Any]:
        state = self.save_state()
        return {"version": self.state_version, **state} if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            check_state_version(type(self).__name__, state_dict, self.state_version)
            self.load_state(state_dict)
            self._has_run = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        check_import_name(trainer)
        if stage != "fit":
            return
        if self._has_run and trainer.global_step == 0:
            self._console = Console()
            self.reset()
        self._has_run = self._prepared = True
        self.prepare(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._leads(trainer):
            return
        members = callbacks_of(trainer, KitCallback)
        for member in members:
            member.mark_unreported(trainer)
            member.after_batch(trainer, outputs, batch, batch_idx)
        _flush(trainer, [member for member in members if member.is_log_step(trainer)], across_ranks=True)

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _flush_watched(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _flush_watched(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._leads(trainer):
            _flush(trainer, callbacks_of(trainer, KitCallback), across_ranks=True)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._finish(trainer, exception)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._has_run = True  # also for the state that validate(ckpt_path=...) loads: it is no start for a new fit
        self._finish(trainer, None)

    def _leads(self, trainer: pl.Trainer) -> bool:
        return next((c for c in trainer.callbacks if isinstance(c, KitCallback)), self) is self  # type: ignore[attr-defined]

    def _finish(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        if not self._prepared:
            return
        members = [member for member in callbacks_of(trainer, KitCallback) if member._prepared]
        with ExitStack() as releases:  # one failure must not keep the others from cleaning up
            for member in members:
                member._prepared = False
                releases.callback(member.release, trainer, exception)
            _flush(trainer, members, across_ranks=trainer.world_size == 1)


def publish(trainer: pl.Trainer, metrics: Metrics, step: int, epoch: int | None = None) -> None:
    """Send one row to ``callback_metrics``, every logger and every kit callback."""
    values = read_scalars(list(metrics.values()))
    row = {key: value for key, value in zip(metrics, values, strict=True) if not math.isnan(value)}
    if not row:
        return
    for key, value in row.items():
        if "layer/" not in key:
            trainer.callback_metrics[key] = torch.tensor(value, dtype=torch.float32, device="cpu")
    if not trainer.is_global_zero:
        return
    row["epoch"] = trainer.current_epoch if epoch is None else epoch
    for callback in callbacks_of(trainer, KitCallback):
        callback.write_row(trainer, step, row)
    for logger in trainer.loggers:
        with tolerate_outage(type(logger).__name__):
            logger.log_metrics(dict(row), step=step)
            logger.save()


def _flush(trainer: pl.Trainer, members: list[KitCallback], across_ranks: bool) -> None:
    metrics: dict[str, Tensor | float] = {}
    latest = 0, 0
    # Where two give one key, the shorter window wins: it is the one since that key's last row.
    for member in sorted(members, key=lambda member: -member.log_interval(trainer)):
        if member._unreported is not None:
            latest, member._unreported = max(latest, member._unreported), None
            metrics.update(member.collect(trainer, across_ranks))
    if metrics:
        publish(trainer, metrics, *latest)


def _flush_watched(trainer: pl.Trainer) -> None:
    """Between two rows, EarlyStopping, ModelCheckpoint and ReduceLROnPlateau would find no value or a stale one."""
    watchers = [*callbacks_of(trainer, pl.Callback), *trainer.lr_scheduler_configs]
    keys = [key for watcher in watchers if isinstance(key := getattr(watcher, "monitor", None), str)]
    watched = [member for member in callbacks_of(trainer, KitCallback) if any(map(member.logs, keys))]
    _flush(trainer, watched, across_ranks=True)
