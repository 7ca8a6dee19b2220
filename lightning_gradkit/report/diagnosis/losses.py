"""Findings about the loss, and the learning rate that drives it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..columns import RATES, RETURNED_VALIDATION, finite, matching, training_loss, validation_losses
from ..data import RunData
from .evidence import (
    Finding,
    again,
    head,
    median,
    separate,
    shifted,
    spike_advice,
    tail,
    times,
    untold,
    usual_level,
    when,
)

_MOST_JUMPS = 1000


def rate_jumps(run: RunData) -> Iterator[Finding]:
    for key in matching(run.metrics, "lr/max") + matching(run.metrics, RATES):
        rates = finite(run.metrics, key)
        jumps = _harmful(run, rates, _jumps(rates))
        if not jumps:
            continue
        step = jumps[0]
        before = rates.shift()[step]
        lower = rates.index[(rates.index > step) & (rates < np.sqrt(rates[step] * before))]
        back = f" It was down again by step {lower[0]}." if len(lower) else ""
        message = (
            f"The learning rate{'' if key == 'lr/max' else f' ({key})'} rose {times(rates[step] / before)} "
            f"{when(rates, step)}, from {before:.3g} to {rates[step]:.3g}.{back}{again(pd.Index(jumps))} "
            "Check the scheduler, and any code that sets the rate."
        )
        yield Finding("rate_jump", step, [key], message)
        return


def _jumps(rates: pd.Series) -> np.ndarray:
    """The places of the rows whose rate grew more than a warm-up explains."""
    steps = rates.index.to_numpy()
    before = shifted(rates.to_numpy())
    factor = rates.to_numpy() / np.where(before > 0, before, np.nan)
    # A warm-up grows as in the neighbouring row, or with the step. Its first steps may do anything.
    neighbour = np.where(np.isnan(shifted(factor)), shifted(factor[::-1])[::-1], shifted(factor))
    expected = np.fmax(neighbour, (steps + 1) / (shifted(steps) + 1))
    return np.flatnonzero((factor >= 4 * expected) & (shifted(steps) >= 4))[:_MOST_JUMPS]


def _harmful(run: RunData, rates: pd.Series, places: np.ndarray) -> list[int]:
    """A cyclic schedule also jumps, but only back to its peak, and does no harm."""
    if not len(places):
        return []
    loss_spikes = _loss_spikes(run.metrics)[2].to_numpy()
    resumes = run.attempts["first_step"].iloc[1:].dropna().to_numpy(dtype=int)
    steps = rates.index.to_numpy()
    values = rates.to_numpy()
    jumps: list[int] = []
    for place in places:
        earlier = values[:place]
        usual = earlier[earlier < values[jumps].min() / 2] if jumps else earlier
        soon = steps[: place + 3][-1]
        if (
            (len(usual) and values[place] >= 3 * usual.max())
            or ((resumes >= steps[place - 1]) & (resumes <= steps[place])).any()
            or ((loss_spikes >= steps[place]) & (loss_spikes <= soon)).any()
        ):
            jumps.append(place)
    return steps[jumps].tolist()


def _loss_spikes(metrics: pd.DataFrame) -> tuple[pd.Series, np.ndarray, pd.Index]:
    """The windows' peaks, their usual level, and the steps at which they stand out."""
    peaks = finite(metrics, "loss/max" if "loss/max" in metrics else "loss/mean")
    usual = usual_level(peaks, at_least=2)
    excess = peaks.to_numpy() - usual
    stands_out = excess > np.fmax(abs(usual) / 2, (median(head(peaks)) - usual) / 4)
    if stands_out.any():
        stands_out &= excess > 15 * peaks.diff().abs().rolling(101, center=True, min_periods=1).median().to_numpy()
    return peaks, usual, peaks.index[stands_out]


def loss(run: RunData) -> Iterator[Finding]:
    has_rivals = bool(matching(run.metrics, r"loss/opt1/mean"))
    if rise := _lasting_rise(finite(run.metrics, "loss/mean"), has_rivals):
        yield rise
        return
    peaks, usual, spikes = _loss_spikes(run.metrics)
    spikes = untold(spikes, peaks, run.incidents)
    if len(spikes):
        step = (peaks - usual)[spikes].idxmax()
        message = (
            f"The loss had a spike {when(peaks, step)}: {peaks[step]:.4g} against a usual "
            f"{usual[peaks.index.get_loc(step)]:.4g}.{again(separate(spikes, peaks))} {spike_advice(run.metrics)}"
        )
        yield Finding("loss_spike", step, [], message)


def _lasting_rise(means: pd.Series, has_rivals: bool) -> Finding | None:
    """``has_rivals``: it is the sum of several optimizers' losses, which grows severalfold in a healthy GAN."""
    if len(means) < 6:
        return None
    smooth = means.rolling(len(tail(means)), center=True, min_periods=2).median()
    best = np.fmin.reduce(smooth.to_numpy())
    late = median(tail(means))
    least_rise = 10 * max(abs(best), 1) if has_rivals else abs(best) / 4
    if not late - best > max(least_rise, (median(head(means)) - best) / 4):
        return None
    step = smooth.idxmin()
    # A blow-up makes a run noisy. The rows before it can stand for the noise if they are many, or long.
    settled = len(means) >= 50 or means.index[-1] - means.index[0] >= 20 * (len(means) - 1)
    noise = means.loc[:step].diff().abs().quantile(interpolation="lower") if settled else np.nan
    if late - best <= 6 * np.fmin(noise, median(means.diff().abs())):
        return None
    message = (
        f"The loss rose and did not recover: it was {best:.4g} around step {step}, and ends at {late:.4g}. Unless "
        "the task got harder, resume from before the rise with a lower learning rate."
    )
    return Finding("loss_rose", step, ["loss/mean"], message)


def validation_loss(run: RunData) -> Iterator[Finding]:
    for key in validation_losses(run):
        held_out = finite(run.metrics, key)
        values = held_out.to_numpy()
        if len(values) < 4:
            continue
        best = values.min()
        if values[-3:].min() - best <= max(abs(best), values[0] - best) / 4:
            continue
        step = held_out.idxmin()
        training = training_loss(run)
        # The first validations may come before the first row of training.
        then = median(training.loc[:step].iloc[-5:] if len(training.loc[:step]) else training.iloc[:1])
        now = median(tail(training))
        if now < then:
            source = "what validation_step returns" if key == RETURNED_VALIDATION else key
            message = (
                f"The model overfits: the validation loss ({source}) rose from {best:.4g} at step {step} to "
                f"{values[-1]:.4g}, while the training loss fell from {then:.4g} to {now:.4g}. Use the checkpoint "
                "of that step, and stop earlier or regularise more."
            )
            yield Finding("overfitting", step, [key], message)
            return
