"""Lowered learning rates that no scheduler ever sees."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..core.devices import read_scalars
from ..core.optimizers import set_rate
from ..engine.coordinator import members_of
from ..engine.framework import pl
from ..engine.gradient_callback import GradientCallback
from ..engine.patches import wrap

_JUMP = 1.5  # times the configured rate, and the one that has worked


@dataclass
class _RateLimit:
    """One optimizer's limit: a lasting ceiling for each group.

    The schedule is scaled so that its top meets the ceiling, and so keeps its warm-up and its decay. Whatever
    rises above that top, such as a jump, is cut off, and costs nothing once it is over.
    """

    ceilings: list[float] = field(default_factory=list)
    tops: list[float] = field(default_factory=list)  # the highest rates so far, up to the configured ones
    configured: list[float] = field(default_factory=list)

    def note(self, scheduled: Sequence[float]) -> None:
        self.tops = [self._top(place, rate) for place, rate in enumerate(scheduled)]

    def _top(self, place: int, rate: float) -> float:
        highest = max(rate, _at(self.tops, place, 0.0))
        return min(highest, _at(self.configured, place, 0.0) or math.inf)

    def rate_in_effect(self, place: int, rate: float) -> float:
        ceiling = _at(self.ceilings, place, math.inf)
        top = self._top(place, rate)
        return min(ceiling, rate * ceiling / top if top > ceiling else rate)

    def cap(self, ceilings: Sequence[float]) -> None:
        """A ceiling of 0, as for a group that is still warming up, is none."""
        self.ceilings = [
            min(new or math.inf, _at(self.ceilings, place, math.inf)) for place, new in enumerate(ceilings)
        ]


def _at(values: Sequence[float], place: int, default: float) -> float:
    """A group may have been added since."""
    return values[place] if place < len(values) else default


class LowersRates(GradientCallback):
    """A callback with limits on the rates. Where several have one for an optimizer, the lowest ceiling holds."""

    def kit_reset(self) -> None:
        self._limits: dict[int, _RateLimit] = {}  # by optimizer
        self._patches: dict[int, _LoweredStep] = {}

    def kit_scheduled_rate(self, index: int, group: dict[str, Any]) -> Any:
        return self._patches[index].scheduled_rate(group) if index in self._patches else None

    def _patch_optimizers(self, trainer: pl.Trainer, expected: Sequence[int] = ()) -> None:
        """Before each batch: those with a limit, and those ``expected`` to get one in it. Once for all callbacks."""
        for index, optimizer in enumerate(trainer.optimizers):
            if (self._has_limit(index) or index in expected) and _patch_of(trainer, index) is None:
                self._patches[index] = _LoweredStep(optimizer, partial(rates_in_effect, trainer, index))
                # Not torch's step hooks, which never fire for wrappers such as Lookahead.
                wrap(self.kit_undo, optimizer, "step", self._patches[index])
                self.kit_undo.callback(self._patches.pop, index, None)

    def _has_limit(self, index: int) -> bool:
        return index in self._limits and bool(self._limits[index].ceilings)

    def _limit(self, trainer: pl.Trainer, index: int) -> _RateLimit:
        if index not in self._limits:
            self._limits[index] = _RateLimit(configured=_configured_rates(trainer.optimizers[index]))
        return self._limits[index]

    def _cut_off_jump(self, trainer: pl.Trainer, index: int, worked: Sequence[float]) -> bool:
        """Hold a rate that has jumped at the highest that was configured or has worked. Returns whether one has."""
        limit = self._limit(trainer, index)
        highest = [max(top, _at(worked, place, top)) for place, top in enumerate(limit.configured)]
        rates = rates_in_effect(trainer, index)
        has_jumped = any(0 < _JUMP * top < rate for rate, top in zip(rates, highest, strict=False))
        if has_jumped:
            limit.cap(highest)
        return has_jumped

    def _lower_for_good(self, trainer: pl.Trainer, index: int, factor: float) -> None:
        """Set the ceilings that multiply the rates in effect by ``factor``."""
        rates = rates_in_effect(trainer, index)
        scheduled = scheduled_rates(trainer, index)
        limit = self._limit(trainer, index)
        limit.note(scheduled)
        triples = zip(rates, scheduled, limit.tops, strict=True)
        limit.cap([factor * rate * max(1.0, top / now) if now else 0.0 for rate, now, top in triples])

    def _ceiling(self, indices: Sequence[int]) -> float:
        return max(max(self._limits[index].ceilings) for index in indices)

    def _rate_scale(self, trainer: pl.Trainer, indices: Sequence[int]) -> float:
        """The factor that this callback alone puts on these optimizers' schedules, for the group lowered most."""
        shares = []
        for index in filter(self._has_limit, indices):
            limit = self._limits[index]
            scheduled = scheduled_rates(trainer, index)
            limit.note(scheduled)
            shares += [limit.rate_in_effect(place, rate) / rate for place, rate in enumerate(scheduled) if rate]
        return min(shares, default=1.0)

    def _save_limits(self) -> dict[int, Any]:
        return {index: asdict(limit) for index, limit in self._limits.items()}

    def _load_limits(self, state: dict[int, Any]) -> None:
        self._limits = {index: _RateLimit(**limit) for index, limit in state.items()}


def _configured_rates(optimizer: Optimizer) -> list[float]:
    """By group, the rate that the user chose as the schedule's top. 0 where that is not known."""
    rates = []
    for group in optimizer.param_groups:
        rate = group.get("max_lr") or group.get("initial_lr") or optimizer.defaults.get("lr") or 0.0
        is_moved_in_place = isinstance(rate, Tensor) and rate is group.get("lr")
        rates.append(0.0 if is_moved_in_place else rate)
    return read_scalars(rates)


def scheduled_rates(trainer: pl.Trainer, index: int) -> list[float]:
    patch = _patch_of(trainer, index)
    groups = trainer.optimizers[index].param_groups
    return read_scalars([(patch and patch.scheduled_rate(group)) or group.get("lr") or 0.0 for group in groups])


def rates_in_effect(trainer: pl.Trainer, index: int) -> list[float]:
    """By group, under the ceilings of all callbacks."""
    rates = scheduled_rates(trainer, index)
    limits = [member._limits[index] for member in members_of(trainer, LowersRates) if member._has_limit(index)]
    return [min([rate, *(each.rate_in_effect(place, rate) for each in limits)]) for place, rate in enumerate(rates)]


def _patch_of(trainer: pl.Trainer, index: int) -> "_LoweredStep | None":
    patches = (member._patches.get(index) for member in members_of(trainer, LowersRates))
    return next((patch for patch in patches if patch and patch.optimizer is trainer.optimizers[index]), None)


class _LoweredStep:
    """Lowers an optimizer's rates for the length of each ``step``."""

    def __init__(self, optimizer: Optimizer, rates: Callable[[], list[float]]) -> None:
        self.optimizer = optimizer
        self._rates = rates
        self._lowered: list[tuple[dict[str, Any], Any]] = []

    def scheduled_rate(self, group: dict[str, Any]) -> Any:
        return next((rate for lowered, rate in self._lowered if lowered is group), None)

    def __call__(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("closure") is not None:
            kwargs["closure"] = partial(self._evaluate, kwargs["closure"])
        elif args and callable(args[0]):
            args = partial(self._evaluate, args[0]), *args[1:]
        self._lower()  # an optimizer may read its rates before it calls the closure, or have none
        try:
            return step(*args, **kwargs)
        finally:
            self._put_back()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """The closure runs hooks in which users read and set the rates."""
        self._put_back()
        loss = closure()
        self._lower()
        return loss

    def _lower(self) -> None:
        for group, lowered in zip(self.optimizer.param_groups, self._rates(), strict=True):
            if rate := group.get("lr"):
                self._lowered.append((group, rate.clone() if isinstance(rate, Tensor) else rate))
                set_rate(group, lowered)

    def _put_back(self) -> None:
        while self._lowered:
            set_rate(*self._lowered.pop())
