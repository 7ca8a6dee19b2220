"""Reading version 1 of Rollback's state."""

from dataclasses import asdict
from typing import Any

from ..rates import RateLimit
from .history import LossHistory
from .pacing import Record
from .rule import Progress
from .snapshots import Snapshot


def histories_from_version_1(statistics: dict[str, Any], z_threshold: float, warmup_steps: int) -> dict[int, Any]:
    """Its spike detectors knew the recent losses."""
    histories = {}
    for index, detector in statistics["detectors"].items():
        history = LossHistory(z_threshold, warmup_steps)
        for loss in detector["series"]["loss"][0]:
            history.add(loss, is_game=False)
        history.start = detector["start"].get("loss", history.start)
        histories[index] = history.state_dict()
    return histories


def from_version_1(state: dict[str, Any], recovery_steps: int) -> dict[str, Any]:
    """A trial is dropped: if the loss is still high, its snapshot is compared anew."""
    stored = state["snapshots"]
    kept = [Snapshot(0)] if stored else []
    if old := stored.get("snapshot"):
        rest, statistics = old["rest"]
        kept = [
            Snapshot(old["step"], age=old["healthy_steps"], weights=old["weights"], rest=rest, statistics=statistics)
        ]
    brakes = state["brakes"]
    worked = {index: list(brake["highest"]) for index, brake in brakes.items()}
    limits = {index: _limit(brake, recovery_steps) for index, brake in brakes.items() if brake["share"] is not None}
    return {
        **state,
        "rule": {"now": asdict(Progress()), "comparison": None},
        "pacing": asdict(Record(state["retries"], worked=worked)),
        "limits": limits,
        "is_held": False,
        "begins_step": True,
        "probed": [],
        "snapshots": {"steps": stored.get("steps", 0), "kept": [vars(snapshot) for snapshot in kept]},
    }


def _limit(brake: dict[str, Any], recovery_steps: int) -> dict[str, Any]:
    limit = RateLimit(configured=list(brake["highest"]))
    if brake["holds"]:
        limit.cap(brake["highest"])
    if brake["progress"] < recovery_steps:
        limit.start_dip(brake["share"], recovery_steps)
        limit.recovered = brake["progress"]
    return asdict(limit)
