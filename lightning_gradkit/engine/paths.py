"""Where a run's files go."""

import os
import threading
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from .framework import pl
from .record_format import check_protocol


def absolute(location: "str | os.PathLike[str]") -> str:
    """A URL that fsspec can serve, or a local path in a form that a later ``chdir`` cannot move."""
    text = os.fspath(location)
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))
    check_protocol(text)
    return fsspec.core.strip_protocol(text) if text.startswith(("file://", "local://")) else text


def checked_dirpath(dirpath: Any) -> str | None:
    """A constructor's ``dirpath``, made absolute. It need not exist yet."""
    if dirpath is None:
        return None
    if not (isinstance(dirpath, (str, os.PathLike)) and os.fspath(dirpath)):
        raise ValueError(f"dirpath must be a path, a URL or None, got {dirpath!r}.")
    if os.path.isfile(location := absolute(dirpath)):
        raise ValueError(f"dirpath must be a folder, but {location} is a file.")
    return location


def join(location: str, *names: str) -> str:
    if "://" not in location:
        return os.path.join(location, *names)
    base, mark, query = location.partition("?")
    return "/".join([base.removesuffix("/"), *names]) + mark + query


def write_atomically(location: str, data: bytes) -> None:
    """Readers see the old content or the new. An object store does that by itself."""
    filesystem, path = fsspec.core.url_to_fs(location)
    if not isinstance(filesystem, LocalFileSystem):
        filesystem.pipe_file(path, data)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = Path(f"{path}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def run_directory(trainer: pl.Trainer) -> str:
    """``trainer.log_dir`` as an absolute path or a URL, without that property's broadcast.

    Trust rank 0's answer only: on the others, a logger that numbers its versions may already count the folder
    that rank 0 made. Without such a logger, successive runs share the directory, which may not exist yet.
    """
    logger = trainer.logger
    if isinstance(logger, (pl.loggers.CSVLogger, pl.loggers.TensorBoardLogger)):
        return absolute(logger.log_dir)
    return absolute((logger.save_dir if logger is not None else None) or trainer.default_root_dir)
