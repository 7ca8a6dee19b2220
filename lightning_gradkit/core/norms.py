"""Accurate norms of this rank's tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import devices
from .host_norms import HALF, host_norms

_NOWHERE = -1
_KIND_OF = attrgetter("device", "dtype")


def tensor_norms(tensors: Sequence[Tensor], p: float, device: torch.device) -> Tensor:
    """The p-norm of each dense tensor, as one wide vector on ``device``."""
    wide = devices.wide_dtype(device)
    if not tensors:
        return torch.zeros(0, dtype=wide, device=device)
    kinds = list(map(_KIND_OF, tensors))
    if kinds.count(kinds[0]) == len(kinds):
        return devices.move(_norms_of_one_kind(list(tensors), p), wide, device)
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for position, kind in enumerate(kinds):
        groups[kind].append(position)
    parts = [_norms_of_one_kind([tensors[position] for position in group], p) for group in groups.values()]
    norms = torch.cat([devices.move(part, wide, device) for part in parts])
    return scatter(norms, [position for group in groups.values() for position in group], len(tensors))


def scatter(values: Tensor, positions: Sequence[int], size: int) -> Tensor:
    """A vector of zeros with ``values`` at ``positions``. It may be ``values`` itself."""
    sources = [_NOWHERE] * size
    for source, position in enumerate(positions):
        sources[position] = source
    return take(values, sources)


def take(values: Tensor, indices: Sequence[int]) -> Tensor:
    """``values[indices]``, with 0 for an index of -1. It joins slices, so that no index has to go to the device."""
    runs = _runs(tuple(indices))
    if runs == ((0, len(values)),):
        return values
    zeros = values.new_zeros(len(indices)) if _NOWHERE in indices else values
    pieces = [zeros[:length] if start == _NOWHERE else values[start : start + length] for start, length in runs]
    return torch.cat(pieces) if pieces else values[:0]


@lru_cache(maxsize=16)
def _runs(indices: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """The start and the length of each stretch of consecutive indices, and of each stretch of -1."""
    runs: list[tuple[int, int]] = []
    for index in indices:
        start, length = runs[-1] if runs else (0, 0)
        following = _NOWHERE if start == _NOWHERE else start + length
        if runs and index == following:
            runs[-1] = start, length + 1
        else:
            runs.append((index, 1))
    return tuple(runs)


def combine(norms: Tensor, p: float) -> Tensor:
    """The p-norm along dimension 0 of non-negative values, with no overflow or underflow in the powers."""
    if p == 2 and norms.ndim == 1:
        if norms.is_cpu:
            return devices.host_scalar(math.hypot(*norms.tolist()))
        return vector_norm(norms)  # the kernel behind ``norms`` has summed these very squares
    peak = norms.amax(0)
    if p == math.inf:
        return peak
    scale = peak.nan_to_num(1.0, 1.0).clamp_min(torch.finfo(norms.dtype).tiny)
    return vector_norm(norms / scale, p, dim=0) * scale


def combine_groups(norms: Tensor, group_of: Tensor, groups: int, p: float) -> Tensor:
    """The p-norm of each group of the columns of ``norms``; ``group_of`` gives each column's group."""
    zeros = norms.new_zeros(len(norms), groups)
    if norms.is_cpu or norms.is_cuda:
        peaks = zeros.scatter_reduce(1, group_of.expand_as(norms), norms, "amax")
    else:  # older MPS has no scatter_reduce
        peaks = torch.stack([norms.where(group_of == group, 0).amax(1) for group in range(groups)], dim=1)
    if p == math.inf:
        return peaks
    scale = peaks.clamp_min(torch.finfo(norms.dtype).tiny)
    return zeros.index_add_(1, group_of, (norms / scale[:, group_of]) ** p) ** (1 / p) * scale


def _norms_of_one_kind(tensors: list[Tensor], p: float) -> Tensor:
    if tensors[0].dtype.is_complex:
        tensors = [torch.view_as_real(tensor.resolve_conj()) if p == 2 else tensor.abs() for tensor in tensors]
    return host_norms(tensors, p) if tensors[0].is_cpu else _accelerator_norms(tensors, p)


def _accelerator_norms(tensors: list[Tensor], p: float) -> Tensor:
    """One multi-tensor kernel. Squares that overflow give inf: telling that apart would take a host read."""
    dtype = torch.float32 if tensors[0].dtype in HALF else tensors[0].dtype
    if not all(map(Tensor.numel, tensors)):  # as FSDP's shards can be, and the kernel takes none such
        zero = tensors[0].new_zeros(1)
        tensors = [tensor if tensor.numel() else zero for tensor in tensors]
    if p in (1, 2, math.inf):
        return torch.stack(torch._foreach_norm(tensors, p, dtype=dtype))
    peaks = torch.stack(torch._foreach_norm(tensors, math.inf, dtype=dtype)).clamp_min(torch.finfo(dtype).tiny)
    scaled = [vector_norm(t.to(dtype) / peak, p) for t, peak in zip(tensors, peaks, strict=True)]
    return torch.stack(scaled) * peaks
