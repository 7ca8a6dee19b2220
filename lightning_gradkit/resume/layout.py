"""What has to stay the same for a position to mean the same, and where to go on if it has not."""

import math
from typing import Any

from ..engine.framework import pl
from .loader_tap import LoaderTap, length_of
from .stages import BETWEEN, TRAINED, VALIDATED, Point

ACCUMULATION = "accumulate_grad_batches"
_CHANGES_NAMED = 2  # the number of batches follows from the others


def layout_of(trainer: pl.Trainer, taps: list[LoaderTap]) -> dict[str, Any]:
    return {
        "world size": trainer.world_size,
        "batch size": [_batch_size(each.loader) for each in taps],
        "number of batches": [length_of(each.loader) for each in taps],
        ACCUMULATION: trainer.accumulate_grad_batches,
    }


def adapt(point: Point, trainer: pl.Trainer, taps: list[LoaderTap]) -> list[str]:
    """With another world size, batch size or dataset, move ``point`` to the same number of samples.

    Returns what has changed.
    """
    then = point["layout"]
    now = layout_of(trainer, taps)
    names = [name for name in then if then[name] != now[name] and name != ACCUMULATION]
    if not names:
        return []
    batches = point["counters"]["batches"] * _global_batch_size(then) // _global_batch_size(now)
    batches -= batches % trainer.accumulate_grad_batches
    limit = trainer.num_training_batches
    finished = point["counters"]["last_batch"] or batches >= limit
    if finished and not math.isinf(limit):
        batches = int(limit)
    ahead = int(any(each.looks_ahead for each in taps) and not finished)
    same_loaders = len(taps) == len(point["loaders"])
    loaders = []
    for index, length in enumerate(now["number of batches"]):
        state = {**point["loaders"][index if same_loaders else 0], "checksums": []}
        if same_loaders and state["native"] and "world size" not in names:
            state["native"] = state["native"][-1:]
        else:
            count = (batches + ahead - 1) % length + 1 if length and batches else batches + ahead
            state.update(count=count, ended=False, log={}, native=[])
        loaders.append(state)
    counters = {**point["counters"], "batches": batches, "last_batch": finished}
    if point["stage"] in (TRAINED, VALIDATED) and not finished:
        counters["logger_step"] += not point["gradients"]
        point["stage"] = BETWEEN
    point.update(loaders=loaders, counters=counters, ahead=[ahead] * len(taps), gradients=None)
    point.update(module_hook=None, fetcher={"fetched": batches, "cycled": []})
    return [f"the {name} changed from {_show(then[name])} to {_show(now[name])}" for name in names[:_CHANGES_NAMED]]


def _batch_size(loader: Any) -> int | None:
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), None)


def _global_batch_size(layout: dict[str, Any]) -> int:
    return layout["world size"] * (layout["batch size"][0] or 1)


def _show(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
