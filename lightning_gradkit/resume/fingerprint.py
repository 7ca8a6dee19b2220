"""Cheap checksums of batches and of training state, to tell whether a resumed run has what the stopped one had."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.compat import local_shard, write_count

_MAX_LEAVES = 16
_MAX_DEPTH = 4
_BATCH_ENTRIES = 2**15  # read from each tensor of a batch
_STATE_ENTRIES = 64  # read from each weight or moment: all of them would cost more than the rest of a save
_NUMBER_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


def is_readable(value: Any) -> bool:
    """Whether it is an ordinary tensor with entries in memory."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    is_plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)


def _has_entries(tensor: Tensor) -> bool:
    """Sharding and offloading free a tensor's memory and keep its shape."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def _spread(tensor: Tensor, count: int) -> Tensor:
    """About ``count`` evenly spaced entries, in a flat tensor. An odd step does not stay in one column."""
    size = tensor.numel()
    step = (size // count) | 1
    if tensor.is_contiguous():
        return tensor.as_strided((-(-size // step),), (step,))
    return tensor.reshape(-1)[::step].clone()


class Sample:
    """A copy of a few entries of each tensor, or of its local shard. Taking it does not wait for the device."""

    @torch.no_grad()
    def __init__(self, tensors: Mapping[str, Any]) -> None:
        groups: dict[Any, dict[str, Tensor]] = defaultdict(dict)
        for name, value in tensors.items():
            tensor = local_shard(value)
            if is_readable(tensor) and tensor.dtype in _NUMBER_TYPES and _has_entries(tensor):
                real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
                groups[real.device, real.dtype][name] = _spread(real, _STATE_ENTRIES)
        self._groups = [
            ({name: part.numel() for name, part in parts.items()}, torch.cat(list(parts.values())))
            for parts in groups.values()
        ]

    def values(self) -> dict[str, bytes]:
        """Each tensor's entries in float64, as bytes, which compare equal for NaNs too."""
        values = {}
        for sizes, entries in self._groups:
            numbers = entries.cpu().double().numpy()
            start = 0
            for name, size in sizes.items():
                values[name] = numbers[start : start + size].tobytes()
                start += size
        return values


def checksums(tensors: Mapping[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(values) for name, values in Sample(tensors).values().items()}


def in_float32(values: bytes) -> bytes:
    """A result of ``Sample.values``, rounded."""
    with np.errstate(over="ignore"):
        return np.frombuffer(values).astype(np.float32).astype(np.float64).tobytes()


def distance(first: bytes, second: bytes) -> float:
    """Between two results of ``Sample.values``."""
    if len(first) != len(second):
        return float("inf")
    return float(np.linalg.norm(np.frombuffer(first) - np.frombuffer(second)))


class BatchFingerprint:
    """Holds a batch's leaves, and reads them only when a checkpoint asks."""

    def __init__(self, batch: Any = None) -> None:
        self._leaves = [(leaf, _edits(leaf)) for leaf in islice(_leaves(batch, 0), _MAX_LEAVES)]

    def checksums(self, whole: bool = False) -> list[int | None]:
        """One per leaf. None for a tensor that the training step has changed in place."""
        return [_checksum(leaf, whole) if _edits(leaf) == edits else None for leaf, edits in self._leaves]

    def matches(self, expected: list[int | None]) -> bool:
        # Version 1 of the stored state has checksums of whole tensors.
        return any(_agree(self.checksums(whole), expected) for whole in (False, True))


def _edits(leaf: Any) -> int:
    return write_count(leaf) if isinstance(leaf, Tensor) else 0


def _agree(found: list[int | None], expected: list[int | None]) -> bool:
    if len(found) != len(expected):
        return False
    return all(theirs is None or ours == theirs for ours, theirs in zip(found, expected, strict=True))


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor):
        if is_readable(value) and not value.is_inference():
            yield value
    elif isinstance(value, (str, int, float)):
        yield value
    elif depth < _MAX_DEPTH:
        if not isinstance(value, (Mapping, list, tuple)):
            value = getattr(value, "__dict__", ())
        for item in islice(value.values() if isinstance(value, Mapping) else value, _MAX_LEAVES):
            yield from _leaves(item, depth + 1)


def _checksum(leaf: Any, whole: bool) -> int:
    if not isinstance(leaf, Tensor):
        return zlib.crc32(repr(leaf).encode())
    if not leaf.numel():
        return 0
    entries = leaf.detach() if whole else _spread(leaf.detach(), _BATCH_ENTRIES)
    flat = torch.empty(entries.shape, dtype=entries.dtype, device="cpu").copy_(entries).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
