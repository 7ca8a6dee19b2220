"""The private parts of Lightning and torch that tracing a NaN needs, each with its reason.

If one has gone, the trace says that it could not run, and training goes on.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # documented, but only at this path

from ..engine.framework import pl


def step_counter(trainer: pl.Trainer) -> Any:
    """Its attribute ``completed`` is ``trainer.global_step``, which has no setter."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer.step.total
    return loop.manual_optimization.optim_step_progress.total


def newest_node_number() -> int:
    """That of the autograd node of the operation being dispatched, which is made before the operation runs."""
    return torch.autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    """That of the node whose backward is running. Nothing public leads from there to the forward pass."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
