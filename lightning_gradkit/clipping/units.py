"""A parameter's units, its slices along dimension 0, wherever their entries lie."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from ..core import compat, devices


def _row_norms(tensor: Tensor, whole: bool) -> Tensor:
    """One launch on an accelerator."""
    tensor = tensor.abs() if tensor.is_complex() else tensor
    dtype = torch.float64 if devices.is_host(tensor.device) else torch.promote_types(tensor.dtype, torch.float32)
    return vector_norm(tensor, dim=None if whole else tuple(range(1, tensor.ndim)), dtype=dtype).reshape(-1)


class Units:
    """The units of a plain tensor or a DTensor. A tensor of at most one dimension is one unit.

    ``groups`` are the process groups over which this rank's units are split.
    """

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.whole = parameter.ndim <= 1
        self.groups: list[dist.ProcessGroup] = []
        if compat.is_dtensor(parameter):
            for axis, placement in enumerate(parameter.placements):
                if not placement.is_replicate() and (self.whole or placement.dim != 0):
                    self.groups.append(parameter.device_mesh.get_group(axis))

    def norms(self, gradient: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norms of this rank's part of each unit, for the weights and for the gradient."""
        weights = self._norms(compat.local_shard(self.parameter.data))
        if gradient is None:
            return weights, torch.zeros_like(weights)
        if (rows := self._sparse_rows()) is None:
            return weights, self._norms(gradient)
        squares = _row_norms(gradient[..., None], whole=False).square()
        return weights, torch.zeros_like(weights).index_add_(0, rows, squares).sqrt()

    def spread(self, gradient: Tensor, factors: Tensor) -> Tensor:
        """One factor a unit, in a shape that broadcasts over the gradient's local entries."""
        rows = self._sparse_rows()
        own = factors if rows is None else factors[rows]
        return own.view(-1, *[1] * (gradient.ndim - 1))

    def _norms(self, entries: Tensor) -> Tensor:
        return _row_norms(entries, self.whole)

    def _sparse_rows(self) -> Tensor | None:
        gradient = self.parameter.grad
        return gradient.indices()[0] if gradient.is_sparse and not self.whole else None


class FlatUnits(Units):
    """The units of an FSDP1 shard: a run of the flattened entries that may begin and end inside a unit."""

    def __init__(self, parameter: Tensor, shape: torch.Size, start: int, group: dist.ProcessGroup) -> None:
        self.parameter = parameter
        self.whole = len(shape) <= 1
        self.groups = [group]
        self.count = 1 if self.whole else shape[0]
        self.length = max(1, math.prod(shape) // max(1, self.count))
        self.first, self.offset = divmod(start, self.length)

    def spread(self, gradient: Tensor, factors: Tensor) -> Tensor:
        end = self.offset + len(gradient)
        own = factors[self.first : self.first + math.ceil(end / self.length)]
        return own[:, None].expand(-1, self.length).flatten()[self.offset : end]

    def _norms(self, entries: Tensor) -> Tensor:
        padded = F.pad(entries, (self.offset, -(self.offset + len(entries)) % self.length))
        own = _row_norms(padded.view(-1, self.length), whole=False)
        return F.pad(own, (self.first, self.count - self.first - len(own)))


def unit_norms(
    units: Sequence[Units], gradients: Sequence[Tensor | None], device: torch.device
) -> tuple[Tensor, list[int]]:
    """The true norms of all units, in one collective per process group, and how many each parameter has.

    The first row holds those of the weights, and the second those of the gradients.
    """
    pairs = [each.norms(gradient) for each, gradient in zip(units, gradients, strict=True)]
    counts = [len(weights) for weights, _ in pairs]
    wide = devices.wide_dtype(device)
    parts = [pair[row] for row in (0, 1) for pair in pairs]
    norms = torch.cat([part if part.device == device else devices.move(part, wide, device) for part in parts]).to(wide)
    split: dict[dist.ProcessGroup, list[int]] = defaultdict(list)
    for position, each in enumerate(units):
        for group in each.groups:
            split[group] += [position, position + len(units)]
    for group, positions in split.items():
        pieces = norms.split(counts * 2)
        own = [pieces[position] for position in positions]
        squares = torch.cat(own).square()
        dist.all_reduce(squares, group=group)
        torch._foreach_copy_(own, squares.sqrt().split([len(piece) for piece in own]))
    return norms.view(2, -1), counts


def scale_units_(
    units: Sequence[Units], gradients: Sequence[Tensor | None], factors: Tensor, counts: list[int]
) -> None:
    """Multiply each unit's gradient by its factor. ``factors`` and ``counts`` are laid out as by ``unit_norms``."""
    converted: dict[tuple[torch.device, torch.dtype], Sequence[Tensor]] = {}
    for position, (each, gradient) in enumerate(zip(units, gradients, strict=True)):
        if gradient is None:
            continue
        device = gradient.device
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        if (device, dtype) not in converted:
            converted[device, dtype] = devices.move(factors, dtype, device).split(counts)
        entries = gradient if gradient.ndim else gradient[None]
        entries.mul_(each.spread(entries, converted[device, dtype][position]))
