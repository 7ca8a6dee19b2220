"""Every access to a private part of torch that the gradient maths makes, each with its reason."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def is_dtensor(tensor: Tensor) -> bool:
    """DTensor's module is slow to import and has moved between releases, so ask the object."""
    return type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "_local_tensor")


def local_shard(tensor: Any) -> Tensor:
    """This rank's part, sharing its memory. ``to_local()`` goes through autograd and is far slower."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def concatenate_flat(tensors: Sequence[Tensor]) -> Tensor:
    """Flatten and join in one call: a Python ``view`` per tensor would cost more than the copy."""
    return torch._utils._flatten_dense_tensors(tensors)


def multiply_half_(tensors: list[Tensor], factor: Tensor) -> None:
    """The one multi-tensor kernel that multiplies fp16 by an fp32 factor, which fp16 could round to 0."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, factor.new_zeros(1), factor)


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    """FSDP1's shards are plain parameters but for this mark."""
    return getattr(parameter, "_fsdp_flattened", False)


def fsdp1_shard_counts(root: nn.Module) -> dict[int, int]:
    """Into how many shards FSDP1 cuts each parameter, by ``id``. Only its handles know."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    counts: dict[int, int] = {}
    for wrapper in fsdp.FullyShardedDataParallel.fsdp_modules(root) if fsdp else ():
        if (handle := wrapper._handle) is None:
            continue
        flat = handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise NotImplementedError(
                "Gradient norms cannot be right for tensor parallelism inside FullyShardedDataParallel. "
                "Use fully_shard (ModelParallelStrategy) instead."
            )
        shards = handle.world_size if handle.uses_sharded_strategy else 1
        counts.update({id(parameter): shards for parameter in (flat, *(flat._params or ()))})
    return counts
