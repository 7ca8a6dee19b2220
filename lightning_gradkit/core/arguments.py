"""Checks for constructor arguments, which accept values as YAML and command lines deliver them."""

import math
import os
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any

# LightningCLI takes a function whose result is annotated as a class, such as Tensor, for a factory of that class.
BatchFunction = Callable[[Any], Any]

_ON = ("true", "yes", "on", "y", "1", "1.0")
_OFF = ("false", "no", "off", "n", "0", "0.0")
_NOTHING = ("none", "null", "")


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    allow_inf: bool = False,
) -> float:
    """Return ``value`` as a float within the bounds. YAML reads ``1e-3`` as a string, so strings count."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if math.isnan(result) or (math.isinf(result) and not allow_inf):
        raise ValueError(f"{name} must be a {'' if allow_inf else 'finite '}number, got {value!r}.")
    for words, bound, holds in (
        ("above", above, result.__gt__),
        ("at least", at_least, result.__ge__),
        ("below", below, result.__lt__),
        ("at most", at_most, result.__le__),
    ):
        if bound is not None and not holds(bound):
            raise ValueError(f"{name} must be {words} {bound:g}, got {value!r}.")
    return result


def integer(name: str, value: Any, *, at_least: int = 1, at_most: int | None = None) -> int:
    result = number(name, value, at_least=at_least, at_most=at_most)
    if not result.is_integer():
        raise ValueError(f"{name} must be a whole number, got {value!r}.")
    return int(result)


def flag(name: str, value: Any) -> bool:
    """``bool("false")`` is True, so the words are read."""
    if _word(value) not in (*_ON, *_OFF):
        raise ValueError(f"{name} must be one of true, false; got {value!r}.")
    return _word(value) in _ON


def flag_or_folder(name: str, value: Any) -> bool | str:
    """True, False, or a path as text. A folder that is named like a flag is given as ``./no`` or as a Path."""
    if isinstance(value, os.PathLike):
        return os.path.abspath(value) if _word(value) in (*_ON, *_OFF, *_NOTHING) else os.fspath(value)
    if _word(value) in (*_ON, *_OFF, *_NOTHING):
        return _word(value) in _ON
    if not isinstance(value, str):
        raise ValueError(f"{name} must be true, false or a folder, got {value!r}.")
    return value


def function(name: str, value: Any) -> Callable[..., Any] | None:
    """A function, also given by its import path, as in ``my_project.data.count_tokens``. None stays None."""
    if value is None or callable(value):
        return value
    expected = f"{name} must be a function or its import path, such as 'my_project.data.{name}'; got {value!r}"
    if not isinstance(value, str):
        raise ValueError(f"{expected}.")
    if _word(value) in _NOTHING:
        return None
    path = value.strip()
    try:
        found = pkgutil.resolve_name(f"builtins:{path}" if path.isidentifier() else path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{expected}, which cannot be imported: {error}") from error
    if not callable(found):
        raise ValueError(f"{expected}, which is a {type(found).__name__}.")
    return found


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    result = _word(value)
    if result not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}; got {value!r}.")
    return result


def listed(value: Any) -> list[Any]:
    """None as no items, and a lone value as one."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def patterns(name: str, value: Any) -> tuple[str, ...]:
    result = tuple(listed(value))
    if not all(isinstance(item, str) and item for item in result):
        raise ValueError(f"{name} takes module or parameter names, such as 'head' or 'blocks.*.mlp'.")
    return result


def norm_order(value: Any) -> float:
    return number("norm_type", value, above=0, allow_inf=True)


def _word(value: Any) -> str:
    return str(value).strip().lower()
