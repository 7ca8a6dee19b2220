"""What the tests need that differs between the supported releases of torch and Lightning."""

from contextlib import nullcontext
from importlib import import_module

import torch._functorch.config
from lightning_utilities.core.imports import RequirementCache

_FSDP_NEEDS_CUDA = not RequirementCache("torch>=2.6")
if _FSDP_NEEDS_CUDA:
    from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor
else:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

__all__ = ["DTensor", "MixedPrecisionPolicy", "Replicate", "Shard", "distribute_tensor", "fully_shard"]

# For `fit`, which takes the argument from Lightning 2.6 on.
WEIGHTS_ONLY = {"weights_only": True} if RequirementCache("lightning>=2.6") else {}
# After a checkpoint from `on_train_batch_end`, Lightning 2.4 repeats that batch's index and the loggers' step.
LIGHTNING_REPEATS_A_BATCH = not RequirementCache("lightning>=2.5")
# Whether compiled backwards overwrite saved tensors, before any test has run.
DONATES_BUFFERS = getattr(torch._functorch.config, "donated_buffer", None)


def donates_buffers():
    return getattr(torch._functorch.config, "donated_buffer", None)


class _Idle:
    """A stream or an event with nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Idle


def let_fsdp_run_on_cpu():
    """In a rank. Older FSDP takes CUDA streams and NCCL's average for granted; the rest of it runs as it is."""
    if _FSDP_NEEDS_CUDA:
        for device in (torch.cuda, torch.cpu):
            device.Stream = device.Event = device.current_stream = _Idle
            device.stream = nullcontext
        collectives = import_module("torch.distributed._composable.fsdp._fsdp_collectives")
        factors = collectives._get_gradient_divide_factors  # for fp16 it sums and divides by itself
        collectives._get_gradient_divide_factors = lambda shards, replicas, _: factors(shards, replicas, torch.float16)
