"""Appends the lines of one attempt and one rank to local files, and for a URL uploads those from a thread."""

import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..core.warning import warn
from ..storage import record_format as record
from ..storage.outages import tolerate_outage, warn_of_outage
from ..storage.paths import append, is_unsupported, is_url, open_filesystem, sizes_in
from ..storage.secrets import without_login

_PART_BYTES = 1 << 20  # a bucket cannot append, so this bounds what one upload sends again
_REWRITTEN_PART_BYTES = 1 << 16  # on a bucket's mount, where each line writes its whole file again
_BACKLOG_LINES = 10_000
_LAST_PAUSES = (0.0, 0.5, 1.5)  # seconds before each try at the end of training
_CLOSE_SECONDS = 30.0


class RecordWriter:
    """Hands each line to the operating system at once, so that a killed process loses none.

    Any thread may write, and so may a signal's handler. No file stays open, so forked loader workers inherit
    nothing. While the disk fails, the newest lines wait in memory.
    """

    def __init__(self, folder: str, header: Mapping[str, Any]) -> None:
        self.folder = folder
        self._attempt = header["attempt"]
        self._rank = header["rank"]
        self._header = record.encode({"type": "header", "format": record.FORMAT, "version": record.VERSION, **header})
        self._backlog: deque[bytes] = deque(maxlen=_BACKLOG_LINES)
        self._lock = threading.RLock()
        self._is_writing = False
        self._is_failing = False
        self._part = 0
        self._size = 0
        self._part_bytes = _PART_BYTES

    def write(self, line: Mapping[str, Any]) -> None:
        encoded = record.encode(line)
        with self._lock:
            self._backlog.append(encoded)
            if self._is_writing:  # a signal has interrupted this very thread, which takes the line along
                return
            self._is_writing = True
            try:
                while self._backlog:
                    self._append(self._backlog[0])
                    self._backlog.popleft()
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    warn_of_outage(f"Writing the run record in {self.folder}", error)
                self._is_failing = True
            finally:
                self._is_writing = False

    def _append(self, line: bytes) -> None:
        path = os.path.join(self.folder, record.part_name(self._attempt, self._rank, self._part))
        if not self._size:
            os.makedirs(self.folder, exist_ok=True)
            line = self._header + line
        elif self._size >= self._part_bytes:
            return self._append_to_next_part(line)
        try:
            if not append(path, line, self._size):
                self._part_bytes = _REWRITTEN_PART_BYTES
        except OSError as error:
            if self._size and (isinstance(error, FileNotFoundError) or is_unsupported(error)):
                return self._append_to_next_part(line)  # the folder was deleted, or its files are write-once
            raise
        self._size += len(line)

    def _append_to_next_part(self, line: bytes) -> None:
        self._part += 1
        self._size = 0
        self._append(line)


class Destination:
    """Where a record goes. A bucket cannot be appended to, so its lines are written locally, and a thread uploads them.

    Attributes:
        folder: A path or a URL.
        local: The folder that is written. For a URL it is ``default_folder``, if that is local and writable.
        local_copies: For a URL, ``local`` and the copies that earlier attempts may have left unsent.
    """

    def __init__(
        self, folder: str, default_folder: str, earlier_copies: Sequence[str], storage_options: Mapping[str, Any]
    ) -> None:
        self.folder = folder
        self.local = folder
        self.local_copies: list[str] = []
        if is_url(folder):
            self.local = _local_copy(default_folder)
            self.local_copies = list(dict.fromkeys([self.local, *filter(os.path.isdir, earlier_copies)]))
        self.is_temporary = self.local not in (folder, default_folder)
        self._options = storage_options
        self._sizes_there: dict[str, int] | None = None

    @contextmanager
    def uploading(self, rank: int, seconds: float) -> Iterator[None]:
        """Upload every ``seconds``, and the rest at the end, for which a bucket that hangs gets half a minute."""
        if not self.local_copies:
            yield
            return
        is_closing = threading.Event()
        is_complete = threading.Event()

        def upload_until_closed() -> None:
            self._try_upload(rank)
            while not is_closing.wait(seconds):
                self._try_upload(rank)
            for pause in _LAST_PAUSES:
                time.sleep(pause)
                if self._try_upload(rank):
                    is_complete.set()
                    return

        thread = threading.Thread(target=upload_until_closed, name="gradkit-upload", daemon=True)
        thread.start()
        yield
        is_closing.set()
        thread.join(_CLOSE_SECONDS)
        if not is_complete.is_set():
            warn(
                f"The run record has not fully reached {without_login(self.folder)}. It is kept in "
                f"{self.local}, which load_run opens, and a run resumed on this machine uploads it."
            )
        elif self.is_temporary:
            shutil.rmtree(self.local, ignore_errors=True)

    def _try_upload(self, rank: int) -> bool:
        with tolerate_outage(f"Uploading the run record to {without_login(self.folder)}") as outage:
            self._upload(rank)
        return not outage.failed

    def _upload(self, rank: int) -> None:
        """The rank's files that are longer in the local copies than at the URL."""
        files = [
            file
            for folder in self.local_copies
            for file in sorted(Path(folder).glob(f"*.rank{rank}.*.jsonl"))
            if record.PART_NAME.fullmatch(file.name)
        ]
        if not files:
            return
        storage, root = open_filesystem(self.folder, **self._options)
        if self._sizes_there is None:
            if not storage.async_impl:  # object stores have no folders, and there this would create a bucket
                storage.makedirs(root, exist_ok=True)
            self._sizes_there = recorded_sizes(self.folder, self._options)
        for file in files:
            if file.stat().st_size > self._sizes_there.get(file.name, 0):
                content = file.read_bytes()
                storage.pipe_file(f"{root}/{file.name}", content)
                self._sizes_there[file.name] = len(content)


def _local_copy(preferred: str) -> str:
    if not is_url(preferred):
        with suppress(OSError):
            os.makedirs(preferred, exist_ok=True)
            return preferred
    return tempfile.mkdtemp(prefix="gradkit-")


def recorded_sizes(folder: str, storage_options: Mapping[str, Any]) -> dict[str, int]:
    """By file name. None are known to a job that may write but not list."""
    with suppress(PermissionError):
        return sizes_in(folder, **storage_options)
    return {}
