"""Shows the torch calls and module outputs of one step to listeners, and changes none of them.

The hooks are torch's global ones, which no copy or pickle of a module inherits, and which leave the fused path of
``nn.TransformerEncoderLayer`` on. They exist only while the step runs.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode

from ..core.names import short_list, without_wrappers
from ..engine.framework import pl
from ..engine.patches import wrap
from . import compat, source

_FRAMES_TO_THE_CALL = 3  # past __torch_function__ and handle_torch_function


@dataclass
class Call:
    """A call of a torch function. ``name`` has no underscores at its ends: ``relu_`` is ``relu``.

    It has returned, unless it is ``backward``, which is shown before it changes the gradients.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def input(self) -> Any:
        return self.argument(0, "input")

    def site(self) -> source.Site:
        """Valid only while a listener is being shown this call."""
        return source.site_of(inspect.currentframe(), Tracer.run.__code__)


class Compilation:
    """Finds the compiled parts of a model. A hook or a mode that reached one would have it compiled again."""

    def __init__(self, root: pl.LightningModule) -> None:
        self.root = root
        self._has_compiled = False
        self._has_hidden_parts = False
        self._searched_classes: set[type] = set()
        self.entries: list[tuple[nn.Module, str]] = []  # the attributes through which compiled code is entered
        self.names: list[str] = []

    def run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note whether the step itself compiles anything. A compiled optimizer outside it is no obstacle."""
        before = compat.compiled_frames()
        result = step(*args, **kwargs)
        self._has_compiled |= compat.compiled_frames() != before
        return result

    def encloses_step(self) -> bool:
        """A compiled ``optimizer.step`` takes in its closure, and would be compiled again for each change in us."""
        if not torch.compiler.is_compiling():
            return False
        self._has_hidden_parts = True
        return True

    def search(self) -> None:
        self.entries = []
        self.names = []
        for name, module in self.root.named_modules():
            attributes = [attribute for attribute, value in vars(module).items() if compat.is_compiled(value)]
            if attributes:
                self.entries += [(module, attribute) for attribute in attributes]
                self.names.append(without_wrappers(name) or type(module).__name__)
            elif type(module) not in self._searched_classes:
                self._searched_classes.add(type(module))
                self._has_hidden_parts |= any(map(compat.is_compiled, source.functions_of(module)))
        self._has_hidden_parts |= self._has_compiled and not self.entries

    @property
    def allows_calls(self) -> bool:
        return not self._has_hidden_parts

    @property
    def allows_layers(self) -> bool:
        return not (self._has_hidden_parts or self.entries)

    @property
    def obstacle(self) -> str | None:
        if self._has_hidden_parts:
            return "it cannot look into a step that calls code compiled by torch.compile"
        return f"it cannot look into {short_list(self.names)}, compiled by torch.compile" if self.entries else None


def _dropped_arguments(function: FunctionType, given: int) -> dict[str, Any]:
    """Some of torch's functions forget an argument when they hand over to a mode, as ``l1_loss`` does its weight.

    The first call's frame still has it.
    """
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_THE_CALL):
        frame = frame and frame.f_back
    if frame is None or frame.f_code is not function.__code__:
        return {}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    values = frame.f_locals
    return {name: values[name] for name in names[given:] if name in defaults and values[name] is not defaults[name]}


class _Mode(TorchFunctionMode):
    def __init__(self, listener: Callable[[Call], None]) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if isinstance(func, FunctionType) and len(args) + len(kwargs) < func.__code__.co_argcount:
            kwargs = _dropped_arguments(func, len(args)) | kwargs
        name = getattr(func, "__name__", "")
        if name == "backward":
            self.listener(Call(name, args, kwargs, None))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if name != "__get__" or isinstance(result, torch.Tensor):
            self.listener(Call(name.strip("_"), args, kwargs, result))
        return result


class Tracer:
    """Runs one step. The listeners must not raise."""

    def __init__(
        self,
        compilation: Compilation,
        on_layer: Callable[[nn.Module, tuple[Any, ...], Any], None],
        on_call: Callable[[Call], None] | None = None,
    ) -> None:
        self._compilation = compilation
        self._on_layer = on_layer
        self._on_call = on_call
        self._mode = _Mode(self._show_call)
        self._thread = threading.get_ident()
        self._patch = ExitStack()
        self._is_busy = False
        self.is_paused = False  # for a backward pass, in which checkpointing runs layers again

    def run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._compilation.allows_layers:
                stack.enter_context(register_module_forward_hook(self._show_layer))
            if self._on_call is not None and self._compilation.allows_calls:
                for module, attribute in self._compilation.entries:
                    wrap(stack, module, attribute, self._unwatched)
                stack.enter_context(self._patch)
                self._hide_mode()
                stack.enter_context(self._mode)
            return self._compilation.run(step, *args, **kwargs)

    def _hide_mode(self) -> None:
        """torch's attention layers leave their fused path, which rounds differently, if they notice a mode."""
        wrap(self._patch, torch.overrides, "has_torch_function", self._without_mode)

    def _without_mode(self, function: Callable[..., Any], *args: Any) -> Any:
        with compat.lifted(self._mode):
            return function(*args)

    def _unwatched(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        self._patch.close()
        try:
            with compat.lifted(self._mode):
                return function(*args, **kwargs)
        finally:
            self._hide_mode()

    def _may_look(self) -> bool:
        elsewhere = self._is_busy or self.is_paused or threading.get_ident() != self._thread
        return not elsewhere and compat.may_add_operations()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            with compat.lifted(self._mode):
                yield
        finally:
            self._is_busy = False

    def _show_call(self, call: Call) -> None:
        if self._on_call is not None and self._may_look():
            self._on_call(call)

    def _show_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() and self._may_look():
            with self._busy():
                self._on_layer(module, args, output)
