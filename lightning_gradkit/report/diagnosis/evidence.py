"""A finding, the parts of a series that the rules compare, and the words for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..columns import RATE_SCALE

_EPISODE_MARGIN = 5  # steps. A rise may begin just before a guard is sure of it, and end just after


class Finding(NamedTuple):
    check: str
    step: int
    names: Sequence[str]  # of the layers, parameters or keys concerned
    message: str  # ends with what to do


def tail(values: pd.Series) -> pd.Series:
    return values.iloc[-tail_length(len(values)) :]


def head(values: pd.Series) -> pd.Series:
    return values.iloc[: head_length(len(values))]


def tail_length(rows: int) -> int:
    return max(3, rows // 10)


def head_length(rows: int) -> int:
    return min(10, tail_length(rows))


def median(values: pd.Series | np.ndarray) -> float:
    """Of the values that are no NaN. pandas takes ten times as long, which a sweep of many runs notices."""
    ordered = np.sort(values.to_numpy() if isinstance(values, pd.Series) else values)
    count = len(ordered) - np.count_nonzero(np.isnan(ordered))
    return float(ordered[(count - 1) // 2]) / 2 + float(ordered[count // 2]) / 2 if count else np.nan


def shifted(values: np.ndarray) -> np.ndarray:
    """Each row's predecessor."""
    return np.concatenate([[np.nan], values])[:-1]


def usual_level(values: pd.Series, at_least: int) -> np.ndarray:
    """For each row, the median of the 25 before it."""
    return shifted(values.rolling(25, min_periods=at_least).median().to_numpy())


def when(values: pd.Series, step: int) -> str:
    """A row stands for all the steps since the one before it."""
    place = values.index.searchsorted(step)
    if not place:
        return f"by step {step}" if step else "at step 0"
    first = values.index[place - 1] + 1
    return f"at step {step}" if first == step else f"between steps {first} and {step}"


def times(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,.0f}×" if 10 <= factor < 1e9 else f"{factor:.2g}×"


def separate(steps: pd.Index, values: pd.Series) -> pd.Index:
    """The first step of each stretch of neighbouring rows."""
    return steps[np.diff(values.index.get_indexer(steps), prepend=-2) > 1]


def untold(steps: pd.Index, values: pd.Series, incidents: pd.DataFrame) -> pd.Index:
    """Without the rows that belong to an episode which a guard has reported."""
    if not len(steps):
        return steps
    told = incidents["step"][incidents["kind"].isin(["spike", "rollback"])].to_numpy()
    rows = values.index.searchsorted((told[:, None] + np.arange(-_EPISODE_MARGIN, _EPISODE_MARGIN + 1)).ravel())
    return steps[~np.isin(values.index.get_indexer(steps), rows)]


def spike_advice(metrics: pd.DataFrame) -> str:
    if RATE_SCALE in metrics:  # recovery was on
        return "Look at the data and the learning rate there."
    return "Look at the data there, or skip such steps with GradKit(recover=True)."


def again(steps: pd.Index) -> str:
    return f" There were {len(steps)} such events, from step {steps[0]} to {steps[-1]}." if len(steps) > 1 else ""
