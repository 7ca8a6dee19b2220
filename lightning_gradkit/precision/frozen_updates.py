"""The warning for half-precision tensors that something other than an optimizer updates, such as a moving average."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..core.compat import write_count
from ..core.names import matches, short_list
from ..core.sample import Sample
from ..engine.callback import KitCallback, Metrics
from ..engine.compat import is_accumulating
from ..engine.framework import pl, warn_on_rank_zero
from .digits import HALF
from .full_masters import MasterStore
from .kept import named_tensors

_SAMPLE_ENTRIES = 4096
_STEADY_INTERVALS = 2  # of writes on every step, which tell an update that is rounded away from a swap or a load
_HARMLESS_BUFFERS = ("_u", "_v")  # spectral normalization computes its vectors anew


class _Look(NamedTuple):
    """Some entries of each watched tensor, and how often it had been written, at one step."""

    step: int
    sample: Sample
    writes: dict[str, int]


class FrozenUpdates(KitCallback):
    """Looks after steps 1, 2, 4, 8 and so on, which takes one launch, and compares the looks when a row is due.

    A write through ``.data`` shows in the values alone, and one that is rounded away in the count of writes alone.
    """

    def __init__(self, store: MasterStore) -> None:
        super().__init__()
        self.store = store
        self._steps = 0
        self._looks: list[_Look] = []
        self._steady_intervals: Counter[str] = Counter()
        self._told: set[str] = set()

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: nn.Module, batch: Any, batch_idx: int) -> None:
        if trainer.is_global_zero and not is_accumulating(trainer):
            if self._steps.bit_count() == 1:
                self._look(trainer)
            self._steps += 1

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        """A row waits for the device anyway."""
        if not trainer.interrupted:
            self._warn(trainer.lightning_module)
        return {}

    def on_train_end(self, trainer: pl.Trainer, pl_module: nn.Module) -> None:
        if self._looks:
            self._look(trainer)
            self._warn(pl_module)

    def _watched(self, module: nn.Module) -> dict[str, Tensor]:
        """Those for which no optimizer has had a gradient, and of which the user has not been told."""
        watched = {}
        for name, tensor in named_tensors(module):
            harmless = not isinstance(tensor, nn.Parameter) and name.endswith(_HARMLESS_BUFFERS)
            unusual = is_lazy(tensor) or tensor.is_meta or tensor.is_inference()
            is_untrained = tensor.dtype in HALF and tensor not in self.store.trained
            if is_untrained and not (harmless or unusual or name in self._told):
                watched[name] = tensor
        return watched

    def _look(self, trainer: pl.Trainer) -> None:
        watched = self._watched(trainer.lightning_module)
        writes = {
            name: write_count(tensor)
            for name, tensor in watched.items()
            if isinstance(tensor, nn.Parameter) or trainer.world_size == 1  # DDP writes all buffers on every step
        }
        self._looks.append(_Look(self._steps, Sample(watched, _SAMPLE_ENTRIES), writes))

    def _warn(self, module: nn.Module) -> None:
        changed: set[str] = set()
        for earlier, later in pairwise(self._looks):
            changed.update(_differing(earlier.sample.read(), later.sample.read()))
            for name in earlier.writes.keys() & later.writes.keys():
                if later.writes[name] - earlier.writes[name] >= later.step - earlier.step:
                    self._steady_intervals[name] += 1
        del self._looks[:-1]
        changed.update(name for name, count in self._steady_intervals.items() if count >= _STEADY_INTERVALS)
        if changed <= self._told:
            return
        names = [name for name in self._watched(module) if name in changed]
        self._told |= changed
        if names:
            owners = list(dict.fromkeys(_frozen_owner(module, name, self.store.trained) for name in names))
            self._told.update(name for name, _ in named_tensors(module) if matches(name, owners))
            warn_on_rank_zero(
                f"Something other than an optimizer updates {short_list(names)} in half precision, where small "
                "changes are rounded away: a moving average stalls. Keep them in fp32 with "
                f"MasterWeightsPrecision(keep_fp32={owners[0] if len(owners) == 1 else owners!r})."
            )


def _frozen_owner(module: nn.Module, name: str, trained: Collection[Tensor]) -> str:
    """The largest submodule round this tensor in which nothing is trained, or else the tensor."""
    trained_names = [other for other, tensor in named_tensors(module) if tensor in trained]
    parts = name.split(".")
    paths = (".".join(parts[:length]) for length in range(1, len(parts)))
    return next((path for path in paths if not any(n.startswith(f"{path}.") for n in trained_names)), name)


def _differing(earlier: Mapping[str, np.ndarray], later: Mapping[str, np.ndarray]) -> list[str]:
    """A tensor that has changed its size is a cache that was built again, and a mask of 0 and 1 is never rounded."""
    comparable = [name for name in later if name in earlier and earlier[name].shape == later[name].shape]
    comparable = [name for name in comparable if not np.isin(later[name], (0, 1)).all()]
    return [name for name in comparable if not np.array_equal(earlier[name], later[name], equal_nan=True)]
