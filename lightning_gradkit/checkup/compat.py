"""Every access to a private part of torch, torchmetrics or Lightning that the checkup makes, each with its reason."""

import sys
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, checkpoint

from ..core.requirements import require

# Selective activation checkpointing replays operations by their count, and the other two hold no values.
_COUNTING_MODES = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode", "FakeTensorMode", "ProxyTorchDispatchMode")


def check_requirements(feature: str) -> None:
    """Those of the tracer. A name that only one check needs raises in that check."""
    require(feature, torch, "_C._are_functorch_transforms_active", "overrides._get_current_function_mode")
    require(feature, _python_dispatch, "_get_current_dispatch_mode_stack")
    require(feature, checkpoint, "_CachingTorchDispatchMode")
    require(feature, torch.compiler.disable(lambda: None), "_torchdynamo_orig_callable", "_torchdynamo_disable")


def compiled_frames() -> int:
    """A count that rises whenever torch.compile takes on a function anywhere in the process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters.get("frames", {}).get("total", 0) + counters.get("stats", {}).get("unique_graphs", 0)


def is_compiled(function: Any) -> bool:
    """torch.compile marks its wrappers, and so does ``torch.compiler.disable``, whose wrappers are eager."""
    while callable(function) and not isinstance(function, nn.Module):
        marks = getattr(function, "__dict__", {})
        if "_torchdynamo_orig_callable" in marks:
            return not marks.get("_torchdynamo_disable", False)
        # A patch of the kit holds its replacement, and DelayedCompile's is a partial over the compiled function.
        function = next(iter(function.args), None) if isinstance(function, partial) else marks.get("replacement")
    return False


def may_add_operations() -> bool:
    """False inside vmap, tracing and graph capture, where a look at a tensor would fail or be recorded."""
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return not any(type(mode).__name__ in _COUNTING_MODES for mode in modes)


def current_mode() -> TorchFunctionMode | None:
    return torch.overrides._get_current_function_mode()


def has_backward_hooks(module: nn.Module) -> bool:
    """Such a hook, as Opacus has, would take a second backward pass for a real one."""
    return bool(module._backward_hooks)


def saves_with_hooks() -> bool:
    """As activation checkpointing does, which a second backward pass would have run the user's layers again."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def has_only_builtin_nodes(node: Any) -> bool:
    """Another function may communicate, or use up what it has saved, so it must not run twice."""
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
            return False
        parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= parents
        waiting += parents
    return True


def saved_buffers(root: nn.Module) -> set[int]:
    """The ids of the buffers that a checkpoint holds. ``state_dict()`` would be a collective under FSDP."""
    tables = [(module.named_buffers(recurse=False), module._non_persistent_buffers_set) for module in root.modules()]
    return {id(buffer) for buffers, unsaved in tables for name, buffer in buffers if name not in unsaved}


def latest_value(metric: Any) -> Any:
    """What a torchmetric returned for the latest batch."""
    return getattr(metric, "_forward_cache", None)


def sequence_of(scheduler: Any) -> tuple[list[Any], list[int]]:
    """The parts of a SequentialLR or ChainedScheduler, and where the former goes on to its next part."""
    if isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR):
        return list(scheduler._schedulers), list(scheduler._milestones)
    return list(getattr(scheduler, "_schedulers", ())), []
