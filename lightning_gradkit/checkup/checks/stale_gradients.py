"""Gradients that are carried from one step of an optimizer into its next.

A gradient is stale if it is the same tensor, and not zeros, before every backward pass between the two steps. So a
GAN that clears its critic only just before the critic's own backward pass is fine, and so is accumulation.
"""

from collections import Counter

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import TensorWeakRef

from ...core.names import short_list
from ...core.optimizers import parameters_of
from ..check import Check, Find
from ..run import Run
from ..samples import Snapshot
from ..tracer import Call

_STEPS_WATCHED = 12
_LEAST_CARRIES = 3


class StaleGradients(Check):
    name = "stale_gradients"
    needs_gradients = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._applied: dict[int, dict[str, TensorWeakRef]] = {}  # by optimizer, while they last
        self._saw_backward: set[int] = set()
        self._saw_this_batch = False
        self._steps: Counter[int] = Counter()
        self._carries: Counter[str] = Counter()

    def begin_look(self) -> None:
        self._applied = {}
        self._steps.clear()
        self._carries.clear()

    def _surviving(self, index: int) -> dict[str, Tensor]:
        parameters = self.run.parts.parameters
        surviving = {}
        for name, reference in self._applied.get(index, {}).items():
            gradient = reference()
            if parameters[name].grad is gradient and gradient is not None:
                surviving[name] = gradient
        return surviving

    def on_call(self, call: Call) -> None:
        if call.name == "backward":  # Lightning knows of none but manual_backward's
            self.before_backward(call.input)

    def after_batch(self) -> None:
        if not self._saw_this_batch:  # a backward pass that went unseen may have found them cleared
            self._applied = {}
        self._saw_this_batch = False

    def before_backward(self, loss: Tensor) -> None:
        self._saw_this_batch = True
        for index, applied in self._applied.items():
            samples = Snapshot(self._surviving(index)).read()
            self._applied[index] = {name: applied[name] for name, sample in samples.items() if sample.any()}
            self._saw_backward.add(index)

    def before_step(self, optimizer: Optimizer) -> None:
        run = self.run
        index = run.trainer.optimizers.index(optimizer)
        held = set(map(id, parameters_of(optimizer)))  # the user may have replaced some since the look began
        carried = list(self._surviving(index)) if index in self._saw_backward else []
        self._carries.update(carried)
        self.find([name for name in carried if self._carries[name] >= _LEAST_CARRIES], _message)
        self._saw_backward.discard(index)
        self._applied.pop(index, None)
        self._steps[index] += 1
        if self._steps[index] <= _STEPS_WATCHED:
            own = {name: p.grad for name, p in run.parts.parameters.items() if id(p) in held}
            self._applied[index] = {name: TensorWeakRef(grad) for name, grad in own.items() if grad is not None}


def _message(names: list[str]) -> str:
    return (
        f"The gradients of {short_list(names)} are not cleared between steps, so each update applies all the earlier "
        "ones again. Call optimizer.zero_grad() once for every optimizer.step()."
    )
