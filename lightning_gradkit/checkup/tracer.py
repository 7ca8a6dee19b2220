"""Shows the torch calls and module outputs of one step to listeners, and changes none of them.

The hooks exist only while the step runs, and no copy or pickle of a module inherits them.
"""

import inspect
import linecache
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ..core.names import short_list, without_wrappers
from ..engine.patches import wrap
from . import compat
from .inspection import fields_of

_FRAMES_TO_THE_CALL = 3  # past __torch_function__ and handle_torch_function
_STEPS = ("training_step", "validation_step")  # of the strategy
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "contextlib")
_OWN_PACKAGES = (__package__, f"{__package__.rpartition('.')[0]}.engine")
# In eval mode these leave their fused path, which rounds differently, if they notice a mode or a hook.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def _is_framework(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__", "")
    return name.partition(".")[0] in _FRAMEWORKS or name.startswith(_OWN_PACKAGES)


def is_installed(file: str | None) -> bool:
    return "site-packages" in str(file) or "dist-packages" in str(file)


def is_library_class(kind: type) -> bool:
    """Whether the class comes from an installed package, whose code the user cannot mend."""
    return is_installed(getattr(sys.modules.get(kind.__module__), "__file__", None))


class Site(NamedTuple):
    """Where a torch function was called."""

    line: str  # file:line in the user's code, or in a library's if the user's is not on the stack
    text: str  # the source of the call that left torch, if it can be read
    module: nn.Module | None  # the innermost that was running
    is_in_step: bool  # and not in a hook or a callback beside it


class Call(NamedTuple):
    """A call of a torch function. It has returned, unless it is ``backward``."""

    name: str  # without underscores at its ends: relu_ is relu
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("input")

    @property
    def target(self) -> Any:
        return self.argument(1, "target")

    @property
    def operands(self) -> Sequence[Any]:
        """The arguments, or the list that a function such as ``cat`` takes."""
        return self.input if isinstance(self.input, list | tuple) else self.args

    def site(self) -> Site:
        """Valid only while a listener is being shown this call."""
        frame: FrameType | None = sys._getframe(1)  # this frame's own locals would form a cycle, and hold the step's
        callers = []
        module = None
        while frame is not None and not (_is_framework(frame) and frame.f_code.co_name in _STEPS):
            owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            module = owner if module is None and isinstance(owner, nn.Module) else module
            if not _is_framework(frame):
                callers.append(inspect.getframeinfo(frame, 0))
            frame = frame.f_back
        if not callers:
            return Site("an unknown line", "", module, frame is not None)
        named = next((caller for caller in callers if not is_installed(caller.filename)), callers[0])
        file = os.path.basename(named.filename)
        is_cell = file.startswith("<") or file.removesuffix(".py").isdigit()  # a notebook's cells have no useful names
        text = ""
        for line in linecache.getlines(callers[0].filename)[callers[0].lineno - 1 :]:
            text += line
            if text.count("(") <= text.count(")"):
                break
        return Site(f"{named.function if is_cell else file}:{named.lineno}", text, module, frame is not None)


class Marks(dict):
    """Notes on tensors, by identity. It keeps no tensor alive."""

    def mark(self, tensor: Any, note: Any = True) -> None:
        self[id(tensor)] = weakref.ref(tensor), note

    def of(self, value: Any) -> Any:
        """None for a value without a note."""
        entry = self.get(id(value))
        return entry[1] if entry is not None and entry[0]() is value else None


class Fields(Marks):
    """For each tensor of a traced step that stems from the batch alone, the path of its field."""

    def __init__(self, batch: Any) -> None:
        for path, tensor in fields_of(batch).items():
            self.mark(tensor, path)

    def follow(self, call: Call) -> None:
        """A field stays one while it is reshaped, reordered or scaled, but goes through no layer."""
        result = call.input if call.name == "setitem" else call.result
        if isinstance(result, Tensor) and not result.requires_grad and not call.name.endswith("_like"):
            paths = [(self.of(each), each) for each in call.operands if isinstance(each, Tensor)]
            known = [path for path, _ in paths if path is not None]
            if known and not any(path is None and each.is_floating_point() for path, each in paths):
                self.mark(result, known[0])


class Compilation:
    """Finds the compiled parts of a model. A hook or a mode that reached one would have it compiled again."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.has_run = False
        self.has_hidden_code = False
        self.entries: list[tuple[str, nn.Module, str]] = []  # the attributes through which compiled code is entered
        self._frames_watched = 0  # torch's count of compiled frames, when a step was last watched
        self._may_have_missed = False
        self._has_compiled = False
        self.note_unwatched_compiles()

    def note_unwatched_compiles(self) -> None:
        """Steps are about to be watched. What was compiled before will run without raising torch's count."""
        self._may_have_missed |= compat.compiled_frames() != self._frames_watched

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note whether the step itself compiles anything. A compiled optimizer outside it is no obstacle."""
        before = compat.compiled_frames()
        yield
        self._frames_watched = compat.compiled_frames()
        self._has_compiled |= self._frames_watched != before
        self.has_run = True

    def encloses_step(self) -> bool:
        """A compiled ``optimizer.step`` takes in its closure, and would be compiled again for each change in us."""
        if not torch.compiler.is_compiling():
            return False
        self.has_hidden_code = True
        return True

    def search(self) -> None:
        modules = list(self.root.named_modules())
        held = [(name, module, key, value) for name, module in modules for key, value in vars(module).items()]
        self.entries = [entry[:3] for entry in held if callable(entry[3]) and compat.is_compiled(entry[3])]
        self.has_hidden_code |= self._has_compiled and not self.entries
        if self._may_have_missed:
            self._may_have_missed = False
            kinds = {kind for _, module in modules for kind in type(module).__mro__}
            files = {sys.modules.get(kind.__module__) for kind in kinds if not is_library_class(kind)} - {None}
            values = [value for owner in (*kinds, *files) for value in vars(owner).values()]
            self.has_hidden_code |= any(type(value) is FunctionType and compat.is_compiled(value) for value in values)

    @property
    def obstacle(self) -> str | None:
        if self.has_hidden_code:
            return "it cannot look into a step that calls code compiled by torch.compile"
        names = sorted({without_wrappers(name) or type(module).__name__ for name, module, _ in self.entries})
        return f"it cannot look into {short_list(names)}, compiled by torch.compile" if names else None


def _dropped_arguments(function: FunctionType, given: int) -> dict[str, Any]:
    """Some of torch's functions forget an argument when they hand over to a mode, as ``l1_loss`` does its weight."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_THE_CALL):
        frame = frame and frame.f_back
    if frame is None or frame.f_code is not function.__code__:
        return {}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    values = frame.f_locals
    return {name: values[name] for name in names[given:] if name in defaults and values[name] is not defaults[name]}


def _without_tracers(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    """How a module's table of hooks is copied and pickled during a trace."""
    others = [(key, hook) for key, hook in table.items() if not isinstance(getattr(hook, "__self__", None), Tracer)]
    return OrderedDict, (), None, None, iter(others)


class Tracer(TorchFunctionMode):
    """Watches one step. The listeners must not raise.

    Attributes:
        is_paused: For a backward pass, in which checkpointing runs layers again.
        was_blind: Whether a part of the step could not be shown.
    """

    def __init__(
        self,
        compilation: Compilation,
        on_layer: Callable[[nn.Module, Any, Any], None] = lambda *_: None,
        on_call: Callable[[Call], None] | None = None,
    ) -> None:
        super().__init__()
        self.is_paused = False
        self.was_blind = False
        self._called: set[str] = set()
        self._compilation = compilation
        self._on_layer = on_layer
        self._on_call = on_call
        self._thread = threading.get_ident()
        self._hooks: dict[int, list[RemovableHandle]] = {}  # by id, as a torchmetric's hash changes
        self._lift = ExitStack()  # holds the mode and some hooks off, for a fused layer
        self._mode_below: Any = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        compilation = self._compilation
        compilation.search()
        with ExitStack() as stack:
            stack.callback(self._unhook, self._hooks)
            if compilation.obstacle is None:
                self._hook(compilation.root.modules())
            if self._on_call is not None and not compilation.has_hidden_code:
                for _, module, attribute in compilation.entries:
                    wrap(stack, module, attribute, self._unwatched)
                compiled = {inner for _, module, _ in compilation.entries for inner in module.modules()}
                for module in set(compilation.root.modules()) - compiled if compiled else ():
                    if isinstance(module, _FUSED):
                        wrap(stack, module, "forward", self._unwatched)
                stack.enter_context(self)
            stack.enter_context(self._lift)
            with compilation.watching():
                yield

    def has_called(self, *names: str) -> bool:
        """Whether the step has called any of these torch functions so far."""
        return not self._called.isdisjoint(names)

    def _hook(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                handles = [module.register_forward_hook(self._leave_layer)]
                if isinstance(module, _FUSED):
                    handles.append(module.register_forward_pre_hook(self._enter_fused))
                self._hooks[id(module)] = handles
                for handle in handles:
                    table: Any = handle.hooks_dict_ref()
                    table.__reduce_ex__ = partial(_without_tracers, table)

    def _unhook(self, ids: Iterable[int]) -> None:
        for key in list(ids):
            for handle in self._hooks.pop(key):
                vars(handle.hooks_dict_ref() or OrderedDict()).pop("__reduce_ex__", None)
                handle.remove()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._on_call is None:
            return func(*args, **kwargs)
        if isinstance(func, FunctionType) and len(args) + len(kwargs) < func.__code__.co_argcount:
            kwargs = _dropped_arguments(func, len(args)) | kwargs
        name = getattr(func, "__name__", "")
        if name == "backward" and self._may_look():
            self._on_call(Call(name, args, kwargs, None))
        result = func(*args, **kwargs)
        is_question = name == "backward" or (name in ("__get__", "size", "dim") and not torch.is_tensor(result))
        if not is_question and self._may_look():
            self._called.add(name := name.strip("_"))
            self._on_call(Call(name, args, kwargs, result))
        return result

    @contextmanager
    def _lifted(self) -> Iterator[None]:
        """Leave torch's stack of modes for a while, if this one is the innermost."""
        is_innermost = compat.current_mode() is self
        if is_innermost:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            if is_innermost:
                self.__enter__()

    def _unwatched(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with self._lifted():
            return function(*args, **kwargs)

    def _may_look(self) -> bool:
        if self.is_paused or threading.get_ident() != self._thread:
            return False
        may_add = compat.may_add_operations()
        self.was_blind |= not may_add
        return may_add

    def _enter_fused(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        self._end_lift()
        if not module.training and threading.get_ident() == self._thread:
            # An encoder layer even minds a hook on itself, so there the lift lasts until the next hook is called.
            minds_own = isinstance(module, nn.TransformerEncoderLayer)
            inside = {id(each): each for each in module.modules() if minds_own or each is not module}
            hooked = inside.keys() & self._hooks.keys()
            self._unhook(hooked)
            self._lift.callback(self._hook, [inside[key] for key in hooked])
            self._lift.enter_context(self._lifted())
            self._mode_below = compat.current_mode()

    def _end_lift(self) -> None:
        if threading.get_ident() == self._thread and compat.current_mode() is self._mode_below:
            self._lift.close()

    def _leave_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._end_lift()
        if self._may_look():
            self.is_paused = True
            with self._lifted():
                self._on_layer(module, args[0] if args else None, output)
            self.is_paused = False
