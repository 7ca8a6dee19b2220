"""Where one attempt's record goes: a local folder, and for a URL the uploads from there."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from .uploader import RecordUploader


class Destination:
    """A bucket cannot be appended to, so its lines are written locally first.

    Attributes:
        folder: A path or a URL.
        local: The folder that is written. For a URL it is ``default_folder``, if that is local and writable.
        local_copies: For a URL, ``local`` and the copies that earlier attempts may have left unsent.
    """

    def __init__(self, folder: str, default_folder: str, earlier_copies: Sequence[str]) -> None:
        self.folder = folder
        self.local = folder
        self.local_copies: list[str] = []
        if "://" in folder:
            self.local = _local_copy(default_folder)
            self.local_copies = list(dict.fromkeys([self.local, *filter(os.path.isdir, earlier_copies)]))
        self._is_temporary = self.local not in (folder, default_folder)
        self._uploader: RecordUploader | None = None

    def start_uploads(self, storage_options: Mapping[str, Any], rank: int, seconds: float) -> None:
        if self.local_copies:
            self._uploader = RecordUploader(
                self.local_copies,
                self.folder,
                storage_options,
                rank=rank,
                seconds=seconds,
                temporary=self._is_temporary,
            )

    def finish_uploads(self) -> None:
        uploader = self._uploader
        self._uploader = None
        if uploader is not None:
            uploader.close()


def _local_copy(preferred: str) -> str:
    if "://" not in preferred:
        with suppress(OSError):
            os.makedirs(preferred, exist_ok=True)
            return preferred
    return tempfile.mkdtemp(prefix="gradkit-")
