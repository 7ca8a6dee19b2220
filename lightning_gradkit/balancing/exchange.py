"""Averages the probes' gradients over the ranks, and reduces them to their inner products."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.compat import is_dtensor
from ..core.devices import wide_dtype

_CHUNK = 1 << 20  # bounds the float64 copy


class Exchange:
    """How the gradient of one weight is spread over the ranks.

    Args:
        weight: The weight as the forward saw it, so FSDP has gathered it.
        distributed: Whether there are other ranks.
        mesh: The (data parallel, tensor parallel) mesh of ModelParallelStrategy, if any.
    """

    def __init__(self, weight: Any, distributed: bool, mesh: Any) -> None:
        self._weight = weight
        # Ranks that hold the whole gradient can average over the world: equal copies change no mean.
        self._data_group = dist.group.WORLD if distributed else None
        self._shard_group = None
        self._size = weight.numel()
        if (
            is_dtensor(weight)
            and mesh is not None
            and weight.device_mesh == mesh["tensor_parallel"]
            and weight.placements[0].is_shard()
        ):
            self._data_group = mesh.get_group("data_parallel")
            self._shard_group = mesh.get_group("tensor_parallel")
            self._size = weight.to_local().numel()

    def new_rows(self, count: int, extras: int) -> Tensor:
        """A row per loss: room for this rank's part of the gradient, then for ``extras`` numbers."""
        dtype = torch.promote_types(self._weight.dtype, torch.float32)
        return torch.zeros(count, self._size + extras, dtype=dtype, device=self._weight.device)

    def add(self, row: Tensor, gradients: Sequence[Any]) -> Tensor:
        """Sum ``gradients`` into the row, and return that part of it."""
        part = row[: self._size]
        for gradient in gradients:
            if self._shard_group is not None:
                gradient = gradient.redistribute(placements=self._weight.placements).to_local()
            elif is_dtensor(gradient):
                gradient = gradient.full_tensor()
            part.add_(gradient.to_dense().reshape(-1))
        return part

    def reduce(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gram matrix of the mean gradients and the mean extras, equal on all ranks."""
        if self._data_group is not None and (ranks := self._data_group.size()) > 1:
            dist.all_reduce(rows.div_(ranks), group=self._data_group)
        wide = wide_dtype(rows.device)
        gram = rows.new_zeros(len(rows), len(rows), dtype=wide)
        for chunk in rows[:, : self._size].split(_CHUNK, dim=1):
            widened = chunk.to(wide)
            gram.addmm_(widened, widened.T)
        extras = rows[:, self._size :].to(wide, copy=True)
        if self._shard_group is None:
            return gram, extras
        both = torch.cat([gram, extras / self._shard_group.size()], dim=1)
        dist.all_reduce(both, group=self._shard_group)
        return both[:, : len(rows)], both[:, len(rows) :]
