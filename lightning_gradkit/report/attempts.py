"""Reads the attempts of a run record, and links each to the one that it continues."""

import logging
import math
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import get_protocol

from ..storage.outages import tolerate_outage
from ..storage.paths import open_filesystem
from . import files
from .files import Line, Part, read_lines

log = logging.getLogger("lightning_gradkit")

MOST_BYTES_IN_TRAINING = 50_000_000  # what is read is held in memory


@dataclass(eq=False)
class Attempt:
    """One ``fit``: the lines of all its ranks, by type."""

    name: str
    folder: str  # a local path or a URL
    storage: AbstractFileSystem
    parent: dict[str, str] | None = None
    lines: dict[str, list[Line]] = field(default_factory=lambda: defaultdict(list))

    @property
    def start(self) -> Line:
        return next(iter(self.lines["start"]), {})

    @property
    def first_step(self) -> int | None:
        return min((line["step"] for line in self.lines["first_step"]), default=None)

    @property
    def last_step(self) -> int | None:
        return max((line["step"] for line in self.lines["row"] + self.lines["incident"]), default=None)

    @property
    def end(self) -> Line:
        """Empty if it goes on or was killed. A rank that fails first makes the others fail, or has them stopped."""
        return min(self.lines["end"], key=lambda line: (line["status"] != "failed", line.get("time", 0)), default={})

    @property
    def has_finished(self) -> bool:
        return self.end.get("status", "").startswith("finished")

    def branches_from(self, parent: "Attempt") -> bool:
        """Whether it began at a checkpoint of ``parent``, and yet is a run of its own."""
        verdicts = [line["branched"] for line in self.lines["header"] if "branched" in line]
        if verdicts:
            # The writer cannot tell a killed parent from one that trains on beside its branch.
            began = self.start.get("time", math.inf)
            rows = (line for line in reversed(parent.lines["row"]) if line.get("stage") in (None, "train"))
            return any(verdicts) or next(rows, {}).get("time", 0) > began
        # Before version 3 the writer did not tell, and a fine-tune went into its base's folder.
        name = self.start.get("name")
        return name is not None and name != parent.start.get("name") and parent.has_finished


def own_attempts(chain: list[Attempt]) -> list[Attempt]:
    """Without those of the run that it branched from."""
    starts = [place for place in range(1, len(chain)) if chain[place].branches_from(chain[place - 1])]
    return chain[max(starts, default=0) :]


def read_attempts(location: str, storage_options: Mapping[str, Any]) -> list[Attempt]:
    """The attempts that make up the latest run at ``location``, oldest first."""
    found, is_one_file = files.find_parts(location, storage_options, all_runs=False)
    latest = max(found, key=lambda part: part.name)
    runs = {posixpath.basename(part.folder) for part in found}
    if len(runs) > 1:
        log.warning("Opening the latest of %d runs, %s. load_runs opens them all.", len(runs), latest.folder)
    attempts = _parse(files.parts_of_run(latest.storage, latest.folder))
    readable = [part.attempt for part in found if part.attempt in attempts]
    if not readable:
        raise _unreadable(latest.folder)
    last = attempts[max(readable)]
    return _ancestry(last if is_one_file else _latest_descendant(last, attempts), attempts, storage_options)


def read_newest(folder: str) -> list[Attempt]:
    """For the process that writes the local ``folder``: the run's newest files, up to a size, and no network."""
    parts = []
    room = MOST_BYTES_IN_TRAINING
    for part in sorted(files.parts_of_run(*open_filesystem(folder)), key=lambda part: part.name, reverse=True):
        room -= part.size
        if room >= 0:
            parts.append(part)
    attempts = _parse(parts)
    own = [name for name, attempt in attempts.items() if Path(attempt.folder) == Path(folder)]
    return _ancestry(attempts[max(own)], attempts, storage_options=None) if own else []


def read_all(location: str, storage_options: Mapping[str, Any], unreadable: list[str]) -> Iterator[list[Attempt]]:
    """The attempts of each run below ``location``. For one that cannot be read, the cause goes to ``unreadable``."""
    found, is_one_file = files.find_parts(location, storage_options, all_runs=True)
    if is_one_file:
        yield read_attempts(location, storage_options)
        return
    by_run: dict[tuple[str, str], list[Part]] = defaultdict(list)
    for part in found:
        place = files.above_versions(part.folder) or posixpath.dirname(part.folder)
        by_run[place, posixpath.basename(part.folder)].append(part)
    for parts in by_run.values():
        try:
            attempts = _parse(parts)
            if not attempts:
                raise _unreadable(parts[0].folder)
            yield from [_ancestry(end, attempts, storage_options) for end in _ends(attempts)]
        except (ValueError, OSError) as error:
            unreadable.append(str(error))


def _unreadable(folder: str) -> ValueError:
    return ValueError(f"The files in {folder} have no readable header: they are empty, or no run record.")


def _continued(attempt: Attempt, attempts: Mapping[str, Attempt]) -> Attempt | None:
    """Its parent, if that is among ``attempts`` and of the same run."""
    parent = attempts.get(attempt.parent["attempt"]) if attempt.parent else None
    return None if parent is None or attempt.branches_from(parent) else parent


def _ends(attempts: Mapping[str, Attempt]) -> list[Attempt]:
    """The attempts that nothing continues. One that did not finish gives way to a later try with its settings."""
    continued = {_continued(attempt, attempts) for attempt in attempts.values()}
    ends = [attempt for attempt in attempts.values() if attempt not in continued]
    latest = {repr((end.start.get("name"), end.start.get("hparams"))): end for end in ends}
    return [end for end in ends if end.has_finished or end in latest.values()] or [attempts[max(attempts)]]


def _latest_descendant(attempt: Attempt, attempts: Mapping[str, Attempt]) -> Attempt:
    family = {attempt}
    for each in attempts.values():  # a parent comes before its children
        if _continued(each, attempts) in family:
            family.add(each)
    return max(family, key=lambda each: each.name)


def _ancestry(last: Attempt, attempts: dict[str, Attempt], storage_options: Mapping[str, Any] | None) -> list[Attempt]:
    """Follow the headers back, and also into other folders unless ``storage_options`` is None."""
    attempts = dict(attempts)
    attempt = last
    chain = {attempt.name: attempt}
    while link := attempt.parent:
        parent = link["attempt"]
        if storage_options is not None and parent not in attempts:
            with tolerate_outage(f"Reading {link['folder']}"), suppress(ImportError):
                options = storage_options if get_protocol(link["folder"]) in last.storage.protocol else {}
                parts = files.list_folder(*open_filesystem(link["folder"], **options))[0]
                attempts.update(_parse(part for part in parts if part.attempt not in attempts))
            if parent not in attempts:
                log.warning("This run was resumed. Its earlier steps, once in %s, were not found.", link["folder"])
                # An attempt that is lost must not take those before it along.
                parent = max((name for name in attempts if name < min(parent, attempt.name)), default="")
        if parent not in attempts or parent in chain:
            break
        attempt = attempts[parent]
        chain[parent] = attempt
    return list(reversed(chain.values()))


def _parse(parts: Iterable[Part]) -> dict[str, Attempt]:
    """By name, oldest first."""
    longest = {part.name: part for part in sorted(parts, key=lambda part: part.size)}
    attempts: dict[str, Attempt] = {}
    for _, part in sorted(longest.items()):
        lines = read_lines(part)
        if not lines:
            continue
        folder = part.folder if "file" in part.storage.protocol else part.storage.unstrip_protocol(part.folder)
        attempt = attempts.setdefault(part.attempt, Attempt(part.attempt, folder, part.storage))
        for line in lines:
            attempt.lines[line["type"]].append(line)
    previous = None
    for attempt in attempts.values():
        if attempt.lines["header"]:
            attempt.parent = attempt.lines["header"][0].get("parent")
        elif previous is not None:  # its header is damaged, and a resume mostly continues the latest attempt
            attempt.parent = {"attempt": previous.name, "folder": previous.folder}
        previous = attempt
    return attempts
