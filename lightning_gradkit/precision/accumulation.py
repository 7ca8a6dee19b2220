"""Gradient accumulation in fp32 for half-precision parameters. In bf16, 256 + 1 is 256."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..core.compat import write_count
from . import compat
from .digits import HALF, cast_all, chunks, is_plain, merge_all_

_LARGE_ENTRIES = 2**16

_Marks = dict[Tensor, tuple[weakref.ref, int]]  # by parameter: its gradient, and how often that had been written


class Accumulator:
    """Keeps the fp32 sum behind each ``.grad`` that several backward passes have added to.

    Between the passes ``.grad`` shows the sum, so whoever drops or edits the gradient does that to the sum.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self._used: _Marks = {}  # the gradients that a step has left behind
        self._averaged: _Marks = {}  # those that DDP has made equal on all ranks

    def note_step(self, parameters: Iterable[Tensor]) -> None:
        """Their gradients only wait for ``zero_grad``, and are not worth a sum."""
        self._used.update(_mark(parameters))

    @contextmanager
    def adding(self, parameters: Collection[Tensor], *, lean: bool, averages: bool = False) -> Iterator[None]:
        """Put it round a backward pass.

        Args:
            lean: Hold no half-precision gradient beside its sum. A large one is added as soon as it is there, and
                ``.grad`` is a strided view of the sum if that is possible.
            averages: DDP will average ``.grad``, so what may differ between the ranks must stay in there.
        """
        halves = (p for p in parameters if p.dtype in HALF and p.requires_grad and p.grad is not None)
        pending = [p for p in halves if p.grad.layout is torch.strided and not _is_marked(p, self._used)]  # type: ignore[union-attr]
        if averages:
            pending = [p for p in pending if _is_marked(p, self._averaged)]
        waiting = {*pending, *(p for p in self._sums if p.grad is not None and not p.requires_grad)}
        self._sums = {p: total for p, total in self._sums.items() if p in waiting}
        for chunk in chunks(pending):
            self._sums.update(self.take(chunk))
        large = [p for p in pending if lean and p.numel() >= _LARGE_ENTRIES]
        hooks = [p.register_post_accumulate_grad_hook(lambda parameter: self._add([parameter])) for p in large]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for chunk in chunks(pending):
                self._add(chunk)
                _show({p: self._sums[p] for p in chunk}, lean)
            self._averaged = _mark(parameters) if averages else {}

    def round_off(self) -> None:
        """Go on in half precision, in which the last backward of a step adds to the sums, and DDP averages them."""
        for chunk in chunks([p for p in self._sums if p.grad is not None]):
            _show(self.pop(chunk), lean=False)
        self._sums = {}

    def sums(self, parameters: Iterable[Tensor] | None = None) -> dict[Tensor, Tensor]:
        """Of those that have one, with the edits of their ``.grad``."""
        listed = self._sums if parameters is None else (p for p in parameters if p in self._sums)
        shown = {p: p.grad for p in listed if p.grad is not None and p.grad.shape == self._sums[p].shape}
        merge_all_({shown[p]: self._sums[p] for p in shown if not _is_view_of(shown[p], self._sums[p])})
        return {parameter: self._sums[parameter] for parameter in shown}

    def restore(self, sums: Mapping[Tensor, Tensor]) -> None:
        self._sums = {p: total.to(p.device, torch.float32, copy=True) for p, total in sums.items()}
        for chunk in chunks(self._sums):
            _show({p: self._sums[p] for p in chunk}, lean=False)

    def pop(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        sums = self.sums(parameters)
        for parameter in parameters if self._sums else ():
            self._sums.pop(parameter, None)
        return sums

    @torch.no_grad()
    def take(self, parameters: Sequence[Tensor], keep_halves: bool = False) -> dict[Tensor, Tensor]:
        """The gradients in fp32. They replace the half-precision ones, unless those are to be kept."""
        wide = self.pop(parameters)
        single = {p: p.grad for p in parameters if p.grad is not None and p not in wide}
        wide.update(zip(single, cast_all(list(single.values()), torch.float32), strict=True))
        for parameter in () if keep_halves else wide:
            parameter.grad = None
        return wide

    @torch.no_grad()
    def _add(self, parameters: Sequence[Tensor]) -> None:
        gradients = {p: p.grad for p in parameters if p.grad is not None}
        plain = [p for p, gradient in gradients.items() if is_plain(gradient)]
        addends = [gradients.pop(p) for p in plain]
        if len(addends) > 1:  # the multi-tensor kernel wants one dtype
            addends = cast_all(addends, torch.float32)
        compat.add_all([self._sums[p] for p in plain], addends)
        for parameter, gradient in gradients.items():
            self._sums[parameter].add_(gradient.float())
        for parameter in parameters:
            parameter.grad = None


@torch.no_grad()
def _show(sums: Mapping[Tensor, Tensor], lean: bool) -> None:
    """Make each ``.grad`` its sum in half precision. The parameters are of one dtype."""
    if lean and all(p.dtype is torch.bfloat16 and is_plain(p) for p in sums):
        shown = [_upper_half(total) for total in sums.values()]
    else:
        shown = cast_all(list(sums.values()), next(iter(sums)).dtype) if sums else []
    for parameter, gradient in zip(sums, shown, strict=True):
        parameter.grad = gradient


def _mark(parameters: Iterable[Tensor]) -> _Marks:
    return {p: (weakref.ref(p.grad), write_count(p.grad)) for p in parameters if p.grad is not None}


def _is_marked(parameter: Tensor, marks: _Marks) -> bool:
    """Whether its gradient is the one that was marked, and has not been written since."""
    if parameter not in marks or parameter.grad is None:
        return False
    gradient, writes = marks[parameter]
    return gradient() is parameter.grad and write_count(parameter.grad) == writes  # type: ignore[arg-type]


def _upper_half(total: Tensor) -> Tensor:
    """The bf16 view of a dense fp32 tensor, which cuts the lower digits off."""
    halves = total.as_strided((total.numel(),), (1,)).view(torch.bfloat16)
    return halves.as_strided(total.shape, [2 * stride for stride in total.stride()], 1)


def _is_view_of(gradient: Tensor, total: Tensor) -> bool:
    return is_plain(gradient) and gradient.data_ptr() == total.data_ptr() + gradient.itemsize
