"""Findings from failures, incidents and counters."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from .. import names
from ..columns import GRAD, LOSS_SCALE, RATE_SCALE, finite, matching, of_optimizer
from ..data import RunData
from ..episodes import CHECKS_NOT_RUN, FINDING, Episodes, advice, counted
from .evidence import Finding, times, when

_MOST_STEPS = 5
_MESSAGE_LENGTH = 400
_ERROR_LENGTH = 300


class _Incident(NamedTuple):
    step: int
    kind: str
    message: str
    details: dict[str, Any]


def _incidents(run: RunData) -> list[_Incident]:
    if run.incidents.empty:
        return []
    return list(map(_Incident, *(run.incidents[name].tolist() for name in _Incident._fields)))


def _texts(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, (list, dict)) else []


def failure(run: RunData) -> Iterator[Finding]:
    last_steps = run.attempts["last_step"].tolist()
    if run.status == "failed":
        known = not pd.isna(last_steps[-1])
        error = run.attempts["error"].iloc[-1][:_ERROR_LENGTH].rstrip(". ")
        message = (
            f"The run failed{f' after step {last_steps[-1]}' if known else ''} with {error}. Mend that, and resume "
            "from the last checkpoint."
        )
        yield Finding("failed", last_steps[-1] if known else 0, [], message)
    replaced = run.attempts["replaced_incidents"].to_numpy()
    if len(places := replaced.nonzero()[0]):
        who = f"Attempt {places[0] + 1}" + (f" and {len(places) - 1} more" if len(places) > 1 else "")
        message = (
            f"{who} had {replaced.sum()} incident(s) in steps that a resume has replaced. To see them, give "
            "load_run one of that attempt's files."
        )
        yield Finding("replaced_incidents", last_steps[places[0]], [], message)


def reported_findings(run: RunData) -> Iterator[Finding]:
    """Those of Checkup. Another rank or a resume may have found the same again."""
    seen = set()
    for incident in _incidents(run):
        if incident.kind != FINDING:
            continue
        check = str(incident.details.get("check", FINDING))
        concerned = _texts(incident.details.get("names"))
        if (check, incident.message) not in seen:
            seen.add((check, incident.message))
            yield Finding(check, incident.step, concerned, incident.message)


def incidents(run: RunData) -> Iterator[Finding]:
    by_kind = defaultdict(list)
    for incident in _incidents(run):
        by_kind[incident.kind].append(incident)
    told_elsewhere = {FINDING, CHECKS_NOT_RUN}
    if "rollback" in by_kind:
        told_elsewhere.add("trial")
    if "lr_change" in by_kind and len(_lowered(run)):
        told_elsewhere.add("lr_change")
    for kind, group in by_kind.items():
        if kind in told_elsewhere:
            continue
        first = group[0]
        what = counted(kind, len(group))
        message = first.message[:_MESSAGE_LENGTH]
        if len(group) == 1:
            story = f"O{what[1:]}, {_where(group)}: {message}"
        else:
            story = f"{what}, {_where(group)}. The first: {message}{_largest(group) if kind == 'spike' else ''}"
        yield Finding(kind, first.step, _texts(first.details.get("layers")), f"{story} {advice(kind)}")


def _where(group: list[_Incident]) -> str:
    steps = list(dict.fromkeys(incident.step for incident in group))
    if len(steps) <= _MOST_STEPS:
        return f"at step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"
    episodes = Episodes()
    for incident in group:
        episodes.add(incident.step, incident.kind, incident.message)
    if len(episodes.all) <= _MOST_STEPS:
        return f"at steps {', '.join(episode.steps for episode in episodes.all)}"
    return f"in {len(episodes.all)} episodes from step {steps[0]} to {steps[-1]}"


def _largest(spikes: list[_Incident]) -> str:
    ratios = {
        spike.step: spike.details["norm"] / spike.details["usual_norm"]
        for spike in spikes
        if all(isinstance(value := spike.details.get(name), (int, float)) and value for name in ("norm", "usual_norm"))
    }
    step = max(ratios, key=ratios.__getitem__, default=None)
    if step is None or step == spikes[0].step:
        return ""
    return f" The largest, at step {step}, was {times(ratios[step])} the usual norm."


def _lowered(run: RunData) -> pd.Index:
    scale = finite(run.metrics, RATE_SCALE)
    return scale.index[scale.to_numpy() < 0.999]


def lowered_rate(run: RunData) -> Iterator[Finding]:
    if RATE_SCALE not in run.metrics or not len(lowered := _lowered(run)):
        return
    scale = finite(run.metrics, RATE_SCALE)
    if lowered[-1] == scale.index[-1]:
        end = f"It ends at {scale.iloc[-1]:.2g}×. Lower the schedule before you resume or repeat this run."
    else:
        back = scale.index[scale.index > lowered[-1]][0]
        end = f"It was back on schedule by step {back}. Check the schedule between these steps."
    changes = run.incidents["step"][run.incidents["kind"] == "lr_change"]
    step = changes.iloc[0] if len(changes) else lowered[0]
    start = f"at step {step}" if len(changes) else when(scale, step)
    message = f"Rollback lowered the learning rate, first {start}, to about {scale.min():.2g}× the scheduled one. {end}"
    yield Finding("rate_lowered", step, [], message)


def unreported_nonfinite(run: RunData) -> Iterator[Finding]:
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
        message = f"The {what} was non-finite (NaN or infinite) {total:.0f} time(s), first {when(counts, step)}."
        yield Finding("nonfinite", step, [key], f"{message} {advice('nonfinite')}")


def nonfinite_metrics(run: RunData) -> Iterator[Finding]:
    """A loss that ends as NaN, where a plot or a table would show its last good value."""
    broken = [key for key in names.worth_drawing(run.logged) if names.is_loss(key) and run.ends_with_nan(key)]
    if broken:
        step = min(run.logged_nans[key][0] for key in broken)
        message = (
            f"The last value of {', '.join(broken)} is NaN, and the first NaN was at step {step}. One bad batch "
            "spoils the mean of an epoch: look for such a batch, and check that the weights are finite."
        )
        yield Finding("nonfinite_metric", step, broken, message)


def loss_scale(run: RunData) -> Iterator[Finding]:
    if LOSS_SCALE not in run.metrics:
        return
    scale = finite(run.metrics, LOSS_SCALE)
    if len(scale) and scale.iloc[-1] <= min(1, scale.max() / 16):
        message = (
            f"The loss scale fell from {scale.max():g} to {scale.iloc[-1]:g} by step {scale.idxmin()}: the "
            "gradients overflow even unscaled. Train in bf16, or lower the learning rate."
        )
        yield Finding("loss_scale", scale.idxmin(), [LOSS_SCALE], message)
