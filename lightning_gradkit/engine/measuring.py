"""The first stage of the pass: true norms, and the loss beside them, with one host read at the most."""

import math
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..core.sharding import Norms
from . import compat
from .backward_notes import current_scale
from .collectives import has_ranks, on_any_rank
from .pass_member import PassMember
from .step import StepRecord


def logged_order(members: Sequence[PassMember]) -> float:
    """The p of ``grad/norm``: the clippers' if they have one, and 2 wherever there is a choice."""
    choices = [(not m.clips, m.norm_type != 2, m.norm_type) for m in members if m.norm_type]
    return min(choices)[2] if choices else 2.0


def measured_orders(members: Sequence[PassMember]) -> list[float]:
    orders = {logged_order(members), *(member.norm_type for member in members if member.norm_type)}
    if any(member.guards or member.written_by_user for member in members):
        orders.add(2.0)
    return sorted(orders)


def measure(step: StepRecord, members: Sequence[PassMember], orders: Sequence[float], correction: float) -> None:
    """Fill in the step's norms, as they will be once the gradients are multiplied by ``correction``."""
    extras = _loss_and_scale(step, members) if step.guarded else None
    norms = step.layout.measure(step.positions, step.gradients, orders, extras)
    if step.guarded:  # the step's one host read; all that follows is host arithmetic
        norms = norms.on_host()
    if correction != 1:
        norms = Norms({p: each * correction for p, each in norms.per_tensor.items()}, norms.present, norms.extras)
    step.before = norms
    step.edited = norms
    if step.has_gradients or norms.present.any():
        step.has_gradients = True
        step.measured = True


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


def share_nan_loss(step: StepRecord) -> None:
    """A collective, but only on a step that all ranks know to be bad."""
    if step.guarded and not step.finite:
        step.nan_loss = on_any_rank(step.trainer, math.isnan(step.loss or 0))


def _loss_and_scale(step: StepRecord, members: Sequence[PassMember]) -> Tensor:
    """The vector (loss, 1 if there was one, loss scale)."""
    trainer = step.trainer
    has_loss = step.own_loss is not None
    extras = step.layout.vector([0.0 if step.own_loss is None else step.own_loss, has_loss, current_scale(trainer)])
    if not step.layout.spread and has_ranks(trainer) and any(member.needs_mean_loss for member in members):
        dist.all_reduce(extras)
        extras /= trainer.world_size
    return extras
