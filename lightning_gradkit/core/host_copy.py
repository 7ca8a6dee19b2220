"""Copies of nested training state in host memory, and the way back into the live tensors."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .compat import local_shard


@dataclass
class _Saved:
    values: Tensor
    device: torch.device


def _fits(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.layout) == (second.shape, second.dtype, second.layout)


def is_writable(tensor: Tensor) -> bool:
    """Caches built during validation are inference tensors, and an expanded view cannot be written."""
    if tensor.is_inference():
        return False
    return tensor.layout is not torch.strided or all(
        stride or size <= 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _parts(tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors behind a subclass, such as the codes and scales of 8-bit state. Empty for any other.

    Such a class may share memory where it is asked to copy, or round again.
    """
    values: Any = local_shard(tensor)
    names = values.__tensor_flatten__()[0] if hasattr(values, "__tensor_flatten__") else ()
    return {name: getattr(values, name) for name in names}


def stored_bytes(tensor: Tensor) -> int:
    """On this rank."""
    return sum(map(stored_bytes, _parts(tensor).values())) or local_shard(tensor).numel() * tensor.element_size()


@torch.no_grad()
def capture(live: Any, spare: Any = None) -> Any:
    """Copy dicts, lists and tensors (of a DTensor, the local shard), into the memory of ``spare`` where it fits."""
    if isinstance(live, _Saved):
        return _Saved(live.values.clone(), live.device)
    if isinstance(live, Tensor) and (parts := _parts(live)):
        return capture(parts, spare)
    if isinstance(live, Tensor):
        values = local_shard(live).detach()
        if isinstance(spare, _Saved) and _fits(spare.values, values):
            return _Saved(spare.values.copy_(values), values.device)
        return _Saved(values.to("cpu", copy=True), values.device)
    if isinstance(live, dict):
        spares = spare if isinstance(spare, dict) else {}
        return {key: capture(value, spares.get(key)) for key, value in live.items()}
    if type(live) in (list, tuple):
        return type(live)(map(capture, live, _alongside(live, spare)))
    return deepcopy(live)


@torch.no_grad()
def restore(saved: Any, live: Any = None) -> Any:
    """Write a capture back, in place wherever ``live`` has the same dict or tensor, and return the result."""
    if isinstance(saved, _Saved):
        if isinstance(live, Tensor) and _fits(target := local_shard(live), saved.values) and is_writable(target):
            target.copy_(saved.values)
            return live
        return saved.values.to(saved.device, copy=True)
    if isinstance(saved, dict) and isinstance(live, Tensor):
        for name, part in _parts(live).items():
            restore(saved[name], part)
        return live
    if isinstance(saved, dict):
        table = live if isinstance(live, dict) else {}
        restored = {key: restore(value, table.get(key)) for key, value in saved.items()}
        table.clear()
        table.update(restored)
        return table
    if type(saved) in (list, tuple):
        return type(saved)(map(restore, saved, _alongside(saved, live)))
    return deepcopy(saved)


def as_tensors(saved: Any) -> Any:
    """A capture as plain host tensors, which it still shares."""
    if isinstance(saved, dict):
        return {key: as_tensors(value) for key, value in saved.items()}
    if type(saved) in (list, tuple):
        return type(saved)(map(as_tensors, saved))
    return saved.values if isinstance(saved, _Saved) else saved


def _alongside(items: Any, other: Any) -> Any:
    return other if type(other) is type(items) and len(other) == len(items) else [None] * len(items)
