"""A finding, the parts of a series that the rules compare, and the words for them."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...core.names import short_list
from ..keys import GRAD, matching
from ..run import Run

MOST_NAMED = 5
_STREAK_GAP = 2  # steps between spikes that are told as one
_EPISODE_MARGIN = 5  # steps. A rise may begin just before a guard is sure of it, and end just after


class Finding(NamedTuple):
    check: str
    step: int
    names: Sequence[str]  # of the layers, parameters or keys concerned
    headline: str  # without a full stop
    details: str
    cure: str
    as_reported: str = ""  # the whole text, where the headline is cut from it

    @property
    def message(self) -> str:
        return " ".join((self.as_reported or f"{self.headline}. {self.details} {self.cure}").split())


def tail(values: pd.Series) -> pd.Series:
    return values.iloc[-tail_length(len(values)) :]


def head(values: pd.Series) -> pd.Series:
    return values.iloc[: min(10, tail_length(len(values)))]


def tail_length(rows: int) -> int:
    return max(3, rows // 10)


def median(values: pd.Series) -> float:
    """Of the values that are no NaN. pandas takes ten times as long, which a sweep of many runs notices."""
    ordered = np.sort(values.to_numpy())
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


def shortened(text: str, length: int) -> str:
    """Cut between words, unless the first is too long."""
    short = textwrap.shorten(text, length, placeholder=" …")
    return text[:length] + "…" if short == "…" else short


def spike_finding(
    run: Run, check: str, what: str, peaks: pd.Series, usual: np.ndarray, places: np.ndarray
) -> Finding | None:
    """Of the rows at ``places``, unless a guard has reported them. It names the spikes' own steps, if recorded."""
    if len(places):
        told = run.incidents["step"][run.incidents["kind"].isin(["spike", "rollback"])].to_numpy()
        episodes = told[:, None] + np.arange(-_EPISODE_MARGIN, _EPISODE_MARGIN + 1)
        places = np.setdiff1d(places, peaks.index.searchsorted(episodes.ravel()))
    if not len(places):
        return None
    worst = places[(peaks.iloc[places] / abs(usual[places])).fillna(0).argmax()]
    recorded = pd.Series(peaks.index.searchsorted(run.spikes["step"]), run.spikes["step"])  # each spike's place
    steps = recorded.index[recorded.isin(places)].to_numpy()
    streaks = np.split(steps, np.flatnonzero(np.diff(steps) > _STREAK_GAP) + 1) if len(steps) else []
    spans = [each[0] if len(each) == 1 else f"{each[0]} to {each[-1]}" for each in streaks]
    windows = [when(peaks, each) for each in peaks.index[places[np.diff(places, prepend=-2) > 1]]]
    count = len(spans or windows)
    where = f"at step{'s' * (len(steps) > 1)} {short_list(spans)}" if spans else short_list(windows)
    headline = f"The {what} had {'a spike' if count == 1 else f'{count} spikes,'} {where}"
    details = f"It reached {peaks.iloc[worst]:.4g}, against a usual {usual[worst]:.4g}."
    cure = "Look at the data there" + (", or limit such steps with GradKit(clip=...)." if lacks_clip(run) else ".")
    step = next(iter(recorded.index[recorded == worst]), peaks.index[worst])
    return Finding(check, step, [], headline, details, cure)


def lacks_clip(run: Run) -> bool:
    """Whether a clipper could be added. DeepSpeed refuses ours, and its own leaves no trace."""
    return not matching(run.metrics, GRAD + "clip_rate") and "DeepSpeed" not in str(run.job.get("strategy"))
