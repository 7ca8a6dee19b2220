"""True per-tensor norms of parameters that are spread over ranks."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import compat, devices
from .norms import combine, scatter, tensor_norms


def shard_count(parameter: Any, fsdp1_counts: Mapping[int, int]) -> int:
    """Into how many different pieces the parameter is cut."""
    if not compat.is_dtensor(parameter):
        return fsdp1_counts.get(id(parameter), 1)
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def owners(parameter: Any) -> tuple[int, ...]:
    """The ranks that share a rank-local parameter: those of its mesh, or this one alone."""
    if compat.is_dtensor(parameter):
        return tuple(parameter.device_mesh.mesh.flatten().tolist())
    return (dist.get_rank(),)


def gather(values: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's vector, as the rows of a matrix."""
    rows = values.new_empty(dist.get_world_size(group), len(values))
    dist.all_gather(list(rows), values, group=group)
    return rows


@dataclass
class Norms:
    """True norms, one per entry of ``Layout.names`` and equal on all ranks."""

    per_tensor: dict[float, Tensor]
    present: Tensor  # above 0 where some rank had the tensor
    extras: Tensor  # the numbers that travelled along, averaged over the ranks if there was a collective
    _original: "Norms | None" = None  # of a copy on the host
    _totals: dict[float, Tensor] = field(default_factory=dict)

    def total(self, p: float = 2.0) -> Tensor:
        if p not in self._totals:
            self._totals[p] = combine(self.per_tensor[p], p)
        return self._totals[p]

    def times(self, factor: Tensor | float) -> "Norms":
        return Norms({p: norms * factor for p, norms in self.per_tensor.items()}, self.present, self.extras)

    def on_host(self) -> "Norms":
        """A copy on the host, in one transfer."""
        if self.present.is_cpu:
            return self
        parts = [*self.per_tensor.values(), self.present, self.extras]
        *norms, present, extras = torch.cat(parts).cpu().double().split_with_sizes([len(part) for part in parts])
        return Norms(dict(zip(self.per_tensor, norms, strict=True)), present, extras, self)

    def before_transfer(self) -> "Norms":
        """The same norms where they were measured."""
        return self._original or self


class Layout:
    """Which logical tensors a list of parameters belongs to, and how many ranks hold each piece.

    Each rank contributes ``norm ** p / copies``, so replicas count once and a NaN in any of them shows. If
    ``spread``, building a layout and measuring with it are collectives.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        names: Sequence[str],
        device: torch.device,
        *,
        spread: bool = False,
        rank_local: Collection[str] = (),
        fsdp1_counts: Mapping[int, int] | None = None,
        host_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.parameters = list(parameters)
        self.local_names = list(names)
        self.device = device
        self.spread = spread
        self.names = list(names)
        self.slots = list(range(len(names)))  # each local parameter's place in `names`
        if spread:
            self._agree(rank_local, fsdp1_counts or {}, host_group)
        self._all_present = torch.ones(len(self.names), dtype=devices.wide_dtype(device), device=device)
        self._no_extras = self._all_present[:0]
        self._one = self._all_present.new_ones(())

    def vector(self, values: Sequence[Tensor | float]) -> Tensor:
        """Numbers and scalars as one vector of extras, with no upload."""
        one = self._one
        if devices.is_host(self.device):
            return one.new_tensor([float(value) for value in values])
        scalars = [
            devices.beside(value, one) if isinstance(value, Tensor) else one if value == 1 else one.new_full((), value)
            for value in values
        ]
        return torch.stack(scalars)

    def _agree(
        self, rank_local: Collection[str], fsdp1_counts: Mapping[int, int], group: dist.ProcessGroup | None
    ) -> None:
        pairs = zip(self.local_names, self.parameters, strict=True)
        keys = [(name, owners(parameter) if name in rank_local else ()) for name, parameter in pairs]
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (keys, any(p.dtype.itemsize >= 8 for p in self.parameters)), group=group)
        holders = Counter(key for rank_keys, _ in everyone for key in rank_keys)
        slot_of = {key: slot for slot, key in enumerate(holders)}
        self.names = [name for name, _ in holders]
        self.slots = [slot_of[key] for key in keys]
        self._squares_may_overflow = any(has_float64 for _, has_float64 in everyone)
        shares = [1.0] * len(holders)
        for key, parameter in zip(keys, self.parameters, strict=True):
            shares[slot_of[key]] = shard_count(parameter, fsdp1_counts) / holders[key]
        self._shares = devices.upload(shares, devices.wide_dtype(self.device), self.device)

    def measure(
        self,
        positions: Sequence[int],
        tensors: Sequence[Tensor],
        orders: Sequence[float],
        extras: Tensor | None = None,
    ) -> Norms:
        """Norms of ``tensors``, the local entries that belong to the parameters at ``positions``."""
        norms = {p: tensor_norms(tensors, p, self.device) for p in orders}
        present = self._all_present
        extras = self._no_extras if extras is None else extras
        if self.spread or len(positions) < len(self.names):
            slots = [self.slots[position] for position in positions]
            size = len(self.names)
            norms = {p: scatter(values, slots, size) for p, values in norms.items()}
            present = scatter(present[: len(slots)], slots, size)
        return self._across_ranks(norms, present, extras) if self.spread else Norms(norms, present, extras)

    def _across_ranks(self, norms: dict[float, Tensor], present: Tensor, extras: Tensor) -> Norms:
        shares = [values * self._shares ** (1 / p) for p, values in norms.items()]
        extras = extras / dist.get_world_size()
        sizes = [len(present)] * (len(norms) + 1) + [len(extras)]
        if set(norms) <= {1, 2} and not self._squares_may_overflow:
            message = torch.cat([*(share**p for p, share in zip(norms, shares, strict=True)), present, extras])
            dist.all_reduce(message)
            *sums, present, extras = message.split(sizes)
            return Norms({p: total ** (1 / p) for p, total in zip(norms, sums, strict=True)}, present, extras)
        # Maxima and rescaled powers are no sums, and gloo's MAX drops NaNs.
        *rows, present, extras = gather(torch.cat([*shares, present, extras])).split(sizes, dim=1)
        totals = {p: combine(values, p) for p, values in zip(norms, rows, strict=True)}
        return Norms(totals, present.sum(0), extras.sum(0))
