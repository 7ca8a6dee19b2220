"""The number of samples in a batch of unknown structure."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


def function_of_batch(name: str, value: Any) -> Callable[[Any], Any] | None:
    if value is not None and not callable(value):
        raise ValueError(f"{name} must be a function of the batch, got {value!r}.")
    return value


def sample_count(batch: Any, count: Callable[[Any], int] | None = None) -> int | None:
    """By ``count``, or else the length of the first array, or else of the first list of strings."""
    if batch is None:
        return None
    if count is not None:
        return int(count(batch))
    size = _first(batch, _array_length)
    return _first(batch, _text_count) if size is None else size


def _array_length(item: Any) -> int | None:
    if hasattr(item, "num_graphs"):  # the arrays of a batch of graphs count nodes
        return int(item.num_graphs)
    if getattr(item, "is_nested", False):  # has no shape
        return item.size(0)
    shape = getattr(item, "shape", None)
    return int(shape[0]) if isinstance(shape, tuple) and shape else None


def _text_count(item: Any) -> int | None:
    is_text = isinstance(item, (list, tuple)) and item and all(isinstance(text, str) for text in item)
    return len(item) if is_text else None


def _first(item: Any, measure: Callable[[Any], int | None]) -> int | None:
    if (size := measure(item)) is not None:
        return size
    if isinstance(item, Mapping):
        item = list(item.values())
    elif dataclasses.is_dataclass(item):
        item = [getattr(item, field.name) for field in dataclasses.fields(item)]
    for part in item if isinstance(item, (list, tuple)) else ():
        if (size := _first(part, measure)) is not None:
            return size
    return None
