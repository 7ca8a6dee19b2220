"""The weights and optimizer state of this rank, by name, and their fingerprints."""

import zlib
from typing import Any

from torch import Tensor

from ..core.names import without_wrappers
from ..core.optimizers import parameters_of
from ..engine.framework import pl
from .compat_parameters import flat_shards, unsaved_buffers
from .fingerprint import checksums


def is_sharded(trainer: pl.Trainer) -> bool:
    kinds = (pl.strategies.FSDPStrategy, pl.strategies.ModelParallelStrategy, pl.strategies.DeepSpeedStrategy)
    return isinstance(trainer.strategy, kinds)


def parameters(trainer: pl.Trainer) -> dict[str, Tensor]:
    """Under FSDP1, its flat shards. DeepSpeed keeps its own out of reach."""
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
        return {}
    if isinstance(trainer.strategy, pl.strategies.FSDPStrategy):
        return flat_shards(trainer.strategy.model)
    named = trainer.lightning_module.named_parameters()
    return {without_wrappers(name): parameter for name, parameter in named}


def buffers(trainer: pl.Trainer) -> dict[str, Tensor]:
    """Those that a checkpoint holds."""
    if isinstance(trainer.strategy, (pl.strategies.DeepSpeedStrategy, pl.strategies.FSDPStrategy)):
        return {}
    module = trainer.lightning_module
    unsaved = unsaved_buffers(module)
    return {without_wrappers(name): each for name, each in module.named_buffers() if name not in unsaved}


def weights(trainer: pl.Trainer) -> dict[str, Tensor]:
    return parameters(trainer) | buffers(trainer)


def optimizer_checksums(trainer: pl.Trainer) -> dict[str, int]:
    """By "optimizer/parameter/key", with the first two as numbers."""
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
        return {}
    tensors = {}
    numbers = {}
    for index, optimizer in enumerate(trainer.optimizers):
        states = getattr(optimizer, "state", {})
        for position, parameter in enumerate(parameters_of(optimizer)):
            state = states.get(parameter)
            for key, value in state.items() if isinstance(state, dict) else ():
                name = f"{index}/{position}/{key}"
                if isinstance(value, Tensor):
                    tensors[name] = value
                elif type(value) in (int, float):
                    numbers[name] = zlib.crc32(repr(float(value)).encode())
    return numbers | checksums(tensors)


def optimizer_options(trainer: pl.Trainer) -> dict[str, Any]:
    """The numbers and flags of the parameter groups, by "optimizer/group/key"."""
    options = {}
    for index, optimizer in enumerate(trainer.optimizers):
        for number, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                if key != "params" and (plain := _as_numbers(value)) is not None:
                    options[f"{index}/{number}/{key}"] = plain
    return options


def rates(trainer: pl.Trainer) -> list[float | None]:
    """Each group's, unless it is a tensor, which could only be read by waiting for the device."""
    values = [group.get("lr") for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return [float(value) if isinstance(value, float) else None for value in values]


def set_rates(trainer: pl.Trainer, values: list[float | None]) -> None:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for group, value in zip(groups, values, strict=False):
        if value is not None:
            group["lr"] = value


def _as_numbers(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if isinstance(value, (int, float)) or (type(value) is Tensor and value.numel() == 1):
        return float(value)
    if isinstance(value, (tuple, list)) and all(isinstance(item, (int, float)) for item in value):
        return [float(item) for item in value]
    return None
