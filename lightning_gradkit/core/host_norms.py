"""Norms of CPU tensors: on all threads, accurate, and with no full copy."""

import math
from functools import lru_cache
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
_SCRATCH_SHARE = 256  # a copy holds at most one in this many entries, so that a small model's peak hardly rises
_TINY_NORM = 1e-15  # below it, squares may have vanished in fp32

_SHORT_ROW = 128
_ENOUGH_ROWS = 4096  # each bf16 norm is off by about 0.16%, so the sum of this many by 0.0025%
_SAMPLED_ROWS = 64
_FEW_VALUES = 8  # among their bf16 norms. Rows of normal entries have 15 or more.


def host_norms(tensors: list[Tensor], p: float) -> Tensor:
    """The p-norm of each of some real tensors of one dtype, in float64."""
    sizes = tuple(map(Tensor.numel, tensors))
    if p == 2 and len(sizes) <= _FEW and sum(sizes) <= 2 * _BATCH and all(sizes) and tensors[0].dtype != torch.float64:
        return torch.from_numpy(np.sqrt(_sums_of_powers(tensors, _starts(sizes), p)))  # too little to be worth sorting
    short = list(tensors)
    lengths = np.array(sizes)
    # A large tensor shrinks to the norms of its rows; then all are short, and are finished in float64.
    large = np.flatnonzero((lengths > _SMALL) | (lengths == 0)).tolist()
    for position, shortened in zip(large, _shorten([tensors[position] for position in large], p), strict=True):
        short[position] = shortened
        lengths[position] = shortened.numel()
    starts = lengths.cumsum() - lengths
    cuts = pairwise([0, *(np.flatnonzero(np.diff(starts // _BATCH)) + 1).tolist(), len(short)])
    with np.errstate(all="ignore"):
        norms = np.concatenate([_sums_of_powers(short[a:b], starts[a:b] - starts[a], p) for a, b in cuts])
    if p != math.inf:
        norms **= 1 / p
        in_range = (norms > (_TINY_NORM if p == 2 else 1e-280 ** (1 / p))) & (norms < math.inf)
        for position in np.flatnonzero(~in_range).tolist():  # the powers may have left the range of their dtype
            norms[position] = _rescaled_norm(tensors[position], p)
    return torch.from_numpy(norms)


@lru_cache(maxsize=16)
def _starts(sizes: tuple[int, ...]) -> np.ndarray:
    """Where each tensor begins, once they are joined."""
    return np.cumsum([0, *sizes[:-1]])


def _sums_of_powers(tensors: list[Tensor], starts: np.ndarray, p: float) -> np.ndarray:
    """In float64, for some short tensors at once, none of them empty. For an infinite p, the largest entries."""
    are_flat = tensors[0].ndim == 1 and set(map(Tensor.dim, tensors)) == {1}
    joined = torch.cat(tensors) if are_flat else compat.flatten_and_join(tensors)
    values = (joined.float() if joined.dtype is torch.bfloat16 else joined).numpy(force=True).astype(np.float64)
    if p == math.inf:
        return np.maximum.reduceat(abs(values), starts)
    return np.add.reduceat(np.square(values, out=values) if p == 2 else abs(values) ** p, starts)


def _flat(tensor: Tensor) -> Tensor:
    """The entries in memory order, which for channels-last needs no copy."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _shorten(tensors: list[Tensor], p: float) -> list[Tensor]:
    """For each, a short vector, never an empty one, with the same p-norm."""
    if p != 2 or not tensors:
        return [_partial_norms(_flat(tensor), p) for tensor in tensors]
    dtype = tensors[0].dtype
    # Reading a large tensor empties the caches, and makes the next small call ten times as slow. So all the small
    # calls come before the reads, or after them.
    cut = [_as_rows(tensor) for tensor in tensors]
    fewest = {torch.float16: math.inf, torch.bfloat16: _ENOUGH_ROWS}.get(dtype, 1)  # for norms in the rows' own dtype
    norms = [vector_norm(rows, dim=1) if len(rows) >= fewest else None for rows, _ in cut]
    # One scratch tensor for all: fresh memory for each part would cost more in page faults than the sums do.
    room = min(max(sum(map(Tensor.numel, tensors)) // _SCRATCH_SHARE, 4 * _SMALL), _CHUNK)
    scratch = torch.empty(room if dtype in HALF else 1, dtype=torch.float32, device="cpu")
    if dtype == torch.bfloat16:
        pairs = zip(cut, norms, strict=True)
        norms = [None if own is None else _sum_bf16_rows(rows, own, room) for (rows, _), own in pairs]
    shortened = []
    for (rows, rest), own in zip(cut, norms, strict=True):
        own = _norms_in_fp32(rows, scratch) if own is None else own
        shortened.append(own if rest is None else torch.cat([own, rest]))
    return shortened


def _partial_norms(flat: Tensor, p: float) -> Tensor:
    if not flat.numel():
        return flat.new_zeros(1)
    if p == math.inf:
        return torch.stack(flat.aminmax())
    return torch.stack([chunk.double().abs().pow_(p).sum() for chunk in flat.split(_CHUNK)]) ** (1 / p)


def _as_rows(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """The entries as rows, and those that are left over."""
    size = tensor.numel()
    length = _ROW
    if tensor.dtype == torch.bfloat16 and size >= _ENOUGH_ROWS * _SHORT_ROW:
        length = next((each for each in (_ROW, _ROW // 2) if size > _ENOUGH_ROWS * each), _SHORT_ROW)
    if size % length == 0 and tensor.is_contiguous():
        return tensor.view(-1, length), None
    flat = _flat(tensor)
    whole = size // length * length
    return flat[:whole].view(-1, length), flat[whole:]


def _norms_in_fp32(rows: Tensor, scratch: Tensor) -> Tensor:
    if not rows.numel():
        return scratch.new_zeros(1)
    parts = rows.split(len(scratch) // rows.shape[1])
    return torch.cat([vector_norm(scratch[: part.numel()].view(part.shape).copy_(part), dim=1) for part in parts])


def _sum_bf16_rows(rows: Tensor, norms: Tensor, room: int) -> Tensor | None:
    """The norm of all rows from their own, left in bf16, which takes half the time of converting the entries.

    Their rounding cancels if many rows of different lengths share the sum. None if they are too alike, or their
    squares are out of range.
    """
    shares = norms.float().numpy(force=True)
    with np.errstate(all="ignore"):
        total = float(np.square(shares, out=shares).sum())
    if not _TINY_NORM**2 < total < math.inf:
        return None
    shares /= total
    if _are_alike(shares):
        return None
    sharing = 1 / np.einsum("i,i", shares, shares)  # the effective number of rows
    if sharing < _ENOUGH_ROWS:  # as in an embedding, where a few rows outweigh the rest. Those are summed again.
        heavy = np.flatnonzero(shares > 1 / _ENOUGH_ROWS)
        parts = torch.from_numpy(heavy).split(room // rows.shape[1])
        exact = torch.cat([vector_norm(rows.index_select(0, part), dim=1, dtype=torch.float32) for part in parts])
        total += exact.double().square().sum().item() - total * float(shares[heavy].sum())
    return torch.full((1,), math.sqrt(total), dtype=torch.float32, device="cpu")


def _are_alike(shares: np.ndarray) -> bool:
    """Whether many rows have the same few norms, as in the gradient of a sum. These all round the same way."""
    nonzero = shares[shares > 0]
    if len(nonzero) <= _ENOUGH_ROWS // 2:  # most of these are summed again anyway
        return False
    return len(set(nonzero[:: len(nonzero) // _SAMPLED_ROWS].tolist())) <= _FEW_VALUES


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
