"""The scheduled rates of a window's optimizer steps."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..core.devices import is_host, read_scalars
from ..engine.framework import pl
from ..engine.gradient_callback import GradientCallback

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

    def note(self, trainer: pl.Trainer, optimizer: Optimizer, lowering: Sequence[GradientCallback]) -> None:
        """``lowering`` are the callbacks that may have lowered the rates for this step."""
        values, groups = self._values, optimizer.param_groups
        matches = (i for i, o in enumerate(trainer.optimizers) if o is optimizer or o.param_groups is groups)
        number = next(matches, None) if len(trainer.optimizers) > 1 else 0
        if number is None:
            return
        infix = f"opt{number}/" if len(trainer.optimizers) > 1 else ""
        for index, group in enumerate(groups):
            if (rate := group.get("lr")) is not None:  # some Adafactors choose their own
                for callback in lowering:
                    if callback.covers(number) and (scheduled := callback.scheduled_rate(number, group)) is not None:
                        rate = scheduled
                values[f"lr/{infix}group{index}"] = rate = _snapshot(rate)
                values["lr/max"] = _larger(values.get("lr/max", -math.inf), rate)
            if group.get("weight_decay") is not None:
                values[f"weight_decay/{infix}group{index}"] = _snapshot(group["weight_decay"])

    def read(self) -> dict[str, float]:
        return dict(zip(self._values, read_scalars(list(self._values.values())), strict=True))

    def pop(self) -> dict[str, _Rate]:
        values, self._values = self._values, {}
        return values
