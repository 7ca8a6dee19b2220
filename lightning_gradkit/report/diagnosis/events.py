"""Findings from failures, incidents, counters and the clock."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ...core.names import short_list
from .. import keys
from ..episodes import CHECKS_NOT_RUN, FINDING, counted, episodes_of
from ..keys import GRAD, LOSS_SCALE, RATE_SCALE, finite, matching, of_optimizer
from ..run import Run
from .evidence import MOST_NAMED, Finding, median, shortened, tail, times, when

_HEADLINE_LENGTH = 180
_SENTENCE_END = re.compile(r"(?<=[.?])\s+(?=[A-Z])")
_NOT_IN_A_HEADLINE = re.compile(r"^Non-finite gradients: | \(`.*`\)")  # what the tally says, and quoted code
_ADVICE = re.compile(r"(?:Add|Check|Give|Look|Lower|Make|Pass|Resume|Set|Train|Use|To \w+) ")
_CURES = {
    "nonfinite": "Look at the batches of these steps, and for an operation that overflows.",
    "nonfinite_weights": "Resume from a checkpoint before that step, with a lower learning rate or scaled inputs.",
    "nonfinite_loss": "Look for a batch whose targets are all masked.",
    "save_failed": "Check that the checkpoints' folder or bucket can be written, and has room.",
    "spike": "Look at the data of these steps, and lower the learning rate if spikes grow frequent.",
    "new_level": "Check what changed there: the data, the loss or the schedule.",
    "rollback": "Check the learning rate and the data just before it.",
    "lr_change": "Start the next run with a lower learning rate.",
    "stall": "Check the data loader, the storage and the other ranks at that time.",
    "inexact_resume": "For the ways to an exact resume, see docs/resume.md.",
    "loss_gradient_zero": "Check that this loss depends on the layer that is probed.",
    "loss_weight_kept": "Look for a loss term that overflows.",
}
# Collating in the training process takes a millisecond or so, which only a toy model notices.
_LEAST_WAIT_SECONDS = 0.003
_LEAST_SLOW_SECONDS = 30  # less is a passing disturbance


def _texts(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, (list, dict)) else []


def _split(message: str, details: dict[str, Any]) -> tuple[str, str, str]:
    """An incident's headline, details and cure: as it gives them, or else by its sentences."""
    sentences = _SENTENCE_END.split(message.strip())
    has_advice = len(sentences) > 1 and _ADVICE.match(sentences[-1])
    cure = str(details.get("cure") or (sentences[-1] if has_advice else ""))
    headline = str(details.get("headline") or sentences[0].rstrip("."))
    short = shortened(_NOT_IN_A_HEADLINE.sub("", headline), _HEADLINE_LENGTH)
    rest = message.strip().removesuffix(cure)
    return short, (rest.removeprefix(headline) if short == headline else rest).lstrip(".").strip(), cure


def failure(run: Run) -> Finding:
    error = run.attempts["error"].iloc[-1]
    short = shortened(_SENTENCE_END.split(error)[0].partition("\n")[0], _HEADLINE_LENGTH)
    headline = f"The run failed at step {run.steps} with {short.rstrip('.: ')}"
    cure = "Mend that, and resume from the last checkpoint." if run.steps else "Mend that, and start again."
    if run.diverged:
        cure = "It had diverged: mend the cause first, and go back to a checkpoint from before that."
    whole = f"The run failed at step {run.steps} with {error.rstrip('.: ')}. {cure}"
    return Finding("failed", run.steps, [], headline, "" if short == error else error, cure, whole)


def replaced_incidents(run: Run) -> Iterator[Finding]:
    replaced = run.attempts["replaced_incidents"].to_numpy()
    if len(places := replaced.nonzero()[0]):
        who = f"Attempt {places[0] + 1}" + (f" and {len(places) - 1} more" if len(places) > 1 else "")
        headline = f"{who} had {replaced.sum()} incident(s) in steps that a resume has replaced"
        cure = "To see them, give load_run one of that attempt's files."
        yield Finding("replaced_incidents", run.attempts["last_step"].iloc[places[0]], [], headline, "", cure)


def reported_findings(run: Run) -> Iterator[Finding]:
    """Those of Checkup. Another rank or a resume may have found the same again."""
    if run.incidents.empty:
        return
    for each in run.incidents[run.incidents["kind"] == FINDING].drop_duplicates("message").itertuples():
        check = str(each.details.get("check", FINDING))
        names = _texts(each.details.get("names"))
        yield Finding(check, each.step, names, *_split(each.message, each.details), each.message)


def incidents(run: Run) -> Iterator[Finding]:
    """One finding a kind, which tells the first incident of that kind."""
    told_elsewhere = {FINDING, CHECKS_NOT_RUN, "failed", "trial"}  # a trial changes nothing
    if len(_lowered(run)):
        told_elsewhere.add("lr_change")
    for kind in (kind for kind in run.incidents["kind"].unique() if kind not in told_elsewhere):
        group = run.incidents[run.incidents["kind"] == kind]
        first = next(group.itertuples())
        news, details, cure = _split(first.message, first.details)
        tally = _tally(kind, group)
        lead = f"{tally}. The first: " if len(group) > 1 else f"{tally}: "
        cure = cure or _CURES.get(kind, "")
        whole = f"{lead}{first.message.strip().removesuffix(cure).rstrip('. ')}. {cure}" if news else ""
        headline = lead + news if news else tally
        names = _texts(first.details.get("layers", first.details.get("names")))
        yield Finding(kind, first.step, names, headline, details, cure, whole)


def _tally(kind: str, group: pd.DataFrame) -> str:
    steps = group["step"].unique().tolist()
    places = steps if len(steps) <= MOST_NAMED else [episode.steps for episode in episodes_of(group)]
    what = counted(kind, len(group))
    return f"{what[0].upper()}{what[1:]}, at step{'s' * (len(steps) > 1)} {short_list(places)}"


def _lowered(run: Run) -> pd.Index:
    scale = finite(run.metrics, RATE_SCALE)
    return scale.index[scale.to_numpy() < 0.999]


def lowered_rate(run: Run) -> Iterator[Finding]:
    if not len(lowered := _lowered(run)):
        return
    scale = finite(run.metrics, RATE_SCALE)
    if lowered[-1] == scale.index[-1]:
        details = f"It ends at {scale.iloc[-1]:.2g}×."
        cure = "Lower the schedule before you resume or repeat this run."
    else:
        details = f"It was back on schedule by step {scale.index[scale.index > lowered[-1]][0]}."
        cure = "Check the schedule at these steps."
    changes = run.incidents["step"][run.incidents["kind"] == "lr_change"]
    step = changes.iloc[0] if len(changes) else lowered[0]
    start = f"at step {step}" if len(changes) else when(scale, step)
    headline = f"Rollback lowered the learning rate, first {start}, to about {scale.min():.2g}× the scheduled one"
    yield Finding("rate_lowered", step, [], headline, details, cure)


def unreported_nonfinite(run: Run) -> Iterator[Finding]:
    for key in matching(run.metrics, f"loss/nonfinite|{GRAD}nonfinite"):
        counts = finite(run.metrics, key)
        total = counts.to_numpy().max(initial=0)
        if not total or run.incidents["kind"].isin(["nonfinite", "nonfinite_loss"]).any():
            continue
        # A scaler finds its scale by overflowing now and then.
        if key != "loss/nonfinite" and LOSS_SCALE in run.metrics and total < 20 + counts.index[-1] / 20:
            continue
        what = "loss" if key == "loss/nonfinite" else f"gradient{of_optimizer(key)}"
        step = counts.gt(0).idxmax()
        headline = f"The {what} was NaN or infinite {total:.0f} time(s), first {when(counts, step)}"
        yield Finding("nonfinite", step, [key], headline, "", _CURES["nonfinite"])


def nonfinite_metrics(run: Run) -> Iterator[Finding]:
    """A loss that ends as NaN, where a plot or a table would show its last good value."""
    broken = [key for key in keys.worth_drawing(run.logged) if keys.is_loss(key) and run.ends_with_nan(key)]
    if broken:
        step, key = min((run.logged_nans[key][0], key) for key in broken)
        details = f"Its first NaN came {when(finite(run.metrics, key), step)}. One bad batch spoils an epoch's mean."
        cure = "Look for such a batch, and check that the weights are finite."
        yield Finding("nonfinite_metric", step, broken, f"The last value of {', '.join(broken)} is NaN", details, cure)


def loss_scale(run: Run) -> Iterator[Finding]:
    scale = finite(run.metrics, LOSS_SCALE)
    if len(scale) and scale.iloc[-1] <= min(1, scale.max() / 16):
        headline = f"The loss scale fell from {scale.max():g} to {scale.iloc[-1]:g} by step {scale.idxmin()}"
        cure = "Train in bf16, or lower the learning rate."
        yield Finding("loss_scale", scale.idxmin(), [LOSS_SCALE], headline, "Even unscaled gradients overflow.", cure)


def data_wait(run: Run) -> Iterator[Finding]:
    waits = finite(run.metrics, "data/wait_seconds")
    # The first row holds the start of the loader's workers.
    least_rows = max(len(waits) / 4, min(2, len(waits)), 1)
    if (waits.to_numpy() >= _LEAST_WAIT_SECONDS).sum() < least_rows:
        return
    shares = finite(run.metrics, "data/wait_share")
    if shares.empty:
        shares = waits / finite(run.metrics, "speed/step_seconds")
    slow = waits.index[(shares.reindex(waits.index).to_numpy() >= 0.25) & (waits.to_numpy() >= _LEAST_WAIT_SECONDS)]
    if len(slow) < least_rows:
        return
    who = "Training waits"
    slowest = finite(run.metrics, "data/slowest_rank").reindex(slow).value_counts(normalize=True)
    if run.job.get("world_size", 1) != 1 and len(slowest):
        who = f"Rank {slowest.index[0]:.0f} waits" if slowest.iloc[0] >= 0.7 else "Several ranks wait"
    headline = f"{who} for data: {1000 * median(waits[slow]):,.0f} ms a batch, {median(shares[slow]):.0%} of the step"
    details = f"That holds for {len(slow)} of {len(waits)} rows, the first {when(waits, slow[0])}."
    cure = "Give the DataLoader more workers, or prepare the data in advance."
    yield Finding("data_wait", slow[0], [], headline, details, cure)


def slowdown(run: Run) -> Iterator[Finding]:
    seconds = finite(run.metrics, "speed/step_seconds")
    if len(seconds) < 10:
        return
    last = tail(seconds)
    early = median(seconds.iloc[: len(last)])
    late = median(last)
    if late >= 2 * early > 0 and late * (last.index[-1] - last.index[0]) >= _LEAST_SLOW_SECONDS:
        details = f"A step took {early:.3g} s at first, and takes {late:.3g} s now."
        cure = "Look for a list or a graph that grows with each step, and for other load on the machine."
        yield Finding("slowdown", last.index[0], [], f"Training slowed {times(late / early)}", details, cure)
