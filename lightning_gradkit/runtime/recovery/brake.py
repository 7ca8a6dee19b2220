"""A lowered learning rate that recovers, and that no scheduler ever sees."""

from collections import deque
from statistics import median
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

_JUMP = 3.0  # a rate this far above any that has worked is the likely cause
_RATES_KEPT = 21


class Brake:
    """Lowers one optimizer's rates for the length of each ``step``.

    From a share of the rate that worked last, it rises geometrically to the scheduled rate. While that is far
    above every rate that has worked, it stops at the highest of those.
    """

    def __init__(self, recovery_steps: int) -> None:
        self.recovery_steps = recovery_steps
        self._rates: deque[list[Any]] = deque(maxlen=_RATES_KEPT)  # of healthy steps, by group
        self._recent: list[float] = []
        self._proven: list[float] = []
        self._share: float | None = None  # None when the brake is off
        self.progress = 0
        self._hooks: list[RemovableHandle] = []
        self._lowered: list[tuple[dict[str, Any], Any]] = []

    @property
    def is_on(self) -> bool:
        return self._share is not None

    def scheduled(self, group: dict[str, Any]) -> Any:
        return next((rate for lowered, rate in self._lowered if lowered is group), group.get("lr") or 0.0)

    def _ceiling(self, place: int, rate: float) -> float:
        proven = self._proven[place] if place < len(self._proven) else 0.0
        return proven if 0 < _JUMP * proven < rate else rate

    def _rate(self, place: int, scheduled: float) -> float:
        assert self._share is not None
        top = self._ceiling(place, scheduled)
        recent = self._recent[place] if place < len(self._recent) else 0.0
        bottom = self._share * min(top, recent or top)
        recovered = min(1.0, self.progress / self.recovery_steps)
        return float(bottom ** (1 - recovered) * top**recovered)

    def scale(self, optimizer: Optimizer) -> float:
        """The rate in effect over the scheduled rate, for the group that is lowered most."""
        rates = [float(self.scheduled(group)) for group in optimizer.param_groups] if self.is_on else []
        return min((self._rate(place, rate) / rate for place, rate in enumerate(rates) if rate), default=1.0)

    def note_healthy(self, optimizer: Optimizer) -> None:
        rates = [self.scheduled(group) for group in optimizer.param_groups]
        if self.is_on:
            rates = [self._ceiling(place, float(rate)) for place, rate in enumerate(rates)]
            self.progress += 1
        self._rates.append([rate.clone() if isinstance(rate, Tensor) else rate for rate in rates])

    def review(self) -> None:
        """Count the recent rates as having worked. The median leaves out the first steps of a fault."""
        if self._rates:
            groups = range(len(self._rates[-1]))
            self._recent = [median(float(row[i]) for row in self._rates if i < len(row)) for i in groups]
            self._proven = [max(rate, *self._proven[i : i + 1], 0.0) for i, rate in enumerate(self._recent)]

    def apply(self, share: float) -> None:
        self.review()
        self._share, self.progress = share, 0

    def lift_if_recovered(self, optimizer: Optimizer) -> bool:
        if not self.is_on or self.progress < self.recovery_steps or self.scale(optimizer) < 1:
            return False
        self._share = None
        self.detach()
        return True

    def attach(self, optimizer: Optimizer) -> None:
        if self.is_on and not self._hooks:
            self._hooks = [optimizer.register_step_pre_hook(self._lower), optimizer.register_step_post_hook(self._undo)]

    def detach(self) -> None:
        self._undo()
        while self._hooks:
            self._hooks.pop().remove()

    def _lower(self, optimizer: Optimizer, *_: Any) -> None:
        self._undo()  # a subclass's step may call its parent's
        for place, group in enumerate(optimizer.param_groups):
            if rate := group.get("lr"):
                self._lowered.append((group, rate.clone() if isinstance(rate, Tensor) else rate))
                _set_rate(group, self._rate(place, float(rate)))

    def _undo(self, *_: Any) -> None:
        while self._lowered:
            _set_rate(*self._lowered.pop())

    def state_dict(self) -> dict[str, Any]:
        rates = [[float(rate) for rate in row] for row in self._rates]
        learnt = {"rates": rates, "recent": list(self._recent), "proven": list(self._proven)}
        return {**learnt, "share": self._share, "progress": self.progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rates = deque(state["rates"], _RATES_KEPT)
        self._recent, self._proven = list(state["recent"]), list(state["proven"])
        self._share, self.progress = state["share"], state["progress"]


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], Tensor):  # a compiled or captured step holds on to this very tensor
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
