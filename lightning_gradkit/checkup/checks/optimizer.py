"""What goes wrong between a gradient and its update."""

from collections import Counter
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import TensorWeakRef

from ...core.nested import leaves
from ...core.sample import is_readable
from ...engine.exact_weights import digit_keeper
from ..check import Check
from ..inspection import ATTENTION, RECURRENT, Samples, is_layer, rates_of, sample, unchanged
from ..tracer import Call

_PATIENCE = 32  # steps over which a weight must stand still
_LEAST_TIMES = 3
_MODULE_TABLES = frozenset(vars(nn.Module()))
_LEAST_ENTRIES = 8
_ROUNDED_SHARE = 0.5  # of a half-precision matrix
_STILL_SHARE = 0.99  # of any other
_DECAYED = 0.1  # of the initial rate, below which small updates are what the schedule wants
_STEPS_WATCHED = 12
_TAKE_WEIGHTS = ("linear", "embedding", "layer_norm", "batch_norm", "group_norm", "prelu", *RECURRENT, *ATTENTION)
_TAKE_WEIGHTS += tuple(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))


class NotInOptimizer(Check):
    """Parameters that get gradients and that nothing updates."""

    name = "not_in_optimizer"
    needs = "gradients"
    calls = ("grad", *_TAKE_WEIGHTS)

    def begin_fit(self) -> None:
        self._strangers: list[nn.Module] = []  # the step's layers that the model does not hold
        self._met: WeakSet[nn.Module] = WeakSet()
        self._takes_derivatives = False

    def begin_look(self) -> None:
        run = self.run
        found: dict[str, Any] = {}
        for owner, module in run.modules.items() if not run.is_sharded else ():
            own = {key: value for key, value in vars(module).items() if key not in _MODULE_TABLES}
            for (attribute, *keys), value in leaves(own, max_depth=4, max_items=256):
                name = f"{owner}.{attribute}".lstrip(".") + "".join(f"[{key!r}]" for key in keys)
                # A network in eval mode is hidden on purpose, to keep it out of checkpoints.
                if isinstance(value, nn.Module) and value.training:
                    found.update(value.named_parameters(name))
                elif is_readable(value) and value.is_leaf:
                    found[name] = value
        known = {*run.optimizer_of, *map(id, run.parameters.values())}
        self._unregistered = {name: p for name, p in found.items() if p.requires_grad and id(p) not in known}
        self._known = known | set(map(id, self._unregistered.values()))
        self._first_values = sample(self._unregistered)
        self._is_judged = False

    def on_call(self, call: Call) -> None:
        self._takes_derivatives |= call.name == "grad"
        operands = [*call.args, *call.kwargs.values()]
        operands += [each for inner in operands if type(inner) is list for each in inner]
        is_unknown = any(type(each) is nn.Parameter and id(each) not in self._known for each in operands)
        if is_unknown and self.run.module.automatic_optimization:
            layer = call.site().module
            if layer is not None and self.run.name_of(layer) is None and is_layer(layer):
                self._strangers.append(layer)

    def after_batch(self) -> None:
        """A layer that is built inside ``forward`` is a new object on every step, and no copy of the model's."""
        if not self._strangers:
            return
        trained = [layer for layer in self._strangers if any(p.grad is not None for p in layer.parameters())]
        new = [layer for layer in trained if layer not in self._met]
        self._strangers = []
        self._met.update(trained)
        shapes = {parameter.shape for parameter in self.run.trainable().values()}
        new = [layer for layer in new if next(layer.parameters()).shape not in shapes]
        kinds = {f"{type(layer).__name__}({layer.extra_repr()})" for layer in new}
        cure = "Create it once, as an attribute in __init__."
        self.find(kinds, "A new {names} is built on every step", cure, "It is never trained or saved.", _LEAST_TIMES)

    def review(self, is_last: bool) -> None:
        run = self.run
        if self._is_judged or run.age < (_LEAST_TIMES if is_last else _PATIENCE) or not run.stepped:
            return
        self._is_judged = not run.is_looking
        if self._unregistered or run.left_out():
            run.list_model()
        reached = [name for name in run.left_out() if name in run.had_gradient]
        left_out = [name for name in reached if not (run.is_teacher(name) or run.has_moved(name))]
        details = "The gradients that arrive there change nothing."
        cure = "Call optimizer.add_param_group when you thaw, or give the optimizer all parameters from the start."
        thawed = [name for name in left_out if name in run.frozen_at_first]
        self.find(thawed, "The optimizer was built before {names} thawed", cure, details)
        cure = "Add these parameters in configure_optimizers, or freeze them with requires_grad_(False)."
        self.find(left_out, "No optimizer holds {names}", cure, details)
        # A plain tensor may be an input, such as the points of a physics-informed network or a stored batch.
        has_inputs = self._takes_derivatives or run.looks > 1 or run.compilation.obstacle is not None
        weights = {name: each for name, each in self._unregistered.items() if each.grad is not None}
        weights = {n: t for n, t in weights.items() if isinstance(t, nn.Parameter) or t.numel() == 1 or not has_inputs}
        self.find(
            [name for name in sorted(unchanged(self._first_values, sample(weights))) if not run.is_teacher(name)],
            "The model does not register {names}",
            "Use nn.ModuleList, nn.ModuleDict or nn.Parameter in place of a plain list, dict or tensor.",
            "These weights get gradients, but are neither trained nor saved.",
        )


class NotUpdated(Check):
    """Weights that do not move despite gradients."""

    name = "not_updated"
    needs = "gradients"
    least_steps = _PATIENCE // 2

    def begin_fit(self) -> None:
        self._empty_steps: Counter[int] = Counter()  # by optimizer, the latest steps in a row without any gradient
        self._was_cleared = False
        self._has_backward = False

    def begin_look(self) -> None:
        self._pushed: dict[str, list[np.ndarray]] = {}  # on some steps, which sampled entries had a gradient
        rates = list(map(rates_of, self.run.trainer.optimizers))
        self._start: tuple[int, Samples, list[list[float]]] | None = self.run.steps, self.run.first_weights, rates

    def before_backward(self) -> None:
        if self._has_backward and not self.run.stepped:
            self._was_cleared |= all(parameter.grad is None for parameter in self.run.parameters.values())
        self._has_backward = True

    def before_step(self, optimizer: Optimizer) -> None:
        run = self.run
        if run.is_traced_step and self._start is not None:
            index = run.trainer.optimizers.index(optimizer)
            samples = sample({name: p.grad for name, p in run.optimized(index).items()})
            entries = np.concatenate([*samples.values(), []])
            self._empty_steps[index] = 0 if entries.any() else self._empty_steps[index] + 1
            for name, values in samples.items() if np.isfinite(entries).all() else ():
                self._pushed.setdefault(name, []).append(values != 0)

    def review(self, is_last: bool) -> None:
        run = self.run
        if run.age >= _PATIENCE and (is_last or (self._was_cleared and not run.stepped)):
            names = [name for name in run.idle_parameters() if name in run.had_gradient and not run.has_moved(name)]
            cure = "Call its step() after self.manual_backward(loss)."
            self.find(names, "The optimizer of {names} has never stepped", cure, "Gradients arrive there.")
        if self._start is None or run.steps - self._start[0] < (self.least_steps if is_last else _PATIENCE):
            return
        first_step, first_weights, first_rates = self._start
        rates = list(map(rates_of, run.trainer.optimizers))
        weights = sample(run.optimized())
        self._find_empty_steps()
        is_warming_up = False
        for optimizer, before, now in zip(run.trainer.optimizers, first_rates, rates, strict=False):
            for group, first_rate, rate in zip(optimizer.param_groups, before, now, strict=False):
                is_warming_up |= rate > first_rate
                if _DECAYED * float(group.get("initial_lr") or 0) < rate <= first_rate:
                    shares = self._still_shares(group["params"], first_weights, weights)
                    self._judge(optimizer, shares, rate, run.steps - first_step)
        self._start = (run.steps, weights, rates) if is_warming_up else None

    def _find_empty_steps(self) -> None:
        run = self.run
        is_finite = np.isfinite(list(run.losses.values())).all()  # else a guard may have dropped the gradients
        if run.module.automatic_optimization or run.looks > 1 or not is_finite:
            return
        for own in [run.optimized(index) for index, count in self._empty_steps.items() if count >= _LEAST_TIMES]:
            names = [] if any(map(run.has_moved, own)) else [name for name in own if name in run.had_gradient]
            cure = "Keep the order zero_grad(), backward, step()."
            self.find(names, "The gradients of {names} are gone when the optimizer steps", cure)

    def _still_shares(self, group: list[Tensor], before: Samples, now: Samples) -> dict[str, float]:
        """For each matrix, the share of the entries with steady gradients that are as they were."""
        members = set(map(id, group))
        least_axes = 2 if self.run.matrices() else 0
        shares = {}
        for name, tensor in self.run.parameters.items():
            seen = [*self._pushed.get(name, ()), before.get(name, 0), now.get(name, 0)]
            is_comparable = len(seen) >= _LEAST_TIMES + 2 and len({np.shape(each) for each in seen}) == 1
            if id(tensor) in members and tensor.ndim >= least_axes and is_comparable:
                steady = np.mean(self._pushed[name], 0) > 0.5
                if steady.sum() >= _LEAST_ENTRIES:
                    shares[name] = float((now[name] == before[name])[steady].mean())
        return shares

    def _judge(self, optimizer: Optimizer, shares: dict[str, float], rate: float, steps: int) -> None:
        trainer = self.run.trainer
        half = [name for name in shares if self.run.parameters[name].dtype in (torch.float16, torch.bfloat16)]
        still = [name for name, share in shares.items() if share > (_ROUNDED_SHARE if name in half else _STILL_SHARE)]
        # Other optimizers may gather what is rounded away, in masters or a Kahan sum.
        keeps_digits = digit_keeper(trainer) is not None or not type(optimizer).__module__.startswith("torch.optim")
        if (half and keeps_digits) or 2 * len(still) <= len(shares):
            return
        cause, cure = "the updates are too small to change them, or are undone", "Raise the learning rate."
        if half:
            cause = f"{str(self.run.parameters[half[0]].dtype).removeprefix('torch.')} rounds the updates away"
            cure = "Use MasterWeightsPrecision, or a mixed precision."
            if "mixed" in str(trainer.precision):
                cure = "Call model.float() before the fit: a mixed precision expects weights in fp32."
        share = sum(shares[name] for name in still) / len(still)
        details = f"{share:.0%} of them stood still for {steps} steps despite gradients: "
        details += f"at a rate of {rate:.2g}, {cause}."
        self.find(still, "The weights in {names} have not moved", cure, details)


class StaleGradients(Check):
    """A gradient that one step has used, or that another optimizer's loss has left, goes into an optimizer's step.

    It is carried if it is the same tensor, and not zeros, before every backward pass in between. So a GAN that clears
    its critic only just before the critic's own backward pass is fine, and so is accumulation.
    """

    name = "stale_gradients"
    needs = "gradients"
    least_steps = 5

    def begin_fit(self) -> None:
        self._carried: set[str] = set()  # those of ``_left`` that a backward pass has added to
        self._unlisted: Samples = {}  # the weights that no optimizer lists, before the latest step
        self._stepped: set[int] = set()  # since the latest backward pass
        self._leaked: list[str] = []
        self._saw_backward = False

    def begin_look(self) -> None:
        self._left: dict[str, tuple[TensorWeakRef, int]] = {}  # the gradients at a step, with that step's optimizer
        self._steps = 0
        self.suspicions.clear()

    def _surviving(self) -> dict[str, Tensor]:
        left = {name: p.grad for name, p in self.run.parameters.items() if name in self._left}
        return {name: each for name, each in left.items() if each is not None and each is self._left[name][0]()}

    def after_batch(self) -> None:
        if not self._saw_backward:  # a backward pass that went unseen may have found them cleared
            self._left = {}
        self._saw_backward = False

    def before_backward(self) -> None:
        self._saw_backward = True
        if not (self._left or self._leaked):
            self._stepped = set()
            return
        self._carried = {name for name, values in sample(self._surviving()).items() if values.any()}
        # An inner optimizer's parameters show by having moved. Others may be accumulating for an update by hand.
        now = sample({name: self.run.parameters[name] for name in self._carried & self._unlisted.keys()})
        self._carried -= unchanged(self._unlisted, now)
        self._left = {name: self._left[name] for name in self._carried}
        if len(self._stepped) == 1:  # else the losses may be shared
            headline = "Another optimizer's loss leaks into {names}"
            cure = "Call this optimizer's zero_grad() just before its own backward pass, or use toggle_optimizer."
            self.find(self._leaked, headline, cure, "Their step adds up both gradients.", times=_LEAST_TIMES)
        self._stepped, self._leaked, self._unlisted = set(), [], {}

    def before_step(self, optimizer: Optimizer) -> None:
        run = self.run
        index = run.trainer.optimizers.index(optimizer)
        self._stepped.add(index)
        self._steps += 1
        if self._steps > _STEPS_WATCHED * len(run.trainer.optimizers):
            self._left = {}
            return
        run.list_optimizers()
        if run.left_out():  # the user may have replaced a parameter
            run.list_model()
        listed = {name for name, p in run.parameters.items() if id(p) in run.optimizer_of}
        own = {name for name, p in run.parameters.items() if run.optimizer_of.get(id(p), index) == index}
        carried = [name for name in self._surviving() if name in self._carried and name in own]
        self._leaked += [name for name in carried if self._left[name][1] != index and name in listed]
        self.find(
            [name for name in carried if self._left[name][1] == index],
            "The gradients of {names} are not cleared between steps",
            "Call zero_grad() once for every step(), also on an optimizer inside another.",
            "Each update applies all the earlier ones again.",
            times=_LEAST_TIMES,
        )
        self._unlisted = sample(run.left_out())
        for name, parameter in run.parameters.items():
            if parameter.grad is not None and (name in own or name not in self._left):
                self._left[name] = TensorWeakRef(parameter.grad), index
                self._carried.discard(name)
