"""Several optimizers that share one loss, and so one step of the pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import devices
from ..core.gradients import local_gradients, scale_
from ..core.optimizers import parameters_of
from ..core.warning import warn
from .backward_notes import current_scale
from .framework import pl
from .step import StepRecord

if TYPE_CHECKING:
    from .gradient_callback import GradientCallback


def joined_optimizers(trainer: pl.Trainer, members: Sequence["GradientCallback"]) -> list[int]:
    """The indices of those that ``joint=True`` covers. Empty unless there are several."""
    everyone = range(len(trainer.optimizers))
    joined = [index for index in everyone if any(each.joint and each.kit_covers(index) for each in members)]
    for member in members:
        if member.kit_measures and len({member.kit_covers(index) for index in joined}) > 1:
            raise ValueError(
                f"joint=True makes one step of the optimizers {joined}, but {type(member).__name__} has "
                f"optimizers={member.optimizers}. Remove that, and use exclude= to leave parameters unclipped."
            )
    return joined if len(joined) > 1 else []


class JointGroup:
    """The pass runs for the whole group when its first optimizer steps. The others then follow its verdict."""

    def __init__(self) -> None:
        self.step: StepRecord | None = None
        self._followers: dict[int, list[Tensor]] = {}  # those yet to step, with the gradients that we unscaled
        self._warned = False

    def lead(self, step: StepRecord, optimizer: Optimizer) -> None:
        """Begin a joint step. Lightning has unscaled the gradients of ``optimizer`` alone."""
        self.step = step
        taken = set(map(id, parameters_of(optimizer)))
        for index, follower in zip(step.optimizer_indices, step.optimizers, strict=True):
            if follower is optimizer:
                continue
            own = [parameter for parameter in parameters_of(follower) if id(parameter) not in taken]
            taken.update(map(id, own))
            self._followers[index] = [] if step.scaler is None else local_gradients(own)[1]
            if any(gradient.dtype == torch.float16 for gradient in self._followers[index]):
                raise ValueError("joint=True cannot unscale fp16 gradients without loss. Use 16-mixed or bf16.")
            _multiply(self._followers[index], 1 / current_scale(step.trainer))

    def step_to_follow(self, index: int) -> StepRecord | None:
        """The step for which the pass has run already, if there is one for this optimizer. Ask once a step."""
        return None if self._followers.pop(index, None) is None else self.step

    def scale_again(self, trainer: pl.Trainer, optimizer: Optimizer) -> None:
        """Call it before Lightning unscales a follower, by what may be a new scale."""
        for index, gradients in self._followers.items():
            if trainer.optimizers[index] is optimizer and gradients:
                _multiply(gradients, current_scale(trainer))
                self._followers[index] = []

    def note_backward(self, trainer: pl.Trainer) -> None:
        if not self._followers:
            return
        for index in list(self._followers):
            self.scale_again(trainer, trainer.optimizers[index])
        if not self._warned:
            self._warned = True
            warn(
                f"joint=True is for optimizers that all step after the same backward, but {sorted(self._followers)} "
                "did not. Their waiting gradients are counted and clipped again. Remove joint=True."
            )
        self._followers = {}


def _multiply(gradients: list[Tensor], factor: Tensor | float) -> None:
    if gradients:
        scale_(gradients, factor if isinstance(factor, Tensor) else devices.host_scalar(factor))
