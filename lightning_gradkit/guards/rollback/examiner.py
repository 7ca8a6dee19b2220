"""Finding out whether the weights or the data have gone bad."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ...engine import compat
from ...engine.framework import pl
from ...engine.gradient_callback import steps_of_batch
from ...engine.step import StepRecord
from ..watch import Watch
from .snapshots import Snapshots
from .state import TrainingState
from .trial import Trial

_TRIAL_AT = (2, 10, 18)  # bad steps in a row; the later trials take the older snapshot
_ROUNDS, _MOST_ROUNDS = 2, 8
_LONGEST_WAIT = 25  # batches in which only other optimizers step


class Examiner(Watch):
    """Keeps snapshots, counts bad steps in a row, and holds the trials that end in ``roll_back``."""

    nonfinite_rank = 2
    every_n_steps: int | None
    exclude: Sequence[str]

    def roll_back(self, step: StepRecord, trial: Trial, to_step: int) -> None:
        """Called once the state is that of ``to_step`` again."""
        raise NotImplementedError

    def after_healthy_batch(self, steps: list[StepRecord]) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self.loss_limits: dict[int, float] = {}  # stricter than the detector's, while this rank has cause for doubt
        self._streaks: Counter[int] = Counter()
        self._trial: Trial | None = None
        self._waited = 0
        self._snapshots: Snapshots | None = None
        self._between_fits: dict[str, Any] = {}  # the snapshots' state
        self._set_aside: Any = None  # the current weights, while a snapshot has the batch

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._open(trainer)

    def _open(self, trainer: pl.Trainer) -> None:
        optimizers = [optimizer for index, optimizer in enumerate(trainer.optimizers) if self.covers(index)]
        state = TrainingState(trainer, optimizers, self.exclude)
        if not state.is_lazy:
            self._snapshots = Snapshots(state, self.every_n_steps)
            self._snapshots.start(compat.logger_step(trainer), self._between_fits)
            self._between_fits = {}

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._snapshots is None:
            self._open(trainer)
        elif self._trial is not None and self._trial.snapshots_turn:
            self._set_aside = self._snapshots.state.capture_weights()
            self._snapshots.state.restore_weights(self._snapshots.at(self._trial.snapshot_step).weights)

    def judge(self, step: StepRecord) -> bool:
        index, (norm, loss), vetoed = step.optimizer_index, self.sample(step), super().judge(step)
        trial = self._trial if self._trial is not None and self._trial.optimizer_index == index else None
        if self._set_aside is not None:
            if trial is not None and trial.snapshots_turn:
                self._judge_snapshot(step, trial)
            return True
        detector = self.detector(index)
        high_loss = self.is_loss_spike(step, loss) or self._is_over_limit(index, loss)
        broken_loss = math.isnan(step.loss or 0) or (step.loss == math.inf and not math.isnan(detector.usual_loss))
        if step.is_scale_search and not (high_loss or broken_loss):
            return vetoed
        plain = high_loss or not step.finite
        early = not plain and detector.dwarfs_warmup(loss)
        by_norm = not (plain or early)
        if by_norm and not self.is_norm_spike(step, norm):
            self._acquit(index)
            return False
        if step.finite and trial is None and detector.tolerate(norm, loss):
            self._acquit(index)
            self.loss_limits.pop(index, None)
            return False
        self._streaks[index] += 1
        streak, badness = self._streaks[index], math.inf if loss is None or not step.finite else loss
        if trial is not None:
            trial.note_current(badness, by_norm)
        elif self._trial is None and streak in _TRIAL_AT[early:] and self._snapshots is not None:
            # Where bad batches are common, they may fall into the pattern by chance.
            rounds = min(_MOST_ROUNDS, _ROUNDS + max(0, detector.recent_spikes - streak) // 2)
            snapshot = self._snapshots.trusted(oldest=streak > _TRIAL_AT[0])
            self._trial = Trial(index, snapshot.step, rounds, badness, by_norm)
        return vetoed

    def _is_over_limit(self, index: int, loss: float | None) -> bool:
        """The rate may have jumped on one rank alone. Only a new high can be over a limit, so few steps ask."""
        if loss is None or self._snapshots is None or loss <= self.detector(index).highest_loss:
            return False
        return bool(self._snapshots.largest(loss > self.loss_limits.get(index, math.inf)))

    def _acquit(self, index: int) -> None:
        del self._streaks[index]
        if self._trial is not None and self._trial.optimizer_index == index:
            self._trial = None

    def _judge_snapshot(self, step: StepRecord, trial: Trial) -> None:
        assert self._snapshots is not None
        index, (norm, loss), snapshot = step.optimizer_index, self.sample(step), self._snapshots.at(trial.snapshot_step)
        good = bool(step.finite) or (step.is_scale_search and loss is not None)
        if trial.by_norm:
            good &= bool(step.finite) and not self.is_norm_spike(step, 2 * norm)
        if loss is not None and not math.isnan(usual := self.detector(index).usual_loss):
            loss -= max(0.0, snapshot.losses.get(index, usual) - usual)  # it had learnt less
            good &= not self.is_loss_spike(step, loss) and (trial.by_norm or loss < (usual + trial.bad_loss) / 2)
        trial.snapshots_turn = False
        self._trial = trial if good else None
        verdict = "They did well." if good else "They did no better, so the data is at fault."
        self.flag(step, "trial", f"This batch only tried the weights of step {snapshot.step}. {verdict}")

    def observe(self, step: StepRecord) -> None:
        if self.is_healthy(step):
            self.detector(step.optimizer_index).learn(*self.sample(step))

    def is_healthy(self, step: StepRecord) -> bool:
        return bool(step.healthy) and step.optimizer_index not in self._streaks

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().after_batch(trainer, outputs, batch, batch_idx)
        self._put_back()
        steps = {s.optimizer_index: s for s in steps_of_batch(trainer) if s.measured and self.covers(s.optimizer_index)}
        if self._snapshots is None or not steps:
            return
        self._stop_waiting(steps)
        if (trial := self._trial) is not None and trial.rounds <= 0:
            snapshot = self._snapshots.at(trial.snapshot_step)
            self._snapshots.return_to(snapshot)
            self._trial, self._streaks, self.loss_limits = None, Counter(), {}
            self.roll_back(steps[trial.optimizer_index], trial, snapshot.step)
        elif not self._streaks and all(step.healthy for step in steps.values()):
            losses = {index: loss for index, step in steps.items() if (loss := self.sample(step)[1]) is not None}
            self._snapshots.note_healthy(losses, in_doubt=not self.loss_limits.keys().isdisjoint(steps))
            self.after_healthy_batch(list(steps.values()))

    def _stop_waiting(self, steps: dict[int, StepRecord]) -> None:
        """An optimizer that has stopped stepping, as in a new phase of training, must not hold up the others."""
        awaited = {self._trial.optimizer_index} if self._trial else set(self._streaks)
        self._waited = self._waited + 1 if awaited and awaited.isdisjoint(steps) else 0
        if self._waited >= _LONGEST_WAIT:
            if self._trial is not None:
                message = f"A trial is given up: its optimizer has not stepped for {_LONGEST_WAIT} batches."
                self.flag(next(iter(steps.values())), "trial", message)
            self._trial, self._streaks = None, Counter()

    def _put_back(self) -> None:
        if self._set_aside is not None and self._snapshots is not None:
            self._snapshots.state.restore_weights(self._set_aside)
        self._set_aside = None

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._trial is not None:
            warnings.warn(
                "Training ended on several bad steps in a row, before Rollback could tell whether the weights or the "
                "data were at fault. Check the final weights, or train a few steps more.",
                RuntimeWarning,
                stacklevel=2,
            )
        super().on_train_end(trainer, pl_module)

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        super().release(trainer, exception)
        self._put_back()
        self._between_fits, self._snapshots = self._snapshots_state(), None

    def _snapshots_state(self) -> dict[str, Any]:
        """While the weights are in doubt, a checkpoint takes the way back with it."""
        if self._snapshots is None:
            return self._between_fits
        if not (self._streaks or self.loss_limits):
            return self._snapshots.state_dict(None)
        step = self._trial.snapshot_step if self._trial else self._snapshots.trusted(oldest=False).step
        return self._snapshots.state_dict(self._snapshots.at(step))

    def save_state(self) -> dict[str, Any]:
        doubts = {"streaks": dict(self._streaks), "loss_limits": dict(self.loss_limits), "waited": self._waited}
        trial = None if self._trial is None else asdict(self._trial)
        return {**super().save_state(), **doubts, "trial": trial, "snapshots": self._snapshots_state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._streaks, self.loss_limits = Counter(state["streaks"]), dict(state["loss_limits"])
        self._trial = None if state["trial"] is None else Trial(**state["trial"])
        self._waited, self._between_fits, self._snapshots = state["waited"], state["snapshots"], None
