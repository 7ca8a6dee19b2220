"""Leaving the clip's multiplication to a fused optimizer, which reads the gradients anyway."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from ..core import compat, devices
from ..core.gradients import TINY_FACTOR
from .compat import reads_grad_scale
from .framework import pl
from .pass_member import PassMember
from .step import StepRecord

LaterHooks = Callable[[pl.Trainer], list[Callable[..., None]]]

_OPTIMIZERS = (Adam, AdamW, SGD)  # not their subclasses, whose ``step`` may read the gradients
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_KIT_OR_LIGHTNING = ("lightning_gradkit.", *_LIGHTNING)
_TAKES_DTENSORS = torch.__version__ >= "2.11"  # the oldest release on which it was tried


class FusedScale:
    """torch's fused optimizers divide the gradients by their attribute ``grad_scale``, and write them back.

    So after the step the gradients are clipped as ever. But between the pass and the optimizer's kernel they are
    not, and the factor is handed over only if nobody's code runs there.
    """

    def __init__(self, later_hooks: LaterHooks) -> None:
        self._later_hooks = later_hooks
        self._in_update = False
        self._undo = ExitStack()

    def start_update(self) -> None:
        self._in_update = True

    def end_update(self) -> None:
        self._in_update = False
        self._undo.close()

    def takes(self, step: StepRecord, factor: Tensor, members: Sequence[PassMember]) -> bool:
        """Hand the factor to the step's optimizer if that is safe, and return whether it was."""
        if type(step.optimizer) not in _OPTIMIZERS or factor.ndim or not self._in_update:
            return False
        number = factor.item() if devices.is_host(factor.device) else None
        if number is not None and (number == 1 or number < TINY_FACTOR):
            return False
        if not _can_scale(step) or self._is_watched(step, members):
            return False
        device = step.gradients[0].device
        if number is None:
            scale = devices.move(factor.reciprocal(), torch.float32, device)
        else:
            scale = torch.full((), 1 / number, dtype=torch.float32, device=device)
        attributes = vars(step.optimizer)
        if step.scaler is None:  # the step has begun, and we are in its closure
            attributes.update(grad_scale=scale)
        else:  # torch 2.4's scaler sets it to None just before the step
            hook = step.optimizer.register_step_pre_hook(lambda *_: attributes.update(grad_scale=scale))
            self._undo.callback(hook.remove)
        self._undo.callback(attributes.pop, "grad_scale", None)  # a scaler has removed it already
        return True

    def _is_watched(self, step: StepRecord, members: Sequence[PassMember]) -> bool:
        trainer: Any = step.trainer
        module = trainer.lightning_module
        hooks = [
            module.on_before_optimizer_step,
            module.configure_gradient_clipping,
            module.clip_gradients,
            trainer.precision_plugin.optimizer_step,
            type(trainer.precision_plugin).clip_gradients,
        ]
        if not all(_home_of(hook).startswith(_LIGHTNING) for hook in hooks) or trainer.gradient_clip_val:
            return True
        if _has_users_step(step.optimizer):
            return True
        if step.scaler is not None and compat.runs_hook_before_step(step.optimizer):  # else it ran before the closure
            return True
        later = [*self._later_hooks(trainer), *(member.observe for member in members)]
        # None of the kit's own reads the gradients' entries there.
        return not all(str(getattr(hook, "__module__", "")).startswith(_KIT_OR_LIGHTNING) for hook in later)


def _home_of(hook: Any) -> str:
    """The module in which it was written. ``functools.wraps`` changes its ``__module__``."""
    function = getattr(hook, "__func__", hook)
    return getattr(function, "__globals__", {}).get("__name__", "")


def _has_users_step(optimizer: Any) -> bool:
    """Whether ``step`` was replaced on the object by anyone but a scheduler or the kit."""
    function = vars(optimizer).get("step")
    while function is not None and _home_of(function).startswith(("torch.optim.", "lightning_gradkit.")):
        function = getattr(function, "__wrapped__", None)
    return function is not None


def _can_scale(step: StepRecord) -> bool:
    groups = step.optimizer.param_groups
    if not (reads_grad_scale(step.optimizer) and all(group.get("fused") for group in groups)):
        return False
    if len(step.optimizers) > 1 or hasattr(step.optimizer, "grad_scale"):
        return False
    if sum(len(group["params"]) for group in groups) != len(step.layout.parameters):  # one would be divided twice
        return False
    if not _TAKES_DTENSORS and any(map(compat.is_dtensor, step.layout.parameters)):
        return False
    kinds = {(gradient.device, gradient.dtype) for gradient in step.gradients}
    places = {device for device, _ in kinds}
    # The scale is an fp32 number, and the kernels of MPS take none.
    return len(places) == 1 and not any(device.type == "mps" or dtype == torch.float64 for device, dtype in kinds)
