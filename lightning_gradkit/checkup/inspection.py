"""Small questions about names, batches, layers and optimizers that several checks ask."""

import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..core.names import without_wrappers
from ..core.nested import Path, leaves
from ..core.reachable import places, readable_path
from ..core.sample import Sample, has_numbers
from ..engine.framework import pl

SAMPLE_SIZE = 512
Samples = dict[Any, np.ndarray]

# The names of torch functions, as a trace shows them.
CLASS_LOSSES = ("cross_entropy", "nll_loss")
BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
ATTENTION = {"multi_head_attention_forward": 0, "scaled_dot_product_attention": -2}  # each with its time axis

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CHANNELS_FIRST = (*BATCH_NORMS, nn.GroupNorm, nn.PReLU, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MOST_FIELDS = 64


def sample(tensors: Mapping[Any, Any], count: int = SAMPLE_SIZE) -> Samples:
    return Sample(tensors, count).read()


def entries_of(value: Any, count: int = SAMPLE_SIZE) -> np.ndarray:
    """A sample of one tensor, array or number. Empty for anything else, and for an array that cannot change."""
    if type(value) is np.ndarray and value.dtype.kind in "iuf" and value.flags.writeable:
        return value.flat[:: value.size // count | 1].astype(float)
    return np.array([value], float) if type(value) in (int, float) else sample({0: value}, count).get(0, np.zeros(0))


def unchanged(before: Samples, now: Samples) -> set[Any]:
    return {name for name in before.keys() & now.keys() if np.array_equal(before[name], now[name])}


def rms(values: np.ndarray) -> float:
    return math.sqrt(values @ values / len(values))


def rates_of(optimizer: Optimizer) -> list[float]:
    """NaN for a group without a rate."""
    return [math.nan if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups]


def by_name(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Modules or parameters under the names that the user wrote."""
    return {without_wrappers(name): each for name, each in named}


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def ancestors(name: str) -> list[str]:
    """The modules above a name, from the nearest to the root, whose name is empty."""
    words = name.split(".") if name else []
    return [".".join(words[:length]) for length in reversed(range(len(words)))]


def is_inside(name: str, *module_names: str) -> bool:
    return any(not module or f"{name}.".startswith(f"{module}.") for module in module_names)


def fields_of(batch: Any) -> dict[Path, Tensor]:
    """The tensors in a batch, whatever containers hold them."""
    return {path: leaf for path, leaf in leaves(batch, max_items=_MOST_FIELDS) if has_numbers(leaf)}


def arrays_of(batch: Any) -> list[Tensor]:
    """The fields that have an axis, and so may hold something for each sample."""
    return [tensor for tensor in fields_of(batch).values() if tensor.ndim]


def only_loader(loaders: Any) -> DataLoader | None:
    """None if there are several, or it is some other iterable."""
    found = [loader for _, loader in leaves(loaders, max_items=2)]
    return found[0] if len(found) == 1 and isinstance(found[0], DataLoader) else None


def dataset_name(loader: DataLoader | None) -> str:
    return "the training data" if loader is None else type(loader.dataset).__name__


def generators_in(holder: Any) -> dict[str, Any]:
    kinds = (Generator, np.random.Generator, np.random.RandomState, random.Random)
    return {readable_path(path): each for path, _, each in places(holder, (pl.Trainer,)) if isinstance(each, kinds)}


def is_layer(module: nn.Module) -> bool:
    """Whether the module holds parameters itself, or through a parametrization such as weight norm."""
    return next(module.parameters(recurse=False), None) is not None or nn.utils.parametrize.is_parametrized(module)


def main_output(output: Any) -> Tensor | None:
    """The output itself, or the first of several, as with recurrent and attention layers."""
    while isinstance(output, tuple | list) and output:
        output = output[0]
    return output if has_numbers(output) and output.is_floating_point() and output.ndim else None


def unit_peaks(module: nn.Module, output: Tensor) -> Tensor:
    """The largest value of each unit, or channel."""
    values = output.detach()[None] if output.ndim == 1 else output.detach()
    axis = 1 if isinstance(module, _CHANNELS_FIRST) else values.ndim - 1
    if isinstance(module, _CONVOLUTIONS):
        axis = values.ndim - len(module.kernel_size) - 1
    return values.amax([other for other in range(values.ndim) if other != axis])
