"""Hands a probe's gradients to the real backward, which then starts at the last layer's output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .compat import has_gradient_hooks

_Edge = tuple[Any, int]


def find_cut(loss: Tensor, outputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Tensors through exactly one of which every path from ``loss`` to a parameter runs, or None.

    They are the layer's outputs and the loss head's own trainable parameters. If one of them also lies behind
    another, as the encoder does for a loss with a KL term, its gradient would be counted twice.
    """
    by_edge = {(output.grad_fn, output.output_nr): output for output in outputs}
    reached, leaves = _walk([(loss.grad_fn, loss.output_nr)], by_edge)
    if not reached:
        return None
    if leaves or len(reached) > 1:
        behind = [edge for node, _ in reached for edge in node.next_functions]
        deeper, upstream = _walk(behind, reached)
        if deeper or leaves.keys() & upstream.keys():
            return None
    cut = [*reached.values(), *leaves.values()]
    return None if any(map(has_gradient_hooks, cut)) else cut  # a hook would act on its own result


def _walk(edges: Iterable[_Edge], stops: Mapping[_Edge, Tensor]) -> tuple[dict[_Edge, Tensor], dict[Any, Tensor]]:
    """The stops that the graph leads to, and the leaves that it reaches without passing one."""
    waiting = list(edges)
    seen = {None}
    reached = {}
    leaves = {}
    while waiting:
        edge = waiting.pop()
        node = edge[0]
        if edge in stops:
            reached[edge] = stops[edge]
        elif node not in seen:
            seen.add(node)
            waiting.extend(node.next_functions)
            if type(node).__name__ == "AccumulateGrad":
                leaves[node] = node.variable
    return reached, leaves


class Replay(torch.autograd.Function):
    """A loss's value, whose backward returns gradients that are already known."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, scale: float, gradients: Sequence[Any], *cut: Tensor) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        factor = outer / ctx.scale
        # The factor alone may be out of fp16's range. Autograd casts each product back.
        wide = (g if g is None else g.to(torch.promote_types(g.dtype, torch.float32)) for g in ctx.saved_tensors)
        return None, None, None, *(g if g is None else g * factor for g in wide)
