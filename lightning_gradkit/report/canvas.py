"""What the figures of one run and of many have in common: stacked panels on one step axis."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from . import names

BINS = 500  # each is wider than a pixel, so the extremes that it keeps are seen
LARGEST = 1e100  # matplotlib's ticks overflow near the end of float64
LINE_COLORS = ["#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#6a51a3", "#444444", "#bcbd22"]
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # or "$" in a name would start mathematics
_MOST_MARKERS = 25
_TITLE_LENGTH = 110
_USUAL_PERCENT = 95
# As factors:
_CUT_ABOVE = 20
_ROOM_FOR_PEAKS = 3
_MARGIN = 1.1
_FEW_DECADES = 200


class ReportFigure(Figure):
    """A notebook shows it whether or not pyplot has set up a backend."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=self.dpi)
        return buffer.getvalue()

    def as_base64(self) -> str:
        return base64.b64encode(self._repr_png_()).decode()


def stacked(heights: Sequence[float], margin: float = 0.9) -> tuple[ReportFigure, list[Axes]]:
    """A figure with a panel of each height, in inches. Without any, it says that there is nothing to draw."""
    ratios = heights or [1.7]
    figure = ReportFigure(figsize=(12, sum(ratios) + margin), dpi=110, layout="constrained", facecolor="white")
    axes = list(figure.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)[:, 0])
    for ax in axes:
        ax.tick_params(which="both", labelsize=8)
        ax.margins(x=0.01)
        ax.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("step")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if not heights:
        axes[0].set_yticks([])
        axes[0].text(0.5, 0.5, "No metrics to draw", ha="center", transform=axes[0].transAxes)
    return figure, axes


def set_title(ax: Axes, title: str) -> None:
    ax.set_title(names.printable(title)[:_TITLE_LENGTH], loc="left", fontsize=10, fontweight="bold", **PLAIN_TEXT)


def curve(ax: Axes, values: pd.Series, gaps: Sequence[int] = (), **style: Any) -> Line2D:
    """Draw finite values by step. The line is broken at the steps of ``gaps``."""
    values = _extremes(values.drop(gaps) if len(gaps) else values)
    if len(gaps):
        values = values.reindex(values.index.union(gaps))
    marker = "o" if len(values) <= _MOST_MARKERS else "." if len(gaps) else ""
    heights = values.to_numpy().clip(-LARGEST, LARGEST)
    (line,) = ax.plot(values.index.to_numpy(), heights, marker=marker, markersize=3, **style)
    return line


def _extremes(values: pd.Series) -> pd.Series:
    """Of a long series, the lowest and highest point of each bin. Averaging or striding would lose spikes."""
    if len(values) <= 8 * BINS:
        return values
    bins = values.groupby(np.arange(len(values)) * (4 * BINS) // len(values))
    return values.loc[np.unique([*bins.idxmin(), *bins.idxmax(), *values.index[[0, -1]]])]


def fit_scale(ax: Axes, lines: Sequence[Line2D]) -> None:
    """Choose a logarithmic axis where the values span more than a factor of 20."""
    ax.grid(alpha=0.2)
    drawn = [np.asarray(line.get_ydata()) for line in lines]
    everything = np.concatenate([np.empty(0), *drawn])
    positive = everything[everything > 0]
    # A score between 0 and 1 that rises is read on a linear axis, however low it starts.
    ends = [part[[0, -1]] for part in drawn if len(part)]
    is_score = bool(len(positive)) and 0.1 < positive.max() <= 1 and all(last > max(first, 0.1) for first, last in ends)
    if is_score or not len(positive) or (everything < 0).any() or positive.max() <= 20 * positive.min():
        ax.ticklabel_format(axis="y", useOffset=False)
        return
    # Zeros, such as a warm-up's first rate, run off the bottom of a logarithmic axis.
    ax.set_yscale("log")
    # A schedule's last steps near zero would flatten all the rest.
    floor = min(np.percentile(part[part > 0], 10) for part in drawn if (part > 0).any()) / 30
    if positive.min() < floor:
        ax.set_ylim(floor, positive.max() * 1.5)
    _label_logarithmic_axis(ax)


def _label_logarithmic_axis(ax: Axes) -> None:
    """Over few decades, matplotlib labels its minor ticks, and they overlap in a low panel."""
    low, high = ax.get_ylim()
    ax.yaxis.set_minor_formatter(NullFormatter())
    if high < _FEW_DECADES * low:
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=9))
        ax.yaxis.set_major_formatter("{x:g}")


def cut_peaks(ax: Axes, lines: Sequence[Line2D]) -> float | None:
    """Let rare peaks run off a logarithmic axis, where they would flatten all the rest. Returns the highest."""
    if ax.get_yscale() != "log":
        return None
    heights = [np.asarray(line.get_ydata()) for line in lines]
    drawn = [part[part > 0] for part in heights if (part > 0).any()]
    usual = max(max(part[0], np.percentile(part, _USUAL_PERCENT, method="higher")) for part in drawn)
    peak = max(part.max() for part in drawn)
    if peak <= _CUT_ABOVE * usual:
        return None
    ax.set_ylim(max(ax.get_ylim()[0], min(part.min() for part in drawn) / _MARGIN), _ROOM_FOR_PEAKS * usual)
    _label_logarithmic_axis(ax)
    return peak


def legend(owner: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **place: Any) -> None:
    box = owner.legend(handles, ["-"] * len(labels), frameon=False, fontsize=8, labelspacing=0.25, **place)
    # Set afterwards, because matplotlib drops labels that start with "_".
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN_TEXT)


def legend_beside(ax: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    legend(ax, handles, labels, loc="upper left", bbox_to_anchor=(1.005, 1.05))
