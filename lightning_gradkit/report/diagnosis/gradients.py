"""Findings about gradient norms and clipping."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..columns import GRAD, LAYERS, finite, layer_name, matching
from .evidence import again, head, of_optimizer, separate, tail, times, untold, when

if TYPE_CHECKING:
    from ..run import Run


def vanished_layers(run: "Run") -> Iterator[str]:
    keys = matching(run.metrics, LAYERS)
    for prefix in dict.fromkeys(key.partition("layer/")[0] for key in keys):
        norms = run.metrics[[key for key in keys if key.startswith(prefix + "layer/")]].dropna(how="all")
        if len(norms) < 3:
            continue
        largest = norms.max(axis=1)
        if (tail(largest) == 0).all():
            since = largest.index[largest[::-1].cummax()[::-1] == 0][0]
            yield f"Every gradient{of_optimizer(prefix)} vanished: the norm is 0 from step {since} on."
            continue
        shares = norms.div(largest, axis=0)
        limits = (head(shares).median() / 1000).clip(1e-5, 1e-4).fillna(1e-5)
        late = tail(shares).median()
        vanished = late[late < limits].sort_values(kind="stable").index
        if len(vanished):
            key = vanished[0]
            healthy = shares.index[(shares[key] >= limits[key]) & (shares.index < tail(shares).index[0])]
            onset = when(largest, norms.index[norms.index > healthy[-1]][0]) if len(healthy) else "from the start"
            others = [layer_name(other) for other in vanished[1:]]
            more = f" and {len(others) - 5} more" if len(others) > 5 else ""
            yield (
                f"The gradient of layer {layer_name(key)} vanished {onset}: its norm is now "
                f"{tail(norms[key]).median():.2g}, against {tail(largest).median():.2g} for the largest."
                + (f" So did that of {', '.join(others[:5])}{more}." if others else "")
            )


def gradient_norm(run: "Run") -> Iterator[str]:
    for key in matching(run.metrics, GRAD + "norm"):
        means, peaks = finite(run.metrics, key), finite(run.metrics, key + "_max")
        name = f"The gradient norm{of_optimizer(key)}"
        early, late = head(means).median(), tail(means).median()
        if len(means) >= 4 and late >= 100 * early > 0 and late >= 10 * means.iloc[: len(means) // 4 + 1].median():
            yield f"{name} exploded: it grew {times(late / early)}, from {early:.3g} at first to {late:.3g}."
            continue
        usual = peaks.shift().rolling(25, min_periods=1).median()
        if len(peaks) and (first := peaks.index[0]) >= 9:
            # The first row has no past, and early norms fall fast: one step must outweigh all its others.
            others = means.get(first, np.nan) * (first + 1) - peaks[first]
            usual[first] = others / first if peaks[first] >= 4 * others else np.nan
        # Near convergence one hard batch dwarfs its neighbours, yet stays below the run's early gradients.
        spikes = peaks.index[(peaks >= 20 * usual) & (usual > 0) & (peaks >= 3 * early)]
        spikes = untold(spikes, peaks, run.incidents)
        if len(spikes):
            step = (peaks / usual)[spikes].idxmax()
            layers = run.metrics.loc[step, matching(run.metrics, key.removesuffix("norm") + "layer/.+")].dropna()
            where = f" It was largest in layer {layer_name(layers.idxmax())}." if len(layers) > 1 else ""
            yield (
                f"{name} had a spike {when(peaks, step)}: {peaks[step]:.3g}, "
                f"{times(peaks[step] / usual[step])} its usual {usual[step]:.3g}."
                f"{where}{again(separate(spikes, peaks))}"
            )


def clipping(run: "Run") -> Iterator[str]:
    for key in matching(run.metrics, GRAD + "clip_rate"):
        rates = finite(run.metrics, key)
        if not len(rates) or rates.index[-1] < 9:
            continue
        lengths = rates.index.to_series().diff().bfill().fillna(1)
        late = rates.index[len(rates) // 2]
        for start, scope in ((rates.index[0], "of all steps"), (late, f"of the steps from {late} on")):
            share = np.average(rates.loc[start:], weights=lengths.loc[start:])
            if share >= 0.9:
                before, after = (
                    finite(run.metrics, key.replace("clip_rate", name)).loc[start:].median()
                    for name in ("norm", "norm_clipped")
                )
                yield (
                    f"Nearly every step{of_optimizer(key)} is clipped: {share:.0%} {scope}, from a "
                    f"typical norm of {before:.3g} to {after:.3g}."
                )
                break
