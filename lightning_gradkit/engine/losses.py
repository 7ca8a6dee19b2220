"""The loss of a training batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..core.devices import wide_dtype
from . import compat
from .framework import pl


def batch_loss(trainer: pl.Trainer, outputs: Any) -> Tensor | None:
    """The loss as ``training_step`` returned it, on its device."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if not isinstance(loss, Tensor) or not loss.numel():
        return None
    loss = compat.plain_scalar(loss)
    loss = loss.to(wide_dtype(loss.device))
    divided = trainer.lightning_module.automatic_optimization and trainer.accumulate_grad_batches > 1
    return loss * trainer.accumulate_grad_batches if divided else loss
