"""A learning rate that does harm.

Large updates alone prove nothing: small models often train best with them, and large targets need large weights. So
they count only together with damage.
"""

import math
import statistics
from itertools import pairwise

from torch.optim import LBFGS

from ..check import Check
from ..run import LOOK_STEPS

# The update's norm over the weight's.
_NOTABLE_UPDATE = 0.02
_LARGE_UPDATE = 0.08
_HUGE_UPDATE = 0.6
_HUGE_IF_SHALLOW = 1.5  # with two matrices; a single one trains well at almost any rate

_DEAD = 0.9
_DIED = 0.2
_OVERSHOOT = 4.0
_WEIGHTS_SWELL = 2.5
_WEIGHTS_BURST = 4.0
_ACTIVATIONS_BURST = 20.0
_ORDINARY_LOSS = 20.0  # a first loss above this means large targets
_HAS_LEARNT = 0.3
_DEEP = 3  # weight matrices
_RECENT = 8
_SETTLED = 32  # steps


class RateTooHigh(Check):
    name = "rate_too_high"
    needs_ratios = True

    def review(self, is_last: bool) -> None:
        run = self.run
        if not run.ratios or (run.steps - run.last_rise > LOOK_STEPS and not run.is_looking):
            return
        if any(isinstance(optimizer, LBFGS) for optimizer in run.trainer.optimizers):  # its line search sets the step
            return
        peak = max(run.ratios.values())
        if peak > _NOTABLE_UPDATE and (damage := self._deaths() or self._overshoot(peak) or self._swelling(peak)):
            self.conclude(
                [type(optimizer).__name__ for optimizer in run.trainer.optimizers],
                f"The learning rate of {run.peak_rate:.2g} is too high: a single step changed the weights by "
                f"{peak:.0%}, and {damage}. Lower it tenfold, or add a warm-up or UpdateLimit().",
            )

    def _deaths(self) -> str | None:
        for name, (first, latest) in self.run.activity.dead.items():
            if latest > max(_DEAD, first + _DIED):
                return f"{latest:.0%} of the units in {name} have died"
        return None

    def _overshoot(self, peak: float) -> str | None:
        losses = [loss for loss in self.run.losses.values() if math.isfinite(loss)]
        if peak <= _LARGE_UPDATE or not losses or min(losses) <= 0:
            return None
        # Damage lasts. A high loss after which all is well again was an odd batch.
        lasting = [loss for loss, following in pairwise(self.run.losses.values()) if not following <= losses[0]]
        highest = max(filter(math.isfinite, lasting), default=0.0)
        if highest <= _OVERSHOOT * losses[0]:
            return None
        has_overflowed = not any(map(math.isfinite, list(self.run.losses.values())[-_RECENT:]))
        if has_overflowed or self.run.weight_growth() > (_WEIGHTS_SWELL if peak > _HUGE_UPDATE else _WEIGHTS_BURST):
            return f"the loss rose from {losses[0]:.3g} to {highest:.3g}"
        return None

    def _swelling(self, peak: float) -> str | None:
        run = self.run
        losses = list(run.losses.values())
        if len(run.weights) < 2 or (losses and abs(losses[0]) > _ORDINARY_LOSS):
            return None
        growth = run.weight_growth()
        is_deep = len(run.weights) >= _DEEP
        if peak > (_HUGE_UPDATE if is_deep else _HUGE_IF_SHALLOW) and growth > _WEIGHTS_BURST:
            return f"they have grown {growth:.0f}-fold"
        is_poor = len(losses) >= _SETTLED and statistics.median(losses[-_RECENT:]) > _HAS_LEARNT * losses[0] > 0
        if is_deep and is_poor and peak > _LARGE_UPDATE and growth > _WEIGHTS_SWELL:
            burst = run.activity.growth()
            return f"the activations have grown {burst:.0f}-fold" if burst > _ACTIVATIONS_BURST else None
        return None
