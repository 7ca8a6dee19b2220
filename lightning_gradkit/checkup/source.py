"""What the user's code says: the line of a call, and the names that a module's methods mention."""

import linecache
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import nn

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "contextlib")
_OWN_PACKAGES = (__package__, f"{__package__.rpartition('.')[0]}.engine")
_INSTALLED = ("site-packages", "dist-packages")
_MAX_CALL_LINES = 8


@dataclass(frozen=True)
class Site:
    """Where a torch function was called.

    Attributes:
        line: ``file:line`` in the user's code, or in a library's if the user's is not on the stack.
        text: The source of the call that left torch, empty if it cannot be read.
        module: The innermost module that was running.
    """

    line: str
    text: str
    module: nn.Module | None


def _is_plumbing(module_name: str) -> bool:
    return module_name.partition(".")[0] in _FRAMEWORKS or module_name.startswith(_OWN_PACKAGES)


def _is_installed(filename: str) -> bool:
    return any(part in _INSTALLED for part in Path(filename).parts)


def is_library_class(kind: type) -> bool:
    """Whether the class comes from an installed package, whose code the user cannot mend."""
    return _is_installed(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _statement(frame: FrameType) -> str:
    text = ""
    for offset in range(_MAX_CALL_LINES):
        text += linecache.getline(frame.f_code.co_filename, frame.f_lineno + offset)
        if text.count("(") <= text.count(")"):
            break
    return text


def site_of(frame: FrameType | None, outermost: CodeType) -> Site:
    """Read the stack from ``frame`` outwards, up to the frame that runs ``outermost``."""
    callers: list[FrameType] = []
    module = None
    while frame is not None and frame.f_code is not outermost:
        if module is None and frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            module = owner if isinstance(owner, nn.Module) else None
        if not _is_plumbing(frame.f_globals.get("__name__", "")):
            callers.append(frame)
        frame = frame.f_back
    if not callers:
        return Site("an unknown line", "", module)
    named = next((caller for caller in callers if not _is_installed(caller.f_code.co_filename)), callers[0])
    file = os.path.basename(named.f_code.co_filename)
    is_cell = file.startswith("<") or file.removesuffix(".py").isdigit()  # a notebook's cells have no useful names
    return Site(f"{named.f_code.co_name if is_cell else file}:{named.f_lineno}", _statement(callers[0]), module)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def names_in(function: FunctionType) -> set[str]:
    """The attributes, globals and strings that a function mentions."""
    words = (word for code in _codes(function.__code__) for word in (*code.co_names, *code.co_consts))
    return {word for word in words if isinstance(word, str)}


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def functions_of(module: nn.Module) -> list[FunctionType]:
    """The module's methods and stored functions, and all the functions of the user's that these refer to."""
    classes = [kind for kind in type(module).__mro__ if not _is_plumbing(kind.__module__)]
    waiting = [value for owner in (*classes, module) for value in vars(owner).values()]
    found: dict[int, FunctionType] = {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, MethodType | staticmethod | classmethod):
            waiting.append(value.__func__)
        elif isinstance(value, partial):
            waiting.append(value.func)
        elif isinstance(value, property):
            waiting.append(value.fget)
        elif isinstance(value, FunctionType) and id(value) not in found:
            found[id(value)] = value
            waiting.append(vars(value).get("__wrapped__"))
            if not _is_installed(value.__code__.co_filename):
                waiting += [value.__globals__.get(name) for name in value.__code__.co_names]
                waiting += _closed_over(value)
    return list(found.values())


def numbers_in(function: Any) -> set[float]:
    """The constants that a schedule's function holds. Calling it to learn its shape could have effects."""
    values: list[Any] = []
    if isinstance(function, partial):
        values += [*function.args, *function.keywords.values()]
    elif isinstance(function, FunctionType):
        values += [*function.__code__.co_consts, *(function.__defaults__ or ()), *_closed_over(function)]
        names = function.__code__.co_names
        owners = [vars(value) for value in values if hasattr(value, "__dict__")]
        values += [owner.get(name) for owner in (function.__globals__, *owners) for name in names]
    else:
        values += getattr(function, "__dict__", {}).values()
    return {value for value in values if type(value) in (int, float)}
