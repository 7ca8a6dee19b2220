"""Master weights from the outside: in a checkpoint, for an export, and their copy into the parameters."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..core.compat import is_dtensor, local_shard
from ..core.names import without_wrappers
from ..core.nested import leaves
from ..core.optimizers import parameters_of
from ..core.sample import has_numbers, is_readable
from ..storage import paths
from . import compat
from .digits import HALF, rounds_to, with_digits
from .full_masters import STORE_ATTRIBUTE, MasterStore, copy_own_masters

if TYPE_CHECKING:
    from ..engine.framework import pl

MASTERS_VERSION = 1


def update_master_weights(optimizer: Optimizer) -> None:
    """Copy an optimizer's fp32 master weights into the model's parameters, in one call.

    It serves optimizers under ``MasterWeightsPrecision``, which does this itself after each step, and those
    that keep their own masters (a true ``master_weights``, and ``param_groups_master``). For any other
    optimizer it does nothing. Of a DTensor, the local shard is copied.

    Args:
        optimizer: An optimizer, or Lightning's wrapper of one.
    """
    if (store := getattr(optimizer, STORE_ATTRIBUTE, None)) is not None:
        store.copy_to_parameters(parameters_of(optimizer))
    else:
        copy_own_masters(optimizer, to_parameters=True)


def fp32_state_dict(checkpoint: "pl.Trainer | Mapping[str, Any] | str | os.PathLike[str]") -> dict[str, Any]:
    """Return the model's ``state_dict`` in fp32, with all the digits that ``MasterWeightsPrecision`` holds.

    Buffers have no masters, and are widened.

    Args:
        checkpoint: A Trainer during or after its fit, whose weights are copied to the host. If they are DTensors,
            call it on all ranks. Or a loaded checkpoint, which is left unchanged, a file's path or URL, or the
            directory of a distributed checkpoint. A file is read with ``weights_only=True``; load it yourself if
            it holds other objects.

    Raises:
        ValueError: If the weights are in half precision and have no masters.

    Example::

        torch.save(fp32_state_dict(trainer), "model.pt")
    """
    if hasattr(checkpoint, "precision_plugin"):  # a Trainer of either import name
        return _weights_of_trainer(checkpoint)
    loaded = checkpoint if isinstance(checkpoint, Mapping) else _read(paths.absolute(checkpoint))
    if "state_dict" not in loaded:
        raise ValueError("This is no Lightning checkpoint: it has no 'state_dict'. Pass the whole checkpoint.")
    state = find_masters(loaded)
    if state is None and half_dtype_of(loaded["state_dict"]):
        raise ValueError(
            "This checkpoint holds half-precision weights and no fp32 masters. It was saved without "
            "MasterWeightsPrecision, or by release 0.2.0 or older with save_weights_only=True. Use a full "
            "checkpoint, or accept the rounding and call .float() on the weights."
        )
    masters = {} if state is None else masters_by_name(state)

    def widen(name: str, value: Tensor) -> Tensor:
        master = masters.get(name, masters.get(f"{name}_orig"))  # ModelPruning saves the pruned weight
        return _widen(value, master) if value.dtype in HALF else value

    return _convert(loaded["state_dict"], widen)


def _weights_of_trainer(trainer: Any) -> dict[str, Any]:
    if trainer.lightning_module is None:
        raise ValueError("This Trainer has no model yet. Call fp32_state_dict during or after its fit.")
    store: Any = getattr(trainer.precision_plugin, "_store", ())
    parameters = parameters_by_name(trainer.lightning_module)
    with_masters = {name: parameter for name, parameter in parameters.items() if parameter in store}
    if not with_masters and half_dtype_of(parameters):
        raise ValueError(
            "This Trainer has half-precision weights and no fp32 masters. Train with MasterWeightsPrecision, or "
            "accept the rounding and call model.float(). If its ranks were spawned or forked, pass a checkpoint."
        )

    def export(name: str, value: Tensor) -> Tensor:
        master = gathered(store.master(with_masters[name])) if name in with_masters else None
        return _widen(gathered(value).to("cpu", copy=True), master)

    return _convert(trainer.lightning_module.state_dict(), export)


def _convert(weights: Any, function: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
    result = copy.copy(weights)  # with the modules' versions, an attribute that load_state_dict reads
    for key, value in weights.items():
        if isinstance(value, Tensor) and not is_lazy(value):
            result[key] = function(without_wrappers(key), value)
    return result


def _widen(value: Tensor, master: Tensor | None) -> Tensor:
    """A hook may have saved other weights than the masters', such as an average."""
    if master is not None and master.shape == value.shape and is_readable(value):
        return with_digits(value, master)
    return value.float() if value.dtype in HALF else value


def gathered(tensor: Any) -> Tensor:
    """For a DTensor, this is a collective."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_dtensor(tensor) else tensor


def parameters_by_name(module: nn.Module) -> dict[str, Tensor]:
    """Tied ones under each of their names."""
    return {without_wrappers(name): p for name, p in module.named_parameters(remove_duplicate=False)}


def half_dtype_of(weights: Mapping[str, Any]) -> torch.dtype | None:
    return next((v.dtype for v in weights.values() if isinstance(v, Tensor) and v.dtype in HALF), None)


def trained_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Lightning's ``WeightAveraging`` moves them aside, and puts its average in their place."""
    weights = checkpoint.get("current_model_state", checkpoint.get("state_dict", {}))
    return {without_wrappers(key): value for key, value in weights.items()}


def drop_unsaved_masters(state: dict[str, Any], checkpoint: Mapping[str, Any], module: nn.Module) -> None:
    """What the hooks have left out of the weights, such as an adapter's frozen base, stays out.

    A weight that they have only moved or renamed keeps its master.
    """
    parameters = parameters_by_name(module)
    saved = {state["aliases"].get(name, name) for name in trained_weights(checkpoint)}
    missing = [name for name in state["masters"] if name not in saved]
    if not missing:
        return
    addresses = {value.data_ptr() for _, value in leaves(checkpoint, max_depth=3) if has_numbers(value)}
    buffers = {without_wrappers(name) for name, _ in module.named_buffers(remove_duplicate=False)}
    has_new_names = bool(saved - parameters.keys() - buffers)
    for name in missing:
        parameter = parameters[name]
        was_moved = has_numbers(parameter) and parameter.data_ptr() in addresses
        if not (was_moved or (has_new_names and parameter.requires_grad)):
            del state["masters"][name]
    state["aliases"] = {alias: name for alias, name in state["aliases"].items() if name in state["masters"]}


@torch.no_grad()
def load_masters(
    store: MasterStore, module: nn.Module, masters: Mapping[str, Tensor], local_shards: bool, dtype: torch.dtype | None
) -> set[Tensor]:
    """Return the parameters that got one.

    Args:
        local_shards: The masters are this rank's own, from ``state_dict``. If not, they are a checkpoint's.
        dtype: That of the checkpoint's weights, which the module holds by now.
    """
    loaded = set()
    for name, parameter in parameters_by_name(module).items():
        values = masters.get(name)
        if values is None or parameter in loaded or is_lazy(parameter) or not parameter.is_floating_point():
            continue
        if is_dtensor(parameter) and not local_shards and not is_dtensor(values):
            values = compat.shard_like(values, parameter)
        own = local_shard(parameter.data)
        values = local_shard(values)
        if own.shape != values.shape:  # an on_load_checkpoint hook has resized the layer
            continue
        if values.dtype is torch.float32 and not local_shards:
            # The weights were rounded for the run that saved them, which may have had another dtype or mode.
            wide = values.to(own.device)
            own.copy_(wide.to(own.dtype).where(rounds_to(wide, own, dtype), own))
        if parameter not in store and parameter.dtype in HALF and values.dtype != parameter.dtype:
            store.put(parameter, parameter)
        if parameter in store:
            store.load(parameter, values)
            loaded.add(parameter)
    return loaded


def find_masters(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The plugin's state, whose key is the name of its class or of a user's subclass."""
    states = (value for value in checkpoint.values() if isinstance(value, Mapping))
    return next((state for state in states if {"version", "masters", "aliases"} <= state.keys()), None)


def masters_by_name(state: Mapping[str, Any]) -> dict[str, Tensor]:
    if state["version"] > MASTERS_VERSION:
        raise ValueError(
            f"The checkpoint holds version {state['version']} of the master weights, and this release reads up "
            f"to version {MASTERS_VERSION}. Upgrade lightning-gradkit."
        )
    masters = state["masters"]
    return {**masters, **{alias: masters[name] for alias, name in state["aliases"].items()}}


def _read(path: str) -> Mapping[str, Any]:
    files, inner = paths.open_filesystem(path)
    if files.isdir(inner):
        return _read_distributed(path)
    with files.open(inner, "rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _read_distributed(directory: str) -> Mapping[str, Any]:
    """ModelParallelStrategy writes the weights as shards, and everything else into one file beside them."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    rest = paths.join(directory, "meta.pt")
    if not os.path.isfile(rest):
        raise ValueError(f"{directory} is a directory, but no distributed checkpoint on a local disk.")
    with tempfile.TemporaryDirectory() as scratch:
        joined = paths.join(scratch, "joined.pt")
        dcp_to_torch_save(directory, joined)
        return {**_read(rest), **_read(joined)}
