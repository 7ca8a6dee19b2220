"""What the module or its optimizers had at a save, and have no longer after the resume."""

import zlib
from itertools import islice, pairwise

import numpy as np
import torchmetrics
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ...core.optimizers import parameters_of
from ...core.reachable import places, readable_path
from ...engine.framework import pl
from .. import compat
from ..check import Check
from ..inspection import Samples, by_name, sample, unchanged

_CLOSED = (pl.Trainer, pl.loggers.Logger, pl.Callback, torchmetrics.Metric, Optimizer, DataLoader, Dataset)
_MOST_VALUES = 64
_CHANGES = 4  # of a value, that are followed after a resume
_STEPS_WATCHED = 8
LOST = (
    "A resume loses {names}",
    "Make it a buffer, save it in on_save_checkpoint, or add StepCheckpoint, which keeps it.",
)
REORDERED = (
    "{names} gets its parameters in another order after a resume",
    "Give it a list in a fixed order, not one made from a set: its state is matched by position.",
)


def unsaved_values(module: nn.Module) -> Samples:
    """The numbers that a module holds beside its ``state_dict``, and a few entries of such tensors."""
    saved = {id(parameter) for parameter in module.parameters()} | compat.saved_buffers(module)
    numbers, tensors = {}, {}
    for path, place, value in places(module, _CLOSED, max_items=4096):
        if type(value) in (int, float, np.float64, np.float32) and not isinstance(place.holder, list | tuple):
            numbers[readable_path(path)] = np.array([value], float)
        elif isinstance(value, Tensor) and id(value) not in saved:
            tensors[readable_path(path)] = value
    return numbers | sample(dict(islice(tensors.items(), 4 * _MOST_VALUES)), 16)


def parameter_orders(module: nn.Module, optimizers: list[Optimizer]) -> list[list[int]]:
    """For each optimizer, checksums of its parameters' names: as they are, and sorted."""
    names = {id(parameter): name for name, parameter in by_name(module.named_parameters()).items()}
    lists = [[names.get(id(parameter), "") for parameter in parameters_of(each)] for each in optimizers]
    return [[zlib.crc32(" ".join(order).encode()) for order in (each, sorted(each))] for each in lists]


def reordered(optimizers: list[Optimizer], before: list[list[int]], now: list[list[int]]) -> list[str]:
    rows = zip(optimizers, before, now, strict=False)
    return [type(optimizer).__name__ for optimizer, old, new in rows if old[0] != new[0] and old[1] == new[1]]


def _starts_again(saved: np.ndarray, series: list[np.ndarray]) -> bool:
    """Whether a value creeps away from its fresh start, far from where it was saved. A cache would jump back there."""
    if len(series) < _CHANGES or any(each.shape != saved.shape for each in series):
        return False
    ways = [np.linalg.norm(each - series[0]) for each in series]
    longest_move = max(np.linalg.norm(new - old) for old, new in pairwise(series))
    return bool((np.diff(ways) > 0).all() and np.linalg.norm(series[1] - saved) > 2 * longest_move)


class LostState(Check):
    name = "lost_state"

    def begin_fit(self) -> None:
        self.applies = self.run.is_preflight  # or once the run turns out to be resumed
        self.is_done = self.run.is_sharded  # FSDP keeps counters and views of its own in the layers
        self._first: Samples | None = None
        self._epochs = 0
        self._kept_by_epoch: set[str] = set()  # at their first value again when the second epoch begins
        self._suspects: dict[str, tuple[np.ndarray, list[np.ndarray]]] = {}  # as saved, and since

    def begin_look(self) -> None:
        run = self.run
        if self._first is not None:
            return
        self._first = unsaved_values(run.module)
        stored = run.stored.get(self.name)
        if not (stored and run.trainer.ckpt_path):
            return
        self.applies = True
        optimizers = run.trainer.optimizers
        self.find(reordered(optimizers, stored["orders"], parameter_orders(run.module, optimizers)), *REORDERED)
        for name, (first, saved) in stored["values"].items():
            now = self._first.get(name)
            is_clock = now is not None and len(now) == 1 and first and first != now.tolist()
            if not (is_clock or np.array_equal(now, saved)):  # type: ignore[arg-type]
                self._suspects[name] = np.array(saved), [] if now is None else [now]

    def begin_epoch(self) -> None:
        self._epochs += bool(self.run.steps)
        if self._epochs == 1 and self._first:
            self._kept_by_epoch = unchanged(self._first, unsaved_values(self.run.module))
        if self._epochs < _STEPS_WATCHED:
            self._follow()

    def after_batch(self) -> None:
        if self.run.steps < _STEPS_WATCHED:
            self._follow()

    def _follow(self) -> None:
        now = unsaved_values(self.run.module) if self._suspects else {}
        for name, (_, series) in self._suspects.items():
            if name in now and len(series) < _CHANGES and not (series and np.array_equal(series[-1], now[name])):
                series.append(now[name])

    def review(self, is_last: bool) -> None:
        if is_last:
            self._follow()
        if is_last or self._epochs or not self.run.is_looking:
            names = [name for name, (saved, series) in self._suspects.items() if _starts_again(saved, series)]
            self.find([name for name in names if name not in self._kept_by_epoch], *LOST, "It has started again.")

    def save(self) -> None:
        if self._first is None:
            return
        run = self.run
        now = unsaved_values(run.module)
        rebuilt = self._kept_by_epoch | unchanged(self._first, now)
        changed = [name for name in now if name not in rebuilt][:_MOST_VALUES]
        values = {name: [list(map(float, self._first.get(name, ()))), now[name].tolist()] for name in changed}
        run.stored[self.name] = {"values": values, "orders": parameter_orders(run.module, run.trainer.optimizers)}
