"""Brings up to date the state that earlier releases stored in checkpoints: one function for each owner."""

import math
from statistics import median
from typing import Any

Fields = dict[str, Any]

_RANGES_IN_DEVIATIONS = 9.0  # three times the range of ten normal values


def rollback(state: Fields) -> Fields:
    """Versions 1 and 2. A comparison under way is dropped: if the loss is still high, it begins anew."""
    if state["version"] == 1:
        snapshot, losses = _snapshot_of_version_1(state)
        level = median(losses) if losses else math.nan
        noise = median(abs(loss - level) for loss in losses) if losses else 0.0
        pacing = {"retries": state["retries"], "last_step": 0, "last_to_step": -1}
        held = {index: list(brake["highest"]) for index, brake in state["brakes"].items() if brake["holds"]}
        limits = {index: {"ceilings": rates, "tops": [], "configured": rates} for index, rates in held.items()}
    else:
        latest: Fields = [{}, *state["snapshots"]["kept"]][-1]
        names = ("step", "rates", "is_stand_in", "weights", "rest", "statistics")
        snapshot = {name: latest[name] for name in names} if latest.get("weights") is not None else None
        level = latest.get("level", math.nan)
        noise = latest.get("noise", 0.0)
        pacing = {name: state["pacing"][name] for name in ("retries", "last_step", "last_to_step")}
        limits = _limits(state["limits"])
    rule = {}
    if snapshot is not None:
        snapshot["statistics"] = {key: _statistics(key, each) for key, each in snapshot["statistics"].items()}
        if math.isfinite(level):
            rule = {"first": level, "level": level, "margin": _RANGES_IN_DEVIATIONS * noise, "steps": snapshot["step"]}
    progress = {"count": state["count"], "scales": list(state["scales"]), **pacing}
    return {"in_a_row": state["in_a_row"], "rule": rule, "progress": progress, "limits": limits, "snapshot": snapshot}


def _snapshot_of_version_1(state: Fields) -> tuple[Fields | None, list[float]]:
    """With the recent losses that were no spikes."""
    old = (state["snapshots"] or {}).get("snapshot")
    if not old:
        return None, []
    rest, statistics = old["rest"]
    recent = [detector["series"]["loss"][0][-10:] for detector in state["detectors"].values()]
    losses = [sum(step) for step in zip(*recent, strict=False)]
    return {"step": old["step"], "weights": old["weights"], "rest": rest, "statistics": statistics}, losses


def _statistics(key: str, statistics: Any) -> Any:
    """A snapshot holds other callbacks' statistics, in their forms of that time."""
    return spike_guard(statistics) if key.startswith("SpikeGuard") else statistics


def _limits(limits: dict[int, Fields]) -> dict[int, Fields]:
    """A lasting ceiling stays. A dip that would have recovered by itself ends at once."""
    return {index: {key: each[key] for key in ("ceilings", "tops", "configured")} for index, each in limits.items()}


def spike_guard(state: Fields) -> Fields:
    """Versions 1 and 2 kept the recent norms as logarithms, and version 2 the greatest spikes."""
    histories = {}
    for index, detector in state["detectors"].items():
        records = detector.get("records", [[0.0, 0.0], [0.0, 0.0]])
        histories[index] = {
            "norms": [math.exp(value) for value in detector["series"]["log_norm"][0]],
            "losses": list(detector["series"]["loss"][0]),
            "records": [list(pair) for pair in records],
            "streak": [list(pair) for pair in detector.get("streak", ())],
        }
    return {"in_a_row": state["in_a_row"], "histories": histories}


def update_limit(state: Fields) -> Fields:
    """Version 1 did not count the updates, so the run is taken to be past its first ones."""
    progress = {}
    for index, old in state["progress"].items():
        kept = {name: old[name] for name in ("squares", "started_at_zero", "highest_rate")}
        progress[index] = {**kept, "updates": 1000, "told_rate": old["printed_rate"]}
    return {"limits": _limits(state["limits"]), "progress": progress, "window": state["window"]}


def lr_schedule(state: Fields) -> Fields:
    """Version 1 held each group's peak by its place, and the run's length as a total for the Trainer's limits."""
    if state["version"] > 1:
        return state
    max_steps, max_epochs = state["for"] or (-1, None)
    is_by_epochs = (max_epochs or 0) > 0 and (max_steps < 0 or state["total_steps"] < max_steps)
    per_epoch = {0: state["total_steps"] / max_epochs} if is_by_epochs else {}
    peaks = {index: dict(enumerate(rates)) for index, rates in state["peaks"].items()}
    return {"updates": state["updates"], "peaks": peaks, "length": {"per_epoch": per_epoch}, "start": None}


def resume_point(value: Any) -> Any:
    """Version 1 stored a rank's point as it is, with a tensor for each random state."""
    if type(value) is dict and value.keys() == {"as_bytes"}:
        return value["as_bytes"].cpu().numpy().tobytes()
    if type(value) is dict:
        return {key: resume_point(item) for key, item in value.items()}
    return type(value)(map(resume_point, value)) if type(value) in (list, tuple) else value
