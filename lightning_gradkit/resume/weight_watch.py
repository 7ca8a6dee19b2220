"""Fingerprints for a checkpoint, which also tell whether its weights are those that the last update left."""

import zlib
from typing import Any

from torch import Tensor

from ..core.compat import local_shard
from ..core.optimizers import parameters_of
from ..engine.framework import pl
from . import training_state
from .fingerprint import Sample, in_float32, is_readable
from .others import foreign_callbacks
from .reachable import search
from .stages import TRAINED, Point

_WATCHED_EACH_STEP = 3
_MAX_SEARCHED_ITEMS = 10_000
_NAMES_KEPT = 5


class WeightWatch:
    """Keeps a few entries of the weights as training left them, to compare with those that are saved."""

    def __init__(self) -> None:
        self._few: dict[str, Tensor] = {}
        self._trained = Sample({})
        self._buffers = Sample({})
        self._has_all = False

    def choose_few(self, trainer: pl.Trainer) -> None:
        """Pick the parameters that ``note_few`` reads, from all over the model."""
        everything = training_state.parameters(trainer)
        names = list(everything)
        if not isinstance(trainer.strategy, pl.strategies.FSDPStrategy):
            trained = {id(each) for optimizer in trainer.optimizers for each in parameters_of(optimizer)}
            names = [name for name, each in everything.items() if id(each) in trained and each.requires_grad]
        spacing = max(len(names) // _WATCHED_EACH_STEP, 1)
        self._few = {name: everything[name] for name in names[::-spacing][:_WATCHED_EACH_STEP]}

    def note_few(self) -> None:
        """Before and after each batch's update."""
        self._trained = Sample(self._few)
        self._has_all = False

    def note_all(self, trainer: pl.Trainer) -> None:
        """Before a validation or an epoch's end, where averages are swapped in. The first call counts."""
        if not self._has_all:
            self._trained = Sample(training_state.parameters(trainer))
            self._buffers = Sample(training_state.buffers(trainer))
            self._has_all = True

    def fingerprints(self, trainer: pl.Trainer, point: Point) -> dict[str, Any]:
        parameters = training_state.parameters(trainer)
        values = Sample(parameters).values()
        buffers = Sample(training_state.buffers(trainer)).values()
        edit = self._edit(trainer, point, parameters, values)
        moved = []
        # An average may come with buffers of its own, and DDP overwrites the other ranks' in a validation.
        if point["stage"] == TRAINED and point["validating"] and edit is None and trainer.is_global_zero:
            moved = [name for name, before in self._buffers.values().items() if buffers.get(name) != before]
        return {
            "parameters": {name: zlib.crc32(each) for name, each in values.items()},
            "buffers": {name: zlib.crc32(each) for name, each in buffers.items()},
            "optimizers": training_state.optimizer_checksums(trainer),
            "options": training_state.optimizer_options(trainer),
            "edit": edit,
            "moved_by_validation": moved[:_NAMES_KEPT],
        }

    def _edit(
        self, trainer: pl.Trainer, point: Point, parameters: dict[str, Tensor], values: dict[str, bytes]
    ) -> dict[str, Any] | None:
        """What hooks have done to the weights since the last update, and whether it was meant to last."""
        trained = self._trained.values()
        names = [name for name in trained if len(values.get(name, b"")) == len(trained[name])]
        # In ``64-true``, weights come back rounded from a swap with Lightning's average, and stay so.
        names = [name for name in names if values[name] not in (trained[name], in_float32(trained[name]))]
        if not names:
            return None
        name = max(names, key=lambda name: len(trained[name]))
        # A clamp or a pruning keeps no copy of either side. A swap does.
        both_sides = trained[name], values[name]
        exact = point["weights_must_hold"] or _has_twin(trainer, local_shard(parameters[name]), both_sides)
        return {
            "names": names[:_NAMES_KEPT],
            "name": name,
            "trained": trained[name],
            "saved": values[name],
            "is_temporary": exact or point["validating"],
            "needs_same_bits": exact,
        }


def _has_twin(trainer: pl.Trainer, parameter: Tensor, wanted: tuple[bytes, bytes]) -> bool:
    """Whether a callback, the module or an optimizer holds another tensor with one of the ``wanted`` samples."""
    states = [list(getattr(optimizer, "state", {}).values()) for optimizer in trainer.optimizers]
    for holder in (*foreign_callbacks(trainer), trainer.lightning_module, *trainer.optimizers, states):
        for _, place in search(holder, (Tensor,), max_items=_MAX_SEARCHED_ITEMS):
            tensor = local_shard(place.get())
            if not is_readable(tensor) or tensor.numel() != parameter.numel():
                continue
            if tensor.data_ptr() != parameter.data_ptr() and Sample({"": tensor}).values().get("") in wanted:
                return True
    return False
