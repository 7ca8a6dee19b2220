"""The mean loss of a validation, over the ranks that take part in it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..engine import compat
from ..engine.coordinator import meetings_of
from ..engine.framework import pl
from ..engine.meetings import Stage, watchers_of
from .compat import is_logged_by_module
from .named_means import NamedMeans, Totals, merge
from .outputs import is_scalar, mean_of
from .rank_reports import ranks_per_batch
from .scores import ScoreCheck


class ValidationLoss:
    """Sums up what ``validation_step`` returns, loader by loader."""

    def __init__(self) -> None:
        self.scores = ScoreCheck()
        self._loaders = NamedMeans()
        self._had_batches = False

    def start(self) -> None:
        self.scores.forget_batches()
        self._loaders = NamedMeans()
        self._had_batches = False

    def add(self, trainer: pl.Trainer, outputs: Any, size: int, loader_index: int) -> bool:
        """Returns whether the outputs held a loss."""
        self._had_batches = True
        if isinstance(outputs, Mapping):
            loss = mean_of(next((outputs[key] for key in ("loss", "val_loss") if key in outputs), None))
        else:
            loss = mean_of(outputs) if is_scalar(outputs) else None  # a bare array is more likely a prediction
        if loss is None or size <= 0:
            return False
        if not isinstance(outputs, Mapping):
            self.scores.note(trainer, loss, size)
        self._loaders.add(f"loader{loader_index}", loss, size)
        return True

    def finish(self, trainer: pl.Trainer, key: str) -> dict[str, float]:
        """The row, which is the same on all ranks that validate after this batch.

        It is empty for a score that nothing watches under ``key``, and if the module logs that key itself.
        """
        totals = {name: tuple(each) for name, each in self._loaders.pop().items()}
        is_watched = any(str(getattr(each, "monitor", "")).startswith(key) for each in watchers_of(trainer))
        withhold = (self.scores.conclude(trainer) and not is_watched) or is_logged_by_module(trainer, key)
        reports = self._share(trainer, (totals, withhold, len(_batch_counts(trainer))))
        self.start()
        loaders = merge({name: Totals(*each) for name, each in totals.items()} for totals, _, _ in reports)
        if not loaders or any(withhold for _, withhold, _ in reports):
            return {}
        overall = merge({key: totals} for totals in loaders.values())[key]
        row = {key: overall.mean, f"{key}_nonfinite": overall.nonfinite / ranks_per_batch(trainer)}
        if any(loader_count > 1 for _, _, loader_count in reports):
            row.update({f"{key}/{name}": totals.mean for name, totals in loaders.items()})
        for name, value in row.items():
            if math.isnan(value):  # or EarlyStopping and ModelCheckpoint would judge by the previous one
                compat.callback_metrics(trainer)[name] = torch.tensor(value, device="cpu")
        return row

    def _share(self, trainer: pl.Trainer, report: Any) -> list[Any]:
        meetings = meetings_of(trainer)
        if meetings is None:
            return [report]
        model = trainer.model
        if not self._had_batches and isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
            # The others' first batch waits for DDP's broadcast, which this rank makes in its next training step.
            meetings.stay_away(Stage.VALIDATION_END)
            return []
        return meetings.meet(Stage.VALIDATION_END, report)


def _batch_counts(trainer: pl.Trainer) -> list[Any]:
    counts = trainer.num_val_batches
    return counts if isinstance(counts, list) else [counts]
