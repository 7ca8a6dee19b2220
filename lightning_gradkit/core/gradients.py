"""This rank's gradients as dense tensors that can be measured and edited in place."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, devices
from .host_norms import HALF

_STRIDED = torch.strided
TINY_FACTOR = 1e-30


def local_gradients(parameters: Sequence[Tensor], writable: bool = True) -> tuple[list[int], list[Tensor]]:
    """The positions of the parameters that have a gradient, and those gradients' local entries.

    To be ``writable``, a sparse gradient is replaced by its coalesced form, which changes an update's rounding.
    """
    positions = []
    gradients = []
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
            gradient = gradient.redistribute(placements=parameter.placements)
            parameter.grad = gradient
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
    if isinstance(limit, float) and norm.is_cpu:
        return devices.host_scalar(min(limit / (norm.item() + 1e-6), 1.0))
    return (limit / (norm + 1e-6)).clamp_max(1.0)


def scale_(gradients: Sequence[Tensor], factor: Tensor, *, may_round_down: bool = False) -> None:
    """Multiply by one factor, or by one per tensor. Where the host knows it to be 1, write nothing.

    Args:
        may_round_down: For a clip. CUDA can multiply bf16 tensors in one launch by a factor that lies on the GPU
            only if that is in bf16 too. It is then up to 0.8% too small, and never too large.
    """
    if factor.ndim:
        _scale_each_(gradients, factor)
        return
    number = factor.item() if factor.is_cpu else None
    if number == 1:
        return
    # A factor this small loses its digits in fp32. Its root does not.
    passes = [factor.sqrt()] * 2 if number is not None and number < TINY_FACTOR else [factor]
    for group in by_device_and_dtype(gradients):
        for part in passes:
            _multiply_(group, part, may_round_down)


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _multiply_(tensors: list[Tensor], factor: Tensor, may_round_down: bool = False) -> None:
    first = tensors[0]
    dtype = _at_least_fp32(first.dtype)
    if first.is_cpu:
        # A tensor, because a Python number would first be rounded to half precision. Also 3x faster.
        torch._foreach_mul_(tensors, devices.move(factor, dtype, first.device))
    elif factor.is_cpu and (first.is_cuda or first.dtype not in HALF):
        torch._foreach_mul_(tensors, factor.item())  # an argument of the kernel: nothing is uploaded
    elif factor.is_cpu:
        multiply_each_(tensors, [first.new_full((1,), factor.item(), dtype=dtype)] * len(tensors))
    else:
        _multiply_by_device_factor_(tensors, devices.move(factor, dtype, first.device), may_round_down)


def _multiply_by_device_factor_(tensors: list[Tensor], factor: Tensor, may_round_down: bool) -> None:
    first = tensors[0]
    if first.dtype not in HALF:
        torch._foreach_mul_(tensors, factor)
    elif first.is_cuda and first.dtype == torch.float16:
        compat.multiply_half_(tensors, factor)
    elif first.is_cuda and may_round_down:
        torch._foreach_mul_(tensors, round_down_to_bf16(factor))
    else:
        multiply_each_(tensors, [factor.reshape(1)] * len(tensors))


def round_down_to_bf16(factor: Tensor) -> Tensor:
    """Of an fp32 scalar. A bf16 is its upper 16 bits, so this takes no launch."""
    return factor.reshape(1).view(torch.bfloat16)[1]


def multiply_each_(tensors: Sequence[Tensor], factors: Sequence[Tensor]) -> None:
    """One launch a tensor. Each factor has a dimension: a device would round a 0-dim one to the tensor's dtype."""
    if tensors:
        torch._foreach_mul_([tensor if tensor.ndim else tensor[None] for tensor in tensors], list(factors))


def _scale_each_(gradients: Sequence[Tensor], factors: Tensor) -> None:
    numbers = factors.tolist() if factors.is_cpu else None
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for position, gradient in enumerate(gradients):
        if numbers is None or numbers[position] != 1:
            groups[gradient.device, gradient.dtype].append(position)
    for (device, dtype), positions in groups.items():
        tensors = [gradients[position] for position in positions]
        if numbers is None:
            own = devices.move(factors, _at_least_fp32(dtype), device).split(1)
            multiply_each_(tensors, [own[position] for position in positions])
        elif device.type == "cuda" or (device.type != "cpu" and dtype not in HALF):
            torch._foreach_mul_(tensors, [numbers[position] for position in positions])
        else:
            for tensor, position in zip(tensors, positions, strict=True):
                _multiply_([tensor], factors[position])
