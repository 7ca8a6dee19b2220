"""Measure, judge, edit, propose, apply, observe: once a step, for all gradient callbacks.

The methods stand in the order of a batch. ``stages.py`` has the arithmetic of each stage.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import devices
from ..core.gradients import scale_
from ..core.sharding import Layout
from ..core.warning import warn
from . import compat, stages
from .applied_gradients import AppliedGradients
from .backward_notes import BackwardNotes
from .buffers import BufferKeeper
from .exact_weights import digit_keeper
from .framework import pl
from .fused import FusedOptimizers
from .joint import JointGroup, joined_optimizers
from .layouts import Layouts
from .patches import wrap
from .skipping import Skipper, Update
from .stages import Plan
from .standing_down import may_stand_down
from .step import StepRecord
from .weight_check import WeightCheck

if TYPE_CHECKING:
    from .coordinator import Coordinator
    from .gradient_callback import GradientCallback

# The weights are checked after the first skipped steps of a streak. Two, as a late verdict misses the first.
_SKIPS_THAT_CHECK_WEIGHTS = 2


class GradientPass:
    """What the gradient callbacks of one ``fit`` have in common. Only ``tallies`` outlives it."""

    _layouts: Layouts
    _joint: JointGroup | None
    _plans: list[Plan]
    _applied: AppliedGradients

    def __init__(self, members: Sequence["GradientCallback"], coordinator: "Coordinator") -> None:
        self.members = list(members)
        self.steps: list[StepRecord] = []  # of the current or latest batch
        self.tallies = next((each._kit_tallies for each in members if each._kit_tallies), members[0]._kit_tallies)
        for member in members:
            member._kit_tallies = self.tallies
        self.is_optional = all(member.kit_optional for member in members)
        self.has_stood_down = False
        self.status = coordinator.status
        self._coordinator = coordinator
        self._has_guards = any(member.kit_guards for member in members)
        self._weighing = [member for member in members if member.kit_weighs]
        self._backward = BackwardNotes()
        self._skipper = Skipper()
        self._fused = FusedOptimizers(coordinator.later_hooks)
        self._weights = WeightCheck(coordinator.announcer)
        self._between_updates = Update()
        self._update = self._between_updates
        self._buffers: BufferKeeper | None = None
        self._uncounted: StepRecord | None = None  # counting waits until the optimizer has been launched
        self._streak = 0  # of bad steps
        self._was_finite = False  # the latest step. Before the first, a guard may hold a streak from a checkpoint.
        self._is_open = False
        self._is_in_batch = False
        self._warned_of_nonfinite = False

    # Before the first batch

    @may_stand_down
    def open(self, trainer: pl.Trainer) -> None:
        """Call it once the optimizers exist."""
        if self._is_open:
            return
        self._is_open = True
        listed = trainer.callbacks  # type: ignore[attr-defined]
        compat.require_pass(compat.feature_among([*self.members, *listed]), trainer, self.is_optional)
        for member in self.members:
            member.kit_check_optimizers(trainer)
        joined = joined_optimizers(trainer, self.members)
        self._joint = JointGroup() if joined else None
        self._layouts = Layouts(trainer, self.members, joined)
        self._plan(trainer)
        undo = self._coordinator.undo
        self._applied = AppliedGradients(trainer, self._layouts, self.status, undo, lambda: self._update.passes > 0)
        wrap(undo, trainer.strategy, "optimizer_step", partial(self._make_update, trainer))
        compat.wrap_trainers_clip(undo, trainer, self._after_hooks)
        if self._has_guards and listed[0] is not self._coordinator:
            wrap(undo, listed[0], "on_train_batch_end", partial(self._end_batch_first, trainer))
        module = type(trainer.lightning_module)
        hook_may_clip = module.on_before_optimizer_step is not pl.LightningModule.on_before_optimizer_step
        if hook_may_clip and self._has_guards and not self.is_optional:
            wrap(undo, trainer.precision_plugin, "clip_gradients", self._clip_unless_refused)

    def _plan(self, trainer: pl.Trainer) -> None:
        self._plans = [Plan(self.members, index) for index in range(len(trainer.optimizers))]

    def layout(self, trainer: pl.Trainer, index: int) -> Layout:
        """That of an optimizer, or of its joint group."""
        self.open(trainer)
        return self._layouts.of(index)

    # Before the optimizer is called

    @may_stand_down
    def start_batch(self, trainer: pl.Trainer) -> None:
        if not self._is_open:  # the Tuner trains before on_fit_start
            self.open(trainer)
        if self._uncounted is not None:
            self.count_step()
        if self._buffers is None and any(member.restore_buffers for member in self.members):
            self._buffers = BufferKeeper(trainer.lightning_module, is_thrifty=True)
            self._buffers.save()
        elif self._buffers is not None and self.steps:  # the first batch of a step
            self._buffers.save()
        if not self._applied.is_idle:
            self._applied.start_batch(self.members)
        if self._has_guards:
            self._weights.start(trainer)
        self.steps = []
        self._backward.start_batch()
        self._is_in_batch = True

    @may_stand_down
    def note_backward(self, trainer: pl.Trainer, loss: Tensor) -> None:
        self._layouts.note_backward()
        if not self._applied.is_idle:
            self._applied.note_backward()
        if self._joint:
            self._joint.note_backward(trainer)
        self._update.used_closure = True
        weight = 1.0
        for member in self._weighing:
            weight *= member.kit_weigh_backward(trainer, loss)
        self._backward.add(trainer, loss, weight, keep_loss=self._has_guards)

    # One update

    @torch.compiler.disable(recursive=False)
    def _make_update(
        self, trainer: pl.Trainer, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """In place of ``strategy.optimizer_step``, inside which Lightning calls ``run`` and ``_after_hooks``."""
        if self.has_stood_down:
            return original(optimizer, *args, **kwargs)
        if self._joint:
            self._joint.scale_again(trainer, optimizer)
        update = Update(is_open=True)
        self._update = update
        try:
            self._applied.start_update(optimizer, update.undo)
            if self._has_guards:
                self._skipper.watch(trainer, optimizer, update)
            return original(optimizer, *args, **kwargs)
        finally:
            update.undo.close()
            self._update = self._between_updates
            if update.postponed is not None:
                cause = "The precision plugin leaves out Lightning's clipping hook"
                self._applied.say(cause, "A bad step was not guarded.")
            if not self._applied.is_idle:
                self._applied.end_update()

    @may_stand_down
    def run(self, trainer: pl.Trainer, optimizer: Optimizer) -> None:
        """At the coordinator's place among the ``on_before_optimizer_step`` hooks."""
        listed = list(map(id, trainer.optimizers))
        if id(optimizer) not in listed:  # one that the user wrapped for Lightning, but did not give to the Trainer
            return
        index = listed.index(id(optimizer))
        if not self._is_open:
            self.open(trainer)
        if not self._update.is_open:  # a plugin has called the hooks outside the strategy's step
            self._update = Update()
        self._update.passes += 1
        if index >= len(self._plans):
            self._plan(trainer)
        plan = self._plans[index]
        with torch.no_grad(), devices.without_autocast(trainer.strategy.root_device):
            if self._joint and (leader := self._joint.step_to_follow(index)) is not None:
                self._follow(leader, index, optimizer)
                return
            step = self._measure(trainer, index, may_unscale=not plan.only_watches)
            # The project's hooks may mend a NaN, or read p.grad unchecked. Unasked, we leave it to them first.
            if plan.only_watches and step.guarded and step.measured and not step.finite and self._update.is_open:
                self._update.postponed = step
            else:
                self._act(step, optimizer)

    @torch.compiler.disable(recursive=False)
    def _after_hooks(self, clip: Callable[..., None], module: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """In place of Lightning's clip, the last thing between the project's hooks and the optimizer."""
        update = self._update
        if update.step is not None and (update.refused or not self._applied.is_idle):
            self._catch_up_with_hooks(update.step, optimizer)
        if not update.refused:  # torch's clip by value fails where there are no gradients
            clip(module, optimizer, *args, **kwargs)
        if update.postponed is not None:
            self._judge_postponed(update.postponed, optimizer)
        elif update.step is not None and not (update.step.is_clipped and self._applied.is_idle):
            self._after_trainers_clip(update.step)

    @may_stand_down
    def _catch_up_with_hooks(self, step: StepRecord, optimizer: Optimizer) -> None:
        """A hook may have computed the gradients again, as SAM written as a callback does."""
        if self._update.refused:
            self._drop_gradients(optimizer)
        elif self._applied.must_run_again(step, self._plans[step.optimizer_index].makes_collective):
            with torch.no_grad(), devices.without_autocast(step.layout.device):
                self._act(self._measure(step.trainer, step.optimizer_index, not step.is_scaled), optimizer)

    @may_stand_down
    def _judge_postponed(self, first: StepRecord, optimizer: Optimizer) -> None:
        self._update.postponed = None
        with torch.no_grad(), devices.without_autocast(first.layout.device):
            step = self._measure(first.trainer, first.optimizer_index, True)
            if step.measured and (step.scaler is not None or not step.before.total().isfinite()):
                # A clip has spread the NaN to all layers since, and a scaler skips the step whatever was mended.
                step.before = first.before
                step.edited = first.before
            self._act(step, optimizer)

    @may_stand_down
    def _after_trainers_clip(self, step: StepRecord) -> None:
        if step.measured and not step.vetoed:
            index = step.optimizer_index
            stages.note_trainers_clip(step, self._plans[index], self._applied.hooks_edit(index))
            self._applied.mark_for_optimizer(step)

    def _clip_unless_refused(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._update.refused:
            original(*args, **kwargs)

    # The pass itself

    def _measure(self, trainer: pl.Trainer, index: int, may_unscale: bool) -> StepRecord:
        plan = self._plans[index]
        optimizer = trainer.optimizers[index]
        step = self._layouts.new_step(index)
        # When training_step returns None under a scaler, Lightning neither unscales nor steps.
        is_void = step.scaler is not None and trainer.lightning_module.automatic_optimization
        if not plan.members or (is_void and not self._backward.ran_in_batch):
            return step
        if may_unscale:
            self._update.unscale(step.scaler, optimizer)
        else:  # the project's hooks may expect a fused optimizer's scaled gradients
            step.is_scaled = step.scaler is not None and not compat.is_unscaled(step.scaler, optimizer)
        if self._joint and len(step.optimizers) > 1:
            self._joint.lead(step, optimizer)
        # Members that only watch must leave a run as it is, to the bit, even where Lightning is wrong.
        step.find_gradients(writable=plan.changes_run)
        if step.scaler is not None:
            self._backward.mend_changed_scale(step, may_write=plan.changes_run)
        if plan.weighing:
            step.correction = math.prod([member.kit_correction(step) for member in plan.weighing])
        if plan.guards:
            step.is_late = self._was_finite and self._fused.can_skip(step, self._update, plan)
            step.guarded = not step.is_late
            whole = step.correction * step.early_correction if plan.weighing else None
            step.own_loss = self._backward.mean_loss(trainer, whole)
        # The correction waits for the clip's write, unless somebody looks at the entries before that.
        if plan.reads_entries or not plan.measuring:
            stages.apply_correction(step)
        if plan.measuring and (step.has_gradients or step.layout.spread):
            stages.measure(step, plan)
        return step

    def _act(self, step: StepRecord, optimizer: Optimizer) -> None:
        plan = self._plans[step.optimizer_index]
        update = self._update
        if step.measured:
            self._coordinator.rows.mark_unreported(step.trainer, plan.measuring)  # even if a guard raises
            if step.is_late:
                step.note_moment()
                self._fused.skip_unless_finite(step, update)
            elif step.guarded:
                stages.judge(step, plan.guards, self._coordinator.announcer)
            if not step.vetoed:
                self._edit_and_clip(step, plan)
        step.settled = True
        self._backward.used = True
        self._carry_out(step, optimizer)
        if update.step is None and self._uncounted is not None:
            self.count_step()
        if update.step is None or step.vetoed:  # a second gradient, as SAM takes, is no second step
            self.steps.append(step)
            for member in plan.members:
                if not member.kit_measures:
                    member.observe(step.for_optimizer(step.trainer.optimizers.index(optimizer)))
                elif step.measured:
                    member.observe(step)
        update.step = step
        self._uncounted = step if step.measured else None
        if not self._applied.is_idle:
            self._applied.note_step(step, self._fused.has_later_hooks)
        step.gradients = []
        if step.error is not None:
            self.end_batch(step.trainer)
            raise step.error

    def _edit_and_clip(self, step: StepRecord, plan: Plan) -> None:
        if plan.editors:
            stages.edit(step, plan.editors, plan.orders)
        step.is_clipped = bool(plan.clippers)
        factor = stages.propose(step, plan.clippers, plan.orders[0])
        if factor is not None and not self._fused.takes_factor(step, factor, self._update, plan):
            is_exact = step.correction != 1 or digit_keeper(step.trainer) is not None
            scale_(step.gradients, factor, may_round_down=not is_exact)

    def _follow(self, step: StepRecord, index: int, optimizer: Optimizer) -> None:
        """The pass has run already, for the first optimizer of a joint step."""
        self._carry_out(step, optimizer)
        for member in self._plans[index].members:
            if not member.kit_measures:
                member.observe(step.for_optimizer(index))

    def _carry_out(self, step: StepRecord, optimizer: Optimizer) -> None:
        if step.measured and step.scaler is not None and not step.is_scaled:
            self._update.unscale(step.scaler, optimizer)  # a fused one of a joint step has no flags until then
            stages.share_overflow(step, optimizer)
        if step.is_refused:
            self._update.refused = True
            self._drop_gradients(optimizer)

    def _drop_gradients(self, optimizer: Optimizer) -> None:
        for parameter in self._layouts.updated_by(optimizer):
            parameter.grad = None  # zeros would still move the weights, through momentum and decay

    # After the update

    def _end_batch_first(self, trainer: pl.Trainer, hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """An EMA callback that is listed before us would copy a skipped batch's NaN buffers, and keep them."""
        self.end_batch(trainer)
        hook(*args, **kwargs)

    @may_stand_down
    def end_batch(self, trainer: pl.Trainer) -> None:
        """Buffers return only now, because a second optimizer's backward may still need their values."""
        if not self._is_in_batch:
            return
        self._is_in_batch = False
        has_moved_others = not self._applied.is_idle and self._applied.end_batch()
        if has_moved_others and self._uncounted is not None and self._uncounted.taken:
            self._uncounted = None  # its norm has left out parameters that the step updates
        late = self.steps[-1] if self.steps and self.steps[-1].is_late and self.steps[-1].measured else None
        bad = [step for step in self.steps if step.measured and step.guarded and (step.vetoed or not step.finite)]
        is_skipped = any(step.is_refused for step in bad)
        if self._buffers is not None and late is not None:
            self._buffers.restore_on_device(late)
        elif self._buffers is not None and bad:
            self._buffers.restore(only_nonfinite=not is_skipped)
        if late is None or not compat.is_next_a_batch(trainer):
            self.count_step()
        if self._has_guards and self.steps:
            self._weights.after_step(trainer, is_suspect=is_skipped and self._streak <= _SKIPS_THAT_CHECK_WEIGHTS)

    @property
    def weightless_batches(self) -> tuple[int, ...]:
        return self._backward.weightless

    @property
    def has_uncounted_step(self) -> bool:
        return self._uncounted is not None

    @may_stand_down
    def count_step(self) -> None:
        """Add the latest step to its tally. If its verdict was left to the device, wait for that now."""
        if (step := self._uncounted) is None:
            return
        self._uncounted = None
        plan = self._plans[step.optimizer_index]
        if step.is_late:
            step = step.read_from_device()
            if self._buffers is not None and not step.finite:  # for writes that torch did not count
                self._buffers.restore(only_nonfinite=True)
            with torch.no_grad(), self._coordinator.announcer.dated(step.moment):
                stages.judge(step, plan.guards, self._coordinator.announcer)
        self._streak = self._streak + 1 if step.is_refused else 0
        self._was_finite = step.guarded and bool(step.finite)
        tally = self.tallies[step.optimizer_index]
        tally.add(step, plan.logged_order, step.is_clipped and self._applied.is_trusted(step.optimizer_index))
        is_mended = step.vetoed or step.scaler is not None or (step.guarded and step.edited is not step.before)
        if not (is_mended or self._was_finite) and step.on_host and not step.finite:
            self._warn_of_nonfinite()

    @may_stand_down
    def end_training(self, trainer: pl.Trainer) -> None:
        self.count_step()
        if self._has_guards:
            self._weights.look(trainer)

    def check_row(self, trainer: pl.Trainer, row: Mapping[str, float]) -> None:
        """Without a guard, an accelerator's non-finite steps become known only with the row."""
        for index, tally in self.tallies.items():
            guarded = any(member.kit_guards and member.kit_covers(index) for member in self.members)
            if not guarded and compat.active_scaler(trainer) is None and row.get(f"{tally.prefix}nonfinite"):
                self._warn_of_nonfinite()

    def _warn_of_nonfinite(self) -> None:
        if not self._warned_of_nonfinite:
            self._warned_of_nonfinite = True
            warn(
                "The gradients were not finite, and the optimizer stepped with them. "
                "Add NonFiniteGuard() to the callbacks to skip such steps."
            )
