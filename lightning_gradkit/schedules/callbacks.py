"""The callbacks that advance a learning rate only on updates that really happened."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..core import arguments
from ..core.compat import has_step_hooks
from ..core.optimizers import set_rate
from ..core.warning import warn
from ..engine.compat import is_deepspeed
from ..engine.coordinator import callbacks_of, members_of
from ..engine.framework import pl
from ..engine.gradient_callback import GradientCallback, pass_of
from ..engine.patches import wrap
from ..engine.step import StepRecord
from ..legacy import old_states
from . import compat
from .curves import NAMES, RunLength, Schedule


class LRSchedule(GradientCallback):
    """Scale each parameter group's learning rate by a schedule, with no change to ``configure_optimizers``.

    Each optimizer advances once per update that it really makes: not on a micro-batch, and not on a step that
    a guard or the loss scaler skipped. The rate that the optimizer was built with is the peak.

    Args:
        name: ``"cosine"``, ``"sgdr"``, ``"linear"``, ``"wsd"``, or a function from the number of updates so
            far to a factor, which takes over after the warm-up.
        warmup_steps: The factor rises linearly, and is 1 after this many updates.
        total_steps: Where the curve ends, warm-up included. By default, where the Trainer stops.
        floor: The least factor, in the warm-up too.
        cycle_steps: For ``"sgdr"``, the first cycle's length. By default, three cycles fill the run.
        t_mult: For ``"sgdr"``, each cycle's length over the last one's.
        decay_share: For ``"wsd"``, the share of the steps after the warm-up that the final decay takes.
        optimizers: The indices of the optimizers to schedule. All by default.
    """

    kit_measures = False
    kit_state_version = 2

    def __init__(
        self,
        name: str | Callable[[int], float] = "cosine",
        warmup_steps: int = 0,
        total_steps: int | None = None,
        *,
        floor: float = 0.05,
        cycle_steps: int | None = None,
        t_mult: float = 2.0,
        decay_share: float = 0.1,
        optimizers: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(optimizers)
        is_function = callable(name) or "." in str(name)
        self.name: Any = arguments.function("name", name) if is_function else arguments.choice("name", name, NAMES)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=0)
        self.total_steps = None if total_steps is None else arguments.integer("total_steps", total_steps)
        self.floor = arguments.number("floor", floor, at_least=0, at_most=1)
        self.cycle_steps = None if cycle_steps is None else arguments.integer("cycle_steps", cycle_steps)
        self.t_mult = arguments.number("t_mult", t_mult, at_least=1)
        self.decay_share = arguments.number("decay_share", decay_share, above=0, at_most=1)
        if self.total_steps is not None and self.warmup_steps >= self.total_steps:
            raise ValueError(
                f"warmup_steps ({warmup_steps}) must be below total_steps ({total_steps}), which includes it."
            )
        if cycle_steps is not None and self.name != "sgdr":
            raise ValueError("Only name='sgdr' has cycles. Remove cycle_steps.")
        self._taken = False  # the step under way is an update
        self._in_step = False  # of the strategy
        self._is_hooked = False
        self.kit_reset()

    def kit_reset(self) -> None:
        self._updates: Counter[int] = Counter()  # by optimizer; empty before the first fit
        self._peaks: dict[int, dict[Any, float]] = {}  # by optimizer, then by the name of a group's first parameter
        self._length = RunLength()
        self._start: float | None = None  # that of the schedule, once the epochs have changed their length
        self._schedule = self._unsized()

    def _covered(self, trainer: pl.Trainer) -> list[tuple[int, Optimizer]]:
        return [(index, each) for index, each in enumerate(trainer.optimizers) if self.kit_covers(index)]

    # The start of a fit

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step == 0:  # validate(ckpt_path=...) loads our state too
            self.kit_reset()
        self._peaks = {}  # this fit's optimizers are new
        if is_deepspeed(trainer):
            raise ValueError("LRSchedule cannot see DeepSpeed's updates. Use the scheduler in its config.")
        if callbacks_of(trainer, pl.callbacks.StochasticWeightAveraging):
            raise ValueError(
                "LRSchedule and StochasticWeightAveraging would both set the learning rate. Return a scheduler "
                "from configure_optimizers instead, and add HoldSchedulers()."
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
        others = [other for other in members_of(trainer, LRSchedule) if other is not self]
        for index, optimizer in self._covered(trainer):
            taken = any(optimizer is other for other in scheduled) or compat.has_scheduler(optimizer)
            if taken or any(other.kit_covers(index) for other in others):
                raise ValueError(
                    f"Optimizer {index} ({type(optimizer).__name__}) already has a scheduler, and LRSchedule "
                    "would fight it. Remove one of them, or leave this optimizer out with optimizers=[...]. "
                    "HoldSchedulers() makes your own scheduler count real updates."
                )
            if any(group.get("lr") is None for group in optimizer.param_groups):
                raise ValueError(
                    f"Optimizer {index} ({type(optimizer).__name__}) has no learning rate for LRSchedule to "
                    "scale. Give it one, or leave it out with optimizers=[...]."
                )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Only now are the checkpoint's rates loaded and the length of an epoch known.
        if not self._updates:  # on a checkpoint without our state, every step so far is taken as real
            self._updates = Counter({index: _steps_so_far(trainer) for index, _ in self._covered(trainer)})
        self._size(trainer)
        if self.warmup_steps >= (self._schedule.total_steps or math.inf) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn(
                f"This run makes {self._schedule.total_steps} updates, so it ends inside LRSchedule's warm-up of "
                f"{self.warmup_steps}. Lower warmup_steps."
            )
        if not self._is_hooked:  # the Tuner may start training several times in one fit
            self._hook(trainer)
        for index, _ in self._covered(trainer):
            peaks = self._peaks.get(index, {})
            for place, (name, group) in enumerate(_named_groups(trainer, index)):
                if (peak := peaks.get(name, peaks.get(place))) is not None:  # version 1 went by place
                    group.setdefault("initial_lr", peak)
            self._take_peaks(trainer, index)

    def _hook(self, trainer: pl.Trainer) -> None:
        self._is_hooked = True
        self.kit_undo.callback(setattr, self, "_is_hooked", False)
        wrap(self.kit_undo, trainer.strategy, "optimizer_step", partial(self._step, trainer))
        for index, optimizer in self._covered(trainer):
            if not trainer.lightning_module.automatic_optimization and has_step_hooks(optimizer):
                self.kit_undo.enter_context(optimizer.register_step_post_hook(partial(self._bare_step, index)))

    # The length of the curve

    def _unsized(self) -> Schedule:
        shape = (self.floor, self.cycle_steps, self.t_mult, self.decay_share)
        return Schedule(self.name, self.warmup_steps, self.total_steps, *shape)

    def _is_self_sized(self) -> bool:
        return self.total_steps is None and not callable(self.name) and not self.cycle_steps

    def _size(self, trainer: pl.Trainer) -> None:
        """End the curve at the Trainer's limits, so that a higher limit stretches it."""
        self._schedule = self._unsized()
        if not self._is_self_sized():
            return
        # ``estimated_stepping_batches`` forgets that ``max_steps`` counts every optimizer's steps.
        by_steps = math.ceil(trainer.max_steps / len(trainer.optimizers)) if trainer.max_steps >= 0 else math.inf
        by_epochs = self._length.steps_before(trainer.max_epochs)
        if math.isinf(by_epochs):  # no earlier epoch had a length
            by_epochs = RunLength(_steps_per_epoch(trainer)).steps_before(trainer.max_epochs)
        total = min(by_steps, by_epochs)
        if math.isinf(total):
            raise ValueError(
                "LRSchedule cannot tell how long this run is. Give total_steps, or Trainer(max_steps=...), or "
                "max_epochs with a loader that has a length."
            )
        self._schedule = replace(self._schedule, total_steps=round(total), start=self._start)

    def _fit_the_rest(self, trainer: pl.Trainer, batch_idx: int) -> None:
        """The epochs have another length now. What is left of the curve takes the steps that are left."""
        before = self._schedule if self._length.per_epoch else None
        length = RunLength(_steps_per_epoch(trainer))
        place = length.steps_before(trainer.current_epoch) + batch_idx // trainer.accumulate_grad_batches
        self._length = replace(length, offset=_steps_so_far(trainer) - place if math.isfinite(place) else 0)
        self._size(trainer)
        if before is not None:
            self._schedule = self._schedule.going_on_from(before, max(self._updates.values(), default=0))
            self._start = self._schedule.start

    # Each step

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        has_changed = self._is_self_sized() and self._length.per_epoch != _steps_per_epoch(trainer)
        if has_changed:
            self._fit_the_rest(trainer, batch_idx)
        for index, optimizer in self._covered(trainer):
            groups = optimizer.param_groups
            if has_changed or len(groups) != len(self._peaks[index]) or not all("initial_lr" in g for g in groups):
                self._take_peaks(trainer, index)

    def observe(self, step: StepRecord) -> None:
        self._taken = _is_update(step)

    def _step(self, trainer: pl.Trainer, step: Callable, optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
        """Outside ``optimizer.step`` and its hooks, and once however often it calls the closure."""
        self._taken = False
        self._in_step = True
        try:
            result = step(optimizer, *args, **kw)
        finally:
            self._in_step = False
        for index, candidate in self._covered(trainer):
            if candidate is optimizer and self._taken:
                self._updates[index] += 1
                self._apply(index, optimizer)
        return result

    def _bare_step(self, index: int, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._in_step:
            self._updates[index] += 1
            self._apply(index, optimizer)

    def _take_peaks(self, trainer: pl.Trainer, index: int) -> None:
        self._peaks[index] = {name: 0.0 for name, _ in _named_groups(trainer, index)}
        self._apply(index, trainer.optimizers[index])

    def _apply(self, index: int, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        for group in groups:
            if "initial_lr" not in group:  # the groups that share a rate as a tensor also share its peak
                sharing = [each for each in groups if each["lr"] is group["lr"]] if torch.is_tensor(group["lr"]) else []
                group["initial_lr"] = (sharing or [group])[0].get("initial_lr", float(group["lr"]))
        factor = self._schedule.factor(self._updates[index])
        for group in groups:
            set_rate(group, group["initial_lr"] * factor)
        self._peaks[index] = {name: g["initial_lr"] for name, g in zip(self._peaks[index], groups, strict=False)}

    # Stored state

    def kit_save_state(self) -> dict[str, Any]:
        if not self._updates:
            return {}
        # A sharded checkpoint does not give "initial_lr" back.
        counts = {"updates": dict(self._updates), "peaks": dict(self._peaks)}
        return {**counts, "length": asdict(self._length), "start": self._start}

    def kit_load_state(self, state: dict[str, Any]) -> None:
        state = old_states.lr_schedule(state)
        self._updates = Counter(state["updates"])
        self._peaks = dict(state["peaks"])
        self._length = RunLength(**state["length"])
        self._start = state["start"]


def _steps_so_far(trainer: pl.Trainer) -> int:
    return trainer.global_step // len(trainer.optimizers)


def _steps_per_epoch(trainer: pl.Trainer) -> dict[int, float]:
    plans = callbacks_of(trainer, pl.callbacks.GradientAccumulationScheduler)
    accumulation = plans[0].scheduling if plans else {0: trainer.accumulate_grad_batches}
    batches = trainer.num_training_batches
    return {epoch: batches if math.isinf(batches) else math.ceil(batches / n) for epoch, n in accumulation.items()}


def _named_groups(trainer: pl.Trainer, index: int) -> list[tuple[str | int, dict[str, Any]]]:
    """Each under its first parameter's name. A group that was added since the latest step has only its place."""
    layout = pass_of(trainer).layout(trainer, index)
    names = dict(zip(map(id, layout.parameters), layout.local_names, strict=True))
    groups = trainer.optimizers[index].param_groups
    return [(names.get(id(next(iter(group["params"]), None)), place), group) for place, group in enumerate(groups)]


class HoldSchedulers(GradientCallback):
    """Do not advance the schedulers of ``configure_optimizers`` on a step that was skipped.

    That is a step which a guard or the loss scaler refused, or which had no gradients. Schedulers that step
    once an epoch are left alone. Under manual optimization, ``scheduler.step()`` does nothing from its
    optimizer's skipped step until its next step, the next batch, a validation or the epoch's end.

    Args:
        optimizers: The indices of the optimizers whose schedulers to hold. All by default.
    """

    kit_measures = False

    def __init__(self, optimizers: int | Sequence[int] | None = None) -> None:
        super().__init__(optimizers)
        self._skipped = False
        self._muted: list[Any] = []

    def kit_save_state(self) -> dict[str, Any]:
        return {"skipped": self._skipped}  # plateau schedulers step after a batch's checkpoint

    def kit_load_state(self, state: dict[str, Any]) -> None:
        self._skipped = state["skipped"]

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if is_deepspeed(trainer):
            raise ValueError(
                "HoldSchedulers cannot see DeepSpeed's updates. Use the scheduler in its config, which "
                "DeepSpeed holds on an overflow."
            )
        self._skipped = False
        compat.hold_step_schedulers(self.kit_undo, trainer, lambda: self._skipped)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._skipped = False
        self._unmute()

    def observe(self, step: StepRecord) -> None:
        trainer = step.trainer
        skipped = not _is_update(step)
        configs = [c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer is step.optimizer]
        if trainer.lightning_module.automatic_optimization:
            self._skipped = any(config.interval == "step" for config in configs) and skipped
            return
        self._unmute(step.optimizer)
        for scheduler in (config.scheduler for config in configs if skipped):
            # `if trainer.is_last_batch: scheduler.step()` is Lightning's recipe for an epoch scheduler.
            by_epoch = getattr(scheduler, "last_epoch", trainer.current_epoch + 1) <= trainer.current_epoch
            if not (trainer.is_last_batch and by_epoch):
                # A subclass, because an attribute would end up in the scheduler's state_dict.
                kind = type(scheduler)
                scheduler.__class__ = type(kind.__name__, (kind,), {"step": lambda *_, **__: None})
                self._muted.append(scheduler)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._unmute()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._unmute()

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._unmute()

    def _unmute(self, optimizer: Any = None) -> None:
        for scheduler in [each for each in self._muted if optimizer is None or each.optimizer is optimizer]:
            scheduler.__class__ = type(scheduler).__bases__[0]
            self._muted.remove(scheduler)


def _is_update(step: StepRecord) -> bool:
    """Call it on every rank. ``step.taken`` is False on one whose shard holds only frozen parameters."""
    if step.measured or not step.layout.spread:
        return step.taken
    taken = (~step.skipped).to(torch.int32)
    dist.all_reduce(taken)
    return bool(taken)
