"""The one private name of torch that the schedules need, with its reason."""

from typing import Any

import torch

from ..core.requirements import require


def has_scheduler(optimizer: Any) -> bool:
    """torch's schedulers leave this mark, also those that ``configure_optimizers`` does not return."""
    scheduled = torch.optim.SGD([torch.empty(0, device="cpu")])
    torch.optim.lr_scheduler.ConstantLR(scheduled)
    require("LRSchedule", scheduled, "step._wrapped_by_lr_sched")
    # The learning-rate finder's scheduler leaves the mark too, but takes its "initial_lr" away again.
    return hasattr(optimizer.step, "_wrapped_by_lr_sched") and any("initial_lr" in g for g in optimizer.param_groups)
