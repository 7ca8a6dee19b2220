"""Findings about the loss, and the learning rate that drives it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .. import keys
from ..keys import RATES, RETURNED_VALIDATION, finite, matching, training_loss, validation_losses
from ..run import Run
from .evidence import Finding, head, median, shifted, spike_finding, tail, times, usual_level, when

_MOST_JUMPS = 1000
_LEAST_ROWS = 6  # to compare the early loss with the late one
_LAST_STEPS = 3  # fewer non-finite steps at a run's end may be one bad batch


def rate_jumps(run: Run) -> Iterator[Finding]:
    for key in matching(run.metrics, "lr/max") + matching(run.metrics, RATES):
        rates = finite(run.metrics, key)
        jumps = _harmful(run, rates, _jumps(rates))
        if not jumps:
            continue
        step = jumps[0]
        before = rates.shift()[step]
        lower = rates.index[(rates.index > step) & (rates < np.sqrt(rates[step] * before))]
        which = "" if key == "lr/max" else f" ({key})"
        headline = f"The learning rate{which} rose {times(rates[step] / before)} {when(rates, step)}"
        details = f"It went from {before:.3g} to {rates[step]:.3g}."
        if len(lower):
            details += f" It was down again by step {lower[0]}."
        if len(jumps) > 1:
            details += f" It jumped {len(jumps)} times, last {when(rates, jumps[-1])}."
        cure = "Check the scheduler, and any code that sets the rate."
        yield Finding("rate_jump", step, [key], headline, details, cure)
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


def _harmful(run: Run, rates: pd.Series, places: np.ndarray) -> list[int]:
    """A cyclic schedule also jumps, but only back to its peak, and does no harm."""
    if not len(places):
        return []
    peaks, _, spike_places = _loss_spikes(run.metrics)
    loss_spikes = peaks.index.to_numpy()[spike_places]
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


def _loss_spikes(metrics: pd.DataFrame) -> tuple[pd.Series, np.ndarray, np.ndarray]:
    """The windows' peaks, their usual level, and the places of those that stand out."""
    peaks = finite(metrics, "loss/max" if "loss/max" in metrics else "loss/mean")
    usual = usual_level(peaks, at_least=2)
    excess = peaks.to_numpy() - usual
    stands_out = excess > np.fmax(abs(usual) / 2, (median(head(peaks)) - usual) / 4)
    if stands_out.any():
        stands_out &= excess > 15 * peaks.diff().abs().rolling(101, center=True, min_periods=1).median().to_numpy()
    return peaks, usual, np.flatnonzero(stands_out)


def has_diverged(run: Run) -> bool:
    """Whether the run ends with non-finite weights or steps, or with a loss far above its first."""
    with np.errstate(all="ignore"):
        return bool(_ends_nonfinite(run)) or _blown_up_loss(run) is not None


def _blown_up_loss(run: Run) -> str | None:
    """The key of a loss that ends far above its first."""
    means = training_loss(run)
    if len(means) < _LEAST_ROWS:
        has_blown_up = _has_grown_hundredfold(means)
    else:
        is_high = median(tail(means)) > 2 * abs(min(means.iloc[0], median(head(means))))
        has_blown_up = is_high and _lasting_rise(run, means) is not None
    if has_blown_up:
        return keys.training_loss_key(run)
    # The last row of training may hold one bad batch. A validation tells that the weights are ruined.
    return next((key for key in validation_losses(run) if _has_grown_hundredfold(run.metrics[key].dropna())), None)


def _has_grown_hundredfold(losses: pd.Series) -> bool:
    return len(losses) > 1 and losses.iloc[-1] > 100 * abs(losses.iloc[0]) > 0


def _ends_nonfinite(run: Run) -> bool:
    last_steps = dict(zip(run.incidents["kind"], run.incidents["step"], strict=True))
    if last_steps.get("nonfinite_weights", -1) > last_steps.get("rollback", -1):
        return True
    if "nonfinite" in last_steps:
        bad_steps = set(run.incidents["step"][run.incidents["kind"] == "nonfinite"])
        if bad_steps.issuperset(range(run.steps - _LAST_STEPS, run.steps)):
            return True
    if not run.ends_with_nan(keys.training_loss_key(run)):
        return False
    good_steps = training_loss(run).index
    return run.status == "failed" or not len(good_steps) or run.steps - good_steps[-1] > _LAST_STEPS


def loss(run: Run) -> Iterator[Finding]:
    blown_up = _blown_up_loss(run)
    if blown_up in validation_losses(run) and any(validation_loss(run)):  # which tells more of the cause
        blown_up = None
    key = blown_up or keys.training_loss_key(run)
    means = run.metrics[key].dropna() if blown_up in validation_losses(run) else training_loss(run)
    step = means.idxmin() if blown_up else _lasting_rise(run, means)
    if step is not None:
        headline = f"{'The run diverged: its' if blown_up else 'The'} loss rose and did not recover"
        details = f"It was {means[step]:.4g} around step {step}, and ends at {means.iloc[-1]:.4g}."
        cure = "Unless the task got harder, lower the learning rate, and go back to before the rise."
        yield Finding("loss_rose", step, [key], headline, details, cure)
    elif finding := spike_finding(run, "loss_spike", "loss", *_loss_spikes(run.metrics)):
        yield finding


def _lasting_rise(run: Run, means: pd.Series) -> int | None:
    """The step of the lowest loss before it."""
    if len(means) < _LEAST_ROWS:
        return None
    smooth = means.rolling(len(tail(means)), center=True, min_periods=2).median()
    best = np.fmin.reduce(smooth.to_numpy())
    late = median(tail(means))
    # The sum of several optimizers' losses grows severalfold in a healthy GAN.
    least_rise = 10 * max(abs(best), 1) if "loss/opt1/mean" in run.metrics else abs(best) / 4
    if not late - best > max(least_rise, (median(head(means)) - best) / 4):
        return None
    step = smooth.idxmin()
    # A blow-up makes a run noisy. The rows before it can stand for the noise if they are many, or long.
    settled = len(means) >= 50 or means.index[-1] - means.index[0] >= 20 * (len(means) - 1)
    noise = means.loc[:step].diff().abs().quantile(interpolation="lower") if settled else np.nan
    return step if late - best > 6 * np.fmin(noise, median(means.diff().abs())) else None


def validation_loss(run: Run) -> Iterator[Finding]:
    for key in validation_losses(run):
        held_out = finite(run.metrics, key)
        values = held_out.to_numpy()
        if len(values) < 4:
            continue
        best = values.min()
        noise = -np.diff(values[-3:]).min()  # a loss that falls this far by itself may have been lucky at its best
        if values[-3:].min() - best <= max(abs(best) / 4, (values[0] - best) / 4, noise):
            continue
        step = held_out.idxmin()
        training = training_loss(run)
        # The first validations may come before the first row of training.
        then = median(training.loc[:step].iloc[-5:] if len(training.loc[:step]) else training.iloc[:1])
        now = median(tail(training))
        if not now < then:
            continue
        source = "what validation_step returns" if key == RETURNED_VALIDATION else key
        details = (
            f"The validation loss ({source}) rose from {best:.4g} at step {step} to {values[-1]:.4g}, while the "
            f"training loss fell from {then:.4g} to {now:.4g}."
        )
        if values[0] == best and now * values[-1] < 0:
            headline = "The training and the validation loss have opposite signs, and move apart"
            yield Finding("loss_sign", step, [key], headline, details, "Check the sign of each: lower must be better.")
        else:
            cure = "Use the checkpoint of that step, and stop earlier or regularise more."
            yield Finding("overfitting", step, [key], f"The model overfits after step {step}", details, cure)
        return
