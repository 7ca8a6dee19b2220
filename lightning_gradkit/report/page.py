"""The report as HTML, for a file or a notebook cell."""

import base64
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd

from .columns import matching
from .plots import draw

if TYPE_CHECKING:
    from .run import Run

_MOST_ROWS = 100
_MOST_ITEMS = 3
_STATUS_WORDS = {"unfinished": "still running, or killed"}


def render(run: "Run", whole_page: bool) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_gradkit.report", "."), autoescape=True, trim_blocks=True
    )
    environment.filters["cell"] = _cell
    return environment.get_template("page.html").render(
        run=run,
        whole_page=whole_page,
        status=_STATUS_WORDS.get(run.status, run.status),
        findings=run.diagnose().splitlines(),
        picture=base64.b64encode(draw(run)._repr_png_()).decode(),
        incidents=_first_of_each_kind(run.incidents).drop(columns="time"),
        summary=_summary(run.metrics),
        ranks=run.ranks.reset_index(),
        job=pd.DataFrame(list(run.job.items()), columns=["name", "value"]),
    )


def _first_of_each_kind(incidents: pd.DataFrame) -> pd.DataFrame:
    """A flood of one kind must not hide the others."""
    return incidents.groupby("kind").head(max(_MOST_ROWS // max(incidents["kind"].nunique(), 1), 5))


def _summary(metrics: pd.DataFrame) -> pd.DataFrame:
    keys = sorted(set(metrics.columns) - {"step", "epoch", *matching(metrics, ".*layer/.*")})
    rows = [
        (key, values.iloc[0], values.iloc[-1], values.min(), values.max())
        for key in keys
        if len(values := metrics[key].dropna())
    ]
    return pd.DataFrame(rows, columns=["key", "first", "last", "lowest", "highest"])


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{k}: ({_cell(v)})" if isinstance(v, dict) else f"{k}: {_cell(v)}" for k, v in value.items())
    if isinstance(value, list):
        more = f" and {len(value) - _MOST_ITEMS} more" if len(value) > _MOST_ITEMS else ""
        return ", ".join(map(_cell, value[:_MOST_ITEMS])) + more
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S} UTC"
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.4g}"
    return str(value)
