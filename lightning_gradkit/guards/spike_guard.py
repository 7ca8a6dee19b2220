"""Skipping steps that are unlike any that the run has seen."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from ..core import arguments
from ..engine.collectives import has_ranks
from ..engine.framework import pl
from ..engine.step import StepRecord
from ..legacy import old_states
from .guard import Guard

_MEMORY = 128  # steps
_LEVEL_SPAN = 25  # steps; short, so that the level follows a falling loss
_MAD_TO_DEVIATION = 1.4826  # for normal noise
_LEAST_NORM_RISE = 4.0  # times the level
_LEAST_LOSS_RISE = 0.1
_SHORT_BATCH_SLACK = 4.0
_NEW_HEIGHT = 3.0  # a spike this many times as high as all before it is of a new kind


def _level(values: list[float]) -> float:
    return median(values[-_LEVEL_SPAN:]) if values else math.nan


def _may_be_short(trainer: pl.Trainer) -> bool:
    """An epoch's last batch may hold a few samples only. Ranks need not agree on which is the last."""
    return trainer.is_last_batch and trainer.fit_loop.batch_idx > 0 and not has_ranks(trainer)


@dataclass
class _SpikeHistory:
    """Of one optimizer.

    Attributes:
        norms, losses: Of the recent steps that were no spikes.
        records: The greatest heights of norm and loss: of any streak's first spike, and of any later one.
        streak: The norms and losses of the spikes in a row.
    """

    norms: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    records: list[list[float]] = field(default_factory=lambda: [[0.0, 0.0], [0.0, 0.0]])
    streak: list[list[Any]] = field(default_factory=list)

    def is_new(self, heights: Sequence[float]) -> bool:
        records = self.records[bool(self.streak)]
        return any(height > _NEW_HEIGHT * record for height, record in zip(heights, records, strict=True))

    def end_streak(self) -> None:
        """Only now is it remembered, or its own first spikes would excuse the rest."""
        for place, (norm, loss) in enumerate(self.streak):
            record = self.records[place > 0]
            record[0] = max(record[0], norm - _level(self.norms))
            record[1] = max(record[1], 0.0 if loss is None else loss - _level(self.losses))
        self.streak = []

    def take_streak_as_level(self) -> None:
        streak = self.streak
        self.end_streak()
        self.norms = []
        self.losses = []
        for norm, loss in streak:
            self.learn(norm, loss)

    def learn(self, norm: float, loss: float | None) -> None:
        self.end_streak()
        self.norms = [*self.norms[1 - _MEMORY :], norm]
        if loss is not None:
            self.losses = [*self.losses[1 - _MEMORY :], loss]


class SpikeGuard(Guard):
    """Skip a step whose gradient norm or loss is far above the recent ones, unless such a step has come before.

    What recurs is data, so it skips only the first spike of a height, and the first streak of them. Without a
    ``NonFiniteGuard`` beside it, it also skips non-finite steps. Logs the same keys as ``NonFiniteGuard``.

    Args:
        z_threshold: How many robust standard deviations above the median a spike lies, at the least.
        warmup_steps: The steps that it only learns from.
        patience: After this many spikes in a row, it takes them as the new level.
        restore_buffers: Undo what a skipped batch did to buffers such as BatchNorm's.
        save_batches: True or a folder, to save the first five offending batches.
        locate: Trace the first five non-finite steps to their line and sample.
    """

    kit_state_version = 3
    kit_needs_mean_loss = True

    def __init__(
        self,
        z_threshold: float = 6.0,
        warmup_steps: int = 25,
        patience: int = 25,
        *,
        restore_buffers: bool = True,
        save_batches: bool | str | Path = False,
        locate: bool = False,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local, restore_buffers, save_batches, locate, joint)
        self.z_threshold = arguments.number("z_threshold", z_threshold, above=0)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=3)
        self.patience = arguments.integer("patience", patience, at_least=2, at_most=10_000)

    def kit_reset(self) -> None:
        super().kit_reset()
        self._histories: dict[int, _SpikeHistory] = {}

    def judge(self, step: StepRecord) -> bool:
        vetoed = super().judge(step)
        norm = step.raw_norm().item()
        if not (step.finite and norm):  # a loss that is switched off says nothing of its size
            return vetoed
        loss = step.loss if step.loss is not None and math.isfinite(step.loss) else None
        history = self._histories.setdefault(step.optimizer_index, _SpikeHistory())
        is_short = _may_be_short(step.trainer)
        heights = (
            self._height(norm / _SHORT_BATCH_SLACK if is_short else norm, history.norms, _LEAST_NORM_RISE),
            self._height(None if is_short else loss, history.losses, _LEAST_LOSS_RISE),
        )
        if not any(heights):
            history.learn(norm, loss)
            return False
        is_new = history.is_new(heights)
        history.streak.append([norm, loss])
        has_lasted = len(history.streak) > self.patience
        if is_new:
            self._report_spike(step, history, heights, has_lasted)
        if has_lasted:
            history.take_streak_as_level()
        return is_new and not has_lasted

    def _height(self, value: float | None, recent: list[float], least_rise: float) -> float:
        """How far a value lies above the level, or 0 if that is within the noise or near two recent values."""
        if value is None or len(recent) < min(self.warmup_steps, _MEMORY):
            return 0.0
        level = _level(recent)
        height = value - level
        if height <= least_rise * abs(level):
            return 0.0
        deviation = _MAD_TO_DEVIATION * median(abs(each - level) for each in recent[-_LEVEL_SPAN:])
        recurring = sorted(recent[len(recent) // 4 :])[-2] - level  # a run's first steps say little of its later ones
        return height if height > max(self.z_threshold * deviation, _NEW_HEIGHT * recurring) else 0.0

    def _report_spike(self, step: StepRecord, history: _SpikeHistory, heights: Sequence[float], lasted: bool) -> None:
        norm, loss = history.streak[-1]
        levels = {"usual_norm": _level(history.norms)}
        if history.losses:
            levels["usual_loss"] = _level(history.losses)
        sentences = []
        if heights[0]:
            sentences.append(f"The gradient norm is {norm:.3g}, against a usual {levels['usual_norm']:.3g}.")
        if heights[1]:
            sentences.append(f"The loss is {loss:.3g}, against a usual {levels['usual_loss']:.3g}.")
        if lasted:
            sentences.append(f"After {self.patience} skipped steps in a row, training goes on at this new level.")
        else:
            sentences.append("The step was skipped.")
            if grown := [f"{name} ({ratio:.3g}x)" for name, ratio in self._describe(step)["layers"].items()]:
                sentences.append(f"The gradients grew most in {', '.join(grown)}.")
        self._report(step, "new_level" if lasted else "spike", " ".join(sentences), False, **levels)

    def kit_save_statistics(self) -> Any:
        histories = {index: asdict(history) for index, history in self._histories.items()}
        return {**super().kit_save_statistics(), "histories": histories}

    def kit_load_statistics(self, statistics: Any) -> None:
        super().kit_load_statistics(statistics)
        earlier = self._histories
        self._histories = {index: _SpikeHistory(**deepcopy(each)) for index, each in statistics["histories"].items()}
        for index, history in earlier.items():  # what it knows of the data outlasts a rollback
            self._histories.setdefault(index, _SpikeHistory()).records = history.records

    def kit_load_state(self, state: dict[str, Any]) -> None:
        self._histories = {}
        super().kit_load_state(old_states.spike_guard(state) if state["version"] < 3 else state)
