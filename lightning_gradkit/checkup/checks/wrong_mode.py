"""Dropout or BatchNorm of a trained part in eval mode, and dropout that is active in validation."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ...core.sample import has_numbers
from ..check import Check
from ..inspection import BATCH_NORMS, ancestors, is_inside, main_output, parent_of
from ..tracer import Call, Marks, Site, is_library_class

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_DROPOUT_CALLS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_REPEATS = ("repeat", "repeat_interleave", "expand", "tile")
_HAS_A_SWITCH = re.compile(r"\btrain(ing)?\b(?!\s*=\s*True)")
_PATIENCE = 8
_MANY_PASSES = 3  # in one validation step


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    if isinstance(module, BATCH_NORMS):
        return module.running_mean is not None
    return isinstance(module, _DROPOUTS) and module.p > 0


class TrainsInEvalMode(Check):
    name = "wrong_mode"

    def begin_fit(self) -> None:
        self._in_training: dict[str, int] = {}  # the latest look in which it was

    def begin_look(self) -> None:
        self._in_eval: dict[str, bool] = {}  # whether a gradient is known to pass through the layer
        self._is_judged = False

    def on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        if not self._is_judged and torch.is_grad_enabled() and _depends_on_mode(module):
            features = main_output(output)
            self._note(module, features is not None and features.requires_grad)

    def after_batch(self) -> None:
        """Under torch.compile the flags can still be read, but a manual step may switch them back and forth."""
        run = self.run
        if run.is_traced_step and run.compilation.obstacle and run.module.automatic_optimization:
            for module in filter(_depends_on_mode, run.modules.values()):
                self._note(module, False)

    def _note(self, module: nn.Module, passes_gradient: bool) -> None:
        name = self.run.name_of(module)
        if name and module.training:
            self._in_training[name] = self.run.looks
        elif name:
            self._in_eval[name] = passes_gradient or self._in_eval.get(name, False)

    def review(self, is_last: bool) -> None:
        run = self.run
        if self._is_judged or run.age < (2 if is_last else _PATIENCE):
            return
        self._is_judged = True
        trained = run.optimized().keys() & run.had_gradient
        self.find(
            [n for n in self._in_eval if self._in_training.get(n) != run.looks and self._is_mistake(n, trained)],
            "The model trains with {names} in eval mode",
            "Call train() on that part: Lightning does not undo an eval(), such as from_pretrained's.",
            "Dropout is off, and BatchNorm keeps old statistics.",
        )

    def _is_mistake(self, name: str, trained: set[str]) -> bool:
        run = self.run
        layer = run.modules[name]
        part_name = next((up for up in ancestors(name) if any(is_inside(each, up) for each in run.parameters)), "")
        part = run.modules[part_name]
        sizes = {inner: p.numel() for inner, p in run.parameters.items() if is_inside(inner, part_name)}
        learning = [inner for inner in sizes if inner in trained]
        if not learning:
            return False
        is_mostly_trained = 2 * sum(sizes[inner] for inner in learning) > sum(sizes.values())
        if isinstance(layer, BATCH_NORMS) and run.module.training:
            # Fine-tuning often keeps the statistics that a network came with, or freezes them late.
            has_statistics = bool(layer.running_mean is not None and layer.running_mean.any())
            is_frozen = layer.weight is not None and f"{name}.weight" not in trained
            if is_frozen or (has_statistics and (part.training or name not in self._in_training)):
                return False
        if part.training:
            return is_mostly_trained and (self._in_eval[name] or isinstance(layer, BATCH_NORMS))
        return is_mostly_trained or not any(run.modules[parent_of(inner)].training for inner in learning)


class DropoutInValidation(Check):
    name = "wrong_mode"
    traces = ("validation",)
    calls = (*_DROPOUT_CALLS, *_REPEATS, "scaled_dot_product_attention")

    def begin_trace(self, batch: Any) -> None:
        self._active: list[Site] = []
        self._inputs = Marks()  # how often each layer has taken the tensor
        self._passes = 0

    def on_call(self, call: Call) -> None:
        if call.name in _REPEATS:
            is_input = self.run.fields.of(call.input) is not None and call.input.is_floating_point()
            if is_input and call.result.shape[:1] != call.input.shape[:1]:  # several copies of the batch at once
                self._passes = _MANY_PASSES
        elif call.name in _DROPOUT_CALLS:
            if call.argument(1, "p", 0) > 0 and call.argument(2, "training", call.kwargs.get("train")):
                self._active.append(call.site())
        elif call.argument(4, "dropout_p", 0) > 0:
            self._active.append(call.site())

    def on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        """Several passes over one input are Monte Carlo dropout."""
        if isinstance(first_input, Tensor):
            field = self.run.fields.of(first_input)
            takers = self._inputs.of(first_input) or Counter()
            if field is not None and has_numbers(first_input):  # each pass may reshape it anew
                takers = self._inputs.setdefault((field, first_input.shape, first_input.storage_offset()), takers)
            takers[id(module)] += 1
            self._inputs.mark(first_input, takers)
            self._passes = max(self._passes, takers[id(module)])

    def end_trace(self) -> None:
        layers = Counter(id(site.module) for site in self._active if isinstance(site.module, _DROPOUTS))
        is_sampling = max(self._passes, min(layers.values(), default=0)) >= _MANY_PASSES
        cures: dict[str, list[str]] = {}
        for site in () if is_sampling or self.run.compilation.obstacle else self._active:
            is_asked_for = "True" in site.text or (site.module is not None and site.module.training)
            if site.is_in_step and not (self._passes > 1 and is_asked_for) and (cure := self._cure(site)):
                cures.setdefault(cure, []).append(self.run.name_of(site.module) or site.line)
        for cure, names in cures.items():
            headline = "Dropout is active in validation, at {names}"
            self.find(dict.fromkeys(names), headline, cure, "The metrics get noisy and worse.")
        self._active = []

    def _cure(self, site: Site) -> str | None:
        """None where it is done on purpose."""
        name = self.run.name_of(site.module)
        if site.module is None or not site.module.training:
            if "dropout_p" in site.text and "training" not in site.text:
                return "Pass dropout_p=0 unless self.training."
            is_torchs = type(site.module) in _DROPOUTS  # it was in training mode, and the step has put it back
            is_librarys = is_library_class(type(site.module)) and "True" in site.text  # as in Tacotron
            is_meant = is_torchs or is_librarys or _HAS_A_SWITCH.search(site.text)
            return None if is_meant else "Pass training=self.training."
        if name is None:
            return "eval() does not reach this layer: create it as an attribute in __init__, or in an nn.ModuleList."
        is_singled_out = isinstance(site.module, _DROPOUTS) and not self.run.modules[parent_of(name)].training
        return None if is_singled_out else "Remove the train() call, or the override that keeps eval() from it."
