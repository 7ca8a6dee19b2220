"""A loss that compares (N, 1) with (N,), and so every sample with every other.

Pairwise losses do that on purpose. They add the axis to the outputs themselves, or pair the outputs with each other, or
go on to mask, rank or exponentiate the pairs. So arithmetic counts only if none of this happens on the way to a mean.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..check import Check, Find
from ..run import Run
from ..samples import is_plain
from ..tracer import Call

_LOSSES = frozenset(
    ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss", "soft_margin_loss")
)
_SUMS = frozenset(("add", "sub", "rsub", "subtract"))
_PRODUCTS = frozenset(("mul", "multiply", "div", "truediv"))
_CASTS = frozenset(("to", "float", "double", "half", "bfloat16", "type_as", "contiguous", "clone", "detach", "neg"))
_CURVES = frozenset(
    ("pow", "square", "abs", "sqrt", "relu", "clamp", "clip", "min", "max", "minimum", "maximum", "where")
)
_ELEMENTWISE = _SUMS | _PRODUCTS | _CASTS | _CURVES | {"exp", "log", "sigmoid", "tanh", "eq", "gt", "lt"}
_ADD_AXES = frozenset(("unsqueeze", "getitem", "view", "reshape"))
_REDUCTIONS = frozenset(("mean", "sum", "nanmean", "norm", "linalg_norm", "linalg_vector_norm"))


@dataclass(frozen=True)
class _Spread:
    """A tensor that stems from such a broadcast. While it is linear, its mean is still right."""

    line: str
    shapes: str
    is_linear: bool


def _mismatch(first: Any, second: Any) -> bool:
    """Whether two shapes differ only in axes of length 1, and in such a way that both are repeated."""
    if not (is_plain(first) and is_plain(second)) or first.ndim == second.ndim:
        return False
    if [size for size in first.shape if size > 1] != [size for size in second.shape if size > 1]:
        return False
    return any(ours != theirs for ours, theirs in zip(first.shape[::-1], second.shape[::-1], strict=False))


def _are_paired_outputs(first: Tensor, second: Tensor, result: Tensor) -> bool:
    """As in ``outputs - outputs.T``."""
    is_table = result.ndim == 2 and result.shape[0] == result.shape[1] == first.numel() == second.numel() > 1
    return is_table and first.grad_fn is not None and second.grad_fn is not None


def _shapes(first: Tensor, second: Tensor) -> str:
    return f"{tuple(first.shape)} meets {tuple(second.shape)}"


class Broadcast(Check):
    name = "broadcast"
    needs_trace = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._spread = WeakIdKeyDictionary()
        self._given_an_axis = WeakIdKeyDictionary()
        self._by_hand: list[_Spread] = []
        self._pairs_outputs = False

    def end_trace(self) -> None:
        for spread in self._by_hand if not self._pairs_outputs else ():
            self._report(spread)
        self._by_hand = []
        self._spread.clear()
        self._given_an_axis.clear()

    def on_call(self, call: Call) -> None:
        result = call.result
        operands = [value for value in (*call.args, *call.kwargs.values()) if is_plain(value)]
        if not operands or not is_plain(result):
            return
        spreads = [self._spread[operand] for operand in operands if operand in self._spread]
        if call.name in _LOSSES:
            if result.requires_grad and len(operands) > 1 and _mismatch(*operands[:2]):
                self._report(_Spread(call.site().line, _shapes(*operands[:2]), False))
            elif result.requires_grad and spreads:
                self._report(spreads[0])
        elif spreads:
            self._follow(call, operands, spreads)
        elif call.name in _ADD_AXES and result.ndim > operands[0].ndim:
            self._given_an_axis[result] = True
        elif call.name in _SUMS and len(operands) == 2 and _are_paired_outputs(operands[0], operands[1], result):
            self._pairs_outputs = True
        elif call.name in _SUMS | _PRODUCTS and len(operands) == 2 and _mismatch(*operands):
            if not self._is_deliberate(*operands):
                self._spread[result] = _Spread(call.site().line, _shapes(*operands), call.name in _SUMS)
        elif call.name in _ELEMENTWISE and any(operand in self._given_an_axis for operand in operands):
            self._given_an_axis[result] = True

    def _is_deliberate(self, first: Tensor, second: Tensor) -> bool:
        longer = first if first.ndim > second.ndim else second
        shorter = second if longer is first else first
        # Labels get an axis by mistake too, where the outputs have none.
        if longer in self._given_an_axis and (shorter.is_leaf or longer.requires_grad):
            return True
        return (first.requires_grad and second.requires_grad) or first.data_ptr() == second.data_ptr()

    def _follow(self, call: Call, operands: list[Tensor], spreads: list[_Spread]) -> None:
        result = call.result
        spread = next((each for each in spreads if not each.is_linear), spreads[0])
        others = [operand for operand in operands if operand not in self._spread]
        if call.name in _REDUCTIONS:
            if result.numel() > 1:
                self._spread[result] = spread
            elif result.requires_grad and (not spread.is_linear or "norm" in call.name):
                self._by_hand.append(spread)
        elif result.numel() == 1 or any(self._is_for_pairs(other, result) for other in others):
            self._spread.pop(result, None)
        elif call.name in _SUMS | _CASTS or (call.name in _PRODUCTS and len(operands) == 1):
            self._spread[result] = spread
        elif call.name in _PRODUCTS | _CURVES and result.shape == max(operands, key=Tensor.numel).shape:
            self._spread[result] = replace(spread, is_linear=False)

    def _is_for_pairs(self, other: Tensor, result: Tensor) -> bool:
        """A mask or a weight for each pair, or a vector that was made a column for this."""
        return other.shape == result.shape or other in self._given_an_axis

    def _report(self, spread: _Spread) -> None:
        self.find(
            [spread.line],
            f"At {spread.line}: the shape {spread.shapes}, so the loss compares every sample with every other. "
            "Give both the same shape, with squeeze or unsqueeze.",
        )
