"""Joins a run's attempts into tables, in which a replayed step appears once."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from .reader import Attempt

_INCIDENT_COLUMNS = ["step", "epoch", "batch_idx", "rank", "kind", "message", "details", "time"]


def _first_step(attempt: Attempt) -> float:
    return min((line["step"] for line in attempt.lines["first_step"]), default=math.inf)


def _kept(chain: list[Attempt], index: int, kind: str) -> list[dict[str, Any]]:
    """An attempt's lines from before the step at which a later one took over."""
    end = min(map(_first_step, chain[index + 1 :]), default=math.inf)
    return [line for line in chain[index].lines[kind] if line["step"] < end]


def _timeline(chain: list[Attempt], kind: str) -> Iterator[dict[str, Any]]:
    for index in range(len(chain)):
        yield from _kept(chain, index, kind)


def metrics(chain: list[Attempt]) -> pd.DataFrame:
    by_step: dict[int, dict[str, float]] = {}
    for line in _timeline(chain, "row"):
        by_step.setdefault(line["step"], {}).update(line["metrics"], step=line["step"])
    steps = sorted(by_step)
    frame = pd.DataFrame([by_step[step] for step in steps], index=pd.Index(steps, dtype="int64"))
    first = ["step", "epoch"]
    return frame.reindex(columns=[*first, *(key for key in frame.columns if key not in first)])


def incidents(chain: list[Attempt]) -> pd.DataFrame:
    frame = pd.DataFrame(list(_timeline(chain, "incident")), columns=_INCIDENT_COLUMNS)
    frame["time"] = _times(frame["time"])
    return frame.sort_values(["step", "time"], kind="stable", ignore_index=True)


def attempts(chain: list[Attempt]) -> pd.DataFrame:
    rows = []
    for index, attempt in enumerate(chain):
        lines = attempt.lines
        # A rank that fails first makes the others fail, or has them stopped.
        end = min(lines["end"], key=lambda line: (line["status"] != "failed", line.get("time", 0)), default={})
        rows.append(
            {
                "started": next((line["time"] for line in lines["start"]), None),
                "first_step": next((line["step"] for line in lines["first_step"]), None),
                "last_step": max((line["step"] for line in lines["row"] + lines["incident"]), default=None),
                "status": end.get("status", "unfinished"),
                "error": end.get("error", ""),
                "replaced_incidents": len(lines["incident"]) - len(_kept(chain, index, "incident")),
            }
        )
    frame = pd.DataFrame(rows).astype({"first_step": "Int64", "last_step": "Int64"})
    return frame.assign(started=_times(frame["started"]))


def ranks(chain: list[Attempt]) -> pd.DataFrame:
    columns: dict[str, list[float]] = next(
        (a.lines["ranks"][-1]["columns"] for a in reversed(chain) if a.lines["ranks"]), {}
    )
    frame = pd.DataFrame({name: pd.Series(values, dtype=float) for name, values in columns.items()})
    return frame.drop(columns="rank", errors="ignore").rename_axis("rank")


def _times(seconds: pd.Series) -> pd.Series:
    seconds = pd.to_numeric(seconds, errors="coerce")
    return pd.to_datetime(seconds.where(seconds.between(0, 2**33)), unit="s", utc=True)
