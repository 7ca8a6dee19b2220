"""A folder that several runs may share: whose each checkpoint is, and which ones a run may replace or delete.

A *run* lasts across resumes. A *writer* is one StepCheckpoint in one fit. Each file names both in its stored state.
"""

import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from fsspec.implementations.local import LocalFileSystem

from ..engine.checkpoint_files import PARTIAL, has_own_plugin
from ..engine.framework import pl
from ..storage import checkpoint_archive, paths
from ..storage.outages import patiently

_Answer = TypeVar("_Answer")
_ABANDONED_SECONDS = 3600  # a draft that has not grown for so long is no other run's save in progress


def new_id() -> str:
    return uuid.uuid4().hex


class NonFinite(NamedTuple):
    """How many tensors hold a NaN or an infinity. A mask of -inf counts in every file, so counts are compared."""

    parameters: int = 0
    buffers: int = 0


class Label(NamedTuple):
    """What a checkpoint says of itself. One that holds no readable state of a StepCheckpoint has no ``runs``."""

    runs: set[str | None]  # None in the files of release 0.1.0
    folders: set[str]
    writer: str | None
    global_step: int | None
    nonfinite: NonFinite
    progress: int  # its count of updates; 0 before version 3, whose counts cannot be compared

    @classmethod
    def of(cls, outline: Mapping[str, Any]) -> "Label":
        callbacks = outline.get("callbacks")
        states = list(callbacks.values()) if isinstance(callbacks, dict) else []
        states = [state for state in states if isinstance(state, dict) and {"updates", "loss_history"} <= set(state)]
        # Version 2 signed a file with its run.
        writers = [state.get("writer") or state["run"] for state in states if {"writer", "signature"} & set(state)]
        return cls(
            runs={state.get("run") for state in states},
            folders={state["dirpath"] for state in states},
            writer=next(iter(writers), None),
            global_step=outline.get("global_step"),
            nonfinite=max((NonFinite(*state.get("nonfinite", ())) for state in states), default=NonFinite()),
            progress=max((state["updates"] for state in states if "file_details" in state), default=0),
        )

    def may_be_of(self, run: str | None) -> bool:
        return not self.runs or run in self.runs


class Folder:
    """Looking into it raises if the storage does not answer: after some seconds if ``is_patient``, or else at once."""

    def __init__(self, trainer: pl.Trainer, location: str, extension: str, is_patient: bool = True) -> None:
        self.location = location
        self.extension = extension
        self.has_any_format = has_own_plugin(trainer)
        self._is_patient = is_patient

    def ask(self, question: Callable[..., _Answer], *args: Any) -> _Answer:
        return patiently(question, *args) if self._is_patient else question(*args)

    def matches(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self.ask(paths.sizes_in, self.location) if (match := re.fullmatch(pattern, name))]

    def checkpoints(self) -> list["File"]:
        """Those that are named as a StepCheckpoint's."""
        matches = self.matches(rf"iter_(\d+)(?:-v\d+)?{re.escape(self.extension)}")
        return [File(self, match[0], int(match[1])) for match in matches]

    def goes_beyond(self, state: Mapping[str, Any], global_step: int | None) -> bool:
        """Whether the run that stored this ``state`` has left a later checkpoint here, from which it could go on."""
        nonfinite = NonFinite(*state.get("nonfinite", ()))
        for file in self.checkpoints():
            label = file.label if (file.updates or 0) > state["updates"] else None
            if label is None or not label.may_be_of(state.get("run")):
                continue
            is_same_step = label.global_step is not None and label.global_step == global_step
            if not is_same_step and label.nonfinite.parameters <= nonfinite.parameters and file.is_intact:
                return True
        return False

    def remove_abandoned_drafts(self, just_written: str) -> None:
        """What a kill in the middle of a save has left."""
        if paths.is_url(self.location):
            return
        filesystem = LocalFileSystem()
        for match in self.matches(rf"(iter_[\w-]+{re.escape(self.extension)})(\.\w+)?{re.escape(PARTIAL)}"):
            draft = File(self, match[0]).path
            changed = max(info["mtime"] for info in [filesystem.info(draft), *filesystem.ls(draft, detail=True)])
            if match[1] == just_written or time.time() - changed > _ABANDONED_SECONDS:
                filesystem.rm(draft, recursive=True)


@dataclass(eq=False)
class File:
    """One look at a checkpoint, which need not exist. To look again, make another."""

    folder: Folder
    name: str
    updates: int | None = None  # where the name gives it

    @property
    def path(self) -> str:
        return paths.join(self.folder.location, self.name)

    @cached_property
    def label(self) -> Label | None:
        """None if the file is missing or cut short."""
        outline = self.folder.ask(checkpoint_archive.outline, self.path, self.folder.has_any_format)
        return None if outline is None else Label.of(outline)

    @cached_property
    def is_intact(self) -> bool:
        return self.folder.ask(checkpoint_archive.is_intact, self.path, self.folder.has_any_format)

    @cached_property
    def time_written(self) -> float:
        return self.folder.ask(checkpoint_archive.time_written, self.path)


class OwnFile(NamedTuple):
    name: str
    writer: str | None
    nonfinite: NonFinite

    def has_written(self, label: Label | None) -> bool:
        """A name that a run has given up may be another's by now. Where a file cannot say, the run's list decides."""
        return label is not None and (not label.runs or label.writer == self.writer)


@dataclass
class OwnFiles:
    """The checkpoints that ``keep_last`` may delete, oldest first."""

    run: str = field(default_factory=new_id)
    files: list[OwnFile] = field(default_factory=list)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "OwnFiles":
        run = state.get("run")
        details = state.get("file_details", {})
        files = []
        for name in state["files"]:
            writer, *nonfinite = details.get(name, [run])
            files.append(OwnFile(name, writer, NonFinite(*nonfinite)))
        return cls(run or new_id(), files)

    def state(self) -> dict[str, Any]:
        details = {file.name: [file.writer, *file.nonfinite] for file in self.files}
        return {"run": self.run, "files": list(details), "file_details": details}

    def with_file(self, new: OwnFile) -> "OwnFiles":
        return OwnFiles(self.run, [*(file for file in self.files if file.name != new.name), new])

    def prune(self, folder: Folder, keep_last: int, remove: Callable[[str], None]) -> None:
        """A file goes only once a newer one is whole, and never if it has the newest finite weights."""
        if len(self.files) <= keep_last:
            return
        newest_first = {own: File(folder, own.name) for own in reversed(self.files)}
        # The user's plugin may still be writing the latest ones.
        newest = next((own for own, file in newest_first.items() if own.has_written(file.label)), None)
        if newest is None:
            return
        most_finite = next(
            own
            for own in sorted(newest_first, key=lambda own: own.nonfinite)
            if own is newest or (own.has_written(newest_first[own].label) and newest_first[own].is_intact)
        )
        for own in self.files[: min(self.files.index(newest), len(self.files) - keep_last)]:
            if own is most_finite:
                continue
            file = File(folder, own.name)  # a new look, as the checks above may have taken minutes
            if file.label is None or own.has_written(file.label):
                remove(file.path)
                if paths.info(file.path) is not None:  # Lightning takes an outage for "already gone"
                    continue
            self.files = [other for other in self.files if other is not own]
