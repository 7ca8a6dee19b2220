"""Undoing what a skipped batch did to a model's buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.compat import local_shard
from ..core.gradients import by_device_and_dtype
from ..core.host_copy import is_writable
from . import compat


class BufferKeeper:
    """Keeps a copy of the buffers from before a step's first batch. Boolean masks are taken as constant."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [compat.buffer_table(submodule) for submodule in module.modules()]
        self._copies: dict[tuple[int, str], Tensor] = {}
        # A lazy BatchNorm has no values to copy before its first batch, but it can start again.
        self._lazy: list[Any] = [each for each in module.modules() if hasattr(each, "reset_running_stats")]

    def _live(self) -> dict[tuple[int, str], Tensor]:
        return {
            (position, name): local_shard(buffer)
            for position, table in enumerate(self._tables)
            if table
            for name, buffer in table.items()
            if buffer is not None
            and buffer.dtype != torch.bool
            and buffer.layout is torch.strided
            and not nn.parameter.is_lazy(buffer)
        }

    def _pairs(self, live: dict[tuple[int, str], Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Buffers and their copies, without those that were resized or cast since."""
        keys = [
            key
            for key, buffer in live.items()
            if (copy := self._copies.get(key)) is not None
            and (copy.shape, copy.dtype, copy.device) == (buffer.shape, buffer.dtype, buffer.device)
        ]
        return [live[key] for key in keys], [self._copies[key] for key in keys]

    def save(self) -> None:
        self._lazy = [module for module in self._lazy if _is_lazy(module)]
        live = self._live()
        buffers, copies = self._pairs(live)
        if len(buffers) < len(live):
            self._copies = {key: buffer.detach().clone() for key, buffer in live.items()}
        elif buffers:
            with torch.no_grad():  # BatchNorm's integer counters would make a GPU copy all of them one by one
                for targets, sources in zip(by_device_and_dtype(copies), by_device_and_dtype(buffers), strict=True):
                    torch._foreach_copy_(targets, sources)

    @torch.no_grad()
    def restore(self, only_nonfinite: bool = False) -> None:
        for buffer, copy in zip(*self._pairs(self._live()), strict=True):
            if is_writable(buffer):
                buffer.copy_(buffer.where(buffer.isfinite(), copy) if only_nonfinite else copy)
        for module in self._lazy:
            if not _is_lazy(module) and not (only_nonfinite and all(b.isfinite().all() for b in module.buffers())):
                module.reset_running_stats()


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.buffers(recurse=False)))
