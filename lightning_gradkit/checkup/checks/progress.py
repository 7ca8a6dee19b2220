"""A learning rate that does harm, and a loss that never fell."""

import math
import statistics
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch.optim import LBFGS

from ...core import devices
from ...core.sample import has_numbers
from ..check import Check
from ..inspection import entries_of, rms
from ..run import EARLY_STEPS, LOOK_STEPS
from ..tracer import Call

# The update's norm over the weight's.
_TINY_UPDATE = 1e-6
_CAUTIOUS_UPDATES = (1e-5, 2e-4)  # as in fine-tuning, where a few hundred steps show no fall
_SMALL_UPDATE = 1e-4
_ORDINARY_UPDATE = 1e-3
_NOTABLE_UPDATE = 0.02
_LARGE_UPDATE = 0.08
_HUGE_UPDATE = 0.6
_HUGE_IF_SHALLOW = 1.5  # with two matrices; a single one trains well at almost any rate

_OVERSHOOT = 4.0
_WEIGHTS_SWELL = 2.5
_WEIGHTS_BURST = 4.0
_ACTIVATIONS_BURST = 20.0
_ORDINARY_LOSS = 20.0  # a first loss above this means large targets
_HAS_LEARNT = 0.3
_FEW_STEPS = 8

_KINDS = {"cross_entropy": "classes", "nll_loss": "classes", "mse_loss": "squared", "sub": "squared"}
_KINDS |= {"binary_cross_entropy": "binary", "binary_cross_entropy_with_logits": "binary", "l1_loss": "absolute"}
_CAUSES = {"no_gradient", "schedule", "not_in_optimizer", "broadcast", "batch_dimension", "dead_units", "data_order"}
_SLOW_START = 150  # steps that a healthy model may spend at chance
_MOST_STEPS = 1000
_SETTLING = 16  # steps in which the outputs only find the labels' mean
_MATCH = 0.25  # how far the step's loss may be from the term that was seen
_AT_CHANCE = 0.985
_FALLING = 4.0  # standard errors of the slope


def _share(ratio: float) -> str:
    return f"{ratio:.0%}" if ratio < 1 else "more than their own size"


class RateTooHigh(Check):
    """Small models often train best with large updates, so these count only together with damage."""

    name = "rate_too_high"
    needs = "ratios"
    least_steps = _FEW_STEPS

    def review(self, is_last: bool) -> None:
        run = self.run
        self.applies = not any(isinstance(each, LBFGS) for each in run.trainer.optimizers)  # it searches for its step
        if not (self.applies and run.ratios) or (run.steps - run.last_rise > LOOK_STEPS and not run.is_looking):
            return
        peak = max(run.ratios.values())
        if peak > _NOTABLE_UPDATE and (damage := self._deaths() or self._overshoot(peak) or self._swelling(peak)):
            self.conclude(
                [type(optimizer).__name__ for optimizer in run.trainer.optimizers],
                f"The learning rate of {run.peak_rate:.2g} is too high",
                "Lower it tenfold, or add a warm-up or UpdateLimit().",
                f"A single step changed the weights by {_share(peak)}, and {damage}.",
            )

    def _deaths(self) -> str | None:
        for name, shares in self.run.dead_shares.items():
            if shares[-1] > max(0.9, shares[0] + 0.2):
                return f"{shares[-1]:.0%} of the units in {name} have died"
        return None

    def _growth(self) -> float:
        """The median over the weight matrices, since the look began."""
        run = self.run
        names = run.weights.keys() & run.first_weights.keys() & run.parameters.keys()
        return statistics.median([rms(run.weights[n]) / run.size_of(n, run.first_weights[n]) for n in names] or [1.0])

    def _overshoot(self, peak: float) -> str | None:
        every = list(self.run.losses.values())
        losses = list(filter(math.isfinite, every))
        if peak <= _LARGE_UPDATE or not losses or min(losses) <= 0:
            return None
        # Damage lasts. A high loss after which all is well again was an odd batch.
        lasting = [loss for loss, following in pairwise(every) if not following <= losses[0]]
        highest = max(filter(math.isfinite, lasting), default=0.0)
        has_overflowed = not any(map(math.isfinite, every[-_FEW_STEPS:]))
        has_grown = self._growth() > (_WEIGHTS_SWELL if peak > _HUGE_UPDATE else _WEIGHTS_BURST)
        is_damaged = highest > _OVERSHOOT * losses[0] and (has_overflowed or has_grown)
        return f"the loss rose from {losses[0]:.3g} to {highest:.3g}" if is_damaged else None

    def _swelling(self, peak: float) -> str | None:
        run = self.run
        losses = list(run.losses.values())
        if len(run.weights) < 2 or (losses and abs(losses[0]) > _ORDINARY_LOSS):
            return None
        growth = self._growth()
        is_deep = len(run.weights) > 2
        if peak > (_HUGE_UPDATE if is_deep else _HUGE_IF_SHALLOW) and growth > _WEIGHTS_BURST:
            return f"they have grown {growth:.3g}-fold"
        is_poor = len(losses) >= 2 * _SETTLING and statistics.median(losses[-_FEW_STEPS:]) > _HAS_LEARNT * losses[0] > 0
        if not (is_deep and is_poor and run.peaks and peak > _LARGE_UPDATE and growth > _WEIGHTS_SWELL):
            return None
        sizes = devices.read_scalars([each.abs().mean() for pair in run.peaks.values() for each in pair])
        burst = max(sizes[1::2]) / max(*sizes[::2], 1.0)
        return f"the activations have grown {burst:.3g}-fold" if burst > _ACTIVATIONS_BURST else None


class _Term(NamedTuple):
    """A supervised loss that a traced step computed."""

    step: int
    kind: str
    value: float
    labels: np.ndarray


def _constant_guess(kind: str, labels: np.ndarray) -> float:
    """The loss of the best guess that ignores the input."""
    if kind in ("squared", "absolute"):
        return float(labels.var() if kind == "squared" else np.abs(labels - np.median(labels)).mean())
    counts = np.unique(labels[labels >= 0], return_counts=True)[1]
    shares = counts / max(1, counts.sum()) if kind == "classes" else [labels.mean(), 1 - labels.mean()]
    return float(-sum(share * math.log(share) for share in shares if share > 0))


def _fall(losses: np.ndarray, least_share: float) -> float:
    """By how many standard errors a straight line through the losses slopes down. 0 if too little to matter."""
    time = np.linspace(-0.5, 0.5, len(losses))
    slope = time @ losses / (time @ time)
    error = (losses - losses.mean() - slope * time).std() / math.sqrt(time @ time)
    return 0.0 if -slope < least_share * losses.mean() else float(-slope / max(error, 1e-30))


class NotLearning(Check):
    """A flat loss is normal for a converged model, a GAN, a policy or a student whose teacher moves.

    So it counts only if it is no better than a constant guess at the labels, or if the updates are too small to matter.
    """

    name = "not_learning"
    needs = "ratios"
    least_steps = 64
    calls = (*_KINDS, "embedding")

    def begin_fit(self) -> None:
        self._terms: list[_Term] = []
        self._token_count = 0
        self._predicts_tokens = False

    def on_call(self, call: Call) -> None:
        run = self.run
        if call.name == "embedding":
            self._token_count = max(self._token_count, call.input.numel() * (call.input.ndim > 1))
            return
        if not (_SETTLING <= run.steps < EARLY_STEPS and has_numbers(call.result) and call.result.requires_grad):
            return
        labels = call.input if run.fields.of(call.target) is None else call.target
        is_weighted = call.kwargs.get("weight") is not None or call.kwargs.get("pos_weight") is not None
        kind = _KINDS[call.name]
        is_supervised = run.fields.of(labels) is not None and has_numbers(labels) and not is_weighted
        if is_supervised and (kind == "classes") != labels.is_floating_point():
            values = entries_of(call.result) ** (2 if call.name == "sub" else 1)
            self._predicts_tokens |= kind == "classes" and 0 < self._token_count < 4 * labels.numel()
            self._terms.append(_Term(run.steps, kind, values.mean(), entries_of(labels)))

    def _over_chance(self) -> float:
        """The loss over a constant guess's, on the same labels. NaN unless one supervised term makes up the loss."""
        main = [t for t in self._terms if abs(t.value - self.run.losses.get(t.step, math.nan)) <= _MATCH * t.value]
        if len({term.kind for term in main}) != 1 or 2 * len(main) <= len({term.step for term in self._terms}):
            return math.nan
        guess = _constant_guess(main[0].kind, np.concatenate([term.labels for term in main]))
        return statistics.mean(term.value for term in main) / guess if guess else math.nan

    def review(self, is_last: bool) -> None:
        run = self.run
        self.applies = run.is_fresh and len(run.trainer.optimizers) == 1
        if run.steps < (self.least_steps if is_last else EARLY_STEPS):
            return
        self.is_done = True
        self.doubt = None
        run.keeps_losses_until = 0
        losses = np.array(list(run.losses.values()))
        are_positive = np.isfinite(losses).all() and (losses > 0).all()
        if not (self.applies and run.ratios and len(losses) >= self.least_steps and are_positive):
            self.applies = False
            return
        first = losses[:_FEW_STEPS].mean()
        late = losses[len(losses) // 2 :]
        if late.mean() < 0.8 * (first - late.std() / math.sqrt(_FEW_STEPS)) or late.std() > late.mean():
            return  # it fell, or is too noisy to tell
        ratio = statistics.median(run.ratios.values())
        over_chance = self._over_chance()
        is_at_chance = over_chance >= _AT_CHANCE
        is_stuck = ratio < _TINY_UPDATE and (is_at_chance or math.isnan(over_chance))
        # With ordinary updates, a slight fall at the level of chance is only the outputs finding the labels' mean.
        fall = _fall(losses[_SETTLING:], 0.03 if ratio > _ORDINARY_UPDATE else 0.002)
        if fall > _FALLING or not (is_stuck or is_at_chance):
            return
        is_final = is_last or run.steps >= _MOST_STEPS
        has_settled = late.mean() < 0.95 * first
        is_cautious = _CAUTIOUS_UPDATES[0] < ratio < _CAUTIOUS_UPDATES[1]
        is_early = run.steps < (_MOST_STEPS if is_cautious else 0 if is_stuck else _SLOW_START)
        # A language model first learns how frequent its tokens are, and can rest there for thousands of steps.
        is_early |= self._predicts_tokens and not is_stuck
        if run.is_warming_up or is_early or fall > (2 if is_final else 1):
            self.is_done = is_final
            self.doubt = "the loss is still flat, and more steps will tell"
            run.keeps_losses_until = _MOST_STEPS
            return
        headline = f"The loss has stalled at {late.mean():.3g}" if has_settled else "The loss has not fallen"
        guess = ", no better than a constant guess" if is_at_chance else ""
        details = f"In {len(losses)} steps it went from {first:.3g} to {late.mean():.3g}{guess}."
        details += f" A step changes the weights by {ratio:.1g} of their size."
        self.conclude([type(run.module).__name__], headline, self._cure(ratio), details)

    def _cure(self, ratio: float) -> str:
        peak = max(self.run.ratios.values())
        if causes := sorted(self.run.found & _CAUSES):
            return f"The finding of {causes[0]} may be the cause: mend that first."
        if peak > _LARGE_UPDATE:
            return f"Lower the learning rate, as a step changed them by {_share(peak)}, and check the labels."
        if not peak:
            return "Check that the optimizer steps, with gradients and at a rate that matters."
        if ratio < _SMALL_UPDATE:
            return "Raise the learning rate."
        return "Check that the labels belong to the inputs, and that the inputs reach the output."
