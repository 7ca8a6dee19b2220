"""One optimizer step: what users' callbacks see of it, and the whole record that the kit's own share."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..core import arguments, devices
from ..core.gradients import local_gradients
from ..core.sharding import Layout, Norms
from . import compat
from .framework import pl
from .incidents import Moment

_ON_HOST = torch.tensor(False, device="cpu"), torch.tensor(True, device="cpu")
_LOWEST_SCALE = 1.001  # a loss scale of 1, and what averaging over ranks may add to it


class GradientStep:
    """An optimizer's true, unscaled gradients on their way to an update. Do not keep it beyond the call.

    Attributes:
        trainer: The Trainer.
        optimizer: The optimizer that is about to step. With ``joint=True``, the first of them.
        optimizer_index: Its place in ``trainer.optimizers``.
        gradients: This rank's part of each gradient, as plain tensors. Change them in ``edit`` only.
    """

    trainer: pl.Trainer
    optimizer: Optimizer
    optimizer_index: int
    gradients: list[Tensor]

    @property
    def names(self) -> list[str]:
        """The parameters' names, in the order of ``gradients``."""
        raise NotImplementedError

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters, in the order of ``gradients``."""
        raise NotImplementedError

    def total_norm(self, p: float = 2.0) -> Tensor:
        """The norm of all gradients, over all ranks: after the edits so far, and before any factor."""
        raise NotImplementedError

    @property
    def loss(self) -> float | None:
        """The unscaled loss, as a mean over the ranks. Known to callbacks that have a ``judge``."""
        raise NotImplementedError

    @property
    def finite(self) -> Tensor:
        """Whether the gradients came from backward without NaN and inf, on all ranks."""
        raise NotImplementedError

    @property
    def skipped(self) -> Tensor:
        """For ``observe``: whether a guard or the loss scaler has refused the step."""
        raise NotImplementedError

    @property
    def learning_rate(self) -> float:
        """The largest of the optimizer's groups."""
        raise NotImplementedError


class StepRecord(GradientStep):
    """The pass's own record of a step. Nothing beyond ``GradientStep`` is public.

    Attributes:
        optimizers, optimizer_indices: Several for a joint step.
        positions: Which of ``layout.parameters`` have a gradient on this rank.
        before: The true norms as they came from backward.
        edited: The norms after ``edit``, from which clippers propose.
        factor: What the clippers applied: a scalar, or one per entry of ``layout.names``. None if nothing.
        vetoed: Whether a guard refused the step.
        is_shared: Whether all ranks take this step. If not, it allows no collective.
        is_late: Whether the optimizer was left to skip it if need be, and the guards hear of it only afterwards.
    """

    before: Norms
    edited: Norms
    positions: Sequence[int] = ()
    factor: Tensor | None = None
    early_correction = 1.0  # what a member that weighs has multiplied the gradients by already
    correction = 1.0  # of weighted backward passes: in the norms already, and not yet in the gradients
    moment: Moment | None = None  # of a late step
    _rates: Sequence[Any] = ()  # likewise
    own_loss: Tensor | float | None = None  # this rank's, and only if there is a guard
    loss_and_scale: Sequence[float] = 0.0, 0.0, 1.0  # for guards: the loss, 1 if there was one, and the loss scale
    nan_loss = False  # on any rank; known to guards on a non-finite step under a scaler
    error: Exception | None = None  # raised once the step is counted and undone
    has_gradients = False
    is_scaled = False  # the gradients are left for a fused optimizer to unscale; the norms are true
    measured = False
    guarded = False  # the guards have its norms on the host
    is_late = False
    is_clipped = False  # it went through a clip, which may have left it as it was
    vetoed = False
    is_refused = False  # vetoed, and not just as the scaler's own search, which needs nothing from us
    settled = False  # the gradients are no longer those that were measured

    def __init__(self, trainer: pl.Trainer, indices: Sequence[int], layout: Layout, is_shared: bool) -> None:
        self.trainer = trainer
        self._choose_optimizers(indices)
        self.layout = layout
        self.is_shared = is_shared
        self.scaler: GradScaler | None = compat.active_scaler(trainer)
        self.gradients = []

    def _choose_optimizers(self, indices: Sequence[int]) -> None:
        optimizers = self.trainer.optimizers
        self.optimizer_indices = list(indices)
        self.optimizers = [optimizers[index] for index in indices]
        self.optimizer_index = indices[0]
        self.optimizer = self.optimizers[0]
        self.is_one_of_several = len(indices) < len(optimizers)
        self.key_infix = f"opt{indices[0]}/" if self.is_one_of_several else ""  # for metric keys

    def for_optimizer(self, index: int) -> "StepRecord":
        """A finished joint step, as the step of one of its optimizers."""
        if len(self.optimizers) == 1:
            return self
        single = copy.copy(self)
        single._choose_optimizers([index])
        return single

    def note_moment(self) -> None:
        """The loop and the schedulers will have moved on when the guards hear of a late step."""
        self.moment = Moment.now(self.trainer)
        self._rates = self._current_rates()

    def _current_rates(self) -> list[Any]:
        return [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]

    def read_from_device(self) -> "StepRecord":
        """A late step as a guard would have seen it at once, in one transfer."""
        read = copy.copy(self)
        for cached in ("finite", "_overflowed", "taken", "healthy"):
            vars(read).pop(cached, None)
        extras = [self.before.extras]
        if self.factor is not None and not self.factor.ndim and self.edited is self.before:
            extras.append(devices.beside(self.factor, extras[0]).reshape(1))
        read.before = Norms(self.before.per_tensor, self.before.present, torch.cat(extras)).on_host()
        read.loss_and_scale = read.before.extras[:3].tolist()
        read.own_loss = read.loss
        read.guarded = True
        if len(extras) > 1:
            read.factor = read.before.extras[3]
        if self.edited is self.before and (self.factor is None or len(extras) > 1):
            read.edited = read.before
        return read

    def find_gradients(self, writable: bool) -> None:
        self.positions, self.gradients = local_gradients(self.layout.parameters, writable)
        self.has_gradients = bool(self.gradients)

    @property
    def names(self) -> list[str]:
        return [self.layout.local_names[position] for position in self.positions]

    @property
    def parameters(self) -> list[Tensor]:
        return [self.layout.parameters[position] for position in self.positions]

    def total_norm(self, p: float = 2.0) -> Tensor:
        p = p if p in self.edited.per_tensor else arguments.norm_order(p)
        if p in self.edited.per_tensor:
            return self.edited.total(p)
        if self.settled:
            raise ValueError(f"The {p:g}-norm was not measured. Set norm_type = {p:g} on your callback's class.")
        return self.layout.measure(self.positions, self.gradients, [p]).total(p)

    def raw_norm(self, p: float = 2.0) -> Tensor:
        """The true global norm before any edit or clip."""
        return self.before.total(p)

    @cached_property
    def finite(self) -> Tensor:
        norm = self.before.total(next(iter(self.before.per_tensor)))
        return _ON_HOST[norm.item() < math.inf] if norm.is_cpu else norm < math.inf

    @property
    def skipped(self) -> Tensor:
        device = self.before.present.device if self.measured else self.layout.device
        known = self.vetoed or not self.has_gradients
        if known or not self._device_may_skip:
            return _ON_HOST[known] if device.type == "cpu" else torch.full((), known, dtype=torch.bool, device=device)
        return self._overflowed

    @property
    def _device_may_skip(self) -> bool:
        return self.scaler is not None or self.is_late

    @cached_property
    def _overflowed(self) -> Tensor:
        if self.measured:
            return ~self.finite
        assert self.scaler is not None
        device = self.layout.device
        flags = [flag.to(device).sum() for flag in compat.overflow_flags(self.scaler, self.optimizer)]
        return torch.stack(flags).sum() > 0 if flags else torch.zeros((), dtype=torch.bool, device=device)

    @cached_property
    def taken(self) -> bool:
        """The opposite of ``skipped``. Unless a guard has read the step, it may cost a host read."""
        if self.vetoed or not self.has_gradients:
            return False
        return not self._device_may_skip or not self.skipped.item()

    @cached_property
    def healthy(self) -> Tensor:
        """Whether statistics may learn from this step."""
        if self.on_host:
            return _ON_HOST[bool(self.finite) and self.taken]
        return self.finite  # a scaler and a late verdict skip just the steps that are not finite

    @property
    def on_host(self) -> bool:
        """Whether the norms can be read for free. They always can in a guard."""
        return self.before.present.is_cpu

    @property
    def loss(self) -> float | None:
        loss, known, _ = self.loss_and_scale
        return loss / known if known else None

    @property
    def is_scale_search(self) -> bool:
        """For guards: whether this is an overflow that the scaler can still cure by lowering its scale."""
        overflow = self.scaler is not None and not self.finite and not self.nan_loss
        return overflow and self.loss_and_scale[2] > _LOWEST_SCALE

    @cached_property
    def may_be_scale_search(self) -> Tensor:
        """For a late step: ``is_scale_search`` on the device, should the step not be finite."""
        loss, _, scale = self.before.extras
        return ~loss.isnan() & (scale > _LOWEST_SCALE)

    @property
    def learning_rate(self) -> float:
        return max((float(rate or 0) for rate in self._rates or self._current_rates()), default=0)

    @property
    def message_prefix(self) -> str:
        return f"Optimizer {self.optimizer_index} ({type(self.optimizer).__name__}): " if self.is_one_of_several else ""
