"""The loss of a manually optimized batch whose ``training_step`` returns none."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import devices
from ..engine import compat
from ..engine.backward_notes import are_gradients_dropped
from ..engine.framework import pl
from .learning_rates import optimizer_index

_Loss = Tensor | float


class BackwardLosses:
    """Adds up the losses of ``manual_backward`` as their gradients add up, and sorts them by optimizer.

    An optimizer that steps several times in a batch, as a critic or LBFGS does, has the mean of those steps.
    """

    def __init__(self) -> None:
        self._unstepped: _Loss | None = None
        self._is_second_pass = False
        self._stepped: dict[int | None, list[_Loss]] = defaultdict(list)

    @torch.compiler.disable  # training_step may be compiled
    def note_backward(self, trainer: pl.Trainer, scaled_loss: Tensor) -> None:
        # Sharpness-aware steps drop the gradients, and evaluate the same loss again at other weights.
        if self._unstepped is not None and are_gradients_dropped(trainer):
            self._is_second_pass = True
        if self._is_second_pass or not scaled_loss.is_floating_point():
            return
        loss = devices.number_if_free(compat.plain_scalar(scaled_loss))
        scaler = compat.active_scaler(trainer)
        if scaler is not None and (scale := compat.loss_scale(scaler)) is not None:
            loss = loss / scale
        self._unstepped = loss if self._unstepped is None else self._unstepped + loss

    @torch.compiler.disable
    def note_step(self, trainer: pl.Trainer, optimizer: Optimizer) -> None:
        self._close(optimizer_index(trainer, optimizer))

    def pop(self, trainer: pl.Trainer) -> dict[str, _Loss]:
        """The batch's ``loss``, and with several optimizers each one's part of it, as ``opt<k>``."""
        self._close(None)
        parts = {index: _total(losses) / len(losses) for index, losses in self._stepped.items()}
        self._stepped.clear()
        if not parts:
            return {}
        named = {f"opt{index}": loss for index, loss in parts.items() if index is not None}
        return {"loss": _total(list(parts.values())), **(named if len(trainer.optimizers) > 1 else {})}

    def _close(self, index: int | None) -> None:
        if self._unstepped is not None:
            self._stepped[index].append(self._unstepped)
        self._unstepped = None
        self._is_second_pass = False


def _total(losses: list[_Loss]) -> _Loss:
    return sum(losses[1:], losses[0])
