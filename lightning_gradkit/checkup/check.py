"""The base of the checks. Each overrides the events that it needs."""

from collections import Counter
from collections.abc import Collection
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from .run import WatchedRun
from .tracer import Call


class Check:
    """One kind of silent bug. It runs on rank 0 alone, unless it ``shares`` something.

    Most events of a training batch come only during a look, and those of a trace only on a few of its steps. A check
    makes its state in ``begin_fit``, ``begin_look`` or ``begin_trace``, by how long that state is to last.

    Attributes:
        needs: "trace", "gradients" or "ratios", each of which some set-ups hide.
        least_steps: A shorter fit gets no verdict.
        traces: Whether it is shown the traces of "training", of "validation", or both.
        calls: The names of the torch functions that ``on_call`` is shown. None for all.
        applies: False if the run has nothing of the kind, such as a second rank.
        doubt: Why there is no verdict yet, other than too few steps.
    """

    name: ClassVar[str]
    needs: ClassVar[str] = ""
    shares: ClassVar[bool] = False
    least_steps: ClassVar[int] = 3
    traces: ClassVar[tuple[str, ...]] = ("training",)
    calls: ClassVar[Collection[str] | None] = None
    applies = True
    doubt: str | None = None
    is_done = False

    def __init__(self, run: WatchedRun) -> None:
        self.run = run
        self.suspicions: Counter[tuple[str, str]] = Counter()  # by headline and name

    def find(self, names: Collection[str], headline: str, cure: str, details: str = "", times: float = 1) -> bool:
        """Report the names once they have come up so many ``times``. Returns whether any has.

        Those that are ignored or reported already are left out later, and ``{names}`` stands for the rest.
        """
        self.suspicions.update((headline, name) for name in names)
        if proven := [name for name in names if self.suspicions[headline, name] >= times]:
            self.run.found.add(self.name)
            self.run.waiting.append((self.name, proven, headline, cure, details))
        return bool(proven)

    def conclude(self, names: Collection[str], headline: str, cure: str, details: str = "", times: float = 1) -> None:
        """Report the one finding of a check that has no more to say."""
        self.is_done |= self.find(names, headline, cure, details, times)

    def begin_fit(self) -> None:
        """The model and its optimizers are set up."""

    def begin_look(self) -> None:
        """Training has begun, or the model has changed."""

    def begin_epoch(self) -> None:
        """An epoch's first batch has been fetched."""

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        """A training batch is on its device."""

    def before_last_batch(self) -> None:
        """An epoch's last batch has been fetched, within a look or not."""

    def begin_trace(self, batch: Any) -> None:
        """A step is about to be traced."""

    def on_call(self, call: Call) -> None:
        """A torch function has returned."""

    def on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        """A module has returned."""

    def end_trace(self) -> None:
        """The traced step is over, perhaps through an exception: let go of its tensors."""

    def before_backward(self) -> None:
        """The gradients are as the last step or backward pass left them."""

    def before_step(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step."""

    def after_batch(self) -> None:
        """A step is complete."""

    def end_epoch(self) -> None:
        """The module's ``on_train_epoch_end`` is about to run."""

    def before_validation_batch(self, batch: Any, batch_idx: int, loader_index: int) -> None:
        """A validation batch is on its device."""

    def end_validation(self) -> None:
        """The module's ``on_validation_epoch_end`` is about to run."""

    def share(self) -> Any:
        """Return plain values for ``compare``. All ranks are asked on the same step."""

    def compare(self, shares: list[Any]) -> None:
        """Take what every rank shared, on rank 0. A rank on which the check has failed gives None."""

    def review(self, is_last: bool) -> None:
        """Judge the evidence so far. The device may be read. ``is_last`` at the end of the fit."""

    def save(self) -> None:
        """A checkpoint is being written: bring ``run.stored`` up to date."""
