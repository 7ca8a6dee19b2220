"""Small things about any optimizer."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Each once, even if a group lists it twice."""
    return list({id(p): p for group in optimizer.param_groups for p in group["params"]}.values())


def set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], Tensor):  # a compiled or captured step holds on to this very tensor
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
