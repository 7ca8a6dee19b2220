"""Following each NaN and inf from the operation or the field that it came from."""

import linecache
import math
import os
import sys
import sysconfig
from dataclasses import dataclass, replace
from enum import IntEnum
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..core.compat import local_shard
from ..core.names import without_wrappers
from ..core.nested import leaves
from ..core.sample import is_readable
from ..engine.compat import written_tensors
from . import compat

_KIT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_KIT, "demo", "")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
# The lines that called these functions are not the step's.
_ENTRIES = ("_own_copy", "step_losses", "second_run", "_trace_once", "_engine_run_backward")
_NUMBER_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


class Source(IntEnum):
    """Of several non-finite inputs, an operation's result inherits from the highest."""

    MASK = 0  # an infinite constant, which is no fault until something makes a NaN of it
    UNSEEN = 1  # made outside torch, or before the step
    OPERATION = 2
    FIELD = 3
    WEIGHT = 4


@dataclass(frozen=True)
class CodePlace:
    """A ``file.py:LINE``, and the name of the innermost module."""

    line: str
    module: str | None


@dataclass(frozen=True)
class Origin:
    """``place`` is where an operation made the value, or where the step first used it."""

    source: Source
    what: str
    place: CodePlace | None = None


def nonfinite_kind(tensor: Any) -> str | None:
    """NaN, inf or -inf. None if all entries are finite, or if they are no floating-point numbers."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _NUMBER_TYPES or tensor.is_meta or tensor.is_nested:
        return None
    values = local_shard(tensor)
    if values.layout is not torch.strided or values.isfinite().all():
        return None
    if values.isnan().any():
        return "NaN"
    return "inf" if values.is_complex() or values.isposinf().any() else "-inf"


class OriginTracer(compat.TorchDispatchMode):
    """Gives each non-finite tensor an origin. Origins belong to memory, so that views and writes pass them on."""

    supports_higher_order_operators = True

    def __init__(self, root: nn.Module, fields: dict[str, Tensor]) -> None:
        super().__init__()
        self._module_names = {id(module): without_wrappers(name) for name, module in root.named_modules()}
        self._origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._nodes: dict[int, tuple[str, CodePlace | None]] = {}  # by number: the forward operation and its place
        named = (*root.named_buffers(), *root.named_parameters())
        self._names = {each.untyped_storage(): (name, each) for name, each in named if is_readable(each)}
        for name, field in fields.items():
            if kind := nonfinite_kind(field):
                self._origins[field.untyped_storage()] = Origin(Source.FIELD, f"{name} holds {kind}")
        self._fields = set(self._origins.values())
        self.changes_field = False  # the step writes into a non-finite field, and so may have spoiled it itself

    def origin_of(self, tensor: Any) -> Origin | None:
        """None if it is finite."""
        if not (kind := nonfinite_kind(tensor)):
            return None
        memory = tensor.untyped_storage()
        if memory in self._origins:
            return self._origins[memory]
        name, owner = self._names.get(memory, ("a tensor from outside the step", None))
        is_weight = isinstance(owner, nn.Parameter)
        if kind != "NaN" and not is_weight:
            return Origin(Source.MASK, "an infinite constant")
        return Origin(Source.WEIGHT if is_weight else Source.UNSEEN, f"{without_wrappers(name)} holds {kind}")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = str(func).removeprefix("aten.").split(".")[0].strip("_")
        if getattr(func, "is_view", False) or "empty" in name:  # neither computes a value
            return func(*args, **kwargs)
        name, place, is_backward = self._locate(name)
        inputs = [value for _, value in leaves((args, kwargs))]
        written = written_tensors(func, args, kwargs)
        inherited = self._worst_origin(inputs) if written else None  # before it is overwritten
        if self._worst_origin(written) in self._fields:
            self.changes_field = True
        result = func(*args, **kwargs)
        outputs = [value for _, value in leaves((result, written))]
        if bad := [(output, kind) for output in outputs if (kind := nonfinite_kind(output))]:
            inherited = inherited if written else self._worst_origin(inputs)
        for output, kind in bad:
            if inherited is None and not is_backward and kind != "NaN" and _fills_with_infinity(name, inputs):
                origin = Origin(Source.MASK, "an infinite constant", place)
            elif inherited is None or (inherited.source is Source.MASK and (kind == "NaN" or is_backward)):
                reason = "" if inherited is None else " from an infinite constant"
                origin = Origin(Source.OPERATION, f"{name} gave {kind}{reason}", place)
            elif inherited.place is None and place is not None:
                origin = replace(inherited, place=place)
            else:
                origin = inherited
            self._origins[output.untyped_storage()] = origin
        return result

    def _worst_origin(self, inputs: list[Any]) -> Origin | None:
        """An infinity may be harmless where it stands beside a NaN."""
        found = [(each, origin) for each in inputs if (origin := self.origin_of(each)) is not None]
        ranked = [
            ((origin.source > Source.UNSEEN, bool(each.isnan().any()), origin.source), origin) for each, origin in found
        ]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def _locate(self, name: str) -> tuple[str, CodePlace | None, bool]:
        """The operation as the user knows it, its place, and whether it belongs to a backward formula."""
        place = self._users_place(sys._getframe())
        running = compat.running_node_number()
        if place is None and running is not None:
            forward_name, place = self._nodes.get(running, ("an operation", None))
            if not torch.is_grad_enabled():  # otherwise it is a checkpoint's second forward pass
                return f"the backward of {forward_name}", place, True
        self._nodes.setdefault(compat.newest_node_number(), (f"{name}()", place))
        return f"{name}()", place, False

    def _users_place(self, frame: FrameType | None) -> CodePlace | None:
        """The innermost line outside torch, and the user's own line if that lies in another library."""
        lines: list[str] = []
        module = None
        while frame is not None and frame.f_code.co_name not in _ENTRIES:
            file = frame.f_code.co_filename
            if module is None and frame.f_code.co_name == "forward":
                module = self._module_names.get(id(frame.f_locals.get("self")))
            if not file.startswith((_TORCH, _KIT)) or file.startswith(_DEMO):
                is_users = not file.startswith(_LIBRARIES) or file.startswith(_DEMO)
                if is_users or not lines:
                    lines.append(_line(file, frame.f_lineno))
                if is_users:
                    break
            frame = frame.f_back
        return CodePlace(", called from ".join(lines), module) if lines else None


def _fills_with_infinity(name: str, inputs: list[Any]) -> bool:
    """Unlike ``loss * inf``, which is the fault itself."""
    is_given = any(isinstance(each, float) and math.isinf(each) for each in inputs)
    is_arithmetic = name in ("mul()", "div()", "add()", "sub()")
    return is_given and not (is_arithmetic and any(getattr(each, "requires_grad", False) for each in inputs))


def _line(file: str, number: int) -> str:
    """A notebook cell's file has a name that means nothing, so its code is shown too."""
    name = os.path.basename(file)
    is_cell = name.startswith("<") or name.removesuffix(".py").isdecimal()
    code = linecache.getline(file, number).strip() if is_cell else ""
    return f"{name}:{number} (`{code}`)" if code else f"{name}:{number}"
