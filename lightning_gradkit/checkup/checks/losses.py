"""A loss that is given the wrong kind of value, or the wrong shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.sample import has_numbers
from ..check import Check
from ..tracer import Call, Marks

_TAKE_LOGITS = ("cross_entropy", "log_softmax", "binary_cross_entropy_with_logits")
_TAKE_LOG_PROBABILITIES = ("nll_loss", "kl_div", "ctc_loss")
_KEEP_VALUES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBackward", "Expand", "Alias"),
    *("Slice", "Select", "Index", "Split", "Unbind", "Clone", "ToCopy", "Cat", "Stack", "Mean", "Clamp"),
)
_LINEAR = ("Addmm", "Mm", "Convolution")  # whose outputs sum to 1 only by chance
_MAX_HOPS = 12
_ABOVE_ZERO = 1e-2  # log(p + eps) may be a little above 0
_SUM_TOLERANCE = 2e-2  # bf16 probabilities

_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss"}
_LOSSES |= {"soft_margin_loss"}
_SUMS = {"add", "sub", "rsub", "subtract"}
_PRODUCTS = {"mul", "multiply", "div", "truediv"}
_CASTS = {"to", "float", "double", "half", "bfloat16", "type_as", "contiguous", "clone", "detach", "neg"}
_CURVES = {"pow", "square", "abs", "sqrt", "relu", "clamp", "clip", "min", "max", "minimum", "maximum", "where"}
_ELEMENTWISE = _SUMS | _PRODUCTS | _CASTS | _CURVES | {"exp", "log", "sigmoid", "tanh", "eq", "gt", "lt"}
_ADD_AXES = {"unsqueeze", "getitem", "view", "reshape"}
_REDUCTIONS = {"mean", "sum", "nanmean", "norm", "linalg_norm", "linalg_vector_norm"}


def _origin(node: Any, hops: int = _MAX_HOPS) -> str:
    """The operation that gave a tensor its values, such as ``Softmax``. Empty if there are several."""
    if node is None or not hops:
        return ""
    if not node.name().startswith(_KEEP_VALUES):
        return node.name().partition("Backward")[0]
    origins = {_origin(parent, hops - 1) for parent, _ in node.next_functions[:2] if parent is not None}
    if origins == {"Relu"} and node.name().startswith("Mean"):  # SqueezeNet pools its rectified scores
        return ""
    return origins.pop() if len(origins) == 1 else ""


def _sums_to_one(scores: Tensor, axis: int) -> bool:
    values = scores.detach()
    if not values.ndim or values.shape[axis] < 2:
        return False
    return bool((values.amin() >= 0) & ((values.sum(axis).float() - 1).abs().amax() < _SUM_TOLERANCE))


class LossInput(Check):
    """Probabilities or rectified scores where a loss expects logits, and logits where it expects logarithms."""

    name = "loss_input"
    needs = "trace"
    calls = (*_TAKE_LOGITS, *_TAKE_LOG_PROBABILITIES, "logsumexp")

    def begin_trace(self, batch: Any) -> None:
        self._suspects: dict[str, tuple[str, str, bool]] = {}  # by line; last, whether a logsumexp excuses it
        self._saw_normalizer = False

    def on_call(self, call: Call) -> None:
        scores = call.argument(0, "log_probs" if call.name == "ctc_loss" else "input")
        if not (has_numbers(scores) and scores.requires_grad and torch.is_grad_enabled()):
            return
        origin = _origin(scores.grad_fn)
        if call.name in _TAKE_LOGITS:
            self._expect_logits(call, scores, origin)
        elif call.name in _TAKE_LOG_PROBABILITIES:
            self._expect_log_probabilities(call, scores, origin)
        else:
            self._saw_normalizer = True
            if origin == "Softmax" and "logits" in call.site().text:
                self._suspect(call, "A distribution is given probabilities as its logits", "Pass them as probs=.")

    def _expect_logits(self, call: Call, scores: Tensor, origin: str) -> None:
        axis = call.argument(1, "dim") if call.name == "log_softmax" else min(1, scores.ndim - 1)
        if origin == "Relu":
            problem = f"{call.name} is given logits that a ReLU has cut off"
            self._suspect(call, problem, "Remove the ReLU: a class that falls below 0 gets no gradient to rise again.")
            return
        if origin not in ("Softmax", "Sigmoid"):
            may_sum_to_one = isinstance(axis, int) and not call.name.startswith("binary") and origin not in _LINEAR
            if not (may_sum_to_one and _sums_to_one(scores, axis)):
                return
            origin = "Softmax"
        cure = f"Remove the {origin.lower()} in front of it, which flattens the loss and its gradients."
        self._suspect(call, f"{call.name} expects logits but is given probabilities", cure)

    def _expect_log_probabilities(self, call: Call, scores: Tensor, origin: str) -> None:
        if origin.startswith("Log") or not bool(scores.detach().amax() > _ABOVE_ZERO):
            # A contrastive loss takes its square table both ways.
            is_oblong = origin == "LogSoftmax" and scores.ndim == 2 and len(scores) != scores.shape[1]
            if call.kwargs.get("log_target") and has_numbers(call.target) and _sums_to_one(call.target, -1):
                self._suspect(call, "kl_div is told that its target is a logarithm, and it is not", "Drop log_target.")
            elif call.name == "nll_loss" and is_oblong and _sums_to_one(scores.detach()[:, :8].exp(), 0):
                self._suspect(call, "nll_loss is given a log_softmax over the batch", "Take it over the classes.")
        elif not (origin in ("Softmax", "Sigmoid") or _sums_to_one(scores, min(1, scores.ndim - 1))):
            problem = f"{call.name} expects log-probabilities but is given logits"
            self._suspect(call, problem, "Apply log_softmax first.", unless_normalized=call.name == "nll_loss")
        elif call.name != "nll_loss" or call.kwargs.get("reduction") != "none":  # so focal losses pick a probability
            problem = f"{call.name} expects log-probabilities but is given probabilities"
            self._suspect(call, problem, "Use log_softmax in place of the softmax.")

    def _suspect(self, call: Call, problem: str, cure: str, unless_normalized: bool = False) -> None:
        self._suspects.setdefault(call.site().line, (problem, cure, unless_normalized))

    def end_trace(self) -> None:
        for line, (problem, cure, unless_normalized) in self._suspects.items():
            if not (unless_normalized and self._saw_normalizer):  # a cross-entropy written by hand
                self.find([line], f"{problem}, at {line}", cure, times=2)


class _Spread(NamedTuple):
    """A tensor that stems from such a broadcast. While it is linear, its mean is still right."""

    line: str
    shapes: str
    is_linear: bool


def _mismatch(first: Tensor, second: Tensor) -> str | None:
    """The two shapes, if they differ only in axes of length 1, and in such a way that both are repeated."""
    if first.ndim == second.ndim or [n for n in first.shape if n > 1] != [n for n in second.shape if n > 1]:
        return None
    differ = any(ours != theirs for ours, theirs in zip(first.shape[::-1], second.shape[::-1], strict=False))
    return f"{tuple(first.shape)} meets {tuple(second.shape)}" if differ else None


class Broadcast(Check):
    """A loss that compares (N, 1) with (N,), and so every sample with every other.

    Pairwise losses do that on purpose. They add the axis to the outputs themselves, pair the outputs with each other,
    or go on to mask, rank or exponentiate the pairs. So arithmetic counts only if none of this precedes the mean.
    """

    name = "broadcast"
    needs = "trace"
    calls = _LOSSES | _ELEMENTWISE | _ADD_AXES | _REDUCTIONS
    _pairs_outputs = False  # in any step so far

    def begin_trace(self, batch: Any) -> None:
        self._spread = Marks()
        self._given_an_axis = Marks()
        self._by_hand: list[_Spread] = []

    def end_trace(self) -> None:
        for spread in self._by_hand if not self._pairs_outputs else ():
            self._report(spread)

    def on_call(self, call: Call) -> None:
        result = call.result
        operands = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)]
        if not operands or type(result) is not Tensor or result.is_nested:
            return
        spreads = [spread for spread in map(self._spread.of, operands) if spread]
        shapes = _mismatch(*operands[:2]) if len(operands) > 1 else None
        if call.name in _LOSSES:
            if result.requires_grad and (shapes or spreads):
                self._report(_Spread(call.site().line, shapes, False) if shapes else spreads[0])
        elif spreads:
            self._follow(call, operands, next((each for each in spreads if not each.is_linear), spreads[0]))
        elif call.name in _ADD_AXES and result.ndim > operands[0].ndim:
            self._given_an_axis.mark(result)
        elif call.name in _SUMS and len(operands) == 2 and self._are_paired_outputs(operands, result):
            self._pairs_outputs = True
        elif shapes and call.name in _SUMS | _PRODUCTS and len(operands) == 2:
            if not self._is_deliberate(*operands):
                self._spread.mark(result, _Spread(call.site().line, shapes, call.name in _SUMS))
        elif call.name in _ELEMENTWISE and any(map(self._given_an_axis.of, operands)):
            self._given_an_axis.mark(result)

    def _are_paired_outputs(self, operands: list[Tensor], result: Tensor) -> bool:
        """As in ``outputs - outputs.T``."""
        is_table = result.ndim == 2 and result.shape[0] == result.shape[1] > 1
        return is_table and all(each.numel() == len(result) and each.grad_fn is not None for each in operands)

    def _is_deliberate(self, first: Tensor, second: Tensor) -> bool:
        longer, shorter = (first, second) if first.ndim > second.ndim else (second, first)
        # Labels get an axis by mistake too, where the outputs have none.
        if self._given_an_axis.of(longer) and (shorter.is_leaf or longer.requires_grad):
            return True
        return (first.requires_grad and second.requires_grad) or first.data_ptr() == second.data_ptr()

    def _follow(self, call: Call, operands: list[Tensor], spread: _Spread) -> None:
        result = call.result
        others = [operand for operand in operands if not self._spread.of(operand)]
        if call.name in _REDUCTIONS:
            if result.numel() > 1:
                self._spread.mark(result, spread)
            elif result.requires_grad and (not spread.is_linear or "norm" in call.name):
                self._by_hand.append(spread)
        elif result.numel() == 1 or any(each.shape == result.shape or self._given_an_axis.of(each) for each in others):
            self._spread.mark(result, None)  # a mask or a weight for each pair, or a vector made a column for this
        elif call.name in _SUMS | _CASTS or (call.name in _PRODUCTS and len(operands) == 1):
            self._spread.mark(result, spread)
        elif call.name in _PRODUCTS | _CURVES and result.shape == max(operands, key=Tensor.numel).shape:
            self._spread.mark(result, spread._replace(is_linear=False))

    def _report(self, spread: _Spread) -> None:
        cure = "Give both the same shape, with squeeze or unsqueeze."
        headline = "The loss compares every sample with every other, at {names}"
        self.find([spread.line], headline, cure, f"The shape {spread.shapes}.")
