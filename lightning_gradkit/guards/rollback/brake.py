"""A lowered learning rate that recovers, and that no scheduler ever sees."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...core.devices import read_scalars
from ...core.optimizers import set_rate
from ...engine.patches import wrap

_JUMP = 3.0  # a rate this far above every earlier one, at a stroke, is the likely cause of what follows
_DOUBTED_STEPS = 50
_RATES_KEPT = 21


class Brake:
    """Lowers one optimizer's rates for the length of each ``step``.

    From a share of the rate that worked last, it rises geometrically to the scheduled rate. If that had jumped
    far above the rate that the optimizer was built with, it stops at the one that worked until the jump is over.
    """

    def __init__(self, recovery_steps: int) -> None:
        self.recovery_steps = recovery_steps
        self._rates: deque[list[float]] = deque(maxlen=_RATES_KEPT)  # by group, without those in doubt
        self._highest: list[float] = []
        self._worked: list[float] = []
        self._share: float | None = None  # None when the brake is off
        self.progress = 0
        self.doubt = 0  # the healthy steps that a jump has yet to survive
        self.holds = False
        self._attached: ExitStack | None = None
        self._lowered: list[tuple[dict[str, Any], Any]] = []

    @property
    def is_on(self) -> bool:
        return self._share is not None

    def scheduled(self, group: dict[str, Any]) -> Any:
        return next((rate for lowered, rate in self._lowered if lowered is group), group.get("lr") or 0.0)

    def _schedule(self, optimizer: Optimizer) -> list[float]:
        return read_scalars([self.scheduled(group) for group in optimizer.param_groups])

    def _is_excessive(self, optimizer: Optimizer, place: int, rate: float) -> bool:
        """A warm-up may jump too, but not past the rate that the user chose."""
        group = optimizer.param_groups[place]
        chosen = group.get("max_lr") or group.get("initial_lr") or optimizer.defaults.get("lr") or 0.0
        chosen = 0.0 if chosen is group.get("lr") and isinstance(chosen, Tensor) else float(chosen)  # moved in place
        return place < len(self._highest) and rate > _JUMP * max(chosen, self._highest[place])

    def rates(self, optimizer: Optimizer) -> list[float]:
        """Those in effect, by group."""
        rates = self._schedule(optimizer)
        if self._share is None:
            return rates
        recovered = min(1.0, self.progress / self.recovery_steps)
        for place, rate in enumerate(rates):
            worked = min(rate, self._worked[place] or rate) if place < len(self._worked) else rate
            top = worked if self.holds and self._is_excessive(optimizer, place, rate) else rate
            rates[place] = (self._share * worked) ** (1 - recovered) * top**recovered
        return rates

    def scale(self, optimizer: Optimizer) -> float:
        """The rate in effect over the scheduled rate, for the group that is lowered most."""
        pairs = zip(self.rates(optimizer), self._schedule(optimizer), strict=True) if self.is_on else ()
        return min((rate / scheduled for rate, scheduled in pairs if scheduled), default=1.0)

    def note_step(self, optimizer: Optimizer, healthy: bool) -> bool:
        """Return whether the rate has just jumped."""
        rates = self._schedule(optimizer)
        self.holds = self.holds and any(self._is_excessive(optimizer, *each) for each in enumerate(rates))
        if self.holds:
            return False
        if self.doubt:
            self.doubt -= healthy
            if self.doubt:
                return False
        elif len(self._rates) > 2 and any(0 < _JUMP * a < b for a, b in zip(self._highest, rates, strict=False)):
            self.doubt = _DOUBTED_STEPS
            return True
        self._rates.append(rates)
        self._highest = [max([rate, *self._highest[place : place + 1]]) for place, rate in enumerate(rates)]
        return False

    def apply(self, share: float) -> None:
        groups = range(len(self._highest))
        self._worked = [median(row[place] for row in self._rates if place < len(row)) for place in groups]
        self._share, self.progress = share, 0
        self.holds, self.doubt = self.holds or bool(self.doubt), 0

    def advance(self) -> bool:
        """Count a healthy step that is over, and return whether that has lifted the brake."""
        self.progress += self.is_on
        if not self.is_on or self.progress < self.recovery_steps or self.holds:
            return False
        self._share = None
        self.detach()
        return True

    def attach(self, optimizer: Optimizer) -> None:
        # Not torch's step hooks, which never fire for wrappers such as Lookahead.
        if self.is_on and self._attached is None:
            self._attached = ExitStack()
            wrap(self._attached, optimizer, "step", partial(self._step, optimizer))

    def detach(self) -> None:
        if self._attached is not None:
            self._attached.close()
        self._attached = None

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lower the rates after the closure, which runs hooks in which users read and set them."""

        def then_lower(closure: Callable[[], Any]) -> Any:
            self._undo()
            loss = closure()
            self._lower(optimizer)
            return loss

        if kwargs.get("closure") is not None:
            kwargs["closure"] = partial(then_lower, kwargs["closure"])
        elif args and callable(args[0]):
            args = partial(then_lower, args[0]), *args[1:]
        self._lower(optimizer)  # an optimizer may read its rates before it calls the closure, or have none
        try:
            return step(*args, **kwargs)
        finally:
            self._undo()

    def _lower(self, optimizer: Optimizer) -> None:
        for group, lowered in zip(optimizer.param_groups, self.rates(optimizer), strict=True):
            if rate := group.get("lr"):
                self._lowered.append((group, rate.clone() if isinstance(rate, Tensor) else rate))
                set_rate(group, lowered)

    def _undo(self) -> None:
        while self._lowered:
            set_rate(*self._lowered.pop())

    def state_dict(self) -> dict[str, Any]:
        learnt = {"rates": list(self._rates), "highest": self._highest, "worked": self._worked}
        return {**learnt, "share": self._share, "progress": self.progress, "doubt": self.doubt, "holds": self.holds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rates, self._highest, self._worked = deque(state["rates"], _RATES_KEPT), state["highest"], state["worked"]
        self._share, self.progress = state["share"], state["progress"]
        self.doubt, self.holds = state["doubt"], state["holds"]
