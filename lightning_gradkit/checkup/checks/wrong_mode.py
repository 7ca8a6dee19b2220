"""Dropout or BatchNorm of a trained part in eval mode, and dropout that is active in validation."""

import re
from collections import Counter
from typing import Any

import torch
from torch import nn

from ...core.names import short_list
from .. import source
from ..activations import is_layer, main_output
from ..check import Check, Find
from ..parts import ancestors, parent_of
from ..run import Run
from ..samples import is_plain, tensors_in
from ..tracer import Call

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUT_CALLS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_HAS_A_SWITCH = re.compile(r"\btrain(ing)?\b(?!\s*=\s*True)")
_PATIENCE = 8
_MANY_PASSES = 3  # through every dropout layer in one validation step


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    if isinstance(module, _BATCH_NORMS):
        return module.running_mean is not None
    return isinstance(module, _DROPOUTS) and module.p > 0


def _drops(call: Call) -> bool:
    if call.name in _DROPOUT_CALLS:
        return call.argument(1, "p", 0) > 0 and bool(call.argument(2, "training", call.kwargs.get("train")))
    return call.name == "scaled_dot_product_attention" and call.argument(4, "dropout_p", 0) > 0


class WrongMode(Check):
    name = "wrong_mode"

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._in_eval: dict[str, bool] = {}  # whether a gradient is known to pass through the layer
        self._in_training: set[str] = set()  # during this look
        self._ever_in_training: set[str] = set()
        self._is_judged = False
        self._active: list[source.Site] = []
        self._inputs: set[tuple[Any, ...]] = set()
        self._batch: set[int] = set()
        self._is_sampling = False

    def begin_look(self) -> None:
        self._in_eval = {}
        self._in_training = set()
        self._is_judged = False

    def on_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if torch.is_grad_enabled() and _depends_on_mode(module):
            features = main_output(output)
            self._note(module, features is not None and features.requires_grad)

    def after_batch(self) -> None:
        """Under torch.compile the flags can still be read, but a manual step may switch them back and forth."""
        run = self.run
        if run.is_close and not run.compilation.allows_layers and run.module.automatic_optimization:
            for module in filter(_depends_on_mode, self.run.parts.modules.values()):
                self._note(module, False)

    def _note(self, module: nn.Module, passes_gradient: bool) -> None:
        name = self.run.parts.name_of(module)
        if name and module.training:
            self._in_training.add(name)
            self._ever_in_training.add(name)
        elif name:
            self._in_eval[name] = passes_gradient or self._in_eval.get(name, False)

    def review(self, is_last: bool) -> None:
        if self._is_judged or self.run.age < (2 if is_last else _PATIENCE):
            return
        self._is_judged = True
        trained = self.run.parts.optimized().keys() & self.run.ledger.reached
        self.find(
            [name for name in self._in_eval if name not in self._in_training and self._is_mistake(name, trained)],
            lambda names: (
                f"The model trains with {short_list(names)} in eval mode, so dropout is off and BatchNorm "
                "keeps old statistics. Lightning does not undo an eval(), such as from_pretrained's: call train() on "
                "that part."
            ),
        )

    def _is_mistake(self, name: str, trained: set[str]) -> bool:
        parts = self.run.parts
        layer = parts.modules[name]
        part_name = next((above for above in ancestors(name) if parts.names_under(above)), "")
        part = parts.modules[part_name]
        sizes = {inner: parts.parameters[inner].numel() for inner in parts.names_under(part_name)}
        learning = [inner for inner in sizes if inner in trained]
        if not learning:
            return False
        is_mostly_trained = 2 * sum(sizes[inner] for inner in learning) > sum(sizes.values())
        if isinstance(layer, _BATCH_NORMS) and parts.root.training:
            # Fine-tuning often keeps the statistics that a network came with, or freezes them late.
            if layer.weight is not None and f"{name}.weight" not in trained:
                return False
            has_statistics = bool(layer.running_mean is not None and layer.running_mean.any())
            if has_statistics and (part.training or name not in self._ever_in_training):
                return False
        if part.training:
            return is_mostly_trained and (self._in_eval[name] or isinstance(layer, _BATCH_NORMS))
        return is_mostly_trained or not any(parts.modules[parent_of(inner)].training for inner in learning)

    def begin_validation(self, batch: Any) -> None:
        self._active = []
        self._inputs = set()
        self._batch = {tensor.data_ptr() for tensor in tensors_in(batch) if tensor.is_floating_point()}
        self._is_sampling = not self.run.compilation.allows_layers  # there is no telling

    def on_validation_call(self, call: Call) -> None:
        if _drops(call):
            self._active.append(call.site())
        elif call.name in ("repeat", "repeat_interleave", "expand", "tile") and is_plain(call.input):
            self._is_sampling |= call.input.data_ptr() in self._batch

    def on_validation_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Several passes over one input are Monte Carlo dropout."""
        if args and is_plain(args[0]) and (is_layer(module) or next(module.children(), None) is not None):
            key = id(module), args[0].data_ptr(), args[0].shape
            self._is_sampling |= key in self._inputs
            self._inputs.add(key)

    def end_validation(self) -> None:
        passes = Counter(id(site.module) for site in self._active if isinstance(site.module, _DROPOUTS))
        sites = [] if self._is_sampling or min(passes.values(), default=0) >= _MANY_PASSES else self._active
        self._active = []
        advice = {self.run.parts.name_of(s.module) or s.line: text for s in sites if (text := self._advice(s))}
        self.find(
            list(advice),
            lambda names: (
                f"Dropout is active in validation ({short_list(names)}), which makes the metrics noisy and "
                f"worse. {advice[names[0]]}."
            ),
        )

    def _advice(self, site: source.Site) -> str | None:
        """None where it is done on purpose."""
        parts = self.run.parts
        name = parts.name_of(site.module)
        if site.module is None or not site.module.training:
            is_torchs = type(site.module) in _DROPOUTS  # it was in training mode, and the step has put it back
            if "dropout_p" in site.text and "training" not in site.text:
                return "Pass dropout_p=0 unless self.training"
            is_librarys = source.is_library_class(type(site.module)) and "True" in site.text  # as in Tacotron
            asked = is_torchs or is_librarys or _HAS_A_SWITCH.search(site.text)
            return None if asked else "Pass training=self.training"
        if name is None:
            return "eval() does not reach this layer: create it as an attribute in __init__, or in an nn.ModuleList"
        is_singled_out = isinstance(site.module, _DROPOUTS) and not parts.modules[parent_of(name)].training
        return None if is_singled_out else "Remove the train() call, or the override that keeps eval() from it"
