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


def _row_squares(tensor: Tensor, whole: bool) -> Tensor:
    wide = devices.wide_dtype(tensor.device)
    tensor = tensor.abs() if tensor.is_complex() else tensor
    dtype = wide if devices.is_host(tensor.device) else torch.promote_types(tensor.dtype, torch.float32)
    norms = vector_norm(tensor, dim=None if whole else tuple(range(1, tensor.ndim)), dtype=dtype)
    return norms.to(wide).square().reshape(-1)


def _multiply_(entries: Tensor, factors: Tensor) -> None:
    shape = (-1, *[1] * (entries.ndim - 1)) if entries.ndim else ()
    entries.mul_(factors.to(entries.device, torch.promote_types(entries.dtype, torch.float32)).view(shape))


class Units:
    """The units of a plain tensor or a DTensor. A tensor of at most one dimension is one unit.

    ``groups`` are the process groups over which this rank's units are split.
    """

    def __init__(self, parameter: Any) -> None:
        self.parameter, self.whole = parameter, parameter.ndim <= 1
        self.groups: list[dist.ProcessGroup] = []
        if compat.is_dtensor(parameter):
            for axis, placement in enumerate(parameter.placements):
                if not placement.is_replicate() and (self.whole or placement.dim != 0):
                    self.groups.append(parameter.device_mesh.get_group(axis))

    def squares(self, gradient: Tensor | None) -> Tensor:
        """This rank's sums of squares: a row for the weights and a row for the gradient."""
        weights = self._squares(compat.local_shard(self.parameter.data))
        if gradient is None:
            return torch.stack([weights, torch.zeros_like(weights)])
        if (rows := self._sparse_rows()) is None:
            return torch.stack([weights, self._squares(gradient)])
        sums = torch.zeros_like(weights).index_add_(0, rows, _row_squares(gradient[..., None], whole=False))
        return torch.stack([weights, sums])

    def scale_(self, gradient: Tensor, factors: Tensor) -> None:
        rows = self._sparse_rows()
        _multiply_(gradient, factors if rows is None else factors[rows.to(factors.device)])

    def _squares(self, entries: Tensor) -> Tensor:
        return _row_squares(entries, self.whole)

    def _sparse_rows(self) -> Tensor | None:
        gradient = self.parameter.grad
        return gradient.indices()[0] if gradient.is_sparse and not self.whole else None


class FlatUnits(Units):
    """The units of an FSDP1 shard: a run of the flattened entries that may begin and end inside a unit."""

    def __init__(self, parameter: Tensor, shape: torch.Size, start: int, group: dist.ProcessGroup) -> None:
        self.parameter, self.whole, self.groups = parameter, len(shape) <= 1, [group]
        self.count = 1 if self.whole else shape[0]
        self.length = max(1, math.prod(shape) // max(1, self.count))
        self.first, self.offset = divmod(start, self.length)

    def scale_(self, gradient: Tensor, factors: Tensor) -> None:
        end = self.offset + len(gradient)
        own = factors[self.first : self.first + math.ceil(end / self.length)]
        _multiply_(gradient, own[:, None].expand(-1, self.length).flatten()[self.offset : end])

    def _squares(self, entries: Tensor) -> Tensor:
        padded = F.pad(entries, (self.offset, -(self.offset + len(entries)) % self.length))
        own = _row_squares(padded.view(-1, self.length), whole=False)
        return F.pad(own, (self.first, self.count - self.first - len(own)))


def unit_norms(units: Sequence[Units], gradients: Sequence[Tensor | None], device: torch.device) -> list[Tensor]:
    """The true norms of the weights' and the gradients' units, in one collective per process group."""
    squares = [each.squares(gradient).to(device) for each, gradient in zip(units, gradients, strict=True)]
    split: dict[dist.ProcessGroup, list[int]] = defaultdict(list)
    for position, each in enumerate(units):
        for group in each.groups:
            split[group].append(position)
    for group, positions in split.items():
        message = torch.cat([squares[position] for position in positions], dim=1)
        dist.all_reduce(message, group=group)
        sums = message.split([squares[position].shape[1] for position in positions], dim=1)
        for position, total in zip(positions, sums, strict=True):
            squares[position] = total
    return list(torch._foreach_sqrt(squares))
