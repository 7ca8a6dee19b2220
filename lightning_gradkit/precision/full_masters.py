"""The default mode: an fp32 copy of each parameter, which its ``Parameter`` object shows to the optimizer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Adagrad, Optimizer

from ..core.compat import has_step_hooks, local_shard
from ..core.optimizers import parameters_of
from ..engine.patches import shadow, wrap
from . import compat
from .accumulation import Accumulator
from .digits import HALF, cast_all, chunks, merge_, merge_all_, rounds_to

STORE_ATTRIBUTE = "_gradkit_masters"  # on each optimizer that MasterWeightsPrecision has served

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


class MasterStore:
    """Pairs each parameter with a twin. The twin holds the master, except while the two are swapped.

    The half-precision values are the truth about the model: a master only adds the digits that they lack.
    """

    trained: frozenset[Tensor] = frozenset()  # the parameters that have had a gradient in a step
    may_wait = False  # the host waits for the device in each step anyway
    keeps_half_gradients = False  # during a step, beside their fp32 copies

    def __init__(self) -> None:
        self.accumulator = Accumulator()
        self._twins: dict[Tensor, Tensor] = {}
        self._swapped: dict[Tensor, bool] = {}  # each with whether it had a gradient then
        self._outer_dtype: torch.dtype | None = None  # torch's default dtype before the swap

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "accumulator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is inside no step, though its parameters may still be swapped."""
        vars(self).update(state, accumulator=Accumulator(), _outer_dtype=None)
        if isinstance(self._swapped, list):  # in older pickles
            self._swapped = dict(zip(self._swapped, state["_had_gradient"], strict=True))

    def __contains__(self, parameter: Tensor) -> bool:
        """False once a parameter has been resized."""
        return parameter in self._twins and self._twins[parameter].shape == parameter.shape

    @property
    def showing_masters(self) -> bool:
        return self._outer_dtype is not None

    def is_current(self, parameter: Tensor) -> bool:
        """False also once it has been cast back to fp32."""
        return parameter in self and (parameter.dtype in HALF or parameter in self._swapped)

    def hidden(self, parameter: Tensor) -> Tensor:
        """The live tensor with the digits that the half-precision values lack."""
        return parameter if parameter in self._swapped else self._twins[parameter]

    def master(self, parameter: Tensor, on_host: bool = False) -> Tensor:
        master = self.hidden(parameter).detach()
        return master.cpu() if on_host else master

    def pick_masters(self, parameters: list[Tensor], pick: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return [pick(self.hidden(parameter)).to(parameter.device) for parameter in parameters]

    def edited_master(self, parameter: Tensor) -> Tensor:
        """A copy with the edits since the last step."""
        return merge_(self.master(parameter).clone(), parameter)

    def widest(self, tensor: Tensor) -> Tensor:
        """Its master if that still rounds to it, as after ``model.float()``, and else its own values."""
        if tensor in self:
            master = self.master(tensor).to(tensor.device)
            if rounds_to(local_shard(master), local_shard(tensor)).all():
                return master
        return tensor if is_lazy(tensor) else tensor.data

    def put(self, parameter: Tensor, values: Tensor) -> None:
        """Make a copy of ``values``, which round to the parameter, its master."""
        self._twins[parameter] = nn.Parameter(values.detach().to(torch.float32, copy=True))

    def load(self, parameter: Tensor, values: Tensor) -> None:
        """Write this rank's part of a master in place."""
        local_shard(self.hidden(parameter).detach()).copy_(values)

    def keep_only(self, parameters: Iterable[Tensor]) -> None:
        self._twins = {parameter: self._twins[parameter] for parameter in parameters if parameter in self._twins}
        self.trained = frozenset(parameter for parameter in self.trained if parameter in self._twins)

    def note_trained(self, parameters: Iterable[Tensor]) -> None:
        if len(self.trained) < len(self._twins):
            self.trained = self.trained.union(parameters)

    def move(self, parameter: Tensor, device: torch.device) -> None:
        if (twin := self._twins[parameter]).device != device:
            self._twins[parameter] = nn.Parameter(twin.detach().to(device), twin.requires_grad)

    def move_to_host(self) -> None:
        for parameter in self._twins:
            self.move(parameter, torch.device("cpu"))

    def prepare(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Return the half-precision ones among these parameters, each with a master beside it."""
        found = list(dict.fromkeys(p for p in parameters if p.dtype in HALF and not is_lazy(p)))
        for parameter in found:
            if parameter in self:
                self.move(parameter, parameter.device)
            else:
                self.put(parameter, parameter)
        return found

    def take_in_edits(self, parameters: Iterable[Tensor]) -> None:
        """Follow changes made to the parameters between steps, such as a clamp or ``load_state_dict``."""
        merge_all_({p: self._twins[p] for p in parameters}, self.may_wait)

    @torch.no_grad()
    def copy_to_parameters(self, parameters: Iterable[Tensor]) -> None:
        known = [parameter for parameter in parameters if parameter in self._twins]
        halves = {p: self._twins[p] if p in self._swapped else p for p in known}
        # Through .data, or a frozen or unused parameter would count as written on every step.
        targets = [
            local_shard(half if p in self.trained and p.requires_grad else half.data) for p, half in halves.items()
        ]
        compat.copy_all(targets, [local_shard(self.hidden(parameter)) for parameter in halves])

    def swap_in(self, parameters: list[Tensor], with_gradients: bool) -> None:
        """Make these Parameter objects, from ``prepare``, show their masters, and their gradients in fp32."""
        gradients: dict[Tensor, Tensor] = {}
        for chunk in chunks(parameters) if with_gradients else ():
            gradients.update(self.accumulator.take(chunk, self.keeps_half_gradients))
        self._outer_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # manual optimization steps inside the forward context
        for parameter in parameters:
            twin = self._twins[parameter]
            twin.requires_grad = parameter.requires_grad
            twin.grad = gradients.get(parameter)
            compat.swap_contents(parameter, twin)
            self._swapped[parameter] = parameter in gradients
        self.note_trained(gradients)

    @torch.no_grad()
    def swap_out(self, copy: bool) -> None:
        """Undo ``swap_in``. A gradient that was dropped meanwhile stays dropped."""
        swapped = self._swapped
        self._swapped = {}
        if self._outer_dtype is not None:
            torch.set_default_dtype(self._outer_dtype)
            self._outer_dtype = None
        wide: dict[Tensor, Any] = {}
        for parameter, had_gradient in swapped.items():
            twin = self._twins[parameter]
            compat.swap_contents(parameter, twin)
            if had_gradient and twin.grad is None:
                parameter.grad = None
            elif had_gradient and parameter.grad is None:
                wide[parameter] = twin.grad
            parameter.requires_grad = twin.requires_grad
            twin.grad = None
        if copy:
            self.copy_to_parameters(swapped)
        for chunk in chunks(list(wide)):
            for parameter, gradient in zip(chunk, cast_all([wide.pop(p) for p in chunk], chunk[0].dtype), strict=True):
                parameter.grad = gradient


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
        self._direct_depth = 0  # of a step on the bare optimizer, whose class may call its parent's
        self._load = optimizer.load_state_dict
        self._undo = ExitStack()
        self._prepare()
        setattr(optimizer, STORE_ATTRIBUTE, store)
        shadow(self._undo, optimizer, "load_state_dict", self._load_in_fp32)
        self._redirect_step()
        for name, reads_gradients in _MOVING_METHODS.items():  # for good: people also call eval() after the fit
            if callable(method := getattr(optimizer, name, None)):
                original = method.original if isinstance(method, _OnMasters) else method
                setattr(optimizer, name, _OnMasters(self, original, reads_gradients))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_undo": ExitStack()}

    def release(self) -> None:
        self._undo.close()

    @property
    def drives_the_closure(self) -> bool:
        """Whether ``step`` might move the weights before a closure call, or make several, as SAM does."""
        return isinstance(self.optimizer, LBFGS) or not type(self.optimizer).step.__module__.startswith("torch.optim")

    @contextmanager
    def stepping(self, with_gradients: bool = True) -> Iterator[None]:
        """Inside it, the optimizer's parameters show their masters."""
        if self.store.showing_masters:
            raise RuntimeError(
                "MasterWeightsPrecision cannot start one optimizer step inside another. Step them in turn."
            )
        try:
            self._show(with_gradients)
            yield
        except BaseException:
            with suppress(RuntimeError):  # a device that has failed would hide the first error behind another
                self._hide()
            raise
        self._hide()

    def in_half(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap a closure that ``step`` calls, so that it runs the half-precision model."""

        def run() -> Any:
            self._hide()
            loss = closure()
            self._show()
            return loss

        return run

    @torch.compiler.disable  # manual optimization steps inside a compiled training_step
    def _show(self, with_gradients: bool = True) -> None:
        self.store.swap_in(self._prepare(), with_gradients)
        copy_own_masters(self.optimizer, to_parameters=False)

    @torch.compiler.disable
    def _hide(self) -> None:
        if self.store.showing_masters:  # not after a closure has raised
            copy_own_masters(self.optimizer, to_parameters=True)
        self.store.swap_out(copy=True)

    @torch.no_grad()
    def _prepare(self) -> list[Tensor]:
        """Return the half-precision parameters, with their masters up to date and their state in fp32."""
        parameters = self.store.prepare(parameters_of(self.optimizer))
        self.store.take_in_edits(parameters)
        for parameter in parameters:
            if parameter not in self._seen:
                self._seen.add(parameter)
                self._widen_first_state(parameter)
        return parameters

    def _widen_first_state(self, parameter: Tensor) -> None:
        """A constructor or ``add_param_group`` may have made it from the half-precision values."""
        state = self.optimizer.state.get(parameter, {})
        for key, value in state.items():
            if not isinstance(value, Tensor) or value.dtype not in HALF:
                continue
            state[key] = value.float()
            if isinstance(self.optimizer, Adagrad) and key == "sum" and not state["step"]:
                state[key].fill_(self.optimizer.defaults["initial_accumulator_value"])
            elif type(value) is Tensor and value.device == parameter.device and torch.equal(value, parameter):
                state[key].copy_(self.store.master(parameter).where(value != 0, 0))  # a copy of the weights

    def _load_in_fp32(self, *args: Any, **kwargs: Any) -> Any:
        """``load_state_dict`` casts the state to its parameter's dtype.

        Neither the masters nor the parameters take the other's values here: they may be half-way through a restore.
        """
        with ExitStack() as undo:
            if not self.store.showing_masters:
                undo.callback(self.store.swap_out, copy=False)
                self.store.swap_in(self.store.prepare(parameters_of(self.optimizer)), with_gradients=False)
            return self._load(*args, **kwargs)

    def _redirect_step(self) -> None:
        """A ``step`` on the bare optimizer bypasses the plugin. torch's checkpoint code makes one too."""
        if has_step_hooks(self.optimizer):  # unlike a patch, they also reach whoever has taken ``step`` already
            self._undo.enter_context(self.optimizer.register_step_pre_hook(self._before_direct_step))
            self._undo.enter_context(self.optimizer.register_step_post_hook(self._after_direct_step))
        else:
            wrap(self._undo, self.optimizer, "step", self._step)

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.store.showing_masters:
            return original(*args, **kwargs)
        args, kwargs = self._with_closure_in_half(args, kwargs)
        with self.stepping():
            return original(*args, **kwargs)

    def _with_closure_in_half(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self.in_half(kwargs["closure"])}
        if args and callable(args[0]) and not isinstance(args[0], nn.Module):
            return (self.in_half(args[0]), *args[1:]), kwargs
        return args, kwargs

    def _before_direct_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        if self.store.showing_masters:
            self._direct_depth += bool(self._direct_depth)
            return args, kwargs
        self._show()
        self._direct_depth = 1
        given, kwargs = self._with_closure_in_half(args[1:], kwargs)
        return (args[0], *given), kwargs

    def _after_direct_step(self, *_: Any) -> None:
        if self._direct_depth == 1:
            self._hide()
        self._direct_depth = max(0, self._direct_depth - 1)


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


def redirect_wrappers(module: Any) -> None:
    """What ``self.optimizers()`` returns inherits the optimizer's class, and so would miss the stand-ins."""
    wrappers = module.optimizers()
    for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
        for name in _MOVING_METHODS:
            method = getattr(wrapper.optimizer, name, None)
            if isinstance(method, _OnMasters):
                setattr(wrapper, name, method)


@torch.no_grad()
def copy_own_masters(optimizer: Optimizer, *, to_parameters: bool) -> None:
    """Copy to or from the masters of an optimizer that keeps its own, as Apex's FusedAdam does.

    Under the plugin they are overwritten before each step: they were taken after the cast, and are in no checkpoint.
    """
    if not getattr(optimizer, "master_weights", False):
        return
    # Some build their masters in the first step, and none builds them for a group added later.
    groups = zip(optimizer.param_groups, getattr(optimizer, "param_groups_master", None) or (), strict=False)
    pairs = [pair for group, own in groups for pair in zip(group["params"], own["params"], strict=True)]
    parameters = [local_shard(parameter) for parameter, master in pairs if master is not None]
    masters = [local_shard(master) for _, master in pairs if master is not None]
    if to_parameters:
        compat.copy_all(parameters, masters)
    else:
        compat.copy_all(masters, parameters)
