"""Leaving the clip's factor and the guard's verdict to an update that reads the gradients anyway.

torch's fused optimizers divide the gradients by their attribute ``grad_scale``, and do nothing if ``found_inf`` is 1.
Between the pass and that kernel the gradients are then neither clipped nor dropped, so both are handed over only if
nobody's code runs there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from ..core import compat, devices
from ..core.gradients import TINY_FACTOR
from ..core.optimizers import has_replaced_step, home_of
from .compat import reads_grad_scale
from .exact_weights import digit_keeper
from .framework import pl
from .skipping import Update
from .stages import Plan
from .step import StepRecord

LaterHooks = Callable[[pl.Trainer], list[Callable[..., None]]]

_TAKE_A_FACTOR = (Adam, AdamW, SGD)  # not their subclasses, whose ``step`` may read the gradients
_TAKE_A_VERDICT = (Adam, AdamW)  # SGD keeps a momentum of garbage if its first step is skipped that way
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_KIT_OR_LIGHTNING = ("lightning_gradkit.", *_LIGHTNING)
_TAKES_DTENSORS = torch.__version__ >= "2.11"  # the oldest release on which it was tried


class FusedOptimizers:
    def __init__(self, later_hooks: LaterHooks) -> None:
        self._later_hooks = later_hooks

    def has_later_hooks(self, trainer: pl.Trainer) -> bool:
        """Whether a user's ``on_before_optimizer_step`` runs after the pass. None of the kit's reads the entries."""
        hooks = [*self._later_hooks(trainer), trainer.lightning_module.on_before_optimizer_step]
        return not all(map(_is_no_users, hooks))

    def can_skip(self, step: StepRecord, update: Update, plan: Plan) -> bool:
        """Whether the verdict can stay on the device. On several ranks Lightning waits on every step anyway."""
        trainer = step.trainer
        if not plan.verdict_can_wait or devices.is_host(step.layout.device):
            return False
        if type(step.optimizer) not in _TAKE_A_VERDICT:
            return False
        is_alone = trainer.world_size == 1 and len(trainer.optimizers) == 1
        if not (is_alone and trainer.lightning_module.automatic_optimization and step.gradients):
            return False
        return not hasattr(step.optimizer, "found_inf") and self._reaches_kernel(step, update, plan)

    def skip_unless_finite(self, step: StepRecord, update: Update) -> None:
        if step.scaler is None:  # a scaler hands over its own flag
            found_inf = (~step.finite).to(step.gradients[0].device, torch.float32)
            _set_for_one_update(step, update, "found_inf", found_inf)

    def takes_factor(self, step: StepRecord, factor: Tensor, update: Update, plan: Plan) -> bool:
        """Hand the factor to the precision plugin or the optimizer if that is safe, and return whether it was."""
        number = factor.item() if not factor.ndim and factor.is_cpu else None
        if number is not None and (number == 1 or number < TINY_FACTOR):
            return False
        keeper = digit_keeper(step.trainer)
        if keeper is not None and keeper.takes_clip_factors and self._reaches_plugin(step, update, plan):
            keeper.take_clip_factor(step.parameters, factor)
            return True
        if type(step.optimizer) not in _TAKE_A_FACTOR or factor.ndim or hasattr(step.optimizer, "grad_scale"):
            return False
        if not self._reaches_kernel(step, update, plan):
            return False
        device = step.gradients[0].device
        if number is None:
            scale = devices.move(factor.reciprocal(), torch.float32, device)
        else:
            scale = torch.full((), 1 / number, dtype=torch.float32, device=device)
        _set_for_one_update(step, update, "grad_scale", scale)
        return True

    def _reaches_plugin(self, step: StepRecord, update: Update, plan: Plan) -> bool:
        """Whether no user's code runs between the pass and the precision plugin."""
        trainer: Any = step.trainer
        if not update.is_open or len(step.optimizers) > 1 or trainer.gradient_clip_val:
            return False
        module = trainer.lightning_module
        hooks = [module.configure_gradient_clipping, module.clip_gradients]
        hooks += [member.observe for member in plan.members if member.kit_written_by_user]
        return all(map(_is_no_users, hooks)) and not self.has_later_hooks(trainer)

    def _reaches_kernel(self, step: StepRecord, update: Update, plan: Plan) -> bool:
        if not (_is_fused(step) and self._reaches_plugin(step, update, plan)):
            return False
        if has_replaced_step(step.optimizer, trusted="torch.optim."):  # a scheduler only counts the calls
            return False
        plugin = step.trainer.precision_plugin
        hooks = plugin.optimizer_step, type(plugin).clip_gradients
        if not all(home_of(hook).startswith(_LIGHTNING) for hook in hooks):
            return False
        return step.scaler is None or not compat.runs_hook_before_step(step.optimizer)  # else it ran before the closure


def _set_for_one_update(step: StepRecord, update: Update, name: str, value: Tensor) -> None:
    attributes = vars(step.optimizer)
    if step.scaler is None:  # the step has begun, and we are in its closure
        attributes[name] = value
    else:  # torch 2.4's scaler sets it to None just before the step
        hook = step.optimizer.register_step_pre_hook(lambda *_: attributes.update({name: value}))
        update.undo.callback(hook.remove)
    update.undo.callback(attributes.pop, name, None)  # a scaler has removed it already


def _is_no_users(hook: Callable[..., Any]) -> bool:
    home = home_of(hook)
    if home.startswith("torch.") and hasattr(hook, "__wrapped__"):  # torch.compiler.disable
        return _is_no_users(hook.__wrapped__)
    return home.startswith(_KIT_OR_LIGHTNING)


def _is_fused(step: StepRecord) -> bool:
    groups = step.optimizer.param_groups
    if not (reads_grad_scale(step.optimizer) and all(group.get("fused") for group in groups)):
        return False
    if sum(len(group["params"]) for group in groups) != len(step.layout.parameters):  # one would be divided twice
        return False
    if not _TAKES_DTENSORS and any(map(compat.is_dtensor, step.layout.parameters)):
        return False
    kinds = {(gradient.device, gradient.dtype) for gradient in step.gradients}
    places = {device for device, _ in kinds}
    # The scale is an fp32 number, and the kernels of MPS take none.
    return len(places) == 1 and not any(device.type == "mps" or dtype == torch.float64 for device, dtype in kinds)
