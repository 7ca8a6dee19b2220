"""The table that sets runs side by side."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import names
from .columns import RETURNED, RETURNED_VALIDATION, matching, validation_losses
from .data import RunData
from .diagnosis import Finding

_FIXED_COLUMNS = ("name", "status", "step", "findings", "path")
_ABSENT = object()


def flattened(hparams: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted names."""
    flat = {}
    for name, value in hparams.items():
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def shared_hparams(runs: Sequence[RunData]) -> dict[str, Any]:
    first, *others = [flattened(run.hparams) for run in runs]
    return {name: value for name, value in first.items() if all(_same(value, o.get(name, _ABSENT)) for o in others)}


def _same(one: Any, other: Any) -> bool:
    return one == other or repr(one) == repr(other)  # NaN equals nothing


def differing_hparams(runs: Sequence[RunData]) -> list[dict[str, Any]]:
    shared = shared_hparams(runs)
    return [{name: value for name, value in flattened(run.hparams).items() if name not in shared} for run in runs]


def table(runs: Sequence[RunData], findings: Sequence[Sequence[Finding]]) -> pd.DataFrame:
    columns: dict[str, Any] = {
        "name": [run.name for run in runs],
        "status": [run.status for run in runs],
        "step": pd.array([run.metrics.index[-1] if len(run.metrics) else None for run in runs], dtype="Int64"),
    }
    last_values = [_last_values(run) for run in runs]
    differing = differing_hparams(runs)
    for name in dict.fromkeys(name for hparams in differing for name in hparams):
        columns[_hparam_column(name)] = _column([hparams.get(name) for hparams in differing])
    for key in dict.fromkeys(key for values in last_values for key in values):
        taken = key in columns or key in _FIXED_COLUMNS
        columns[f"{key} (last)" if taken else key] = [values.get(key, math.nan) for values in last_values]
    columns["findings"] = [", ".join(dict.fromkeys(finding.check for finding in found)) for found in findings]
    columns["path"] = [run.path for run in runs]
    return pd.DataFrame(columns)


def _hparam_column(name: str) -> str:
    return f"hparams.{name}" if name in _FIXED_COLUMNS else name


def _column(values: list[Any]) -> pd.Series:
    """pandas would make floats of whole numbers beside a None, and so round a long seed."""
    has_gaps = any(value is None for value in values) and not any(isinstance(value, float) for value in values)
    return pd.Series(values, dtype=object if has_gaps else None)


def _last_values(run: RunData) -> dict[str, float]:
    """Validation first. A metric that ended as NaN is NaN here, and not its last good value."""
    logged = sorted(run.logged, key=lambda key: run.logged[key] == names.TRAIN)
    last = {}
    for key in logged + matching(run.metrics, f"loss/mean|{RETURNED_VALIDATION}|{RETURNED}"):
        values = run.metrics[key].to_numpy()
        measured = values[~np.isnan(values)]
        last[key] = measured[-1] if len(measured) and not run.ends_with_nan(key) else math.nan
    return last


def for_reading(table: pd.DataFrame, runs: Sequence[RunData]) -> pd.DataFrame:
    """For a page: hyperparameters in full, findings in sight, and no column that repeats another."""
    repeats = {"path", "findings", *(key for run in runs for key in run.logged if names.unforked(key) in run.logged)}
    if not any(RETURNED_VALIDATION in validation_losses(run) for run in runs):
        repeats.add(RETURNED_VALIDATION)
    frame = table[[column for column in table if column not in repeats]].astype(object)
    frame.insert(2, "findings", table["findings"])
    for row, (run, hparams) in enumerate(zip(runs, differing_hparams(runs), strict=True)):
        texts = {key: "NaN" for key in run.logged_nans if key in frame and run.ends_with_nan(key)}
        texts |= {_hparam_column(name): str(value) for name, value in hparams.items()}
        for column, text in texts.items():
            frame.loc[row, column] = text
    return frame
