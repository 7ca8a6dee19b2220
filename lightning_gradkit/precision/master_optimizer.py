"""Makes a user's optimizer work on the masters, wherever it is called from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Adagrad, Optimizer

from ..core.compat import has_step_hooks
from ..core.optimizers import parameters_of
from ..engine.framework import pl
from . import compat
from .master_store import MasterStore
from .masters import STORE_ATTRIBUTE, own_masters
from .merge import HALF

# Methods beside ``step`` that move the weights, and whether they read the gradients.
_MOVING_METHODS = {
    "eval": False,  # schedule-free optimizers switch between two points
    "train": False,
    "first_step": True,  # sharpness-aware ones climb and return
    "second_step": True,
    "sync_lookahead": False,
    "backup_and_load_cache": False,
    "clear_and_load_backup": False,
}


class MasterOptimizer:
    """Ties one optimizer to the store for the length of a ``fit``."""

    def __init__(self, optimizer: Optimizer, store: MasterStore) -> None:
        if getattr(optimizer, "parameters_as_bucket_view", False):
            raise ValueError(
                "With parameters_as_bucket_view=True, ZeroRedundancyOptimizer would not send the master "
                "weights to the other ranks. Set it to False."
            )
        self.optimizer = optimizer
        self.store = store
        self._seen: set[Tensor] = set()
        self._direct_depth = 0
        self._adopt_new_parameters()
        setattr(optimizer, STORE_ATTRIBUTE, store)
        self._load = optimizer.load_state_dict
        self._had_own_load = "load_state_dict" in vars(optimizer)
        optimizer.load_state_dict = self._load_in_fp32  # type: ignore[method-assign]
        self._redirect_moving_methods()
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

    def _redirect_moving_methods(self) -> None:
        """For good, as the model stays in half precision: people also call ``eval()`` after ``fit``."""
        for name, reads_gradients in _MOVING_METHODS.items():
            method = getattr(self.optimizer, name, None)
            if callable(method):
                original = method.original if isinstance(method, _OnMasters) else method
                setattr(self.optimizer, name, _OnMasters(self, original, reads_gradients))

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


class _OnMasters:
    """Stands in for one of an optimizer's methods, and runs it on the masters."""

    def __init__(self, tied: MasterOptimizer, original: Callable[..., Any], reads_gradients: bool) -> None:
        self.tied = tied
        self.original = original
        self.reads_gradients = reads_gradients

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.tied.store.showing_masters:
            return self.original(*args, **kwargs)
        grad_enabled = torch.is_grad_enabled()
        # A master that was moved in inference mode, as in trainer.test, could never be trained again.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
            self.tied.stepping(self.reads_gradients),
        ):
            return self.original(*args, **kwargs)


def redirect_wrappers(module: pl.LightningModule) -> None:
    """What ``self.optimizers()`` returns inherits the optimizer's class, and so would miss the stand-ins."""
    wrappers = module.optimizers()
    for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
        for name in _MOVING_METHODS:
            method = getattr(wrapper.optimizer, name, None)
            if isinstance(method, _OnMasters):
                setattr(wrapper, name, method)
