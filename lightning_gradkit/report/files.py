"""Finds the files of run records, and reads their lines. The search is bounded: a data set may lie there too."""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import fsspec

from ..core.warning import warn
from ..storage import record_format as record
from ..storage.paths import absolute, is_url, join, open_filesystem
from ..storage.secrets import without_login

Line = dict[str, Any]

# A line may lack these. One of another type is dropped from it.
_OPTIONAL_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "start": {"name": str, "hparams": dict, "optimizers": list},
    "row": {"stage": str},
    "end": {"time": (int, float), "error": str, "step": int},
}
_LARGEST_STEP = 2**53
_TAG = record.FLOAT_TAG.encode()
_NEAREST_DEPTH = 3  # enough for <project>/lightning_logs/version_0
_SWEEP_DEPTH = 6  # enough for multirun/<date>/<time>/<job>/lightning_logs/version_0
_FOLDERS_A_LEVEL = 5000


@contextmanager
def report_extra() -> Iterator[None]:
    """The report's libraries are optional, and slow to import."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f'The run report needs {error.name}. Run: pip install "lightning-gradkit[report]"') from error


class Part(NamedTuple):
    """One file of a record."""

    storage: fsspec.AbstractFileSystem
    path: str
    folder: str
    name: str  # which sorts by time
    attempt: str
    size: int


def read_lines(part: Part) -> list[Line]:
    """What is whole, with one warning for all that is not."""
    with report_extra():
        from pydantic_core import from_json
    try:
        texts = part.storage.cat_file(part.path).split(b"\n")
    except OSError as error:
        warn(f"{part.path} cannot be read, and is left out. {error}")
        return []
    lines = []
    damaged = []
    for number, text in enumerate(texts, 1):
        line = _decode(text, from_json)
        if not _is_whole(line):
            if text.strip() and number < len(texts):  # a kill may cut the last line
                damaged.append(number)
            continue
        if line["type"] == "header" and line["version"] > record.VERSION:
            raise ValueError(
                f"{part.path} is in version {line['version']} of the record format, which is newer than this release "
                f"reads (up to {record.VERSION}). Upgrade lightning-gradkit."
            )
        if _drop_bad_values(line):
            damaged.append(number)
        lines.append(line)
    if damaged:
        warn(
            f"{part.path}: left out what is damaged or unknown in {len(damaged)} line(s), the first at line "
            f"{damaged[0]}."
        )
    return lines


def _decode(text: bytes, quick_parser: Callable[[bytes], Any]) -> Any:
    """None for what is no JSON. The quick parser takes a third of the time, and the format's own reads the rest."""
    if _TAG not in text:
        with suppress(ValueError):
            return quick_parser(text)
    with suppress(ValueError, RecursionError):
        return record.decode(text.decode("utf-8-sig", errors="replace"))
    return None


def _is_whole(line: Any) -> bool:
    """Whether it is of a known type, and has the fields without which that type is of no use."""
    match line:
        case (
            {"type": "row", "step": step, "metrics": dict()}
            | {"type": "incident", "step": step, "kind": str(), "message": str(), "details": dict()}
            | {"type": "first_step" | "spike", "step": step}
        ):
            return type(step) is int and 0 <= step < _LARGEST_STEP
        case {"type": "header", "format": record.FORMAT, "version": int()}:
            match line.get("parent"):
                case None | {"attempt": str(), "folder": str()}:
                    return True
        case (
            {"type": "start", "job": dict()}
            | {"type": "ranks", "columns": dict()}
            | {"type": "checkpoint"}
            | {"type": "end", "status": str()}
        ):
            return True
    return False


def _drop_bad_values(line: Line) -> bool:
    """Returns whether there were any."""
    optional = _OPTIONAL_FIELDS.get(line["type"], {})
    bad_fields = [name for name, kind in optional.items() if name in line and not isinstance(line[name], kind)]
    for name in bad_fields:
        del line[name]
    if line["type"] == "row" and not _are_numbers(line["metrics"].values()):
        line["metrics"] = {key: value for key, value in line["metrics"].items() if _are_numbers([value])}
        return True
    if line["type"] == "ranks":
        columns = line["columns"]
        line["columns"] = {key: each for key, each in columns.items() if isinstance(each, list) and _are_numbers(each)}
        return len(line["columns"]) < len(columns)
    return bool(bad_fields)


def _are_numbers(values: Any) -> bool:
    try:
        sum(values, 0.0)  # also refuses an integer beyond the range of a float
    except (TypeError, OverflowError):
        return False
    return True


def checked_path(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"path must be a log directory or a URL, got {path!r}.")
    return os.fspath(path)


def latest_record(location: str) -> str:
    """A ``dirpath`` takes the record out of the log directory, where older runs may lie. This process knows where."""
    log_directory = absolute(location)
    folder = record.LATEST_RECORDS.get(log_directory)
    if folder is None or folder.startswith(join(log_directory, record.SUBFOLDER, "")):
        return location
    if is_url(folder) or is_url(location):
        return folder
    # Another process, such as a forked rank, may have trained in the log directory since.
    return max(location, folder, key=_newest_name)


def _newest_name(folder: str) -> str:
    return max((part.name for part in _nearest_parts(*open_filesystem(folder))), default="")


def find_parts(location: str, storage_options: Mapping[str, Any], all_runs: bool) -> tuple[list[Part], bool]:
    """The record files nearest to ``location`` or all below it, and whether it is itself such a file."""
    storage, root = open_filesystem(location, **storage_options)
    storage.invalidate_cache()  # the run may have written since the last call
    if not storage.exists(root):
        raise FileNotFoundError(f"{without_login(location)} does not exist.")
    if is_file := storage.isfile(root):
        folder, name = posixpath.split(root)
        parts = [part for part in list_folder(storage, folder)[0] if part.name == name]
    else:
        parts = _all_parts(storage, root) if all_runs else _nearest_parts(storage, root)
    if not parts:
        raise FileNotFoundError(
            f"There is no run record at {without_login(location)}. Give the log directory or "
            "dirpath of a run that had GradKit() or RunRecorder() among its callbacks."
        )
    return parts, is_file


def list_folder(storage: fsspec.AbstractFileSystem, folder: str) -> tuple[list[Part], list[str]]:
    """The record files and the subfolders of a folder."""
    try:
        entries = storage.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    parts = []
    folders = []
    for entry in entries:
        path = entry["name"].rstrip("/")
        above, name = posixpath.split(path)
        if found := record.PART_NAME.fullmatch(name):
            parts.append(Part(storage, path, above, name, found["attempt"], entry["size"]))
        elif entry["type"] != "file" and path != folder and not name.startswith("."):
            folders.append(path)
    return parts, sorted(folders)


def _nearest_parts(storage: fsspec.AbstractFileSystem, root: str) -> list[Part]:
    return next((found for found in _levels(storage, root, _NEAREST_DEPTH) if found), [])


def _all_parts(storage: fsspec.AbstractFileSystem, root: str) -> list[Part]:
    """Each file once, though a link such as ``latest`` may lead to it too."""
    parts = [part for found in _levels(storage, root, _SWEEP_DEPTH) for part in found]
    if "file" not in storage.protocol:
        return parts
    parts.sort(key=lambda part: os.path.realpath(part.path).endswith(part.path.removeprefix(root)))  # links first
    return list({os.path.realpath(part.path): part for part in parts}.values())


def _levels(storage: fsspec.AbstractFileSystem, root: str, depth: int) -> Iterator[list[Part]]:
    """The record files at each distance from ``root``. Those in a ``gradkit`` folder count for its parent."""
    level = [root]
    for _ in range(depth + 1):
        if len(level) > _FOLDERS_A_LEVEL:
            warn(
                f"Only {_FOLDERS_A_LEVEL} of {len(level)} folders at one depth below {root} were searched. Give a "
                "folder that is nearer to the runs."
            )
        found = []
        deeper = []
        for folder in level[:_FOLDERS_A_LEVEL]:
            try:
                parts, folders = list_folder(storage, folder)
            except PermissionError:
                if folder == root:
                    raise
                continue
            default_place = posixpath.join(folder, record.SUBFOLDER)
            runs = list_folder(storage, default_place)[1] if default_place in folders else []
            recorded = [part for run in runs for part in list_folder(storage, run)[0]]
            if recorded:
                folders.remove(default_place)
            found += parts + recorded
            deeper += folders
        yield found
        level = deeper


def above_versions(folder: str) -> str | None:
    """``<above>`` of ``<above>/version_N/gradkit/<run>``. A logger gives a resumed run the next ``version_N``."""
    subfolder = posixpath.dirname(folder)
    version = posixpath.dirname(subfolder)
    if posixpath.basename(subfolder) == record.SUBFOLDER and posixpath.basename(version).startswith("version_"):
        return posixpath.dirname(version)
    return None


def parts_of_run(storage: fsspec.AbstractFileSystem, folder: str) -> list[Part]:
    above = above_versions(folder)
    folders = [folder]
    if above is not None:
        run = posixpath.basename(folder)
        folders += [f"{version}/{record.SUBFOLDER}/{run}" for version in list_folder(storage, above)[1]]
    return [part for each in dict.fromkeys(folders) for part in list_folder(storage, each)[0]]
