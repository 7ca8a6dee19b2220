"""Noticing weights that change without an optimizer step that Lightning, and so the pass, would see."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..core.compat import local_shard
from ..core.optimizers import parameters_of
from . import compat
from .framework import pl
from .step import StepRecord

_TENSORS = 8  # watched for each optimizer
_ENTRIES = 256  # of each
_CHANGES = 2  # once may be an initialization from data
_LAST_BATCH = 4096


class _Sample:
    """Some entries of some parameters that no step has had gradients for yet."""

    def __init__(self, parameters: Sequence[Tensor], cause: str) -> None:
        usable = [p for p in parameters if p.requires_grad and not is_lazy(p) and p.is_floating_point()]
        self.parameters = usable[-_TENSORS:]
        self.cause = cause
        self._entries = self._read()
        self._changes = 0

    def _read(self) -> list[Tensor]:
        return [local_shard(parameter).detach().flatten()[:_ENTRIES].clone() for parameter in self.parameters]

    def keeps_changing(self) -> bool:
        earlier = self._entries
        self._entries = self._read()
        pairs = [pair for pair in zip(earlier, self._entries, strict=True) if pair[0].dtype == pair[1].dtype]
        moved = sum(old.shape == new.shape and not torch.equal(old, new) for old, new in pairs)
        self._changes += 2 * moved > len(earlier)
        return self._changes >= _CHANGES


class UnseenUpdates:
    """In an ordinary run, each optimizer's first step ends the watch on it before anything is compared."""

    def __init__(self, trainer: pl.Trainer, indices: Sequence[int]) -> None:
        self._batches = 0
        self._samples: dict[int | None, _Sample] = {}
        everything = list(trainer.lightning_module.parameters())
        hooked = [parameter for parameter in everything if compat.has_hook_after_gradient(parameter)]
        if hooked or not any(map(parameters_of, trainer.optimizers)):
            cause = "They seem to be updated inside backward, where no norm is known yet. Use an ordinary optimizer."
            self._samples[None] = _Sample(hooked or everything, cause)
        for index in indices:
            cause = "Update them with step() or step(closure=...) on what self.optimizers() returns."
            self._samples[index] = _Sample(parameters_of(trainer.optimizers[index]), cause)

    def note_step(self, step: StepRecord) -> None:
        if not (self._samples and step.has_gradients):
            return
        seen = set(map(id, step.parameters))
        for key, sample in list(self._samples.items()):
            if key in step.optimizer_indices or not seen.isdisjoint(map(id, sample.parameters)):
                del self._samples[key]

    def end_batch(self) -> None:
        self._batches += 1
        if self._batches > _LAST_BATCH:
            self._samples = {}
        if self._batches.bit_count() > 1:  # comparing waits for the device, so it is done ever more rarely
            return
        for sample in self._samples.values():
            if sample.keeps_changing():
                self.warn(f"Weights change without an optimizer step that Lightning sees. {sample.cause}")
                return

    def warn(self, what: str) -> None:
        self._samples = {}
        warnings.warn(f"{what} Until then they are not clipped, guarded or logged.", RuntimeWarning, stacklevel=2)
