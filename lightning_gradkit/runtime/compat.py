"""Every access to a private part of Lightning or torch that the shared runtime makes, each with its reason."""

from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from .framework import pl


def logger_step(trainer: pl.Trainer) -> int:
    """The loggers' x-axis. The public ``global_step`` runs twice as fast with two optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: pl.Trainer) -> bool:
    """Whether this batch ends without an optimizer step. Lightning has no public form of it."""
    return trainer.fit_loop._should_accumulate()


def active_scaler(trainer: pl.Trainer) -> GradScaler | None:
    """Plugins that scale the loss keep a ``scaler`` attribute, which the base class does not declare."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def loss_scale(scaler: GradScaler) -> Tensor | None:
    """The scale, None before the first backward. ``get_scale()`` would wait for the device."""
    return scaler._scale


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """A second ``unscale_`` raises, and there is no public way to ask first.

    FSDP's scaler imports the same ``OptState``.
    """
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY


def overflow_flags(scaler: GradScaler, optimizer: Optimizer) -> list[Tensor]:
    """The flags, one per device, by which the scaler will skip this step and lower its scale."""
    return list(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())
