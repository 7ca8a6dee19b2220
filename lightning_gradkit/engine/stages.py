"""The stages of the pass: who takes part, then measure, judge, edit and propose."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..core import devices
from ..core.gradients import clip_factor, scale_
from ..core.norms import take
from . import compat
from .backward_notes import current_scale
from .collectives import gather_numbers, on_any_rank
from .framework import pl
from .incidents import Announcer
from .step import StepRecord

if TYPE_CHECKING:
    from .gradient_callback import GradientCallback


class Plan:
    """What the pass has to do for one optimizer. It follows from the members' flags, and is worked out once a fit.

    Attributes:
        members: Those that cover the optimizer. ``measuring``, ``weighing`` and so on are parts of them.
        only_watches: Whether there is only GradKit's own guard, and nothing else that touches the gradients.
        makes_collective: Whether each step makes a collective, even if the gradients are the same on all ranks.
        logged_order: The p of ``grad/norm``: the clippers' if they have one, and 2 wherever there is a choice.
        orders: Every p that is measured.
    """

    def __init__(self, members: Sequence["GradientCallback"], optimizer_index: int) -> None:
        self.members = [member for member in members if member.kit_covers(optimizer_index)]
        self.weighing = [member for member in self.members if member.kit_weighs]
        self.measuring = [member for member in self.members if member.kit_measures]
        self.guards = [member for member in self.measuring if member.kit_guards]
        self.clippers = [member for member in self.measuring if member.kit_clips]
        self.editors = [member for member in self.measuring if member.kit_edits]
        self.editors.sort(key=lambda member: member.kit_edit_order)

        has_users = any(member.kit_written_by_user for member in self.measuring)
        self.needs_mean_loss = any(member.kit_needs_mean_loss for member in self.measuring)
        self.makes_collective = has_users or self.needs_mean_loss or bool(self.weighing)
        self.reads_entries = has_users or bool(self.editors)
        self.changes_run = bool(self.clippers or self.editors or self.weighing or self.needs_mean_loss)
        is_asked_to_act = self.changes_run or has_users or any(member.joint for member in members)
        self.only_watches = bool(self.guards) and all(each.kit_optional for each in self.guards) and not is_asked_to_act
        can_wait = bool(self.guards) and all(guard.kit_verdict_can_wait for guard in self.guards)
        self.verdict_can_wait = can_wait and not has_users

        ordered = [member for member in self.measuring if member.norm_type]
        first = min(ordered, key=lambda each: (not each.kit_clips, each.norm_type != 2, each.norm_type), default=None)
        self.logged_order = (first and first.norm_type) or 2.0
        orders = {self.logged_order, *(member.norm_type for member in self.measuring if member.norm_type)}
        self.orders = sorted(orders | {2.0} if self.guards or has_users else orders)


def measure(step: StepRecord, plan: Plan) -> None:
    """Fill in the step's true norms, and the loss beside them, with one host read at the most."""
    extras = _loss_and_scale(step, plan) if plan.guards else None
    norms = step.layout.measure(step.positions, step.gradients, plan.orders, extras)
    if step.guarded:  # the step's one host read; all that follows is host arithmetic
        norms = norms.on_host()
        if extras is not None:
            step.loss_and_scale = norms.extras.tolist()
    if step.is_scaled:
        norms = norms.times(1 / (step.loss_and_scale[2] if step.guarded else norms.extras[2]))
    elif step.correction != 1:
        norms = norms.times(step.correction)
    step.before = norms
    step.edited = norms
    if step.has_gradients or norms.present.any():
        step.has_gradients = True
        step.measured = True


def _loss_and_scale(step: StepRecord, plan: Plan) -> Tensor | None:
    """The vector (loss, 1 if there was one, loss scale), if it has to travel. If not, the step gets it at once."""
    has_loss = step.own_loss is not None
    scale = 1.0 if step.scaler is None else current_scale(step.trainer)
    values = [0.0 if step.own_loss is None else step.own_loss, has_loss, scale]
    averages = plan.needs_mean_loss and step.is_shared and not step.layout.spread
    if devices.is_host(step.layout.device) and not (averages or step.layout.spread):
        step.loss_and_scale = list(map(float, values))
        return None
    extras = step.layout.vector(values)
    if averages:
        dist.all_reduce(extras)
        extras /= step.trainer.world_size
    return extras


def share_overflow(step: StepRecord, optimizer: Optimizer) -> None:
    """A stock scaler may have seen the overflow on some ranks only, or in another optimizer of a joint step."""
    assert step.scaler is not None
    if step.on_host and step.finite:
        return
    for flag in compat.overflow_flags(step.scaler, optimizer):
        if step.on_host:
            flag.fill_(1)
        else:
            flag.masked_fill_(~step.finite.to(flag.device), 1)


def judge(step: StepRecord, guards: Sequence["GradientCallback"], announcer: Announcer) -> None:
    """Let every guard judge, as each keeps its own history. Any of them can refuse the step."""
    if step.scaler is not None and not step.finite:  # all ranks know the step to be bad, so they all come
        step.nan_loss = _on_any_rank(step, math.isnan(step.loss or 0))
    vetoed = False
    for member in guards:
        if member.kit_written_by_user:
            vetoed |= _judge_on_all_ranks(step, member, announcer)
        else:
            vetoed |= bool(member.judge(step))
    step.vetoed = vetoed
    step.is_refused = vetoed and not step.is_scale_search


def _judge_on_all_ranks(step: StepRecord, member: "GradientCallback", announcer: Announcer) -> bool:
    incidents = announcer.counts.total()
    vetoed = _on_any_rank(step, bool(member.judge(step)))
    if vetoed and announcer.counts.total() == incidents and not step.is_scale_search:
        member.kit_report_skip(step)
    return vetoed


def _on_any_rank(step: StepRecord, condition: bool) -> bool:
    return on_any_rank(step.trainer, condition) if step.is_shared else condition


def edit(step: StepRecord, editors: Sequence["GradientCallback"], orders: Sequence[float]) -> None:
    """Run the edits, and measure again if there was one."""
    changed = False
    for member in editors:
        if changed and member.kit_written_by_user:  # it may ask for the norm
            step.edited = step.layout.measure(step.positions, step.gradients, orders)
        answer = member.edit(step)
        if member.kit_written_by_user:  # it may have replaced or dropped a parameter's ``grad``
            step.find_gradients(writable=True)
        # Measuring may be a collective, so it must not rest on one rank's answer.
        changed |= answer is not False or (member.kit_written_by_user and step.layout.spread)
    if changed:
        step.edited = step.layout.measure(step.positions, step.gradients, orders)


def propose(step: StepRecord, clippers: Sequence["GradientCallback"], order: float) -> Tensor | None:
    """Return the factor for ``step.gradients``: the smallest proposal times what is left of the correction.

    None where the host knows that there is nothing to multiply by.
    """
    factor = None
    for member in clippers:
        proposal: Any = _checked_proposal(step, member) if member.kit_written_by_user else member.propose(step)
        if proposal is not None:
            factor = proposal if factor is None else factor.minimum(proposal)
    if factor is None:
        return None if step.correction == 1 else devices.host_scalar(step.correction)
    finite = step.finite if step.edited is step.before else step.edited.total(order) < math.inf
    if not (finite.is_cpu and finite.item()):
        factor = factor.where(finite, 1.0)
    step.factor = factor
    if factor.ndim:
        factor = take(factor, [step.layout.slots[position] for position in step.positions])
    if step.correction != 1:
        return factor * step.correction
    return None if factor.is_cpu and not factor.ndim and factor.item() == 1 else factor


def _checked_proposal(step: StepRecord, member: "GradientCallback") -> Tensor:
    """That of a user's class, between 0 and 1 and equal on all ranks."""
    factor = member.propose(step)
    like = step.edited.present
    if isinstance(factor, Tensor) and factor.numel() > 1:
        if not member.kit_proposes_per_tensor or factor.shape != like.shape:
            raise ValueError(f"{type(member).__name__}.propose must return one number. Use edit for more.")
        return factor  # from the ``propose`` of the kit's clipper that it extends
    if isinstance(factor, Tensor) and not step.is_shared:
        return devices.beside(factor.detach().reshape(()), like).nan_to_num(1.0).clamp(0, 1)
    own = 1.0 if factor is None or math.isnan(factor) else float(factor)
    smallest = min(gather_numbers(step.trainer, [own]))[0] if step.is_shared else own
    return like.new_full((), min(max(smallest, 0.0), 1.0))


def apply_correction(step: StepRecord) -> None:
    if step.correction != 1:
        scale_(step.gradients, devices.host_scalar(step.correction))
        step.correction = 1.0


def note_trainers_clip(step: StepRecord, plan: Plan, hooks_edit: bool) -> None:
    """For the ``grad/`` keys: what Lightning's clip did. It is measured, unless it follows from the 2-norm."""
    if step.is_clipped or step.is_scaled or step.edited is not step.before:
        return
    trainer: Any = step.trainer
    module = trainer.lightning_module
    is_stock = type(module).configure_gradient_clipping is pl.LightningModule.configure_gradient_clipping
    if (is_stock and not trainer.gradient_clip_val) or not module.automatic_optimization:
        return
    step.is_clipped = True
    by_norm = is_stock and trainer.gradient_clip_algorithm != "value"
    sees_all = sum(len(group["params"]) for group in step.optimizer.param_groups) == len(step.layout.parameters)
    if by_norm and sees_all and not hooks_edit and 2.0 in plan.orders:
        step.factor = clip_factor(step.before.total(), float(trainer.gradient_clip_val))
        return
    with torch.no_grad():
        step.find_gradients(writable=False)
        step.edited = step.layout.measure(step.positions, step.gradients, plan.orders)
    step.gradients = []
