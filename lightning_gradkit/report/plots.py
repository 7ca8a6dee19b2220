"""The report's figure: panels on one step axis."""

import io
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from .columns import GRAD, LAYERS, LOSS_SCALE, LOSS_WEIGHTS, RATE_SCALE, RATES, finite, layer_name, matching

if TYPE_CHECKING:
    from .run import Run

_BINS = 500  # each is wider than a pixel, so the extremes that it keeps are seen
_MOST_LINES = 8
_MOST_LAYER_LABELS = 48
_LARGEST = 1e100  # matplotlib's ticks overflow near the end of float64
_LINE_COLORS = ["#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#6a51a3", "#444444", "#bcbd22"]
_INCIDENT_COLORS = {
    "nonfinite": "#d62728",
    "spike": "#e69f00",
    "new_level": "#17becf",
    "trial": "#c2a5cf",
    "rollback": "#7b3294",
    "lr_change": "#8c564b",
    "stall": "#000000",
}
_OTHER_INCIDENT_COLORS = ["#e377c2", "#7f7f00", "#1b7837", "#08306b"]


class ReportFigure(Figure):
    """A notebook shows it whether or not pyplot has set up a backend."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=self.dpi)
        return buffer.getvalue()


@dataclass
class _Panel:
    title: str
    keys: list[str]
    peaks: list[str]  # drawn faintly, behind the means


def draw(run: "Run") -> ReportFigure:
    metrics = _with_effective_rates(run.metrics)
    top, bottom = _panels(metrics)
    layers = matching(metrics, LAYERS)
    heights = [1.7] * len(top)
    if layers:
        heights.append(max(1.4, 0.14 * min(len(layers), _MOST_LAYER_LABELS) + 0.4))
    heights += [1.3] * len(bottom)
    heights = heights or [1.7]
    figure = ReportFigure(figsize=(12, sum(heights) + 0.9), dpi=110, layout="constrained", facecolor="white")
    axes = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    line_axes = list(axes)
    if layers:
        _heatmap(line_axes.pop(len(top)), metrics[layers])
    for ax, panel in zip(line_axes, top + bottom, strict=False):
        _lines(ax, metrics, panel)
    if not (top or bottom or layers):
        axes[0].set_yticks([])
        axes[0].text(0.5, 0.5, "No metrics to draw", ha="center", transform=axes[0].transAxes)
    _mark_events(figure, line_axes or axes, run)
    for ax in axes:
        ax.tick_params(which="both", labelsize=8)
        ax.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("step")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure


def _with_effective_rates(metrics: pd.DataFrame) -> pd.DataFrame:
    """``lr/*`` is the schedule. After a rollback the optimizer uses less."""
    if (finite(metrics, RATE_SCALE) == 1).all():
        return metrics
    columns: dict[str, pd.Series] = {}
    scale = metrics[RATE_SCALE].bfill()  # its window may be longer than the rates'
    for key in matching(metrics, RATES):
        columns |= {key: metrics[key], f"{key} (effective)": metrics[key] * scale}
    return pd.concat([metrics.drop(columns=matching(metrics, RATES)), pd.DataFrame(columns)], axis=1)


def _panels(metrics: pd.DataFrame) -> tuple[list[_Panel], list[_Panel]]:
    """Those above the heatmap and those below it, where recorded."""

    def panel(title: str, keys: str, peaks: str = "") -> list[_Panel]:
        found = matching(metrics, keys)
        return [_Panel(title, found, matching(metrics, peaks))] if found else []

    top = panel("Loss", "loss/(mean|validation)", "loss/max")
    for prefix in dict.fromkeys(key.rpartition("norm")[0] for key in matching(metrics, GRAD + "norm(_max)?")):
        top += panel("Gradient norm, before and after clipping", prefix + "norm(_clipped)?", prefix + "norm_max")
    top += panel("Learning rate", RATES + r"( \(effective\))?", "lr/max")
    bottom = panel("Loss weights", LOSS_WEIGHTS) + panel("Loss scale", LOSS_SCALE)
    bottom += panel("Step time and data wait, in seconds", "speed/step_seconds|data/wait_seconds")
    return top, bottom


def _lines(ax: Axes, metrics: pd.DataFrame, panel: _Panel) -> None:
    keys = panel.keys[:_MOST_LINES]
    styles: dict[str, dict[str, Any]] = {key: {"color": "#9db4c4", "linewidth": 0.9} for key in panel.peaks}
    styles |= {key: {"color": color, "linewidth": 1.2} for key, color in zip(keys, _LINE_COLORS, strict=False)}
    handles: list[Artist] = []
    drawn = []
    for key, style in styles.items():
        values = _extremes(finite(metrics, key)).clip(-_LARGEST, _LARGEST)
        marker = "o" if len(values) <= 25 else ""
        style["linestyle"] = "--" if key.endswith("(effective)") else "-"
        handles += ax.plot(values.index, values.to_numpy(), marker=marker, markersize=3, label=key, **style)
        drawn.append(values.to_numpy())
        if len(infinite := metrics.index[np.isposinf(metrics[key])]):
            top_edge: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(infinite, np.ones(len(infinite)), "^", color=style["color"], markersize=4, **top_edge)
    everything = np.concatenate(drawn)
    positive = everything[everything > 0]
    # Zeros, such as a warm-up's first rate, run off the bottom of a logarithmic axis.
    if len(positive) and everything.min() >= 0 and positive.max() > 20 * positive.min():
        ax.set_yscale("log")
        # A schedule's last steps near zero would flatten all the rest.
        floor = min(np.percentile(part[part > 0], 10) for part in drawn if (part > 0).any()) / 30
        if positive.min() < floor:
            ax.set_ylim(floor, positive.max() * 1.5)
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    hidden = f" (the first {len(keys)} of {len(panel.keys)})" if len(keys) < len(panel.keys) else ""
    ax.set_title(panel.title + hidden, loc="left", fontsize=10, fontweight="bold")
    ax.grid(alpha=0.2)
    _legend(ax, handles, list(styles), loc="upper left", bbox_to_anchor=(1.005, 1.05))


def _extremes(values: pd.Series) -> pd.Series:
    """Of a long series, the lowest and highest point of each bin. Averaging or striding would lose spikes."""
    if len(values) <= 8 * _BINS:
        return values
    bins = values.groupby(np.arange(len(values)) * (4 * _BINS) // len(values))
    return values.loc[np.unique([*bins.idxmin(), *bins.idxmax(), *values.index[[0, -1]]])]


def _heatmap(ax: Axes, norms: pd.DataFrame) -> None:
    norms = norms.dropna(how="all")
    steps = norms.index.to_numpy()
    start = max(steps[0] - (steps[1] - steps[0] if len(steps) > 1 else 1), -1)
    width = max((steps[-1] - start) / _BINS, 1)
    bins = np.ceil((steps - start) / width)
    cells = norms.groupby(bins).max().to_numpy(dtype=float).T
    edges = np.concatenate([[start], start + np.unique(bins) * width])
    positive = cells[np.isfinite(cells) & (cells > 0)].clip(1 / _LARGEST, _LARGEST)
    high = positive.max() if len(positive) else 1.0
    # One dead layer must not take all the contrast from the others.
    low = min(max(positive.min(), np.median(positive) / 1e6), high / 10) if len(positive) else 0.1
    mesh = ax.pcolormesh(
        edges,
        np.arange(len(cells) + 1),
        np.ma.masked_invalid(cells.clip(low / 2, high)),
        norm=LogNorm(low, high),
        cmap=colormaps["viridis"].with_extremes(under="black", bad="#e8e8e8"),
        rasterized=True,
    )
    labelled = np.arange(0, len(cells), -(-len(cells) // _MOST_LAYER_LABELS))
    names = [_label(layer_name(key)) for key in norms.columns[labelled]]
    ax.set_yticks(labelled + 0.5, names, parse_math=False, usetex=False)
    ax.invert_yaxis()
    ax.set_title("Gradient norm by layer", loc="left", fontsize=10, fontweight="bold")
    bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.015, 0, 0.015, 1)), extend="min")
    bar.ax.tick_params(which="both", labelsize=8)


def _mark_events(figure: Figure, axes: list[Axes], run: "Run") -> None:
    others = cycle(_OTHER_INCIDENT_COLORS)
    events = [
        (f"{kind} ({len(steps)})", steps.to_numpy(), _INCIDENT_COLORS.get(kind) or next(others), "solid")
        for kind, steps in run.incidents.groupby("kind")["step"]
    ]
    if len(resumes := run.attempts["first_step"].iloc[1:].dropna()):
        events.append(("resumed", resumes.to_numpy(dtype=int), "#555555", "dashed"))
    handles: list[Artist] = []
    for _, steps, color, linestyle in events:
        steps = steps[np.unique(steps * (2 * _BINS) // (steps.max() + 1), return_index=True)[1]]
        style: dict[str, Any] = {"colors": color, "linestyles": linestyle, "linewidths": 1, "alpha": 0.55, "zorder": 1}
        for ax in axes:
            marks = ax.vlines(steps, 0, 1, transform=ax.get_xaxis_transform(), **style)
        handles.append(marks)
    if handles:
        _legend(figure, handles, [event[0] for event in events], loc="outside upper center", ncols=8)


def _legend(owner: Axes | Figure, handles: list[Artist], labels: list[str], **place: Any) -> None:
    legend = owner.legend(handles, ["-"] * len(labels), frameon=False, fontsize=8, labelspacing=0.25, **place)
    # Set afterwards, because matplotlib drops labels that start with "_" and reads "$" as mathematics.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=_label(label), parse_math=False, usetex=False)


def _label(name: str) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return text if len(text) <= 44 else f"{text[:16]}…{text[-27:]}"
