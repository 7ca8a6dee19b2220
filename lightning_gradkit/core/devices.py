"""What differs between the host and an accelerator."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")


def is_host(device: torch.device) -> bool:
    """Whether a value can be read without waiting for an accelerator."""
    return device == HOST or device.type == "cpu"  # comparing is five times as fast as asking for the type


def wide_dtype(device: torch.device) -> torch.dtype:
    """The dtype for sums and statistics: float64 where there is one, which on Apple's GPUs there is not."""
    if device == HOST or device.type == "cuda":
        return torch.float64
    if device.type == "mps":
        return torch.float32
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def read_scalars(values: Sequence[Tensor | float]) -> list[float]:
    """Return the values as Python numbers, in one transfer per device."""
    result = [0.0 if isinstance(value, Tensor) else value for value in values]
    unread: dict[torch.device, dict[torch.dtype, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for position, value in enumerate(values):
        if isinstance(value, Tensor) and value.is_cpu:
            result[position] = float(value.item())
        elif isinstance(value, Tensor):
            unread[value.device][value.dtype][position] = value.reshape(()) if value.ndim else value
    with torch.no_grad():
        for device, by_dtype in unread.items():
            parts = [torch.stack(list(group.values())).to(wide_dtype(device)) for group in by_dtype.values()]
            positions = [position for group in by_dtype.values() for position in group]
            for position, number in zip(positions, torch.cat(parts).tolist(), strict=True):
                result[position] = number
    return result


def read_by_key(values: Mapping[Any, Tensor | float]) -> dict[Any, float]:
    return dict(zip(values, read_scalars(list(values.values())), strict=True))


def read_lists(values: Sequence[Tensor | float]) -> list[list[float]]:
    """Return the entries of each value as a flat list, in one transfer per device."""
    result: list[Any] = [[value] for value in values]
    unread: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for position, value in enumerate(values):
        if type(value) is not float and isinstance(value, Tensor):
            unread[value.device][position] = value.detach().reshape(-1).to(wide_dtype(value.device))
    for parts in unread.values():
        numbers = iter(torch.cat(list(parts.values())).tolist())
        for position, part in parts.items():
            result[position] = list(islice(numbers, len(part)))
    return result


def number_if_free(value: Tensor) -> Tensor | float:
    """A one-element tensor as a Python number on the host, and as a wide scalar elsewhere.

    Right after a backward pass the caches are cold, and each small torch operation costs 10 to 30 µs.
    """
    return value.item() if value.is_cpu else value.reshape(()).to(wide_dtype(value.device), copy=True)


def host_scalar(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put numbers on a device. Only on CUDA does that not wait, so keep it off the path of an ordinary step."""
    return move(torch.tensor(values, dtype=dtype, device="cpu"), dtype, device)


def beside(value: Tensor, other: Tensor) -> Tensor:
    """``value`` in the dtype and on the device of ``other``."""
    return move(value, other.dtype, other.device)


def move(value: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``value.to(device, dtype)``, in a way that is right on every device.

    CUDA has read a host tensor by the time that a ``non_blocking`` upload returns. MPS reads it later, even if it
    has been freed by then. And MPS cannot make float64, not even on the way to the host.
    """
    if value.device == device:
        return value if value.dtype is dtype else value.to(dtype)
    if value.is_cpu:
        return value.to(dtype).to(device, non_blocking=device.type == "cuda")
    return value.to(device).to(dtype)


def generator_state(device: torch.device) -> Tensor | None:
    """The state of an accelerator's random generator, which lives on the host: reading it waits for nothing."""
    backend = None if device.type == "cpu" else getattr(torch, device.type, None)
    return backend.get_rng_state(device) if backend and hasattr(backend, "get_rng_state") else None


def set_generator_state(device: torch.device, state: Tensor | None) -> None:
    if state is not None:
        getattr(torch, device.type).set_rng_state(state, device)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Manual optimization steps inside autocast, which would lower the precision of statistics."""
    kind = "cpu" if device == HOST else device.type
    if (kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()
