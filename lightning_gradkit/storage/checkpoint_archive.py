"""Looking into a checkpoint without loading it. Damage is an answer; a storage that does not answer raises."""

import io
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from . import paths

_Answer = TypeVar("_Answer")
_CHUNK_BYTES = 1 << 24
_LIGHTNINGS_INDEX = "meta.pt"  # each is written last into a folder of shards
_DEEPSPEEDS_INDEX = "latest"
# What zipfile makes of flipped bits. The OSError is a seek to an impossible offset.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError, OSError, OverflowError)


def last_written_part(location: str) -> str | None:
    """The file itself, or the one that closes a folder of shards. None if it is not there."""
    info = paths.info(location)
    if info is None:
        return None
    if info["type"] != "directory":
        return location
    names = paths.sizes_in(location)
    return next((paths.join(location, name) for name in (_DEEPSPEEDS_INDEX, _LIGHTNINGS_INDEX) if name in names), None)


def time_written(location: str) -> float:
    filesystem, path = paths.open_filesystem(last_written_part(location) or location)
    try:
        return filesystem.modified(path).timestamp()
    except (FileNotFoundError, IsADirectoryError, NotImplementedError):  # gone, unfinished, or there are no times
        return 0.0


def outline(location: str, any_format: bool = False) -> dict[str, Any] | None:
    """The checkpoint's plain values. None if it is missing or cut short, and empty if it is not in torch's format.

    Without ``any_format``, a file that torch has not written counts as damaged.
    """
    part = last_written_part(location)
    if part is None:
        return None
    return {} if _is_in_another_format(part, any_format) else _read_archive(part, _plain_values)


def is_intact(location: str, any_format: bool = False) -> bool:
    """Whether it is true to its checksums, which ``torch.load`` does not look at. This reads the whole file."""
    part = last_written_part(location)
    if part is None or _is_in_another_format(part, any_format):
        return part is not None
    return bool(_read_archive(part, _read_every_entry)) and (part == location or _has_all_shards(location))


def _is_in_another_format(part: str, any_format: bool) -> bool:
    if part.endswith(_DEEPSPEEDS_INDEX):
        return True
    if not any_format:
        return False
    filesystem, path = paths.open_filesystem(part)
    with filesystem.open(path, "rb") as file:
        return file.read(2) not in (b"", b"P", b"PK")


class _WatchedFile:
    """Keeps the storage's error, which zipfile would turn into "not a zip file"."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except Exception as error:
            self.error = error
            raise


def _read_archive(location: str, read: Callable[[zipfile.ZipFile], _Answer]) -> _Answer | None:
    """None if its index is damaged, or an entry that is read."""
    filesystem, path = paths.open_filesystem(location)
    answer = None
    with filesystem.open(path, "rb") as file:
        watched: Any = _WatchedFile(file)
        with suppress(*_DAMAGE):
            answer = read(zipfile.ZipFile(watched))
    if watched.error is not None:
        raise watched.error
    return answer


def _open_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile("torch reads no other compression.")
    if not entry.CRC:  # the user has turned checksums off, and zipfile skips the check of an entry without one
        del entry.CRC
    return archive.open(entry)


def _read_every_entry(archive: zipfile.ZipFile) -> bool:
    """zipfile raises at the end of one whose checksum fails."""
    for entry in archive.infolist():
        with _open_entry(archive, entry) as content:
            while content.read(_CHUNK_BYTES):
                pass
    return True


def _has_all_shards(folder: str) -> bool:
    """By their lengths: torch's shards have no checksums."""
    sizes = paths.sizes_in(folder)
    filesystem, path = paths.open_filesystem(paths.join(folder, ".metadata"))
    try:
        places = _PlainUnpickler(io.BytesIO(filesystem.cat_file(path))).load().storage_data.values()
    except (FileNotFoundError, pickle.UnpicklingError, EOFError, AttributeError):
        return False
    return all(place.offset + place.length <= sizes.get(place.relative_path, 0) for place in places)


class _Anything:
    """Takes the place of every class and function that a pickle names, so that reading it runs no code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Anything":
        return self

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    __setitem__ = append = extend = add = __call__


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Anything

    def persistent_load(self, storage: Any) -> None:
        return None


def _plain_values(archive: zipfile.ZipFile) -> dict[str, Any] | None:
    """Empty for a pickle that needs its real classes even to be read, as dill's may."""
    pickles = [entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")]
    if not pickles:
        return None
    pickled = _open_entry(archive, pickles[0]).read()
    with suppress(pickle.UnpicklingError, AttributeError, TypeError):
        if isinstance(content := _PlainUnpickler(io.BytesIO(pickled)).load(), dict):
            return content
    return {}
