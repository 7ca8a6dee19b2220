"""The base of the checks. Each overrides the events that it needs."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from .run import Run
from .tracer import Call

Find = Callable[[str, Sequence[str], Callable[[list[str]], str]], None]


class Check:
    """One kind of silent bug.

    The events from ``before_batch`` to ``after_batch`` come only during a look, and those of a trace only on its
    close steps. A check runs on rank 0 alone, unless it shares something.
    """

    name: ClassVar[str]
    needs_trace: ClassVar[bool] = False
    needs_gradients: ClassVar[bool] = False
    needs_ratios: ClassVar[bool] = False
    shares: ClassVar[bool] = False

    def __init__(self, run: Run, find: Find) -> None:
        self.run = run
        self._find = find
        self.is_done = False

    def find(self, names: Sequence[str], message: str | Callable[[list[str]], str]) -> None:
        """Report the names that are neither ignored nor reported already. A function is given just those."""
        if names:
            self.run.found.add(self.name)
        self._find(self.name, names, message if callable(message) else lambda _: message)

    def conclude(self, names: Sequence[str], message: str) -> None:
        """Report the one finding of a check that has no more to say."""
        self.is_done = True
        self.find(names, message)

    def begin_look(self) -> None:
        """The fit has begun, or the model has changed."""

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """A training batch is on its device."""

    def begin_trace(self, batch: Any) -> None:
        """A training step is about to be traced."""

    def on_call(self, call: Call) -> None:
        """A torch function has returned."""

    def on_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """A module has returned."""

    def end_trace(self) -> None:
        """The traced step is over, perhaps through an exception: let go of its tensors."""

    def before_backward(self, loss: Tensor) -> None:
        """The gradients are as the last step or backward pass left them."""

    def before_step(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step."""

    def after_batch(self) -> None:
        """A step is complete."""

    def begin_validation(self, batch: Any) -> None:
        """A validation step is about to be traced."""

    def on_validation_call(self, call: Call) -> None:
        """A torch function has returned in validation."""

    def on_validation_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """A module has returned in validation."""

    def end_validation(self) -> None:
        """The traced validation step is over."""

    def share(self) -> Any:
        """Return plain values for ``compare``. All ranks are asked on the same step."""

    def compare(self, shares: list[Any]) -> None:
        """Take what every rank shared, on rank 0. A rank on which the check has failed gives None."""

    def review(self, is_last: bool) -> None:
        """Judge the evidence so far. The device may be read. ``is_last`` at the end of the fit."""
