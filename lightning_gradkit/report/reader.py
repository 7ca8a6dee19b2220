"""Finds the files of a run record and reads its attempts."""

import logging
import posixpath
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import fsspec

from ..engine import record_format as record
from ..engine.outages import tolerate_outage

log = logging.getLogger("lightning_gradkit")

_SEARCH_DEPTH = 3  # enough for <project>/lightning_logs/version_0
_SEARCH_FOLDERS = 2000
_NEEDED_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "header": {"format": str, "version": int},
    "start": {"time": (int, float), "job": dict},
    "first_step": {"step": int},
    "row": {"step": int, "metrics": dict},
    "incident": {"step": int, "kind": str, "message": str, "details": dict},
    "ranks": {"columns": dict},
    "end": {"status": str},
}


@dataclass(eq=False)
class Attempt:
    """One ``fit``: the lines of all its ranks, by type."""

    name: str
    folder: str
    parent: dict[str, str] | None = None
    lines: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {k: [] for k in _NEEDED_FIELDS})


@dataclass(frozen=True)
class _Part:
    storage: fsspec.AbstractFileSystem
    path: str
    size: int

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def attempt(self) -> str:
        return self.name.partition(".")[0]


def read_attempts(location: str, storage_options: Mapping[str, Any]) -> list[Attempt]:
    """The attempts that make up the latest run at ``location``, oldest first."""
    record.check_protocol(location)
    storage, root = fsspec.core.url_to_fs(location, **storage_options)
    storage.invalidate_cache()  # the run may have written since the last call
    if not storage.exists(root):
        raise FileNotFoundError(f"{record.without_secrets(location)} does not exist.")
    one_file = storage.isfile(root)
    if one_file:
        name = posixpath.basename(root)
        found = [part for part in _list(storage, posixpath.dirname(root))[0] if part.name == name]
    else:
        found = _search(storage, root)
    if not found:
        raise FileNotFoundError(
            f"There is no run record at {record.without_secrets(location)}. Give the log directory or "
            "dirpath of a run that had RunRecorder() or basic_callbacks() among its callbacks."
        )
    newest = max(found, key=lambda part: part.name)
    folder = posixpath.dirname(newest.path)
    others = {posixpath.basename(posixpath.dirname(part.path)) for part in found} - {posixpath.basename(folder)}
    if others:
        log.warning("Opening the latest of %d runs, %s. For another, give its folder.", len(others) + 1, folder)

    parts = [part for each in _same_run(storage, folder) for part in _list(storage, each)[0]]
    attempts = _parse(parts)
    readable = [part.attempt for part in found if part.attempt in attempts]
    if not readable:
        raise ValueError(f"The files in {folder} have no readable header: they are empty, or no run record.")
    last = attempts[max(readable)]
    if not one_file:
        last = next(a for _, a in sorted(attempts.items(), reverse=True) if last in _ancestry(a, attempts))
    return _with_distant_parents(last, attempts, storage, storage_options)


def _list(storage: fsspec.AbstractFileSystem, folder: str) -> tuple[list[_Part], list[str]]:
    """The record files and the subfolders of a folder."""
    try:
        entries = storage.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    parts, folders = [], []
    for entry in entries:
        path = entry["name"].rstrip("/")
        if record.PART_NAME.fullmatch(posixpath.basename(path)):
            parts.append(_Part(storage, path, entry["size"]))
        elif entry["type"] != "file" and path != folder and not posixpath.basename(path).startswith("."):
            folders.append(path)
    return parts, folders


def _search(storage: fsspec.AbstractFileSystem, root: str) -> list[_Part]:
    """The record files nearest below ``root``. The search is bounded: a data set may lie there too."""
    level = [root]
    for _ in range(_SEARCH_DEPTH + 1):
        found, deeper = [], []
        for folder in level[:_SEARCH_FOLDERS]:
            try:
                parts, folders = _list(storage, folder)
            except PermissionError:
                if folder == root:
                    raise
                continue
            if posixpath.join(folder, record.SUBFOLDER) in folders and not parts:
                runs = _list(storage, posixpath.join(folder, record.SUBFOLDER))[1]
                parts = [part for run in runs for part in _list(storage, run)[0]]
            found += parts
            deeper += folders
        if found:
            return found
        level = deeper
    return []


def _same_run(storage: fsspec.AbstractFileSystem, folder: str) -> list[str]:
    """Lightning's loggers give a resumed run the next ``version_N``, so its record goes on in there."""
    *above, version, subfolder, run = ["", "", *folder.split("/")]
    if subfolder != record.SUBFOLDER or not version.startswith("version_"):
        return [folder]
    siblings = _list(storage, "/".join(above[2:]))[1]
    return [folder, *(f"{s}/{subfolder}/{run}" for s in siblings if posixpath.basename(s) != version)]


def _ancestry(attempt: Attempt, attempts: Mapping[str, Attempt]) -> list[Attempt]:
    chain = [attempt]
    while chain[0].parent and (parent := attempts.get(chain[0].parent["attempt"])) and parent not in chain:
        chain.insert(0, parent)
    return chain


def _with_distant_parents(
    last: Attempt,
    attempts: dict[str, Attempt],
    storage: fsspec.AbstractFileSystem,
    options: Mapping[str, Any],
) -> list[Attempt]:
    """Follow the headers to attempts that were recorded in another folder."""
    chain = _ancestry(last, attempts)
    while (link := chain[0].parent) and link["attempt"] not in attempts:
        same_kind = fsspec.utils.get_protocol(link["folder"]) in storage.protocol
        with tolerate_outage(f"Reading {link['folder']}"), suppress(ImportError):
            parts = _list(*fsspec.core.url_to_fs(link["folder"], **(options if same_kind else {})))[0]
            attempts = _parse(parts) | attempts
        if link["attempt"] not in attempts:
            log.warning("This run was resumed. Its earlier steps, once in %s, were not found.", link["folder"])
            break
        chain = _ancestry(last, attempts)
    return chain


def _parse(parts: Iterable[_Part]) -> dict[str, Attempt]:
    longest = {part.name: part for part in sorted(parts, key=lambda part: part.size)}
    attempts: dict[str, Attempt] = {}
    for _, part in sorted(longest.items()):
        lines = _lines(part)
        if not lines:
            continue
        folder = posixpath.dirname(part.path)
        if "file" not in part.storage.protocol:
            folder = part.storage.unstrip_protocol(folder)
        attempt = attempts.setdefault(part.attempt, Attempt(part.attempt, folder, lines[0].get("parent")))
        for line in lines:
            attempt.lines[line["type"]].append(line)
    return attempts


def _lines(part: _Part) -> list[dict[str, Any]]:
    texts = part.storage.cat_file(part.path).decode("utf-8-sig", errors="replace").split("\n")
    lines: list[dict[str, Any]] = []
    damaged = []
    for number, text in enumerate(texts, 1):
        try:
            line = record.decode(text)
        except ValueError:
            line = None
        if isinstance(line, dict) and not lines:
            _check_header(part.path, line)
        if _is_whole(line):
            lines.append(line)
        elif text.strip() and number < len(texts):  # a kill may cut the last line
            damaged.append(number)
    if damaged:
        warnings.warn(
            f"{part.path}: left out {len(damaged)} damaged or unknown line(s), the first at line {damaged[0]}.",
            stacklevel=2,
        )
    return lines


def _is_whole(line: Any) -> bool:
    return (
        isinstance(line, dict)
        and isinstance(line.get("type"), str)
        and line["type"] in _NEEDED_FIELDS
        and all(isinstance(line.get(k), kind) for k, kind in _NEEDED_FIELDS[line["type"]].items())
    )


def _check_header(path: str, line: dict[str, Any]) -> None:
    if line.get("format") != record.FORMAT or not isinstance(line.get("version"), int):
        raise ValueError(f"{path} does not begin with the header of a run record.")
    if line["version"] > record.VERSION:
        raise ValueError(
            f"{path} is in version {line['version']} of the record format, which is newer than this release "
            f"reads (up to {record.VERSION}). Upgrade lightning-gradkit."
        )
