"""One StepCheckpoint's saves during one fit, and what is checked about each."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.devices import read_scalars
from ..core.names import without_wrappers
from ..core.nested import leaves
from ..core.sample import has_numbers
from ..engine.checkpoint_files import Checkpoint, Write, free_path
from ..engine.collectives import gather_numbers
from ..engine.framework import pl
from ..storage.outages import tolerate_outage
from ..storage.secrets import without_login
from . import compat
from .background import Background
from .folder import File, Folder, NonFinite, OwnFile, OwnFiles, new_id
from .loss_history import LossHistory

_SECONDS_A_MINUTE = 60
_WEIGHTS_KEYS = ("state_dict", "current_model_state")  # Lightning's WeightAveraging adds the second


@dataclass
class RunSoFar:
    """What a StepCheckpoint knows of its run, across fits and resumes."""

    updates: int = 0
    global_step: int = 0
    history: LossHistory = field(default_factory=LossHistory)
    files: OwnFiles = field(default_factory=OwnFiles)


@dataclass
class _Save:
    write: Write
    updates: int
    file: OwnFile
    thread: Future | None = None


class Saver:
    """``save`` and ``settle`` are for all ranks together. ``on_saved`` gets the path of each finished checkpoint."""

    def __init__(
        self, callback: Any, run: RunSoFar, trainer: pl.Trainer, undo: ExitStack, on_saved: Callable[[str], None]
    ) -> None:
        self.callback = callback
        self.run = run
        self.folder = Folder(trainer, str(callback.dirpath), callback.FILE_EXTENSION, is_patient=False)
        self.saves_begun = 0
        self.last_write: Write | None = None  # that succeeded
        self._trainer = trainer
        self._on_saved = on_saved
        self._writer = new_id()
        self._saved_updates = math.inf  # nothing is new before training starts
        self._last_time = time.monotonic()
        self._in_flight: _Save | None = None
        undo.callback(self._abandon)  # runs after the thread below has finished
        is_asked_by_plugin = type(trainer.strategy.checkpoint_io) is pl.plugins.AsyncCheckpointIO
        self._background = Background(trainer, undo) if callback.background or is_asked_by_plugin else None

    def start_training(self) -> None:
        self._saved_updates = self.run.updates
        self._last_time = time.monotonic()

    @property
    def has_unsaved_updates(self) -> bool:
        return self.run.updates > (self._in_flight.updates if self._in_flight else self._saved_updates)

    @property
    def is_due_by_the_clock(self) -> bool:
        minutes = self.callback.every_n_minutes
        return minutes is not None and time.monotonic() - self._last_time >= minutes * _SECONDS_A_MINUTE

    @property
    def saves_ended(self) -> int:
        """How many this rank has finished writing, or failed to."""
        thread = self._in_flight and self._in_flight.thread
        return self.saves_begun - bool(thread and not thread.done())

    def save(self, at_once: bool = False) -> None:
        self.settle()
        trainer = self._trainer
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        updates = self.run.updates
        self.run.history.pool(trainer, updates)
        path = free_path(trainer, File(self.folder, f"iter_{updates}{self.folder.extension}").path, self._is_free)
        save = _Save(Write(trainer, path, self.last_write), updates, OwnFile(_name_of(path), self._writer, NonFinite()))
        if self._background is None or at_once:
            save.write.begin(partial(self._label, save))
            self._finish(save)
        else:
            save.thread = self._background.start(save.write, partial(self._label, save), partial(self._finish, save))
        self._in_flight = save
        self.saves_begun += 1
        self._last_time = time.monotonic()
        if save.thread is None:
            self.settle()

    def _is_free(self, path: str) -> bool:
        """Only what is damaged is replaced, or what this very fit has saved of the same update."""
        file = File(self.folder, _name_of(path))
        if file.label is None or file.label.writer == self._writer:
            return True
        return self.run.files.run in file.label.runs and not file.is_intact

    def _label(self, save: _Save, checkpoint: Checkpoint) -> None:
        """Have the finished checkpoint say who wrote it, and how finite its weights are."""
        trainer = self._trainer
        is_written_here = trainer.is_global_zero or compat.writes_shards(trainer)
        own = count_nonfinite(checkpoint, trainer.lightning_module) if is_written_here else NonFinite()
        nonfinite = NonFinite(*map(int, max(gather_numbers(trainer, list(own)))))
        save.file = save.file._replace(nonfinite=nonfinite)
        path = without_login(save.write.path)
        state = checkpoint.get("callbacks", {}).get(self.callback.state_key, {})
        state.update(writer=self._writer, nonfinite=list(nonfinite), best_model_path=path, last_model_path=path)
        if self.callback.keep_last is not None:
            state.update(self.run.files.with_file(save.file).state())

    def _finish(self, save: _Save) -> None:
        """Needs no other rank, and may run in a thread."""
        save.write.finish(self._is_free)
        if not self._trainer.is_global_zero or save.write.has_failed:
            return
        files = self.run.files
        with tolerate_outage("Deleting old checkpoints"):
            if self.callback.keep_last is not None:
                files.files = files.with_file(save.file).files
                files.prune(self.folder, self.callback.keep_last, self._trainer.strategy.remove_checkpoint)
            self.folder.remove_abandoned_drafts(save.file.name)

    def settle(self) -> None:
        """Wait for the save in flight, and agree on how it went."""
        if (save := self._in_flight) is None:
            return
        if save.thread is not None:
            save.thread.result()
        self._in_flight = None
        if save.write.conclude():
            self._saved_updates = save.updates
            self.last_write = save.write
            self._on_saved(save.write.path)

    def _abandon(self) -> None:
        """After an exception, when the ranks cannot agree any more."""
        if self._in_flight is None:
            return
        write = self._in_flight.write
        if write.has_failed:
            write.report_failure()
        else:
            self.callback.last_model_path = self.callback.best_model_path = write.path


def _name_of(path: str) -> str:
    return os.path.basename(without_login(path))


@torch.no_grad()
def count_nonfinite(checkpoint: Checkpoint, module: nn.Module) -> NonFinite:
    """Among the weights that this rank's checkpoint holds. It reads each device once."""
    names = {without_wrappers(name) for name, _ in module.named_parameters(remove_duplicate=False)}
    parameters: list[Tensor] = []
    buffers: list[Tensor] = []
    for path, value in leaves({key: checkpoint.get(key, {}) for key in _WEIGHTS_KEYS}):
        (parameters if without_wrappers(str(path[-1])) in names else buffers).extend(_sums(value))
    sums = read_scalars([*parameters, *buffers])
    return NonFinite(
        parameters=sum(not math.isfinite(each) for each in sums[: len(parameters)]),
        buffers=sum(not each < math.inf for each in sums[len(parameters) :]),  # minus infinity is a mask
    )


def _sums(value: Any) -> Iterator[Tensor]:
    """Of the plain tensors behind a sharded or quantized one. A sum is finite only if all entries are."""
    if isinstance(value, Tensor) and hasattr(type(value), "local_shards"):
        for shard in value.local_shards():  # type: ignore[attr-defined]
            yield from _sums(shard.tensor)
    elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _sums(getattr(value, name))
    elif has_numbers(value) and value.is_complex():
        yield value.sum().abs()
    elif has_numbers(value) and value.is_floating_point():
        yield value.sum(dtype=torch.float32 if value.dtype is torch.float16 else None)
