"""Returning to good weights when the current ones have gone bad."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..core import arguments
from ..runtime import compat
from ..runtime.callback import Metrics
from ..runtime.framework import pl
from ..runtime.outages import tolerate_outage
from ..runtime.paths import absolute, run_directory
from ..runtime.recovery.brake import Brake
from ..runtime.recovery.snapshots import Snapshots
from ..runtime.recovery.state import TrainingState
from ..runtime.recovery.trial import Trial
from ..runtime.recovery.watch import Watch
from ..runtime.step import GradientStep

_TRIAL_AT = (2, 10, 18)  # bad steps in a row; the later trials take the older snapshot
_ROUNDS, _MOST_ROUNDS = 2, 8
_FORGIVEN_AFTER = 4  # recoveries' worth of healthy steps


class Rollback(Watch):
    """When the weights have gone bad, restore a recent snapshot and go on at a lowered learning rate.

    After two steps in a row with a loss far above the recent ones, or with non-finite gradients, it tries a
    snapshot on the next batches. If that does no better, the data is at fault and nothing is restored. The step
    count, the data and the schedulers never go back. Logs ``rollback/count`` and ``rollback/lr_scale``.

    Args:
        every_n_steps: Healthy steps between two snapshots. By default 25, or as many as keep their cost at 2%.
        max_retries: The most rollbacks with no long healthy stretch between them. At the next fault it saves
            the last good state as a checkpoint and raises a RuntimeError.
        lr_factor: The factor on the learning rate after a rollback. Each retry applies it again.
        recovery_steps: The healthy steps over which the rate returns.
        exclude: Names or patterns of frozen modules, parameters and buffers that need no snapshot.
        dirpath: Where the last good checkpoint goes. The Trainer's log directory by default.
        z_threshold, warmup_steps, patience: As for ``SpikeGuard``.
    """

    nonfinite_rank = 2

    def __init__(
        self,
        every_n_steps: int | None = None,
        max_retries: int = 3,
        lr_factor: float = 0.5,
        recovery_steps: int = 50,
        *,
        exclude: str | Sequence[str] | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        z_threshold: float = 6.0,
        warmup_steps: int = 25,
        patience: int = 25,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(z_threshold, warmup_steps, patience, optimizers, log_every_n_steps, rank_local)
        self.every_n_steps = None if every_n_steps is None else arguments.integer("every_n_steps", every_n_steps)
        self.max_retries = arguments.integer("max_retries", max_retries, at_least=0)
        self.lr_factor = arguments.number("lr_factor", lr_factor, above=0, at_most=1)
        self.recovery_steps = arguments.integer("recovery_steps", recovery_steps)
        self.exclude = arguments.patterns("exclude", exclude)
        self.dirpath = None if dirpath is None else absolute(dirpath)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._brakes: dict[int, Brake] = {}
        self._count = self._retries = self._healthy_since = 0
        self._scales = [0.0, 0]  # the window's sum and count
        self._forget_the_fit()

    def _forget_the_fit(self) -> None:
        self._snapshots: Snapshots | None = None
        self._trial: Trial | None = None
        self._set_aside: Any = None  # the current weights, while a snapshot has the batch
        self._streaks: Counter[int] = Counter()

    def _brake(self, index: int) -> Brake:
        return self._brakes.setdefault(index, Brake(self.recovery_steps))

    def scheduled_rate(self, index: int, group: dict[str, Any]) -> Any:
        return self._brake(index).scheduled(group)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._open(trainer)

    def _open(self, trainer: pl.Trainer) -> None:
        optimizers = [optimizer for index, optimizer in enumerate(trainer.optimizers) if self.covers(index)]
        state = TrainingState(trainer, optimizers, self.exclude)
        if not state.is_lazy:
            self._snapshots = Snapshots(state, self.every_n_steps)
            self._snapshots.take(compat.logger_step(trainer))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._snapshots is None:
            self._open(trainer)
        elif self._trial is not None and self._trial.snapshots_turn:
            self._set_aside = self._snapshots.state.capture_weights()
            self._snapshots.state.restore_weights(self._trial.snapshot.weights)
        for index, brake in self._brakes.items():
            brake.attach(trainer.optimizers[index])

    def judge(self, step: GradientStep) -> bool:
        index, (norm, loss), trial = step.optimizer_index, self.sample(step), self._trial
        vetoed = super().judge(step)
        if self._set_aside is not None:
            self._judge_snapshot(step)
            return True
        if step.is_scale_search and not math.isnan(step.loss or 0) and not self.is_loss_spike(step, loss):
            return vetoed
        if step.finite and not self.is_loss_spike(step, loss):
            self._streaks[index] = 0
            if trial is not None and trial.optimizer_index == index:
                self._trial = None
            return False
        if step.finite and self.detector(index).tolerate(norm, loss):
            self._streaks[index], self._trial = 0, None
            return False
        self._streaks[index] += 1
        streak, badness = self._streaks[index], math.inf if loss is None or not step.finite else loss
        if trial is not None and trial.optimizer_index == index:
            trial.note_current(badness)
        elif trial is None and streak in _TRIAL_AT and self._snapshots is not None:
            # Where bad batches are common, they may fall into the pattern by chance.
            rounds = min(_MOST_ROUNDS, _ROUNDS + max(0, self.detector(index).recent_spikes - streak) // 2)
            self._trial = Trial(index, self._snapshots.trusted(oldest=streak > _TRIAL_AT[0]), rounds, badness)
        return vetoed

    def _judge_snapshot(self, step: GradientStep) -> None:
        index, trial, loss = step.optimizer_index, self._trial, self.sample(step)[1]
        if trial is None or trial.optimizer_index != index or not trial.snapshots_turn:
            return
        good = bool(step.finite) or (step.is_scale_search and loss is not None)
        if loss is not None and not math.isnan(usual := self.detector(index).usual_loss):
            behind = max(0.0, trial.snapshot.losses.get(index, usual) - usual)  # it had learnt less
            excess = loss - behind - usual
            good &= not self.is_loss_spike(step, loss - behind) and excess < (trial.bad_loss - usual) / 2
        trial.snapshots_turn = False
        self._trial = trial if good else None
        verdict = "They did well." if good else "They did no better, so the data is at fault."
        self.flag(step, "trial", f"This batch only tried the weights of step {trial.snapshot.step}. {verdict}")

    def observe(self, step: GradientStep) -> None:
        index, brake = step.optimizer_index, self._brake(step.optimizer_index)
        self._scales = [self._scales[0] + brake.scale(step.optimizer), self._scales[1] + 1]
        if step.healthy and not self._streaks[index]:
            self.detector(index).learn(*self.sample(step))
            brake.note_healthy(step.optimizer)

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().after_batch(trainer, outputs, batch, batch_idx)
        self._put_back()
        steps = [step for step in self.shared.steps if step.measured and self.covers(step.optimizer_index)]
        if self._snapshots is None or not steps:
            return
        if self._trial is not None and self._trial.rounds <= 0:
            self._roll_back(next(s for s in steps if s.optimizer_index == self._trial.optimizer_index), self._trial)
        elif not any(self._streaks.values()) and all(step.healthy for step in steps):
            self._healthy_since += 1
            losses = {step.optimizer_index: self.sample(step)[1] for step in steps}
            if self._snapshots.note_healthy({index: loss for index, loss in losses.items() if loss is not None}):
                for brake in self._brakes.values():
                    if not brake.is_on:
                        brake.review()
            for step in steps:
                self._review_rate(step)

    def _review_rate(self, step: GradientStep) -> None:
        index, brake = step.optimizer_index, self._brake(step.optimizer_index)
        if brake.lift_if_recovered(step.optimizer):
            message = "The learning rate follows its schedule again."
        elif brake.is_on and brake.progress == self.recovery_steps:
            message = "The scheduled learning rate is far above any that has worked, so it is held at the highest."
        else:
            return
        self.report(step.trainer, "lr_change", message, optimizer=index, lr_scale=brake.scale(step.optimizer))

    def _put_back(self) -> None:
        if self._set_aside is not None and self._snapshots is not None:
            self._snapshots.state.restore_weights(self._set_aside)
        self._set_aside = None

    def _roll_back(self, step: GradientStep, trial: Trial) -> None:
        assert self._snapshots is not None
        trainer, to_step = step.trainer, trial.snapshot.step
        self._snapshots.return_to(trial.snapshot)
        self._trial, self._streaks = None, Counter()
        forgiven = self._healthy_since >= _FORGIVEN_AFTER * self.recovery_steps
        self._retries, self._healthy_since = 1 if forgiven else self._retries + 1, 0
        self._count += 1
        now = f"a loss of {trial.bad_loss:.3g}" if math.isfinite(trial.bad_loss) else "non-finite gradients"
        message = f"The weights had gone bad: they gave {now} where those of step {to_step} did well. "
        if self._retries > self.max_retries:
            self._give_up(step, message, to_step)
        self.flag(step, "rollback", f"{message}Training goes on from those.", None, to_step=to_step)
        for index in filter(self.covers, range(len(trainer.optimizers))):
            self._brake(index).apply(self.lr_factor**self._retries)
            scale = self._brake(index).scale(trainer.optimizers[index])
            message = f"The learning rate is lowered to {scale:.3g} times the scheduled one, and then recovers."
            self.report(trainer, "lr_change", message, optimizer=index, lr_scale=scale)

    def _give_up(self, step: GradientStep, message: str, to_step: int) -> None:
        trainer, self._retries = step.trainer, 0
        path = f"{self.dirpath or trainer.strategy.broadcast(run_directory(trainer))}/last_good_step{to_step}.ckpt"
        with tolerate_outage("Saving the last good state") as saving:
            trainer.save_checkpoint(path)
        saved = "It could not be saved, but the model holds it." if saving.failed else f"It is saved in {path}."
        message += (
            f"Rollback has used its {self.max_retries} retries, so training stops at the last good state. {saved} "
            "Lower the learning rate or mend what the incidents name, and resume from there."
        )
        self.flag(step, "rollback", message, None, to_step=to_step, stopped=True)
        raise RuntimeError(message)

    def collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        (total, count), self._scales = self._scales, [0.0, 0]
        own = {"rollback/count": self._count, "rollback/lr_scale": total / count} if count else {}
        return {**super().collect(trainer, across_ranks), **own}

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        super().release(trainer, exception)
        self._put_back()
        self._forget_the_fit()
        for brake in self._brakes.values():
            brake.detach()

    def save_state(self) -> dict[str, Any]:
        brakes = {index: brake.state_dict() for index, brake in self._brakes.items()}
        counts = {"count": self._count, "retries": self._retries, "healthy_since": self._healthy_since}
        return {**super().save_state(), **counts, "brakes": brakes, "scales": list(self._scales)}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._count, self._retries, self._healthy_since = state["count"], state["retries"], state["healthy_since"]
        self._scales, self._brakes = list(state["scales"]), {}
        for index, brake in state["brakes"].items():
            self._brake(index).load_state_dict(brake)
