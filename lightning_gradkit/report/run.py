"""``load_run``, and the run that it returns."""

import math
import os
import shlex
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..storage.paths import write_atomically
from .attempts import Attempt, own_attempts, read_attempts
from .files import above_versions, checked_path, latest_record, report_extra

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from .diagnosis import Finding


class Diagnosis(str):
    """Text with one finding a line, which a notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Run:
    """What a run recorded. As the last value of a notebook cell, it shows its report.

    Attributes:
        name: As given to ``GradKit`` or ``RunRecorder``, or else after the record's folder.
        hparams: The module's and the data module's hyperparameters, as plain values.
        metrics: One row per logged step, with a ``step`` column and one per key. NaN is "not measured".
        findings: ``check``, ``step``, ``names``, ``message``: what Checkup and the diagnosis found.
        incidents: ``step``, ``epoch``, ``batch_idx``, ``rank``, ``kind``, ``message``, ``details``, ``time``.
        spikes: ``step``, ``loss``, ``grad_norm``, ``layer``, ``batch_idx``, whatever the log interval.
        attempts: One row per ``fit``: the first, and each resume.
        ranks: The monitors' latest values, one row per rank.
        job: Versions, world size and SLURM ids of the last attempt.
        status: ``finished``, ``finished unsaved``, ``failed``, ``interrupted``, ``pre-empted``, or ``unfinished``
            if it is running or was killed.
        steps: The count of finished steps.
        path: The record's folder.
        logged: The user's columns of ``metrics``, each with the stage that logged it.
        logged_nans: The steps at which one of these, or a mean loss, was NaN.
    """

    def __init__(self, chain: list[Attempt]) -> None:
        with report_extra():
            from . import tables
        own = own_attempts(chain)
        start = {name: value for attempt in own for name, value in attempt.start.items() if value}  # the latest of each
        self.is_named = "name" in start
        # Without a name, a logger's version_N, or else the record's own folder, which is named after the time.
        self.name: str = start.get("name") or own[0].folder.split("/")[-3 if above_versions(own[0].folder) else -1]
        self.path = chain[-1].folder
        self.own_records = [(attempt.name, attempt.folder) for attempt in own]
        self.hparams: dict[str, Any] = start.get("hparams", {})
        self.job: dict[str, Any] = start.get("job", {})
        self.rate: float | None = start.get("lr")  # as it was set, before any schedule
        # Each one's ``class``, and its ``groups`` of settings.
        self.optimizers = [each for each in start.get("optimizers", []) if isinstance(each, dict)]
        self.metrics, self.logged, self.logged_nans = tables.metrics(chain)
        self.incidents = tables.incidents(chain)
        self.spikes = tables.spikes(chain)
        self.attempts = tables.attempts(own)
        self.ranks = tables.ranks(chain)
        self.status: str = self.attempts["status"].iloc[-1]
        self.steps: int = chain[-1].end.get("step", int(self.metrics.index[-1]) + 1 if len(self.metrics) else 0)
        self.inherited_steps = (own[0].first_step or 0) if len(own) < len(chain) else 0  # from the run it branched from

    def last_value(self, key: str) -> float:
        """A metric that ended as NaN is NaN here, and not its last good value."""
        step = self.metrics[key].last_valid_index() if key in self.metrics else None
        return math.nan if step is None or self.ends_with_nan(key) else self.metrics[key][step]

    def ends_with_nan(self, key: str) -> bool:
        if key not in self.logged_nans:
            return False
        last_number = self.metrics[key].last_valid_index()
        return last_number is None or last_number < self.logged_nans[key][-1]

    @cached_property
    def diagnosis(self) -> list["Finding"]:
        """The findings, each with its ``headline``, ``details`` and ``cure``. Causes come before symptoms."""
        from .diagnosis import diagnose

        return diagnose(self)

    @cached_property
    def diverged(self) -> bool:
        """Whether the run ends with non-finite weights or steps, or with a loss far above its first."""
        from .diagnosis.losses import has_diverged

        return has_diverged(self)

    @cached_property
    def findings(self) -> "pd.DataFrame":
        import pandas as pd

        rows = [(each.check, each.step, each.names, each.message) for each in self.diagnosis]
        return pd.DataFrame(rows, columns=["check", "step", "names", "message"]).astype({"step": "int64"})

    def diagnose(self) -> Diagnosis:
        """Say what went wrong, with the evidence and what to do, one finding a line."""
        unfinished = ["The record has no end yet: the run goes on, or was killed."] * (self.status == "unfinished")
        if self.diagnosis:
            return Diagnosis("\n".join([finding.message for finding in self.diagnosis] + unfinished))
        if self.metrics.empty:
            return Diagnosis("The record holds no metrics yet, so there is nothing to check.")
        first = min([self.metrics.index[0], *self.attempts["first_step"].dropna()])
        return Diagnosis(" ".join([f"Checked from step {first} to {self.steps}: nothing found.", *unfinished]))

    def plot(self, keys: str | Iterable[str] | None = None) -> "Figure":
        """Draw what was recorded in stacked panels, with the incidents marked. pyplot is not involved.

        Args:
            keys: One panel each: a key, a pattern such as ``"*_acc"``, a family such as ``"grad/layer"``, or the
                title of a panel. By default the losses, the user's metrics, and what the kit measured.
        """
        with report_extra():
            from . import drawing, panels
        groups = panels.main_groups(self)
        if keys is not None:
            groups = panels.chosen_groups(keys, self.metrics.columns.tolist(), groups)
        chosen = panels.for_one_figure(panels.panels_of(self, groups), is_chosen=keys is not None)
        return drawing.stacked(chosen, panels.marks_of(self))

    def save_html(self, path: str | os.PathLike) -> None:
        """Write the report to a path or an fsspec URL, as one page that needs nothing else."""
        write_atomically(os.fspath(path), self._render(whole_page=True).encode())

    def _render(self, whole_page: bool) -> str:
        with report_extra():
            from .page import render_run
        return render_run(self, whole_page)

    def _repr_html_(self) -> str:
        return self._render(whole_page=False)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.status}, {len(self.metrics)} rows, {len(self.incidents)} incidents>"


def load_run(path: str | os.PathLike, *, storage_options: dict[str, Any] | None = None) -> Run:
    """Open what ``GradKit`` or ``RunRecorder`` wrote for a finished, running or killed run.

    Args:
        path: A log directory, a ``dirpath`` or a record's own folder, local or an fsspec URL. Of several runs,
            the one that was last started or resumed is opened.
        storage_options: Passed to the fsspec file system.

    Raises:
        FileNotFoundError: There is no record at ``path``.
        ValueError: The record is in a newer format, or the URL's protocol is unknown.
        ImportError: The ``report`` extra is missing, or the package for the URL's protocol.

    Example:
        >>> print(load_run("lightning_logs/version_0").diagnose())
    """
    return Run(read_attempts(latest_record(checked_path(path)), storage_options or {}))


def report_command(location: str) -> str:
    quoted = f'"{location}"' if os.name == "nt" else shlex.quote(location)  # cmd.exe knows no single quotes
    return f"python -m lightning_gradkit report {quoted}"
