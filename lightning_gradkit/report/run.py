"""``load_run``, and the run that it returns."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import fsspec

from .reader import Attempt, read_attempts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def _report_extra() -> Iterator[None]:
    """The report's libraries are optional, and slow to import."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f'The run report needs {error.name}. Run: pip install "lightning-gradkit[report]"') from error


class Diagnosis(str):
    """Text with one finding a line, which a notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Run:
    """What a run recorded. As the last value of a notebook cell, it shows its report.

    Attributes:
        metrics: One row per logged step, with a ``step`` column and one per key. NaN is "not measured".
        incidents: ``step``, ``epoch``, ``batch_idx``, ``rank``, ``kind``, ``message``, ``details``, ``time``.
        attempts: One row per ``fit``: the first, and each resume.
        ranks: The monitors' latest values, one row per rank.
        job: Versions, world size and SLURM ids of the last attempt.
        status: ``finished``, ``failed``, ``interrupted``, or ``unfinished`` if it is running or was killed.
        path: The record's folder.
    """

    def __init__(self, attempts: list[Attempt]) -> None:
        with _report_extra():
            from . import tables
        self.metrics = tables.metrics(attempts)
        self.incidents = tables.incidents(attempts)
        self.attempts = tables.attempts(attempts)
        self.ranks = tables.ranks(attempts)
        self.job: dict[str, Any] = next((s["job"] for a in attempts[::-1] for s in a.lines["start"]), {})
        self.status: str = self.attempts["status"].iloc[-1]
        self.path = attempts[-1].folder

    def diagnose(self) -> Diagnosis:
        """Say what went wrong, with the evidence, in one or two sentences a line."""
        from .diagnosis import RULES

        unfinished = ["The record has no end yet: the run goes on, or was killed."] * (self.status == "unfinished")
        if found := [finding for rule in RULES for finding in rule(self)]:
            return Diagnosis("\n".join(" ".join(finding.split()) for finding in found + unfinished))
        if self.metrics.empty:
            return Diagnosis("The record holds no metrics yet, so there is nothing to check.")
        first, last = self.metrics["step"].iloc[[0, -1]]
        return Diagnosis(" ".join([f"Checked the rows from step {first} to {last}: nothing found.", *unfinished]))

    def plot(self) -> "Figure":
        """Draw what was recorded on one step axis, with the incidents marked. pyplot is not involved."""
        with _report_extra():
            from .plots import draw
        return draw(self)

    def save_html(self, path: str | os.PathLike) -> None:
        """Write the report to a path or an fsspec URL, as one page that needs nothing else."""
        page = self._render(whole_page=True).encode(errors="replace")
        storage, target = fsspec.core.url_to_fs(os.fspath(path))
        if "file" in storage.protocol:
            os.makedirs(os.path.dirname(target), exist_ok=True)
        storage.pipe_file(target, page)

    def _render(self, whole_page: bool) -> str:
        with _report_extra():
            from .page import render
        return render(self, whole_page)

    def _repr_html_(self) -> str:
        return self._render(whole_page=False)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.status}, {len(self.metrics)} rows, {len(self.incidents)} incidents>"


def load_run(path: str | os.PathLike, *, storage_options: dict[str, Any] | None = None) -> Run:
    """Open what ``RunRecorder`` wrote for a finished, running or killed run.

    Args:
        path: A log directory, ``RunRecorder``'s ``dirpath`` or a record's own folder, local or an fsspec URL.
            Of several runs, the one that was last started or resumed is opened.
        storage_options: Passed to the fsspec file system.

    Raises:
        FileNotFoundError: There is no record at ``path``.
        ValueError: The record is in a newer format, or the URL's protocol is unknown.
        ImportError: The ``report`` extra is missing, or the package for the URL's protocol.

    Example:
        >>> print(load_run("lightning_logs/version_0").diagnose())
    """
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"path must be a log directory or a URL, got {path!r}.")
    return Run(read_attempts(os.fspath(path), storage_options or {}))
