"""Accurate norms of this rank's tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import devices
from .compat import concatenate_flat

# torch sums a whole tensor on one thread in its own precision, and is off by 1e-3 on a large one. Rows use
# every thread, and at this length are within 6e-7 even when all entries round the same way.
_ROW = 512
_SMALL = 4096  # up to here, a call of its own costs more than joining the tensor to its neighbours
_CHUNK = 512 * _ROW  # the most entries copied at a time: they stay in the cache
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
    # A large tensor shrinks to the norms of its rows; then all are short, and are finished in float64.
    short = [tensor if tensor.numel() <= _SMALL else _row_norms(tensor, p) for tensor in tensors]
    parts = []
    for batch, lengths in _batches(short):
        values = concatenate_flat(batch).double()
        powers = values.square() if p == 2 else values.abs() if p == math.inf else values.abs() ** p
        reduction = "max" if p == math.inf else "sum"
        sizes = torch.tensor(lengths, device="cpu")
        parts.append(torch.segment_reduce(powers, reduction, lengths=sizes, unsafe=True, initial=0))
    norms = parts[0] if len(parts) == 1 else torch.cat(parts)
    if p == math.inf:
        return norms
    norms = norms ** (1 / p)
    floor = 1e-15 if p == 2 else 1e-280 ** (1 / p)
    for position, norm in enumerate(norms.tolist()):
        if not floor < norm < math.inf:  # the powers may have left the range of their dtype
            norms[position] = _rescaled_norm(tensors[position], p)
    return norms


def _batches(tensors: list[Tensor]) -> Iterator[tuple[list[Tensor], list[int]]]:
    lengths = [tensor.numel() for tensor in tensors]
    start = entries = 0
    for end, length in enumerate(lengths, 1):
        entries += length
        if entries >= _CHUNK // 2 or end == len(lengths):
            yield tensors[start:end], lengths[start:end]
            start, entries = end, 0


def _flat(tensor: Tensor) -> Tensor:
    """The entries in memory order, which for channels-last needs no copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _row_norms(tensor: Tensor, p: float) -> Tensor:
    """A short vector with the same p-norm."""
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
    return torch.cat([*(vector_norm(part.float(), dim=1) for part in rows.split(_CHUNK // _ROW)), rest.float()])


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
