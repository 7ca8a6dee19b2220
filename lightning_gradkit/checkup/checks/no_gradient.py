"""An optimizer's parameters that never get a gradient, or only zeros.

A head or an expert may rest for thousands of steps. So the finding comes early only with a proof: no code mentions
the layer, its output feeds a trained layer through a cut or a rounding, or its weights are all zeros. Otherwise it
waits for the end of the fit.
"""

import re
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...core.names import short_list
from .. import compat, source
from ..activations import is_layer
from ..check import Check, Find
from ..parts import ancestors, is_inside, parent_of
from ..run import Run
from ..samples import is_plain, tensors_in
from ..tracer import Call

_PATIENCE = 48
_LEAST_STEPS = 8  # for a proof at the end of a short fit
_LONG_RUN = 1000  # steps; a shorter fit may be a trial that ends before a later phase begins
_LOOKS_UP_BY_NAME = frozenset(("getattr", "children", "named_children", "get_submodule", "_modules", "__dict__"))
_HAS_PHASES = frozenset(("global_step", "current_epoch"))
_ONLY_STORES = ("__init__", "setup", "configure_model", "configure_optimizers")
_SETS_NO_PHASES = re.compile(r"validation|test|predict|optimizer|scheduler")  # methods that log, or set a rate
_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "sgn")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_ADVICE = {
    "unused": "no code calls the layer. Use it in forward, or remove it",
    "cut": "the graph is cut behind it. Remove the detach(), .data, no_grad or NumPy step, or freeze the layer",
    "zeros": "weights that are all zeros block each other's gradients. Start at least one of them at random",
    "rounded": "round(), sign() or the like has a slope of 0. Pass the gradient round it: x + (x.round() - x).detach()",
    "no_backward": "the optimizer steps without a backward pass. Call self.manual_backward(loss) before it",
    "severed": "the loss depends on no weight. Compute it from the model's output, without item(), torch.tensor() or "
    "detach()",
    "only_zeros": "all gradients were exactly 0. Look for a factor of 0, a mask or dead units behind it",
    "unknown": "the loss never depended on it. Look for a branch that is never taken, a detach() or an item(), or "
    "freeze the layer",
}


class NoGradient(Check):
    name = "no_gradient"
    needs_gradients = True
    shares = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._waiting_elsewhere: set[str] | None = None
        self._called: list[str] = []
        self._batch: set[int] = set()
        self._inputs = WeakIdKeyDictionary()  # of the layers in _called
        self._ever_called: set[str] = set()
        self._cut: set[str] = set()
        self._rounded: set[str] = set()
        self._is_judged = False
        self._has_backward = False
        self._traces = 0
        self._members: dict[str, list[tuple[int, Any]]] = {}  # by container: who ran in this step, on how many rows
        self._chained: Counter[str] = Counter()

    def before_backward(self, loss: Tensor) -> None:
        self._has_backward = True

    def begin_look(self) -> None:
        self._is_judged = False

    def begin_trace(self, batch: Any) -> None:
        self._called = []
        self._batch = {tensor.data_ptr() for tensor in tensors_in(batch)}

    def end_trace(self) -> None:
        self._inputs.clear()
        self._traces += 1
        for container, calls in self._members.items():
            places, shapes = zip(*calls, strict=True)
            if len(places) > 1 and places == tuple(range(len(places))) and len(set(shapes)) == 1:
                self._chained[container] += 1
        self._members = {}

    def on_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        ledger = self.run.ledger
        name = self.run.parts.name_of(module)
        if not ledger.waiting or name is None or not args or not is_plain(args[0]):
            return
        container, _, place = name.rpartition(".")
        if place.isdigit():
            self._members.setdefault(container, []).append((int(place), args[0].shape[:1]))
        if not is_layer(module):
            return
        own = [f"{name}.{inner}" for inner, _ in module.named_parameters()]
        if any(parameter in ledger.waiting for parameter in own):
            self._called.append(name)
            self._ever_called.add(name)
            self._inputs[args[0]] = True
        elif any(parameter in ledger.reached for parameter in own) and self._starts_anew(args[0]):
            self._cut.update(self._called)

    def on_call(self, call: Call) -> None:
        if call.name in _STEP_FUNCTIONS and is_plain(call.result) and call.result.requires_grad:
            self._rounded.update(self._called)

    def _starts_anew(self, features: Tensor) -> bool:
        """Whether a trained layer's input was computed in this step, and yet has no history."""
        is_given = features.data_ptr() in self._batch or features in self._inputs
        return features.is_floating_point() and features.grad_fn is None and not is_given

    def share(self) -> set[str]:
        return set(self.run.ledger.waiting)

    def compare(self, shares: list[Any]) -> None:
        """A shard of a gradient can be zero while the rest is not."""
        self._waiting_elsewhere = set.intersection(*(share or set() for share in shares))

    def review(self, is_last: bool) -> None:
        run = self.run
        is_due = run.age >= _LEAST_STEPS if is_last else run.age >= _PATIENCE and not self._is_judged
        if not (is_due and run.ledger.waiting):
            return
        self._is_judged = not run.is_looking
        optimized = run.parts.optimized()
        silent = [name for name in run.ledger.waiting if name in optimized and not run.is_set_aside(name)]
        if self._waiting_elsewhere is not None:
            silent = [name for name in silent if name in self._waiting_elsewhere]
        silent = [name for name in silent if run.parts.held[id(optimized[name])] in run.stepped]
        silent = [name for name in silent if not compat.is_updated_in_backward(optimized[name])]
        silent = [name for name in silent if not self._moves_by_other_means(name)]
        by_cause: dict[str, list[str]] = {}
        for part, names in self._group(silent).items():
            if cause := self._cause(part, names, is_last):
                by_cause.setdefault(cause, []).extend(names)
        for cause, names in by_cause.items():
            self.find(names, partial(_message, cause, run.age))

    def _moves_by_other_means(self, name: str) -> bool:
        """As an average does. With a gradient of zeros, weight decay moves it anyway."""
        return name not in self.run.ledger.zeros and self.run.has_moved(name)

    def _group(self, silent: list[str]) -> dict[str, list[str]]:
        """By the largest module in which nothing has had a gradient."""
        alive = {module for name in self.run.ledger.reached for module in ancestors(name)}
        groups: dict[str, list[str]] = {}
        for name in silent:
            quiet = [module for module in ancestors(name) if module and module not in alive]
            groups.setdefault(quiet[-1] if quiet else name, []).append(name)
        return groups

    def _cause(self, part: str, names: list[str], is_last: bool) -> str | None:
        run = self.run
        has_zeros = any(name in run.ledger.zeros for name in names)
        if has_zeros and self._blocked_by_zeros(part):
            return "zeros"
        if has_zeros and names == [part] and part.endswith("bias"):  # it cancels out, as in a pairwise loss
            return None
        if not (run.ledger.reached or run.ledger.zeros):
            if self._has_backward:
                return "severed"
            if not run.module.automatic_optimization:
                return "no_backward"
        above = [run.parts.modules[name] for name in ancestors(part) if name in run.parts.modules]
        holder = next(module for module in above if not isinstance(module, _CONTAINERS))
        if source.is_library_class(type(holder)):  # such as BERT's pooler: known, harmless and out of reach
            return None
        functions = [function for module in above for function in source.functions_of(module)]
        stored = {word for f in functions if f.__name__ in _ONLY_STORES for word in source.names_in(f)}
        used = {word for f in functions if f.__name__ not in _ONLY_STORES for word in source.names_in(f)}
        attribute = part.rpartition(".")[2]
        was_called = any(is_inside(layer, part) for layer in self._ever_called)
        if above[0] is holder and attribute in stored - used and not (used & _LOOKS_UP_BY_NAME or was_called):
            return "unused"
        has_phases = any(source.names_in(f) & _HAS_PHASES for f in functions if not _SETS_NO_PHASES.search(f.__name__))
        if has_phases and not (is_last and run.age >= _LONG_RUN):
            return None
        if any(parent_of(name) in (self._rounded if has_zeros else self._cut) for name in names):
            return "rounded" if has_zeros else "cut"
        is_routed = isinstance(above[0], nn.ModuleList | nn.ModuleDict) and not was_called
        is_routed &= not self._is_stack(parent_of(part))
        if not is_last or is_routed or run.age < _PATIENCE:
            return None
        return "only_zeros" if has_zeros else "unknown"

    def _is_stack(self, container: str) -> bool:
        """Whether its first members run in order, on the whole batch, on every traced step. Experts do not."""
        return self._chained[container] == self._traces > 0

    def _blocked_by_zeros(self, part: str) -> bool:
        """One matrix of zeros is how an adapter starts. Two side by side never get going."""
        run = self.run
        beside = [name for name in run.ledger.zeros if is_inside(name, parent_of(part)) and name in run.first_weights]
        matrices = [name for name in beside if run.parts.parameters[name].ndim > 1]
        return len(matrices) > 1 and not any(run.first_weights[name].any() for name in matrices)


def _message(cause: str, steps: int, names: list[str]) -> str:
    return f"In {steps} steps no gradient has reached {short_list(names)}: {_ADVICE[cause]}."
