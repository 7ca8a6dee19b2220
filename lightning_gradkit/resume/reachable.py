"""A bounded search through the attributes and containers that an object holds."""

from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..engine.framework import pl

_MAX_DEPTH = 6
_MAX_OBJECTS = 5000  # not counting layers
_MAX_ITEMS = 64  # a longer container holds samples, not settings
_CONTAINERS = (dict, list, tuple)
_SIMPLE = frozenset({type(None), bool, int, float, str, bytes, set})
_OPAQUE = (Tensor, np.ndarray, type, ModuleType, FunctionType, MethodType, pl.Trainer, pl.loggers.Logger)


class Place(NamedTuple):
    """The holder and the key rather than the value, so that a value which is replaced is followed."""

    holder: Any
    key: Any

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key)
        return self.holder[self.key] if self.key < len(self.holder) else None

    def set(self, value: Any) -> None:
        self.holder[self.key] = value


def search(
    root: object, kinds: tuple[type, ...], counters: tuple[str, ...] = (), max_items: int = _MAX_ITEMS
) -> Iterator[tuple[str, Place]]:
    """The paths and places of all values of these ``kinds``, and of integer attributes named as ``counters``."""
    queue = deque([("", root, 0)])
    seen: set[int] = set()
    budget = _MAX_OBJECTS
    while queue and budget:
        path, parent, depth = queue.popleft()
        is_container = isinstance(parent, _CONTAINERS)
        holder: Any = parent if is_container else getattr(parent, "__dict__", None)
        if id(parent) in seen or not isinstance(holder, _CONTAINERS):
            continue
        # A model's layers are followed to any depth.
        holds_layers = path.endswith("._modules")
        is_layer = isinstance(parent, nn.Module)
        if is_container and len(holder) > max_items and not holds_layers:
            continue
        seen.add(id(parent))
        if not (holds_layers or is_layer or path.endswith(("._parameters", "._buffers"))):
            budget -= 1
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if type(value) in _SIMPLE:
                if type(value) is int and not is_container and key in counters:
                    yield f"{path}.{key}", Place(holder, key)
                continue
            if isinstance(value, _CONTAINERS) and not value:
                continue
            if not isinstance(key, (str, int)) or key == "_iterator":
                continue
            if isinstance(value, kinds):
                yield f"{path}.{key}", Place(holder, key)
            if holds_layers or (is_layer and key == "_modules"):
                queue.append((f"{path}.{key}", value, depth))
            elif depth < _MAX_DEPTH and not isinstance(value, _OPAQUE):
                queue.append((f"{path}.{key}", value, depth + 1))
