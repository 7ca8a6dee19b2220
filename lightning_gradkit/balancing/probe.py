"""Measures each loss's gradient at the last layer, as one process would see it on the whole batch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.compat import is_dtensor
from ..core.devices import without_autocast
from ..engine.compat import active_scaler
from ..engine.framework import pl
from . import compat
from .exchange import Exchange
from .layer import LayerWatch
from .reuse import Replay, find_cut
from .scale import ProbeScale, ScaleSearch

# The places of the numbers that travel behind each gradient.
_LOSS = -3
_REACHED = -2
_PEAK = -1
_EXTRAS = 3


@dataclass(frozen=True)
class Reading:
    """One entry per loss. The tensors are equal on all ranks."""

    norms: Tensor
    cosines: Tensor
    values: Tensor
    replays: dict[str, Tensor]  # stand-ins for the losses whose backward need not run again


class Probe:
    """The backward passes of one call. They touch no ``.grad``, and read from the device only in fp16."""

    def __init__(
        self,
        losses: Mapping[str, Tensor],
        watch: LayerWatch,
        get_layer: Callable[[], object],
        trainer: pl.Trainer | None,
        reuse: bool,
    ) -> None:
        self._losses = losses
        self._units = watch.units
        self._weight, self._targets = watch.targets(get_layer)
        alone = trainer is not None and trainer.world_size == 1
        distributed = not alone and dist.is_available() and dist.is_initialized()
        self._exchange = Exchange(self._weight, distributed, compat.strategy_mesh(trainer))
        self._half = _uses_fp16(self._weight, trainer)
        reuse = reuse and not is_dtensor(self._weight)
        self._cuts = {name: find_cut(loss, watch.outputs) for name, loss in losses.items()} if reuse else {}

    def read(self, scales: dict[str, ProbeScale]) -> Reading:
        """Probe all losses. In fp16, ``scales`` is used and brought up to date."""
        with without_autocast(self._weight.device):
            if not self._half:
                return self._attempt([1.0] * len(self._losses))[0]
            searches = [ScaleSearch(scales.get(name, ProbeScale())) for name in self._losses]
            while True:
                reading, extras = self._attempt([search.factor for search in searches])
                rows = extras.tolist()  # averaged, so all ranks decide alike
                if any(not (math.isfinite(row[_LOSS]) or math.isfinite(row[_PEAK])) for row in rows):
                    return reading  # no scale helps
                repeats = [search.must_repeat(row[_PEAK]) for search, row in zip(searches, rows, strict=True)]
                if not any(repeats):
                    scales.update(zip(self._losses, (search.result for search in searches), strict=True))
                    return reading

    def _attempt(self, factors: list[float]) -> tuple[Reading, Tensor]:
        rows = self._exchange.new_rows(len(factors), extras=_EXTRAS)
        replays = {}
        unreached = []
        for index, ((name, loss), factor) in enumerate(zip(self._losses.items(), factors, strict=True)):
            row = rows[index]
            cut = self._cuts.get(name) or []
            found = self._backward(loss * factor if self._half else loss, [*self._targets, *cut])
            at_weight = [gradient for gradient in found[: len(self._targets)] if gradient is not None]
            part = self._exchange.add(row, at_weight)
            value: Any = loss.detach()
            row[_LOSS] = value.full_tensor() if is_dtensor(value) else value
            if at_weight:
                row[_REACHED].fill_(1.0)
            else:
                unreached.append((index, name))
            if self._half and part.numel():
                row[_PEAK] = torch.linalg.vector_norm(part, math.inf)
            if cut:
                at_cut = found[len(self._targets) :]
                replays[name] = Replay.apply(value, factor, at_cut, *cut)
                if self._half:  # a loss head's own gradients can overflow where the layer's do not
                    row[_PEAK] += 0 * sum(g.to_dense().sum(dtype=torch.float32) for g in at_cut if g is not None)
        gram, extras = self._exchange.reduce(rows)
        # A loss may miss the layer on one rank's part of the batch. If it does on all, all ranks raise.
        if missing := [name for index, name in unreached if not extras[index, _REACHED]]:
            raise RuntimeError(
                f"The loss {' and the loss '.join(map(repr, missing))} does not reach the weight from "
                "get_last_layer(). Look for a detach() or no_grad() between them, a checkpoint with "
                "use_reentrant=True (pass False), or a weight that is computed, as by weight_norm (return its "
                "module). Add a loss that bypasses the layer with a fixed weight."
            )
        norms = gram.diagonal().sqrt()
        cosines = gram / norms.outer(norms)
        if self._half:
            norms = torch.stack([norm / factor for norm, factor in zip(norms, factors, strict=True)])
        return Reading(norms, cosines, extras[:, _LOSS], replays), extras

    def _backward(self, loss: Tensor, inputs: list[Any]) -> tuple[Tensor | None, ...]:
        if not loss.requires_grad:
            return (None,) * len(inputs)
        with self._units.undisturbed():
            return torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)


def _uses_fp16(weight: Tensor, trainer: pl.Trainer | None) -> bool:
    kind = weight.device.type
    if weight.dtype == torch.float16:
        return True
    if trainer is not None and (str(trainer.precision).startswith("16") or active_scaler(trainer)):
        return True
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return autocast and torch.get_autocast_dtype(kind) == torch.float16
