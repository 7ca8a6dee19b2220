"""The fp32 copies of half-precision parameters, and the swap that shows them to an optimizer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import compress

import torch
from torch import Tensor, nn

from ..core.compat import is_dtensor, local_shard
from . import compat
from .merge import HALF, merge_all_


class MasterStore:
    """Pairs each parameter with a twin. The twin holds the master, except while the two are swapped.

    The half-precision values are the truth about the model: a master only adds the digits that they lack.
    """

    trained: frozenset[Tensor] = frozenset()  # the parameters that have had a gradient in a step

    def __init__(self) -> None:
        self._twins: dict[Tensor, Tensor] = {}
        self._swapped: list[Tensor] = []
        self._is_swapped: set[Tensor] = set()
        self._had_gradient: list[bool] = []
        self._outer_dtype: torch.dtype | None = None

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._twins

    @property
    def showing_masters(self) -> bool:
        return self._outer_dtype is not None

    def master(self, parameter: Tensor) -> Tensor:
        return parameter if parameter in self._is_swapped else self._twins[parameter]

    def half(self, parameter: Tensor) -> Tensor:
        return self._twins[parameter] if parameter in self._is_swapped else parameter

    def is_current(self, parameter: Tensor) -> bool:
        """False once a parameter has been resized or cast back to fp32."""
        half = self.half(parameter)
        return half.dtype in HALF and half.shape == self.master(parameter).shape

    def put(self, parameter: Tensor, values: Tensor) -> None:
        """Make a copy of ``values`` the parameter's master."""
        self._twins[parameter] = nn.Parameter(values.detach().to(torch.float32, copy=True))

    def keep_only(self, parameters: Iterable[Tensor]) -> None:
        self._twins = {parameter: self._twins[parameter] for parameter in parameters if parameter in self._twins}
        self.trained = frozenset(parameter for parameter in self.trained if parameter in self._twins)

    def move(self, parameter: Tensor, device: torch.device) -> None:
        if (twin := self._twins[parameter]).device != device:
            self._twins[parameter] = nn.Parameter(twin.detach().to(device))

    def move_to_host(self) -> None:
        for parameter in self._twins:
            self.move(parameter, torch.device("cpu"))

    def prepare(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Return the half-precision ones among these parameters, each with a master beside it."""
        found = list(dict.fromkeys(parameter for parameter in parameters if parameter.dtype in HALF))
        for parameter in found:
            twin = self._twins.get(parameter)
            if twin is None or twin.shape != parameter.shape:
                self.put(parameter, parameter)
            elif twin.device != parameter.device:
                self.move(parameter, parameter.device)
        return found

    @torch.no_grad()
    def take_in_edits(self, parameters: Iterable[Tensor]) -> None:
        """Follow changes made to the parameters between steps, such as a clamp or ``load_state_dict``.

        Only the values can tell: an edit through ``.data`` leaves no other trace.
        """
        unswapped = (parameter for parameter in parameters if parameter not in self._is_swapped)
        merge_all_((local_shard(self._twins[parameter]), local_shard(parameter)) for parameter in unswapped)

    @torch.no_grad()
    def copy_to_parameters(self, parameters: Iterable[Tensor]) -> None:
        known = [parameter for parameter in parameters if parameter in self._twins]
        halves = [self.half(parameter) for parameter in known]
        # Through .data, or a frozen parameter would count as written on every step.
        targets = [local_shard(half if half.requires_grad else half.data) for half in halves]
        compat.copy_all(targets, [local_shard(self.master(parameter)) for parameter in known])

    def swap_in(self, parameters: Iterable[Tensor], with_gradients: bool, with_edits: bool = True) -> None:
        """Make the Parameter objects show their masters, and fp32 copies of their gradients."""
        found = self.prepare(parameters)
        if with_edits:
            self.take_in_edits(found)
        gradients = _widen([parameter.grad if with_gradients else None for parameter in found])
        self._outer_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # manual optimization steps inside the forward context
        for parameter, gradient in zip(found, gradients, strict=True):
            twin = self._twins[parameter]
            twin.requires_grad = parameter.requires_grad
            twin.grad = gradient
            compat.swap_contents(parameter, twin)
            self._swapped.append(parameter)
            self._had_gradient.append(gradient is not None)
        self._is_swapped = set(found)
        if len(self.trained) < len(self._twins):
            self.trained = self.trained.union(compress(found, self._had_gradient))

    def swap_out(self, copy: bool) -> None:
        """Undo ``swap_in``. A gradient that was dropped meanwhile stays dropped."""
        swapped = self._swapped
        had_gradient = self._had_gradient
        self._swapped = []
        self._had_gradient = []
        self._is_swapped = set()
        if self._outer_dtype is not None:
            torch.set_default_dtype(self._outer_dtype)
            self._outer_dtype = None
        for parameter, had in zip(swapped, had_gradient, strict=True):
            twin = self._twins[parameter]
            compat.swap_contents(parameter, twin)
            if had and twin.grad is None:
                parameter.grad = None
            parameter.requires_grad = twin.requires_grad
            twin.grad = None
        if copy:
            self.copy_to_parameters(swapped)

    @contextmanager
    def shown(self, parameters: Iterable[Tensor], *, with_gradients: bool, stepping: bool) -> Iterator[None]:
        """Unless ``stepping``, neither side's values change: they may be half-way through a restore."""
        if self.showing_masters:
            raise RuntimeError(
                "MasterWeightsPrecision cannot start one optimizer step inside another. Step them in turn."
            )
        try:
            self.swap_in(parameters, with_gradients, with_edits=stepping)
            yield
        except BaseException:
            with suppress(RuntimeError):  # a device that has failed would hide the first error behind another
                self.swap_out(copy=stepping)
            raise
        self.swap_out(copy=stepping)


@torch.no_grad()
def _widen(gradients: list[Tensor | None]) -> list[Tensor | None]:
    result = list(gradients)
    targets = []
    sources = []
    for position, gradient in enumerate(gradients):
        if gradient is None:
            continue
        if gradient.layout is torch.strided and not is_dtensor(gradient):
            wide = torch.empty_like(gradient, dtype=torch.float32)
            result[position] = wide
            targets.append(wide)
            sources.append(gradient)
        else:
            result[position] = gradient.to(torch.float32, copy=True)
    compat.copy_all(targets, sources)
    return result
