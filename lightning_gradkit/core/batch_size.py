"""The number of samples in a batch of unknown structure."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import islice
from numbers import Integral
from typing import Any, cast

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .nested import children_of

# The search runs on every batch, and a batch may hold long lists or refer to itself.
_MAX_DEPTH = 4
_MAX_PARTS = 32
_PLAIN_VALUES = (str, bytes, int, float, type(None), type)
_SIZE_NAMES = ("num_graphs", "batch_size")  # as batches of graphs and of sampled nodes state it

_Measure = Callable[[Any], int | None]


def sample_count(batch: Any, count: Callable[[Any], int] | None = None) -> int | None:
    """By ``count``, or else by the first part that has a size of its own, or else by the first list of strings.

    A batch object's own length thus counts before that of the arrays inside it. None if nothing tells.
    """
    if batch is None:
        return None
    if count is not None:
        return int(count(batch))
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is Tensor and (shape := first.shape):  # nearly every batch
        return shape[0]
    try:
        size = _search(batch, _own_size, _MAX_DEPTH)
        return _search(batch, _text_count, _MAX_DEPTH) if size is None else size
    except Exception:  # a batch's properties are its author's code, and may raise anything
        logging.getLogger("lightning_gradkit").debug("The size of a batch cannot be told.", exc_info=True)
        return None


def _search(item: Any, measure: _Measure, depth: int) -> int | None:
    if isinstance(item, _PLAIN_VALUES):
        return None
    size = measure(item)
    if size is not None or depth == 0:
        return size
    for part in islice(_parts(item), _MAX_PARTS):
        size = _search(part, measure, depth - 1)
        if size is not None:
            return size
    return None


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Tensor):
        return ()
    if (children := children_of(item)) is not None:
        return (child for _, child in children)
    if callable(getattr(type(item), "keys", None)) and _has(item, "__getitem__"):
        return (item[key] for key in item.keys())  # noqa: SIM118 - iterating the object may give something else
    if _has(item, "__next__"):  # a step that fetches for itself: the loader's own tensors are no batch
        return ()
    return getattr(item, "__dict__", {}).values()


def _own_size(item: Any) -> int | None:
    if isinstance(item, Tensor):
        return item.size(0) if item.ndim else None
    if type(item) in (list, tuple):
        return _annotated_sample_count(item)
    if type(item) is dict:
        return None
    if isinstance(item, PackedSequence):
        return int(item.batch_sizes[0])
    for name in _SIZE_NAMES:
        if _has(item, name) and isinstance(getattr(item, name, None), Integral):
            return int(getattr(item, name))
    shape = getattr(item, "shape", None) if _has(item, "shape") else None
    if isinstance(shape, tuple):
        return int(shape[0]) if shape and isinstance(shape[0], Integral) else None
    return _own_length(item)


def _own_length(item: Any) -> int | None:
    """``len(item)``, unless that only counts the item's fields."""
    if not isinstance(item, Sized) or _has(item, "__next__"):
        return None
    try:
        length = len(item)
    except (TypeError, NotImplementedError):
        return None
    return None if length == _field_count(item) else length


def _field_count(item: Any) -> int | None:
    if isinstance(item, tuple):
        return tuple.__len__(item)
    if isinstance(item, list):
        return list.__len__(item)
    if hasattr(type(item), "keys"):
        keys = item.keys() if callable(item.keys) else item.keys
        return sum(1 for _ in keys)
    if dataclasses.is_dataclass(item) and _has(item, "__iter__"):
        fields = list(_parts(item))
        if fields and next(iter(cast(Any, item)), None) is fields[0]:  # it unpacks like a tuple
            return len(fields)
    return None


def _annotated_sample_count(item: Any) -> int | None:
    """Detection loaders stack nothing: they give a list of images and a list of dicts, one of each a sample."""
    if len(item) != 2 or not isinstance(item[0], (list, tuple)) or not isinstance(item[1], (list, tuple)):
        return None
    inputs, targets = item
    paired = len(inputs) == len(targets) > 0 and isinstance(inputs[0], Tensor) and isinstance(targets[0], Mapping)
    return len(inputs) if paired else None


def _text_count(item: Any) -> int | None:
    is_text = isinstance(item, (list, tuple)) and item and all(isinstance(text, str) for text in item)
    return len(item) if is_text else None


def _has(item: Any, name: str) -> bool:
    """Unlike ``hasattr``, it makes no attribute dict raise a KeyError, or add the name."""
    return hasattr(type(item), name) or (not isinstance(item, Mapping) and name in getattr(item, "__dict__", ()))
