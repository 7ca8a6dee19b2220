"""Measure, judge, edit, propose, apply, observe: once a step, for all gradient callbacks."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..core import devices
from ..core.compat import has_step_hooks
from ..core.gradients import scale_
from ..core.names import check_patterns
from ..core.sharding import Layout
from . import compat
from .buffers import BufferKeeper
from .framework import pl
from .layouts import build_layout, frozen_under_ddp, has_ranks
from .step import GradientStep
from .tally import Tally

if TYPE_CHECKING:
    from .gradient_callback import GradientCallback


class GradientPass:
    """What the gradient callbacks of one Trainer have in common. Only ``tallies`` outlives a ``fit``."""

    def __init__(self) -> None:
        self.tallies: dict[int, Tally] = defaultdict(Tally)
        self._hooks: list[RemovableHandle] = []
        self.close()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self.members: list[GradientCallback] = []
        self.steps: list[GradientStep] = []
        self.buffers: BufferKeeper | None = None
        self._layouts: dict[int, tuple[list[int], Layout]] = {}
        self._frozen: list[Tensor] = []
        self._losses: tuple[Tensor | float, int] = 0.0, 0  # their sum and number
        self._backward_scale: Tensor | float | None = None  # the loss scale of this batch's latest backward
        self._thawed = self._stepped_since_backward = self._backward_ran = self._batch_ended = self._warned = False
        self._unguarded: set[str] = set()

    def open(self, trainer: pl.Trainer, members: Sequence["GradientCallback"]) -> None:
        self.close()
        self.members, self._frozen = list(members), frozen_under_ddp(trainer)
        # Names are taken now: after a validation, FSDP2 shows other parameter objects than the optimizer's.
        layouts = [self.layout(trainer, index) for index in range(len(trainer.optimizers))]
        check_patterns("rank_local", self._rank_local(), [name for layout in layouts for name in layout.names])
        if not trainer.lightning_module.automatic_optimization:
            for index, optimizer in enumerate(trainer.optimizers):
                if has_step_hooks(optimizer) and any(member.covers(index) for member in members):
                    self._hooks.append(optimizer.register_step_pre_hook(self._warn_if_bypassed))

    def layout(self, trainer: pl.Trainer, index: int) -> Layout:
        if self._frozen and any(parameter.requires_grad for parameter in self._frozen):
            self._frozen, self._layouts, self._thawed = [], {}, True
        optimizer = trainer.optimizers[index]
        identities = [id(p) for group in optimizer.param_groups for p in group["params"]]
        if index not in self._layouts or self._layouts[index][0] != identities:
            self._layouts[index] = identities, build_layout(trainer, optimizer, self._rank_local(), self._thawed)
        return self._layouts[index][1]

    def _rank_local(self) -> list[str]:
        return [pattern for member in self.members for pattern in member.rank_local]

    def start_batch(self, trainer: pl.Trainer) -> None:
        first_of_step = self.buffers is None or bool(self.steps)
        if first_of_step and any(member.restore_buffers for member in self.members):
            self.buffers = self.buffers or BufferKeeper(trainer.lightning_module)
            self.buffers.save()
        self.steps, self._backward_scale = [], None
        self._backward_ran = self._batch_ended = False

    def note_backward(self, trainer: pl.Trainer, loss: Tensor) -> None:
        total, count = (0.0, 0) if self._stepped_since_backward else self._losses
        self._backward_ran, self._stepped_since_backward = True, False
        guarded = any(member.guards for member in self.members)
        if guarded or len(trainer.optimizers) > 1:
            self._backward_scale = scale = _scale(trainer)
        if guarded:
            scaled = devices.number_if_free(compat.plain_scalar(loss))
            self._losses = total + (scaled / scale if isinstance(scale, Tensor) or scale else math.nan), count + 1

    def end_batch(self) -> None:
        """Buffers return only now, because a second optimizer's backward may still need their values."""
        if self._batch_ended or self.buffers is None:
            return
        self._batch_ended = True
        guarded = [step for step in self.steps if step.measured and step.guarded]
        if any(step.vetoed for step in guarded):
            self.buffers.restore()
        elif not all(step.finite for step in guarded):
            self.buffers.restore(only_nonfinite=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take no note of the backward passes of a replay."""
        notes = self._losses, self._stepped_since_backward
        yield
        self._losses, self._stepped_since_backward = notes

    def run(self, trainer: pl.Trainer, optimizer: Optimizer) -> None:
        index = next(i for i, candidate in enumerate(trainer.optimizers) if candidate is optimizer)
        step = GradientStep(trainer, optimizer, index, self.layout(trainer, index))
        self.steps.append(step)
        members = [member for member in self.members if member.covers(index)]
        measuring = [member for member in members if member.measures]
        # When training_step returns None under a scaler, Lightning neither unscales nor steps.
        automatic = trainer.lightning_module.automatic_optimization
        dropped = step.scaler is not None and automatic and not self._backward_ran
        with torch.no_grad(), devices.without_autocast(step.layout.device):
            if members and not dropped:
                writes = any(member.clips or member.guards for member in members)
                step.find_gradients(writable=writes)
                if writes and step.scaler is not None and self._stepped_since_backward:
                    self._undo_scale_change(step)
                if measuring and (step.has_gradients or step.layout.spread):
                    self._process(step, measuring)
            self._stepped_since_backward = True
            for member in members:
                if step.measured or not member.measures:
                    member.observe(step)
        step.gradients = []
        if step.error is not None:
            self.end_batch()
            raise step.error

    def _undo_scale_change(self, step: GradientStep) -> None:
        """Lightning updates the scale after each optimizer, and unscales the next one of that backward wrongly."""
        then = self._backward_scale
        if then is not None and (isinstance(then, Tensor) or then):
            ratio = _scale(step.trainer) / then
            scale_(step.gradients, ratio if isinstance(ratio, Tensor) else devices.host_scalar(ratio))

    def _process(self, step: GradientStep, members: list["GradientCallback"]) -> None:
        guarded = step.guarded = any(member.guards for member in members)
        logged_order = _logged_order(members)
        orders = {logged_order, *(member.norm_type for member in members if member.norm_type)}
        ordered = sorted(orders | {2.0} if guarded else orders)
        extras = self._loss_and_scale(step, members) if guarded else None
        step.before = step.layout.measure(step.positions, step.gradients, ordered, extras)
        if guarded:  # the step's one host read; all that follows is host arithmetic
            step.before = step.before.on_host()
        if not step.has_gradients and not step.before.present.any():
            return
        step.edited, step.has_gradients, step.measured = step.before, True, True
        for member in members:  # the step counts towards the last row even if a guard raises
            member.mark_unreported(step.trainer)
        if step.scaler is not None:  # a stock scaler may have seen the overflow on some ranks only
            _share_overflow(step)
            if guarded and not step.finite:  # a collective, but only on a step that all ranks know to be bad
                step.nan_loss = step.trainer.strategy.reduce_boolean_decision(math.isnan(step.loss or 0), all=False)

        step.vetoed = any([member.judge(step) for member in members])  # noqa: C419 - every guard judges
        if step.vetoed:
            for parameter in step.layout.parameters:
                parameter.grad = None  # zeros would still move the weights, through momentum and decay
        else:
            _clip(step, members, ordered)

        tally = self.tallies[step.optimizer_index]
        tally.add(step, logged_order, clips=any(member.clips for member in members))
        if guarded and step.healthy:
            tally.learn_usual(step)
        if not guarded and step.scaler is None:
            self._unguarded.add(f"{tally.prefix}nonfinite")
            if step.on_host and not step.finite:
                self.warn_if_unguarded({f"{tally.prefix}nonfinite": 1})

    def _loss_and_scale(self, step: GradientStep, members: list["GradientCallback"]) -> Tensor:
        """The vector (loss, 1 if there was one, loss scale)."""
        trainer, device = step.trainer, step.layout.device
        loss, batches = self._losses
        if batches:
            planned = trainer.accumulate_grad_batches
            short = trainer.lightning_module.automatic_optimization and batches != planned
            step.own_loss = loss * planned / batches if short else loss
        values = [0.0 if step.own_loss is None else step.own_loss, bool(batches), _scale(trainer)]
        numbers = [0.0 if isinstance(value, Tensor) else value for value in values]
        extras = devices.upload(numbers, devices.wide_dtype(device), device)
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                extras[place] = value
        if not step.layout.spread and has_ranks(trainer) and any(m.needs_mean_loss for m in members):
            dist.all_reduce(extras)
            extras /= trainer.world_size
        return extras

    def warn_if_unguarded(self, row: Mapping[str, float]) -> None:
        if not self._warned and any(row.get(key) for key in self._unguarded):
            self._warned = True
            warnings.warn(
                "The gradients were not finite, and the optimizer stepped with them. "
                "Add NonFiniteGuard() to the callbacks to skip such steps.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _warn_if_bypassed(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # With a closure, this hook runs before Lightning's. Without one, Lightning's has run already.
        has_closure = kwargs.get("closure") is not None or len(args) > 1
        if not has_closure and not any(step.optimizer is optimizer for step in self.steps):
            warnings.warn(
                f"{type(optimizer).__name__} stepped behind Lightning's back, so nothing was clipped, guarded "
                "or logged. Step the optimizers that self.optimizers() returns.",
                RuntimeWarning,
                stacklevel=2,
            )

    def state_dict(self) -> dict[int, Any]:
        return {index: tally.state_dict() for index, tally in self.tallies.items()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self.tallies.clear()
        for index, tally in state.items():
            self.tallies[index].load_state_dict(tally)


def _scale(trainer: pl.Trainer) -> Tensor | float:
    scaler = compat.active_scaler(trainer)
    scale = None if scaler is None else compat.loss_scale(scaler)
    return 1.0 if scale is None else devices.number_if_free(scale)


def _logged_order(members: list["GradientCallback"]) -> float:
    """The p of ``grad/norm``: the clippers' if they have one, and 2 wherever there is a choice."""
    choices = [(not m.clips, m.norm_type != 2, m.norm_type) for m in members if m.norm_type]
    return min(choices)[2] if choices else 2.0


def _share_overflow(step: GradientStep) -> None:
    assert step.scaler is not None
    if not (step.on_host and step.finite):
        for flag in compat.overflow_flags(step.scaler, step.optimizer):
            flag.masked_fill_(~step.finite.to(flag.device), 1)


def _clip(step: GradientStep, members: list["GradientCallback"], orders: list[float]) -> None:
    editors = sorted(members, key=lambda member: member.edit_order)
    if any([member.edit(step) for member in editors]):  # noqa: C419 - every edit runs
        step.edited = step.layout.measure(step.positions, step.gradients, orders)
    proposals = [factor for member in members if (factor := member.propose(step)) is not None]
    if not proposals:
        return
    finite = step.finite if step.edited is step.before else step.edited.total(orders[0]).isfinite()
    factor = reduce(torch.minimum, proposals)
    step.factor = factor = factor if devices.is_host(finite.device) and finite else factor.where(finite, 1.0)
    if factor.ndim:
        slots = [step.layout.slots[position] for position in step.positions]
        factor = factor[devices.upload(slots, torch.int64, factor.device)]
    scale_(step.gradients, factor)
