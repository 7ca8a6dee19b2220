"""From a non-finite step to its line, its rows and its samples, by running its batches again."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..core.batch_size import sample_count
from ..core.devices import set_generator_state
from ..core.names import short_list
from ..engine.collectives import has_ranks
from ..engine.framework import pl
from ..engine.gradient_callback import pass_of
from ..engine.kept_state import CannotRepeat, state_kept, stopped_at
from ..engine.patches import shadow
from ..engine.second_run import second_run, step_losses
from . import compat
from .bad_batches import KeptBatch, KeptBatches, fields_of, take_rows
from .nan_origin import Origin, OriginTracer, Source, nonfinite_kind

_MOST_RUNS = 100
_MOST_RUNS_ALL_BAD = 16  # then the fault is not one of a few rows
_MOST_SECONDS = 30.0


@dataclass
class Cause:
    """``text`` is a clause that names the cause, or a sentence on why none was found."""

    is_found: bool
    text: str
    advice: str = "Check the loss, the learning rate and any hooks on the gradients."
    details: dict[str, Any] = field(default_factory=dict)


def find_cause(trainer: pl.Trainer, batches: KeptBatches) -> Cause:
    """It makes no collective, and changes nothing."""
    try:
        return _search(trainer, batches, time.monotonic() + _MOST_SECONDS)
    except Exception as error:  # noqa: BLE001 - a search that fails must not end the run
        return Cause(False, f"The search for the cause failed with {type(error).__name__}: {error}.")


def _search(trainer: pl.Trainer, batches: KeptBatches, deadline: float) -> Cause:
    # A batch without tokens may well give NaN, but none of that has reached the gradients.
    suspects = [kept for kept in batches.kept if kept.batch_idx not in pass_of(trainer).weightless_batches]
    try:
        for kept in suspects:
            if (origin := _trace_once(trainer, kept, deadline)) is not None:
                return _explain(trainer, batches, kept, origin, deadline)
    except CannotRepeat as reason:
        limit = f"Only the batch was checked, because the step cannot be run again: {str(reason).rstrip('.')}."
        if (found := _first_bad_field(suspects)) is None:
            return Cause(False, f"{limit} It is finite.")
        cause = _explain(trainer, batches, *found, deadline)
        return replace(cause, text=f"{cause.text} {limit}")
    if batches.dropped:
        text = f"{batches.dropped} of the step's batches were too large to keep, and the others are fine."
        return Cause(False, text, "Use NonFiniteGuard(save_batches=True), which keeps up to 100 MiB.")
    return Cause(False, "A second run of the step, without hooks on the parameters, gave finite gradients.")


def _trace_once(trainer: pl.Trainer, kept: KeptBatch, deadline: float, rows: list[int] | None = None) -> Origin | None:
    """The origin of the gradients, and not of the first non-finite value, which the step may have dealt with."""
    if time.monotonic() > deadline:
        raise CannotRepeat("it takes too long")
    module = trainer.lightning_module
    with state_kept(trainer, kept.batch):  # a dataset may hand out this very object again
        batch = kept.batch if rows is None else take_rows(kept.batch, rows)
        tracer = OriginTracer(module, fields_of(batch))
        with second_run(trainer, watch=tracer), torch.enable_grad(), ExitStack() as undo, stopped_at(deadline):
            shadow(undo, compat.step_counter(trainer), "completed", kept.global_step)  # a loss may start at some step
            torch.set_rng_state(kept.host_state)
            set_generator_state(trainer.strategy.root_device, kept.device_state)
            losses = step_losses(trainer, batch, kept.batch_idx, backward=True)
            results = [*(parameter.grad for parameter in module.parameters()), *(loss.detach() for loss in losses)]
        origin = next(filter(None, map(tracer.origin_of, results)), None)
    if origin is not None and origin.source is Source.FIELD and tracer.changes_field:
        return replace(origin, what=f"{origin.what}, perhaps because the step changes it in place")
    return origin


def _first_bad_field(suspects: list[KeptBatch]) -> tuple[KeptBatch, Origin] | None:
    for wanted, kept in product(("NaN", "inf", "-inf"), suspects):
        for name, values in fields_of(kept.batch).items():
            if nonfinite_kind(values) == wanted:
                return kept, Origin(Source.FIELD, f"{name} holds {wanted}")
    return None


def _explain(trainer: pl.Trainer, batches: KeptBatches, kept: KeptBatch, origin: Origin, deadline: float) -> Cause:
    details: dict[str, Any] = {"batch_idx": kept.batch_idx}
    text = origin.what
    if (place := origin.place) is not None:
        text += f" at {place.line}" if origin.source is Source.OPERATION else f", first used at {place.line}"
        if place.module:
            details["module"] = place.module
            text += f", in {place.module}"
    if origin.source is Source.WEIGHT:
        advice = "Check what wrote it: the learning rate, the optimizer or a loaded checkpoint."
        return Cause(True, f"{text}.", advice)
    if rows := _guilty_rows(trainer, kept, origin, deadline):
        details["rows"] = rows
        where = f"{_listed('row', rows)} of batch {kept.batch_idx}"
        if samples := batches.dataset_indices(trainer, kept, rows):
            details["samples"] = samples
            where = f"{_listed('sample', samples)} ({where})"
        text += f", for {where}"
    else:
        text += f", for batch {kept.batch_idx}"
    if has_ranks(trainer):
        text += f" on rank {trainer.global_rank}"
    advice = "Check that data, or keep that operation's input in its range."
    return Cause(True, f"{text}.", advice if origin.source is Source.OPERATION else "Check that data.", details)


def _listed(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {short_list(numbers)}"


def _guilty_rows(trainer: pl.Trainer, kept: KeptBatch, origin: Origin, deadline: float) -> list[int]:
    """Empty if the fault belongs to the whole batch, or if the rows cannot be told."""
    size = sample_count(kept.batch) or 0
    if size == 1:
        return [0]
    if origin.source is Source.FIELD:
        rows = _nonfinite_rows(fields_of(kept.batch)[origin.what.rpartition(" holds ")[0]], size)
        if 0 < len(rows) < size or origin.place is None:  # if all have one, it may be a mask
            return rows

    def gives_it(rows: list[int]) -> bool:
        found = _trace_once(trainer, kept, deadline, rows)
        return found is not None and (found.source, found.place) == (origin.source, origin.place)

    def is_bad(rows: list[int]) -> bool:
        """The step may need its usual number of rows. On a GPU, an index past the last one would end the process."""
        if trainer.strategy.root_device.type == "cpu":
            with suppress(CannotRepeat):
                return gives_it(rows)
        return gives_it((rows * size)[:size])

    with suppress(CannotRepeat):
        return halve(size, is_bad)
    return []


def _nonfinite_rows(values: Tensor, size: int) -> list[int]:
    if values.shape[:1] != (size,):
        return []
    bad = values.isnan() if values.isnan().any() else values.isinf()
    return bad.reshape(size, -1).any(1).nonzero().flatten().tolist()


def halve(size: int, is_bad: Callable[[list[int]], bool]) -> list[int]:
    """The rows that spoil the others. Each part is tried beside the good rows, as statistics of one row are NaN too."""
    good: list[int] = []
    guilty: list[int] = []
    parts = deque([list(range(size // 2)), list(range(size // 2, size))])
    for runs in range(_MOST_RUNS):
        if not parts or (runs == _MOST_RUNS_ALL_BAD and not good):
            break
        part = parts.popleft()
        if not is_bad(sorted(good + part)):
            good += part
        elif len(part) == 1:
            guilty += part
        else:
            parts += [part[: len(part) // 2], part[len(part) // 2 :]]
    if parts or not (good and guilty):
        return []
    # The fault may lie in the number of rows, or in a random draw for one place. So try as many rows as were good.
    trials = ((guilty + good)[: len(good)], (guilty + good[::-1])[: len(good)])
    return sorted(guilty) if any(map(is_bad, trials)) else []
