"""Ties Lightning's optimizer wrappers and weight averages to the masters."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from ..engine.callback import KitCallback
from ..engine.coordinator import members_of
from ..engine.framework import pl
from ..engine.patches import wrap
from . import compat
from .digits import HALF, is_plain, with_digits
from .full_masters import MasterStore, redirect_wrappers


class MasterCallback(KitCallback):
    def __init__(self, store: MasterStore) -> None:
        super().__init__()
        self.store = store
        self._before_validation: dict[Tensor, Tensor] = {}

    def kit_attach(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        def set_up_plugin(original: Callable[[], None]) -> None:
            original()  # ends by wrapping the optimizers anew, also in ``test`` after a fit
            redirect_wrappers(pl_module)

        wrap(self.kit_undo, trainer.strategy, "setup_precision_plugin", set_up_plugin)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        is_guarded = any(getattr(member, "kit_guards", False) for member in members_of(trainer, KitCallback))
        self.store.may_wait = is_guarded or trainer.world_size > 1

        def widen(argument: Any) -> Any:
            return _Widened(argument, self.store) if isinstance(argument, nn.Module) else argument

        def update(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})

        for callback, average in _averages(trainer):
            average.float()  # it is a copy of the module, which an earlier run may have cast
            owner = average if isinstance(average, AveragedModel) else callback
            wrap(self.kit_undo, owner, "update_parameters", update)
        for inner in pl_module.modules():
            if isinstance(inner, AveragedModel) and not any(p.dtype in HALF for p in inner.parameters()):
                wrap(self.kit_undo, inner, "update_parameters", update)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """``WeightAveraging`` swaps its average into the half-precision model, and gets it back rounded."""
        swapped = [average for _, average in _averages(trainer) if isinstance(average, AveragedModel)]
        tensors = (tensor for average in swapped for tensor in chain(average.parameters(), average.buffers()))
        self._before_validation = {t: t.detach().to("cpu", copy=True) for t in tensors if t.dtype is torch.float32}

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        while self._before_validation:
            tensor, before = self._before_validation.popitem()
            tensor.data.copy_(with_digits(tensor, before))

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """If the model has been given an average, its masters become that too."""
        for _, average in _averages(trainer):
            for parameter, mean in zip(pl_module.parameters(), average.parameters(), strict=False):
                if parameter in self.store.trained and is_plain(parameter):
                    values = mean.detach().to(parameter.device)
                    if torch.equal(values.to(parameter.dtype), parameter):
                        self.store.put(parameter, values)


def _averages(trainer: Any) -> list[tuple[pl.Callback, nn.Module]]:
    found = ((callback, compat.averaged_model(callback)) for callback in trainer.callbacks)
    return [(callback, average) for callback, average in found if average is not None]


def reload_averages(trainer: pl.Trainer, checkpoint: Mapping[str, Any]) -> None:
    """Lightning has loaded them before they were widened."""
    for callback, average in _averages(trainer):
        if isinstance(average, AveragedModel) and "averaging_state" in checkpoint:
            average.module.load_state_dict(checkpoint["state_dict"], strict=False)
        elif saved := checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("average_model_state"):
            average.load_state_dict(saved)


class _Widened:
    """Stands in for the module while it is averaged."""

    def __init__(self, module: nn.Module, store: MasterStore) -> None:
        self._module = module
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def parameters(self) -> Iterator[Tensor]:
        return map(self._widen, self._module.parameters())

    def buffers(self) -> Iterator[Tensor]:
        return map(self._widen, self._module.buffers())

    def _widen(self, tensor: Tensor) -> Tensor:
        store = self._store  # a frozen parameter's master waits on the host
        if store.is_current(tensor) and is_plain(tensor) and store.hidden(tensor).device == tensor.device:
            return store.edited_master(tensor)
        return tensor.float() if tensor.dtype in HALF else tensor
