"""An optimizer's parameters that never get a gradient, or only zeros.

A head or an expert may rest for thousands of steps. So the finding comes early only with a proof: the layer's output
feeds a trained layer through a cut or a rounding, or its weights are all zeros. Otherwise it waits.
"""

import inspect
import re
from collections import Counter
from functools import cached_property
from typing import Any

from torch import nn

from ...core.sample import has_numbers
from ...engine.compat import has_hook_after_gradient
from ..check import Check
from ..inspection import ancestors, is_inside, is_layer, parent_of
from ..tracer import Call, Marks, is_library_class

_PATIENCE = 48
_LONG_RUN = 1000  # steps; a shorter fit may end before a later phase begins
_CLOCK = re.compile(r"global_step|current_epoch|def on_train_(epoch|batch)_start")
_BESIDE_THE_STEP = re.compile(r"on_(?!train_(epoch|batch)_start)|validation_|test_|predict_")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_CAUSES = {
    "unused": ("the layer was never called", "Use it in forward, or remove it."),
    "cut": ("the graph is cut behind it", "Remove the detach(), .data, no_grad or NumPy step, or freeze the layer."),
    "zeros": ("weights that are all zeros block each other", "Start at least one of them at random."),
    "rounded": ("round(), sign() or the like has a slope of 0", "Pass the gradient by: x + (x.round() - x).detach()."),
    "no_backward": ("the optimizer stepped without a backward pass", "Call self.manual_backward(loss) before it."),
    "severed": ("the loss depended on no weight", "Compute it without item(), torch.tensor() or detach()."),
    "only_zeros": ("all gradients were exactly 0", "Look for a factor of 0, a mask or dead units behind it."),
    "unknown": ("the loss never depended on it", "Look for a branch never taken or a detach(), or freeze the layer."),
}


class NoGradient(Check):
    name = "no_gradient"
    needs = "gradients"
    shares = True
    least_steps = 8
    calls = ("round", "floor", "ceil", "trunc", "sign", "sgn")

    def begin_fit(self) -> None:
        self._silent_everywhere: set[str] | None = None
        self._ever_called: set[str] = set()
        self._cut: set[str] = set()
        self._rounded: set[str] = set()
        self._has_backward = False
        self._traces = 0
        self._chained: Counter[str] = Counter()

    @cached_property
    def _has_phases(self) -> bool:
        """A module that asks how far the run has come may have a later phase, in which a part joins in."""
        kinds = {kind for module in self.run.modules.values() for kind in type(module).__mro__}
        own = [kind for kind in kinds if kind is type(self.run.module) or not is_library_class(kind)]
        members = [value for kind in own for name, value in vars(kind).items() if not _BESIDE_THE_STEP.match(name)]
        methods = [getattr(value, "fget", value) for value in members]
        try:
            return any(_CLOCK.search(inspect.getsource(each)) for each in methods if inspect.isfunction(each))
        except OSError:  # its source cannot be read
            return True

    def before_backward(self) -> None:
        self._has_backward = True

    def begin_trace(self, batch: Any) -> None:
        self._called: list[str] = []  # the layers that have had no gradient
        self._inputs = Marks()  # of those
        self._members: dict[str, list[tuple[int, Any]]] = {}  # by container: who ran, on how many rows

    def end_trace(self) -> None:
        self._traces += 1
        for container, calls in self._members.items():
            places, shapes = zip(*calls, strict=True)
            ran_in_order = len(places) > 1 and places == tuple(range(len(places)))
            self._chained[container] += ran_in_order and len(set(shapes)) == 1

    def on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        run = self.run
        name = run.name_of(module)
        if not run.without_gradient or name is None:
            return
        self._ever_called.add(name)
        if not has_numbers(first_input):
            return
        container, _, place = name.rpartition(".")
        if place.isdigit():
            self._members.setdefault(container, []).append((int(place), first_input.shape[:1]))
        own = {f"{name}.{inner}" for inner, _ in module.named_parameters()} if is_layer(module) else set()
        if not own.isdisjoint(run.without_gradient):
            self._called.append(name)
            self._inputs.mark(first_input)
        elif own & run.had_gradient and first_input.is_floating_point() and first_input.grad_fn is None:
            is_given = run.fields.of(first_input) is not None or self._inputs.of(first_input)
            self._cut.update(() if is_given else self._called)  # it was computed, and yet has no history

    def on_call(self, call: Call) -> None:
        if has_numbers(call.result) and call.result.requires_grad:
            self._rounded.update(self._called)

    def share(self) -> set[str]:
        return set(self.run.without_gradient)

    def compare(self, shares: list[Any]) -> None:
        """A shard of a gradient can be zero while the rest is not."""
        self._silent_everywhere = set.intersection(*(share or set() for share in shares))

    def review(self, is_last: bool) -> None:
        run = self.run
        self.doubt = None
        is_due = run.age >= self.least_steps if is_last else run.age >= _PATIENCE
        if not (is_due and run.without_gradient and run.stepped):
            return
        optimized = run.optimized(*run.stepped)
        alive = {module for name in run.had_gradient for module in ancestors(name)}
        groups: dict[str, list[str]] = {}  # by the largest module in which nothing has had a gradient
        for name in run.without_gradient if self._silent_everywhere is None else self._silent_everywhere:
            if name in optimized and not (run.is_teacher(name) or has_hook_after_gradient(optimized[name])):
                quiet = [module for module in ancestors(name) if module and module not in alive]
                groups.setdefault(quiet[-1] if quiet else name, []).append(name)
        by_cause: dict[str, set[str]] = {}
        for part, names in groups.items():
            if cause := self._cause(part, names, is_last):
                # An average moves by other means. With a gradient of zeros, weight decay moves a weight anyway.
                silent = [name for name in names if name in run.had_zero_gradient or not run.has_moved(name)]
                by_cause.setdefault(cause, set()).update(silent)
        for cause, found in by_cause.items():
            what, cure = _CAUSES[cause]
            names = [name for name in optimized if name in found]
            self.find(names, "No gradient has reached {names}", cure, f"In {run.age} steps, {what}.")

    def _cause(self, part: str, names: list[str], is_last: bool) -> str | None:
        run = self.run
        has_zeros = any(name in run.had_zero_gradient for name in names)
        beside = [name for name in run.had_zero_gradient & run.first_weights.keys() if is_inside(name, parent_of(part))]
        matrices = [run.first_weights[name] for name in beside if run.parameters[name].ndim > 1]
        if has_zeros and len(matrices) > 1 and not any(each.any() for each in matrices):  # one is how an adapter starts
            return "zeros"
        if has_zeros and names == [part] and part.endswith("bias"):  # it cancels out, as in a pairwise loss
            return None
        had_any = run.had_gradient or run.had_zero_gradient
        if not had_any and (self._has_backward or not run.module.automatic_optimization):
            return "severed" if self._has_backward else "no_backward"
        above = [run.modules[name] for name in ancestors(part) if name in run.modules]
        if is_library_class(type(next(module for module in above if not isinstance(module, _CONTAINERS)))):
            return None  # such as BERT's pooler: known, harmless and out of reach
        is_long = run.age >= _LONG_RUN
        proven = self._rounded if has_zeros else self._cut
        if any(parent_of(name) in proven for name in names) and not self._has_phases:
            return "rounded" if has_zeros else "cut"
        was_called = any(is_inside(layer, part) for layer in self._ever_called)
        is_stack = self._chained[parent_of(part)] == self._traces > 0  # its first members run in order; experts do not
        if isinstance(above[0], nn.ModuleList | nn.ModuleDict) and not (was_called or is_stack):
            return None
        is_unused = part in run.modules and not (was_called or has_zeros or run.compilation.obstacle)
        if is_unused and (is_last or is_long) and not self._has_phases:
            return "unused"
        if is_last and (is_long or (run.age >= _PATIENCE and not (has_zeros or self._has_phases))):
            return "only_zeros" if has_zeros else "unknown"
        self.doubt = f"{part} has had no gradient yet, and may join in later"
        return None
