"""The module's hooks that Lightning calls after the callbacks', and so after a checkpoint has been saved."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..engine.framework import pl
from ..engine.patches import wrap
from . import training_state
from .others import overrides
from .random_streams import Streams


class ModuleHooks:
    """Tells whether the module's ``on_train_batch_end`` is still due, and its ``on_validation_end`` matters."""

    def __init__(self, trainer: pl.Trainer, undo: ExitStack) -> None:
        self._trainer = trainer
        module = trainer.lightning_module
        self._has_batch_end = overrides(module, "on_train_batch_end")
        if self._has_batch_end:
            wrap(undo, module, "on_train_batch_end", self._batch_end)
        if overrides(module, "on_validation_end"):
            wrap(undo, module, "on_validation_end", self._validation_end)
        self.batch_end_is_due = False
        self._validation_end_is_due = False
        self._validation_end_steers = False  # it has been seen to draw random numbers or to set a rate

    def begin_batch(self) -> None:
        self.batch_end_is_due = self._has_batch_end
        self._validation_end_is_due = True

    def validation_end_is_missed(self) -> bool:
        """A resume cannot call it: it may need what the validation has gathered in plain attributes."""
        return self._validation_end_is_due and self._validation_end_steers

    def _batch_end(self, hook: Callable, *args: Any, **kwargs: Any) -> Any:
        self.batch_end_is_due = False
        return hook(*args, **kwargs)

    def _validation_end(self, hook: Callable, *args: Any, **kwargs: Any) -> Any:
        self._validation_end_is_due = False
        before = self._steering()
        result = hook(*args, **kwargs)
        self._validation_end_steers |= self._steering() != before
        return result

    def _steering(self) -> Any:
        options = training_state.optimizer_options(self._trainer)
        return Streams().read(), {name: value for name, value in options.items() if not isinstance(value, bool)}


def storable(outputs: Any) -> Any:
    """What ``training_step`` returned, as tensors and primitives, since a checkpoint may hold nothing else."""
    if isinstance(outputs, dict):
        return {key: storable(item) for key, item in outputs.items()}
    if isinstance(outputs, (list, tuple)):
        return [storable(item) for item in outputs]
    if isinstance(outputs, Tensor):
        return outputs.detach()
    return outputs if type(outputs) in (int, float, bool, str) else None
