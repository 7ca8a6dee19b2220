"""The figure of many runs: a panel for each key, with a curve for each run."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from . import canvas, names
from .canvas import ReportFigure
from .columns import GRAD, RATES, finite, matching, validation_losses
from .comparison import differing_hparams
from .data import RunData
from .panels import MOST_PANELS, chosen_panels

_MOST_OWN_KEYS = 6
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#8c6d31", "#111111", "#bcbd22"]
_GREY: dict[str, Any] = {"color": "#c3cbd1", "linewidth": 0.7, "zorder": 1}
_LEGEND_COLUMNS = 3
_LABEL_LENGTH = 60
_PANEL_INCHES = 2.0
_LEGEND_ROW_INCHES = 0.16
_DIVERGED_FACTOR = 1000


def draw(runs: Sequence[RunData], keys: str | Iterable[str] | None = None) -> ReportFigure:
    keys = _default_keys(runs) if keys is None else _chosen_keys(runs, keys)
    colored, grey_label = _highlighted(runs)
    styles: list[dict[str, Any]] = [_GREY] * len(runs)
    for place, color in zip(colored, _COLORS, strict=False):
        styles[place] = {"color": color, "linewidth": 1.3, "zorder": 2}
    legend_rows = len(colored) // _LEGEND_COLUMNS + 1
    figure, axes = canvas.stacked([_PANEL_INCHES] * len(keys), 0.7 + legend_rows * _LEGEND_ROW_INCHES)
    labels = _labels(runs)
    for ax, key in zip(axes, keys, strict=False):
        lines = [
            canvas.curve(ax, finite(run.metrics, key), label=label, **style)
            for run, label, style in zip(runs, labels, styles, strict=True)
            if key in run.metrics
        ]
        diverged = [] if key.startswith("lr/") else _diverged(lines)  # a sweep's rates span decades on purpose
        _fit_scale_without(ax, lines, diverged)
        canvas.set_title(ax, f"{key} ({len(diverged)} off the scale)" if diverged else key)
    handles = [Line2D([], [], **styles[place]) for place in colored]
    texts = [labels[place] for place in colored]
    if grey_label:
        handles.append(Line2D([], [], color=_GREY["color"]))
        texts.append(grey_label)
    canvas.legend(figure, handles, texts, loc="outside upper center", ncols=_LEGEND_COLUMNS)
    return figure


def _diverged(lines: Sequence[Line2D]) -> list[Line2D]:
    """One run that blew up would flatten the curves of all the others."""
    peaks = {line: np.abs(line.get_ydata()).max(initial=0) for line in lines}
    ordered = sorted(peak for peak in peaks.values() if peak > 0)
    return [line for line in lines if ordered and peaks[line] > _DIVERGED_FACTOR * ordered[len(ordered) // 4]]


def _fit_scale_without(ax: Axes, lines: Sequence[Line2D], diverged: Sequence[Line2D]) -> None:
    for line in diverged:
        line.set_visible(False)
    ax.relim(visible_only=True)
    canvas.fit_scale(ax, [line for line in lines if line.get_visible()])
    if diverged:
        ax.autoscale_view(scalex=False)
        ax.set_autoscaley_on(False)
        for line in diverged:
            line.set_visible(True)
        ax.relim()


def _default_keys(runs: Sequence[RunData]) -> list[str]:
    """The losses, the user's metrics with the validated ones first, the gradient norm and the rate."""
    losses = [key for run in runs for key in matching(run.metrics, "loss/mean") + validation_losses(run)]
    stages = {key: run.logged[key] for run in runs for key in names.worth_drawing(run.logged)}
    repeats_mean = [key for key in stages if "loss/mean" in losses and names.is_main_loss(key)]
    own = [key for key in stages if key not in losses and key not in repeats_mean and stages[key] in names.STAGES[:2]]
    own.sort(key=lambda key: stages[key] == names.TRAIN)
    norms = [key for run in runs for key in matching(run.metrics, GRAD + "norm")]
    rates = [key for run in runs for key in matching(run.metrics, RATES)[:1]]
    return list(dict.fromkeys(losses + own[:_MOST_OWN_KEYS] + norms + rates))[:MOST_PANELS]


def _chosen_keys(runs: Sequence[RunData], entries: str | Iterable[str]) -> list[str]:
    recorded = list(dict.fromkeys(key for run in runs for key in run.metrics.columns.tolist()))
    keys = []
    for panel in chosen_panels(entries, recorded):
        keys += [panel.title] if panel.title in recorded else panel.keys
    if len(keys) > MOST_PANELS:
        raise ValueError(f"A figure holds {MOST_PANELS} panels at most, and these keys match {len(keys)} metrics.")
    return keys


def _highlighted(runs: Sequence[RunData]) -> tuple[list[int], str | None]:
    """The places of the runs that get a colour, and a label for the others. Ten colours can be told apart."""
    places = list(range(len(runs)))
    if len(runs) <= len(_COLORS):
        return places, None
    others = f"{len(runs) - len(_COLORS)} runs"
    key = next((key for run in runs for key in validation_losses(run)), "loss/mean")
    last = {
        place: values.iloc[-1]
        for place, run in enumerate(runs)
        if len(values := finite(run.metrics, key)) and not run.ends_with_nan(key)
    }
    if len(last) < len(_COLORS):
        return places[-len(_COLORS) :], f"{others} that began earlier"
    return sorted(last, key=last.__getitem__)[: len(_COLORS)], f"{others} whose {names.printable(key)} ends higher"


def _labels(runs: Sequence[RunData]) -> list[str]:
    """Each run's name, and as many of the differing hyperparameters as fit, unless the name gives them."""
    labels = []
    for label, hparams in zip(names.labels(run.name for run in runs), differing_hparams(runs), strict=True):
        settings = ""
        for name, value in hparams.items():
            shown = f"{value:g}" if isinstance(value, float) else str(value)
            longer = f"{settings}, {name}={shown}"
            if len(label + longer) <= _LABEL_LENGTH and f"={shown}" not in label:
                settings = longer
        labels.append(label + names.printable(settings))
    return labels
