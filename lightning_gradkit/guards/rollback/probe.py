"""Running the user's ``training_step`` once more, for its loss alone."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from ...core.devices import generator_state, set_generator_state
from ...engine import compat
from ...engine.framework import pl
from ...engine.patches import shadow

_LARGEST_ATTRIBUTE = 2**20  # entries; a larger tensor or list on a module is taken to be constant
_TORCHS_OWN = set(vars(nn.Module()))


class _Done(BaseException):
    """Leaves a ``training_step`` of manual optimization once the wanted loss is known."""


def probe_loss(
    trainer: pl.Trainer, strategy_step: Callable[..., Any], arguments: Sequence[Any], optimizer_index: int | None
) -> float | None:
    """The loss of a batch under the present weights and random state. None if the step gives none.

    ``optimizer_index`` picks one of several losses under manual optimization; without it, the first counts.
    """
    module = trainer.lightning_module
    # FSDP gathers the weights in its wrapper, and would wait for a backward. DDP's wrapper is best left out.
    is_sharded = isinstance(trainer.strategy, pl.strategies.FSDPStrategy | pl.strategies.ModelParallelStrategy)
    # A step may differentiate its own output. Adaptive loss weights stay as they are without gradients.
    needs_gradients = not is_sharded and not hasattr(module, "adaptive_weight")
    batch = apply_to_collection(copy.copy(arguments[0]), Tensor, Tensor.clone, allow_frozen=True)
    losses: list[Tensor] = []
    with ExitStack() as undo, torch.set_grad_enabled(needs_gradients), suppress(_Done):
        _mute(undo, trainer)
        if not module.automatic_optimization:
            _stop_at_the_loss(undo, trainer, optimizer_index, losses)
        if is_sharded:
            output = strategy_step(batch, *arguments[1:])
        else:
            with trainer.precision_plugin.train_step_context():
                output = module.training_step(batch, *arguments[1:])
        loss = output.get("loss") if isinstance(output, Mapping) else output
        losses = [loss] if module.automatic_optimization and loss is not None else []
    return sum(compat.plain_scalar(loss).item() for loss in losses) if losses else None


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _mute(undo: ExitStack, trainer: pl.Trainer) -> None:
    if hasattr(torch.compiler, "set_stance"):  # compiled code would be compiled again for what is changed here
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    for module in trainer.lightning_module.modules():
        if isinstance(module, pl.LightningModule):
            shadow(undo, module, "log", _do_nothing)
    for logger in trainer.loggers:
        shadow(undo, logger, "log_metrics", _do_nothing)
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            undo.callback(group.update, dict(group))
    for config in trainer.lr_scheduler_configs:
        shadow(undo, config.scheduler, "step", _do_nothing)


def _stop_at_the_loss(undo: ExitStack, trainer: pl.Trainer, wanted: int | None, losses: list[Tensor]) -> None:
    """Fill ``losses`` with those behind the wanted optimizer's step. Nothing is differentiated or stepped."""
    module = trainer.lightning_module
    are_used = False

    def manual_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        nonlocal are_used
        if are_used:
            losses.clear()
        are_used = False
        losses.append(loss.detach())
        if wanted is None:
            raise _Done

    def step(index: int, closure: Callable[[], Any] | None = None, **kwargs: Any) -> None:
        nonlocal are_used
        if closure is not None:
            closure()
        are_used = True
        if index == wanted:
            raise _Done

    shadow(undo, module, "manual_backward", manual_backward)
    shadow(undo, module, "clip_gradients", _do_nothing)
    shadow(undo, module, "zero_grad", _do_nothing)
    optimizers = pl.LightningModule.optimizers(module)
    for index, optimizer in enumerate(optimizers if isinstance(optimizers, list) else [optimizers]):
        shadow(undo, optimizer, "step", partial(step, index))
        shadow(undo, optimizer, "zero_grad", _do_nothing)
    for parameter in module.parameters():  # as toggle_optimizer changes them
        undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)


@contextmanager
def without_traces(trainer: pl.Trainer) -> Iterator[None]:
    """Put back the random streams and the modules' attributes: counters, lists, hidden states and metrics."""
    device = trainer.strategy.root_device
    with ExitStack() as undo:
        undo.enter_context(pl.utilities.seed.isolate_rng(include_cuda=False))
        undo.callback(set_generator_state, device, generator_state(device))
        for module in trainer.lightning_module.modules():
            buffers = compat.buffer_table(module)
            if isinstance(buffers, dict):  # not of a scripted module
                undo.callback(_refill, buffers, dict(buffers))
            if module is trainer.lightning_module or not type(module).__module__.startswith("torch."):
                _lend_copies(undo, module)
        yield


def _lend_copies(undo: ExitStack, module: nn.Module) -> None:
    own = vars(module)
    undo.callback(_refill, own, dict(own))
    for name in own.keys() - _TORCHS_OWN:
        value = own[name]
        if isinstance(value, Tensor):
            is_small = value.numel() <= _LARGEST_ATTRIBUTE or isinstance(module, Metric)
            own[name] = value.clone() if is_small and not value.requires_grad else value
        elif isinstance(value, list | dict | set | deque) and len(value) <= _LARGEST_ATTRIBUTE:
            own[name] = copy.copy(value)
        elif isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif _is_random_stream(value):
            own[name] = copy.deepcopy(value)
        elif type(value).__module__.startswith("lightning_gradkit.") and hasattr(value, "__dict__"):
            undo.callback(_refill, vars(value), dict(vars(value)))


def _is_random_stream(value: Any) -> bool:
    streams = sys.modules.get("numpy.random")
    return type(value) in ((random.Random, streams.Generator, streams.RandomState) if streams else (random.Random,))


def _refill(table: dict[str, Any], entries: dict[str, Any]) -> None:
    for name in table.keys() - entries.keys():
        del table[name]
    table.update(entries)
