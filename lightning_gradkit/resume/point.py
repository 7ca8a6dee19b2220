"""Where one rank stands in a ``fit``, and the form in which a checkpoint stores that."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from ..core.names import short_list
from ..core.sample import is_readable
from ..core.storable import storable
from ..legacy import old_states
from ..storage.secrets import describe_error
from .streams import States

# Each stage names what has been done. The rest is done on resuming.
FRESH = "fresh"  # no batch yet
IN_BATCH = "in_batch"  # never stored: such a point is moved to the batch's start or end
TRAINED = "trained"  # validation may be due
VALIDATED = "validated"  # plateau schedulers and the loggers' step are due
BETWEEN = "between_batches"
EPOCH_ENDING = "epoch_ending"  # the epoch's plateau schedulers are due
EPOCH_OVER = "epoch_over"

_PROTOCOL = 4
_ERROR_LENGTH = 300


class Counters(TypedDict):
    batches: int  # in this epoch
    total_batches: int
    last_batch: bool
    logger_step: int


def _no_counts() -> Counters:
    return {"batches": 0, "total_batches": 0, "last_batch": False, "logger_step": 0}


@dataclass
class Point:
    """A stage, and all else that one rank needs to go on from there. Older checkpoints leave fields at default."""

    stage: str = FRESH
    problems: list[str] = field(default_factory=list)  # why a resume from here is not exact

    # The loops
    epoch: int = 0
    counters: Counters = field(default_factory=_no_counts)
    validating: bool = False
    should_stop: bool = False
    stopped_by: str | None = None  # why a resume is to train no further
    module_hook: dict[str, Any] | None = None  # the outputs, if the module's on_train_batch_end is due
    metrics: dict[str, Tensor] = field(default_factory=dict)
    epoch_sums: list[dict[str, Any]] = field(default_factory=list)

    # The data. The lists have an entry for each loader.
    layout: dict[str, Any] = field(default_factory=dict)
    fetcher: dict[str, Any] = field(default_factory=dict)
    loaders: list[dict[str, Any]] = field(default_factory=list)
    ahead: list[int] = field(default_factory=list)  # batches that were fetched and not trained on
    validation_workers: list[bool] | None = None

    # Random state
    streams: list[States] = field(default_factory=list)
    other_streams: States = field(default_factory=dict)
    device: tuple[str, Any] = ("cpu", None)
    epoch_streams: States = field(default_factory=dict)  # at the epoch's start
    built: dict[str, Any] = field(default_factory=dict)  # the epoch and streams with which the loaders were built

    # The model and the callbacks. Of the flags, only those that the run changed: the script's own choice stands.
    trainable: dict[str, bool] = field(default_factory=dict)
    modes: dict[str, bool] = field(default_factory=dict)
    held: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None
    gradients: dict[str, Any] | None = None
    rates: list[float | None] = field(default_factory=list)  # if a hook that will run again has changed them
    weights_must_hold: bool = False  # the resume goes back to before some hooks, so their edits of weights must go
    fingerprints: dict[str, Any] | None = None
    rank_states: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, dict[str, Any]] | None = None  # their states from before the run's end

    @property
    def is_inside_epoch(self) -> bool:
        return self.stage not in (EPOCH_ENDING, EPOCH_OVER)


def brief(error: Exception) -> str:
    """For a problem, which a checkpoint stores."""
    return describe_error(error, _ERROR_LENGTH)


def or_unreadable(read: Callable[[], Point]) -> Point:
    """A checkpoint without a position is better than none: Lightning resumes from it in its own way."""
    try:
        return read()
    except Exception as error:  # noqa: BLE001 - after a fault, a loader or the device may raise anything
        return unreadable(error)


def unreadable(error: Exception) -> Point:
    return Point(problems=[f"the position could not be read when it was saved ({brief(error)})"])


class _Writer(pickle.Pickler):
    """Writes Python's own values, and a place in ``objects`` for anything else."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.objects: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is int:  # the marker itself
            return NotImplemented
        self.objects.append(_loadable(value))
        return int, (len(self.objects) - 1,)


def _loadable(value: Any) -> Any:
    """As ``weights_only=True`` loads it, whatever type a setting came in. A loader keeps its own arrays."""
    if isinstance(value, Tensor):
        plain = value.as_subclass(Tensor) if is_readable(value) else value
        return plain.detach().to("cpu", copy=True)
    return value if isinstance(value, np.ndarray) and value.ndim else storable(value)


class _Reader(pickle.Unpickler):
    """Imports and calls nothing, so it is as safe as ``weights_only=True``."""

    def __init__(self, data: bytes, objects: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("builtins", "int"):
            raise pickle.UnpicklingError(f"ExactResume's state is damaged: it asks for {module}.{name}.")
        return self._objects.__getitem__


def pack(point: Point) -> dict[str, Any]:
    """A copy in host memory. Its thousands of small values become one tensor, or rank 0 would handle each."""
    file = io.BytesIO()
    writer = _Writer(file)
    writer.dump(vars(point))
    return {
        "stage": point.stage,
        "logger_step": None if point.stage == FRESH else int(point.counters["logger_step"]),
        "problems": list(point.problems),
        "values": torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8),
        "objects": writer.objects,
    }


def has_position(packed: dict[str, Any] | None) -> bool:
    return packed is not None and not (packed["stage"] == FRESH and packed.get("problems"))


def absent_ranks(ranks: list[Any]) -> str:
    """Names those that took no part in the save, or could not read their point."""
    return short_list([str(rank) for rank, each in enumerate(ranks) if not has_position(each)])


def unpack(packed: dict[str, Any]) -> Point:
    if "values" in packed:
        values = _Reader(packed["values"].cpu().numpy().tobytes(), packed["objects"]).load()
    else:
        values = old_states.resume_point(packed)
    return Point(**{each.name: values[each.name] for each in fields(Point) if each.name in values})
