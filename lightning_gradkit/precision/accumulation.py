"""Gradient accumulation in fp32 for half-precision parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.compat import local_shard
from .master_store import HALF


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
            self._sums, self._window = {}, window

    def clear(self) -> None:
        self._sums = {}

    @torch.no_grad()
    def set_aside(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is not None and gradient.dtype in HALF and gradient.layout is torch.strided:
                if (total := self._sums.get(parameter)) is None:
                    self._sums[parameter] = gradient.float()
                else:
                    local_shard(total).add_(local_shard(gradient))
                parameter.grad = None

    @torch.no_grad()
    def put_back(self) -> None:
        self.set_aside(list(self._sums))
        while self._sums:
            parameter, total = self._sums.popitem()
            parameter.grad = total.to(parameter.dtype)
