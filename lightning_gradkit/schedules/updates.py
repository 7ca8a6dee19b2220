"""Whether a step was a real update, in a way on which all ranks agree."""

import torch
import torch.distributed as dist

from ..engine.step import StepRecord


def is_update(step: StepRecord) -> bool:
    """Call it on every rank. ``step.taken`` is False on one whose shard holds only frozen parameters."""
    if step.measured or not step.layout.spread:
        return step.taken
    taken = (~step.skipped).to(torch.int32)
    dist.all_reduce(taken)
    return bool(taken)
