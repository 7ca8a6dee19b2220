"""Checks for constructor arguments, which accept values as YAML and command lines deliver them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any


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
    except (TypeError, ValueError):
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
    return choice(name, value, ("true", "false", "1", "0")) in ("true", "1")


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    result = str(value).strip().lower()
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
