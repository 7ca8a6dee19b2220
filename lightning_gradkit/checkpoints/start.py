"""Which checkpoint a fit starts from: for ``ckpt_path="last"``, and after SLURM has requeued the job."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from ..core.warning import warn
from ..engine.callback import check_state_version
from ..engine.checkpoint_files import has_own_plugin, writing_plugin
from ..engine.collectives import value_of_rank
from ..engine.framework import pl
from ..engine.patches import shadow
from ..storage import paths
from ..storage.outages import is_outage, patiently, tolerate_outage
from ..storage.secrets import describe_error, without_login
from . import compat
from .folder import Folder, Label
from .saver import Saver
from .signals import job_id, requeue_signal

_NOTE_VERSION = 2
_HPC_NAME = r"hpc_ckpt_\d+\.ckpt"


@dataclass
class _Note:
    """Leads a job's next start to its checkpoints, whatever the logger's version has become.

    With Lightning alone, a requeued job finds its ``hpc_ckpt_*.ckpt`` without a ``ckpt_path``. The note, in the same
    place, keeps that true without a second copy. Version 1 has only ``dirpath``.
    """

    dirpath: str
    run: str | None = None
    ckpt_path: str | None = None  # what the script names, and will name again
    restarts: int | None = None  # SLURM's count when it was written. None after a pre-emption


def _load_to_host(load: Callable, path: Any, map_location: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
    return load(path, map_location, *args, **kwargs)


def _restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


class Start:
    """Rank 0 chooses for all ranks. ``folders`` are those of the StepCheckpoints."""

    def __init__(
        self,
        trainer: pl.Trainer,
        undo: ExitStack,
        folders: Sequence[Folder],
        asks_for_last: bool,
        dirpaths_are_fixed: bool,
    ) -> None:
        self._was_found = False  # whether the checkpoint is our choice, and not one that the user has named
        self._trainer = trainer
        self._folders = folders
        self._asks_for_last = asks_for_last
        self._folders_stay = dirpaths_are_fixed
        self._root = paths.absolute(trainer.default_root_dir)
        self._note_path = paths.join(self._root, f"requeued_{job_id()}.json")
        self._keeps_note = trainer.state.fn == "fit" and requeue_signal(trainer) is not None
        self._named: str | None = None
        self._note: _Note | None = None  # what lies at that path, if it is this fit's
        self._is_note_anothers = False
        if not has_own_plugin(trainer):  # its default is a function, with which torch cannot load a tensor subclass
            plugin = writing_plugin(trainer)
            shadow(undo, plugin, "load_checkpoint", partial(_load_to_host, plugin.load_checkpoint))
        if asks_for_last or self._keeps_note:
            compat.choose_checkpoint(undo, trainer, self._choose_for_all)

    @property
    def named_path(self) -> Any:
        """What the script has given as ``ckpt_path``, even if a requeue has led elsewhere. Rank 0 knows."""
        return self._named if self._was_found else self._trainer.ckpt_path

    def leave_note(self, saver: Saver, is_preempted: bool = False) -> None:
        """A node that fails gives no warning, so the note is there from the start of training."""
        if not (self._keeps_note and self._trainer.is_global_zero) or (self._is_note_anothers and not is_preempted):
            return
        note = _Note(without_login(saver.folder.location), saver.progress.files.run, self._named)
        if self._was_found and self._note is not None and not saver.has_saved:
            note = self._note  # the checkpoints are still those of the earlier start
        note = replace(note, restarts=None if is_preempted else _restart_count())
        if note != self._note:
            with tolerate_outage(f"Writing {self._note_path}"):
                paths.write_atomically(self._note_path, json.dumps({"version": _NOTE_VERSION, **asdict(note)}).encode())
                self._note = note

    def remove_note(self) -> None:
        """A later fit of the same job starts afresh."""
        if self._note is not None:
            filesystem, path = paths.open_filesystem(self._note_path)
            with tolerate_outage(f"Removing {self._note_path}"), suppress(FileNotFoundError):
                filesystem.rm_file(path)

    def _choose_for_all(self, path: Any) -> Any:
        """Rank 0's answer on all ranks, or its error. An outage must never read as "there is no checkpoint"."""
        if not compat.may_stand_for_last(self._trainer, path):
            self._asks_for_last = False  # that was an earlier fit, which failed before its ``setup``
        found = None
        error = None
        try:
            found = self._choose(path) if self._trainer.is_global_zero else None
        except Exception as caught:  # noqa: BLE001 - raised below, once the other ranks know
            error = caught
        found, cause = value_of_rank(self._trainer, (found, error and describe_error(error)))
        if error is not None and not is_outage(error):
            raise error
        if cause:
            raise OSError(
                f"The last checkpoint cannot be looked for, so the run does not start. Try again once the storage "
                f"answers, or name a file in ckpt_path. {cause}"
            ) from error
        self._was_found = found is not None
        return found if self._was_found or self._asks_for_last else path

    def _choose(self, path: Any) -> str | None:
        if path is not None and not self._asks_for_last and not re.fullmatch(_HPC_NAME, os.path.basename(path)):
            self._named = without_login(str(path))
        if self._keeps_note and (note := self._read_note()) and (found := self._find_noted(note)):
            return found
        if not self._asks_for_last:
            return None
        if (found := _newest_sound(self._candidates(self._folders))) is None:
            warn(
                f'ckpt_path="last" is set, but there is no last checkpoint available in '
                f"{without_login(self._folders[0].location)}, so none is loaded."
            )
        return found

    def _read_note(self) -> _Note | None:
        if patiently(paths.info, self._note_path) is None:
            return None
        filesystem, path = paths.open_filesystem(self._note_path)
        try:
            fields = json.loads(patiently(filesystem.cat_file, path))
        except json.JSONDecodeError:  # cut short, on a mount that cannot rename
            return None
        check_state_version(without_login(self._note_path), fields, _NOTE_VERSION)
        note = _Note(**{name: value for name, value in fields.items() if name != "version"})
        if note.restarts == _restart_count():  # an earlier fit of this start left it, as a sweep's failed trial does
            return None
        is_same_folder = without_login(note.dirpath) in [without_login(folder.location) for folder in self._folders]
        is_same_fit = (is_same_folder or not self._folders_stay) and self._named in (None, note.ckpt_path)
        self._is_note_anothers = not is_same_fit
        self._note = note if is_same_fit else None
        return self._note

    def _find_noted(self, note: _Note) -> str | None:
        folders = list(self._folders)
        if not self._folders_stay:  # the note has no password, which such a folder shares with the root
            location = note.dirpath.replace(without_login(self._root), self._root.partition("?")[0], 1)
            folders = [Folder(self._trainer, location, folders[0].extension)]
        return _newest_sound(self._candidates(folders), note.run)

    def _candidates(self, folders: Sequence[Folder]) -> list["_Candidate"]:
        """Also what Lightning's own "last" would look at, and the files of its SLURM handler that are this run's."""
        trainer = self._trainer
        found = [
            _Candidate(folder, name, updates)
            for folder in folders
            for name, updates in patiently(folder.updates_by_name).items()
        ]
        for location, pattern in compat.lightnings_last_files(trainer) if self._asks_for_last else ():
            folder = Folder(trainer, paths.absolute(location), "")
            found += [_Candidate(folder, match[0]) for match in patiently(folder.named, pattern)]
        root = Folder(trainer, self._root, "")
        locations = {without_login(folder.location) for folder in folders}
        for each in (_Candidate(root, match[0]) for match in patiently(root.named, _HPC_NAME)):
            if each.label is not None and locations & set(map(without_login, each.label.folders)):
                found.append(each)
        return list({each.path: each for each in found}.values())


@dataclass(eq=False)
class _Candidate:
    folder: Folder
    name: str
    updates: int | None = None  # where the name gives it

    @property
    def path(self) -> str:
        return self.folder.path(self.name)

    @cached_property
    def label(self) -> Label | None:
        return patiently(self.folder.label, self.name)

    @cached_property
    def is_intact(self) -> bool:
        if self.label is not None and patiently(self.folder.is_intact, self.name):
            return True
        warn(f"{without_login(self.path)} is incomplete or damaged, and is passed over.")
        return False

    @cached_property
    def recency(self) -> tuple[float, int, int]:
        """A bucket's times are whole seconds. Of two names for one update, the longer is the later."""
        return patiently(self.folder.time_written, self.name), self.updates or 0, len(self.name)


def _newest_sound(candidates: list[_Candidate], run: str | None = None) -> str | None:
    """Of the run that wrote last, the furthest intact file with finite weights. A copy may have changed the times."""
    left = sorted(candidates, key=lambda each: each.recency, reverse=True)
    of_the_run = (each for each in left if run is None or each.label is None or each.label.may_be_of(run))
    newest = next((each for each in of_the_run if each.is_intact), None)
    if newest is None or (label := newest.label) is None:
        return None
    left = left[left.index(newest) :]
    ranks = {newest: (label.nonfinite.parameters, -label.progress)}
    for each in left:
        may_be_better = label.nonfinite.parameters or 0 < label.progress < (each.updates or 0)
        if may_be_better and each.label and each.label.runs == label.runs:
            ranks[each] = each.label.nonfinite.parameters, -each.label.progress
    choice = next(each for each in sorted(ranks, key=ranks.__getitem__) if each.is_intact)
    chosen = without_login(choice.path)
    furthest = max(left, key=lambda each: each.updates or 0)
    if ranks[choice][0] < max(count for count, _ in ranks.values()):
        warn(f"Some checkpoints of this run hold weights that are not finite, so the last one is {chosen}.")
    elif choice.updates is not None and (furthest.updates or 0) > choice.updates:
        warn(
            f"The last checkpoint is {chosen}, because it was written after {without_login(furthest.path)}. If the "
            "files were copied without their times, name the one that you want in ckpt_path."
        )
    return choice.path
