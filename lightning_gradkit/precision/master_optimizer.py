"""Makes a user's optimizer work on the masters, wherever it is called from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Adagrad, Optimizer

from ..core.compat import has_step_hooks
from ..core.optimizers import parameters_of
from . import compat
from .master_store import HALF, MasterStore
from .masters import STORE_ATTRIBUTE, own_masters


class MasterOptimizer:
    """Ties one optimizer to the store for the length of a ``fit``."""

    def __init__(self, optimizer: Optimizer, store: MasterStore) -> None:
        if getattr(optimizer, "parameters_as_bucket_view", False):
            raise ValueError(
                "With parameters_as_bucket_view=True, ZeroRedundancyOptimizer would not send the master "
                "weights to the other ranks. Set it to False."
            )
        self.optimizer, self.store = optimizer, store
        self._seen: set[Tensor] = set()
        self._direct_depth = 0
        self._adopt_new_parameters()
        setattr(optimizer, STORE_ATTRIBUTE, store)
        self._load = optimizer.load_state_dict
        self._had_own_load = "load_state_dict" in vars(optimizer)
        optimizer.load_state_dict = self._load_in_fp32  # type: ignore[method-assign]
        self._hooks = []
        if has_step_hooks(optimizer):
            self._hooks.append(optimizer.register_step_pre_hook(self._before_direct_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_direct_step))

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._had_own_load:
            self.optimizer.load_state_dict = self._load  # type: ignore[method-assign]
        else:
            del self.optimizer.load_state_dict

    @property
    def drives_the_closure(self) -> bool:
        """Whether ``step`` might move the weights before a closure call, or make several, as SAM does."""
        return isinstance(self.optimizer, LBFGS) or not type(self.optimizer).step.__module__.startswith("torch.optim")

    @contextmanager
    def stepping(self, with_gradients: bool = True) -> Iterator[None]:
        self._adopt_new_parameters()
        with self.store.shown(parameters_of(self.optimizer), with_gradients=with_gradients, stepping=True):
            self._copy_to_own_masters()
            try:
                yield
            finally:
                self._copy_from_own_masters()

    def in_half(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap a closure that ``step`` calls, so that it runs the half-precision model."""

        def run() -> Any:
            self._copy_from_own_masters()
            self.store.swap_out(copy=True)
            loss = closure()
            self._show()
            return loss

        return run

    def _show(self) -> None:
        self._adopt_new_parameters()
        self.store.swap_in(parameters_of(self.optimizer), with_gradients=True)
        self._copy_to_own_masters()

    def _load_in_fp32(self, *args: Any, **kwargs: Any) -> Any:
        """``load_state_dict`` casts the state to its parameter's dtype."""
        if self.store.showing_masters:
            return self._load(*args, **kwargs)
        with self.store.shown(parameters_of(self.optimizer), with_gradients=False, stepping=False):
            return self._load(*args, **kwargs)

    def _before_direct_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """A ``step`` on the bare optimizer bypasses the plugin. torch's checkpoint code makes one too."""
        if self.store.showing_masters:
            self._direct_depth += bool(self._direct_depth)  # a subclass's step calls its parent's
            return None
        self._show()
        self._direct_depth = 1
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self.in_half(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self.in_half(args[1]), *args[2:])
        return args, kwargs

    def _after_direct_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._direct_depth == 1:
            self._copy_from_own_masters()
            self.store.swap_out(copy=True)
        self._direct_depth = max(0, self._direct_depth - 1)

    @torch.no_grad()
    def _copy_to_own_masters(self) -> None:
        """Masters that the optimizer keeps itself were taken after the cast, and are in no checkpoint."""
        ours, theirs = own_masters(self.optimizer)
        compat.copy_all(theirs, ours)

    @torch.no_grad()
    def _copy_from_own_masters(self) -> None:
        if self.store.showing_masters:
            compat.copy_all(*own_masters(self.optimizer))

    @torch.no_grad()
    def _adopt_new_parameters(self) -> None:
        """Widen the state that a constructor or ``add_param_group`` made from the half-precision values."""
        optimizer = self.optimizer
        new = self.store.prepare(p for p in parameters_of(optimizer) if p not in self._seen)
        self._seen.update(new)
        self.store.take_in_edits(new)
        for parameter in new:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if not isinstance(value, Tensor) or value.dtype not in HALF:
                    continue
                state[key] = value.float()
                if isinstance(optimizer, Adagrad) and key == "sum" and not state["step"]:
                    state[key].fill_(optimizer.defaults["initial_accumulator_value"])
                elif type(value) is Tensor and value.device == parameter.device and torch.equal(value, parameter):
                    state[key].copy_(self.store.master(parameter).where(value != 0, 0))  # a copy of the weights
