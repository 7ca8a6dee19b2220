"""Gradient accumulation in fp32 for half-precision parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.compat import local_shard
from . import compat
from .merge import HALF


class Accumulator:
    """Keeps the sum of the earlier micro-batches aside. In bf16, 256 + 1 is 256.

    The sum returns to ``.grad`` before the last backward, in which DDP averages whatever is there.
    """

    def __init__(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self._window: object = None

    def enter(self, window: object) -> None:
        """Drop what an interrupted accumulation has left."""
        if window != self._window:
            self._sums = {}
            self._window = window

    def clear(self) -> None:
        self._sums = {}

    @torch.no_grad()
    def set_aside(self, parameters: Iterable[Tensor]) -> None:
        first: list[tuple[Tensor, Tensor]] = []
        later: list[tuple[Tensor, Tensor]] = []
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None or gradient.dtype not in HALF or gradient.layout is not torch.strided:
                continue
            pairs = later if parameter in self._sums else first
            if pairs is first:
                self._sums[parameter] = torch.empty_like(gradient, dtype=torch.float32)
            pairs.append((local_shard(self._sums[parameter]), local_shard(gradient)))
            parameter.grad = None
        compat.copy_all([total for total, _ in first], [gradient for _, gradient in first])
        compat.add_all([total for total, _ in later], [gradient for _, gradient in later])

    @torch.no_grad()
    def put_back(self) -> None:
        self.set_aside(list(self._sums))
        sums = self._sums
        self._sums = {}
        for parameter, total in sums.items():
            parameter.grad = torch.empty_like(total, dtype=parameter.dtype)
        compat.copy_all([local_shard(p.grad) for p in sums], [local_shard(total) for total in sums.values()])
