"""The scheduled rates of a window's optimizer steps."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..core import devices
from ..engine.gradient_callback import GradientCallback


def optimizer_index(optimizers: Sequence[Optimizer], optimizer: Optimizer) -> int | None:
    """A wrapper that shares its groups counts as the optimizer."""
    if len(optimizers) == 1:
        return 0
    groups = optimizer.param_groups
    return next((i for i, each in enumerate(optimizers) if each is optimizer or each.param_groups is groups), None)


def note_rates(
    row: dict[str, Any], optimizers: Sequence[Optimizer], optimizer: Optimizer, lowering: Sequence[GradientCallback]
) -> None:
    """Call it before each step. At the end of the batch a scheduler has already set the next step's rate.

    ``lowering`` are the callbacks that may have lowered the rates for this step.
    """
    index = optimizer_index(optimizers, optimizer)
    if index is None:
        return
    infix = f"opt{index}/" if len(optimizers) > 1 else ""
    for number, group in enumerate(optimizer.param_groups):
        rate = group.get("lr")
        for callback in lowering:
            if callback.kit_covers(index) and (scheduled := callback.kit_scheduled_rate(index, group)) is not None:
                rate = scheduled
        if type(rate) is float or (rate := _snapshot(rate)) is not None:
            row[f"lr/{infix}group{number}"] = rate
            row["lr/max"] = _larger(row["lr/max"], rate) if "lr/max" in row else rate
        if type(decay := group.get("weight_decay")) is float or (decay := _snapshot(decay)) is not None:
            row[f"weight_decay/{infix}group{number}"] = decay


def _snapshot(value: Any) -> Tensor | float | None:
    """None for what is no number: some optimizers choose their own rate, or take a function or a pair."""
    if isinstance(value, Tensor) and value.numel() == 1:  # schedulers change it in place
        return devices.number_if_free(value.detach())
    return float(value) if isinstance(value, Real) else None


def _larger(first: Any, second: Any) -> Tensor | float:
    if type(first) is float:
        return max(first, second) if type(second) is float else second.clamp(min=first)
    return first.clamp(min=second)
