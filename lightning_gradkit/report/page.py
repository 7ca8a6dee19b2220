"""The reports as HTML, for a file or a notebook cell."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import pandas as pd

from . import comparison, overlay, plots
from .columns import matching
from .data import RunData
from .diagnosis import Finding
from .episodes import CHECKS_NOT_RUN, Episode, episodes_of
from .panels import MOST_OWN_PANELS, own_panels

_MOST_ROWS = 100
_MOST_ITEMS = 6
_STATUS_WORDS = {"unfinished": "still running, or killed"}


def render_run(run: RunData, diagnosis: str, whole_page: bool) -> str:
    episodes = episodes_of(run)
    return _render(
        "run.html",
        run=run,
        whole_page=whole_page,
        status=_STATUS_WORDS.get(run.status, run.status),
        diagnosis=diagnosis.splitlines(),
        picture=plots.draw(run).as_base64(),
        undrawn=[panel.title for panel in own_panels(run)[MOST_OWN_PANELS:]],
        episodes=_episode_table(episodes),
        episode_count=len(episodes),
        sections={
            "Checks that could not run": _pairs(_checks_not_run(run), "check", "reason"),
            "Hyperparameters": _pairs(comparison.flattened(run.hparams)),
            "Metrics": _summary(run),
            "Ranks": run.ranks.reset_index(),
            "Attempts": run.attempts,
            "Job": _pairs(run.job),
        },
    )


def render_runs(
    runs: Sequence[RunData], findings: Sequence[Sequence[Finding]], table: pd.DataFrame, path: str, whole_page: bool
) -> str:
    rows = [(run.name, each.step, each.message) for run, found in zip(runs, findings, strict=True) for each in found]
    return _render(
        "runs.html",
        path=path,
        whole_page=whole_page,
        summary=comparison.for_reading(table, runs),
        picture=overlay.draw(runs).as_base64(),
        findings=pd.DataFrame(rows, columns=["run", "step", "finding"]),
        sections={
            "Hyperparameters that all runs share": _pairs(comparison.shared_hparams(runs)),
            "Records": table[["name", "path"]],
        },
    )


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_gradkit.report"), autoescape=True, trim_blocks=True
    )
    environment.filters["cell"] = _cell
    page = environment.get_template(template).render(**values)
    return page.encode(errors="replace").decode()  # a path that is no UTF-8 holds letters that a notebook cannot send


def _pairs(values: Mapping[str, Any], first: str = "name", second: str = "value") -> pd.DataFrame:
    return pd.DataFrame(list(values.items()), columns=[first, second], dtype=object)


def _checks_not_run(run: RunData) -> dict[str, Any]:
    reasons = {}
    for details in run.incidents["details"][run.incidents["kind"] == CHECKS_NOT_RUN]:
        if isinstance(details.get("checks"), dict):
            reasons.update(details["checks"])
    return reasons


def _episode_table(episodes: list[Episode]) -> pd.DataFrame:
    """A flood of one kind must not hide the others."""
    frame = pd.DataFrame(
        [(episode.kind, episode.steps, episode.summary, episode.message) for episode in episodes],
        columns=["kind", "steps", "incidents", "what happened"],
    )
    rows_a_kind = max(_MOST_ROWS // max(frame["kind"].nunique(), 1), 5)
    return frame.groupby("kind").head(rows_a_kind).drop(columns="kind")


def _summary(run: RunData) -> pd.DataFrame:
    keys = set(run.metrics.columns) - {"step", "epoch", *matching(run.metrics, ".*/layer/.*")}
    rows = [
        (key, values.iloc[0], "NaN" if run.ends_with_nan(key) else values.iloc[-1], values.min(), values.max())
        for key in sorted(keys, key=lambda key: (key not in run.logged, key))
        if len(values := run.metrics[key].dropna())
    ]
    return pd.DataFrame(rows, columns=["key", "first", "last", "lowest", "highest"])


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{k}: ({_cell(v)})" if isinstance(v, dict) else f"{k}: {_cell(v)}" for k, v in value.items())
    if isinstance(value, list):
        more = f" and {len(value) - _MOST_ITEMS} more" if len(value) > _MOST_ITEMS else ""
        return ", ".join(map(_cell, value[:_MOST_ITEMS])) + more
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S} UTC"
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.4g}"
    return str(value)
