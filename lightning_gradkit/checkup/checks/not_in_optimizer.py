"""Parameters that get gradients and that nothing updates."""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor, nn

from ...core.names import short_list
from ..activations import is_layer
from ..check import Check, Find
from ..run import Run
from ..samples import Samples, Snapshot, is_plain
from ..tracer import Call

_PATIENCE = 32  # steps in which an update by hand, or by an optimizer that Lightning does not know, would show
_LEAST_STEPS = 3
_MAX_ITEMS = 256
_MAX_DEPTH = 3
_MODULE_TABLES = frozenset(vars(nn.Module()))


def _stored(name: str, value: Any, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Tensor]]:
    """The trainable tensors in an attribute that the module does not register."""
    if isinstance(value, nn.Module):
        if value.training:  # a network in eval mode is hidden on purpose, to keep it out of checkpoints
            yield from ((f"{name}.{inner}", parameter) for inner, parameter in value.named_parameters())
    elif isinstance(value, nn.Parameter) or (is_plain(value) and value.is_leaf):
        yield name, value
    elif depth and type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in islice(items, _MAX_ITEMS):
            yield from _stored(f"{name}[{key!r}]", item, depth - 1)


class NotInOptimizer(Check):
    name = "not_in_optimizer"
    needs_gradients = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._unregistered: dict[str, Tensor] = {}
        self._first_values: Samples = {}
        self._strangers: list[nn.Module] = []
        self._met: WeakSet[nn.Module] = WeakSet()
        self._known: set[int] = set()
        self._passing: dict[str, set[int]] = {}  # the steps on which such a layer was new
        self._frozen_at_first = set(run.parts.parameters) - set(run.parts.trainable())
        self._is_judged = False
        self._takes_derivatives = False

    def begin_look(self) -> None:
        parts = self.run.parts
        known = {*parts.held, *map(id, parts.parameters.values())}
        self._unregistered = {}
        for module_name, module in parts.modules.items() if not self.run.is_sharded else ():
            for attribute in vars(module).keys() - _MODULE_TABLES:
                for name, tensor in _stored(f"{module_name}.{attribute}".lstrip("."), vars(module)[attribute]):
                    if tensor.requires_grad and id(tensor) not in known:
                        known.add(id(tensor))
                        self._unregistered[name] = tensor
        self._known = known
        self._first_values = Snapshot(self._unregistered).read()
        self._is_judged = False

    def on_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self.run.parts.name_of(module) is None and self.run.module.automatic_optimization and is_layer(module):
            self._strangers.append(module)

    def on_call(self, call: Call) -> None:
        self._takes_derivatives |= call.name == "grad"

    def _may_be_an_input(self, tensor: Tensor) -> bool:
        """Such as the points of a physics-informed network, or a batch that an earlier step has stored."""
        is_in_doubt = self._takes_derivatives or self.run.looks > 1 or not self.run.compilation.allows_layers
        return is_in_doubt and not isinstance(tensor, nn.Parameter) and tensor.numel() > 1

    def after_batch(self) -> None:
        """A layer that is built inside ``forward`` is a new object on every step, and no copy of the model's."""
        strangers = [layer for layer in self._strangers if any(p.grad is not None for p in layer.parameters())]
        self._strangers = []
        shapes = {parameter.shape for parameter in self.run.parts.trainable().values()} if strangers else set()
        for layer in strangers:
            is_new = layer not in self._met
            self._met.add(layer)
            if not is_new or any(parameter.shape in shapes for parameter in islice(layer.parameters(), 1)):
                continue
            description = f"{type(layer).__name__}({layer.extra_repr()})"
            if any(id(parameter) in self._known for parameter in layer.parameters()):
                continue
            self._passing.setdefault(description, set()).add(self.run.steps)
            if len(self._passing[description]) == _LEAST_STEPS:
                self.find(
                    [description],
                    f"A new {description} is built on every step, so it is never trained or saved. "
                    "Create it once, as an attribute in __init__.",
                )

    def review(self, is_last: bool) -> None:
        run = self.run
        if self._is_judged or run.age < (_LEAST_STEPS if is_last else _PATIENCE) or not run.stepped:
            return
        self._is_judged = not run.is_looking
        run.list_parts()
        left_out = [name for name, p in run.parts.trainable().items() if id(p) not in run.parts.held]
        left_out = [name for name in left_out if name in run.ledger.reached and not run.is_set_aside(name)]
        left_out = [name for name in left_out if not run.has_moved(name)]
        self.find([name for name in left_out if name in self._frozen_at_first], _thawed)
        self.find(left_out, _left_out)
        weights = {name: tensor for name, tensor in self._unregistered.items() if not self._may_be_an_input(tensor)}
        now = Snapshot({name: tensor for name, tensor in weights.items() if tensor.grad is not None}).read()
        still = [name for name, values in now.items() if np.array_equal(values, self._first_values.get(name, ()))]
        self.find([name for name in sorted(still) if not run.is_set_aside(name)], _unregistered)


def _left_out(names: list[str]) -> str:
    return (
        f"No optimizer holds {short_list(names)}, so the gradients that arrive there change nothing. "
        "Add these parameters in configure_optimizers, or freeze them with requires_grad_(False)."
    )


def _thawed(names: list[str]) -> str:
    return (
        f"The optimizer was built before {short_list(names)} thawed, so the gradients that arrive there change "
        "nothing. Call optimizer.add_param_group when you thaw, or give the optimizer all parameters from the start."
    )


def _unregistered(names: list[str]) -> str:
    return (
        f"The model does not register {short_list(names)}, so these weights get gradients but are neither trained "
        "nor saved. Use nn.ModuleList, nn.ModuleDict or nn.Parameter in place of a plain list, dict or tensor."
    )
