"""Norms of CPU tensors: on all threads, accurate, and with no full copy."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import compat

HALF = (torch.float16, torch.bfloat16)

# torch sums a whole tensor on one thread in its own precision, and is off by 1e-3 on a large one. Rows use
# every thread, and at this length are within 6e-7 even when all entries round the same way.
_ROW = 512
_SMALL = 4096  # up to here, a call of its own costs more than joining the tensor to its neighbours
_CHUNK = 896 * _ROW  # the most entries of a large tensor that are copied at a time
_BATCH = 30_000  # about as many of small ones: torch would wake its threads for more
_FEW = 64

_BF16_ROW = 256
_ENOUGH_ROWS = 2048  # each bf16 norm is off by about 0.16%, so the sum of this many by 0.004%
_ALIKE = 0.999  # rows of normal entries have an evenness of 0.992, and equal rows of 1


def host_norms(tensors: list[Tensor], p: float) -> Tensor:
    """The p-norm of each of some real tensors of one dtype, in float64."""
    sizes = list(map(Tensor.numel, tensors))
    lengths = np.array(sizes)
    if p == 2 and len(sizes) <= _FEW and sum(sizes) <= _CHUNK // 2 and all(sizes) and tensors[0].dtype != torch.float64:
        return torch.from_numpy(np.sqrt(_sums_of_powers(tensors, lengths, p)))  # too little to be worth sorting
    short = list(tensors)
    # A large tensor shrinks to the norms of its rows; then all are short, and are finished in float64.
    scratch = torch.empty(0, dtype=torch.float32, device="cpu")
    for position in np.flatnonzero((lengths > _SMALL) | (lengths == 0)).tolist():
        short[position] = _row_norms(tensors[position], p, scratch)
        lengths[position] = short[position].numel()
    starts = lengths.cumsum() - lengths
    cuts = [0, *(np.flatnonzero(np.diff(starts // _BATCH)) + 1).tolist(), len(short)]
    with np.errstate(all="ignore"):
        norms = np.concatenate([_sums_of_powers(short[a:b], lengths[a:b], p) for a, b in pairwise(cuts)])
    if p != math.inf:
        norms **= 1 / p
        in_range = (norms > (1e-15 if p == 2 else 1e-280 ** (1 / p))) & (norms < math.inf)
        for position in np.flatnonzero(~in_range).tolist():  # the powers may have left the range of their dtype
            norms[position] = _rescaled_norm(tensors[position], p)
    return torch.from_numpy(norms)


def _sums_of_powers(tensors: list[Tensor], lengths: np.ndarray, p: float) -> np.ndarray:
    """In float64, for some short tensors at once, none of them empty. For an infinite p, the largest entries."""
    joined = compat.flatten_and_join(tensors)
    values = (joined.float() if joined.dtype in HALF else joined).numpy(force=True)
    starts = lengths.cumsum() - lengths
    if p == math.inf:
        return np.maximum.reduceat(abs(values), starts).astype(np.float64)
    powers = np.square(values, dtype=np.float64) if p == 2 else np.power(abs(values), p, dtype=np.float64)
    return np.add.reduceat(powers, starts)


def _flat(tensor: Tensor) -> Tensor:
    """The entries in memory order, which for channels-last needs no copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _row_norms(tensor: Tensor, p: float, scratch: Tensor) -> Tensor:
    """A short vector, never an empty one, with the same p-norm."""
    if not tensor.numel():
        return tensor.new_zeros(1)
    if p == 2 and tensor.dtype not in HALF and tensor.numel() % _ROW == 0 and tensor.is_contiguous():
        return vector_norm(tensor.view(-1, _ROW), dim=1)
    flat = _flat(tensor)
    if p == math.inf:
        return torch.stack(flat.aminmax())
    if p != 2:
        return torch.stack([chunk.double().abs().pow_(p).sum() for chunk in flat.split(_CHUNK)]) ** (1 / p)
    if tensor.dtype == torch.bfloat16 and (norm := _norm_from_bf16_rows(flat)) is not None:
        return torch.full((1,), norm, dtype=torch.float64, device="cpu")
    rows, rest = _as_rows(flat, _ROW)
    if tensor.dtype not in HALF:
        return torch.cat([vector_norm(rows, dim=1), rest])
    # One scratch tensor for all: fresh memory for each part would cost more in page faults than the sums do.
    parts = [vector_norm(scratch.resize_(part.shape).copy_(part), dim=1) for part in rows.split(_CHUNK // _ROW)]
    return torch.cat([*parts, rest.float()])


def _as_rows(flat: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Rows of this length, and the entries that are left over."""
    whole = flat.numel() // length * length
    return flat[:whole].view(-1, length), flat[whole:]


def _norm_from_bf16_rows(flat: Tensor) -> float | None:
    """The 2-norm from row norms that are left in bf16, which takes half the time of converting the entries.

    Their rounding cancels if many rows of different lengths share the sum. None if they are too few or too alike,
    or their squares are out of range.
    """
    if flat.numel() < _ENOUGH_ROWS * _BF16_ROW:
        return None
    rows, rest = _as_rows(flat, _BF16_ROW)
    squares = np.square(vector_norm(rows, dim=1).float().numpy(force=True), dtype=np.float64)
    total = squares.sum()
    if not 0 < total < math.inf:
        return None
    sharing = total**2 / np.square(squares).sum()  # the effective number of rows
    if sharing > _ALIKE * np.count_nonzero(squares) > _ENOUGH_ROWS / 2:
        return None
    if sharing < _ENOUGH_ROWS:  # as in an embedding, where a few rows outweigh the rest. Those are summed again.
        heavy = np.flatnonzero(squares > total / _ENOUGH_ROWS)
        exact = vector_norm(rows[torch.from_numpy(heavy)], dim=1, dtype=torch.float32)
        squares[heavy] = np.square(exact.numpy(force=True), dtype=np.float64)
        total = squares.sum()
    if rest.numel():
        total += rest.double().square().sum().item()
    return math.sqrt(total)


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
