"""Findings about gradient norms and clipping."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..columns import GRAD, LAYERS, finite, layer_name, matching, of_optimizer
from ..data import RunData
from .evidence import (
    Finding,
    again,
    head,
    median,
    separate,
    spike_advice,
    tail,
    tail_length,
    times,
    untold,
    usual_level,
    when,
)

_LARGEST_VANISHED_SHARE = 1e-4
_SMALLEST_HEALTHY_SHARE = 1e-5
_MOST_NAMES = 5


def vanished_layers(run: RunData) -> Iterator[Finding]:
    keys = matching(run.metrics, LAYERS)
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
        message = (
            f"Every gradient{of_optimizer(prefix)} vanished: the norm is 0 from step {since} on. Check that the "
            "loss still depends on the weights, and that no activation is saturated."
        )
        yield Finding("vanished_gradient", since, [layer_name(key) for key in norms], message)
        return
    shares = norms.div(largest, axis=0)
    limits = (head(shares).median() / 1000).clip(_SMALLEST_HEALTHY_SHARE, _LARGEST_VANISHED_SHARE)
    limits = limits.fillna(_SMALLEST_HEALTHY_SHARE)
    late = tail(shares).median()
    vanished = late[late < limits].sort_values(kind="stable").index
    if not len(vanished):
        return
    key = vanished[0]
    healthy = shares.index[(shares[key] >= limits[key]) & (shares.index < tail(shares).index[0])]
    step = norms.index[norms.index > healthy[-1]][0] if len(healthy) else norms.index[0]
    layers = [layer_name(each) for each in vanished]
    others = layers[1:]
    more = f" and {len(others) - _MOST_NAMES} more" if len(others) > _MOST_NAMES else ""
    message = (
        f"The gradient of layer {layers[0]} vanished {when(largest, step) if len(healthy) else 'from the start'}: "
        f"its norm is now {median(tail(norms[key])):.2g}, against {median(tail(largest)):.2g} for the largest."
        + (f" So did that of {', '.join(others[:_MOST_NAMES])}{more}." if others else "")
        + " Look for a saturated or dead activation between it and the loss."
    )
    yield Finding("vanished_gradient", step, layers, message)


def gradient_norm(run: RunData) -> Iterator[Finding]:
    for key in matching(run.metrics, GRAD + "norm"):
        means = finite(run.metrics, key)
        early = median(head(means))
        late = median(tail(means))
        if len(means) >= 4 and late >= 100 * early > 0 and late >= 10 * median(means.iloc[: len(means) // 4 + 1]):
            message = (
                f"The gradient norm{of_optimizer(key)} exploded: it grew {times(late / early)}, from {early:.3g} at "
                f"first to {late:.3g}. Lower the learning rate, or clip with GradKit(clip=...)."
            )
            yield Finding("exploding_gradient", (means >= 10 * early).idxmax(), [key], message)
        else:
            yield from _spike(run, key, means, early)


def _spike(run: RunData, key: str, means: pd.Series, early: float) -> Iterator[Finding]:
    peaks = finite(run.metrics, key + "_max")
    values = peaks.to_numpy()
    usual = usual_level(peaks, at_least=1)
    if len(peaks) and (first := peaks.index[0]) >= 9:
        # The first row has no past, and early norms fall fast: one step must outweigh all its others.
        others = means.get(first, np.nan) * (first + 1) - values[0]
        usual[0] = others / first if values[0] >= 4 * others else np.nan
    # Near convergence one hard batch dwarfs its neighbours, yet stays below the run's early gradients.
    spikes = untold(peaks.index[(values >= 20 * usual) & (usual > 0) & (values >= 3 * early)], peaks, run.incidents)
    if not len(spikes):
        return
    ratios = (peaks / usual)[spikes]
    step = ratios.idxmax()
    layers = run.metrics.loc[step, matching(run.metrics, key.removesuffix("norm") + "layer/.+")].dropna()
    culprits = [layer_name(layers.idxmax())] if len(layers) > 1 else []
    message = (
        f"The gradient norm{of_optimizer(key)} had a spike {when(peaks, step)}: {peaks[step]:.3g}, "
        f"{times(ratios[step])} its usual {peaks[step] / ratios[step]:.3g}."
        + "".join(f" It was largest in layer {name}." for name in culprits)
        + f"{again(separate(spikes, peaks))} {spike_advice(run.metrics)}"
    )
    yield Finding("gradient_spike", step, culprits, message)


def clipping(run: RunData) -> Iterator[Finding]:
    for key in matching(run.metrics, GRAD + "clip_rate"):
        rates = finite(run.metrics, key)
        steps = rates.index.to_numpy()
        if not len(rates) or steps[-1] < 9:
            continue
        gaps = np.diff(steps)
        lengths = np.concatenate([gaps[:1], gaps]) if len(gaps) else np.ones(1)
        middle = len(rates) // 2
        for start, scope in ((0, "of all steps"), (middle, f"of the steps from {steps[middle]} on")):
            share = np.average(rates.to_numpy()[start:], weights=lengths[start:])
            if share >= 0.9:
                before = median(finite(run.metrics, key.replace("clip_rate", "norm")).loc[steps[start] :])
                after = median(finite(run.metrics, key.replace("clip_rate", "norm_clipped")).loc[steps[start] :])
                message = (
                    f"Nearly every step{of_optimizer(key)} is clipped: {share:.0%} {scope}, from a typical norm of "
                    f"{before:.3g} to {after:.3g}. If only outliers should be, raise the limit above that norm."
                )
                yield Finding("always_clipped", steps[start], [key], message)
                break
