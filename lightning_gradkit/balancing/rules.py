"""Rules that turn gradient norms into loss weights. A rule holds settings; the module holds the state."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..core import arguments

Memory = dict[str, Tensor]
_TINY_NORM = 1e-12  # keeps a zero gradient from giving an infinite weight


class Rule:
    """What all rules share.

    Args:
        smoothing: Each probe keeps this share of the previous weights. The first one is taken as it is.
        every_n_steps: Probe on every n-th call, and hold the weights in between.
        reuse_gradients: Hand the probes' gradients to the real backward, which then skips the loss heads.
    """

    # What the rule remembers of each loss, and the value for a loss that it has not met.
    remembers: ClassVar[Mapping[str, float]] = {}

    def __init__(self, smoothing: float, every_n_steps: int, reuse_gradients: bool) -> None:
        self.smoothing = arguments.number("smoothing", smoothing, at_least=0, below=1)
        self.every_n_steps = arguments.integer("every_n_steps", every_n_steps)
        self.reuse_gradients = arguments.flag("reuse_gradients", reuse_gradients)

    def order(self, names: Iterable[str]) -> list[str]:
        """One order on all ranks, however each has built its dictionary."""
        return sorted(names)

    def weigh(self, names: Sequence[str], norms: Tensor, losses: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """Return the weights and the new memory. Every tensor has one entry per name, and none is changed."""
        raise NotImplementedError


class NormRatio(Rule):
    """Give each loss the gradient norm of the first: ``w = |∇first| / (|∇loss| + eps)``.

    The adaptive weight of Esser et al. 2021, "Taming Transformers for High-Resolution Image Synthesis".

    Args:
        eps: Added to the divisor.
        max_weight: The cap on the ratio.
        factors: Multiplies the named losses' weights, after the cap. A factor on the loss itself would cancel.
        smoothing: Each probe keeps this share of the previous weights.
        every_n_steps: Probe on every n-th call.
        reuse_gradients: Hand the probes' gradients to the real backward.
    """

    def __init__(
        self,
        eps: float = 1e-5,
        max_weight: float = 1e4,
        *,
        factors: Mapping[str, float] | None = None,
        smoothing: float = 0.0,
        every_n_steps: int = 1,
        reuse_gradients: bool = False,
    ) -> None:
        super().__init__(smoothing, every_n_steps, reuse_gradients)
        self.eps = arguments.number("eps", eps, at_least=0)
        self.max_weight = arguments.number("max_weight", max_weight, above=0, allow_inf=True)
        self.factors = _per_loss("factors", factors)

    def order(self, names: Iterable[str]) -> list[str]:
        reference, *others = names
        return [reference, *sorted(others)]

    def weigh(self, names: Sequence[str], norms: Tensor, losses: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        weights = (norms[0] / (norms + self.eps)).clamp(max=self.max_weight)
        weights[0].fill_(1.0)
        if self.factors:
            weights = _times(weights, [self.factors.get(name, 1.0) for name in names])
        return weights, memory


class GradNorm(Rule):
    """Learn weights under which all tasks train at a like rate. They sum to the number of tasks.

    Chen et al. 2018, "GradNorm". As in the paper, a step uses the weights from before its own update, so
    the first step uses ones. The losses must be positive.

    Args:
        alpha: How strongly tasks that lag behind are favoured.
        lr: The step size of the gradient descent on the weights.
        smoothing: Each probe keeps this share of the previous weights.
        every_n_steps: Probe on every n-th call.
        reuse_gradients: Hand the probes' gradients to the real backward.
    """

    remembers: ClassVar[Mapping[str, float]] = {"next_weight": 1.0, "first_loss": 0.0}
    _FLOOR = 1e-4  # a negative weight would train its task backwards

    def __init__(
        self,
        alpha: float = 1.5,
        lr: float = 0.025,
        *,
        smoothing: float = 0.0,
        every_n_steps: int = 1,
        reuse_gradients: bool = False,
    ) -> None:
        super().__init__(smoothing, every_n_steps, reuse_gradients)
        self.alpha = arguments.number("alpha", alpha, at_least=0)
        self.lr = arguments.number("lr", lr, above=0)

    def weigh(self, names: Sequence[str], norms: Tensor, losses: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        weights = memory["next_weight"] / memory["next_weight"].mean()  # tasks may have come or gone
        first = memory["first_loss"].where(memory["first_loss"] > 0, losses)
        progress = losses.where(losses >= 0, math.nan) / first
        pull = weights * norms
        gap = pull - pull.mean() * (progress / progress.mean()) ** self.alpha
        direction = gap.sign().where(gap.isfinite(), math.nan)  # torch's sign of NaN is 0
        stepped = (weights - self.lr * direction * norms).clamp(min=self._FLOOR)
        return weights, {"next_weight": stepped / stepped.mean(), "first_loss": first}


class ShareBalancer(Rule):
    """Give each loss a fixed share of the gradient, whatever its scale.

    After the balancer of Défossez et al. 2022, "High Fidelity Neural Audio Compression".

    Args:
        shares: Each loss's share, in any unit. By default all are equal.
        total_norm: What the weighted gradient norms add up to.
        beta: The decay of the bias-corrected moving average of each norm.
        smoothing: Each probe keeps this share of the previous weights.
        every_n_steps: Probe on every n-th call.
        reuse_gradients: Hand the probes' gradients to the real backward.
    """

    remembers: ClassVar[Mapping[str, float]] = {"norm_sum": 0.0, "norm_mass": 0.0}

    def __init__(
        self,
        shares: Mapping[str, float] | None = None,
        total_norm: float = 1.0,
        beta: float = 0.999,
        *,
        smoothing: float = 0.0,
        every_n_steps: int = 1,
        reuse_gradients: bool = False,
    ) -> None:
        super().__init__(smoothing, every_n_steps, reuse_gradients)
        self.shares = _per_loss("shares", shares)
        if self.shares and not any(self.shares.values()):
            raise ValueError("At least one of the shares must be above 0.")
        self.total_norm = arguments.number("total_norm", total_norm, above=0)
        self.beta = arguments.number("beta", beta, at_least=0, below=1)

    def order(self, names: Iterable[str]) -> list[str]:
        ordered = super().order(names)
        if self.shares and (missing := [name for name in ordered if name not in self.shares]):
            raise ValueError(f"ShareBalancer has no share for {missing}. Add to shares={self.shares}.")
        return ordered

    def weigh(self, names: Sequence[str], norms: Tensor, losses: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        total = self.beta * memory["norm_sum"] + (1 - self.beta) * norms
        mass = self.beta * memory["norm_mass"] + (1 - self.beta)
        shares = [self.shares.get(name, 1.0) for name in names]
        unit = self.total_norm / (sum(shares) or 1.0)
        weights = _times(unit / (total / mass + _TINY_NORM), shares)
        return weights, {"norm_sum": total, "norm_mass": mass}


def _per_loss(name: str, values: Mapping[str, float] | None) -> dict[str, float]:
    if values is not None and not isinstance(values, Mapping):
        raise ValueError(f"{name} maps loss names to numbers, such as {{'gan': 0.5}}; got {values!r}.")
    return {str(key): arguments.number(f"{name}[{key!r}]", v, at_least=0) for key, v in (values or {}).items()}


def _times(values: Tensor, factors: Sequence[float]) -> Tensor:
    """Entry by entry, because copying a list to an accelerator waits for it."""
    return torch.stack([value * factor for value, factor in zip(values, factors, strict=True)])
