"""Which checkpoint a fit starts from: for ``ckpt_path="last"``, and after SLURM has requeued the job."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..core.warning import warn
from ..engine.callback import check_state_version
from ..engine.collectives import value_of_rank
from ..engine.framework import pl
from ..storage import paths
from ..storage.outages import is_outage, patiently, tolerate_outage
from ..storage.secrets import describe_error, without_login
from . import compat
from .folder import File, Folder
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


def _restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


class Start:
    """Rank 0 chooses for all ranks. ``folders`` are those of the StepCheckpoints."""

    def __init__(
        self, trainer: pl.Trainer, undo: ExitStack, folders: Sequence[Folder], asks_for_last: bool, folders_stay: bool
    ) -> None:
        self._trainer = trainer
        self._folders = folders
        self._folders_stay = folders_stay  # a default one changes with the logger's version
        self._asks_for_last = asks_for_last
        self._named: str | None = None  # the file that the script names
        self._was_found = False  # whether the checkpoint is our choice
        self._root = paths.absolute(trainer.default_root_dir)
        self._keeps_note = trainer.state.fn == "fit" and requeue_signal(trainer) is not None
        self._note_path = paths.join(self._root, f"requeued_{job_id()}.json")
        self._note: _Note | None = None  # what lies at that path, if it is this fit's
        self._is_note_anothers = False
        if asks_for_last or self._keeps_note:
            compat.choose_checkpoint(undo, trainer, self._choose_for_all)

    @property
    def named_path(self) -> Any:
        """What the script has given as ``ckpt_path``, even if a requeue has led elsewhere. Rank 0 knows."""
        return self._named if self._was_found else self._trainer.ckpt_path

    # Choosing

    def _choose_for_all(self, path: Any) -> Any:
        """Rank 0's answer on all ranks, or its error. An outage must never read as "there is no checkpoint"."""
        if not compat.may_stand_for_last(self._trainer, path):
            self._asks_for_last = False  # if one has asked, it was an earlier fit, which failed before its ``setup``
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
        note = self._read_note() if self._keeps_note else None
        if note and (found := _last_of(self._candidates(self._noted_folders(note)), note.run)):
            return found
        if not self._asks_for_last:
            return None
        if (found := _last_of(self._candidates(self._folders))) is None:
            warn(
                f'ckpt_path="last" is set, but there is no last checkpoint available in '
                f"{without_login(self._folders[0].location)}, so none is loaded."
            )
        return found

    def _candidates(self, folders: Sequence[Folder]) -> list[File]:
        """Also what Lightning's own "last" would look at, and the files of its SLURM handler that are this run's."""
        trainer = self._trainer
        files = [file for folder in folders for file in folder.checkpoints()]
        for location, pattern in compat.lightnings_last_files(trainer) if self._asks_for_last else ():
            folder = Folder(trainer, paths.absolute(location), "")
            files += [File(folder, match[0]) for match in folder.matches(pattern)]
        root = Folder(trainer, self._root, "")
        locations = {without_login(folder.location) for folder in folders}
        for file in (File(root, match[0]) for match in root.matches(_HPC_NAME)):
            if file.label is not None and locations & set(map(without_login, file.label.folders)):
                files.append(file)
        return list({file.path: file for file in files}.values())

    # The note for a requeued job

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

    def _noted_folders(self, note: _Note) -> Sequence[Folder]:
        if self._folders_stay:
            return self._folders
        # The note has no password, which a default folder shares with the root.
        location = note.dirpath.replace(without_login(self._root), self._root.partition("?")[0], 1)
        return [Folder(self._trainer, location, self._folders[0].extension)]

    def leave_note(self, saver: Saver, is_preempted: bool = False) -> None:
        """A node that fails gives no warning, so the note is there from the start of training."""
        if not (self._keeps_note and self._trainer.is_global_zero) or (self._is_note_anothers and not is_preempted):
            return
        note = _Note(without_login(saver.folder.location), saver.run.files.run, self._named)
        if self._was_found and self._note is not None and saver.last_write is None:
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


def _last_of(files: list[File], run: str | None = None) -> str | None:
    """Of the run that wrote last, the furthest sound file with finite weights. A copy may have changed the times."""
    # A bucket's times are whole seconds. Of two names for one update, the longer is the later.
    files = sorted(files, key=lambda file: (file.time_written, file.updates or 0, len(file.name)), reverse=True)
    of_the_run = (file for file in files if run is None or file.label is None or file.label.may_be_of(run))
    newest = next(filter(_is_sound, of_the_run), None)
    if newest is None or (label := newest.label) is None:
        return None
    files = files[files.index(newest) :]
    flaws = {newest: (label.nonfinite.parameters, -label.progress)}  # the fewer, the better
    for file in files:
        may_be_better = label.nonfinite.parameters or 0 < label.progress < (file.updates or 0)
        if may_be_better and file.label and file.label.runs == label.runs:
            flaws[file] = file.label.nonfinite.parameters, -file.label.progress
    choice = next(filter(_is_sound, sorted(flaws, key=flaws.__getitem__)))
    chosen = without_login(choice.path)
    furthest = max(files, key=lambda file: file.updates or 0)
    if flaws[choice][0] < max(count for count, _ in flaws.values()):
        warn(f"Some checkpoints of this run hold weights that are not finite, so the last one is {chosen}.")
    elif choice.updates is not None and (furthest.updates or 0) > choice.updates:
        warn(
            f"The last checkpoint is {chosen}, because it was written after {without_login(furthest.path)}. If the "
            "files were copied without their times, name the one that you want in ckpt_path."
        )
    return choice.path


def _is_sound(file: File) -> bool:
    if file.label is not None and file.is_intact:
        return True
    warn(f"{without_login(file.path)} is incomplete or damaged, and is passed over.")
    return False
