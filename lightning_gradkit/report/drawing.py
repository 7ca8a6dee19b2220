"""Draws panels with matplotlib: stacked in one figure, or each as a picture for a page."""

import base64
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from .keys import layer_name

# All can be read on white and on black.
COLORS = ["#1f87c9", "#e06c1b", "#12a57a", "#cc79a7", "#8d74d6", "#56b4e9", "#a88a45", "#d6404f", "#a9aa1e", "#808890"]
_INK = "#767f88"
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # or "$" in a name would start mathematics
_BINS = 500  # each is wider than a pixel, so the extremes that it keeps are seen
_LARGEST = 1e100  # matplotlib's ticks overflow near the end of float64
_MOST_MARKERS = 25
_MOST_LAYER_LABELS = 48
_TITLE_LENGTH = 110
_LABEL_LENGTH = 44
_THIRD_OF_A_LINE = 34  # characters of the legend above a figure
_GAP = "…"


class Curve(NamedTuple):
    label: str
    values: pd.Series  # by step
    style: dict[str, Any]
    nans: Sequence[int] = ()  # the steps at which it was NaN
    gaps: Sequence[int] = ()  # the steps at which the line is broken
    sets_scale: bool = True

    @property
    def latest(self) -> float:
        ends_with_nan = self.values.empty or (len(self.nans) and self.nans[-1] > self.values.index[-1])
        return np.nan if ends_with_nan else self.values.iloc[-1]


class Mark(NamedTuple):
    """Stretches of steps that every panel of curves shows."""

    label: str
    color: str
    spans: Sequence[tuple[int, int]] = ()


@dataclass
class Panel:
    title: str
    curves: list[Curve] = field(default_factory=list)
    layers: pd.DataFrame | None = None  # a heatmap's columns
    is_score: bool = False  # it is read on a linear axis, however low it starts
    cuts_peaks: bool = False  # the course matters more than the height of a spike

    @property
    def inches(self) -> float:
        return 1.6 if self.layers is None else max(1.0, 0.15 * min(self.layers.shape[1], _MOST_LAYER_LABELS))


class Picture(NamedTuple):
    title: str
    png: str  # in base 64
    width: int  # in the pixels of a page
    height: int
    curves: list[Curve]


class ReportFigure(Figure):
    """A notebook shows it whether or not pyplot has set up a backend."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=self.dpi, facecolor=self.get_facecolor())
        return buffer.getvalue()


def stacked(panels: Sequence[Panel], marks: Sequence[Mark], has_legends: bool = True) -> ReportFigure:
    """One figure, whose panels share the range of steps."""
    panels = panels or [Panel("No metrics to draw")]
    heights = [panel.inches for panel in panels]
    columns = 3 if all(len(mark.label) <= _THIRD_OF_A_LINE for mark in marks) else 2
    size = (10, sum(heights) + 0.5 * len(panels) + 0.4 + 0.18 * len(marks) / columns)
    figure = ReportFigure(figsize=size, dpi=110, layout="constrained", facecolor="white")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for ax, panel in zip(axes, panels, strict=True):
        title = printable(_draw(ax, panel, marks))[:_TITLE_LENGTH]
        ax.set_title(title, loc="left", fontsize=10, fontweight="bold", **_PLAIN_TEXT)
        if has_legends and panel.curves:
            styles = [curve.style for curve in panel.curves]
            names = labels(curve.label for curve in panel.curves)
            _legend(ax, styles, names, loc="upper left", bbox_to_anchor=(1.005, 1.05))
    axes[-1].set_xlabel("step")
    if marks:
        styles = [{"color": mark.color} for mark in marks]
        _legend(figure, styles, [printable(mark.label) for mark in marks], loc="outside upper center", ncols=columns)
    return figure


def picture(panel: Panel, marks: Sequence[Mark], steps: tuple[int, int]) -> Picture:
    """The page sets the title and the legend as text. There is no background, so that it suits any theme."""
    width = 4.4 if panel.layers is None else 6.0
    height = panel.inches + 0.4
    figure = ReportFigure(figsize=(width, height), dpi=160, facecolor="none")
    ax = figure.add_subplot(facecolor="none")
    title = _draw(ax, panel, marks)
    margin = max((steps[1] - steps[0]) / 60, 0.5)
    ax.set_xlim(steps[0] - margin, steps[1] + margin)
    # Margins in inches, by the labels' length: a layout engine would double the time.
    left, right = 0.75, 0.25
    if panel.layers is not None:
        left, right = 0.25 + 0.075 * max(len(label.get_text()) for label in ax.get_yticklabels()), 0.75
    figure.subplots_adjust(left / width, 0.3 / height, 1 - right / width, 1 - 0.1 / height)
    png = base64.b64encode(figure._repr_png_()).decode()
    return Picture(title, png, round(100 * width), round(100 * height), panel.curves)


def _draw(ax: Axes, panel: Panel, marks: Sequence[Mark]) -> str:
    """Returns the title, with a note on what runs off the scale."""
    ax.tick_params(labelsize=9, colors=_INK, labelbottom=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(_INK)
    ax.margins(x=0.01)
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    if panel.layers is not None:
        _heatmap(ax, panel.layers)
        return panel.title
    ax.grid(alpha=0.25, color=_INK, linewidth=0.5)
    drawn = [np.asarray(_line(ax, curve).get_ydata()) for curve in panel.curves]
    scaled = [part[np.isfinite(part)] for part, curve in zip(drawn, panel.curves, strict=True) if curve.sets_scale]
    peak = _fit_scale(ax, [part for part in scaled if len(part)], panel)
    for mark in marks:
        _mark(ax, mark)
    if len(scaled) < len(drawn):
        return f"{panel.title} ({len(drawn) - len(scaled)} off the scale)"
    return panel.title if peak is None else f"{panel.title}, with peaks up to {peak:.3g} off the scale"


def _line(ax: Axes, curve: Curve) -> Line2D:
    """At the top edge, a triangle marks an infinite value and a cross a NaN."""
    values = curve.values[np.isfinite(curve.values)].drop(list(curve.gaps))
    if len(values) > 8 * _BINS:  # keep each bin's extremes: averaging or striding would lose spikes
        bins = values.groupby(np.arange(len(values)) * (4 * _BINS) // len(values))
        values = values.loc[np.unique([*bins.idxmin(), *bins.idxmax(), *values.index[[0, -1]]])]
    if len(curve.gaps):
        values = values.reindex(values.index.union(curve.gaps))
    marker = "o" if len(values) <= _MOST_MARKERS else "." if len(curve.gaps) else ""
    heights = values.to_numpy().clip(-_LARGEST, _LARGEST)
    (line,) = ax.plot(values.index.to_numpy(), heights, marker=marker, markersize=3, label=curve.label, **curve.style)
    for steps, sign in ((curve.values.index[np.isposinf(curve.values)], "^"), (curve.nans, "x")):
        if len(steps):
            edge: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(steps, np.ones(len(steps)), sign, color=curve.style["color"], markersize=4, **edge)
    return line


def _fit_scale(ax: Axes, series: list[np.ndarray], panel: Panel) -> float | None:
    """Logarithmic where the values span more than a factor of 20. Returns the height of a peak that is cut off."""
    if not series:
        return None
    everything = np.concatenate(series)
    positive = [part[part > 0] for part in series if (part > 0).any()]
    low = everything.min()
    high = everything.max()
    if panel.is_score or low < 0 or not positive or high <= 20 * min(map(np.min, positive)):
        margin = (high - low) / 20 if high - low > abs(high) * 1e-6 + 1 / _LARGEST else abs(high) / 10 or 0.1
        ax.set_ylim(low - margin, high + margin)
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        ax.yaxis.set_major_formatter("{x:g}")
        return None
    # Zeros run off the bottom. So do a schedule's last steps near zero, which would flatten all the rest.
    low = max(min(map(np.min, positive)), min(np.percentile(part, 10) for part in positive) / 30, 1 / _LARGEST)
    usual = max(max(part[0], np.percentile(part, 95, method="higher")) for part in positive)
    peak = high if panel.cuts_peaks and high > 20 * usual else None
    high = max(high if peak is None else 3 * usual, low)
    ax.set_autoscaley_on(False)
    ax.set_ylim(low / 1.15, high * 1.15)
    ax.set_yscale("log")
    _label_decades(ax.yaxis, low, high)
    return peak


def _label_decades(axis: Any, low: float, high: float) -> None:
    """Plain numbers, and no minor ticks: matplotlib's own labels overlap in a low panel, and are slow to set."""
    axis.set_major_locator(LogLocator(subs=(1, 3), numticks=9) if high < 500 * low else LogLocator(numticks=6))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def _mark(ax: Axes, mark: Mark) -> None:
    """A line for a single step, and a band for several."""
    style: dict[str, Any] = {"color": mark.color, "linewidth": 1, "zorder": 1, "transform": ax.get_xaxis_transform()}
    if len(steps := np.array([first for first, last in mark.spans if first == last])):
        apart = np.unique(steps * (2 * _BINS) // (steps.max() + 1), return_index=True)[1]
        ax.vlines(steps[apart], 0, 1, alpha=0.6, **style)
    if bands := [(first, last - first) for first, last in mark.spans if first < last]:
        ax.broken_barh(bands, (0, 1), alpha=0.3, **style)


def _heatmap(ax: Axes, table: pd.DataFrame) -> None:
    one_family = len({key.partition("layer/")[0].split("/opt")[0] for key in table}) == 1
    names = labels(layer_name(key) if one_family else key for key in table)
    labelled = np.arange(0, len(names), -(-len(names) // _MOST_LAYER_LABELS))
    ax.set_yticks(labelled + 0.5, [names[place] for place in labelled], **_PLAIN_TEXT)
    table = table.dropna(how="all")
    if table.empty:
        return
    steps = table.index.to_numpy()
    start = max(steps[0] - (steps[1] - steps[0] if len(steps) > 1 else 1), -1)
    width = max((steps[-1] - start) / _BINS, 1)
    bins = np.ceil((steps - start) / width)
    cells = table.groupby(bins).max().to_numpy(dtype=float).T
    is_share = all(key.startswith("activation/inactive/") for key in table)
    low, high = (0.0, 1.0) if is_share else _color_range(cells)
    mesh = ax.pcolormesh(
        np.concatenate([[start], start + np.unique(bins) * width]),
        np.arange(len(cells) + 1),
        np.ma.masked_invalid(cells.clip(low / 2, high)),
        norm=Normalize(low, high) if is_share else LogNorm(low, high),
        cmap=colormaps["viridis"].with_extremes(under="black", bad="#b8b8b8"),
        rasterized=True,
    )
    mesh.sticky_edges.x.clear()  # or the other panels would lose half of their last marker
    ax.invert_yaxis()
    bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.015, 0, 0.02, 1)), extend="neither" if is_share else "min")
    bar.ax.tick_params(labelsize=8, colors=_INK)
    if not is_share:
        _label_decades(bar.ax.yaxis, low, high)


def _color_range(cells: np.ndarray) -> tuple[float, float]:
    positive = cells[np.isfinite(cells) & (cells > 0)].clip(1 / _LARGEST, _LARGEST)
    if not len(positive):
        return 0.1, 1.0
    # One dead layer must not take all the contrast from the others.
    return min(max(positive.min(), np.median(positive) / 1e6), positive.max() / 10), positive.max()


def _legend(owner: Axes | Figure, styles: Sequence[dict[str, Any]], names: Sequence[str], **place: Any) -> None:
    handles = [Line2D([], [], **style) for style in styles]
    box = owner.legend(handles, ["-"] * len(names), frameon=False, fontsize=8, labelspacing=0.25, **place)
    # Set afterwards, because matplotlib drops labels that start with "_".
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, **_PLAIN_TEXT)


def printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in name)


def labels(names: Iterable[str]) -> list[str]:
    """Short forms that stay distinct. Long dotted names lose the parts that most of them share, and keep numbers."""
    paths = [printable(name).split(".") for name in names]
    distinct = len({tuple(path) for path in paths})
    shared = Counter(part for path in paths for part in dict.fromkeys(path) if not part.isdigit())
    for part, _ in shared.most_common(_LABEL_LENGTH):
        if all(len(_joined(path)) <= _LABEL_LENGTH for path in paths):
            break
        shorter = [[_GAP if each == part and len(path) > 1 else each for each in path] for path in paths]
        if len({_joined(path) for path in shorter}) == distinct and all(set(path) != {_GAP} for path in shorter):
            paths = shorter
    texts = [_cut(_joined(path)) for path in paths]
    counts = Counter(texts)
    return [text if counts[text] == 1 else f"{text} #{place}" for place, text in enumerate(texts, 1)]


def _joined(path: list[str]) -> str:
    return re.sub(rf"\.?{_GAP}[.{_GAP}]*", _GAP, ".".join(path))


def _cut(text: str) -> str:
    start = _LABEL_LENGTH // 3
    return text if len(text) <= _LABEL_LENGTH else text[:start] + _GAP + text[start + 1 - _LABEL_LENGTH :]
