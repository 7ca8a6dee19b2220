"""Every access to a private part of Lightning or torch that the shared runtime makes, each with its reason."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from ..core.compat import local_shard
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


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, live. Walking ``named_buffers()`` on every step costs more than copying them."""
    return module._buffers


def plain_scalar(loss: Tensor) -> Tensor:
    """A loss as a detached scalar. Loss parallelism makes it a DTensor, and ``backward(gradient)`` a vector."""
    loss = local_shard(loss.detach())
    return loss.mean() if loss.ndim else loss


def step_arguments(trainer: pl.Trainer, batch: Any, batch_idx: int) -> list[Any]:
    """What ``training_step`` is called with. Only the loop knows whether it takes the index."""
    return list(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx).values())


def global_step_counter(trainer: pl.Trainer) -> Any:
    """Its ``completed`` is ``trainer.global_step``, which has no setter."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer.step.total
    return loop.manual_optimization.optim_step_progress.total
