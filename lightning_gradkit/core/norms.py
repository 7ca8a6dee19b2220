"""Accurate norms of this rank's tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import devices

# torch sums a whole tensor on one thread in its own precision, and is off by 1e-3 on a large one. Rows use
# every thread, and at this length are within 6e-7 even when all entries round the same way.
_ROW = 512
_SMALL = 4096  # up to here, a call of its own costs more than joining the tensor to its neighbours
_CHUNK = 896 * _ROW  # the most entries of a large tensor that are copied at a time
_BATCH = 30_000  # about as many of small ones: torch would wake its threads for more
_FEW = 64
_HALF = (torch.float16, torch.bfloat16)


def tensor_norms(tensors: Sequence[Tensor], p: float, device: torch.device) -> Tensor:
    """The p-norm of each dense tensor, as one wide vector on ``device``."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(position)
    parts = []
    for (source, dtype), positions in groups.items():
        members = [tensors[position] for position in positions]
        if dtype.is_complex:
            members = [torch.view_as_real(t.resolve_conj()) if p == 2 else t.abs() for t in members]
        measure = _host_norms if devices.is_host(source) else _accelerator_norms
        parts.append(measure(members, p).to(device, devices.wide_dtype(device)))
    if len(parts) == 1:
        return parts[0]
    return scatter(torch.cat(parts) if parts else None, sum(groups.values(), []), len(tensors), device)  # noqa: RUF017


def scatter(values: Tensor | None, positions: Sequence[int], size: int, device: torch.device) -> Tensor:
    """A wide vector of zeros with ``values`` at ``positions``."""
    result = torch.zeros(size, dtype=devices.wide_dtype(device), device=device)
    if values is not None:
        result.index_copy_(0, devices.upload(positions, torch.int64, device), values)
    return result


def combine(norms: Tensor, p: float) -> Tensor:
    """The p-norm along dimension 0 of non-negative values, with no overflow or underflow in the powers."""
    if p == 2 and norms.ndim == 1 and devices.is_host(norms.device):
        return devices.host_scalar(math.hypot(*norms.tolist()))
    peak = norms.amax(0)
    if p == math.inf:
        return peak
    scale = peak.nan_to_num(1.0, 1.0).clamp_min(torch.finfo(norms.dtype).tiny)
    return vector_norm(norms / scale, p, dim=0) * scale


def combine_groups(norms: Tensor, group_of: Tensor, groups: int, p: float) -> Tensor:
    """The p-norm of each group of the columns of ``norms``; ``group_of`` gives each column's group."""
    zeros = norms.new_zeros(len(norms), groups)
    peaks = zeros.scatter_reduce(1, group_of.expand_as(norms), norms, "amax")
    if p == math.inf:
        return peaks
    scale = peaks.clamp_min(torch.finfo(norms.dtype).tiny)
    return zeros.index_add_(1, group_of, (norms / scale[:, group_of]) ** p) ** (1 / p) * scale


def _accelerator_norms(tensors: list[Tensor], p: float) -> Tensor:
    """One multi-tensor kernel. Squares that overflow give inf: telling that apart would take a host read."""
    dtype = torch.float32 if tensors[0].dtype in _HALF else tensors[0].dtype
    tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    if p in (1, 2, math.inf):
        return torch.stack(torch._foreach_norm(tensors, p, dtype=dtype))
    peaks = torch.stack(torch._foreach_norm(tensors, math.inf, dtype=dtype)).clamp_min(torch.finfo(dtype).tiny)
    scaled = [vector_norm(t.to(dtype) / peak, p) for t, peak in zip(tensors, peaks, strict=True)]
    return torch.stack(scaled) * peaks


def _host_norms(tensors: list[Tensor], p: float) -> Tensor:
    short, lengths = list(tensors), np.array([tensor.numel() for tensor in tensors])
    if p == 2 and len(tensors) <= _FEW and lengths.sum() <= _CHUNK // 2 and tensors[0].dtype != torch.float64:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))  # too little to be worth sorting
    # A large tensor shrinks to the norms of its rows; then all are short, and are finished in float64.
    scratch = torch.empty(0, dtype=torch.float32, device="cpu")
    for position in np.flatnonzero((lengths > _SMALL) | (lengths == 0)).tolist():
        short[position] = _row_norms(tensors[position], p, scratch)
        lengths[position] = short[position].numel()
    starts = lengths.cumsum() - lengths
    cuts = [0, *(np.flatnonzero(np.diff(starts // _BATCH)) + 1).tolist(), len(short)]
    parts = []
    with np.errstate(all="ignore"):
        for first, end in pairwise(cuts):
            values = (
                torch.cat([t if t.ndim == 1 else t.reshape(-1) for t in short[first:end]]).double().numpy(force=True)
            )
            powers = np.square(values, out=values) if p == 2 else abs(values) ** (1 if p == math.inf else p)
            parts.append((np.maximum if p == math.inf else np.add).reduceat(powers, starts[first:end] - starts[first]))
        norms = np.concatenate(parts)
    if p != math.inf:
        norms **= 1 / p
        in_range = (norms > (1e-15 if p == 2 else 1e-280 ** (1 / p))) & (norms < math.inf)
        for position in np.flatnonzero(~in_range).tolist():  # the powers may have left the range of their dtype
            norms[position] = _rescaled_norm(tensors[position], p)
    return torch.from_numpy(norms)


def _flat(tensor: Tensor) -> Tensor:
    """The entries in memory order, which for channels-last needs no copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _row_norms(tensor: Tensor, p: float, scratch: Tensor) -> Tensor:
    """A short vector, never an empty one, with the same p-norm."""
    if not tensor.numel():
        return tensor.new_zeros(1)
    if p == 2 and tensor.dtype not in _HALF and tensor.numel() % _ROW == 0 and tensor.is_contiguous():
        return vector_norm(tensor.view(-1, _ROW), dim=1)
    flat = _flat(tensor)
    if p == math.inf:
        return torch.stack(flat.aminmax())
    if p != 2:
        return torch.stack([chunk.double().abs().pow_(p).sum() for chunk in flat.split(_CHUNK)]) ** (1 / p)
    whole = flat.numel() // _ROW * _ROW
    rows, rest = flat[:whole].view(-1, _ROW), flat[whole:]
    if tensor.dtype not in _HALF:
        return torch.cat([vector_norm(rows, dim=1), rest])
    # One scratch tensor for all: fresh memory for each part would cost more in page faults than the sums do.
    parts = [vector_norm(scratch.resize_(part.shape).copy_(part), dim=1) for part in rows.split(_CHUNK // _ROW)]
    return torch.cat([*parts, rest.float()])


def _rescaled_norm(tensor: Tensor, p: float) -> float:
    if not tensor.numel():
        return 0.0
    flat = _flat(tensor)
    low, high = flat.aminmax()
    peak = max(abs(high.item()), abs(low.item()))
    if not 0 < peak < math.inf:
        return peak
    powers = sum((chunk.double() / peak).abs_().pow_(p).sum() for chunk in flat.split(_CHUNK))
    return peak * float(powers ** (1 / p))
