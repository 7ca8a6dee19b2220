"""The base of the guards that compare a step with recent history."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core import arguments
from ..engine.step import StepRecord
from .guard import Guard
from .spikes import SpikeDetector

_SHORT_BATCH_SLACK = 4.0  # an epoch's last batch may hold a few samples only
_GAME_SLACK = 3.0  # the losses of optimizers that play against each other swing by design


class Watch(Guard):
    """Keeps a ``SpikeDetector`` for each optimizer."""

    needs_mean_loss = True

    def __init__(
        self,
        z_threshold: float,
        warmup_steps: int,
        patience: int,
        optimizers: int | Sequence[int] | None,
        log_every_n_steps: int | None,
        rank_local: str | Sequence[str] | None,
        restore_buffers: bool = True,
        save_batches: bool | str | Path = False,
        locate: bool = False,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local, restore_buffers, save_batches, locate)
        self.z_threshold = arguments.number("z_threshold", z_threshold, above=0)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=3)
        self.patience = arguments.integer("patience", patience, at_least=2, at_most=10_000)

    def reset(self) -> None:
        super().reset()
        self._detectors: dict[int, SpikeDetector] = {}

    def detector(self, index: int) -> SpikeDetector:
        if index not in self._detectors:
            self._detectors[index] = SpikeDetector(self.z_threshold, self.warmup_steps, self.patience)
        return self._detectors[index]

    @staticmethod
    def sample(step: StepRecord) -> tuple[float, float | None]:
        """The norm, and the loss if it is finite: ``inf`` may stand in a loss whose gradients are fine."""
        loss = step.loss
        return step.raw_norm().item(), loss if loss is not None and math.isfinite(loss) else None

    def is_norm_spike(self, step: StepRecord, norm: float) -> bool:
        return self.detector(step.optimizer_index).is_norm_spike(norm, _slack(step))

    def is_loss_spike(self, step: StepRecord, loss: float | None) -> bool:
        slack = _slack(step) * (_GAME_SLACK if len(step.trainer.optimizers) > 1 else 1.0)
        return self.detector(step.optimizer_index).is_loss_spike(loss, slack)

    def save_statistics(self) -> Any:
        detectors = {index: detector.state_dict() for index, detector in self._detectors.items()}
        return {**super().save_statistics(), "detectors": detectors}

    def load_statistics(self, statistics: Any) -> None:
        super().load_statistics(statistics)
        self._detectors = {}
        for index, state in statistics["detectors"].items():
            self.detector(index).load_state_dict(state)


def _slack(step: StepRecord) -> float:
    # A loader with one batch has no short one.
    return _SHORT_BATCH_SLACK if step.trainer.is_last_batch and step.trainer.fit_loop.batch_idx else 1.0
