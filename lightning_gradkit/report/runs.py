"""``load_runs``, and the runs that it returns."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..core.warning import warn
from ..storage import record_format as record
from ..storage.paths import write_atomically
from ..storage.secrets import without_login
from .attempts import read_all
from .files import checked_path, report_extra
from .run import Run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from .comparison import Comparison


class Runs:
    """Runs side by side, oldest first. As the last value of a notebook cell, it shows its page.

    Iterating gives each run as ``load_run`` would, and so does ``runs[i]`` or ``runs[name]``.

    Attributes:
        table: One row a run: ``name``, ``status``, the last ``step``, ``diverged``, the settings that differ, each
            metric's last value, a validated one's best with its step, the checks that gave ``findings``, and ``path``.
        unreadable: For each run that was left out, the cause.
    """

    def __init__(self, runs: list[Run], path: str, unreadable: list[str]) -> None:
        self._runs = runs
        self.path = path
        self.unreadable = unreadable

    @cached_property
    def comparison(self) -> "Comparison":
        from .comparison import Comparison

        return Comparison(self._runs)

    @cached_property
    def table(self) -> "pd.DataFrame":
        return self.comparison.table()

    def plot(self, keys: str | Iterable[str] | None = None) -> "Figure":
        """Draw a panel for each key, with a curve for each run. pyplot is not involved.

        Args:
            keys: Keys, or patterns such as ``"val_*"``. By default the losses, the user's metrics, the gradient
                norm and the learning rate.
        """
        with report_extra():
            from . import drawing, panels
        names = self.comparison.default_keys()
        if keys is not None:
            recorded = list(dict.fromkeys(key for run in self._runs for key in run.metrics))
            groups = panels.chosen_groups(keys, recorded, {})
            names = [key for entry, found in groups.items() for key in ([entry] if entry in recorded else found)]
        overlays, legend = panels.overlays(self.comparison, names)
        return drawing.stacked(panels.for_one_figure(overlays, is_chosen=keys is not None), legend, has_legends=False)

    def save_html(self, path: str | os.PathLike) -> None:
        """Write the best run, the table, the curves and the findings to a path or an fsspec URL, as one page."""
        write_atomically(os.fspath(path), self._render(whole_page=True).encode())

    def _render(self, whole_page: bool) -> str:
        with report_extra():
            from .page import render_runs
        return render_runs(self.comparison, self.path, self.unreadable, whole_page)

    def _repr_html_(self) -> str:
        return self._render(whole_page=False)

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs)

    def __getitem__(self, which: int | str) -> Run:
        """Of several runs with one name, the latest."""
        if not isinstance(which, str):
            return self._runs[which]
        by_name = {run.name: run for run in self._runs}
        if which not in by_name:
            raise KeyError(f"No run is called {which!r}. The column 'name' of the table lists them.")
        return by_name[which]

    def __repr__(self) -> str:
        return f"<{len(self)} runs in {self.path}>"


def load_runs(path: str | os.PathLike, *, storage_options: dict[str, Any] | None = None) -> Runs:
    """Open every run below a folder, to compare them. One that cannot be read is left out, with a warning.

    Args:
        path: A folder or an fsspec URL, up to six levels above the runs' log directories.
        storage_options: Passed to the fsspec file system.

    Raises:
        FileNotFoundError: There is no record below ``path``.
        ValueError: None of the records can be read, or the URL's protocol is unknown.
        ImportError: The ``report`` extra is missing, or the package for the URL's protocol.

    Example:
        >>> load_runs("lightning_logs").table.sort_values("val_loss")
    """
    location = checked_path(path)
    unreadable: list[str] = []
    found = [Run(chain) for chain in read_all(location, storage_options or {}, unreadable)]
    found.sort(key=lambda run: (run.own_records[0][0], run.own_records[-1]))
    # A run that went on in another folder was found in both.
    continued = {attempt for run in found for attempt in run.own_records[:-1]}
    runs = [run for run in found if run.own_records[-1] not in continued]
    for cause in unreadable:
        warn(f"One run is left out. {cause}")
    shown = without_login(location)
    if not runs:
        raise ValueError(f"None of the run records in {shown} can be read.")
    _name_by_folder([run for run in runs if not run.is_named])
    return Runs(runs, shown, unreadable)


def _name_by_folder(runs: list[Run]) -> None:
    """Name each by the part of its path that sets it apart. The record's own folder counts only if it must."""
    if len(runs) < 2:
        return
    places = [tuple(posixpath.dirname(run.path).removesuffix(f"/{record.SUBFOLDER}").split("/")) for run in runs]
    shared = set.intersection(*map(set, places))
    counts = Counter(places)
    for run, place in zip(runs, places, strict=True):
        parts = [part for part in place if part not in shared]
        if counts[place] > 1 or not parts:
            parts.append(posixpath.basename(run.path))
        run.name = "/".join(parts)
