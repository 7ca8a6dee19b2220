"""Exchanges at points that not every rank may reach: a validation, an epoch's end, a save.

Shards can be uneven and a rank's validation loader can be empty, so a collective there could hang the run. The
ranks use the process group's key-value store instead. Each keeps an entry that tells how far it has come, so a
rank that waits for another learns either that it is here too, or that it has gone by.
"""

import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from enum import IntEnum
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from torch.distributed import PrefixStore, distributed_c10d

from ..core.requirements import require
from . import compat
from .collectives import gather_objects
from .framework import pl
from .patches import wrap

_SAVE_PATIENCE_SECONDS = 5.0
_PARTING_PATIENCE_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.0005
_LONGEST_PAUSE_SECONDS = 0.05
_BEYOND = 2**60  # any count of steps or batches
_KEPT_REPORTS = 2  # a rank cannot pass the next meeting before the others have left this one


class Stage(IntEnum):
    """What can follow a training batch, in order."""

    VALIDATION_START = 1
    VALIDATION_END = 2
    EPOCH_END = 3


class _Place(NamedTuple):
    """The ranks share their optimizer steps, but not their epochs or batch indices."""

    steps: int
    batches: int  # since the latest step
    stage: int


class Meetings:
    """One run's meetings. Building it is a collective."""

    def __init__(self, trainer: pl.Trainer, undo: ExitStack) -> None:
        # torch 2.4 has no public way to the store, and no hook tells a rank that it will not validate.
        feature = compat.feature_of(trainer)
        require(feature, distributed_c10d, "_get_default_store")
        loop = trainer.fit_loop.epoch_loop
        require(feature, loop, "on_advance_end", "automatic_optimization.run", "manual_optimization.run")
        self._trainer = trainer
        self._store: Any = PrefixStore(
            f"gradkit/{gather_objects(uuid.uuid4().hex)[0]}", distributed_c10d._get_default_store()
        )
        self._reached = _Place(0, 0, 0)
        self._reports: list[tuple[tuple[int, ...], Any]] = []
        self._latest_saves: dict[str, tuple[int, int]] = {}  # by topic: the global step, and the saves made at it
        self._write("reached", tuple(self._reached))
        self._write("reports", self._reports)
        wrap(undo, loop.automatic_optimization, "run", self._run_batch)
        wrap(undo, loop.manual_optimization, "run", self._run_batch)
        wrap(undo, loop, "on_advance_end", self._run_after_batch)
        undo.callback(self._leave)

    def meet(self, stage: Stage, report: Any) -> list[Any]:
        """The reports of the ranks that reach this stage after this batch, by rank. All of them get the same list."""
        self._anyone_may_wait = True
        place = tuple(self._next(stage))
        self._reports = [*self._reports, (place, report)][-_KEPT_REPORTS:]
        with suppress(RuntimeError):  # the store has gone with rank 0
            self._write("reports", self._reports)
            self._reach(_Place(*place))
            # Any longer, and the run's own next collective would give up on the missing rank too.
            for _ in _attempts(self._store.timeout.total_seconds()):
                if min(self._read("reached")) >= place:
                    return [each for reports in self._read("reports") for at, each in reports if at == place]
        return [report]

    def stay_away(self, stage: Stage) -> None:
        """Tell the others not to wait for this rank."""
        self._reach(self._next(stage))

    def everyone_comes(self, stage: Stage) -> bool:
        """Whether all ranks are here, so that a collective may follow."""
        return len(self.meet(stage, None)) == self._trainer.world_size

    def hand_to_rank_zero(self, topic: str, report: Any) -> list[Any] | None:
        """For a save: on rank 0 all ranks' reports, or None if it saves alone. No other rank waits."""
        trainer = self._trainer
        step, saves = self._latest_saves.get(topic, (trainer.global_step, 0))
        this_save = (trainer.global_step, saves + 1 if step == trainer.global_step else 1)
        self._latest_saves[topic] = this_save
        with suppress(RuntimeError):  # the store has gone
            self._write(topic, (this_save, report))
            if trainer.is_global_zero and not trainer.interrupted:
                for _ in _attempts(_SAVE_PATIENCE_SECONDS):
                    entries = self._read(topic) if self._store.check(self._keys(topic)) else []
                    if {save for save, _ in entries} == {this_save}:
                        return [each for _, each in entries]
        return None

    def _next(self, stage: Stage) -> _Place:
        """An epoch can also end with no batch, after this rank has said that it goes on."""
        steps, batches, passed = self._reached
        return _Place(steps, batches if stage > passed else batches + 1, int(stage))

    def _run_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not compat.is_accumulating(self._trainer):  # this rank is about to wait for the others' gradients
            self._reach(_Place(self._reached.steps, _BEYOND, 0))
        return original(*args, **kwargs)

    def _run_after_batch(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        steps, batches, _ = self._reached
        accumulating = compat.is_accumulating(self._trainer)
        self._reached = _Place(steps, batches + 1, 0) if accumulating else _Place(steps + 1, 0, 0)
        original(*args, **kwargs)  # validates, if it is time
        passed = Stage.VALIDATION_END if self._trainer.fit_loop.epoch_loop.done else Stage.EPOCH_END
        self._reach(self._reached._replace(stage=int(passed)))

    @cached_property
    def _anyone_may_wait(self) -> bool:
        """From what is the same on all ranks, which their loaders are not."""
        trainer: Any = self._trainer
        validates = pl.utilities.model_helpers.is_overridden("validation_step", trainer.lightning_module)
        return validates or any(getattr(each, "monitor", None) for each in watchers_of(trainer))

    def _reach(self, place: _Place) -> None:
        self._reached = place
        if self._anyone_may_wait:
            with suppress(RuntimeError):  # the store has gone
                self._write("reached", tuple(place))

    def _leave(self) -> None:
        self._reach(_Place(_BEYOND, 0, 0))
        if not (self._anyone_may_wait and self._trainer.is_global_zero) or self._trainer.interrupted:
            return
        # The store may live in this process, and the others may not have read the last meeting yet.
        with suppress(RuntimeError):
            for _ in _attempts(_PARTING_PATIENCE_SECONDS):
                if min(self._read("reached")) >= self._reached:
                    return

    def _write(self, topic: str, value: Any) -> None:
        self._store.set(f"{topic}/{self._trainer.global_rank}", pickle.dumps(value))

    def _read(self, topic: str) -> list[Any]:
        return [pickle.loads(entry) for entry in self._store.multi_get(self._keys(topic))]

    def _keys(self, topic: str) -> list[str]:
        return [f"{topic}/{rank}" for rank in range(self._trainer.world_size)]


def watchers_of(trainer: Any) -> list[Any]:
    """Whatever may have a ``monitor``: EarlyStopping, ModelCheckpoint, ReduceLROnPlateau and their like."""
    return [*trainer.callbacks, *trainer.lr_scheduler_configs]


def _attempts(seconds: float) -> Iterator[int]:
    """With growing pauses between them, until the time is up."""
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE_SECONDS
    for attempt in count():
        yield attempt
        if time.monotonic() > deadline:
            return
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
