"""This rank's gradients as dense tensors that can be measured and edited in place."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, devices

_STRIDED = torch.strided


def local_gradients(parameters: Sequence[Tensor], writable: bool = True) -> tuple[list[int], list[Tensor]]:
    """The positions of the parameters that have a gradient, and those gradients' local entries.

    To be ``writable``, a sparse gradient is replaced by its coalesced form, which changes an update's rounding.
    """
    positions, gradients = [], []
    for position, parameter in enumerate(parameters):
        gradient = parameter.grad
        if gradient is not None:
            positions.append(position)
            plain = type(gradient) is Tensor and gradient.layout is _STRIDED
            gradients.append(gradient if plain else _entries(parameter, gradient, writable))
    return positions, gradients


def _entries(parameter: Any, gradient: Any, writable: bool) -> Tensor:
    if compat.is_dtensor(gradient):
        if gradient.placements != parameter.placements:  # partial sums, as under sequence parallelism
            gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
        entries: Any = compat.local_shard(gradient)
        return entries.wait() if hasattr(entries, "wait") else entries
    if gradient.is_sparse:  # repeated indices must be added up before they are squared
        gradient = gradient.coalesce()
        if writable:
            parameter.grad = gradient
    return gradient if gradient.layout is _STRIDED else gradient.values()


def as_real(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Complex tensors as views of their two parts. A lazy conjugate only flips a sign, and is looked through."""
    return [torch.view_as_real(t.conj() if t.is_conj() else t) if t.is_complex() else t for t in tensors]


def by_device_and_dtype(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Lists that a multi-tensor kernel takes in one launch."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return list(groups.values())


def clip_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    """The factor that clips ``norm`` to ``limit``, with torch's 1e-6."""
    if isinstance(limit, float) and devices.is_host(norm.device):
        return devices.host_scalar(min(limit / (norm.item() + 1e-6), 1.0))
    return (limit / (norm + 1e-6)).clamp_max(1.0)


def scale_(gradients: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply by one factor, or by one per tensor. Where the host knows it to be 1, write nothing."""
    known = devices.is_host(factor.device)
    if factor.ndim:
        numbers = factor.tolist() if known else [None] * len(gradients)
        for gradient, own, number in zip(gradients, factor, numbers, strict=True):
            if number != 1:
                _multiply_([gradient], own)
    elif not known or factor.item() != 1:
        # A factor this small loses its digits in fp32. Its root does not.
        passes = [factor.sqrt()] * 2 if known and factor.item() < 1e-30 else [factor]
        for group in by_device_and_dtype(gradients):
            for part in passes:
                _multiply_(group, part)


def _multiply_(tensors: list[Tensor], factor: Tensor) -> None:
    device, dtype = tensors[0].device, tensors[0].dtype
    if devices.is_host(device):
        # A tensor, because a Python number would first be rounded to half precision. Also 3x faster.
        torch._foreach_mul_(tensors, factor.to(device, torch.promote_types(dtype, torch.float32)))
        return
    target = torch.float32 if dtype == torch.float16 else dtype  # the multi-tensor route needs equal dtypes
    factor = factor.to(target).to(device, non_blocking=device.type != "cpu")
    if dtype == torch.float16 and device.type in ("cuda", "cpu"):
        compat.multiply_half_(tensors, factor)
    else:
        torch._foreach_mul_(tensors, factor)
