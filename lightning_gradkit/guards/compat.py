"""The private parts of Lightning that running a batch again needs, each with its reason."""

from collections import OrderedDict
from typing import Any

from ..core.requirements import require
from ..engine.framework import pl


def require_replay(feature: str, trainer: pl.Trainer) -> None:
    """These are first used when a step goes wrong, which may be days into a run."""
    require(
        feature,
        trainer.fit_loop.epoch_loop,
        "_build_kwargs",
        "automatic_optimization.optim_progress.optimizer.step.total.completed",
        "manual_optimization.optim_step_progress.total.completed",
    )


def step_arguments(trainer: pl.Trainer, batch: Any, batch_idx: int) -> list[Any]:
    """What ``training_step`` is called with. Only the loop knows whether it takes the index."""
    return list(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, batch_idx).values())


def global_step_counter(trainer: pl.Trainer) -> Any:
    """Its ``completed`` is ``trainer.global_step``, which has no setter."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer.step.total
    return loop.manual_optimization.optim_step_progress.total
