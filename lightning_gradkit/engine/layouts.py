"""How a Trainer's strategy spreads an optimizer's parameters over the ranks."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..core.compat import fsdp1_hides_parameters, fsdp1_shard_counts, is_dtensor
from ..core.names import matches, without_wrappers
from ..core.optimizers import parameters_of
from ..core.sharding import Layout
from .framework import pl


def has_ranks(trainer: pl.Trainer) -> bool:
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


def _is_ddp(trainer: pl.Trainer) -> bool:
    return has_ranks(trainer) and isinstance(trainer.strategy, pl.strategies.DDPStrategy)


def frozen_under_ddp(trainer: pl.Trainer) -> list[Tensor]:
    """At the start of a fit: the parameters whose gradients DDP will never average."""
    return [p for p in trainer.lightning_module.parameters() if not p.requires_grad] if _is_ddp(trainer) else []


def build_layout(trainer: pl.Trainer, optimizer: Optimizer, rank_local: Sequence[str], thawed: bool) -> Layout:
    """A collective, except on one process and under plain DDP, where gradients are equal on all ranks.

    They are not once a parameter has ``thawed`` that was frozen when DDP wrapped the model.
    """
    module, wrapped = trainer.lightning_module, trainer.strategy.model
    assert wrapped is not None
    known = {id(parameter): name for name, parameter in module.named_parameters()}
    parameters = parameters_of(optimizer)
    raw_names = [known.get(id(parameter), f"unnamed{i}") for i, parameter in enumerate(parameters)]
    names = [without_wrappers(name) for name in raw_names]
    device = trainer.strategy.root_device
    if not has_ranks(trainer):
        return Layout(parameters, names, device)
    ignored = set(getattr(wrapped, "parameters_to_ignore", ())) - {name for name, _ in module.named_buffers()}
    replicated = _is_ddp(trainer) and not thawed and all(id(parameter) in known for parameter in parameters)
    return Layout(
        parameters,
        names,
        device,
        spread=not replicated or bool(rank_local or ignored) or any(map(is_dtensor, module.parameters())),
        rank_local={n for n, raw in zip(names, raw_names, strict=True) if raw in ignored or matches(n, rank_local)},
        fsdp1_counts=fsdp1_shard_counts(wrapped),
    )


def check_whole_parameters(trainer: pl.Trainer, callback: str) -> None:
    assert trainer.strategy.model is not None
    if fsdp1_hides_parameters(trainer.strategy.model):
        raise ValueError(
            f"{callback} works tensor by tensor, and FSDP has flattened them into one. "
            "Use FSDPStrategy(use_orig_params=True)."
        )
