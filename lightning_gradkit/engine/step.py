"""The record of one optimizer step, which all gradient callbacks share."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..core import devices
from ..core.gradients import local_gradients
from ..core.sharding import Layout, Norms
from . import compat
from .framework import pl

_ON_HOST = torch.tensor(False, device="cpu"), torch.tensor(True, device="cpu")


class GradientStep:
    """One optimizer's unscaled gradients on their way to an update.

    Attributes:
        positions: Which of ``layout.parameters`` have a gradient on this rank.
        gradients: Their local entries. Emptied when the pipeline is done.
        before: The norms as they came from backward.
        edited: The norms after ``edit``, from which clippers propose.
        factor: What was applied: a scalar, or one per entry of ``layout.names``. None if nothing was.
        vetoed: Whether a guard refused the step.
    """

    before: Norms
    edited: Norms

    def __init__(self, trainer: pl.Trainer, optimizer: Optimizer, optimizer_index: int, layout: Layout) -> None:
        self.trainer, self.optimizer, self.optimizer_index = trainer, optimizer, optimizer_index
        self.layout = layout
        self.scaler: GradScaler | None = compat.active_scaler(trainer)
        self.positions: list[int] = []
        self.gradients: list[Tensor] = []
        self.factor: Tensor | None = None
        self.own_loss: Tensor | float | None = None  # this rank's, and only if there is a guard
        self.nan_loss = False  # on any rank; known to guards on a non-finite step under a scaler
        self.error: Exception | None = None  # raised once the step is counted and undone
        self.has_gradients = self.measured = self.guarded = self.vetoed = False

    def find_gradients(self, writable: bool) -> None:
        # Lightning leaves the unscaling to a fused optimizer, which comes too late for us.
        if self.scaler is not None and not compat.is_unscaled(self.scaler, self.optimizer):
            self.scaler.unscale_(self.optimizer)
        self.positions, self.gradients = local_gradients(self.layout.parameters, writable)
        self.has_gradients = bool(self.gradients)

    def total_norm(self, p: float = 2.0) -> Tensor:
        """The true global norm before any clipping."""
        return self.before.total(p)

    @cached_property
    def finite(self) -> Tensor:
        norm = self.before.total(next(iter(self.before.per_tensor)))
        return _ON_HOST[norm.item() < math.inf] if self.on_host else norm < math.inf

    @cached_property
    def skipped(self) -> Tensor:
        """Whether the weights stay as they are. Valid once the guards have judged."""
        device = self.before.present.device if self.measured else self.layout.device
        if self.vetoed or not self.has_gradients or self.scaler is None:
            return torch.full((), self.vetoed or not self.has_gradients, dtype=torch.bool, device=device)
        if self.measured:
            return ~self.finite
        flags = [flag.to(device).sum() for flag in compat.overflow_flags(self.scaler, self.optimizer)]
        return torch.stack(flags).sum() > 0 if flags else torch.zeros((), dtype=torch.bool, device=device)

    @cached_property
    def taken(self) -> bool:
        """The opposite of ``skipped``. With a scaler and no guard, it costs a host read."""
        if self.vetoed or not self.has_gradients:
            return False
        return self.scaler is None or not self.skipped.item()

    @cached_property
    def healthy(self) -> Tensor:
        """Whether statistics may learn from this step."""
        if self.on_host:
            return _ON_HOST[bool(self.finite) and self.taken]
        return self.finite & ~self.skipped

    @property
    def on_host(self) -> bool:
        """Whether the norms can be read for free. They always can in a guard."""
        return devices.is_host(self.before.present.device)

    @cached_property
    def loss(self) -> float | None:
        """For guards: the unscaled loss behind these gradients, None if Lightning saw no backward."""
        loss, known, _ = self.before.extras.tolist()
        return loss / known if known else None

    @property
    def is_scale_search(self) -> bool:
        """For guards: whether this is an overflow that the scaler can still cure by lowering its scale."""
        overflow = self.scaler is not None and not self.finite and not self.nan_loss
        return overflow and self.before.extras[2].item() > 1.001

    @property
    def learning_rate(self) -> float:
        return max(float(group.get("lr") or 0) for group in self.optimizer.param_groups)

    @property
    def key_infix(self) -> str:
        """``opt0/`` and so on in metric keys, when there are several optimizers."""
        return f"opt{self.optimizer_index}/" if len(self.trainer.optimizers) > 1 else ""
