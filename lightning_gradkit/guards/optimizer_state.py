"""All that an optimizer has learnt, also inside the optimizers that it wraps."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from numbers import Number
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from ..core.host_copy import restore, stored_bytes
from ..core.optimizers import parameters_of

# Schedulers own these, and go on counting. The other entries of a group may be an optimizer's running state.
_SCHEDULED = ("params", "lr", "initial_lr", "max_lr", "min_lr", "betas", "momentum", "weight_decay")
# Attributes that are saved in another way, or belong to torch, a scheduler or the loss scaler.
_NOT_STATE = {"state", "param_groups", "defaults", "param_groups_master", "_step_count", "_opt_called"}
_NOT_STATE |= {"_warned_capturable_if_run_uncaptured", "grad_scale", "found_inf"}


class OptimizerStates:
    """``outer`` are the Trainer's optimizers, and ``all`` has those inside them too."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.outer = list(optimizers)
        self.all = list(optimizers)
        for optimizer in self.all:  # grows as it is walked
            for each in _wrapped_by(optimizer):
                if not any(each is known for known in self.all):
                    self.all.append(each)
        self.are_sharded = any(hasattr(each, "consolidate_state_dict") for each in self.all)  # as torch's ZeRO is

    def out_of_reach(self) -> list[str]:
        """The attributes whose objects hold tensors in a way that a snapshot cannot follow."""
        return [
            f"{type(optimizer).__name__}.{name}"
            for optimizer in self.all
            for name, value in vars(optimizer).items()
            if name not in _NOT_STATE and any(map(_hides_tensors, _items(value)))
        ]

    def _tables(self) -> list[Any]:
        """A wrapper may share its state with the optimizer inside."""
        tables = [getattr(optimizer, "state", {}) for optimizer in self.all]
        return [{} if any(table is other for other in tables[:place]) else table for place, table in enumerate(tables)]

    def live(self) -> dict[str, Any]:
        """For ``capture``."""
        state: dict[str, Any] = {"state": [], "groups": [], "attributes": []}
        for optimizer, table in zip(self.all, self._tables(), strict=True):
            names = {id(tensor): name for name, tensor in _keys(optimizer).items()}
            state["state"].append(_renamed(table, names))
            state["groups"].append(
                [{key: group[key] for key in group if key not in _SCHEDULED} for group in optimizer.param_groups]
            )
            attributes = {name: value for name, value in vars(optimizer).items() if _is_state(name, value, names)}
            state["attributes"].append({name: _renamed(value, names) for name, value in attributes.items()})
        return state

    def restore(self, saved: dict[str, Any]) -> None:
        parts = saved["state"], saved["groups"], saved.get("attributes", repeat({}))  # old snapshots have none
        for optimizer, table, state, groups, attributes in zip(self.all, self._tables(), *parts, strict=False):
            restore(_with_tensor_keys(state, optimizer), table)
            for group, entries in zip(optimizer.param_groups, groups, strict=False):  # one may have been added
                group.update({key: restore(value, group.get(key)) for key, value in entries.items()})
            for name, value in attributes.items():
                vars(optimizer)[name] = restore(_with_tensor_keys(value, optimizer), vars(optimizer).get(name))
        for optimizer in self.outer:
            optimizer.zero_grad()

    def expected_bytes(self, has_masters: bool) -> int:
        """What the state has, or will probably have."""
        total = 0
        for optimizer, table in zip(self.all, self._tables(), strict=True):
            moments = 0 if _wrapped_by(optimizer) else 2
            if isinstance(optimizer, SGD):
                moments = bool(optimizer.defaults["momentum"])
            for parameter in (p for p in parameters_of(optimizer) if p.requires_grad):
                widening = 2 if has_masters and parameter.element_size() == 2 else 1
                known = [value for value in table.get(parameter, {}).values() if isinstance(value, Tensor)]
                total += sum(map(stored_bytes, known)) or moments * widening * stored_bytes(parameter)
        return total


def own_masters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in getattr(optimizer, "param_groups_master", ()) for p in group["params"] if p is not None]


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list | tuple) else [value]


def _is_optimizer(value: Any) -> bool:
    """Not every wrapper inherits from torch's class."""
    return not isinstance(value, type) and hasattr(value, "param_groups") and hasattr(value, "step")


def _wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    return [each for value in vars(optimizer).values() for each in _items(value) if _is_optimizer(each)]


def _is_state(name: str, value: Any, parameters: Mapping[int, Any]) -> bool:
    """Numbers and tensors, nested in any way."""
    if name in _NOT_STATE or id(value) in parameters or isinstance(value, nn.Parameter):
        return False
    if isinstance(value, dict) or type(value) in (list, tuple):
        return bool(value) and all(_is_state(name, item, parameters) for item in _items(value))
    return isinstance(value, Number | Tensor)


def _hides_tensors(value: Any) -> bool:
    is_known = isinstance(value, Tensor | nn.Module) or callable(value) or _is_optimizer(value)
    if is_known or type(value).__module__.partition(".")[0] == "lightning_gradkit":
        return False
    inside = [item for attribute in getattr(value, "__dict__", {}).values() for item in _items(attribute)]
    return any(isinstance(item, Tensor) and not isinstance(item, nn.Parameter) for item in inside)


def _keys(optimizer: Optimizer) -> dict[Any, Tensor]:
    """Names for the tensors by which an optimizer keys its state, that hold in another process too."""
    kinds = {"parameter": parameters_of(optimizer), "master": own_masters(optimizer)}
    return {(kind, place): tensor for kind, tensors in kinds.items() for place, tensor in enumerate(tensors)}


def _renamed(table: Any, names: Mapping[int, Any]) -> Any:
    return {names.get(id(key), key): value for key, value in table.items()} if isinstance(table, dict) else table


def _with_tensor_keys(table: Any, optimizer: Optimizer) -> Any:
    if not isinstance(table, dict):
        return table
    keys = _keys(optimizer)
    return {keys.get(key, key): value for key, value in table.items()}
