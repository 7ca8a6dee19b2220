"""torch.compile for one part of a model, after a few eager steps."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from ..core import arguments
from ..core.warning import warn
from ..engine import compat
from ..engine.callback import KitCallback
from ..engine.coordinator import callbacks_of, members_of
from ..engine.framework import pl
from ..engine.patches import shadow

_SCRIPTED = (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod)
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


class DelayedCompile(KitCallback):
    """Compile a submodule or method after the first steps, once caches and lazy layers are in place.

    Args:
        target: Its path from the LightningModule: "encoder", "tokenizer.encode", or "blocks.*" for each child.
        after_steps: The eager steps at the start of each ``fit``.
        dynamic: As in ``torch.compile``. Pass None or True if shapes vary.
        backend: As in ``torch.compile``.
        mode: As in ``torch.compile``.
        fullgraph: As in ``torch.compile``.
    """

    def __init__(
        self,
        target: str,
        after_steps: int = 4,
        dynamic: bool | None = False,
        *,
        backend: str | Callable[..., Any] = "inductor",
        mode: str | None = None,
        fullgraph: bool = False,
    ) -> None:
        super().__init__()
        if not (isinstance(target, str) and all(target.split("."))):
            raise ValueError(f"target must name a submodule or method, such as 'encoder', got {target!r}.")
        self.target = target
        self.after_steps = arguments.integer("after_steps", after_steps, at_least=0)
        self.dynamic = None if dynamic is None else arguments.flag("dynamic", dynamic)
        self.fullgraph = arguments.flag("fullgraph", fullgraph)
        if callable(backend) or "." in str(backend):
            self.backend: Any = arguments.function("backend", backend)
        else:
            self.backend = arguments.choice("backend", backend, torch.compiler.list_backends(exclude_tags=()))
        self.mode = None if mode is None else arguments.choice("mode", mode, _MODES)
        self._waiting: list[tuple[Any, str]] = []
        self._is_unused = False  # the target is compiled, and nothing has called it yet
        self._steps = 0

    def kit_identity(self) -> dict[str, Any]:
        return {"target": self.target}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Not in kit_prepare: the model's own setup and configure_model may still build the target.
        self._steps = 0
        self._waiting = list(self._find(pl_module, self.target.split(".")))
        self._check_cuda_graphs(trainer)

    def _check_cuda_graphs(self, trainer: pl.Trainer) -> None:
        uses_graphs = self.mode in _CUDA_GRAPH_MODES or self.backend == "cudagraphs"
        accumulates = trainer.accumulate_grad_batches > 1 or callbacks_of(
            trainer, pl.callbacks.GradientAccumulationScheduler
        )
        if not (uses_graphs and accumulates):
            return
        message = (
            f"On a GPU, DelayedCompile(mode={self.mode!r}, backend={self.backend!r}) uses CUDA graphs, which "
            "overwrite the gradients that an accumulation keeps. Use mode='default' or 'max-autotune-no-cudagraphs'."
        )
        if trainer.strategy.root_device.type != "cpu":
            raise ValueError(message)
        warn(message)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._waiting or self._steps < self.after_steps:
            return
        options = {name: getattr(self, name) for name in ("dynamic", "backend", "mode", "fullgraph")}
        for owner, name in self._waiting:  # on the object alone, so the module tree and its checkpoint keys stay
            shadow(self.kit_undo, owner, name, partial(self._call, torch.compile(getattr(owner, name), **options)))
        self._waiting = []
        self._is_unused = True
        for member in members_of(trainer, KitCallback):
            member.kit_restart_warmup()

    def _call(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_unused = False
        return compiled(*args, **kwargs)

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._waiting and not compat.is_accumulating(trainer):
            self._steps += 1

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        was_unused = self._is_unused
        self._is_unused = False
        self._waiting = []
        if exception is None and was_unused:
            warn(
                f"DelayedCompile had no effect: the model never called {self.target!r} under that name. If it "
                "calls a method of that module, name the method, as in 'tokenizer.encode'."
            )

    def _find(self, owner: Any, path: list[str]) -> Iterator[tuple[Any, str]]:
        """Yield each (object, attribute) to replace."""
        children = [name for name, _ in owner.named_children()] if isinstance(owner, nn.Module) else []
        names = children if path[0] == "*" else [path[0]]
        if not names or not all(hasattr(owner, name) for name in names):
            raise ValueError(
                f"DelayedCompile cannot find {self.target!r}: {type(owner).__name__} has no {path[0]!r}. "
                f"Its submodules are: {', '.join(children) or 'none'}."
            )
        for name in names:
            found = getattr(owner, name)
            if path[1:]:
                yield from self._find(found, path[1:])
            elif isinstance(found, _SCRIPTED) or isinstance(owner, _SCRIPTED):
                warn(f"DelayedCompile leaves {self.target!r} alone: it is TorchScript.")
            else:
                # A module's forward, so that its hooks (FSDP's, for one) stay outside the graph.
                yield self._checked(*((found, "forward") if isinstance(found, nn.Module) else (owner, name)))

    def _checked(self, owner: Any, name: str) -> tuple[Any, str]:
        function = getattr(owner, name)
        if getattr(function, "__func__", None) is nn.Module.forward:
            problem = f"{type(owner).__name__} has no forward. Name a method, or '{self.target}.*' for its children"
        elif not callable(function):
            problem = f"it is a {type(function).__name__}. Name a submodule or a method"
        elif not hasattr(owner, "__dict__") or inspect.isdatadescriptor(getattr(type(owner), name, None)):
            problem = f"{type(owner).__name__} does not let {name!r} be replaced. Name a method that calls it"
        else:
            return owner, name
        raise ValueError(f"DelayedCompile cannot compile {self.target!r}: {problem}.")
