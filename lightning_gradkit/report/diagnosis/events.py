"""Findings from failures, incidents and counters."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from ..columns import GRAD, LOSS_SCALE, RATE_SCALE, finite, matching
from .evidence import of_optimizer, times, when

if TYPE_CHECKING:
    from ..run import Run

_INCIDENT_NAMES = {
    "nonfinite": ("non-finite step", "non-finite steps"),
    "spike": ("spike", "spikes"),
    "new_level": ("lasting change of level", "lasting changes of level"),
    "trial": ("trial of earlier weights", "trials of earlier weights"),
    "rollback": ("rollback", "rollbacks"),
    "lr_change": ("change of the learning rate by the kit", "changes of the learning rate by the kit"),
    "stall": ("stall", "stalls"),
}


def failure(run: "Run") -> Iterator[str]:
    for number, attempt in enumerate(run.attempts.itertuples(), 1):
        after = "" if pd.isna(attempt.last_step) else f" after step {attempt.last_step}"
        if number == len(run.attempts) and attempt.status == "failed":
            yield f"The run failed{after} with {attempt.error[:300]}"
        if attempt.replaced_incidents:
            yield (
                f"Attempt {number} had {attempt.replaced_incidents} incident(s) in steps that a resume has "
                "replaced. To see them, give load_run one of that attempt's files."
            )


def incidents(run: "Run") -> Iterator[str]:
    covered = {  # by the lines on the rollback and on the lowered rate
        "trial": (run.incidents["kind"] == "rollback").any(),
        "lr_change": len(_lowered(run)) > 0,
    }
    for kind, group in run.incidents.groupby("kind", sort=False):
        if covered.get(kind):
            continue
        one, many = _INCIDENT_NAMES.get(kind, (f"{kind} incident", f"{kind} incidents"))
        steps, message = group["step"].unique(), group["message"].iloc[0][:400]
        listed = ", ".join(map(str, steps)) if len(steps) <= 5 else f"{steps[0]} to {steps[-1]}"
        where = f"at step{'s' * (len(steps) > 1)} {listed}"
        if len(group) == 1:
            yield f"One {one}, {where}: {message}"
        else:
            yield f"{len(group)} {many}, {where}. The first: {message}{_largest(group) if kind == 'spike' else ''}"


def _largest(spikes: pd.DataFrame) -> str:
    ratios = {
        step: details["norm"] / details["usual_norm"]
        for step, details in zip(spikes["step"], spikes["details"], strict=True)
        if details.get("norm") and details.get("usual_norm")
    }
    step = max(ratios, key=ratios.__getitem__, default=None)
    if step is None or step == spikes["step"].iloc[0]:
        return ""
    return f" The largest, at step {step}, was {times(ratios[step])} the usual norm."


def _lowered(run: "Run") -> pd.Index:
    scale = finite(run.metrics, RATE_SCALE)
    return scale.index[scale < 0.999]


def lowered_rate(run: "Run") -> Iterator[str]:
    scale, lowered = finite(run.metrics, RATE_SCALE), _lowered(run)
    if not len(lowered):
        return
    if lowered[-1] == scale.index[-1]:
        end = f"It ends at {scale.iloc[-1]:.2g}×: check the schedule before you resume or repeat this run."
    else:
        end = f"It was back on schedule by step {scale.index[scale.index > lowered[-1]][0]}."
    changes = run.incidents["step"][run.incidents["kind"] == "lr_change"]
    start = f"at step {changes.iloc[0]}" if len(changes) else when(scale, lowered[0])
    yield f"Rollback lowered the learning rate, first {start}, to about {scale.min():.2g}× the scheduled one. {end}"


def unreported_nonfinite(run: "Run") -> Iterator[str]:
    if (run.incidents["kind"] == "nonfinite").any():
        return
    for key in ["loss/nonfinite", *matching(run.metrics, GRAD + "nonfinite")]:
        counts = finite(run.metrics, key)
        if not counts.max() > 0:
            continue
        # A scaler finds its scale by overflowing now and then.
        if key != "loss/nonfinite" and LOSS_SCALE in run.metrics and counts.max() < 20 + counts.index[-1] / 20:
            continue
        what = "loss" if key == "loss/nonfinite" else f"gradient{of_optimizer(key)}"
        yield (
            f"The {what} was non-finite (NaN or infinite) {counts.max():.0f} time(s), first "
            f"{when(counts, counts.gt(0).idxmax())}."
        )


def loss_scale(run: "Run") -> Iterator[str]:
    scale = finite(run.metrics, LOSS_SCALE)
    if len(scale) and scale.iloc[-1] <= min(1, scale.max() / 16):
        yield (
            f"The loss scale fell from {scale.max():g} to {scale.iloc[-1]:g} by step {scale.idxmin()}: the "
            "gradients overflow even unscaled."
        )
