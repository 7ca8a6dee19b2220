"""Changes to one object that last until an ExitStack closes, and that no copy or pickle of it inherits."""

import inspect
import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

_ABSENT = object()


class Inherited:
    """The class's own method, for one that pickle cannot find because a decorator has changed its name."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.owner), self.name)(self.owner, *args, **kwargs)


class _Patch:
    """Stands in for a method, and shows its name, signature and attributes."""

    def __init__(self, replacement: Callable, original: Callable, name: str, covered: Any) -> None:
        update_wrapper(self, original, updated=())
        self.replacement = replacement
        self.original = original
        self.patched_name = name
        self.covered = covered  # what the owner's __dict__ held before
        self.is_lifted = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    @property
    def __func__(self) -> Callable:
        """A scheduler that is made during a fit unbinds ``optimizer.step`` in this way."""
        return lambda _owner, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.covered is _ABSENT and inspect.ismethod(self.original) and self.original.__name__ != self.patched_name:
            return Inherited, (self.original.__self__, self.patched_name)
        return operator.getitem, ((self.original,), 0)  # the original, with no trace of the kit

    def lift(self, own: dict[str, Any]) -> None:
        """If someone has wrapped this patch since, theirs stays, and this one only passes calls on."""
        self.replacement = self.original
        self.is_lifted = True
        while isinstance(top := own.get(self.patched_name), _Patch) and top.is_lifted:
            _restore(own, self.patched_name, top.covered)


def _restore(own: dict[str, Any], name: str, covered: Any) -> None:
    if covered is _ABSENT:
        own.pop(name, None)
    else:
        own[name] = covered


def shadow(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Put ``value`` in front of an attribute, even of a submodule, which ``setattr`` would replace.

    A function that stands in for a method is copied and pickled as that method, so it may be a closure.
    """
    own = vars(owner)
    covered = own.get(name, _ABSENT)
    original = getattr(owner, name, None)
    if callable(value) and callable(original):
        value = _Patch(value, original, name, covered)
        undo.callback(value.lift, own)
    else:
        undo.callback(_restore, own, name, covered)
    own[name] = value


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable) -> None:
    """Have ``owner.name(...)`` call ``wrapper(original, ...)``."""
    shadow(undo, owner, name, partial(wrapper, getattr(owner, name)))


class Hook:
    """A function for one of torch's hook tables. In a copy or pickle of the module, it does nothing."""

    def __init__(self, function: Callable | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return None if self.function is None else self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
