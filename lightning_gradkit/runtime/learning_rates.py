"""The rates that the optimizer steps of a window really used."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..core.devices import is_host, read_scalars
from .framework import pl

_Rate = Tensor | float


def _snapshot(value: Any) -> _Rate:
    if not isinstance(value, Tensor):
        return float(value)
    # Schedulers change a tensor rate in place.
    return value.item() if is_host(value.device) else value.detach().clone()


def _larger(first: _Rate, second: _Rate) -> _Rate:
    if isinstance(first, Tensor):
        return first.clamp(min=second)  # type: ignore[arg-type]
    return second.clamp(min=first) if isinstance(second, Tensor) else max(first, second)


class LearningRates:
    """Noted before each step. At the end of the batch a scheduler has already set the next step's rate."""

    def __init__(self, values: dict[str, float] | None = None) -> None:
        self._values: dict[str, _Rate] = dict(values or {})

    def note(self, trainer: pl.Trainer, optimizer: Optimizer) -> None:
        values, infix = self._values, ""
        if len(trainer.optimizers) > 1:
            groups = optimizer.param_groups
            index = next((i for i, o in enumerate(trainer.optimizers) if o.param_groups is groups), None)
            if index is None:
                return
            infix = f"opt{index}/"
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:  # some Adafactors choose their own
                values[f"lr/{infix}group{index}"] = rate = _snapshot(group["lr"])
                values["lr/max"] = _larger(values.get("lr/max", -math.inf), rate)
            if group.get("weight_decay") is not None:
                values[f"weight_decay/{infix}group{index}"] = _snapshot(group["weight_decay"])

    def read(self) -> dict[str, float]:
        return dict(zip(self._values, read_scalars(list(self._values.values())), strict=True))

    def pop(self) -> dict[str, _Rate]:
        values, self._values = self._values, {}
        return values
