"""The reports as HTML: for a file, a notebook cell and the live view."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import pandas as pd

from . import drawing, keys, panels
from .comparison import Comparison, checks_of, flattened, setting_column
from .drawing import Mark, Panel
from .episodes import CHECKS_NOT_RUN, episodes_of
from .run import Run

_MOST_PICTURES = 100
_MOST_ROWS = 100
_MOST_LEADING_SETTINGS = 3


def render_run(run: Run, whole_page: bool) -> str:
    main = panels.main_groups(run)
    drawn = panels.panels_of(run, main)
    marks = panels.marks_of(run)
    rows = [(each.kind, each.steps, each.summary, each.message) for each in episodes_of(run.incidents)]
    episodes = pd.DataFrame(rows, columns=["kind", "steps", "incidents", "what happened"])
    # Heatmaps first, so that a flood of metrics does not push them out.
    pictures = _pictures(sorted(drawn, key=lambda panel: panel.layers is None)[:_MOST_PICTURES], marks, [run])
    return _render(
        "run.html",
        whole_page=whole_page,
        run=run,
        ending=ending(run),
        marks=marks,
        pictures=[picture for picture in pictures if picture.curves],
        heatmaps=[picture for picture in pictures if not picture.curves],
        others=_pictures(panels.panels_of(run, panels.other_groups(run, main))[:_MOST_PICTURES], marks, [run]),
        undrawn=len(drawn) - len(pictures),
        spikes=run.spikes.loc[run.spikes["grad_norm"].fillna(0).nlargest(_MOST_ROWS).index].sort_index(),
        # A flood of one kind must not hide the others.
        episodes=episodes.groupby("kind").head(_MOST_ROWS // 4).drop(columns="kind"),
        episode_count=len(episodes),
        sections={
            "Checks that could not run": _pairs(_checks_not_run(run), "check", "reason"),
            "Hyperparameters": _pairs(flattened(run.hparams)),
            "Metrics": _metrics(run),
            "Ranks": run.ranks.reset_index(),
            "Attempts": run.attempts,
            "Job": _pairs(run.job),
        },
    )


def render_live(run: Run, most_pictures: int) -> str:
    """The findings, the first panels of the report, and every metric's value."""
    drawn = [panel for panel in panels.panels_of(run, panels.main_groups(run)) if panel.curves]
    marks = panels.marks_of(run)
    pictures = _pictures(drawn[:most_pictures], marks, [run])
    return _render("run.html", is_live=True, run=run, marks=marks, pictures=pictures, metrics=_metrics(run))


def render_runs(comparison: Comparison, path: str, unreadable: Sequence[str], whole_page: bool) -> str:
    runs = comparison.runs
    names = comparison.default_keys()
    drawn, legend = panels.overlays(comparison, names[:_MOST_PICTURES])
    leading, rest = ranked_tables(comparison)
    return _render(
        "runs.html",
        whole_page=whole_page,
        path=path,
        runs=comparison.ranking,
        answer=answer(comparison),
        unreadable=unreadable,
        leading=leading,
        marks=legend,
        pictures=[picture._replace(curves=[]) for picture in _pictures(drawn, [], runs)],
        undrawn=len(names) - len(drawn),
        sections={
            "All settings that differ, and each metric's last value": rest,
            "Settings that all runs share": _pairs(comparison.shared),
            "Records": pd.DataFrame([(run.name, run.path) for run in runs], columns=["name", "path"], dtype=object),
        },
    )


def ending(run: Run) -> str:
    """The status, with what would make it misleading alone."""
    status = "still running, or killed," if run.status == "unfinished" else run.status.removesuffix(" unsaved")
    flaws = ["it diverged"] * run.diverged + ["saves failed"] * bool((run.incidents["kind"] == "save_failed").any())
    plain = f"{status} at step {run.steps}"
    return f"{plain}, {'but' if status == 'finished' else 'and'} {' and '.join(flaws)}" if flaws else plain


def answer(comparison: Comparison) -> tuple[str, str]:
    """The best run as a headline, and a sentence on what sets it apart."""
    run = comparison.ranking[0]
    key = comparison.metric
    best = key and comparison.best(run, key)
    if not key or not best:
        return "No run can be called best", "None has recorded a loss or a score."
    if not comparison.is_contender(run):
        return "No run can be called best", f"Each has diverged, or has no last value of {key}."
    extreme = "lowest" if comparison.mode == "min" else "highest"
    headline = f"Best run: {run.name}, with the {extreme} {key}: {_cell(best.value)} at step {best.step}"
    settings = ", ".join(f"{name} = {value}" for name, value in comparison.settings[run].items())
    apart = f"Its settings: {settings}." if settings else "No recorded setting sets it apart."
    return headline, f"Its last value is {_cell(run.last_value(key))}. {apart}"


def ranked_tables(comparison: Comparison) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Best run first: a narrow table of what matters most, and one of everything."""
    leading = []
    rest = []
    for run in comparison.ranking:
        given = comparison.settings[run]
        settings = {setting_column(name): str(given.get(name, "")) for name in comparison.setting_names}
        last = {f"{key}, last": _last(run, key) for key in comparison.distinct_metrics}
        row: dict[str, Any] = {"name": run.name, "status": "diverged" if run.diverged else run.status}
        if key := comparison.metric:
            best = comparison.best(run, key)
            row[f"best {key}"] = f"{_cell(best.value)} at step {best.step}" if best else ""
            row[f"{key}, last"] = last[f"{key}, last"]
        row |= dict(list(settings.items())[:_MOST_LEADING_SETTINGS])
        leading.append(row | {"steps": run.steps, "findings": checks_of(run)})
        rest.append({"name": run.name} | settings | last)
    return pd.DataFrame(leading, dtype=object), pd.DataFrame(rest, dtype=object)


def _last(run: Run, key: str) -> str:
    return "NaN" if run.ends_with_nan(key) else _cell(run.last_value(key))


def _pictures(drawn: Sequence[Panel], marks: Sequence[Mark], runs: Sequence[Run]) -> list[drawing.Picture]:
    first = min((run.metrics.index[0] for run in runs if len(run.metrics)), default=0)
    starts = [step for run in runs for step in run.attempts["first_step"].dropna()]
    steps = (min([first, *starts]), max(first, *(run.steps for run in runs)))
    return [drawing.picture(panel, marks, steps) for panel in drawn]


def _pairs(values: Mapping[str, Any], first: str = "name", second: str = "value") -> pd.DataFrame:
    """As objects: pandas' own strings refuse a path that is no UTF-8."""
    return pd.DataFrame([(name, str(value)) for name, value in values.items()], columns=[first, second], dtype=object)


def _checks_not_run(run: Run) -> dict[str, Any]:
    reasons = {}
    for details in run.incidents["details"][run.incidents["kind"] == CHECKS_NOT_RUN]:
        if isinstance(details.get("checks"), dict):
            reasons.update(details["checks"])
    return reasons


def _metrics(run: Run) -> pd.DataFrame:
    """The validated ones first, then the user's others, then the kit's."""
    names = [key for key in run.metrics if key in run.logged or not (key in ("step", "epoch") or "/layer/" in key)]
    names.sort(key=lambda key: (run.logged.get(key) != keys.VALIDATION, key not in run.logged, key))
    series = {key: run.metrics[key].dropna() for key in names}
    rows = [(key, _last(run, key), next(iter(each), None), each.min(), each.max()) for key, each in series.items()]
    return pd.DataFrame(rows, columns=["key", "last", "first", "lowest", "highest"])


def _cell(value: Any) -> str:
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S} UTC"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(value)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("lightning_gradkit.report"), autoescape=True, trim_blocks=True
)
_TEMPLATES.filters["cell"] = _cell


def _render(template: str, **values: Any) -> str:
    page = _TEMPLATES.get_template(template).render(**values)
    return page.encode(errors="replace").decode()  # a path that is no UTF-8 holds letters that a notebook cannot send
