"""The first stage of the pass: true norms, and the loss beside them, with one host read at the most."""

import math

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..core import devices
from ..core.sharding import Norms
from . import compat
from .backward_notes import current_scale
from .collectives import has_ranks, on_any_rank
from .plan import Plan
from .step import StepRecord


def measure(step: StepRecord, plan: Plan, correction: float) -> None:
    """Fill in the step's norms, as they will be once the gradients are multiplied by ``correction``."""
    extras = _loss_and_scale(step, plan) if step.guarded else None
    norms = step.layout.measure(step.positions, step.gradients, plan.orders, extras)
    if step.guarded:  # the step's one host read; all that follows is host arithmetic
        norms = norms.on_host()
    if extras is not None:
        step.loss_and_scale = norms.extras.tolist()
    if step.is_scaled:
        correction /= step.loss_and_scale[2]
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


def _loss_and_scale(step: StepRecord, plan: Plan) -> Tensor | None:
    """The vector (loss, 1 if there was one, loss scale), if it has to travel. If not, the step gets it at once."""
    trainer = step.trainer
    has_loss = step.own_loss is not None
    values = [0.0 if step.own_loss is None else step.own_loss, has_loss, current_scale(trainer)]
    averages = not step.layout.spread and plan.needs_mean_loss and has_ranks(trainer)
    if devices.is_host(step.layout.device) and not (averages or step.layout.spread):
        step.loss_and_scale = list(map(float, values))
        return None
    extras = step.layout.vector(values)
    if averages:
        dist.all_reduce(extras)
        extras /= trainer.world_size
    return extras
