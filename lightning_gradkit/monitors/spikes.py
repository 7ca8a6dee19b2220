"""Finds the steps whose gradient norm or loss stands far above those before, each with its batch and layer."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..core.devices import read_scalars
from ..engine.coordinator import members_of, status_of
from ..engine.framework import pl
from ..engine.rows import KeepsSpikes, Spike
from ..engine.run_status import RunStatus
from .grad_monitor import GradMonitor, monitors_of
from .training_loss import Loss

# The finite losses of some batches: their sum, their count, and the largest with its epoch and batch index.
_Losses = tuple[float, int, tuple[float, int, int]]
_NO_LOSSES: _Losses = (0.0, 0, (-math.inf, -1, -1))

_HISTORY = 64  # steps
_REFRESH = 8  # steps between two looks at the history
_MOST_UNREAD = 4096  # batches. With a longer log interval, they are read on their own
_LARGEST_FACTOR = 20.0
_NEGLIGIBLE = 1e-4  # of the usual norm. A layer below that holds rounding noise, whose ratios mean nothing


class _Rule(NamedTuple):
    """A spike exceeds the median by ``least`` times, and by the ratio of the quartiles to the power of ``spreads``."""

    least: float
    spreads: int
    needed_steps: int  # to tell the scatter. Until then the factor is the largest

    def median_and_limit(self, history: Sequence[float]) -> tuple[float, float]:
        values = sorted(history)
        if not values:
            return math.nan, math.inf
        low, median, high = (values[len(values) * quarter // 4] for quarter in (1, 2, 3))
        if low <= 0:
            return median, math.inf
        scatter = min(high / low, _LARGEST_FACTOR) ** self.spreads if len(values) >= self.needed_steps else math.inf
        return median, median * min(max(scatter, self.least), _LARGEST_FACTOR)


_NORM_RULE = _Rule(least=5.0, spreads=3, needed_steps=8)
_LOSS_RULE = _Rule(least=1.5, spreads=5, needed_steps=24)


class _Usual:
    """One optimizer's latest steps. Spikes count too, so that a new level soon becomes the usual one."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self.steps: int = state.get("steps", 0)
        self.norms: deque[float] = deque(state.get("norms", ()), _HISTORY)
        self.losses: deque[float] = deque(state.get("losses", ()), _HISTORY)
        self.layers: deque[dict[str, float]] = deque(state.get("layers", ()), _HISTORY // _REFRESH)
        self.norm, self.norm_limit, self.loss, self.loss_limit = state.get("levels", (math.nan, math.inf) * 2)

    def add(self, norm: float, loss: float, names: list[str], layers: list[float]) -> None:
        self.steps += 1
        self.norms.append(norm)
        if math.isfinite(loss):
            self.losses.append(loss)
        if self.steps % _REFRESH == 0:
            self.layers.append({name: each for name, each in zip(names, layers, strict=False) if each > 0})
            self.norm, self.norm_limit = _NORM_RULE.median_and_limit(self.norms)
            self.loss, self.loss_limit = _LOSS_RULE.median_and_limit(self.losses)

    def risen_most(self, names: list[str], layers: list[float]) -> str | None:
        def rise(name: str, norm: float) -> float:
            usual = statistics.median_low([each[name] for each in self.layers if name in each] or [0.0])
            return norm / (max(usual, _NEGLIGIBLE * self.norm) or 1.0)

        rises = {name: rise(name, norm) for name, norm in zip(names, layers, strict=False) if norm > 0}
        return max(rises, key=rises.__getitem__, default=None)

    def state_dict(self) -> dict[str, Any]:
        histories = {name: list(getattr(self, name)) for name in ("norms", "losses", "layers")}
        return {"steps": self.steps, **histories, "levels": [self.norm, self.norm_limit, self.loss, self.loss_limit]}


def _joined(first: _Losses, second: _Losses) -> _Losses:
    return first[0] + second[0], first[1] + second[1], max(first[2], second[2])


class SpikeFinder:
    """Each step's numbers wait where they were computed, and leave the device with the next row."""

    def __init__(self) -> None:
        self._usual: dict[int, _Usual] = defaultdict(_Usual)
        self.stop()

    def stop(self) -> None:
        self._status = RunStatus()
        self._keepers: list[KeepsSpikes] = []  # without any, nobody looks for spikes
        self._monitors: dict[int, GradMonitor] = {}  # by optimizer, on rank 0. The others only lend their losses
        self._batches: list[tuple[int, int, int, Loss]] = []  # step, epoch, index and loss
        self._unstepped = _NO_LOSSES  # of all ranks, since the latest step that has a norm

    def start(self, trainer: pl.Trainer) -> None:
        self._status = status_of(trainer)
        for index in range(len(trainer.optimizers)):
            if monitors := monitors_of(trainer, index):
                self._keepers = members_of(trainer, KeepsSpikes)
                if self._keepers and trainer.is_global_zero:
                    self._monitors[index] = monitors[0]
                    monitors[0].kit_keep_steps(index, _MOST_UNREAD)

    def note_batch(self, batch_idx: int, loss: Loss) -> None:
        if self._keepers:
            status = self._status
            self._batches.append((status.step, status.epoch, batch_idx, loss))
            if len(self._batches) >= _MOST_UNREAD and status.finished_steps > status.step:
                self.judge([self.read_losses()])

    def read_losses(self) -> dict[int, _Losses]:
        """Take out this rank's losses, by step. Those of an unfinished accumulation stay."""
        finished = [batch for batch in self._batches if batch[0] < self._status.finished_steps]
        self._batches = [batch for batch in self._batches if batch[0] >= self._status.finished_steps]
        by_step: dict[int, _Losses] = {}
        for (step, epoch, index, _), loss in zip(finished, read_scalars([each[-1] for each in finished]), strict=True):
            own = (loss, 1, (loss, epoch, index)) if math.isfinite(loss) else (0.0, 0, (-math.inf, epoch, index))
            by_step[step] = _joined(by_step[step], own) if step in by_step else own
        return by_step

    def judge(self, losses_by_rank: Sequence[Mapping[int, _Losses]]) -> None:
        """Hand on the spikes among the steps that were read."""
        norms = defaultdict(list)
        for index, monitor in self._monitors.items():
            for step, names, row in monitor.kit_read_steps(index):
                norms[step].append((index, names, row))
        for step in losses_by_rank[0] if self._monitors else ():
            for losses in losses_by_rank:
                if step in losses:
                    self._unstepped = _joined(self._unstepped, losses[step])
            if step in norms:  # or else its gradients are accumulated by hand, and it belongs to a later step
                self._judge_step(step, norms[step])
                self._unstepped = _NO_LOSSES

    def _judge_step(self, step: int, norms: list[tuple[int, list[str], list[float]]]) -> None:
        """Of several optimizers' spikes in one step, the highest counts."""
        total, count, (_, epoch, batch_idx) = self._unstepped
        loss = total / count if count else math.nan
        found = []
        for optimizer, names, row in norms:
            usual = self._usual[optimizer]
            norm = row[-1]
            is_finite = norm < math.inf  # in fp16, a large spike overflows and shows in the loss alone
            if (is_finite and norm > usual.norm_limit) or loss > usual.loss_limit:
                losses = [None if math.isnan(each) else each for each in (loss, usual.loss)]
                layer = usual.risen_most(names, row) if is_finite else None
                found.append(Spike(step, epoch, batch_idx, losses[0], losses[1], norm, usual.norm, layer, optimizer))
            if is_finite:
                usual.add(norm, loss, names, row)
        for keeper in self._keepers if found else ():
            keeper.kit_write_spike(max(found, key=lambda each: each.grad_norm / (each.usual_norm or 1.0)))

    def state_dict(self) -> dict[int, Any]:
        return {index: usual.state_dict() for index, usual in self._usual.items()}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        self._usual = defaultdict(_Usual, {int(index): _Usual(each) for index, each in state.items()})
