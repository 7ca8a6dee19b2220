"""A loss that never fell.

A flat loss is normal for a converged model, a GAN, a policy or a student whose teacher moves. So it counts only if it
is no better than a constant guess at the batches' own labels, or if the updates are too small to matter.
"""

import math
import statistics
from typing import Any, NamedTuple

import numpy as np
from torch.utils.weak import WeakIdKeyDictionary

from ..check import Check, Find
from ..run import EARLY_STEPS, Run
from ..samples import is_plain, pick, tensors_in, to_numpy
from ..tracer import Call

_KINDS = {
    "cross_entropy": "classes",
    "nll_loss": "classes",
    "binary_cross_entropy": "binary",
    "binary_cross_entropy_with_logits": "binary",
    "mse_loss": "squared",
    "sub": "squared",
    "l1_loss": "absolute",
}
_CAUSES = frozenset(("no_gradient", "schedule", "not_in_optimizer", "broadcast", "batch_dimension", "dead_units"))
_LEAST_STEPS = 64  # for a verdict on tiny updates at the end of a short fit
_SLOW_START = 150  # steps that a healthy model may spend at chance
_MOST_STEPS = 1000
_FIRST_STEPS = 8
_SETTLING = 16  # steps in which the outputs only find the labels' mean
_MATCH = 0.25  # how far the step's loss may be from the term that was seen
_AT_CHANCE = 0.985
_HAS_FALLEN = 0.8
_LEAST_TREND = 0.002
_SETTLING_TREND = 0.03
_FLAT = 1.0  # standard errors of the slope
_FLAT_AT_THE_END = 2.0
_FALLING = 4.0
_TINY_UPDATE = 1e-6
_SMALL_UPDATE = 1e-4
_CAUTIOUS_UPDATES = (1e-5, 2e-4)  # as in fine-tuning, where a few hundred steps show no fall
_ORDINARY_UPDATE = 1e-3
_LARGE_UPDATE = 0.08


class _Term(NamedTuple):
    """A supervised loss that a traced step computed."""

    step: int
    kind: str
    value: float
    labels: np.ndarray


def _constant_guess(kind: str, labels: np.ndarray) -> float:
    """The loss of the best guess that ignores the input."""
    if kind == "squared":
        return float(labels.var())
    if kind == "absolute":
        return float(np.abs(labels - np.median(labels)).mean())
    if kind == "classes":
        shares = np.unique(labels[labels >= 0], return_counts=True)[1] / max(1, (labels >= 0).sum())
    else:
        shares = np.array([labels.mean(), 1 - labels.mean()])
    return float(-sum(share * math.log(share) for share in shares if share > 0))


def _fall(losses: np.ndarray, least_share: float) -> float:
    """By how many standard errors a straight line through the losses slopes down. 0 if too little to matter."""
    time = np.linspace(-0.5, 0.5, len(losses))
    slope = time @ losses / (time @ time)
    error = (losses - losses.mean() - slope * time).std() / math.sqrt(time @ time)
    return 0.0 if -slope < least_share * losses.mean() else float(-slope / max(error, 1e-30))


class NotLearning(Check):
    name = "not_learning"
    needs_ratios = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._labels = WeakIdKeyDictionary()
        self._terms: list[_Term] = []

    def begin_trace(self, batch: Any) -> None:
        for tensor in tensors_in(batch) if self.run.steps < EARLY_STEPS else ():
            self._labels[tensor] = True

    def end_trace(self) -> None:
        self._labels.clear()

    def _is_label(self, value: Any) -> bool:
        return is_plain(value) and value in self._labels

    def on_call(self, call: Call) -> None:
        if is_plain(call.result) and self._is_label(call.input) and not call.result.requires_grad:
            others = [value for value in call.args[1:] if is_plain(value) and value.is_floating_point()]
            if all(map(self._is_label, others)):  # reshaped, reordered or scaled, but through no layer
                self._labels[call.result] = True
        if call.name not in _KINDS or not (is_plain(call.result) and call.result.requires_grad):
            return
        labels = next(filter(self._is_label, (call.argument(1, "target"), call.input)), None)
        is_weighted = call.kwargs.get("weight") is not None or call.kwargs.get("pos_weight") is not None
        if labels is None or is_weighted or labels.is_complex() or not labels.numel():
            return
        kind = _KINDS[call.name]
        if (kind == "classes") != labels.is_floating_point():
            values = call.result.detach().float()
            value = float((values.square() if call.name == "sub" else values).mean())
            self._terms.append(_Term(self.run.steps, kind, value, to_numpy(pick(labels))))

    def _over_chance(self) -> float:
        """The loss over a constant guess's, on the same labels. NaN unless one supervised term makes up the loss."""
        terms = [term for term in self._terms if term.step >= _SETTLING]
        main = [t for t in terms if abs(t.value - self.run.losses.get(t.step, math.nan)) <= _MATCH * t.value]
        if len({term.kind for term in main}) != 1 or 2 * len(main) <= len({term.step for term in terms}):
            return math.nan
        guess = _constant_guess(main[0].kind, np.concatenate([term.labels for term in main]))
        return statistics.mean(term.value for term in main) / guess if guess else math.nan

    def review(self, is_last: bool) -> None:
        run = self.run
        if run.steps < (_LEAST_STEPS if is_last else EARLY_STEPS):
            return
        self.is_done = True
        run.keeps_losses_until = 0
        losses = np.array(list(run.losses.values()))
        if not run.is_fresh or len(run.trainer.optimizers) > 1 or len(losses) < _LEAST_STEPS or not run.ratios:
            return
        if not (np.isfinite(losses).all() and (losses > 0).all()):
            return
        first = losses[:_FIRST_STEPS].mean()
        late = losses[len(losses) // 2 :]
        if late.mean() < _HAS_FALLEN * (first - late.std() / math.sqrt(_FIRST_STEPS)) or late.std() > late.mean():
            return  # it fell, or is too noisy to tell
        ratio = statistics.median(run.ratios.values())
        over_chance = self._over_chance()
        is_at_chance = over_chance >= _AT_CHANCE
        is_stuck = ratio < _TINY_UPDATE and (is_at_chance or math.isnan(over_chance))
        # With ordinary updates, a slight fall at the level of chance is only the outputs finding the labels' mean.
        fall = _fall(losses[_SETTLING:], _SETTLING_TREND if ratio > _ORDINARY_UPDATE else _LEAST_TREND)
        if fall > _FALLING or not (is_stuck or (is_at_chance and run.steps >= _SLOW_START)):
            return
        is_final = is_last or run.steps >= _MOST_STEPS
        is_cautious = _CAUTIOUS_UPDATES[0] < ratio < _CAUTIOUS_UPDATES[1] and run.steps < _MOST_STEPS
        if run.is_warming_up or is_cautious or fall > (_FLAT_AT_THE_END if is_final else _FLAT):
            self.is_done = is_final  # in doubt: more steps will tell
            run.keeps_losses_until = _MOST_STEPS
            return
        guess = ", no better than a constant guess" if is_at_chance else ""
        self.conclude(
            [type(run.module).__name__],
            f"The loss has not fallen in {len(losses)} steps: it went from {first:.3g} to {late.mean():.3g}{guess}. "
            f"A step changes the weights by {ratio:.1g} of their size, {self._hint(ratio)}.",
        )

    def _hint(self, ratio: float) -> str:
        peak = max(self.run.ratios.values())
        if causes := sorted(self.run.found & _CAUSES):
            return f"and the finding of {causes[0]} may be the cause. Mend that first"
        if peak > _LARGE_UPDATE:
            return f"and at times by {peak:.0%}. Lower the learning rate, and check the labels"
        if not peak:
            return "so nothing is trained. Check that the optimizer steps, with gradients and at a rate that matters"
        if ratio < _SMALL_UPDATE:
            return "which is very little. Raise the learning rate"
        return "which is ordinary. Check that the labels belong to the inputs, and that the inputs reach the output"
