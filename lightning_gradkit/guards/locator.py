"""Finding the module in which a non-finite value first appears."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from ..core.compat import local_shard
from ..core.names import without_wrappers


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    apply_to_collection(value, Tensor, note, allow_frozen=True)
    return found


def _is_bad(value: Any) -> bool:
    """NaN or inf anywhere in nested outputs."""
    tensors = (local_shard(tensor.detach()) for tensor in _tensors(value))
    return any(not (t if t.layout is torch.strided else t.to_dense()).isfinite().all() for t in tensors)


class Locator(ExitStack):
    """Watches the forward and backward passes inside the block.

    ``finding`` is then (module name, sentence), or None if every module was fine. Inner modules finish first,
    so the innermost one at fault is named.
    """

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._forward: tuple[str, str] | None = None
        self._backward: tuple[str, str] | None = None
        self._watched: set[Any] = set()
        self._entries: list[tuple[bool, set[Any]]] = []
        for name, module in root.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                leave = partial(self._leave, without_wrappers(name))
                self.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                self.enter_context(module.register_forward_hook(leave))

    @property
    def finding(self) -> tuple[str, str] | None:
        return self._forward or self._backward

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # Taken before the call, which may write into its input.
        inputs = _tensors((args, kwargs))
        self._entries.append((self._forward is None and _is_bad(inputs), {t.grad_fn for t in inputs}))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        bad_input, boundary = self._entries.pop()
        if self._forward is None and self._spreads(output):
            cause = "Its input was already non-finite." if bad_input else "Its input was finite."
            self._forward = name, f"The first non-finite output came from {name}. {cause}"
        # The autograd nodes between input and output that no inner module has claimed are this module's.
        nodes = [tensor.grad_fn for tensor in _tensors(output)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in boundary and node not in self._watched:
                self._watched.add(node)
                self.enter_context(node.register_hook(partial(self._check_gradient, name)))
                nodes.extend(earlier for earlier, _ in node.next_functions)

    @staticmethod
    def _spreads(output: Any) -> bool:
        """-inf outside the graph is an attention mask."""
        tensors = _tensors(output)
        return _is_bad([t if t.requires_grad or t.is_complex() else t[~t.isneginf()] for t in tensors])

    def _check_gradient(self, name: str, produced: Any, received: Any) -> None:
        if self.finding is None and _is_bad(produced):
            if _is_bad(received):
                self._backward = name, f"The gradient was already non-finite when it reached {name}."
            else:
                self._backward = name, f"The first non-finite gradient came from the backward of {name}."
