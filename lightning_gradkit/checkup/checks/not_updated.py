"""Weights that do not move despite gradients."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ...core.names import short_list
from .. import compat
from ..check import Check, Find
from ..run import Run, rates_of
from ..samples import Samples, Snapshot

_WINDOW = 32  # steps over which a weight must stand still
_LEAST_GRADIENTS = 3
_LEAST_ENTRIES = 8
_ROUNDED_SHARE = 0.5  # of a half-precision matrix
_STILL_SHARE = 0.99  # of any other
_DECAYED = 0.1  # of the initial rate, below which small updates are what the schedule wants
_HALF = (torch.float16, torch.bfloat16)


class NotUpdated(Check):
    name = "not_updated"
    needs_gradients = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._pushed: dict[str, np.ndarray] = {}  # for each sampled entry, on how many steps it had a gradient
        self._looks: Counter[str] = Counter()
        self._start: tuple[int, Samples, list[list[float]]] | None = None  # step, weights and rates
        self._empty_steps: Counter[int] = Counter()  # by optimizer, the latest steps in a row without any gradient
        self._was_cleared = False
        self._has_backward = False

    def begin_look(self) -> None:
        self._pushed = {}
        self._looks.clear()
        self._start = self.run.steps, self.run.first_weights, self._rates()

    def _rates(self) -> list[list[float]]:
        return [rates_of(optimizer) for optimizer in self.run.trainer.optimizers]

    def before_backward(self, loss: Tensor) -> None:
        if self._has_backward and not self.run.stepped:
            self._was_cleared |= all(parameter.grad is None for parameter in self.run.parts.parameters.values())
        self._has_backward = True

    def before_step(self, optimizer: Optimizer) -> None:
        run = self.run
        if not run.is_close:
            return
        index = run.trainer.optimizers.index(optimizer)
        gradients = {name: p.grad for name, p in run.parts.optimized().items() if run.parts.held[id(p)] == index}
        samples = Snapshot(gradients).read()
        is_empty = not any(sample.any() for sample in samples.values())
        self._empty_steps[index] = self._empty_steps[index] + 1 if is_empty else 0
        if all(np.isfinite(sample).all() for sample in samples.values()):
            for name, sample in samples.items():
                self._pushed[name] = self._pushed.get(name, 0) + (sample != 0)
                self._looks[name] += 1

    def review(self, is_last: bool) -> None:
        run = self.run
        if run.age >= _WINDOW and (is_last or (self._was_cleared and not run.stepped)):
            self._find_idle_optimizers()
        if self._start is None or run.steps - self._start[0] < (_WINDOW // 2 if is_last else _WINDOW):
            return
        first_step, first_weights, first_rates = self._start
        rates = self._rates()
        weights = Snapshot(run.parts.optimized()).read()
        self._find_empty_steps()
        is_warming_up = False
        for optimizer, before, now in zip(run.trainer.optimizers, first_rates, rates, strict=False):
            for group, first_rate, rate in zip(optimizer.param_groups, before, now, strict=False):
                is_warming_up |= rate > first_rate
                if _DECAYED * float(group.get("initial_lr") or 0) < rate <= first_rate:
                    shares = self._still_shares(group["params"], first_weights, weights)
                    self._judge(optimizer, shares, rate, run.steps - first_step)
        self._start = (run.steps, weights, rates) if is_warming_up else None

    def _find_idle_optimizers(self) -> None:
        run = self.run
        idle = [name for name, p in run.parts.optimized().items() if run.parts.held[id(p)] not in run.stepped]
        self.find(
            [name for name in idle if name in run.ledger.reached and not run.has_moved(name)],
            lambda names: (
                f"The optimizer of {short_list(names)} has never stepped, although gradients arrive "
                "there. Call its step() after self.manual_backward(loss)."
            ),
        )

    def _find_empty_steps(self) -> None:
        run = self.run
        is_finite = np.isfinite(list(run.losses.values())).all()  # else a guard may have dropped the gradients
        if run.module.automatic_optimization or run.looks > 1 or not is_finite:
            return
        for index in [index for index, count in self._empty_steps.items() if count >= _LEAST_GRADIENTS]:
            own = [name for name, p in run.parts.optimized().items() if run.parts.held[id(p)] == index]
            if not any(map(run.has_moved, own)):
                self.find([name for name in own if name in run.ledger.reached], _cleared_too_soon)

    def _still_shares(self, group: list[Tensor], before: Samples, now: Samples) -> dict[str, float]:
        """For each matrix, the share of the entries with steady gradients that are as they were."""
        members = set(map(id, group))
        tensors = {name: p for name, p in self.run.parts.parameters.items() if id(p) in members}
        matrices = [name for name, tensor in tensors.items() if tensor.ndim > 1]
        has_matrices = any(p.ndim > 1 for p in self.run.parts.optimized().values())
        shares = {}
        for name in matrices if has_matrices else tensors:
            if self._looks[name] >= _LEAST_GRADIENTS and name in before and name in now:
                steady = 2 * self._pushed[name] > self._looks[name]
                if steady.shape == now[name].shape and steady.sum() >= _LEAST_ENTRIES:
                    shares[name] = float((now[name] == before[name])[steady].mean())
        return shares

    def _judge(self, optimizer: Optimizer, shares: dict[str, float], rate: float, steps: int) -> None:
        parameters = self.run.parts.parameters
        half = [name for name in shares if parameters[name].dtype in _HALF]
        # Other optimizers may gather what is rounded away, in masters or a Kahan sum.
        if half and (compat.has_master_weights(optimizer) or not type(optimizer).__module__.startswith("torch.optim")):
            return
        still = [name for name, share in shares.items() if share > (_ROUNDED_SHARE if name in half else _STILL_SHARE)]
        if 2 * len(still) <= len(shares):
            return
        share = sum(shares[name] for name in still) / len(still)
        if half:
            dtype = str(parameters[half[0]].dtype).removeprefix("torch.")
            advice = f"{dtype} rounds the updates away. Use MasterWeightsPrecision, or a mixed precision"
        else:
            advice = "the updates are too small to change them, or are undone. Raise the learning rate"
        self.find(
            still,
            lambda names: (
                f"{share:.0%} of the weights in {short_list(names)} have not moved in {steps} steps despite "
                f"gradients: at a rate of {rate:.2g}, {advice}."
            ),
        )


def _cleared_too_soon(names: list[str]) -> str:
    return (
        f"The gradients of {short_list(names)} are gone when the optimizer steps, so these weights never move. "
        "Keep the order zero_grad(), backward, step()."
    )
