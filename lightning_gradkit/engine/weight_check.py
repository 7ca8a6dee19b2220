"""Weights and buffers that have become NaN or inf, which can happen while all gradients stay finite."""

import math

import torch
from torch import Tensor, nn

from ..core.compat import local_shard
from ..core.names import short_list, without_wrappers
from ..core.norms import tensor_norms
from ..core.sample import has_numbers
from .framework import pl
from .incidents import Announcer

_EVERY = 100  # steps
_NAMES_RECORDED = 50


class WeightCheck:
    """Reads all of them now and then, after a bad step and at the end. It reports once, until they are sound again."""

    def __init__(self, announcer: Announcer) -> None:
        self._announcer = announcer
        self._first: tuple[list[str], Tensor] | None = None  # masks and placeholders are not finite from the start
        self._steps = 0
        self._has_reported = False

    def start(self, trainer: pl.Trainer) -> None:
        if self._first is None:
            tensors = _floats_of(trainer.lightning_module)
            self._first = list(tensors), _peaks(trainer, tensors)

    def after_step(self, trainer: pl.Trainer, is_suspect: bool) -> None:
        self._steps += 1
        if is_suspect or self._steps % _EVERY == 0:
            self.look(trainer)

    def look(self, trainer: pl.Trainer) -> None:
        tensors = _floats_of(trainer.lightning_module)
        if self._first is None or not tensors:
            return
        peaks = zip(tensors, _peaks(trainer, tensors).tolist(), strict=True)
        suspects = {name: peak for name, peak in peaks if not math.isfinite(peak)}
        first = dict(zip(self._first[0], self._first[1].tolist(), strict=True)) if suspects else {}
        bad = [name for name, peak in suspects.items() if _is_damaged(tensors[name], peak, first.get(name, 0.0))]
        if bad and not self._has_reported:
            self._report(trainer, [without_wrappers(name) for name in bad], any(_is_weight(tensors[n]) for n in bad))
        self._has_reported = bool(bad)

    def _report(self, trainer: pl.Trainer, names: list[str], has_weights: bool) -> None:
        cause = "the learning rate and the optimizer" if has_weights else "the scale of what goes into that layer"
        message = f"NaN or inf in {short_list(names)}. Check {cause}, and go back to an earlier checkpoint."
        may_differ_by_rank = not isinstance(trainer.strategy, pl.strategies.DDPStrategy)
        self._announcer.report(
            trainer, "nonfinite_weights", message, local=may_differ_by_rank, names=names[:_NAMES_RECORDED]
        )


def _floats_of(module: nn.Module) -> dict[str, Tensor]:
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: each for name, each in named if has_numbers(local_shard(each)) and each.is_floating_point()}


@torch.no_grad()
def _peaks(trainer: pl.Trainer, tensors: dict[str, Tensor]) -> Tensor:
    return tensor_norms([local_shard(each) for each in tensors.values()], math.inf, trainer.strategy.root_device)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _is_damaged(tensor: Tensor, peak: float, first_peak: float) -> bool:
    if _is_weight(tensor):
        return math.isnan(peak) or math.isfinite(first_peak)
    # Minus infinity in a buffer is a mask, also one that was built later.
    return math.isfinite(first_peak) and not local_shard(tensor).amax() < math.inf
