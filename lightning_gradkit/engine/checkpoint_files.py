"""Writing and finding checkpoints on any file system, and telling whole ones from those that a kill cut short."""

import os
import re
import shutil
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from .framework import pl
from .outages import tolerate_outage
from .patches import wrap


def local_path(url: str) -> str | None:
    fs, path = url_to_fs(url)
    return path if isinstance(fs, LocalFileSystem) else None


def newest_first(directory: str, pattern: str) -> list[tuple[int, str]]:
    """The number that ``pattern`` captures and the path of each entry whose name it matches."""
    fs, root = url_to_fs(directory)
    fs.invalidate_cache()
    found = []
    for path in fs.ls(root, detail=False) if fs.isdir(root) else ():
        if match := re.fullmatch(pattern, path.rstrip("/").rpartition("/")[2]):
            part = _last_part(fs, path)
            url = path if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(path)
            found.append((fs.modified(part).timestamp() if fs.exists(part) else 0.0, int(match[1]), url))
    return [(number, url) for _, number, url in sorted(found, reverse=True)]


def is_whole(url: str) -> bool:
    """torch writes a zip archive, whose index comes last."""
    fs, path = url_to_fs(url)
    part = _last_part(fs, path)
    if not fs.exists(part) or part.endswith("/latest"):
        return fs.exists(part)
    with fs.open(part, "rb") as file:
        return zipfile.is_zipfile(file)


def save(trainer: pl.Trainer, path: str) -> bool:
    """Save a full checkpoint. If the disk or bucket fails, warn and return False on all ranks."""
    # Lightning's own temporary file is copied, not renamed, if the temporary directory is on another disk.
    # Buckets show a file only once it is whole, and a plugin's own writer may finish later.
    local = local_path(path) if type(trainer.strategy.checkpoint_io) is pl.plugins.TorchCheckpointIO else None
    saving = tolerate_outage(f"Saving {path}")

    def write_or_warn(write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Here, and not round the Trainer's method, so that a rank which fails still reaches the barrier there.
        with saving:
            write(*args, **kwargs)

    with ExitStack() as undo:
        wrap(undo, trainer.strategy, "save_checkpoint", write_or_warn)
        trainer.save_checkpoint(f"{local}.partial" if local else path, weights_only=False)
    written = trainer.strategy.reduce_boolean_decision(not saving.failed)
    if written and local and trainer.is_global_zero:
        with saving:
            _publish(f"{local}.partial", local)
    return trainer.strategy.reduce_boolean_decision(written and not saving.failed)


def _publish(partial: str, path: str) -> None:
    """Give a finished local checkpoint its name."""
    if os.path.isfile(partial):  # or a power cut could leave the new name on an empty file
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
    if os.path.isdir(path):
        shutil.rmtree(path)
    os.replace(partial, path)


def _last_part(fs: AbstractFileSystem, path: str) -> str:
    """A sharded checkpoint is a directory, which Lightning closes with ``meta.pt``, DeepSpeed with ``latest``."""
    if not fs.isdir(path):
        return path
    return f"{path}/latest" if fs.exists(f"{path}/latest") else f"{path}/meta.pt"
