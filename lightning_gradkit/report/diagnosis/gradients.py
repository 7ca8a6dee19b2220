"""Findings about gradient norms and clipping."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...core.names import short_list
from ..keys import GRAD, finite, layer_name, matching, of_optimizer
from ..run import Run
from .evidence import Finding, head, lacks_clip, median, spike_finding, tail, tail_length, times, usual_level, when

_LARGEST_VANISHED_SHARE = 1e-4
_SMALLEST_HEALTHY_SHARE = 1e-5


def vanished_layers(run: Run) -> Iterator[Finding]:
    keys = matching(run.metrics, GRAD + "layer/.+")
    for prefix in dict.fromkeys(key.partition("layer/")[0] for key in keys):
        norms = run.metrics[[key for key in keys if key.startswith(prefix + "layer/")]]
        values = norms.to_numpy()
        measured = ~np.isnan(values).all(axis=1)
        late = values[measured][-tail_length(measured.sum()) :]
        suspect = late <= _LARGEST_VANISHED_SHARE * np.fmax.reduce(late, axis=1, keepdims=True)
        if measured.sum() >= 3 and suspect.any():
            yield from _vanished(norms[measured], prefix)


def _vanished(norms: pd.DataFrame, prefix: str) -> Iterator[Finding]:
    largest = norms.max(axis=1)
    if (tail(largest) == 0).all():
        since = largest.index[largest[::-1].cummax()[::-1] == 0][0]
        headline = f"Every gradient{of_optimizer(prefix)} has been 0 since step {since} or earlier"
        cure = "Check that the loss still depends on the weights, and that no activation is saturated."
        yield Finding("vanished_gradient", since, [layer_name(key) for key in norms], headline, "", cure)
        return
    shares = norms.div(largest, axis=0)
    limits = (head(shares).median() / 1000).clip(_SMALLEST_HEALTHY_SHARE, _LARGEST_VANISHED_SHARE)
    limits = limits.fillna(_SMALLEST_HEALTHY_SHARE)
    late = tail(shares).median()
    vanished = late[late < limits].sort_values(kind="stable").index
    # A gradient that dies on its way back misses the first layer, or many. A few are idle branches, such as a gate's.
    if norms.columns[0] not in vanished and 4 * len(vanished) < len(norms.columns):
        return
    key = vanished[0]
    healthy = shares.index[(shares[key] >= limits[key]) & (shares.index < tail(shares).index[0])]
    step = norms.index[norms.index > healthy[-1]][0] if len(healthy) else norms.index[0]
    layers = [layer_name(each) for each in vanished]
    headline = f"The gradient of layer {layers[0]} vanished {when(largest, step) if len(healthy) else 'from the start'}"
    details = f"Its norm is now {median(tail(norms[key])):.2g}, against {median(tail(largest)):.2g} for the largest."
    if len(layers) > 1:
        details += f" That of {short_list(layers[1:])} vanished too."
    cure = "Look for a saturated or dead activation between it and the loss."
    yield Finding("vanished_gradient", step, layers, headline, details, cure)


def gradient_norm(run: Run) -> Iterator[Finding]:
    for key in matching(run.metrics, GRAD + "norm"):
        means = finite(run.metrics, key)
        early = median(head(means))
        late = median(tail(means))
        if len(means) >= 4 and late >= 100 * early > 0 and late >= 10 * median(means.iloc[: len(means) // 4 + 1]):
            headline = f"The gradient norm{of_optimizer(key)} exploded"
            details = f"It grew from {early:.3g} at first to {late:.3g}, {times(late / early)}."
            cure = "Lower the learning rate" + (", or clip with GradKit(clip=...)." if lacks_clip(run) else ".")
            yield Finding("exploding_gradient", (means >= 10 * early).idxmax(), [key], headline, details, cure)
        else:
            yield from _spikes(run, key, means, early)


def _spikes(run: Run, key: str, means: pd.Series, early: float) -> Iterator[Finding]:
    peaks = finite(run.metrics, key + "_max")
    values = peaks.to_numpy()
    usual = usual_level(peaks, at_least=1)
    if len(peaks) and (first := peaks.index[0]) >= 9:
        # The first row has no past, and early norms fall fast: one step must outweigh all its others.
        others = means.get(first, np.nan) * (first + 1) - values[0]
        usual[0] = others / first if values[0] >= 4 * others else np.nan
    # Near convergence one hard batch dwarfs its neighbours, yet stays below the run's early gradients.
    places = np.flatnonzero((values >= 20 * usual) & (usual > 0) & (values >= 3 * early))
    if finding := spike_finding(run, "gradient_spike", f"gradient norm{of_optimizer(key)}", peaks, usual, places):
        layers = run.spikes["layer"][run.spikes["step"] == finding.step].dropna().tolist()
        blame = "".join(f" It grew most in layer {name}." for name in layers)
        yield finding._replace(names=layers, details=finding.details + blame)


def _follows_the_norm(run: Run, key: str) -> bool:
    """Adam and its kin divide by the gradient's size, so a clip on every step does not slow them."""
    number = re.match(r"grad/opt(\d+)/", key)
    optimizers = run.optimizers[int(number[1]) :][:1] if number else run.optimizers
    return all(re.search("(?<!Sign)SGD$", str(each.get("class"))) for each in optimizers)  # also if none is recorded


def clipping(run: Run) -> Iterator[Finding]:
    for key in matching(run.metrics, GRAD + "clip_rate"):
        rates = finite(run.metrics, key)
        steps = rates.index.to_numpy()
        if not len(rates) or steps[-1] < 9 or not _follows_the_norm(run, key):
            continue
        gaps = np.diff(steps)
        lengths = np.concatenate([gaps[:1], gaps]) if len(gaps) else np.ones(1)
        middle = len(rates) // 2
        for start, scope in ((0, "of all steps"), (middle, f"of the steps from {steps[middle]} on")):
            share = np.average(rates.to_numpy()[start:], weights=lengths[start:])
            if share >= 0.9:
                before = median(finite(run.metrics, key.replace("clip_rate", "norm")).loc[steps[start] :])
                after = median(finite(run.metrics, key.replace("clip_rate", "norm_clipped")).loc[steps[start] :])
                headline = f"Nearly every step{of_optimizer(key)} is clipped: {share:.0%} {scope}"
                details = f"A typical norm goes from {before:.3g} to {after:.3g}."
                cure = "Under SGD that acts as a lower rate. If only outliers should be clipped, raise the limit."
                yield Finding("always_clipped", steps[start], [key], headline, details, cure)
                break
