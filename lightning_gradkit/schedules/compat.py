"""Every private access that the schedules make, each with its reason."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..core.requirements import require
from ..engine.framework import pl
from ..engine.patches import wrap


def has_scheduler(optimizer: Any) -> bool:
    """torch's schedulers leave this mark, also those that ``configure_optimizers`` does not return."""
    scheduled = torch.optim.SGD([torch.empty(0, device="cpu")])
    torch.optim.lr_scheduler.ConstantLR(scheduled)
    require("LRSchedule", scheduled, "step._wrapped_by_lr_sched")
    # The learning-rate finder's scheduler leaves the mark too, but takes its "initial_lr" away again.
    return hasattr(optimizer.step, "_wrapped_by_lr_sched") and any("initial_lr" in g for g in optimizer.param_groups)


def hold_step_schedulers(undo: ExitStack, trainer: pl.Trainer, is_held: Callable[[], bool]) -> None:
    """The module's ``lr_scheduler_step`` is no place for it: it is the user's, and a plateau's metric is due first."""
    require("HoldSchedulers", trainer.fit_loop.epoch_loop, "_update_learning_rates")

    def update(original: Callable, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not is_held():
            original(interval=interval, update_plateau_schedulers=update_plateau_schedulers)

    wrap(undo, trainer.fit_loop.epoch_loop, "_update_learning_rates", update)
