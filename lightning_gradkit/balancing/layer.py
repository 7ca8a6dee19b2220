"""Finds the tensors that stand for the last layer in a step's autograd graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from ..engine.patches import Hook
from . import compat

_Hook = Hook  # the name in release 0.1.0's pickles of a module


def weight_of(layer: object) -> Tensor:
    weight = layer if isinstance(layer, Tensor) else getattr(layer, "weight", None)
    if not isinstance(weight, Tensor):
        raise TypeError(
            f"get_last_layer() returned a {type(layer).__name__}, which has no weight. Return one layer, such "
            "as the decoder's last Linear or Conv, or its weight."
        )
    return weight


class LayerWatch:
    """Follows the last layer through one ``fit``.

    A parameter is in the graph itself and needs no hook. FSDP1 and weight normalisation make a new tensor for
    every call, so each is noted as it is used. The layer's outputs are noted for ``reuse_gradients``.
    """

    def __init__(self, root: nn.Module, keep_outputs: bool = False) -> None:
        self.units = compat.ShardedUnits(root)
        self.outputs: list[Tensor] = []
        self._root = root
        self._keep_outputs = keep_outputs
        self._layer: object = None
        self._handles: list[RemovableHandle] = []
        self._weights: dict[int, tuple[Tensor, GradientEdge]] = {}
        self._recording = False

    def begin_batch(self, layer: object) -> None:
        self.end_batch()
        self._recording = True
        # Hooks stay for as long as the layer does, since new ones would make torch.compile start again.
        if layer is not self._layer and layer is not None:
            self.close()
            self._layer = layer
            self._recording = True
            self._attach(layer)

    def end_batch(self) -> None:
        self._recording = False
        self._weights = {}
        self.outputs = []

    def close(self) -> None:
        self.end_batch()
        for handle in self._handles:
            handle.remove()
        self._layer = None
        self._handles = []

    def targets(self, get_layer: Callable[[], object]) -> tuple[Tensor, list[Any]]:
        """A tensor of the weight's shape, and the points whose gradients add up to the weight's."""
        if self._weights:
            tensors, edges = zip(*self._weights.values(), strict=True)
            return tensors[0], list(edges)
        if self.units.fsdp1 and not self._recording:
            raise RuntimeError(
                "Under FullyShardedDataParallel, loss weights can be probed only in a training step of "
                "Trainer.fit. Use fully_shard in other loops."
            )
        weight = self.units.gathered(weight_of(get_layer()))
        if not weight.requires_grad:
            raise RuntimeError(
                "The weight from get_last_layer() is frozen or detached, so no loss has a gradient there. With "
                "toggle_optimizer, weigh the losses in the step of the optimizer that trains this layer."
            )
        return weight, [weight]

    def _attach(self, layer: object) -> None:
        if isinstance(layer, nn.Module) and is_parametrized(layer, "weight"):
            maker = layer.get_submodule("parametrizations.weight")
            self._handles.append(maker.register_forward_hook(Hook(self._note_result)))
            return
        weight = weight_of(layer)
        if isinstance(weight, nn.Parameter) and not (self.units.fsdp1 or self._keep_outputs):
            return
        for holder, name in compat.holders_of(self._root, weight):
            note = Hook(partial(self._note_attribute, holder, name))
            around = [unit.module for unit in self.units.fsdp1 if holder in unit.module.modules()]
            # torch's older weight_norm, spectral_norm and pruning compute the weight in a hook of the layer.
            computed = hasattr(holder, f"{name}_v") or hasattr(holder, f"{name}_orig")
            if around and not computed:
                # The innermost unit, whose forward may use the weight without calling the layer.
                self._handles.append(around[-1].register_forward_pre_hook(note))
            elif not isinstance(weight, nn.Parameter):
                self._handles.append(holder.register_forward_pre_hook(note))
            if self._keep_outputs and not self.units:
                self._handles.append(holder.register_forward_hook(Hook(self._note_output)))

    def _is_live(self) -> bool:
        return self._recording and torch.is_grad_enabled() and not compat.in_backward()

    @torch.compiler.disable
    def _note_attribute(self, holder: nn.Module, name: str, *_: Any) -> None:
        self._note_result(getattr(holder, name))

    @torch.compiler.disable
    def _note_result(self, *arguments: Any) -> None:
        weight = arguments[-1]
        if self._is_live() and weight.requires_grad:
            self._weights[id(weight)] = weight, get_gradient_edge(weight)

    def _note_output(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():  # the inside of a compiled graph is no place to resume a backward
            return
        if self._is_live() and isinstance(output, Tensor) and output.requires_grad:
            self.outputs.append(output)
