"""Joins a run's attempts into tables, in which a replayed step appears once."""

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from ..storage.secrets import without_secrets
from . import keys
from .attempts import Attempt
from .files import Line

_LATEST_TIME = 2**33  # pandas holds no later one


def _kept(chain: list[Attempt], kind: str) -> list[list[Line]]:
    """Each attempt's lines, without those that a later attempt has replaced."""
    kept = []
    end = math.inf  # the step at which a later attempt took over
    saved = None  # the time of the last line before the checkpoint that it began from
    for attempt in reversed(chain):
        lines = attempt.lines[kind]
        kept.append(lines if end == math.inf else [line for line in lines if _stands(line, end, saved)])
        if attempt.first_step is not None:
            end = min(end, attempt.first_step)
        saved = _seconds(attempt.parent or {}, "written")
    return kept[::-1]


def _stands(line: Line, end: float, saved: float | None) -> bool:
    if saved is None or (written := _seconds(line)) is None:
        return line["step"] < end
    if written <= saved:  # inside an accumulation, the step that goes on may already have lines
        return line["step"] <= end
    return line["step"] < end and not line.get("provisional")


def metrics(chain: list[Attempt]) -> tuple[pd.DataFrame, dict[str, str], dict[str, list[int]]]:
    """The table, the stage of each of the user's columns, and the steps at which these or a mean loss were NaN."""
    rows = [line for lines in _kept(chain, "row") for line in lines]
    # Most rows have the keys of many others, and each such group goes into the table as one block.
    blocks: dict[tuple[str | None, tuple[str, ...]], list[int]] = defaultdict(list)
    for place, line in enumerate(rows):
        blocks[line.get("stage"), tuple(line["metrics"])].append(place)
    columns = _column_names(list(blocks))
    places = {column: place for place, column in enumerate(dict.fromkeys(["step", "epoch", *columns.values()]))}
    steps, positions = np.unique(np.array([line["step"] for line in rows], dtype=np.int64), return_inverse=True)
    table = np.full((len(steps), len(places)), np.nan)
    source = np.full(table.shape, -1, dtype=np.int32)  # of two values for one cell, the later line's counts
    for (stage, names), members in blocks.items():
        numbers = itertools.chain.from_iterable([rows[place]["metrics"].values() for place in members])
        values = np.fromiter(numbers, dtype=float).reshape(len(members), len(names))
        cells = np.ix_(positions[members], np.array([places[columns[stage, key]] for key in names], dtype=int))
        order = np.array(members)[:, None]
        table[cells] = np.where(order > source[cells], values, table[cells])
        source[cells] = np.maximum(order, source[cells])
    frame = pd.DataFrame(table, index=pd.Index(steps), columns=list(places))
    frame["step"] = steps
    if np.isfinite(table[:, places["epoch"]]).all():
        frame["epoch"] = frame["epoch"].astype("int64")

    logged = {
        column: stage or keys.stage_by_name(key)
        for (stage, key), column in columns.items()
        if column not in ("step", "epoch") and (stage is not None or not keys.is_kit_key(key))
    }
    is_nan = np.isnan(table) & (source >= 0)
    nans = {column: steps[is_nan[:, places[column]]].tolist() for column in logged}
    nans = _nan_means(table, places, steps) | nans
    # As in callback_metrics, the name that the user wrote stands for the value of the epoch.
    for column in list(logged):
        plain = keys.unforked(column)
        if plain and plain not in frame and len(keys.forks_of(plain, logged)) == 2 and not keys.is_step_fork(column):
            frame[plain] = frame[column]
            logged[plain] = logged[column]
            nans[plain] = nans[column]
    return frame, logged, {column: found for column, found in nans.items() if found}


def _nan_means(table: np.ndarray, places: dict[str, int], steps: np.ndarray) -> dict[str, list[int]]:
    """The kit's means leave non-finite values out, and count them. A row that had no other value lacks the mean."""
    nans = {}
    for key, place in places.items():
        is_validation = key == keys.RETURNED_VALIDATION
        counter = f"{key}_nonfinite" if is_validation else key.removesuffix("mean") + "nonfinite"
        if counter in places:
            rows = np.flatnonzero(~np.isnan(table[:, places[counter]]))
            counts = table[rows, places[counter]]
            new = counts if is_validation else np.diff(counts, prepend=0)
            nans[key] = steps[rows[(new > 0) & np.isnan(table[rows, place])]].tolist()
    return nans


def _column_names(blocks: list[tuple[str | None, tuple[str, ...]]]) -> dict[tuple[str | None, str], str]:
    """A name that is used twice stays with the kit, or else with the earlier stage. The other adds its stage."""
    ranking = {stage: rank for rank, stage in enumerate([None, *keys.STAGES])}
    owners: dict[str, str | None] = {"step": None}
    for stage, names in sorted(blocks, key=lambda block: ranking.get(block[0], len(ranking))):
        for key in names:
            owners.setdefault(key, stage)
    return {
        (stage, key): key if owners[key] == stage or key == "epoch" else f"{key} ({stage})"
        for stage, names in blocks
        for key in names
    }


def _columns(lines: list[Line], *names: str) -> dict[str, Any]:
    steps = np.array([line["step"] for line in lines], dtype=np.int64)
    return {"step": steps} | {name: [line.get(name) for line in lines] for name in names}


def incidents(chain: list[Attempt]) -> pd.DataFrame:
    lines = [line for lines in _kept(chain, "incident") for line in lines]
    lines.sort(key=lambda line: (line["step"], _seconds(line) or 0))
    columns = _columns(lines, "epoch", "batch_idx", "rank", "kind", "message", "details")
    texts = {} if lines else dict.fromkeys(("kind", "message"), np.empty(0, object))
    return pd.DataFrame(columns | texts | {"time": _times(lines)})


def spikes(chain: list[Attempt]) -> pd.DataFrame:
    lines = [line for lines in _kept(chain, "spike") for line in lines]
    columns = _columns(lines, "loss", "grad_norm", "layer", "batch_idx")
    for name in ("loss", "grad_norm"):
        columns[name] = np.array([each if isinstance(each, (int, float)) else None for each in columns[name]], float)
    return pd.DataFrame(columns)


def attempts(chain: list[Attempt]) -> pd.DataFrame:
    def count(lines: list[Line]) -> int:
        return sum(line["kind"] != "failed" for line in lines)  # the status tells that

    kept = zip(chain, _kept(chain, "incident"), strict=True)
    return pd.DataFrame(
        {
            "started": _times([attempt.start for attempt in chain]),
            "first_step": pd.array([attempt.first_step for attempt in chain], dtype="Int64"),
            "last_step": pd.array([attempt.last_step for attempt in chain], dtype="Int64"),
            "status": [attempt.end.get("status", "unfinished") for attempt in chain],
            "error": [without_secrets(attempt.end.get("error", "")) for attempt in chain],
            "replaced_incidents": [count(attempt.lines["incident"]) - count(lines) for attempt, lines in kept],
        }
    )


def ranks(chain: list[Attempt]) -> pd.DataFrame:
    columns: Line = next((each.lines["ranks"][-1]["columns"] for each in reversed(chain) if each.lines["ranks"]), {})
    frame = pd.DataFrame({name: pd.Series(values, dtype=float) for name, values in columns.items() if name != "rank"})
    return frame.rename_axis("rank")


def _seconds(line: Line, field: str = "time") -> float | None:
    seconds = line.get(field)
    return seconds if isinstance(seconds, (int, float)) and 0 <= seconds <= _LATEST_TIME else None


def _times(lines: list[Line]) -> pd.DatetimeIndex:
    return pd.to_datetime(np.array([_seconds(line) for line in lines], dtype=float), unit="s", utc=True)
