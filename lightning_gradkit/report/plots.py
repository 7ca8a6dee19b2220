"""The figure of one run."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from . import canvas, names
from .canvas import BINS, LARGEST, ReportFigure
from .columns import RATE_SCALE, RATES, RETURNED_VALIDATION, finite, layer_name, matching
from .data import RunData
from .episodes import COLORS, Episode, episodes_of
from .panels import EFFECTIVE, Panel, chosen_panels, default_panels

_MOST_LINES = 8
_MOST_LAYER_LABELS = 48
_FAINT = {"color": "#9db4c4", "linewidth": 0.9}
_HELD_OUT_COLORS = ["#d55e00", "#a50f15", "#e69f00", "#7f3b08"]
_OTHER_INCIDENT_COLORS = ["#e377c2", "#7f7f00", "#1b7837", "#08306b"]


def draw(run: RunData, keys: str | Iterable[str] | None = None) -> ReportFigure:
    panels = default_panels(run) if keys is None else chosen_panels(keys, run.metrics.columns.tolist())
    figure, axes = canvas.stacked([_height(panel) for panel in panels])
    line_axes = []
    for ax, panel in zip(axes, panels, strict=False):
        if panel.by_layer:
            _heatmap(ax, run.metrics[panel.keys], panel.title)
        else:
            _lines(ax, run, panel)
            line_axes.append(ax)
    _mark_events(figure, line_axes or axes, run)
    return figure


def _height(panel: Panel) -> float:
    return max(1.4, 0.14 * min(len(panel.keys), _MOST_LAYER_LABELS) + 0.4) if panel.by_layer else panel.height


def _with_effective_rates(metrics: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """``lr/*`` is the schedule. After a rollback, or under UpdateLimit, the optimizer uses less."""
    columns = {}
    rates = matching(metrics, RATES)
    for key in keys:
        columns[key] = metrics[key]
        if key not in rates:
            continue
        limit = f"update_limit/{key.removeprefix('lr/').partition('group')[0]}lr_scale"
        # Each of the two gives the whole factor. Their windows may be longer than the rates'.
        if scales := [scale for scale in (RATE_SCALE, limit) if (finite(metrics, scale) != 1).any()]:
            columns[key + EFFECTIVE] = metrics[key] * metrics[scales].bfill().min(axis=1)
    return pd.DataFrame(columns)


def _lines(ax: Axes, run: RunData, panel: Panel) -> None:
    table = _with_effective_rates(run.metrics, panel.peaks + panel.keys)
    keys = [key for key in table if key not in panel.peaks]
    shown = panel.peaks + keys[:_MOST_LINES]
    colors = iter(canvas.LINE_COLORS)
    held_out_colors = cycle(_HELD_OUT_COLORS)
    lines = []
    for key in shown:
        style: dict[str, Any] = {"label": key, "linestyle": "--" if key.endswith(EFFECTIVE) else "-"}
        if key in panel.peaks:
            style |= _FAINT
        elif run.logged.get(key, names.TRAIN) != names.TRAIN or key == RETURNED_VALIDATION:
            style |= {"color": next(held_out_colors), "linewidth": 1.6, "zorder": 4}
        elif key in run.logged and _has_smoother_twin(key, keys):
            style |= {"color": next(colors), "linewidth": 0.8, "alpha": 0.45}
        else:
            style |= {"color": next(colors), "linewidth": 1.2, "zorder": 3}
        lines.append(canvas.curve(ax, finite(table, key), _incomparable(run.metrics, key), **style))
        _mark_at_top(ax, table.index[np.isposinf(table[key])], "^", style["color"])
        _mark_at_top(ax, run.logged_nans.get(key, []), "x", style["color"])
    canvas.fit_scale(ax, lines)
    title = panel.title
    if len(keys) > _MOST_LINES:
        title += f" (the first {_MOST_LINES} of {len(keys)})"
    if panel.cuts_peaks and (peak := canvas.cut_peaks(ax, lines)):
        title += f", with peaks up to {peak:.3g} off the scale"
    canvas.set_title(ax, title)
    canvas.legend_beside(ax, lines, names.labels(shown))


def _has_smoother_twin(key: str, keys: list[str]) -> bool:
    """Whether the panel also has a mean of these single steps."""
    if names.is_step_fork(key):
        return len(keys) > 1
    return "loss/mean" in keys and names.unforked(key) is None


def _incomparable(metrics: pd.DataFrame, key: str) -> Any:
    """A skipped step counts in the mean norm, and not in that after clipping, which may then be the larger."""
    prefix = key.removesuffix("norm_clipped")
    if prefix == key or prefix + "skipped" not in metrics or prefix + "norm" not in metrics:
        return []
    return metrics.index[(metrics[key] > metrics[prefix + "norm"] * (1 + 1e-6)) & np.isfinite(metrics[key])]


def _mark_at_top(ax: Axes, steps: Any, marker: str, color: str) -> None:
    if len(steps):
        edge: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        ax.plot(steps, np.ones(len(steps)), marker, color=color, markersize=4, **edge)


def _heatmap(ax: Axes, table: pd.DataFrame, title: str) -> None:
    canvas.set_title(ax, title)
    table = table.dropna(how="all")
    if table.empty:
        return
    steps = table.index.to_numpy()
    start = max(steps[0] - (steps[1] - steps[0] if len(steps) > 1 else 1), -1)
    width = max((steps[-1] - start) / BINS, 1)
    bins = np.ceil((steps - start) / width)
    cells = table.groupby(bins).max().to_numpy(dtype=float).T
    edges = np.concatenate([[start], start + np.unique(bins) * width])
    is_share = all(key.startswith("activation/inactive/") for key in table)
    low, high = (0.0, 1.0) if is_share else _color_range(cells)
    mesh = ax.pcolormesh(
        edges,
        np.arange(len(cells) + 1),
        np.ma.masked_invalid(cells.clip(low / 2, high)),
        norm=Normalize(low, high) if is_share else LogNorm(low, high),
        cmap=colormaps["viridis"].with_extremes(under="black", bad="#e8e8e8"),
        rasterized=True,
    )
    one_family = len({key.partition("layer/")[0].split("/opt")[0] for key in table}) == 1
    labels = names.labels(layer_name(key) if one_family else key for key in table)
    labelled = np.arange(0, len(cells), -(-len(cells) // _MOST_LAYER_LABELS))
    ax.set_yticks(labelled + 0.5, [labels[place] for place in labelled], **canvas.PLAIN_TEXT)
    ax.invert_yaxis()
    mesh.sticky_edges.x.clear()  # or the other panels would lose half of their last marker
    bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.015, 0, 0.015, 1)), extend="neither" if is_share else "min")
    bar.ax.tick_params(labelsize=8)
    if not is_share and high < 100 * low:
        bar.set_ticks(LogLocator(subs=(1, 3)))
        bar.ax.yaxis.set_major_formatter("{x:g}")
    bar.ax.yaxis.set_minor_formatter(NullFormatter())


def _color_range(cells: np.ndarray) -> tuple[float, float]:
    positive = cells[np.isfinite(cells) & (cells > 0)].clip(1 / LARGEST, LARGEST)
    if not len(positive):
        return 0.1, 1.0
    # One dead layer must not take all the contrast from the others.
    return min(max(positive.min(), np.median(positive) / 1e6), positive.max() / 10), positive.max()


def _mark_events(figure: Figure, axes: list[Axes], run: RunData) -> None:
    """A line for an episode of one step, and a band for a longer one."""
    by_kind: dict[str, list[Episode]] = {}
    for episode in episodes_of(run):
        by_kind.setdefault(episode.kind, []).append(episode)
    others = cycle(_OTHER_INCIDENT_COLORS)
    handles: dict[str, Artist] = {}
    for kind, episodes in by_kind.items():
        color = COLORS.get(kind) or next(others)
        steps = [episode.first for episode in episodes if episode.first == episode.last]
        spans = [(episode.first, episode.last - episode.first) for episode in episodes if episode.first < episode.last]
        label = f"{kind} ({len(episodes)})"
        for ax in axes:
            if steps:
                handles[label] = _vertical_lines(ax, np.array(steps), color, "solid")
            if spans:
                style: dict[str, Any] = {"color": color, "alpha": 0.3, "linewidth": 1, "zorder": 1}
                handles[label] = ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), **style)
    if len(resumes := run.attempts["first_step"].iloc[1:].dropna()):
        for ax in axes:
            handles["resumed"] = _vertical_lines(ax, resumes.to_numpy(dtype=int), "#555555", "dashed")
    if handles:
        canvas.legend(figure, list(handles.values()), names.labels(handles), loc="outside upper center", ncols=8)


def _vertical_lines(ax: Axes, steps: np.ndarray, color: str, linestyle: str) -> Artist:
    steps = steps[np.unique(steps * (2 * BINS) // (steps.max() + 1), return_index=True)[1]]
    style: dict[str, Any] = {"colors": color, "linestyles": linestyle, "linewidths": 1, "alpha": 0.55, "zorder": 1}
    return ax.vlines(steps, 0, 1, transform=ax.get_xaxis_transform(), **style)
