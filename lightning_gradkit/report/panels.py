"""Decides which keys share a panel, what it is called, and how each curve looks."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from ..core.warning import warn
from . import keys
from .comparison import Comparison
from .drawing import COLORS, Curve, Mark, Panel, labels
from .episodes import episodes_of
from .keys import GRAD, RATES, RETURNED, finite, matching, of_optimizer
from .run import Run

_MOST_PANELS = 40  # of one figure
_OUTLIER_FACTOR = 1000
_MOST_LINES = 8
_EFFECTIVE = " (effective)"
_PEAKS = re.compile(rf"loss/max|lr/max|{GRAD}norm_max")
_BY_OPTIMIZER = r"loss/opt\d+/mean"
_BALANCED = {"weight": "Loss weights", "norm": "Gradient norms of the losses", "cosine": "Cosines between the losses"}
_BY_LAYER = {
    GRAD: "Gradient norm by layer",
    r"update_ratio/(?:opt\d+/)?": "Update ratio by layer",
    "activation/rms/": "Activation RMS by layer",
    "activation/max/": "Largest activation by layer",
    "activation/inactive/": "Share of inactive units by layer",
    r"weight/(?:opt\d+/)?": "Weight norm by layer",
}
_HELD_OUT_COLORS = ["#e06c1b", "#d6404f", "#e69f00", "#b0784a"]
_GREY: dict[str, Any] = {"color": "#a4adb5", "linewidth": 0.6, "alpha": 0.6, "zorder": 1}
_INCIDENT_COLORS = {"nonfinite": "#d62728", "spike": "#e69f00", "new_level": "#17becf", "rollback": "#a05fc4"}
_OTHER_INCIDENT_COLORS = ["#a9746a", "#e377c2", "#9a9a1c", "#3a9e5a", "#5c8ad6"]

Groups = dict[str, list[str]]  # a title, and the keys under it


def main_groups(run: Run) -> Groups:
    """The loss and the norm, the user's other metrics with the validated ones first, and what the kit measured."""
    metrics = run.metrics
    own = keys.worth_drawing(run.logged)
    losses = [*matching(metrics, "loss/max"), *matching(metrics, "loss/mean"), *matching(metrics, _BY_OPTIMIZER)]
    losses += filter(keys.is_main_loss, own)
    groups = {"Loss": losses + [key for key in keys.validation_losses(run) if key not in run.logged]}
    for prefix in dict.fromkeys(key.rpartition("norm")[0] for key in matching(metrics, GRAD + "norm(_max)?")):
        title = f"Gradient norm{of_optimizer(prefix)}"
        if prefix + "norm_clipped" in metrics:
            title += ", before and after clipping"
        groups[title] = matching(metrics, prefix + "norm_max") + matching(metrics, prefix + "norm(_clipped)?")
    groups |= _own_groups(run, [key for key in own if key not in losses])
    for name, title in _BALANCED.items():
        groups[title] = matching(metrics, f"balance/(?:.+/)?{name}/.+")
    groups["Learning rate"] = matching(metrics, "lr/max") + matching(metrics, RATES)
    groups["Loss scale"] = matching(metrics, keys.LOSS_SCALE)
    groups["Step time and data wait, in seconds"] = matching(metrics, "speed/step_seconds|data/wait_seconds")
    places: dict[str, int] = {}  # so that all heatmaps list the layers in one order
    for prefix, title in _BY_LAYER.items():
        layers = matching(metrics, prefix + "layer/.+")
        groups[title] = sorted(layers, key=lambda key: places.setdefault(key.partition("layer/")[2], len(places)))
    return {title: names for title, names in groups.items() if names}


def _own_groups(run: Run, logged: list[str]) -> Groups:
    """Each quantity has its training and its validation side by side."""
    groups: Groups = {}
    for key in logged:
        groups.setdefault(keys.quantity(key), []).append(key)
    for key in matching(run.metrics, RETURNED):
        if key not in run.logged and not re.fullmatch(_BY_OPTIMIZER, key):
            groups.setdefault(keys.quantity(key.removeprefix("loss/").removesuffix("/mean")), []).append(key)
    return dict(sorted(groups.items(), key=lambda group: keys.VALIDATION not in map(run.logged.get, group[1])))


def other_groups(run: Run, main: Groups) -> Groups:
    """The kit's remaining keys, unless they never change."""
    taken = {"step", "epoch", *run.logged, *(key for names in main.values() for key in names)}
    return {key: [key] for key in run.metrics if key not in taken and run.metrics[key].nunique() > 1}


def chosen_groups(entries: str | Iterable[str], recorded: Sequence[str], titled: Groups) -> Groups:
    """A group for each entry: a key, a pattern such as ``val_*``, a family such as ``grad/layer``, or a title."""
    listed = [entries] if isinstance(entries, str) or not isinstance(entries, Iterable) else list(entries)
    if not listed or not all(isinstance(entry, str) for entry in listed):
        raise ValueError(f"keys takes names of metrics, such as ['val_loss', 'grad/norm'], got {entries!r}.")
    return {entry: _resolve(entry, recorded, titled) for entry in listed}


def _resolve(entry: str, recorded: Sequence[str], titled: Groups) -> list[str]:
    if forks := keys.forks_of(entry, recorded):
        return forks if len(forks) > 1 or entry not in recorded else [entry]
    if entry in recorded:
        return [entry]
    if entry in titled:
        return titled[entry]
    for pattern in (fnmatch.translate(entry), re.escape(entry.rstrip("/")) + "/.+"):
        if found := list(filter(re.compile(pattern, re.IGNORECASE | re.DOTALL).fullmatch, recorded)):
            return found
    plain = [key for key in recorded if "/layer/" not in key and key not in ("step", "epoch")]
    close = difflib.get_close_matches(entry, recorded)
    hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"There are: {', '.join(plain[:30])}."
    raise ValueError(f"No metric called {entry!r} was recorded. {hint}")


def panels_of(run: Run, groups: Groups) -> list[Panel]:
    """A heatmap for a group of layers. Any other takes as many panels as its lines need."""
    panels = []
    for title, names in groups.items():
        if title in _BY_LAYER.values() or (len(names) > 1 and all("/layer/" in key for key in names)):
            panels.append(Panel(title, layers=run.metrics[names]))
            continue
        starts = range(0, len(names), _MOST_LINES)
        for number, start in enumerate(starts, 1):
            shown = names[start : start + _MOST_LINES]
            panel = Panel(title if len(starts) == 1 else f"{title} ({number} of {len(starts)})", _curves(run, shown))
            panel.is_score = all(keys.best_is(run, key) == "max" for key in shown)
            panel.cuts_peaks = title == "Loss"
            panels.append(panel)
    return panels


def for_one_figure(panels: list[Panel], is_chosen: bool) -> list[Panel]:
    if len(panels) > _MOST_PANELS:
        limit = f"A figure holds {_MOST_PANELS} panels at most, and these metrics need {len(panels)}."
        if is_chosen:
            raise ValueError(limit)
        warn(f"{limit} Choose the others with plot(keys), or see the page of save_html.")
    return panels[:_MOST_PANELS]


def _curves(run: Run, names: list[str]) -> list[Curve]:
    colors = cycle(color for color in COLORS if color not in _HELD_OUT_COLORS)
    held_out_colors = cycle(_HELD_OUT_COLORS)
    curves = []
    for key in names:
        style: dict[str, Any]
        if _PEAKS.fullmatch(key) and len(names) > 1:
            style = {"color": "#8ca6b8", "linewidth": 0.8}
        elif run.logged.get(key, keys.TRAIN) != keys.TRAIN or key == keys.RETURNED_VALIDATION:
            style = {"color": next(held_out_colors), "linewidth": 1.6, "zorder": 4}
        elif key in run.logged and len(names) > 1 and (keys.is_step_fork(key) or "loss/mean" in names):
            # Single steps, beside their mean.
            style = {"color": next(colors), "linewidth": 0.8, "alpha": 0.5}
        else:
            style = {"color": next(colors), "linewidth": 1.2, "zorder": 3}
        curves.append(_curve(run, key, key, style)._replace(gaps=_incomparable(run.metrics, key)))
        if (effective := _effective_rate(run.metrics, key)) is not None:
            curves.append(Curve(key + _EFFECTIVE, effective, style | {"color": next(colors), "linestyle": "--"}))
    return curves


def _curve(run: Run, key: str, label: str, style: dict[str, Any]) -> Curve:
    return Curve(label, run.metrics[key].dropna(), style, run.logged_nans.get(key, []))


def _effective_rate(metrics: pd.DataFrame, key: str) -> pd.Series | None:
    """``lr/*`` is the schedule. After a rollback, or under UpdateLimit, the optimizer uses less."""
    if not re.fullmatch(RATES, key):
        return None
    limit = f"update_limit/{key.removeprefix('lr/').partition('group')[0]}lr_scale"
    # Each of the two gives the whole factor. Their windows may be longer than the rates'.
    scales = [scale for scale in (keys.RATE_SCALE, limit) if (finite(metrics, scale) != 1).any()]
    return (metrics[key] * metrics[scales].bfill().min(axis=1)).dropna() if scales else None


def _incomparable(metrics: pd.DataFrame, key: str) -> list[int]:
    """A skipped step counts in the mean norm, and not in that after clipping, which may then be the larger."""
    prefix = key.removesuffix("norm_clipped")
    if prefix == key or prefix + "skipped" not in metrics or prefix + "norm" not in metrics:
        return []
    return metrics.index[(metrics[key] > metrics[prefix + "norm"] * (1 + 1e-6)) & np.isfinite(metrics[key])].tolist()


def marks_of(run: Run) -> list[Mark]:
    """The episodes of each kind, and the resumes."""
    spans: dict[str, list[tuple[int, int]]] = {}
    for episode in episodes_of(run.incidents):
        spans.setdefault(episode.kind, []).append((episode.first, episode.last))
    others = cycle(_OTHER_INCIDENT_COLORS)
    marks = [
        Mark(f"{kind} ({len(each)})", _INCIDENT_COLORS.get(kind) or next(others), each) for kind, each in spans.items()
    ]
    if resumes := run.attempts["first_step"].iloc[1:].dropna().tolist():
        marks.append(Mark("resumed", "#808890", [(step, step) for step in resumes]))
    return marks


def overlays(comparison: Comparison, names: Sequence[str]) -> tuple[list[Panel], list[Mark]]:
    """A panel for each key with a curve for each run, and the legend. Only the ten best runs get a colour."""
    runs = comparison.runs
    short_names = labels(run.name for run in runs)
    texts = {run: comparison.label(run, name) for run, name in zip(runs, short_names, strict=True)}
    colors = dict(zip(comparison.ranking, COLORS, strict=False))
    legend = [Mark(texts[run] + " (diverged)" * run.diverged, color) for run, color in colors.items()]
    if len(runs) > len(colors):
        legend.append(Mark(f"{len(runs) - len(colors)} other runs", _GREY["color"]))
    styles = {run: {"color": color, "linewidth": 1.3} for run, color in colors.items()}
    panels = []
    for key in names:
        curves = [_curve(run, key, texts[run], styles.get(run, _GREY)) for run in runs if key in run.metrics]
        is_score = any(keys.best_is(run, key) == "max" for run in runs)
        # A sweep's rates span decades on purpose.
        panels.append(Panel(key, curves if key.startswith("lr/") else _without_outliers(curves), is_score=is_score))
    return panels, legend


def _without_outliers(curves: list[Curve]) -> list[Curve]:
    """One run that blew up would flatten the curves of all the others."""
    peaks = [np.abs(curve.values[np.isfinite(curve.values)].to_numpy()).max(initial=0) for curve in curves]
    ordered = sorted(peak for peak in peaks if peak > 0)
    limit = _OUTLIER_FACTOR * ordered[len(ordered) // 4] if ordered else 0
    return [curve._replace(sets_scale=peak <= limit) for curve, peak in zip(curves, peaks, strict=True)]
