"""Undoing what a skipped batch did to a model's buffers."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..core.compat import local_shard, write_count
from ..core.host_copy import is_writable
from . import compat

_ALWAYS_COPIED = 4096  # entries. All such buffers share one launch, so telling them apart would gain nothing.
_COMPARE_EVERY = 100  # steps

_Place = tuple[int, str]  # a module's position, and the buffer's name


class _Copy:
    """One buffer's values from before the step.

    A large buffer, such as a mask or a table of positions, is copied again only once it has been written to.
    torch counts the writes, but not those through ``.data`` or by BatchNorm's kernel. So it is also compared after
    the first step and now and then, and if it has changed it is copied on every step from then on.
    """

    def __init__(self, buffer: Tensor) -> None:
        self.values = buffer.detach().clone()
        self.always = buffer.numel() <= _ALWAYS_COPIED
        self.certain = True  # whether the values are known to be those from the start of this step
        self._steps = 0
        self._note(buffer)

    def fits(self, buffer: Tensor) -> bool:
        """False once the buffer has been resized, cast or moved."""
        values = self.values
        return values.shape == buffer.shape and values.dtype == buffer.dtype and values.device == buffer.device

    def start_step(self, buffer: Tensor) -> bool:
        """Return whether the buffer must be copied again."""
        if self.always:
            self.certain = True
            return True
        compares = self._steps % _COMPARE_EVERY == 0
        self._steps += 1
        written = self._source() is not buffer or self._writes != _writes(buffer)
        if written:
            self._note(buffer)
        elif compares:
            self.always = not torch.equal(buffer, self.values)
        self.certain = written or compares
        return written or self.always

    def restore(self, buffer: Tensor, only_nonfinite: bool) -> None:
        if not self.always and self._source() is buffer and self._writes == _writes(buffer):
            if torch.equal(buffer, self.values):
                return
            self.always = True
            only_nonfinite = only_nonfinite or not self.certain  # the copy may be many steps old
        buffer.copy_(buffer.where(buffer.isfinite(), self.values) if only_nonfinite else self.values)

    def _note(self, buffer: Tensor) -> None:
        self._source = weakref.ref(buffer)
        self._writes = _writes(buffer)


def _writes(buffer: Tensor) -> tuple[int, int]:
    """Assigning to ``.data`` is not counted, but changes the address."""
    return write_count(buffer), buffer.data_ptr()


class BufferKeeper:
    """Keeps a copy of the buffers from before a step's first batch. Boolean masks are taken as constant."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [compat.buffer_table(submodule) for submodule in module.modules()]
        self._copies: dict[_Place, _Copy] = {}
        # A lazy BatchNorm has no values to copy before its first batch, but it can start again.
        self._lazy: list[Any] = [each for each in module.modules() if hasattr(each, "reset_running_stats")]

    def _live(self) -> dict[_Place, Tensor]:
        return {
            (position, name): local_shard(buffer)
            for position, table in enumerate(self._tables)
            if table
            for name, buffer in table.items()
            if buffer is not None
            and buffer.dtype != torch.bool
            and buffer.layout is torch.strided
            and not buffer.is_nested
            and not nn.parameter.is_lazy(buffer)
        }

    def save(self) -> None:
        self._lazy = [module for module in self._lazy if _is_lazy(module)]
        copies: dict[_Place, _Copy] = {}
        # By kind, or BatchNorm's integer counters would make a GPU copy all of them one by one.
        outdated: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for place, buffer in self._live().items():
            copy = self._copies.get(place)
            if copy is None or not copy.fits(buffer):
                copy = _Copy(buffer)
            elif copy.start_step(buffer):
                outdated[buffer.device, buffer.dtype].append((copy.values, buffer))
            copies[place] = copy
        self._copies = copies
        for pairs in outdated.values():
            with torch.no_grad():
                torch._foreach_copy_([values for values, _ in pairs], [buffer for _, buffer in pairs])

    @torch.no_grad()
    def restore(self, only_nonfinite: bool = False) -> None:
        for place, buffer in self._live().items():
            copy = self._copies.get(place)
            if copy is not None and copy.fits(buffer) and is_writable(buffer):
                copy.restore(buffer, only_nonfinite)
        for module in self._lazy:
            if not _is_lazy(module) and not (only_nonfinite and all(b.isfinite().all() for b in module.buffers())):
                module.reset_running_stats()


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.buffers(recurse=False)))
