"""Changes to one object that last until an ExitStack closes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


def shadow(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Put ``value`` in front of an attribute, even of a submodule, which ``setattr`` would replace."""
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable) -> None:
    """Have ``owner.name(...)`` call ``wrapper(original, ...)``."""
    shadow(undo, owner, name, partial(wrapper, getattr(owner, name)))
