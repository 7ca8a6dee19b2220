"""Checksums of a batch, to tell whether a resumed loader reads what the stopped one did."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .compat_loader import edit_count

_MAX_LEAVES, _MAX_DEPTH = 16, 4


class Fingerprint:
    """Holds a batch's leaves, and reads them only when a checkpoint asks."""

    def __init__(self, batch: Any) -> None:
        self._leaves = [(leaf, edit_count(leaf)) for leaf in islice(_leaves(batch, 0), _MAX_LEAVES)]

    def checksums(self) -> list[int | None]:
        """One per leaf. None for a tensor that the training step has changed in place."""
        return [_checksum(leaf) if edit_count(leaf) == edits else None for leaf, edits in self._leaves]

    def matches(self, expected: list[int | None]) -> bool:
        found = self.checksums()
        return len(found) == len(expected) and all(
            theirs is None or ours == theirs for ours, theirs in zip(found, expected, strict=True)
        )


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor):
        plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__ and not value.is_nested
        if plain and value.layout == torch.strided and not (value.is_meta or value.is_inference()):
            yield value
    elif isinstance(value, (str, int, float)):
        yield value
    elif depth < _MAX_DEPTH:
        if not isinstance(value, (Mapping, list, tuple)):
            value = getattr(value, "__dict__", ())
        for item in islice(value.values() if isinstance(value, Mapping) else value, _MAX_LEAVES):
            yield from _leaves(item, depth + 1)


def _checksum(leaf: Any) -> int:
    if not isinstance(leaf, Tensor):
        return zlib.crc32(repr(leaf).encode())
    flat = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach()).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if flat.numel() else 0
