"""How a Trainer's strategy spreads the optimizers' parameters over the ranks."""

from collections.abc import Sequence

from torch import Tensor

from ..core.compat import fsdp1_hides_parameters, fsdp1_shard_counts, is_dtensor
from ..core.names import matches, without_wrappers
from ..core.sharding import Layout
from . import compat
from .collectives import has_ranks, host_group, on_any_rank
from .framework import pl


class Layouts:
    """The layout of each optimizer or joint group. It is built again when their parameters change."""

    def __init__(self, trainer: pl.Trainer, rank_local: Sequence[str]) -> None:
        self._rank_local = rank_local
        self._known: dict[int, tuple[list[int], Layout]] = {}  # with the identities of the listed parameters
        # DDP never averages the gradients of a parameter that was frozen when it wrapped the model.
        self._frozen = [p for p in trainer.lightning_module.parameters() if not p.requires_grad and _is_ddp(trainer)]
        self._thawed = False

    def of(self, trainer: pl.Trainer, indices: Sequence[int]) -> Layout:
        """As of the latest step."""
        if indices[0] not in self._known:
            listed = _listed(trainer, indices)
            parameters = list({id(parameter): parameter for parameter in listed}.values())
            self._known[indices[0]] = list(map(id, listed)), self._build(trainer, parameters)
        return self._known[indices[0]][1]

    def for_step(self, trainer: pl.Trainer, indices: Sequence[int]) -> Layout:
        """Call it on all ranks. With uneven shards, each thaws a layer when its own epoch begins."""
        known = self._known.get(indices[0])
        has_changed = known is not None and known[0] != list(map(id, _listed(trainer, indices)))
        if self._frozen:
            thaws = not self._thawed and any(parameter.requires_grad for parameter in self._frozen)
            if on_any_rank(trainer, has_changed or thaws):
                self._thawed = True
                self._known = {}
        elif has_changed:
            del self._known[indices[0]]
        return self.of(trainer, indices)

    def _build(self, trainer: pl.Trainer, parameters: list[Tensor]) -> Layout:
        """A collective, except on one process and under plain DDP, where gradients are equal on all ranks."""
        module = trainer.lightning_module
        wrapped = trainer.strategy.model
        assert wrapped is not None
        known = {id(parameter): name for name, parameter in module.named_parameters()}
        raw_names = [known.get(id(parameter), f"unnamed{i}") for i, parameter in enumerate(parameters)]
        names = [without_wrappers(name) for name in raw_names]
        device = trainer.strategy.root_device
        if not has_ranks(trainer):
            return Layout(parameters, names, device)
        ignored = set(getattr(wrapped, "parameters_to_ignore", ())) - {name for name, _ in module.named_buffers()}
        averaged = _is_ddp(trainer) and not self._thawed and not compat.runs_local_sgd(trainer)
        replicated = averaged and all(id(parameter) in known for parameter in parameters)
        pairs = zip(names, raw_names, strict=True)
        return Layout(
            parameters,
            names,
            device,
            spread=not replicated or bool(self._rank_local or ignored) or any(map(is_dtensor, module.parameters())),
            rank_local={name for name, raw in pairs if raw in ignored or matches(name, self._rank_local)},
            fsdp1_counts=fsdp1_shard_counts(wrapped),
            host_group=host_group(),
        )


def _listed(trainer: pl.Trainer, indices: Sequence[int]) -> list[Tensor]:
    return [p for index in indices for group in trainer.optimizers[index].param_groups for p in group["params"]]


def _is_ddp(trainer: pl.Trainer) -> bool:
    return has_ranks(trainer) and isinstance(trainer.strategy, pl.strategies.DDPStrategy)


def check_whole_parameters(trainer: pl.Trainer, callback: str) -> None:
    assert trainer.strategy.model is not None
    if fsdp1_hides_parameters(trainer.strategy.model):
        raise ValueError(
            f"{callback} works tensor by tensor, and FSDP has flattened them into one. "
            "Use FSDPStrategy(use_orig_params=True)."
        )
