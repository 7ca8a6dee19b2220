"""Findings about the loss, and the learning rate that drives it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..columns import RATES, finite, matching
from .evidence import again, head, separate, tail, times, untold, when

if TYPE_CHECKING:
    from ..run import Run


def rate_jumps(run: "Run") -> Iterator[str]:
    loss_spikes = _loss_spikes(run.metrics)[1]
    resumes = run.attempts["first_step"].iloc[1:].dropna()
    for key in ["lr/max", *matching(run.metrics, RATES)]:
        rates = finite(run.metrics, key)
        steps = rates.index.to_series()
        before = rates.shift().where(lambda rate: rate > 0)
        factor = rates / before
        # A warm-up grows as in the neighbouring row, or with the step. Its first steps may do anything.
        expected = np.fmax(factor.shift().fillna(factor.shift(-1)), (steps + 1) / (steps.shift() + 1))
        jumps: list[int] = []
        for step in rates.index[(factor >= 4 * expected) & (steps.shift() >= 4)][:1000]:
            place = rates.index.get_loc(step)
            earlier, window = rates.iloc[:place], rates.index[place - 1 : place + 3]
            usual_peak = earlier[earlier < rates[jumps].min() / 2].max() if jumps else earlier.max()
            # A cyclic schedule also jumps, but only back to its peak, and does no harm.
            if (
                rates[step] >= 3 * usual_peak
                or resumes.between(window[0], step).any()
                or ((loss_spikes >= step) & (loss_spikes <= window[-1])).any()
            ):
                jumps.append(step)
        if jumps:
            step = jumps[0]
            lower = rates.index[(rates.index > step) & (rates < np.sqrt(rates[step] * before[step]))]
            back = f" It was down again by step {lower[0]}." if len(lower) else ""
            yield (
                f"The learning rate{'' if key == 'lr/max' else f' ({key})'} rose {times(factor[step])} "
                f"{when(rates, step)}, from {before[step]:.3g} to {rates[step]:.3g}.{back}"
                f"{again(pd.Index(jumps))}"
            )
            return


def _loss_spikes(metrics: pd.DataFrame) -> tuple[pd.DataFrame, pd.Index]:
    """The windows' peaks beside their usual level, and the steps at which they stand out."""
    peaks = finite(metrics, "loss/max" if "loss/max" in metrics else "loss/mean")
    usual = peaks.shift().rolling(25, min_periods=2).median()
    noise = peaks.diff().abs().rolling(101, center=True, min_periods=1).median()
    progress = head(peaks).median() - usual if len(peaks) else usual
    margin = np.fmax(np.fmax(15 * noise, usual.abs() / 2), progress / 4)
    return pd.DataFrame({"peak": peaks, "usual": usual}), peaks.index[peaks - usual > margin]


def loss(run: "Run") -> Iterator[str]:
    means = finite(run.metrics, "loss/mean")
    if len(means) >= 6:
        smooth = means.rolling(len(tail(means)), center=True, min_periods=2).median()
        best, late = smooth.min(), tail(means).median()
        # A blow-up makes a run noisy. The rows before it can stand for the noise if they are many, or long.
        settled = len(means) >= 50 or means.index[-1] - means.index[0] >= 20 * (len(means) - 1)
        noise = means.loc[: smooth.idxmin()].diff().abs().quantile(interpolation="lower") if settled else np.nan
        noise = np.fmin(noise, means.diff().abs().median())
        if late - best > max(abs(best) / 4, 6 * noise, (head(means).median() - best) / 4):
            yield (
                f"The loss rose and did not recover: it was {best:.4g} around step {smooth.idxmin()}, "
                f"and ends at {late:.4g}."
            )
            return
    levels, spikes = _loss_spikes(run.metrics)
    spikes = untold(spikes, levels["peak"], run.incidents)
    if len(spikes):
        step = (levels["peak"] - levels["usual"])[spikes].idxmax()
        yield (
            f"The loss had a spike {when(levels['peak'], step)}: {levels['peak'][step]:.4g} against a usual "
            f"{levels['usual'][step]:.4g}.{again(separate(spikes, levels['peak']))}"
        )


def validation_loss(run: "Run") -> Iterator[str]:
    held_out, training = finite(run.metrics, "loss/validation"), finite(run.metrics, "loss/mean")
    if len(held_out) < 4:
        return
    best, step = held_out.min(), held_out.idxmin()
    then = training.loc[:step].iloc[-5:]
    if not len(then) or held_out.iloc[-3:].min() - best <= max(abs(best), held_out.iloc[0] - best) / 4:
        return
    if tail(training).median() < then.median():
        yield (
            f"The model overfits: the validation loss rose from {best:.4g} at step {step} to "
            f"{held_out.iloc[-1]:.4g}, while the training loss fell from {then.median():.4g} to "
            f"{tail(training).median():.4g}."
        )
