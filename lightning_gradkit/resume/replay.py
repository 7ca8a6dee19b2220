"""Takes a ``fit`` back to a recorded point, and does what the stopped run had left to do there."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..core.devices import set_generator_state
from ..engine.coordinator import members_of
from ..engine.framework import pl
from ..engine.member import Member
from ..engine.patches import wrap
from . import callback_states, compat_loader, layout, training_state
from .compat_parameters import restore_gradients, restore_trainable
from .epoch_start import start_epoch_again
from .fast_forward import FastForward
from .loader_tap import LoaderTap
from .random_streams import Streams
from .recorder import Recorder
from .self_check import SelfCheck
from .stages import EPOCH_ENDING, EPOCH_OVER, TRAINED, VALIDATED, Point, is_inside_epoch

_MODULE_PATH = ".0."  # how the names of the module's own streams begin


class Replay:
    """Wraps the loops outside the recorder, and acts only until the first new batch.

    Args:
        recorder: The fit's.
        undo: Takes the wrappers off at the end of the fit.
        point: Where to resume. A rank whose point is not in the checkpoint is given one that is not its ``own``.
        own: See ``point``.
        check: None if the checkpoint has no fingerprints.
        mode: How to pass over used batches.
        repeat_hooks: Whether to call ``on_train_epoch_start`` again.
        report: Receives the reasons why the resume is not exact, if any, each time that some may be known.
    """

    def __init__(
        self,
        recorder: Recorder,
        undo: ExitStack,
        point: Point,
        *,
        own: bool,
        check: SelfCheck | None,
        mode: str,
        repeat_hooks: bool,
        report: Callable[[list[str]], None],
    ) -> None:
        self._recorder = recorder
        self._trainer = recorder.trainer
        self._loops = recorder.loops
        self._point = dict(point)
        self._own = own
        self._check = check
        self._mode = mode
        self._repeat_hooks = repeat_hooks
        self._report = report
        self._problems: list[str] = list(point["problems"])
        self._reread: list[list[Any]] = []
        self._module_streams = [name for name in point["other_streams"] if name.startswith(_MODULE_PATH)]
        self._awaits_first_batch = True
        recorder.resuming = True
        self._loops.wrap_all(
            undo,
            run=self._run,
            start_epoch=self._start_epoch,
            reset_epoch=self._reset_epoch,
            open_epoch=self._open_epoch,
        )
        wrap(undo, self._trainer.strategy, "on_train_batch_start", self._start_batch)  # after everyone else's

    @property
    def _in_epoch(self) -> bool:
        return is_inside_epoch(self._point["stage"])

    def _run(self, run: Callable) -> None:
        if self._point:
            self._place()
            callback_states.load_rank_states(self._trainer, self._point.get("rank_states", {}))
            if self._trainer.is_global_zero and _regroups_gradients(self._trainer):
                self._problems.append(
                    "DDP adds up more than two ranks' gradients in another order on a process's first step, so the "
                    "samples are the same and the weights differ by rounding (strategy="
                    "'ddp_find_unused_parameters_true' keeps one order, if both runs use it)"
                )
        run()
        if self._point and self._check is not None:  # the run had reached its end already
            self._check.put_back(validates_again=False)

    def _place(self) -> None:
        self._loops.place(self._point["epoch"], self._in_epoch, self._point["counters"])

    def _start_epoch(self, start: Callable) -> None:
        if not self._point:
            return start()
        point = self._point
        loops = self._loops
        if self._check is not None:
            self._check.put_back(validates_again=point["stage"] == TRAINED and point["validating"])
        if loops.trainer.reload_dataloaders_every_n_epochs:
            Streams().write(point["built"]["streams"])
            loops.rebuild(point["built"]["epoch"])
        self._recorder.epoch = point["epoch"]
        self._recorder.epoch_streams = point["epoch_streams"]
        loops.set_sampler_epochs(point["epoch"])
        changes = layout.adapt(point, self._trainer, self._recorder.taps)
        if changes:
            self._problems += changes
            self._place()
        if (changes or not self._own) and self._mode == "auto":
            self._mode = "skip"  # there is no batch to compare with
        self._restore_loaders()
        if self._in_epoch:
            return None
        self._restore_state()
        if point["stage"] == EPOCH_ENDING:
            members: list[Any] = members_of(self._trainer, Member)
            loops.finish_epoch(point["epoch"], [each.end_epoch for each in members if hasattr(each, "end_epoch")])
        self._hand_over(EPOCH_OVER)
        return start()

    def _reset_epoch(self, reset: Callable) -> None:
        if not self._point:
            reset()

    def _open_epoch(self, open_epoch: Callable, fetcher: Any) -> None:
        if not self._point:
            return open_epoch(fetcher)
        point = self._point
        then = point["layout"][layout.ACCUMULATION]
        now = self._trainer.accumulate_grad_batches
        if then != now:
            self._problems.append(f"accumulate_grad_batches changed from {then} to {now}")
        self._loops.reopen_fetcher(point["fetcher"], open_epoch, finished=point["counters"]["last_batch"])
        self._restore_state()
        if point["module_hook"]:
            self._end_module_batch(point["module_hook"]["outputs"])
        self._hand_over(point["stage"])
        if point["stage"] in (TRAINED, VALIDATED):
            self._loops.finish_batch(validate=point["stage"] == TRAINED)
        return None

    def _hand_over(self, stage: str) -> None:
        recorder = self._recorder
        recorder.stage = stage
        recorder.has_gradients = bool(self._point["gradients"])
        recorder.resuming = False
        for each in recorder.taps:
            each.parked = False
        self._point = {}
        self._reread = []
        self._report(self._problems)

    def _start_batch(self, hook: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._awaits_first_batch:
            self._awaits_first_batch = False
            problems = [] if self._check is None else self._check.at_first_batch()
            streams = self._recorder.other_streams().read()
            if missing := [name.removeprefix(_MODULE_PATH) for name in self._module_streams if name not in streams]:
                problems.append(f"the module's {missing[0]} does not exist yet to be restored (make it in __init__)")
            self._report(problems)
        return hook(*args, **kwargs)

    def _restore_loaders(self) -> None:
        taps = self._recorder.taps
        # In epoch 0 Lightning starts the workers before the hooks, in later epochs after them.
        early = [index for index, each in enumerate(taps) if each.workers and self._point["epoch"] == 0]
        self._reread = [[] for _ in taps]
        for index in early:
            self._restore_loader(index, taps[index])
        if self._in_epoch and self._repeat_hooks:
            start_epoch_again(self._trainer, self._point["epoch_streams"])
        for index, each in enumerate(taps):
            if index not in early:
                self._restore_loader(index, each)

    def _restore_loader(self, index: int, tap: LoaderTap) -> None:
        point = self._point
        state = point["loaders"][index] if self._own else {**point["loaders"][index], "checksums": []}
        forward = FastForward(self._trainer, tap, state, self._mode)
        wants_batch = bool(point["module_hook"])
        if wants_batch or (self._in_epoch and not point["counters"]["last_batch"]):
            ahead = point["ahead"][index]
            batches = forward.into_the_pass(keep=ahead + wants_batch)
            if len(batches) < ahead:
                self._problems.append("the loader's own state lies past a batch that was never trained on")
            split = max(len(batches) - ahead, 0)
            self._reread[index] = batches[:split]
            tap.held = batches[split:]
        else:
            forward.past_the_end()
        tap.parked = True
        self._problems += forward.problems

    def _restore_state(self) -> None:
        point = self._point
        trainer = self._trainer
        loops = self._loops
        if self._check is not None:
            self._problems += self._check.differences()
        if point["validation_workers"] is not None:
            loops.build_validation_loaders()
            for loader, live in zip(loops.validation_loaders or (), point["validation_workers"], strict=False):
                if live and getattr(loader, "persistent_workers", False):
                    iter(loader)  # starting them later would draw a seed that the stopped run does not
                elif compat_loader.has_live_workers(loader):
                    compat_loader.drop_iterator(loader)
        loops.latest_metrics().update(point["metrics"])
        loops.restore_epoch_sums(point["epoch_sums"])
        training_state.set_rates(trainer, point.get("rates", []))
        restore_trainable(trainer.lightning_module, point["trainable"])
        if point["gradients"]:
            restore_gradients(trainer, point["gradients"])
        self._restore_streams()

    def _restore_streams(self) -> None:
        point = self._point
        self._recorder.other_streams().write(point["other_streams"])
        for each, states in zip(self._recorder.taps, point["streams"], strict=False):
            each.streams.write(states)
        device = self._trainer.strategy.root_device
        kind, state = point["device"]
        if kind != device.type:
            self._problems.append(f"the device changed from {kind} to {device.type}")
        elif self._own:
            set_generator_state(device, state)
        if not self._own:  # or it would share its dropout with the rank that it borrowed from
            torch.manual_seed(int(torch.randint(2**62, ())) + self._trainer.global_rank)

    def _end_module_batch(self, outputs: Any) -> None:
        """Checkpoints are saved before the module's own ``on_train_batch_end``, where an EMA is updated."""
        device = self._trainer.strategy.root_device
        outputs = apply_to_collection(outputs, Tensor, lambda tensor: tensor.to(device))
        if all(self._reread):
            host = Streams()
            states = host.read()
            batch = self._loops.to_device([batches[-1] for batches in self._reread])
            host.write(states)  # the transfer hooks may augment
            self._loops.end_module_batch(outputs, batch)
            return
        try:
            # Most such hooks never look at their batch. One that does will fail on this one.
            self._loops.end_module_batch(outputs, object())
        except (TypeError, AttributeError):
            self._problems.append("the module's on_train_batch_end needs a batch that cannot be read again")


def _regroups_gradients(trainer: pl.Trainer) -> bool:
    """DDP lays out its buckets anew after its first step. A sum of two does not depend on the order."""
    model = trainer.strategy.model
    if trainer.world_size <= 2 or not isinstance(model, DistributedDataParallel):
        return False
    return model.static_graph or not model.find_unused_parameters
