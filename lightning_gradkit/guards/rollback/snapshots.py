"""When snapshots are taken, and which of them can be trusted."""

import math
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ...core.host_copy import as_tensors, capture
from ...engine import compat
from ...engine.collectives import has_ranks
from ...engine.framework import pl
from .state import TrainingState

_INTERVAL = 25
_VOUCHING_STEPS = 10  # a fault may have begun before it showed
_TIME_SHARE = 0.02
_CHEAP_BYTES = 16 * 2**20  # up to here the clock is not asked, so small runs repeat exactly


@dataclass
class Snapshot:
    step: int
    weights: Any
    rest: Any
    healthy_steps: int = 0  # that followed it
    losses: dict[int, float] = field(default_factory=dict)  # each optimizer's first loss with these weights


class Snapshots:
    """Two snapshots, so that one is old enough to trust while the other is overwritten. All ranks call alike."""

    def __init__(self, state: TrainingState, every_n_steps: int | None) -> None:
        self.state, self.trainer = state, state.trainer
        self.kept: list[Snapshot] = []  # the older first
        weights, optimizer_state = state.sizes()
        self.host_bytes = 2 * (weights + optimizer_state) + weights  # a trial sets the current weights aside
        self._check_memory()
        self._interval = every_n_steps or _INTERVAL
        self._timed = every_n_steps is None and self.largest(weights + optimizer_state) > _CHEAP_BYTES
        self._steps = 0
        self._cost = self._taken_at = 0.0

    def _check_memory(self) -> None:
        needed, free = self.host_bytes * self.trainer.num_devices, psutil.virtual_memory().available
        if self.largest(needed > free):
            raise RuntimeError(
                f"Rollback needs {_size(needed)} of host memory on each machine for its snapshots, and not every "
                f"machine has that much free (this one has {_size(free)}). Leave out frozen parts with "
                "Rollback(exclude=[...]), shard the model over more machines, or use SpikeGuard alone."
            )
        pl.utilities.rank_zero_info(
            f"Rollback keeps snapshots in up to {_size(self.host_bytes)} of host memory a rank."
        )

    def largest(self, value: float) -> float:
        """Over all ranks."""
        if not has_ranks(self.trainer):
            return value
        shared = torch.tensor(float(value), dtype=torch.float32, device=self.trainer.strategy.root_device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()

    def start(self, step: int, saved: dict[str, Any]) -> None:
        """Begin with the snapshot that ``state_dict`` gave, or with the present state."""
        if "snapshot" in saved and self.state.is_whole:
            self.kept, self._taken_at = [Snapshot(**capture(saved["snapshot"]))], time.perf_counter()
        else:
            if saved.get("in_doubt"):
                warnings.warn(
                    "This checkpoint was written while Rollback doubted the weights, and it cannot hold a sharded "
                    "snapshot. If the loss stays high, resume from an earlier checkpoint.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self.take(step)
        if not self._timed:  # later snapshots fall on the same steps as without the stop
            self._steps = saved.get("steps", 0)

    def state_dict(self, snapshot: Snapshot | None) -> dict[str, Any]:
        """A checkpoint has rank 0's callback state only, so a shard would be of no use in it."""
        state: dict[str, Any] = {"steps": self._steps, "in_doubt": snapshot is not None}
        if snapshot is not None and self.state.is_whole:
            state["snapshot"] = as_tensors(vars(snapshot))
        return state

    def take(self, step: int) -> None:
        started = time.perf_counter()
        spare = self.kept.pop(0) if len(self.kept) == 2 else Snapshot(0, None, None)
        self.kept.append(Snapshot(step, self.state.capture_weights(spare.weights), self.state.capture_rest(spare.rest)))
        self._steps, self._taken_at = 0, time.perf_counter()
        self._cost = self._taken_at - started

    def note_healthy(self, losses: dict[int, float], in_doubt: bool) -> None:
        """Count a batch that ended in healthy steps, and take a snapshot after it if one is due."""
        for snapshot in self.kept:
            snapshot.healthy_steps += 1
            snapshot.losses = losses | snapshot.losses
        self._steps += 1
        if self._steps < self._interval or self.largest(in_doubt):
            return
        if self._timed:
            seconds_a_step = (time.perf_counter() - self._taken_at) / self._steps
            needed = self.largest(self._cost / (_TIME_SHARE * seconds_a_step))
            self._interval = max(1, math.ceil(needed / _INTERVAL)) * _INTERVAL
        if self._steps >= self._interval:
            self.take(compat.logger_step(self.trainer) + 1)

    def at(self, step: int) -> Snapshot:
        return next((snapshot for snapshot in self.kept if snapshot.step == step), self.kept[0])

    def trusted(self, oldest: bool) -> Snapshot:
        return self.kept[0 if oldest or self.kept[-1].healthy_steps < _VOUCHING_STEPS else -1]

    def return_to(self, snapshot: Snapshot) -> None:
        self.state.restore_weights(snapshot.weights)
        self.state.restore_rest(snapshot.rest)
        self.kept = [each for each in self.kept if each.step <= snapshot.step]
        self._steps, self._taken_at = 0, time.perf_counter()


def _size(count: float) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB") if count >= 2**20 else (2**10, "KiB")
    return f"{count / unit:.1f} {name}"
