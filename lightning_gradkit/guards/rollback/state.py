"""Everything that a rollback returns together, as this rank holds it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.swa_utils import AveragedModel

from ...core.compat import local_shard, reshard
from ...core.host_copy import capture, restore
from ...core.names import check_patterns, matches, without_wrappers
from ...core.optimizers import parameters_of
from ...engine.callback import KitCallback
from ...engine.coordinator import callbacks_of, members_of
from ...engine.framework import pl
from ...engine.gradient_callback import pass_of

# Schedulers own these, and go on counting. The other entries of a group may be an optimizer's running state.
_SCHEDULED = ("params", "lr", "initial_lr", "max_lr", "min_lr", "betas", "momentum", "weight_decay")


class TrainingState:
    """Weights, their averages, buffers, masters, optimizer state, loss scale and the kit's statistics."""

    def __init__(self, trainer: pl.Trainer, optimizers: Sequence[Optimizer], exclude: Sequence[str]) -> None:
        self.trainer, self.optimizers, self.exclude = trainer, optimizers, exclude
        assert trainer.strategy.model is not None
        self._wrapped: nn.Module = trainer.strategy.model
        check_patterns("exclude", exclude, [without_wrappers(name) for name in self._named_tensors()])
        shared = pass_of(trainer)
        spread = any(shared.layout(trainer, index).spread for index in range(len(trainer.optimizers)))
        self.is_whole = not spread and self._stepping() == list(optimizers)  # on every rank, as under plain DDP

    def _named_tensors(self) -> dict[str, Tensor]:
        reshard(self._wrapped)
        module = self.trainer.lightning_module
        modules: dict[str, nn.Module] = {"": module}
        for callback in callbacks_of(self.trainer, pl.Callback):  # WeightAveraging, for one
            averages = {name: each for name, each in vars(callback).items() if isinstance(each, AveragedModel)}
            modules |= {f"{callback.state_key}.{name}": average for name, average in averages.items()}
        return {
            name: tensor
            for prefix, each in modules.items()
            for name, tensor in (*each.named_parameters(prefix), *each.named_buffers(prefix))
        }

    @property
    def is_lazy(self) -> bool:
        return any(map(nn.parameter.is_lazy, self._named_tensors().values()))

    def _weights(self, plugin_state: dict[str, Any]) -> dict[Any, Tensor]:
        """What a forward pass reads, and the masters behind it."""
        ours = {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}
        others = {id(p) for optimizer in self.trainer.optimizers for p in parameters_of(optimizer)} - ours
        named = {without_wrappers(name): tensor for name, tensor in self._named_tensors().items()}
        weights: dict[Any, Tensor] = {
            name: tensor
            for name, tensor in named.items()
            if (id(tensor) in ours and tensor.requires_grad)
            or not (id(tensor) in others or matches(name, self.exclude))
        }
        masters = plugin_state.get("masters", {})
        weights |= {(name, "master"): master for name, master in masters.items() if name in weights}
        listed = set(map(id, named.values()))
        for index, optimizer in enumerate(self.optimizers):
            unlisted = [p for p in parameters_of(optimizer) if id(p) not in listed]
            weights |= {(index, place): p for place, p in enumerate(unlisted + _own_masters(optimizer))}
        return weights

    def capture_weights(self, spare: Any = None) -> Any:
        return capture(self._weights(self.trainer.precision_plugin.state_dict()), spare)

    def restore_weights(self, saved: Any) -> None:
        live = self._weights(self.trainer.precision_plugin.state_dict())
        for key, tensor in live.items():
            if key in saved:
                restore(saved[key], tensor)

    def _stepping(self) -> list[Optimizer]:
        """ZeroRedundancyOptimizer keeps this rank's state in an inner optimizer."""
        return [getattr(optimizer, "optim", optimizer) for optimizer in self.optimizers]

    def capture_rest(self, spare: Any = None) -> Any:
        plugin = self.trainer.precision_plugin.state_dict()
        live = {
            "scale": {key: plugin[key] for key in ("scale", "_growth_tracker") if key in plugin},
            "state": [_by_place(optimizer) for optimizer in self._stepping()],
            "groups": [
                [{key: value for key, value in group.items() if key not in _SCHEDULED} for group in each.param_groups]
                for each in self._stepping()
            ],
        }
        statistics = {each.state_key: each.save_statistics() for each in members_of(self.trainer, KitCallback)}
        return capture(live, spare and spare[0]), capture(statistics)

    def restore_rest(self, saved: Any) -> None:
        training, statistics = saved
        plugin = self.trainer.precision_plugin
        if training["scale"]:
            plugin.load_state_dict(plugin.state_dict() | training["scale"])
        for optimizer, state, groups in zip(self._stepping(), training["state"], training["groups"], strict=True):
            keys = _keys(optimizer)
            restore({keys.get(key, key): value for key, value in state.items()}, optimizer.state)
            for group, entries in zip(optimizer.param_groups, groups, strict=False):  # one may have been added
                group.update({key: restore(value, group.get(key)) for key, value in entries.items()})
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        for callback in members_of(self.trainer, KitCallback):
            if (own := statistics.get(callback.state_key)) is not None:
                callback.load_statistics(restore(own))

    def sizes(self) -> tuple[int, int]:
        """The bytes of the weights, and those that the optimizers' state has or will probably have."""
        plugin_state = self.trainer.precision_plugin.state_dict()
        state = 0
        for optimizer in self._stepping():
            moments = bool(optimizer.defaults["momentum"]) if isinstance(optimizer, SGD) else 2
            for parameter in (p for p in parameters_of(optimizer) if p.requires_grad):
                widening = 2 if "masters" in plugin_state and parameter.element_size() == 2 else 1
                known = [value for value in optimizer.state.get(parameter, {}).values() if isinstance(value, Tensor)]
                state += sum(map(_bytes, known)) or moments * widening * _bytes(parameter)
        return sum(map(_bytes, self._weights(plugin_state).values())), state


def _own_masters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in getattr(optimizer, "param_groups_master", ()) for p in group["params"] if p is not None]


def _keys(optimizer: Optimizer) -> dict[Any, Tensor]:
    """Names for the tensors by which an optimizer keys its state, that hold in another process too."""
    kinds = {"parameter": parameters_of(optimizer), "master": _own_masters(optimizer)}
    return {(kind, place): tensor for kind, tensors in kinds.items() for place, tensor in enumerate(tensors)}


def _by_place(optimizer: Optimizer) -> dict[Any, Any]:
    names = {id(tensor): name for name, tensor in _keys(optimizer).items()}
    return {names.get(id(key), key): value for key, value in optimizer.state.items()}


def _bytes(tensor: Tensor) -> int:
    return local_shard(tensor).numel() * tensor.element_size()
