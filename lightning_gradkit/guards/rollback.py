"""Returning to good weights when the current ones are lastingly worse.

The methods stand in the order of a batch: compare before the step, watch before the update, go back after the batch.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ..core import arguments
from ..core.host_copy import as_tensors, capture
from ..core.warning import warn
from ..engine import checkpoint_files, compat
from ..engine.callback import Metrics
from ..engine.collectives import gather_numbers, value_of_rank
from ..engine.coordinator import members_of
from ..engine.framework import pl
from ..engine.kept_state import CannotRepeat, signals_held
from ..engine.run_directory import run_directory
from ..engine.second_run import second_run, step_losses
from ..engine.step import StepRecord
from ..legacy import old_states
from ..storage.paths import checked_dirpath, join
from .damage_rule import WINDOW, DamageRule, RuleSettings
from .guard import Guard, is_private
from .rates import LowersRates, rates_in_effect
from .snapshot import Snapshot, TrainingState

_STORED_BYTES = 2**20  # up to here every checkpoint holds the snapshot
_ACCEPT_AFTER = 8  # times patience
_RETRY_WITHIN = 10  # times recovery_steps
_BLOWN_UP = 100.0  # times the snapshot's loss, and the first; a healthy adversarial loss rose thirteenfold


@dataclass
class _RollbackProgress:
    """What a checkpoint holds beside the rule, the limits on the rates and the snapshot."""

    count: int = 0  # of rollbacks
    retries: int = 0  # the rollbacks in a row that each came soon after the one before
    last_step: int = 0  # at which the latest rollback was made
    last_to_step: int = -1  # and to which it went
    scales: list[float] = field(default_factory=lambda: [0.0, 0])  # of the rate: the sum and count since the last row
    latest_losses: dict[int, float] = field(default_factory=dict)  # by optimizer; the rule sees their sum
    damage: list[float] | None = None  # the current loss and the snapshot's, once this step is to end in a rollback
    has_told_trial: bool = False  # since the latest good window or rollback
    begins_step: bool = True  # the coming batch is the first of an accumulation
    only_gradients_failed: bool = False  # the latest loss was finite, and its gradients were not


class Rollback(Guard, LowersRates):
    """Go back to a snapshot that has beaten the current weights three times in a row, on the same batches.

    It compares only while the loss is high, by running ``training_step`` again without effects, and it skips no
    finite batch. The step count, the data and the schedulers never go back. Logs ``rollback/count`` and
    ``rollback/lr_scale``.

    Args:
        every_n_steps: The least steps between two snapshots, 10 by default. Raise it if copying is slow.
        max_retries: The most rollbacks in quick succession. If the loss then blows up again before there is a newer
            snapshot, it saves the last good state as a checkpoint and raises a RuntimeError.
        lr_factor: The lasting factor on the learning rate, at each rollback that soon follows another.
        recovery_steps: "Soon" is within ten times this many steps.
        exclude: Names or patterns of constant buffers that need no snapshot. Frozen parameters need none anyway.
        dirpath: Where the last good checkpoint goes. The Trainer's log directory by default.
        z_threshold: The margin is at least half this many times the range of ten good losses.
        warmup_steps: The first steps, in which only non-finite losses lead to a comparison.
        patience: After eight times this many steps, a high loss that the snapshot does not beat is the new level.
        save_batches: True or a folder, to save the batches of the first five incidents.
    """

    kit_state_version = 3
    kit_needs_mean_loss = True
    kit_nonfinite_rank = 2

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
        save_batches: bool | str | Path = False,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local, save_batches=save_batches, joint=joint)
        self.every_n_steps = None if every_n_steps is None else arguments.integer("every_n_steps", every_n_steps)
        self.max_retries = arguments.integer("max_retries", max_retries, at_least=0)
        self.lr_factor = arguments.number("lr_factor", lr_factor, above=0, at_most=1)
        self.recovery_steps = arguments.integer("recovery_steps", recovery_steps)
        self.exclude = arguments.patterns("exclude", exclude)
        self.dirpath = checked_dirpath(dirpath)
        self.z_threshold = arguments.number("z_threshold", z_threshold, above=0)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=3)
        self.patience = arguments.integer("patience", patience, at_least=2, at_most=10_000)
        self._state: TrainingState | None = None  # during a fit
        self._step: StepRecord | None = None  # this batch's first
        self._must_tell_trial = False  # at the end of this batch
        self._needs_gradients = False  # to compute the loss

    def kit_reset(self) -> None:
        super().kit_reset()
        self._rule = DamageRule()
        self._progress = _RollbackProgress()
        self._snapshot: Snapshot | None = None
        self._is_resumed = False
        self._has_warned = False

    @property
    def _settings(self) -> RuleSettings:
        interval = min(WINDOW, self.every_n_steps or WINDOW)
        return RuleSettings(interval, self.z_threshold / 2, self.warmup_steps, _ACCEPT_AFTER * self.patience)

    def _covered(self, trainer: pl.Trainer) -> list[int]:
        return list(filter(self.kit_covers, range(len(trainer.optimizers))))

    def _rate_in_effect(self, step: StepRecord) -> float:
        return max(max(rates_in_effect(step.trainer, index)) for index in step.optimizer_indices)

    # Before the step: if the rule asks for it, run the batch with the current weights and with the snapshot's

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._patch_optimizers(trainer)
        self._step = None
        if self._state is None and not any(map(is_lazy, [*pl_module.parameters(), *pl_module.buffers()])):
            self._start_fit(trainer)
        if self._state is None or not self._progress.begins_step:
            return
        if self._snapshot is None or self._rule.looks_next(self._settings):
            self._state.note_buffers()
        if self._snapshot is not None and self._rule.wants_comparison:
            losses = self._both_losses(self._state, self._snapshot, batch, batch_idx)
            self._must_tell_trial = not self._progress.has_told_trial
            if self._rule.compare(*losses):
                self._progress.damage = losses

    def _start_fit(self, trainer: pl.Trainer) -> None:
        self._state = TrainingState(trainer, [trainer.optimizers[i] for i in self._covered(trainer)], self.exclude)
        self._state.check_at_start()
        if not self._is_resumed:  # between two fits, the user may have changed the weights on purpose
            self._rule = DamageRule()
            self._progress.begins_step = True
        if not (self._is_resumed and self._snapshot is not None and self._state.adopt(self._snapshot)):
            self._snapshot = None
            self._progress.damage = None  # there is nothing to go back to

    def _both_losses(self, state: TrainingState, snapshot: Snapshot, batch: Any, batch_idx: int) -> list[float]:
        """A collective: the current weights' loss and the snapshot's, as means over the ranks that could run."""
        if snapshot.is_stand_in:
            self._warn_once(
                "Rollback compares with a snapshot that the checkpoint did not hold. The weights that the run resumed "
                "with stand in for it, so the resume is not exact from here. If the loss stays high, resume from an "
                "earlier checkpoint."
            )
        own = [0.0, 0.0, 0.0]  # whether this rank could run, and its two losses
        try:
            current = self._loss(state.trainer, batch, batch_idx)
            with signals_held(), state.showing(snapshot, everything=self._rule.is_in_nonfinite_streak):
                own = [1.0, current, self._loss(state.trainer, batch, batch_idx)]
        except CannotRepeat as reason:
            self._warn_once(
                f"Rollback could not run training_step a second time, as {reason}. Without that comparison, it goes "
                "back only from weights that hold NaN or inf."
            )
        ranks, *sums = map(sum, zip(*gather_numbers(state.trainer, own), strict=True))
        return [total / (ranks or 1) if math.isfinite(total) else math.inf for total in sums]

    def _loss(self, trainer: pl.Trainer, batch: Any, batch_idx: int) -> float:
        """With the random numbers that the real step is about to get. Infinite if its gradients fail again."""
        backward = self._progress.only_gradients_failed and not compat.is_sharded(trainer)
        try:
            with second_run(trainer, on_all_ranks=True), torch.set_grad_enabled(backward or self._needs_gradients):
                losses = step_losses(trainer, batch, batch_idx, backward=backward)
                gradients = [p.grad for p in trainer.lightning_module.parameters() if backward and p.grad is not None]
                is_finite = all(gradient.sum().isfinite() for gradient in gradients)
                return sum(compat.plain_scalar(loss).item() for loss in losses) if is_finite else math.inf
        except CannotRepeat:
            if self._needs_gradients or compat.is_sharded(trainer):
                raise
            self._needs_gradients = True  # a step may differentiate its own output
            return self._loss(trainer, batch, batch_idx)

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    # Before the update: give the rule the loss, and take a snapshot after a good window

    def observe(self, step: StepRecord) -> None:
        progress = self._progress
        progress.scales[0] += self._rate_scale(step.trainer, step.optimizer_indices)
        progress.scales[1] += 1
        if self._state is None or step.loss is None or is_private(step):
            return
        is_broken = not (step.finite or step.is_scale_search)
        progress.only_gradients_failed = is_broken and math.isfinite(step.loss)
        is_finite = math.isfinite(step.loss) and not is_broken
        progress.latest_losses[step.optimizer_index] = step.loss if is_finite else math.inf
        if self._snapshot is not None:
            self._state.add_thawed(self._snapshot)
        if self._step is not None:  # the rule sees one loss a batch
            return
        self._step = step
        is_good = self._rule.add(sum(progress.latest_losses.values()), self._settings)
        # An optimizer that rests must not keep the sum infinite.
        progress.latest_losses = {index: loss for index, loss in progress.latest_losses.items() if loss < math.inf}
        if is_good:
            progress.has_told_trial = False
        if self._snapshot is None or self._rule.steps_since_look == 0 or self._rule.is_in_nonfinite_streak:
            self._look_at_weights(self._state, is_good)

    def _look_at_weights(self, state: TrainingState, is_good: bool) -> None:
        """New NaN or inf in them is damage, without a comparison. Otherwise they may become the snapshot."""
        old = self._snapshot
        nonfinite = state.count_nonfinite()
        if old is not None and nonfinite > old.nonfinite and self._progress.damage is None:
            self._progress.damage = [math.inf, math.nan]
        now = compat.logger_step(state.trainer)
        is_due = old is None or (is_good and self._may_replace(old, now))
        if is_due and self._progress.damage is None:
            rates = {index: rates_in_effect(state.trainer, index) for index in self._covered(state.trainer)}
            is_stand_in = old is None and self._rule.steps > 1 and not is_good
            self._snapshot = Snapshot(now, rates, nonfinite, is_stand_in)
            state.fill(self._snapshot, old)

    def _may_replace(self, snapshot: Snapshot, now: int) -> bool:
        is_makeshift = snapshot.is_stand_in or self._rule.steps <= WINDOW
        return is_makeshift or self.every_n_steps is None or now - snapshot.step >= self.every_n_steps

    # After the batch: put a snapshot that has won back, and lower the rate or give up

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().kit_after_batch(trainer, outputs, batch, batch_idx)
        for guard in members_of(trainer, Guard):  # a trace needs the weights that gave the NaN
            guard._deliver_waiting()
        progress = self._progress
        is_automatic = trainer.lightning_module.automatic_optimization
        progress.begins_step = not compat.is_accumulating(trainer) if is_automatic else self._has_stepped
        if self._step is None or self._state is None or self._snapshot is None:
            return
        if self._must_tell_trial:
            self._must_tell_trial = False
            progress.has_told_trial = True
            message = "The loss is high, so this batch was also run with earlier weights, which changes nothing."
            self._report(self._step, "trial", message, quiet=True)
        if progress.damage is not None:
            current, earlier = progress.damage
            progress.damage = None
            self._go_back(self._step, self._state, self._snapshot, current, earlier)

    def _go_back(
        self, step: StepRecord, state: TrainingState, snapshot: Snapshot, current: float, earlier: float
    ) -> None:
        progress = self._progress
        now = compat.logger_step(step.trainer)
        is_soon = now - progress.last_step < _RETRY_WITHIN * self.recovery_steps
        retries = progress.retries + 1 if is_soon else 1
        usual = max(abs(earlier), abs(self._rule.first or 0))
        has_blown_up = current == math.inf or current - earlier > _BLOWN_UP * usual
        if retries > self.max_retries and not has_blown_up:  # going back has not helped, so the rise is by design
            self._rule = DamageRule()
            self._snapshot = None
            return
        state.return_to(snapshot)
        self._rule.start_again()
        self._progress = _RollbackProgress(progress.count + 1, retries, now, snapshot.step, progress.scales)
        finding = _finding(current, earlier, snapshot.step)
        if retries > self.max_retries and (snapshot.step == progress.last_to_step or not self.max_retries):
            self._give_up(step, finding, snapshot.step)
        else:
            self._go_on(step, finding, snapshot)

    def _go_on(self, step: StepRecord, finding: str, snapshot: Snapshot) -> None:
        """Cut off a jump of the rate, lower it for good at each retry, and say so."""
        trainer = step.trainer
        failed_rate = self._rate_in_effect(step)
        covered = self._covered(trainer)
        lowered = [index for index in covered if self._cut_off_jump(trainer, index, snapshot.rates.get(index, []))]
        if self._progress.retries > 1:
            lowered = covered
            for index in covered:
                self._lower_for_good(trainer, index, self.lr_factor)
        advice = "Check the data and the learning rate since that step."
        if lowered:
            advice = f"The learning rate now stays at {self._ceiling(lowered):.3g} or less. Lower the scheduled rate."
        message = f"{finding} Training goes on from the weights of step {snapshot.step}. {advice}"
        self._report(step, "rollback", message, to_step=snapshot.step, lr=failed_rate)
        for index in lowered:  # without a collective, as a scheduler may give the ranks different rates
            scale = self._rate_scale(trainer, [index])
            details = {"optimizer": index, "lr": max(rates_in_effect(trainer, index)), "lr_scale": scale}
            message = f"The learning rate is lowered to {scale:.3g} times the scheduled one."
            self.kit_report(trainer, "lr_change", message, quiet=True, **(self._describe(step) | details))

    def _give_up(self, step: StepRecord, finding: str, to_step: int) -> None:
        trainer = step.trainer
        self._progress.retries = 0
        self._limits.clear()  # whoever resumes chooses the rate afresh
        folder = self.dirpath or value_of_rank(trainer, run_directory(trainer))
        path = checkpoint_files.save(trainer, join(folder, f"last_good_step{to_step}.ckpt"))
        saved = f"It is saved in {path}." if path else "It could not be saved, but the model holds it."
        message = (
            f"{finding} Rollback has used its {self.max_retries} retries, so training stops at the last good state. "
            f"{saved} Lower the learning rate or mend what the incidents name, and resume from there."
        )
        self._report(step, "rollback", message, to_step=to_step, stopped=True)
        raise RuntimeError(message)

    # Rows, the end of a fit, and stored state

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        total, count = self._progress.scales
        self._progress.scales = [0.0, 0]
        own = {"rollback/count": self._progress.count, "rollback/lr_scale": total / count} if count else {}
        return {**super().kit_collect(trainer, across_ranks), **own}

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._rule.wins:
            warn(
                "Training ended while earlier weights did better than the current ones, before Rollback could tell "
                "whether that lasts. Check the final weights, or train 30 steps more."
            )

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        super().kit_release(trainer, exception)
        self._snapshot = self._stored_snapshot()
        self._state = None
        self._step = None
        self._is_resumed = False

    def _stored_snapshot(self) -> Snapshot | None:
        """A checkpoint has rank 0's callback state only, so a shard would be of no use in it."""
        state = self._state
        if state is None:
            return self._snapshot
        is_wanted = self._rule.is_in_doubt or state.expected_bytes() <= _STORED_BYTES
        return self._snapshot if state.is_whole and is_wanted else None

    def kit_save_state(self) -> dict[str, Any]:
        snapshot = self._stored_snapshot()
        return {
            **super().kit_save_state(),
            "rule": asdict(self._rule),
            "progress": asdict(self._progress),
            "limits": self._save_limits(),
            "snapshot": snapshot and as_tensors(capture(vars(snapshot))),  # a background save may outlast it
        }

    def kit_state_for_copy(self) -> dict[str, Any]:
        """A callback among the hyperparameters is stored in every checkpoint, so a copy gets no snapshot."""
        return self.state_dict() | {"rule": asdict(DamageRule()), "snapshot": None}

    def kit_load_state(self, state: dict[str, Any]) -> None:
        if state["version"] < 3:
            state = old_states.rollback(state)
        super().kit_load_state(state)
        self._rule = DamageRule(**capture(state["rule"]))
        self._progress = _RollbackProgress(**capture(state["progress"]))
        self._load_limits(state["limits"])
        self._snapshot = state["snapshot"] and Snapshot(**capture(state["snapshot"]))
        self._is_resumed = True


def _finding(current: float, earlier: float, to_step: int) -> str:
    if math.isnan(earlier):
        return "The weights had gone bad: they held NaN or inf."
    loss = f"a loss of {current:.3g}" if math.isfinite(current) else "NaN or inf"
    return f"The weights had gone bad: on one batch they gave {loss}, and those of step {to_step} gave {earlier:.3g}."
