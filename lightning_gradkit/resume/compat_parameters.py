"""What training keeps on the parameters besides their values, and the private accesses that this takes."""

from typing import Any

from torch import Tensor, nn

from ..core.requirements import require
from ..engine.framework import pl


def check(feature: str, module: pl.LightningModule) -> None:
    require(feature, module, "_param_requires_grad_state", "_non_persistent_buffers_set", "_on_before_batch_transfer")


def trainable(module: pl.LightningModule) -> dict[str, bool]:
    """``toggle_optimizer`` freezes for a moment only, and keeps the true flags to itself."""
    toggled: dict[Any, bool] = module._param_requires_grad_state
    return {name: toggled.get(parameter, parameter.requires_grad) for name, parameter in module.named_parameters()}


def restore_trainable(module: nn.Module, flags: dict[str, bool]) -> None:
    for name, parameter in module.named_parameters():
        if name in flags:
            parameter.requires_grad = flags[name]


def pending_gradients(trainer: pl.Trainer) -> dict[str, Any] | None:
    """The micro-batches so far, which under DDP only this rank knows. None if they are sharded.

    MasterWeightsPrecision keeps the earlier ones aside in fp32.
    """
    named = dict(trainer.lightning_module.named_parameters())
    gradients = {name: parameter.grad for name, parameter in named.items() if parameter.grad is not None}
    sharded = (pl.strategies.FSDPStrategy, pl.strategies.DeepSpeedStrategy)
    if isinstance(trainer.strategy, sharded) or any(type(each) is not Tensor for each in gradients.values()):
        return None
    state: dict[str, Any] = {"grad": gradients}
    if accumulator := getattr(trainer.precision_plugin, "_accumulator", None):
        state["aside"] = {name: accumulator._sums[each] for name, each in named.items() if each in accumulator._sums}
        state["window"] = accumulator._window
    return state


def restore_gradients(trainer: pl.Trainer, state: dict[str, Any]) -> None:
    named = dict(trainer.lightning_module.named_parameters())
    device = trainer.strategy.root_device
    for name in state["grad"].keys() & named.keys():
        named[name].grad = state["grad"][name].to(named[name])
    if "aside" in state and (accumulator := getattr(trainer.precision_plugin, "_accumulator", None)):
        accumulator._sums = {named[name]: total.to(device) for name, total in state["aside"].items()}
        accumulator._window = state["window"]


def flat_shards(model: Any) -> dict[str, Tensor]:
    """What FSDP1 trains. The module's own parameters are views of these, or of gathered copies."""
    from torch.distributed.fsdp import FullyShardedDataParallel  # slow to import

    handles = [each._handle for each in FullyShardedDataParallel.fsdp_modules(model) if each._handle is not None]
    shards = [getattr(handle.flat_param, "_local_shard", handle.flat_param) for handle in handles]  # set lazily
    return {f"FSDP unit {number}": shard for number, shard in enumerate(shards)}


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Buffers with ``persistent=False``. Asking ``state_dict()`` would gather a sharded model."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, child in module.named_modules()
        for name in child._non_persistent_buffers_set
    }
