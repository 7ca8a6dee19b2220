"""Brings edits of half-precision values into their fp32 masters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..core import devices
from . import compat

HALF = (torch.float16, torch.bfloat16)

# Joining tensors saves launches and costs two copies. Beyond this size the copies cost more.
_LARGEST_JOINED = 2**22
_BUCKET_ENTRIES = 2**26  # bounds the temporary memory
_DENSE_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_HALVES_IN_INT64 = 4

_Pair = tuple[Tensor, Tensor]  # a master and its half-precision values


def merge_(master: Tensor, values: Tensor) -> None:
    """Overwrite the entries of ``master`` that no longer round to ``values``."""
    values = values.detach().to(master.device)
    rounded = master.to(values.dtype)
    if not (devices.is_host(master.device) and _same_bits(rounded, values)):
        torch.where(rounded == values, master, values, out=master)


@torch.no_grad()
def merge_all_(pairs: Iterable[_Pair]) -> None:
    """``merge_`` for each pair. On an accelerator, small tensors are joined and take six launches together."""
    joinable: dict[tuple[torch.device, torch.dtype], list[_Pair]] = defaultdict(list)
    for master, values in pairs:
        if devices.is_host(master.device) or not _can_join(master, values):
            merge_(master, values)
        else:
            joinable[master.device, values.dtype].append((_in_memory_order(master), _in_memory_order(values)))
    for alike in joinable.values():
        for bucket in _buckets(alike):
            masters = [master for master, _ in bucket]
            joined = torch.cat(masters)
            merge_(joined, torch.cat([values for _, values in bucket]))
            compat.copy_all(masters, joined.split([master.numel() for master in masters]))


def _can_join(master: Tensor, values: Tensor) -> bool:
    alike = master.device == values.device and master.stride() == values.stride()
    dense = any(master.is_contiguous(memory_format=layout) for layout in _DENSE_FORMATS)
    return alike and dense and master.numel() <= _LARGEST_JOINED


def _in_memory_order(dense: Tensor) -> Tensor:
    """A flat view. ``flatten`` would copy a channels-last tensor."""
    return dense.as_strided((dense.numel(),), (1,))


def _buckets(pairs: list[_Pair]) -> Iterator[list[_Pair]]:
    bucket: list[_Pair] = []
    entries = 0
    for pair in pairs:
        if entries + pair[0].numel() > _BUCKET_ENTRIES:
            yield bucket
            bucket = []
            entries = 0
        bucket.append(pair)
        entries += pair[0].numel()
    yield bucket


def _same_bits(first: Tensor, second: Tensor) -> bool:
    # torch.equal compares one entry at a time, so four at once are four times as fast.
    aligned = first.numel() % _HALVES_IN_INT64 == 0 and second.storage_offset() % _HALVES_IN_INT64 == 0
    if first.numel() and aligned and first.is_contiguous() and second.is_contiguous():
        return torch.equal(first.view(-1).view(torch.int64), second.view(-1).view(torch.int64))
    return torch.equal(first, second)
