"""Which parameters each optimizer updates, and how the Trainer's strategy spreads them over the ranks."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.compat import fsdp1_hides_parameters, fsdp1_shard_counts, is_dtensor, is_fsdp1_parameter
from ..core.names import check_patterns, matches, without_wrappers
from ..core.optimizers import inner_optimizers, parameters_of
from ..core.sharding import Layout
from . import compat
from .collectives import has_ranks, host_group, on_any_rank, value_of_rank
from .framework import pl
from .step import StepRecord

if TYPE_CHECKING:
    from .gradient_callback import GradientCallback


@dataclass
class _Known:
    indices: list[int]  # of the optimizer, or of its joint group
    listed: list[int]  # the identities of the listed parameters, by which a change shows
    layout: Layout
    is_shared: bool  # all ranks step this optimizer together
    is_outdated: bool = False  # it is built again at its next step, as only there a collective is safe


class Layouts:
    """The layout of each optimizer or joint group. It is built again when their parameters change."""

    def __init__(self, trainer: pl.Trainer, members: Sequence["GradientCallback"], joined: list[int]) -> None:
        self._trainer = trainer
        self._joined = joined
        self._rank_local = [pattern for member in members for pattern in member.rank_local]
        self._only_watched = all(member.kit_optional for member in members)
        self._known: dict[int, _Known] = {}
        self._adopted: dict[int, list[Tensor]] = {}  # by the optimizer's id
        self._thaw = _Thaw(trainer)
        # Names are taken now: after a validation, FSDP2 shows other parameter objects than the optimizer's.
        names = [name for index in range(len(trainer.optimizers)) for name in self.of(index).names]
        check_patterns("rank_local", self._rank_local, names)

    def of(self, index: int) -> Layout:
        """As of the latest step."""
        return self._entry(index).layout

    def new_step(self, index: int) -> StepRecord:
        """With the layout as it is now."""
        known = self._entry(index)
        has_changed = known.is_outdated or known.listed != self._listed(known.indices)
        if known.is_shared and self._thaw.has_begun:
            if not self._thaw.is_everywhere:
                has_changed |= self._thaw.poll()
            if self._thaw.is_everywhere:  # with uneven shards, each rank adds a group when its own epoch begins
                has_changed = on_any_rank(self._trainer, has_changed or not known.layout.spread)
        if has_changed:
            del self._known[known.indices[0]]
            known = self._entry(index)
        return StepRecord(self._trainer, known.indices, known.layout, known.is_shared)

    def note_backward(self) -> None:
        if self._thaw.frozen and self._thaw.note_backward():
            for known in self._known.values():
                known.is_outdated = not known.layout.spread

    def updated_by(self, optimizer: Optimizer) -> list[Tensor]:
        """Those that it lists, those of the optimizers inside it, and those that it was seen to update."""
        trainer = self._trainer
        unlisted = list(self._adopted.get(id(optimizer), ()))
        # A scaler leaves the gradients of unlisted parameters scaled.
        if compat.active_scaler(trainer) is None and (inner := inner_optimizers(optimizer)):
            own = set(map(id, trainer.lightning_module.parameters()))
            unlisted += [parameter for each in inner for parameter in parameters_of(each) if id(parameter) in own]
        return _distinct([*parameters_of(optimizer), *unlisted])

    def adopt(self, index: int, parameters: Sequence[Tensor]) -> None:
        """From now on these count as the optimizer's. Not for a layout that is spread."""
        self._adopted.setdefault(id(self._trainer.optimizers[index]), []).extend(parameters)
        self._entry(index).is_outdated = True

    def _listed(self, group: Sequence[int]) -> list[int]:
        optimizers = self._trainer.optimizers
        return [id(p) for index in group for each in optimizers[index].param_groups for p in each["params"]]

    def _entry(self, index: int) -> _Known:
        group = self._joined if index in self._joined else [index]
        if group[0] not in self._known:
            optimizers = [self._trainer.optimizers[index] for index in group]
            parameters = _distinct([parameter for each in optimizers for parameter in self.updated_by(each)])
            layout, is_shared = self._build(self._thaw.without_unaveraged(parameters))
            self._known[group[0]] = _Known(group, self._listed(group), layout, is_shared)
        return self._known[group[0]]

    def _build(self, parameters: list[Tensor]) -> tuple[Layout, bool]:
        """A collective only if the gradients differ by rank: not under plain DDP, and not for a private optimizer."""
        trainer = self._trainer
        module = trainer.lightning_module
        wrapped = trainer.strategy.model
        assert wrapped is not None
        known = {id(parameter): name for name, parameter in module.named_parameters()}
        raw_names = [known.get(id(parameter), f"unnamed{i}") for i, parameter in enumerate(parameters)]
        names = [without_wrappers(name) for name in raw_names]
        device = trainer.strategy.root_device
        ignored = set(getattr(wrapped, "parameters_to_ignore", ())) - {name for name, _ in module.named_buffers()}
        shared = {key for key, name in known.items() if not (self._only_watched and name in ignored)}
        is_private = bool(parameters) and not self._rank_local
        is_private &= not any(id(each) in shared or is_dtensor(each) or is_fsdp1_parameter(each) for each in parameters)
        if is_private or not has_ranks(trainer):
            return Layout(parameters, names, device), False
        averaged = _is_ddp(trainer) and not self._thaw.is_everywhere and not compat.runs_local_sgd(trainer)
        replicated = averaged and all(id(each) in known for each in parameters) and ignored.isdisjoint(raw_names)
        replicated &= not self._rank_local and (self._only_watched or not ignored)
        pairs = zip(names, raw_names, strict=True)
        layout = Layout(
            parameters,
            names,
            device,
            spread=not replicated or any(map(is_dtensor, module.parameters())),
            rank_local={name for name, raw in pairs if raw in ignored or matches(name, self._rank_local)},
            fsdp1_counts=fsdp1_shard_counts(wrapped),
            host_group=host_group(),
        )
        return layout, True


class _Thaw:
    """DDP never averages a parameter that was frozen when it wrapped the model, so once that thaws, norms must travel.

    The ranks may thaw it at different steps, and a run that never does should pay nothing. So a rank that has thawed
    notes in the store before which of DDP's exchanges that was, and reads the others' notes until all have one.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self.frozen = [p for p in trainer.lightning_module.parameters() if not p.requires_grad and _is_ddp(trainer)]
        self.has_begun = False  # on this rank
        self.is_everywhere = False
        self._exchanges = 0
        name = value_of_rank(trainer, uuid.uuid4().hex) if self.frozen else ""
        self._keys = [f"gradkit/thaw/{name}/{rank}" for rank in range(trainer.world_size)]

    def note_backward(self) -> bool:
        """Return whether the thaw has just begun."""
        upcoming = self._exchanges + 1
        self._exchanges += not compat.is_accumulating(self._trainer)
        thawed = set() if self.has_begun else {id(parameter) for parameter in self.frozen if parameter.requires_grad}
        if not thawed or thawed.isdisjoint(id(p) for each in self._trainer.optimizers for p in parameters_of(each)):
            return False
        self.has_begun = True
        compat.shared_store().set(self._keys[self._trainer.global_rank], str(upcoming))
        return True

    def poll(self) -> bool:
        """Once the exchange is over, all notes from before it can be seen, so all ranks get the same answer."""
        torch.zeros((), device=self._trainer.strategy.root_device).item()
        store = compat.shared_store()
        self.is_everywhere = store.check(self._keys) and max(map(int, store.multi_get(self._keys))) <= self._exchanges
        return self.is_everywhere

    def without_unaveraged(self, parameters: list[Tensor]) -> list[Tensor]:
        """While only some ranks have thawed, these would give each rank another norm."""
        left_out = set(map(id, self.frozen)) if self.has_begun and not self.is_everywhere else set()
        return [parameter for parameter in parameters if id(parameter) not in left_out]


def _distinct(parameters: list[Tensor]) -> list[Tensor]:
    return list({id(parameter): parameter for parameter in parameters}.values())


def _is_ddp(trainer: pl.Trainer) -> bool:
    return has_ranks(trainer) and isinstance(trainer.strategy, pl.strategies.DDPStrategy)


def check_whole_parameters(trainer: pl.Trainer, callback: str) -> None:
    assert trainer.strategy.model is not None
    if fsdp1_hides_parameters(trainer.strategy.model):
        raise ValueError(
            f"{callback} works tensor by tensor, and FSDP has flattened them into one. "
            "Use FSDPStrategy(use_orig_params=True)."
        )
