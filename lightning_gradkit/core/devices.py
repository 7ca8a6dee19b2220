"""What differs between the host and an accelerator."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def is_host(device: torch.device) -> bool:
    """Whether a value can be read without waiting for an accelerator."""
    return device.type == "cpu"


def wide_dtype(device: torch.device) -> torch.dtype:
    """The dtype for sums and statistics. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def read_scalars(values: Sequence[Tensor | float]) -> list[float]:
    """Return the values as Python numbers, in one transfer per device."""
    result = [0.0 if isinstance(value, Tensor) else value for value in values]
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for position, value in enumerate(values):
        if isinstance(value, Tensor):
            by_device[value.device][position] = value.detach().reshape(()).to(wide_dtype(value.device))
    for tensors in by_device.values():
        for position, read in zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True):
            result[position] = read
    return result


def number_if_free(value: Tensor) -> Tensor | float:
    """A one-element tensor as a Python number on the host, and as a wide scalar elsewhere.

    Right after a backward pass the caches are cold, and each small torch operation costs 10 to 30 µs.
    """
    return value.item() if is_host(value.device) else value.reshape(()).to(wide_dtype(value.device), copy=True)


def host_scalar(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put numbers on a device. ``torch.tensor(..., device=)`` would wait for its queued work."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def beside(value: Tensor, other: Tensor) -> Tensor:
    """``value`` in the dtype and on the device of ``other``, with no wait on the way to an accelerator."""
    return value.to(other.dtype).to(other.device, non_blocking=other.device.type != "cpu")


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Manual optimization steps inside autocast, which would lower the precision of statistics."""
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
