"""Every private part of torch or Lightning that the precision plugins use, each with its reason.

Imports no Lightning, because the scaler works without it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..core.compat import is_dtensor

# GradScaler's two kernels have no public names.
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
update_scale = torch._amp_update_scale_


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy and cast many tensors in one call, which has no public name. Its kernel wants one dtype a side."""
    batches: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        batch = batches[target.dtype, source.dtype]
        batch[0].append(target)
        batch[1].append(source)
    for batch in batches.values():
        torch._foreach_copy_(*batch)


def swap_contents(first: Any, second: Any) -> None:
    """Exchange what two Parameter objects stand for: data, gradient and place in the autograd graph.

    Assigning ``.data`` of another dtype discards the parameter's gradient accumulator, and with it DDP's
    hook: the ranks would stop averaging. ``torch.utils.swap_tensors`` disables the accumulator too, and
    refuses parameters that DDP or torch.compile refer to. Its last step alone does neither.
    """
    torch._C._swap_tensor_impl(first, second)  # type: ignore[attr-defined]
    if is_dtensor(first):
        first._local_tensor, second._local_tensor = second._local_tensor, first._local_tensor
        first._spec, second._spec = second._spec, first._spec


def shard_like(full: Tensor, like: Any) -> Tensor:
    """Distribute ``full`` as the DTensor ``like`` is. Before torch 2.5 the module had a private name."""
    try:
        from torch.distributed.tensor import distribute_tensor
    except ImportError:
        from torch.distributed._tensor import distribute_tensor  # type: ignore[no-redef]
    return distribute_tensor(full.to(like.device), like.device_mesh, like.placements)


def cast_module(module: nn.Module, dtype: torch.dtype) -> None:
    """``to(dtype)`` would also drop the imaginary part of complex parameters and round torchmetrics' sums.

    ``bfloat16()`` spares both, but Lightning does not notice it, and its ``dtype`` property has no setter.
    """
    (module.bfloat16 if dtype is torch.bfloat16 else module.half)()
    for child in module.modules():
        if any(cls.__name__ == "_DeviceDtypeModuleMixin" for cls in type(child).__mro__):
            child._dtype = dtype  # type: ignore[assignment]


def is_fully_sharded(module: nn.Module) -> bool:
    """By name: FSDP2's base class was in a private module before torch 2.6."""
    names = {cls.__name__ for child in module.modules() for cls in type(child).__mro__}
    return bool(names & {"FSDPModule", "FullyShardedDataParallel"})


def runs_local_sgd(strategy: Any) -> bool:
    """Whether DDP runs post-local SGD, whose gradients differ by rank. Lightning keeps that to itself."""
    return getattr(strategy, "_model_averager", None) is not None


def run_step_hooks(plugin: Any, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """``on_before_optimizer_step``, then the Trainer's clipping, as all of Lightning's plugins run them."""
    plugin._after_closure(module, optimizer)
