"""The parts of a series that the rules compare, and the words for them."""

import re

import numpy as np
import pandas as pd


def tail(values: pd.Series) -> pd.Series:
    return values.iloc[-max(3, len(values) // 10) :]


def head(values: pd.Series) -> pd.Series:
    return values.iloc[: min(10, max(3, len(values) // 10))]


def when(values: pd.Series, step: int) -> str:
    """A row stands for all the steps since the one before it."""
    place = values.index.searchsorted(step)
    if not place:
        return f"by step {step}" if step else "at step 0"
    first = values.index[place - 1] + 1
    return f"at step {step}" if first == step else f"between steps {first} and {step}"


def times(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,.0f}×" if 10 <= factor < 1e9 else f"{factor:.2g}×"


def of_optimizer(key: str) -> str:
    return f" of optimizer {match[1]}" if (match := re.match(r"\w+/opt(\d+)/", key)) else ""


def separate(steps: pd.Index, values: pd.Series) -> pd.Index:
    """The first step of each stretch of neighbouring rows."""
    return steps[np.diff(values.index.get_indexer(steps), prepend=-2) > 1]


def untold(steps: pd.Index, values: pd.Series, incidents: pd.DataFrame) -> pd.Index:
    """Without the rows in which a guard has reported a spike."""
    told = values.index.searchsorted(incidents["step"][incidents["kind"] == "spike"])
    return steps[~np.isin(values.index.get_indexer(steps), told)]


def again(steps: pd.Index) -> str:
    return f" There were {len(steps)} such events, from step {steps[0]} to {steps[-1]}." if len(steps) > 1 else ""
