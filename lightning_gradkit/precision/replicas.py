"""Whether all ranks are sure to hold the same gradients, so that the scaler needs no collective."""

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..core.compat import is_dtensor
from ..core.optimizers import parameters_of
from ..engine import compat
from ..engine.callback import KitCallback
from ..engine.coordinator import members_of
from ..engine.framework import pl


class Replicas:
    """Decides from the set-up alone, never from the gradients, so that every rank decides alike."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._alone = trainer.world_size == 1
        self._averaged = _averaged_parameters(trainer)
        self._backward_was_averaged = True

    def note_backward(self, trainer: pl.Trainer) -> None:
        """Manual optimization may step after a backward under ``no_sync``."""
        if not trainer.lightning_module.automatic_optimization:
            self._backward_was_averaged = getattr(trainer.model, "require_backward_grad_sync", False)

    def agree(self, optimizers: list[Optimizer]) -> bool:
        if self._alone:
            return True
        if not (self._averaged and self._backward_was_averaged):
            return False
        return all(p in self._averaged for optimizer in optimizers for p in parameters_of(optimizer))


def _averaged_parameters(trainer: pl.Trainer) -> set[Tensor]:
    model = trainer.model
    if (
        not isinstance(model, DistributedDataParallel)
        or model.parameters_to_ignore
        or dist.get_world_size(model.process_group) != trainer.world_size
        or compat.runs_local_sgd(trainer)
        or any(map(is_dtensor, model.parameters()))
        # DDP never averages these, and with uneven shards each rank may thaw them at a step of its own.
        or not all(parameter.requires_grad for parameter in model.parameters())
        or any(getattr(callback, "rank_local", None) for callback in members_of(trainer, KitCallback))
    ):
        return set()
    return set(model.parameters())
