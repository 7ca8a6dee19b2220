"""Other people's callbacks, and copies of their state."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor

from ..engine.framework import pl

_PACKAGE = __name__.partition(".")[0]


def foreign_callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    """All but the kit's, which look after their own resume, and those that only save or show."""
    passive = (pl.callbacks.ModelCheckpoint, pl.callbacks.ProgressBar)
    everyone = trainer.callbacks  # type: ignore[attr-defined]
    return [each for each in everyone if not isinstance(each, passive) and not is_ours(each)]


def is_ours(callback: pl.Callback) -> bool:
    return type(callback).__module__.partition(".")[0] == _PACKAGE


def overrides(owner: Any, *hooks: str, base: type = pl.Callback) -> bool:
    """Whether a callback or the module has its own version of any of these hooks, in its class or as an attribute."""
    if isinstance(owner, pl.LightningModule):
        base = pl.LightningModule
    return any(getattr(getattr(owner, hook, None), "__func__", None) is not getattr(base, hook) for hook in hooks)


def tensors_in(state: Any, path: tuple = ()) -> Iterator[tuple[tuple, Tensor]]:
    """The tensors in nested dicts and lists, each with the keys that lead to it."""
    if isinstance(state, Tensor):
        yield path, state
    elif isinstance(state, (Mapping, list, tuple)):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from tensors_in(item, (*path, key))


def copy_of(state: Any, like: Any = None) -> Any:
    """A deep copy, also of tensors that belong to a graph, each on the device of its counterpart in ``like``."""
    counterparts = dict(tensors_in(like))
    copies = {
        id(tensor): tensor.detach().to(counterparts.get(path, tensor).device, copy=True)
        for path, tensor in tensors_in(state)
    }
    return deepcopy(state, copies)
