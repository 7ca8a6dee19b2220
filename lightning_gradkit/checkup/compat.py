"""Every access to a private part of torch or Lightning that the checkup makes, each with its reason."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from ..core.requirements import require
from ..engine.framework import pl

# Selective activation checkpointing replays operations by their count, and the other two hold no values.
_COUNTING_MODES = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode", "FakeTensorMode", "ProxyTorchDispatchMode")


def check_requirements(feature: str) -> None:
    require(feature, torch, "_C._are_functorch_transforms_active", "_C._len_torch_dispatch_stack")
    require(feature, torch, "_C._get_dispatch_stack_at", "Tensor._version", "Tensor._post_accumulate_grad_hooks")
    require(feature, torch.overrides, "_get_current_function_mode", "_pop_mode_temporarily")
    require(feature, nn.Module, "_compiled_call_impl")
    require(feature, checkpoint, "_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
    require(feature, torch.compiler.disable(lambda: None), "_torchdynamo_orig_callable", "_torchdynamo_disable")
    optimizer = torch.optim.SGD([torch.empty(0, device="cpu")])
    sequence = torch.optim.lr_scheduler.SequentialLR(optimizer, [torch.optim.lr_scheduler.ConstantLR(optimizer)], [])
    require(feature, sequence, "_schedulers", "_milestones")


def compiled_frames() -> int:
    """A count that rises whenever torch.compile takes on a function anywhere in the process."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return 0
    return utils.counters.get("frames", {}).get("total", 0) + utils.counters.get("stats", {}).get("unique_graphs", 0)


def is_compiled(function: Any) -> bool:
    """torch.compile marks its wrappers, and so does ``torch.compiler.disable``, whose wrappers are eager."""
    while callable(function) and not isinstance(function, nn.Module):
        marks = getattr(function, "__dict__", {})
        if "_torchdynamo_orig_callable" in marks:
            return not marks.get("_torchdynamo_disable", False)
        function = marks.get("replacement") or marks.get("compiled")  # a patch of the kit, and DelayedCompile's
    return False


def may_add_operations() -> bool:
    """False inside vmap, tracing and graph capture, where a look at a tensor would fail or be recorded."""
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return not any(type(mode).__name__ in _COUNTING_MODES for mode in modes)


@contextmanager
def lifted(mode: TorchFunctionMode) -> Iterator[None]:
    """Take a mode off the stack for a while, if it is the innermost."""
    if torch.overrides._get_current_function_mode() is mode:
        with torch.overrides._pop_mode_temporarily():
            yield
    else:
        yield


def edit_count(tensor: Tensor) -> int:
    """How often a tensor was changed in place, which shows edits that a sample of its entries would miss."""
    return tensor._version


def is_updated_in_backward(parameter: Tensor) -> bool:
    """Such a hook steps an optimizer of its own and drops the gradient before any callback runs."""
    return bool(parameter._post_accumulate_grad_hooks)


def has_master_weights(optimizer: Any) -> bool:
    """MasterWeightsPrecision leaves this mark on the optimizers that it serves."""
    return hasattr(optimizer, "_gradkit_masters")


def averages_locally(trainer: pl.Trainer) -> bool:
    """Post-local SGD lets the replicas part on purpose. The strategy shows that only in private."""
    if isinstance(trainer.strategy, pl.strategies.DDPStrategy):
        require("Checkup", trainer.strategy, "_model_averaging_period")
    return getattr(trainer.strategy, "_model_averaging_period", None) is not None


def inner_schedulers(scheduler: Any) -> list[Any]:
    """The parts of a SequentialLR or ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def switch_points(scheduler: Any) -> list[int]:
    """Where a SequentialLR goes on to its next part."""
    return list(getattr(scheduler, "_milestones", ()))
