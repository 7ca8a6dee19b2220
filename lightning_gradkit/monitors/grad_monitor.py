"""Gradient norms layer by layer, or under DeepSpeed the one that its engine has computed."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..core import arguments, devices
from ..core.names import check_patterns, group_layers
from ..core.norms import combine_groups
from ..core.sharding import Layout, Norms
from ..core.window import FOLD_EVERY, Window
from ..engine import compat
from ..engine.callback import KitCallback, Metrics
from ..engine.coordinator import members_of
from ..engine.exact_weights import exact_weights
from ..engine.framework import pl
from ..engine.gradient_callback import GradientCallback
from ..engine.step import StepRecord
from ..engine.update_size import UpdateSize

_MAX_LAYERS = 32


class _Layers:
    """One optimizer's norms by layer. Its steps wait here, as grouping many costs no more than grouping one.

    Attributes:
        keys: The metric key of each entry of the window.
        kept: If spikes are looked for: for each fold, the keys, the steps on the loggers' axis, and their rows.
    """

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.window = Window()
        self.layout: Layout | None = None
        self.waiting: list[tuple[int, Norms]] = []  # each with its step
        self.kept: deque[tuple[list[str], Sequence[int], Tensor]] = deque(maxlen=0)

    def regroup(self, layout: Layout, key_of_tensor: list[str], p: float) -> None:
        """At the first step, and when parameters were added. The open window keeps its layers in their places."""
        self.fold()
        self.layout = layout
        self.keys = list(dict.fromkeys([*(self.keys if self.window else ()), *key_of_tensor]))
        self.window.widen(len(self.keys))
        places = {key: place for place, key in enumerate(self.keys)}
        self._p = p
        self._index_on = cache(partial(devices.upload, [places[key] for key in key_of_tensor], torch.int64))

    def fold(self) -> None:
        """Move the waiting steps into the window."""
        if self.waiting:
            steps, norms = zip(*self.waiting, strict=True)
            self.waiting = []
            rows = self.rows_of(norms)
            self.kept.append((self.keys, steps, rows))
            self.window.add_rows(rows[:, :-1].where(rows[:, -1:] < math.inf, math.nan))

    def rows_of(self, steps: Sequence[Norms]) -> Tensor:
        """A row for each step: each layer's norm, or NaN if it has none of the tensors, and last the total norm."""
        values = torch.stack([step.per_tensor[self._p] for step in steps])
        present = torch.stack([step.present for step in steps])
        index = self._index_on(values.device)
        zeros = values.new_zeros(len(steps), len(self.keys))
        if self._p == 2 and values.dtype == torch.float64:  # the squares of any fp32 norm fit, with no scaling
            layers = zeros.index_add(1, index, values * values).sqrt_()
        else:
            layers = combine_groups(values, index, len(self.keys), self._p)
        layers = layers.masked_fill_(zeros.index_add_(1, index, present) == 0, math.nan)
        return torch.cat([layers, torch.stack([step.total(self._p) for step in steps])[:, None]], dim=1)


class GradMonitor(GradientCallback):
    """Log the gradient norm of each layer, before clipping, beside the global ``grad/`` keys.

    | Key | Meaning |
    |---|---|
    | ``grad/layer/<name>`` | mean norm over the window's finite steps |
    | ``weight/layer/<name>`` | weight norm before the logged step, with ``weight_norms`` |
    | ``update_ratio/layer/<name>`` | that step's update norm over the weight norm, with ``update_ratio`` |

    Where a key of a second monitor would have another meaning than the first one's, it ends in ``_2``.

    Args:
        depth: How many parts of a module's name make a layer. By default, as many as ``max_layers`` allows.
        groups: Layers of your own, as ``{"attention": "blocks.*.attn"}`` or a list of patterns. The first match
            wins, and the other parameters are grouped by depth.
        max_layers: The most keys that the automatic depth gives.
        norm_type: Any p above 0, or ``inf``.
        weight_norms: Also log the weights' norms, measured on log steps only.
        update_ratio: Also log the update-to-weight ratio. It copies the weights on log steps.
    """

    norm_type: float

    def __init__(
        self,
        *,
        depth: int | None = None,
        groups: Mapping[str, str | Sequence[str]] | Sequence[str] | None = None,
        max_layers: int = _MAX_LAYERS,
        norm_type: float = 2.0,
        weight_norms: bool = False,
        update_ratio: bool = False,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local, joint)
        self.depth = None if depth is None else arguments.integer("depth", depth)
        named = groups if isinstance(groups, Mapping) else {p: p for p in arguments.patterns("groups", groups)}
        self.groups = {str(name): arguments.patterns("groups", value) for name, value in named.items()}
        self.max_layers = arguments.integer("max_layers", max_layers)
        self.norm_type = arguments.norm_order(norm_type)
        self.weight_norms = arguments.flag("weight_norms", weight_norms)
        self.update_ratio = arguments.flag("update_ratio", update_ratio)
        self.kit_reset()

    def kit_reset(self) -> None:
        self._layers: dict[int, _Layers] = defaultdict(_Layers)  # by optimizer
        self._logged_now: dict[str, Tensor | float] = {}  # the weight norms and update ratios for the next row
        self._after_update: Callable[[], None] | None = None
        self._last_steps: dict[int, int] = {}

    def kit_identity(self) -> dict[str, Any]:
        settings = {
            "depth": self.depth,
            "groups": list(self.groups),
            "max_layers": self.max_layers != _MAX_LAYERS and self.max_layers,
            "weight_norms": self.weight_norms,
            "update_ratio": self.update_ratio,
            "log_every_n_steps": self.log_every_n_steps,
        }
        return super().kit_identity() | {name: value for name, value in settings.items() if value}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        patterns = [pattern for group in self.groups.values() for pattern in group]
        check_patterns("groups", patterns, self.kit_parameter_names(trainer))

    def observe(self, step: StepRecord) -> None:
        if self._after_update is not None:  # before another optimizer moves the same weights
            self._after_update()
        layers = self._layers[step.optimizer_index]
        if layers.layout is not step.layout:
            layers.regroup(step.layout, self._keys_of_tensors(step), self.norm_type)
        if layers.waiting and layers.waiting[0][1].present.is_cpu != step.before.present.is_cpu:
            layers.fold()  # a guard reads some steps at once, and others late
        layers.waiting.append((compat.logger_step(step.trainer), step.before))
        if len(layers.waiting) >= FOLD_EVERY:
            layers.fold()
        if (self.weight_norms or self.update_ratio) and self._weights_are_due(step):
            self._measure_weights(step)

    def _keys_of_tensors(self, step: StepRecord) -> list[str]:
        """That of each tensor's layer, renamed where an earlier monitor means something else by the name."""
        monitors = monitors_of(step.trainer, step.optimizer_index)
        place = monitors.index(self)
        own = group_layers(step.layout.names, self.groups, self.depth, self.max_layers)
        taken: set[str] = set()
        for other in monitors[:place]:
            theirs = group_layers(step.layout.names, other.groups, other.depth, other.max_layers)
            differing = {layer for pair in zip(own, theirs, strict=True) if pair[0] != pair[1] for layer in pair}
            taken |= set(theirs) & differing if other.norm_type == self.norm_type else set(theirs)
        names = [f"{layer}_{place + 1}" if layer in taken else layer for layer in own]
        return [f"grad/{step.key_infix}layer/{name}" for name in names]

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        metrics = {**super().kit_collect(trainer, across_ranks), **self._logged_now}
        self._logged_now = {}
        for layers in self._layers.values():
            layers.fold()
            if layers.window:
                means = layers.window.pop()[0]
                metrics.update(zip(layers.keys, means.tolist() if means.is_cpu else means, strict=True))
        return metrics

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._after_update = None
        for layers in self._layers.values():
            layers.layout = None  # it holds the parameters
            layers.waiting = []
            layers.kept = deque(maxlen=0)

    # Single steps, for the search for spikes

    def kit_keep_steps(self, optimizer_index: int, most_folds: int) -> None:
        """For the rest of this fit, keep that optimizer's steps until they are read."""
        self._layers[optimizer_index].kept = deque(maxlen=most_folds)

    def kit_read_steps(self, optimizer_index: int) -> list[tuple[int, list[str], list[float]]]:
        """Take out the kept steps, each with the layers' names, and their norms followed by the total norm."""
        layers = self._layers[optimizer_index]
        layers.fold()
        read = []
        while layers.kept:
            keys, steps, rows = layers.kept.popleft()
            names = [key.partition("layer/")[2] for key in keys]
            read += [(step, names, row) for step, row in zip(steps, rows.tolist(), strict=True)]
        return read

    # Weights and updates

    def _weights_are_due(self, step: StepRecord) -> bool:
        """On a log step, or on the next step of an optimizer that manual optimization did not step on it."""
        trainer = step.trainer
        now = compat.logger_step(trainer)
        interval = self.kit_log_interval(trainer)
        last = self._last_steps.get(step.optimizer_index, now)
        self._last_steps[step.optimizer_index] = now
        missed = interval > 0 and now // interval > (last + 1) // interval
        return self.kit_is_log_step(trainer) or (missed and not trainer.lightning_module.automatic_optimization)

    def _measure_weights(self, step: StepRecord) -> None:
        # Quantized integers, and lazy parameters that never ran, have no norm.
        parameters = {
            position: parameter
            for position, parameter in enumerate(step.layout.parameters)
            if not is_lazy(parameter) and (parameter.dtype.is_floating_point or parameter.dtype.is_complex)
        }
        size = UpdateSize(step.trainer, list(parameters.values())) if self.update_ratio else None
        weights = exact_weights(step.trainer, list(parameters.values())) if size is None else size.before
        norms = self._layer_norms(step, list(parameters), weights)
        if self.weight_norms:
            self._log_now("weight", step, norms)
        if size is not None:
            self._after_update = partial(self._measure_update, step, list(parameters), size, norms)

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._after_update is not None:
            self._after_update()

    def _measure_update(self, step: StepRecord, positions: list[int], size: UpdateSize, weight_norms: Tensor) -> None:
        self._after_update = None
        ratios = self._layer_norms(step, positions, size.changes()) / weight_norms
        skipped = devices.beside(step.skipped, ratios) > 0
        self._log_now("update_ratio", step, ratios.where(~skipped & (weight_norms > 0), math.nan))

    def _layer_norms(self, step: StepRecord, positions: list[int], tensors: list[Tensor]) -> Tensor:
        norms = step.layout.measure(positions, tensors, [self.norm_type])
        return self._layers[step.optimizer_index].rows_of([norms])[0, :-1]

    def _log_now(self, area: str, step: StepRecord, values: Tensor) -> None:
        for key, value in zip(self._layers[step.optimizer_index].keys, values, strict=True):
            self._logged_now[area + key.removeprefix("grad")] = value

    # Stored state

    def kit_save_state(self) -> dict[str, Any]:
        used = {index: layers for index, layers in self._layers.items() if layers.keys}
        for layers in used.values():
            layers.fold()
        windows = {index: layers.window.state_dict() for index, layers in used.items()}
        return {"keys": {index: layers.keys for index, layers in used.items()}, "windows": windows}

    def kit_load_state(self, state: dict[str, Any]) -> None:
        earlier = self._layers
        self.kit_reset()
        for index, layers in earlier.items():  # a LearningRateFinder loads a checkpoint in mid-run
            self._layers[index].kept = layers.kept
        for index, window in state["windows"].items():
            self._layers[index].keys = state["keys"][index]
            self._layers[index].window.load_state_dict(window)

    def kit_save_rank_state(self) -> dict[str, Any]:
        """For ExactResume: the weight norms that wait for the next row, as they do under manual optimization."""
        return {"waiting": devices.read_by_key(self._logged_now), "last_steps": dict(self._last_steps)}

    def kit_load_rank_state(self, state: dict[str, Any]) -> None:
        self._logged_now = dict(state["waiting"])
        self._last_steps = dict(state["last_steps"])


def monitors_of(trainer: pl.Trainer, optimizer_index: int) -> list[GradMonitor]:
    """Those that cover this optimizer. The first keeps the plain keys, and gives the norms of the spikes."""
    monitors = [each for each in members_of(trainer, GradMonitor) if each.kit_covers(optimizer_index)]
    return sorted(monitors, key=lambda monitor: monitor.norm_type != 2)


class DeepSpeedNorm(KitCallback):
    """Logs the norm that DeepSpeed's engine has computed for its own clip, as ``grad/norm`` and ``grad/norm_max``."""

    def __init__(self) -> None:
        super().__init__()
        self.kit_reset()

    def kit_reset(self) -> None:
        self._window = Window()

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        engine: Any = trainer.strategy.model
        if compat.is_accumulating(trainer) or not engine.was_step_applied():  # the norm is an earlier step's
            return
        norm = engine.get_global_grad_norm()
        if norm is not None:  # some of its optimizers compute none
            self._window.add(torch.as_tensor(norm).detach().reshape(()).clone())

    def kit_logs(self, key: str) -> bool:
        return key in ("grad/norm", "grad/norm_max")

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        if not self._window:
            return {}
        mean, maximum, _ = self._window.pop()
        return {"grad/norm": mean, "grad/norm_max": maximum}
