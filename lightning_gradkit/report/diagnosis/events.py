"""Findings from failures, incidents and counters."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from ..columns import GRAD, LOSS_SCALE, finite, matching
from .evidence import of_optimizer, when

if TYPE_CHECKING:
    from ..run import Run

_INCIDENT_NAMES = {
    "nonfinite": "non-finite step",
    "spike": "spike",
    "new_level": "lasting change of level",
    "rollback": "rollback",
    "lr_change": "change of the learning rate by the kit",
    "stall": "stall",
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
    for kind, group in run.incidents.groupby("kind", sort=False):
        name, steps, message = _INCIDENT_NAMES.get(kind, kind), group["step"], group["message"].iloc[0][:300]
        if len(group) == 1:
            yield f"One {name}, at step {steps.iloc[0]}: {message}"
        else:
            listed = ", ".join(map(str, steps)) if len(steps) <= 5 else f"{steps.iloc[0]} to {steps.iloc[-1]}"
            yield f"{len(group)} times a {name}, at steps {listed}. The first: {message}"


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
