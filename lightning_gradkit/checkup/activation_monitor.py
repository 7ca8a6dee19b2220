"""Activations layer by layer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import arguments
from ..core.names import check_patterns, group_layers
from ..core.warning import warn
from ..engine.callback import KitCallback, Metrics
from ..engine.framework import pl
from ..engine.patches import wrap
from . import compat
from .inspection import by_name, main_output, parent_of, unit_peaks
from .tracer import Compilation, Tracer

_MAX_LAYERS = 32


class _Activity(NamedTuple):
    """One module's outputs over the calls of a step, still on their device."""

    peaks: Tensor  # of each unit
    largest: Tensor
    squares: Tensor
    entries: int


def _measure(module: nn.Module, output: Tensor, earlier: _Activity | None) -> _Activity:
    wide = torch.promote_types(output.dtype, torch.float32)
    peaks = unit_peaks(module, output).to(wide)
    largest = torch.maximum(peaks.amax(), -output.detach().amin().to(wide))
    squares = torch.linalg.vector_norm(output.detach(), dim=-1, dtype=wide).square().sum()
    if earlier is None or (earlier.peaks.shape, earlier.peaks.device) != (peaks.shape, peaks.device):
        return _Activity(peaks, largest, squares, output.numel())
    peaks = peaks.maximum(earlier.peaks)
    return _Activity(
        peaks, largest.maximum(earlier.largest), squares + earlier.squares, output.numel() + earlier.entries
    )


class ActivationMonitor(KitCallback):
    """Log what each layer puts out on the logged step's batch, on rank 0. Other steps cost nothing.

    A layer's output is that of the modules in it that hold parameters, so it is taken before a ReLU.

    | Key | Meaning |
    |---|---|
    | ``activation/rms/layer/<name>`` | the root of the mean square |
    | ``activation/max/layer/<name>`` | the largest absolute value |
    | ``activation/inactive/layer/<name>`` | the share of units, or channels, that are never above 0 |

    Args:
        depth: How many parts of a module's name make a layer. By default, as many as ``max_layers`` allows.
        groups: Layers of your own, as in ``GradMonitor``.
        max_layers: The most layers that the automatic depth gives.
        log_every_n_steps: The Trainer's by default.
    """

    def __init__(
        self,
        *,
        depth: int | None = None,
        groups: Mapping[str, str | Sequence[str]] | Sequence[str] | None = None,
        max_layers: int = _MAX_LAYERS,
        log_every_n_steps: int | None = None,
    ) -> None:
        super().__init__(log_every_n_steps)
        self.depth = None if depth is None else arguments.integer("depth", depth)
        named = groups if isinstance(groups, Mapping) else {p: p for p in arguments.patterns("groups", groups)}
        self.groups = {str(name): arguments.patterns("groups", value) for name, value in named.items()}
        self.max_layers = arguments.integer("max_layers", max_layers)
        self._compilation: Compilation | None = None
        self._layer_of: dict[int, str] = {}  # by the module's id
        self._activities: dict[int, _Activity] = {}
        self._is_due = False

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        compat.check_requirements("ActivationMonitor")

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        patterns = [pattern for group in self.groups.values() for pattern in group]
        check_patterns("groups", patterns, list(by_name(pl_module.named_parameters())))
        if trainer.is_global_zero:
            self._compilation = Compilation(pl_module)
            wrap(self.kit_undo, trainer.strategy, "training_step", partial(self._training_step, self._compilation))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._is_due = self.kit_is_log_step(trainer)

    def _training_step(self, compilation: Compilation, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if compilation.encloses_step() or self._compilation is None:
            return step(*args, **kwargs)
        if not self._is_due:
            with compilation.watching():
                return step(*args, **kwargs)
        self._is_due = False
        self._name_layers(compilation.root)
        self._activities = {}
        with Tracer(compilation, self._on_layer).watching():
            return step(*args, **kwargs)

    def _give_up(self, reason: str) -> None:
        self._forget()
        warn(f"ActivationMonitor logs nothing: {reason}.")

    def _name_layers(self, root: nn.Module) -> None:
        modules = by_name(root.named_modules())
        names = list(by_name(root.named_parameters()))
        layers = group_layers(names, self.groups, self.depth, self.max_layers)
        self._layer_of = {}
        for name, layer in zip(names, layers, strict=True):
            owner = parent_of(name).partition(".parametrizations.")[0]
            if owner:
                self._layer_of.setdefault(id(modules[owner]), layer)

    def _on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        features = main_output(output)
        if features is None or id(module) not in self._layer_of:
            return
        try:
            self._activities[id(module)] = _measure(module, features, self._activities.get(id(module)))
        except RuntimeError as error:  # an exotic dtype or device must not end the run
            self._give_up(f"it cannot measure a {type(module).__name__}. {error}")

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        if self._compilation is not None and self._compilation.obstacle is not None:
            self._give_up(self._compilation.obstacle)
        by_layer: dict[str, list[_Activity]] = defaultdict(list)
        for module, activity in self._activities.items():
            by_layer[self._layer_of[module]].append(activity)
        self._activities = {}
        metrics: dict[str, Tensor] = {}
        for layer, activities in by_layer.items():
            squares = _stack([each.squares for each in activities]).sum()
            inactive = _stack([(each.peaks <= 0).sum() for each in activities]).sum().float()
            metrics[f"activation/rms/layer/{layer}"] = (squares / sum(each.entries for each in activities)).sqrt()
            metrics[f"activation/max/layer/{layer}"] = _stack([each.largest for each in activities]).amax()
            metrics[f"activation/inactive/layer/{layer}"] = inactive / sum(len(each.peaks) for each in activities)
        return metrics

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._forget()

    def _forget(self) -> None:
        self._compilation = None
        self._layer_of = {}
        self._activities = {}


def _stack(values: list[Tensor]) -> Tensor:
    return torch.stack([value.to(values[0].device) for value in values])
