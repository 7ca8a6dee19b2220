"""Returning to good weights when the current ones have gone bad."""

import math
import os
from collections.abc import Sequence
from typing import Any

from ...core import arguments
from ...engine import checkpoint_files
from ...engine.framework import pl
from ...engine.member import Metrics
from ...engine.paths import absolute, run_directory
from ...engine.step import StepRecord
from .brake import Brake
from .examiner import Examiner
from .trial import Trial

_FORGIVEN_AFTER = 4  # recoveries' worth of healthy steps


class Rollback(Examiner):
    """When the weights have gone bad, restore a recent snapshot and go on at a lowered learning rate.

    After two steps in a row with a loss or norm far above the recent ones, or with non-finite gradients, it tries
    a snapshot on the next batches. If that does no better, the data is at fault and nothing is restored. After a
    jump in the learning rate, a smaller rise of the loss is enough. The step count, the data and the schedulers
    never go back. Logs ``rollback/count`` and ``rollback/lr_scale``.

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
        joint: bool = False,
    ) -> None:
        super().__init__(z_threshold, warmup_steps, patience, optimizers, log_every_n_steps, rank_local)
        self.joint = arguments.flag("joint", joint)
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

    def _brake(self, index: int) -> Brake:
        if index not in self._brakes:
            self._brakes[index] = Brake(self.recovery_steps)
        return self._brakes[index]

    def scheduled_rate(self, index: int, group: dict[str, Any]) -> Any:
        return self._brake(index).scheduled(group)

    def rate_in_effect(self, step: StepRecord) -> float:
        return max(self._brake(step.optimizer_index).rates(step.optimizer))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        for index, brake in self._brakes.items():
            brake.attach(trainer.optimizers[index])

    def observe(self, step: StepRecord) -> None:
        super().observe(step)
        index, brake = step.optimizer_index, self._brake(step.optimizer_index)
        self._scales = [self._scales[0] + brake.scale(step.optimizer), self._scales[1] + 1]
        if brake.note_step(step.optimizer, self.is_healthy(step)):
            self.loss_limits[index] = self.detector(index).strict_loss_limit()
        elif not brake.doubt:
            self.loss_limits.pop(index, None)

    def after_healthy_batch(self, steps: list[StepRecord]) -> None:
        self._healthy_since += 1
        for step in steps:
            brake = self._brake(step.optimizer_index)
            if brake.advance():
                self._report_rate(step, step.optimizer_index, "The learning rate follows its schedule again.")
            elif brake.holds and brake.progress == self.recovery_steps:
                message = "The scheduled learning rate is still far too high, so it is held at the last that worked."
                self._report_rate(step, step.optimizer_index, message)

    def _report_rate(self, step: StepRecord, index: int, message: str) -> None:
        # No collective, as in flag(): a scheduler may give the ranks different rates.
        brake, optimizer = self._brake(index), step.trainer.optimizers[index]
        own = {"optimizer": index, "lr": max(brake.rates(optimizer)), "lr_scale": brake.scale(optimizer)}
        details: dict[str, Any] = self.describe(step) | own
        self.report(step.trainer, "lr_change", message, **details)

    def roll_back(self, step: StepRecord, trial: Trial, to_step: int) -> None:
        trainer = step.trainer
        forgiven = self._healthy_since >= _FORGIVEN_AFTER * self.recovery_steps
        self._retries, self._healthy_since = 1 if forgiven else self._retries + 1, 0
        self._count += 1
        now = f"a loss of {trial.bad_loss:.3g}" if math.isfinite(trial.bad_loss) else "non-finite gradients"
        now = "far larger gradients" if trial.by_norm else now
        message = f"The weights had gone bad: they gave {now} where those of step {to_step} did well. "
        if any(brake.doubt for brake in self._brakes.values()):
            message += "The learning rate had jumped shortly before. "
        if self._retries > self.max_retries:
            self._give_up(step, message, to_step)
        self.flag(step, "rollback", f"{message}Training goes on from the good weights.", None, to_step=to_step)
        for index in filter(self.covers, range(len(trainer.optimizers))):
            self._brake(index).apply(self.lr_factor**self._retries)
            scale = self._brake(index).scale(trainer.optimizers[index])
            message = f"The learning rate is lowered to {scale:.3g} times the scheduled one, and then recovers."
            self._report_rate(step, index, message)

    def _give_up(self, step: StepRecord, message: str, to_step: int) -> None:
        trainer, self._retries = step.trainer, 0
        for brake in self._brakes.values():
            brake.detach()
        self._brakes = {}  # whoever resumes chooses the rate afresh
        path = f"{self.dirpath or trainer.strategy.broadcast(run_directory(trainer))}/last_good_step{to_step}.ckpt"
        written = checkpoint_files.save(trainer, path)
        saved = f"It is saved in {path}." if written else "It could not be saved, but the model holds it."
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
