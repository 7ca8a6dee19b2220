"""Checks that the gradients which the pass measured are the ones that moved the weights.

It knows no library. It looks at the outcome of an optimizer's first updates, and of ever rarer ones after those.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.compat import has_step_hooks
from ..core.gradients import local_gradients
from ..core.names import short_list
from ..core.norms import tensor_norms
from ..core.optimizers import inner_optimizers, is_torchs_own, parameters_of
from ..core.sample import Sample
from ..core.warning import warn
from . import compat
from .collectives import gather_numbers
from .framework import pl
from .layouts import Layouts
from .patches import wrap
from .run_status import RunStatus
from .step import StepRecord

if TYPE_CHECKING:
    from .gradient_callback import GradientCallback

_FIRST_UPDATES = 8  # all checked; then the 16th, the 32nd and so on
_TOLERANCE = 1.02  # above the rounding of half precision
_WATCHED_TENSORS = 8  # of an optimizer that has not stepped yet
_ENTRIES = 256  # of each
_CHANGES = 2  # once may be an initialization from data
_IN_BACKWARD = "The update seems to be made inside backward, where no norm is known yet. Use an ordinary optimizer."


class _Change(NamedTuple):
    edited: bool
    grown: bool
    replaced: bool  # by a new tensor of another norm, also where there was none


class _Mark:
    """The local norms of some parameters' gradients at one moment. It keeps no gradient alive."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self._device = device
        self._norms = self._measure(parameters)
        self._absent = {id(parameter) for parameter in parameters if parameter.grad is None}
        self._tensors = {id(p): (weakref.ref(p.grad), p.grad.dtype) for p in parameters if p.grad is not None}

    @torch.no_grad()
    def _measure(self, parameters: Sequence[Tensor]) -> dict[int, float]:
        positions, gradients = local_gradients(parameters, writable=False)
        norms = tensor_norms(gradients, 2.0, self._device).tolist()
        return {id(parameters[position]): norm for position, norm in zip(positions, norms, strict=True)}

    def compare(self, parameters: Sequence[Tensor]) -> _Change:
        is_new = any(self._measure([p for p in parameters if id(p) in self._absent]).values())
        edited = grown = replaced = is_new
        # A precision plugin may show an optimizer its own copies, in another dtype.
        gradients = {p: p.grad for p in parameters if p.grad is not None and id(p) in self._tensors}
        alike = [p for p, gradient in gradients.items() if gradient.dtype == self._tensors[id(p)][1]]
        norms = self._measure(alike)
        for parameter in alike:
            before = self._norms[id(parameter)]
            now = norms[id(parameter)]
            has_grown = math.isfinite(before) and not now <= before * _TOLERANCE
            differs = has_grown or before > now * _TOLERANCE
            edited |= differs
            grown |= has_grown
            replaced |= differs and self._tensors[id(parameter)][0]() is not gradients[parameter]
        return _Change(edited, grown, replaced)


class _Weights:
    """A few entries of some parameters, to tell which of them have changed."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self._sample = Sample(dict(enumerate(self.parameters)), _ENTRIES)

    def changed(self) -> list[Tensor]:
        """Since the last call. It waits for the device."""
        before = self._sample.read()
        self._sample = Sample(dict(enumerate(self.parameters)), _ENTRIES)
        now = self._sample.read()
        return [self.parameters[i] for i in before if i in now and not np.array_equal(before[i], now[i], True)]


class AppliedGradients:
    """There are four ways round the pass, and each has its part below.

    A later hook may change the gradients, and so may the optimizer. An update may move parameters that no optimizer
    lists. And weights may change with no update that Lightning sees.

    Attributes:
        is_idle: The current update is not checked, and no suspicion is open. The pass then leaves out its calls.
    """

    def __init__(
        self, trainer: pl.Trainer, layouts: Layouts, status: RunStatus, undo: ExitStack, has_run: Callable[[], bool]
    ) -> None:
        self.is_idle = False
        self._trainer = trainer
        self._layouts = layouts
        self._status = status
        self._undo = undo
        self._pass_has_run = has_run  # in the update that is being made
        self._updates: Counter[int] = Counter()  # by the optimizer's id
        self._is_due = False
        self._is_foreign = False
        self._mark: _Mark | None = None
        self._step: StepRecord | None = None
        self._edited_by_hooks: set[int] = set()
        self._distrusted: set[int] = set()
        self._unlisted: _Weights | None = None
        self._moved: dict[int, list[Tensor]] = {}  # unlisted ones, by the index of the optimizer whose step it was
        self._untrained: set[int] = set()
        self._has_found_moved = False
        self._unstepped: dict[int | None, tuple[_Weights, str]] = {}
        self._changes: Counter[int | None] = Counter()
        self._batches = 0
        self._has_warned = False

    def is_trusted(self, index: int) -> bool:
        """Whether the ``grad/`` keys may say that this optimizer's gradients were clipped."""
        return index not in self._distrusted

    def say(self, cause: str, consequence: str) -> None:
        self._status.unseen_gradients = self._status.unseen_gradients or cause
        if not self._has_warned:
            self._has_warned = True
            warn(f"{cause}. {consequence}")

    def start_update(self, optimizer: Optimizer, undo: ExitStack) -> None:
        self._updates[id(optimizer)] += 1
        count = self._updates[id(optimizer)]
        self._is_due = count <= _FIRST_UPDATES or count.bit_count() == 1
        is_open = self._edited_by_hooks or self._unstepped or self._moved or self._has_found_moved or self._step
        self.is_idle = not (self._is_due or is_open)
        self._is_foreign = self._is_due and not is_torchs_own(optimizer)
        if self._is_foreign:
            wrap(undo, optimizer, "step", self._step_and_compare)
            for each in (optimizer, *inner_optimizers(optimizer)):
                compat.wrap_reading_of_gradients(undo, each, self._compare_and_read)

    def note_step(self, step: StepRecord, has_later_hooks: Callable[[pl.Trainer], bool]) -> None:
        """Call it when the pass is through with a step."""
        self._mark = None
        if self._unstepped and step.has_gradients:
            self._end_watch(step)
        self._untrained.update(map(id, self._moved.pop(step.optimizer_index, ())))
        if self._checks_hooks(step) and has_later_hooks(step.trainer):
            self._mark = _Mark(step.layout.parameters, step.layout.device)

    def end_update(self) -> None:
        self._mark = None
        self._is_due = False
        self._is_foreign = False
        if not self._trainer.lightning_module.automatic_optimization:
            self._find_moved_parameters()

    # Later hooks

    def hooks_edit(self, index: int) -> bool:
        return index in self._edited_by_hooks

    def _checks_hooks(self, step: StepRecord) -> bool:
        return (self._is_due or self.hooks_edit(step.optimizer_index)) and step.measured and not step.vetoed

    def must_run_again(self, step: StepRecord, all_ranks_come: bool) -> bool:
        """After the hooks. One that only makes gradients smaller leaves the clip and the verdict true."""
        if not self._checks_hooks(step):
            return False
        change = _Change(False, False, False) if self._mark is None else self._mark.compare(step.layout.parameters)
        self._mark = None
        if step.layout.spread or (step.is_shared and all_ranks_come):  # a hook may exist, or edit, on one rank only
            change = _Change(*map(any, zip(*gather_numbers(step.trainer, list(map(float, change))), strict=True)))
        if change.edited:
            self._edited_by_hooks.add(step.optimizer_index)
        if change.grown and step.is_clipped and not change.replaced:  # it may mean to add noise after the clip
            self._distrusted.add(step.optimizer_index)
            self.say(
                "An on_before_optimizer_step hook enlarges the gradients after the kit has clipped them",
                "So the limit does not hold, and no clip is logged. To clip last, list the clipper after that hook.",
            )
            return False
        return change.grown

    # The optimizer

    def mark_for_optimizer(self, step: StepRecord) -> None:
        if not self._is_due:
            return
        self._step = step
        if self._is_foreign:
            self._mark = _Mark(step.layout.parameters, step.layout.device)
        layouts = map(self._layouts.of, range(len(self._trainer.optimizers)))
        listed = {id(parameter) for layout in layouts for parameter in layout.parameters} | self._untrained
        everything = self._trainer.lightning_module.parameters()
        unlisted = [parameter for parameter in everything if parameter.grad is not None and id(parameter) not in listed]
        self._unlisted = _Weights(unlisted) if unlisted else None

    def _step_and_compare(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Many optimizers use a gradient as scratch space, so afterwards only a new tensor is a sign."""
        result = step(*args, **kwargs)
        if self._mark is not None and self._step is not None:
            self._distrust_if(self._mark.compare(self._step.layout.parameters).replaced)
        return result

    @torch.compiler.disable
    def _compare_and_read(self, read: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if self._mark is not None and self._step is not None and isinstance(group, dict):
            change = self._mark.compare(group["params"])
            self._distrust_if(change.replaced or (change.grown and self._step.is_clipped))
        return read(group, *args, **kwargs)

    def _distrust_if(self, has_changed: bool) -> None:
        if has_changed and self._step is not None:
            self._distrusted.add(self._step.optimizer_index)
            self.say(
                f"{type(self._step.optimizer).__name__} applies other gradients than those of backward",
                "The kit cannot clip or guard those, so it logs no clip, and grad/norm is the norm after backward.",
            )

    # Parameters that no optimizer lists

    def _find_moved_parameters(self) -> None:
        if self._step is not None and self._unlisted is not None and (moved := self._unlisted.changed()):
            self._moved[self._step.optimizer_index] = moved
            self._has_found_moved = not self._step.layout.spread and self._step.scaler is None
        self._step = None
        self._unlisted = None

    def note_backward(self) -> None:
        """Whoever trains a parameter clears its gradient. That of a moving average only piles up, and is not used."""
        for index, moved in list(self._moved.items()):
            cleared = [each for each in moved if not any(part.any() for part in local_gradients([each], False)[1])]
            if cleared:
                del self._moved[index]
                self._adopt(index, cleared)

    def _adopt(self, index: int, parameters: list[Tensor]) -> None:
        if not self._layouts.of(index).spread and compat.active_scaler(self._trainer) is None:
            self._layouts.adopt(index, parameters)
            return
        known = {id(parameter): name for name, parameter in self._trainer.lightning_module.named_parameters()}
        self.say(
            f"The step also updates {short_list([known[id(each)] for each in parameters])}, which no optimizer lists",
            "They are not clipped, guarded or logged. Return their optimizer from configure_optimizers.",
        )

    # Updates that Lightning does not see

    def start_batch(self, members: Sequence["GradientCallback"]) -> None:
        """In an ordinary run, each optimizer's first step ends the watch on it before anything is compared."""
        self._batches += 1
        if self._batches > 1:
            return
        trainer = self._trainer
        everything = list(trainer.lightning_module.parameters())
        hooked = [parameter for parameter in everything if compat.has_hook_after_gradient(parameter)]
        if hooked or not any(map(parameters_of, trainer.optimizers)):
            self._watch(None, hooked or everything, _IN_BACKWARD)
        for index, optimizer in enumerate(trainer.optimizers):
            covering = [member for member in members if member.kit_covers(index)]
            if any(member.kit_clips or member.kit_edits or member.kit_guards for member in covering):
                advice = "Update them with step() or step(closure=...) on what self.optimizers() returns."
                self._watch(index, parameters_of(optimizer), advice)
            needs_gradients = any(member.kit_measures or member.kit_weighs for member in covering)
            if needs_gradients and has_step_hooks(optimizer) and not trainer.lightning_module.automatic_optimization:
                self._undo.callback(optimizer.register_step_pre_hook(self._say_if_bypassed).remove)

    def _watch(self, key: int | None, parameters: Sequence[Tensor], advice: str) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._unstepped[key] = _Weights(trained[-_WATCHED_TENSORS:]), advice

    def _end_watch(self, step: StepRecord) -> None:
        seen = set(map(id, step.parameters))
        for key, (weights, _) in list(self._unstepped.items()):
            if key in step.optimizer_indices or not seen.isdisjoint(map(id, weights.parameters)):
                del self._unstepped[key]

    def end_batch(self) -> bool:
        """Return whether this batch's step has moved parameters that its norm left out."""
        self._find_moved_parameters()
        has_moved = self._has_found_moved
        self._has_found_moved = False
        is_due = self._unstepped and self._batches.bit_count() == 1  # comparing waits for the device
        for key, (weights, advice) in list(self._unstepped.items()) if is_due else ():
            # Before an accumulation's step, a forward may change weights too, as an embedding with max_norm does.
            if key is None or not compat.is_accumulating(self._trainer):
                self._changes[key] += 2 * len(weights.changed()) > len(weights.parameters)
            if self._changes[key] >= _CHANGES:
                self._say_unseen("Weights change without an optimizer step that Lightning sees", advice)
        return has_moved

    def _say_if_bypassed(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # With a closure, this hook runs before Lightning's. Without one, Lightning's has run already.
        has_closure = kwargs.get("closure") is not None or len(args) > 1
        if has_closure or self._has_warned or self._pass_has_run():
            return
        is_in_backward = any(map(compat.has_hook_after_gradient, parameters_of(optimizer)))
        advice = _IN_BACKWARD if is_in_backward else "Step the optimizers that self.optimizers() returns."
        self._say_unseen(f"{type(optimizer).__name__} stepped behind Lightning's back", advice)

    def _say_unseen(self, cause: str, advice: str) -> None:
        self._unstepped = {}
        self.say(cause, f"{advice} Until then the gradients are not clipped, guarded or logged.")
