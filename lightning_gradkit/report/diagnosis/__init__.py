"""Rules that turn a run's tables into findings. docs/report.md lists their thresholds.

A false alarm costs trust, so the rules compare medians, and ask for changes far beyond a run's own noise.
"""

import numpy as np

from ..run import Run
from . import events, gradients, losses
from .evidence import Finding

# Likely causes come before their symptoms.
_RULES = (
    events.reported_findings,
    losses.rate_jumps,
    events.incidents,
    events.lowered_rate,
    events.unreported_nonfinite,
    events.nonfinite_metrics,
    events.loss_scale,
    gradients.vanished_layers,
    gradients.gradient_norm,
    losses.loss,
    losses.validation_loss,
    gradients.clipping,
    events.replaced_incidents,
    events.data_wait,
    events.slowdown,
)


def diagnose(run: Run) -> list[Finding]:
    with np.errstate(all="ignore"):  # a run that blew up holds numbers near the end of float64
        found = [finding for rule in _RULES for finding in rule(run)]
    if run.status == "failed":  # the failure of a diverged run is its last symptom, and any other is the news
        found.insert(len(found) if run.diverged else 0, events.failure(run))
    return found
