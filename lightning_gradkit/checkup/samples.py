"""A few entries of each tensor, which stand for the whole in every comparison."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core import devices
from ..core.compat import local_shard

SAMPLE_SIZE = 512
_MAX_DEPTH = 6
Samples = dict[str, np.ndarray]


def is_plain(value: Any) -> bool:
    """Whether this is an ordinary dense tensor with values."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_meta or value.is_quantized)


def pick(tensor: Tensor, size: int = SAMPLE_SIZE, offset: int = 0) -> Tensor:
    """Evenly spread entries. The stride shares no factor with the length, so they come from all columns."""
    flat = tensor.detach().reshape(-1)
    stride = max(1, len(flat) // size)
    while math.gcd(stride, len(flat)) > 1:
        stride += 1
    return flat[offset % stride :: stride]


class Snapshot:
    """Samples that stay on their device until they are read."""

    def __init__(self, tensors: Mapping[str, Tensor | None], offset: int = 0) -> None:
        by_device: dict[torch.device, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            local = local_shard(tensor) if tensor is not None else None
            if local is not None and is_plain(local) and local.is_floating_point() and local.numel():
                sample = pick(local, offset=offset)
                sample = sample if sample.dtype is torch.float64 else sample.float()
                by_device.setdefault(local.device, {})[name] = sample
        self._lengths = [{name: len(sample) for name, sample in group.items()} for group in by_device.values()]
        self._values = []
        for device, group in by_device.items():
            with devices.without_autocast(device):
                self._values.append(torch.cat(list(group.values())))

    def read(self) -> Samples:
        samples: Samples = {}
        for lengths, values in zip(self._lengths, self._values, strict=True):
            parts = np.split(to_numpy(values), np.cumsum(list(lengths.values()))[:-1])
            samples.update(zip(lengths, parts, strict=True))
        return samples


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def rms(sample: np.ndarray) -> float:
    return math.sqrt(sample @ sample / len(sample))


def leaves(batch: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """The tensors and other values in a batch, whatever containers hold them."""
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif isinstance(batch, list | tuple):
        parts = list(batch)
    elif is_dataclass(batch) and not isinstance(batch, type):
        parts = [getattr(batch, field.name, None) for field in fields(batch)]
    else:
        yield batch
        return
    for part in parts if depth else ():
        yield from leaves(part, depth - 1)


def tensors_in(batch: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if is_plain(leaf)]
