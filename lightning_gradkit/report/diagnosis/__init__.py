"""Rules that turn a run's tables into sentences. docs/report.md lists their thresholds.

A false alarm costs trust, so the rules compare medians, and ask for changes far beyond a run's own noise.
"""

from . import events, gradients, losses, speed

# Likely causes come before their symptoms.
RULES = (
    events.failure,
    losses.rate_jumps,
    events.incidents,
    events.lowered_rate,
    events.unreported_nonfinite,
    events.loss_scale,
    gradients.vanished_layers,
    gradients.gradient_norm,
    losses.loss,
    losses.validation_loss,
    gradients.clipping,
    speed.data_wait,
    speed.slowdown,
)
