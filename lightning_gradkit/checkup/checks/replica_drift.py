"""Replicas whose weights differ."""

import math
from typing import Any

from ...core.compat import is_dtensor
from ...core.names import matches, short_list, without_wrappers
from ...engine.coordinator import members_of
from ...engine.framework import pl
from ...engine.gradient_callback import GradientCallback
from .. import compat
from ..check import Check, Find
from ..run import Run
from ..samples import Snapshot

_TOLERANCE = 1e-6  # of the sample's norm: different devices may round an update differently


def _piece(parameter: Any) -> tuple[int, ...] | None:
    """Which piece of a DTensor this rank holds. None if no other rank holds the same."""
    mesh = parameter.device_mesh
    if not any(placement.is_replicate() for placement in parameter.placements):
        return None
    places = zip(mesh.get_coordinate(), parameter.placements, strict=True)
    return *(place for place, placement in places if not placement.is_replicate()), int(mesh.mesh.min())


class ReplicaDrift(Check):
    name = "replica_drift"
    shares = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        trainer = run.trainer
        self._frozen_at_first = set(run.parts.parameters) - set(run.parts.trainable())
        self._is_ddp = isinstance(trainer.strategy, pl.strategies.DDPStrategy)
        self._is_ddp &= not isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy)
        ignored = getattr(trainer.strategy.model, "parameters_to_ignore", ())
        self._rank_local = [without_wrappers(name) for name in ignored]
        self._rank_local += [name for member in members_of(trainer, GradientCallback) for name in member.rank_local]
        self.is_done = trainer.world_size == 1 or compat.averages_locally(trainer)

    def share(self) -> dict[tuple[str, Any], tuple[float, float]]:
        """The sum and norm of a sample of each trained parameter. The sample moves on from step to step."""
        pieces = {}
        for name, parameter in self.run.parts.trainable().items():
            piece = _piece(parameter) if is_dtensor(parameter) else () if self._is_ddp else None
            if piece is not None and not matches(name, self._rank_local):
                pieces[name] = piece
        samples = Snapshot({name: self.run.parts.parameters[name] for name in pieces}, self.run.steps).read()
        return {(name, pieces[name]): (float(s.sum()), math.sqrt(s @ s)) for name, s in samples.items()}

    def compare(self, shares: list[Any]) -> None:
        first: dict[tuple[str, Any], tuple[float, float]] = {}
        drifted = {}
        for share in shares:
            for key, (total, norm) in (share or {}).items():
                first_total, first_norm = first.setdefault(key, (total, norm))
                if max(abs(total - first_total), abs(norm - first_norm)) > _TOLERANCE * norm:
                    drifted[key[0]] = True
        thawed = [name for name in drifted if name in self._frozen_at_first and self._is_ddp]
        self.find(thawed, _thawed)
        if drifted and not thawed:  # one cause spreads to all weights, so one finding is enough
            self.is_done = True
            self.find(list(drifted), _drifted)


def _thawed(names: list[str]) -> str:
    return (
        f"The replicas of {short_list(names)} have drifted apart: DDP never averages the gradients of parameters "
        "that were frozen when it wrapped the model. Freeze them later, in on_fit_start, with "
        "find_unused_parameters=True."
    )


def _drifted(names: list[str]) -> str:
    return (
        f"The replicas of {short_list(names)} have drifted apart, so each rank trains a model of its own and only "
        "rank 0's is saved. Make every change to weights, gradients and learning rates the same on all ranks."
    )
