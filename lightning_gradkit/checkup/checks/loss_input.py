"""Probabilities where a loss expects logits, and logits where it expects log-probabilities."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..check import Check, Find
from ..run import Run
from ..samples import is_plain
from ..tracer import Call

_TAKE_LOGITS = ("cross_entropy", "log_softmax", "binary_cross_entropy_with_logits")
_TAKE_LOG_PROBABILITIES = ("nll_loss", "kl_div", "ctc_loss")
_KEEP_VALUES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBackward", "Expand", "Alias"),
    *("Slice", "Select", "Index", "Split", "Unbind", "Clone", "ToCopy", "Cat", "Stack", "Mean", "Clamp"),
)
_LINEAR = ("Addmm", "Mm", "Convolution")  # whose outputs sum to 1 only by chance
_MAX_HOPS = 12
_LEAST_STEPS = 2
_ABOVE_ZERO = 1e-2  # log(p + eps) may be a little above 0
_SUM_TOLERANCE = 2e-2  # bf16 probabilities


def _origin(node: Any, hops: int = _MAX_HOPS) -> str:
    """The operation that gave a tensor its values, such as ``Softmax``. Empty if there are several."""
    if node is None or not hops:
        return ""
    name = node.name()
    if not name.startswith(_KEEP_VALUES):
        return name.partition("Backward")[0]
    parents = [parent for parent, _ in node.next_functions[:2] if parent is not None]
    origins = {_origin(parent, hops - 1) for parent in parents}
    return origins.pop() if len(origins) == 1 else ""


def _sums_to_one(scores: Tensor, axis: int) -> bool:
    values = scores.detach().float()
    if not values.ndim or values.shape[axis] < 2:
        return False
    return bool((values.amin() >= 0) & ((values.sum(axis) - 1).abs().amax() < _SUM_TOLERANCE))


def _is_over_the_batch(scores: Tensor) -> bool:
    """A square table may be a contrastive loss, which takes it both ways."""
    if scores.ndim != 2 or len(scores) == scores.shape[1]:
        return False
    return _sums_to_one(scores.detach().exp(), 0)


class LossInput(Check):
    name = "loss_input"
    needs_trace = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._suspects: dict[str, tuple[str, bool]] = {}  # by line: the message, and whether a logsumexp excuses it
        self._saw_normalizer = False
        self._steps: Counter[str] = Counter()

    def on_call(self, call: Call) -> None:
        scores = call.argument(0, "log_probs" if call.name == "ctc_loss" else "input")
        if not (is_plain(scores) and scores.requires_grad and scores.numel()):
            return
        if call.name in _TAKE_LOGITS:
            self._expect_logits(call, scores)
        elif call.name in _TAKE_LOG_PROBABILITIES:
            self._expect_log_probabilities(call, scores)
        elif call.name == "logsumexp":
            self._saw_normalizer = True
            if _origin(scores.grad_fn) == "Softmax" and "logits" in call.site().text:
                self._suspect(call, "A distribution is given probabilities as its logits", "Pass them as probs=")

    def _expect_logits(self, call: Call, scores: Tensor) -> None:
        origin = _origin(scores.grad_fn)
        if origin not in ("Softmax", "Sigmoid"):
            axis = call.argument(1, "dim") if call.name == "log_softmax" else min(1, scores.ndim - 1)
            if call.name.startswith("binary") or origin in _LINEAR or not isinstance(axis, int):
                return
            if not _sums_to_one(scores, axis):
                return
            origin = "Softmax"
        self._suspect(
            call,
            f"{call.name} expects logits but is given probabilities, which flattens the loss and its gradients",
            f"Remove the {origin.lower()} in front of it",
        )

    def _expect_log_probabilities(self, call: Call, scores: Tensor) -> None:
        origin = _origin(scores.grad_fn)
        if origin.startswith("Log") or not bool(scores.detach().amax() > _ABOVE_ZERO):
            target = call.argument(1, "target")
            if call.kwargs.get("log_target") and is_plain(target) and _sums_to_one(target, -1):
                self._suspect(call, "kl_div is told that its target is a logarithm, and it is not", "Drop log_target")
            elif call.name == "nll_loss" and origin == "LogSoftmax" and _is_over_the_batch(scores):
                self._suspect(call, "nll_loss is given a log_softmax over the batch", "Take it over the classes, dim=1")
            return
        are_probabilities = origin in ("Softmax", "Sigmoid") or _sums_to_one(scores, min(1, scores.ndim - 1))
        if are_probabilities and call.name == "nll_loss" and call.kwargs.get("reduction") == "none":
            return  # a way to pick the true class's probability, as focal losses do
        self._suspect(
            call,
            f"{call.name} expects log-probabilities but is given {'probabilities' if are_probabilities else 'logits'}",
            "Use log_softmax in place of the softmax" if are_probabilities else "Apply log_softmax first",
            unless_normalized=call.name == "nll_loss" and not are_probabilities,
        )

    def _suspect(self, call: Call, problem: str, advice: str, unless_normalized: bool = False) -> None:
        if torch.is_grad_enabled():
            line = call.site().line
            self._suspects.setdefault(line, (f"At {line}: {problem}. {advice}.", unless_normalized))

    def end_trace(self) -> None:
        for line, (message, unless_normalized) in self._suspects.items():
            if not (unless_normalized and self._saw_normalizer):  # a cross-entropy written out by hand
                self._steps[line] += 1
                if self._steps[line] >= _LEAST_STEPS:
                    self.find([line], message)
        self._suspects = {}
        self._saw_normalizer = False
