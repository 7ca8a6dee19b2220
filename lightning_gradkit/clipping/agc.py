"""Adaptive gradient clipping (Brock et al. 2021), wherever the entries of a parameter's units lie."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from ..core import arguments, devices
from ..core.compat import fsdp1_slices, is_dtensor, local_shard
from ..core.sharding import Layout
from ..engine.framework import pl
from ..engine.layouts import check_whole_parameters
from ..engine.step import StepRecord
from .clipper import Clipper


def _row_norms(tensor: Tensor, whole: bool) -> Tensor:
    """One launch on an accelerator."""
    tensor = tensor.abs() if tensor.is_complex() else tensor
    dtype = torch.float64 if devices.is_host(tensor.device) else torch.promote_types(tensor.dtype, torch.float32)
    return vector_norm(tensor, dim=None if whole else tuple(range(1, tensor.ndim)), dtype=dtype).reshape(-1)


class _Units:
    """The units of a plain tensor or a DTensor. A tensor of at most one dimension is one unit.

    ``groups`` are the process groups over which this rank's units are split.
    """

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.whole = parameter.ndim <= 1
        self.groups: list[dist.ProcessGroup] = []
        if is_dtensor(parameter):
            for axis, placement in enumerate(parameter.placements):
                if not placement.is_replicate() and (self.whole or placement.dim != 0):
                    self.groups.append(parameter.device_mesh.get_group(axis))

    def norms(self, gradient: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norms of this rank's part of each unit, for the weights and for the gradient."""
        weights = self._norms(local_shard(self.parameter.data))
        if gradient is None:
            return weights, torch.zeros_like(weights)
        if (rows := self._sparse_rows()) is None:
            return weights, self._norms(gradient)
        squares = _row_norms(gradient[..., None], whole=False).square()
        return weights, torch.zeros_like(weights).index_add_(0, rows, squares).sqrt()

    def spread(self, gradient: Tensor, factors: Tensor) -> Tensor:
        """One factor a unit, in a shape that broadcasts over the gradient's local entries."""
        rows = self._sparse_rows()
        own = factors if rows is None else factors[rows]
        return own.view(-1, *[1] * (gradient.ndim - 1))

    def _norms(self, entries: Tensor) -> Tensor:
        return _row_norms(entries, self.whole)

    def _sparse_rows(self) -> Tensor | None:
        gradient = self.parameter.grad
        return gradient.indices()[0] if gradient.is_sparse and not self.whole else None


class _FlatUnits(_Units):
    """The units of an FSDP1 shard: a run of the flattened entries that may begin and end inside a unit."""

    def __init__(self, parameter: Tensor, shape: torch.Size, start: int, group: dist.ProcessGroup) -> None:
        self.parameter = parameter
        self.whole = len(shape) <= 1
        self.groups = [group]
        self.count = 1 if self.whole else shape[0]
        self.length = max(1, math.prod(shape) // max(1, self.count))
        self.first, self.offset = divmod(start, self.length)

    def spread(self, gradient: Tensor, factors: Tensor) -> Tensor:
        end = self.offset + len(gradient)
        own = factors[self.first : self.first + math.ceil(end / self.length)]
        return own[:, None].expand(-1, self.length).flatten()[self.offset : end]

    def _norms(self, entries: Tensor) -> Tensor:
        padded = F.pad(entries, (self.offset, -(self.offset + len(entries)) % self.length))
        own = _row_norms(padded.view(-1, self.length), whole=False)
        return F.pad(own, (self.first, self.count - self.first - len(own)))


_UnitsAndGradient = tuple[_Units, Tensor | None]


def _unit_norms(pairs: Sequence[_UnitsAndGradient], device: torch.device) -> tuple[Tensor, list[int]]:
    """The true norms of all units, in one collective per process group, and how many each parameter has.

    The first row holds those of the weights, and the second those of the gradients.
    """
    weights, gradients = zip(*(each.norms(gradient) for each, gradient in pairs), strict=True)
    counts = list(map(len, weights))
    wide = devices.wide_dtype(device)
    parts = weights + gradients
    norms = torch.cat([part if part.device == device else devices.move(part, wide, device) for part in parts]).to(wide)
    split: dict[dist.ProcessGroup, list[int]] = defaultdict(list)
    for position, (each, _) in enumerate(pairs):
        for group in each.groups:
            split[group] += [position, position + len(pairs)]
    for group, positions in split.items():
        pieces = norms.split(counts * 2)
        own = [pieces[position] for position in positions]
        squares = torch.cat(own).square()
        dist.all_reduce(squares, group=group)
        torch._foreach_copy_(own, squares.sqrt().split([len(piece) for piece in own]))
    return norms.view(2, -1), counts


def _scale_units_(pairs: Sequence[_UnitsAndGradient], factors: Tensor, counts: list[int]) -> None:
    """Multiply each unit's gradient by its factor. ``factors`` and ``counts`` are laid out as by ``_unit_norms``."""
    converted: dict[tuple[torch.device, torch.dtype], Sequence[Tensor]] = {}
    for position, (each, gradient) in enumerate(pairs):
        if gradient is None:
            continue
        device = gradient.device
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        if (device, dtype) not in converted:
            converted[device, dtype] = devices.move(factors, dtype, device).split(counts)
        entries = gradient if gradient.ndim else gradient[None]
        entries.mul_(each.spread(entries, converted[device, dtype][position]))


class AGC(Clipper):
    """Clip each unit's gradient to a fraction of that unit's weight norm, before any other clipping.

    A unit is a slice along dimension 0, or a whole tensor of at most one dimension. Logs the same keys as
    ``GradClip``.

    Args:
        clipping: The largest ratio of gradient norm to weight norm.
        eps: The least that a weight norm counts as, so that units near zero can still move.
        exclude: Names or patterns of modules and parameters to leave alone. The paper leaves out the classifier.

    Example:
        >>> trainer = L.Trainer(callbacks=[gk.AGC(0.01, exclude="head")])
    """

    kit_edits = True
    kit_edit_order = 2

    def __init__(
        self,
        clipping: float = 0.01,
        eps: float = 1e-3,
        exclude: str | Sequence[str] | None = None,
        *,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.clipping = arguments.number("clipping", clipping, above=0)
        self.eps = arguments.number("eps", eps, above=0)
        self._units: dict[Layout, dict[int, _Units]] = {}  # by the parameters' places

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        check_whole_parameters(trainer, "AGC")

    def edit(self, step: StepRecord) -> bool:
        gradients = dict(zip(step.positions, step.gradients, strict=True))
        # A rank with no gradient still has its share of the weights to give.
        pairs = [(each, gradients.get(i)) for i, each in self._units_of(step).items() if i in gradients or each.groups]
        if pairs:
            (weight, gradient), counts = _unit_norms(pairs, step.layout.device)
            limit = self.clipping * weight.clamp_min(self.eps)
            factors = (limit / gradient.clamp_min(1e-6)).where((gradient >= limit) & gradient.isfinite(), 1.0)
            _scale_units_(pairs, factors, counts)
        return True

    def _units_of(self, step: StepRecord) -> dict[int, _Units]:
        layout = step.layout
        if layout not in self._units:
            flat = fsdp1_slices(step.trainer.strategy.model or step.trainer.lightning_module)
            self._units[layout] = {
                place: _FlatUnits(parameter, *flat[id(parameter)]) if id(parameter) in flat else _Units(parameter)
                for place, (parameter, name) in enumerate(zip(layout.parameters, layout.local_names, strict=True))
                if name not in self._excluded(step)
            }
        return self._units[layout]

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._units = {}
