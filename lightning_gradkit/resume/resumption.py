"""Takes a ``fit`` back to a recorded point, and does what the stopped run had left to do there."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..core.devices import set_generator_state
from ..core.reachable import readable_path
from ..engine.callback import KitCallback
from ..engine.compat import callback_metrics, is_sharded
from ..engine.coordinator import callbacks_of, members_of
from ..engine.framework import pl
from ..engine.patches import wrap
from . import callbacks, compat, weights
from .fast_forward import ACCUMULATION, FastForward, adapt_to_layout
from .held_state import HeldState, only_metrics
from .point import EPOCH_ENDING, EPOCH_OVER, TRAINED, VALIDATED, Point, absent_ranks, has_position, unpack
from .recorder import Recorder
from .self_check import SelfCheck, start_epoch_again
from .streams import MODULE_STREAMS, Streams


class Resumption:
    """Stands in for Lightning's own restart, in four steps. The recorder is paused until the third has ended.

    Args:
        ranks: Each rank's point, as ``checkpoint`` stores it.
        report: Receives the reasons why the resume is not exact, if any, after the third step and the fourth.
    """

    # 1. While the checkpoint is being loaded: choose this rank's point.

    def __init__(
        self,
        recorder: Recorder,
        undo: ExitStack,
        checkpoint: dict[str, Any],
        ranks: list[Any],
        fast_forward: str,
        repeat_epoch_start: bool,
        report: Callable[[list[str]], None],
    ) -> None:
        self._recorder = recorder
        self._trainer = trainer = recorder.trainer
        self._loops = recorder.loops
        self._undo = undo
        self._fast_forward = fast_forward
        self._repeat_epoch_start = repeat_epoch_start
        self._report = report
        self._awaits_first_batch = True

        rank = trainer.global_rank
        first = unpack(next(each for each in ranks if each is not None))
        self._is_own = rank < len(ranks) and has_position(ranks[rank])  # or else it borrows the first rank's
        self._point = point = unpack(ranks[rank]) if self._is_own else first
        self._problems = point.problems
        absent = absent_ranks(ranks)
        if absent and (trainer.is_global_zero or not self._is_own):
            self._problems.append(
                f"the checkpoint lacks the state of rank {absent}, as one rank saved it without the others"
            )
        has_same_ranks = len(ranks) == trainer.world_size
        if absent or not has_same_ranks:
            point.rank_states = {}
            point.held = only_metrics(point.held) if self._is_own else {}
        else:  # Lightning loads the callbacks' states after this
            stored = checkpoint["callbacks"]
            for key, state in (first.callbacks or {}).items():
                stored[key] = {**stored.get(key, {}), **state}
        if point.stopped_by == callbacks.EARLY_STOPPING and not callbacks_of(trainer, pl.callbacks.EarlyStopping):
            point.stopped_by = None  # the script means to go on

        self._check = None
        has_same_shards = not is_sharded(trainer) or (self._is_own and has_same_ranks)
        if point.fingerprints and first.fingerprints and has_same_shards:  # version 1 has none
            self._check = SelfCheck(trainer, checkpoint, point.fingerprints, first.fingerprints)
        recorder.pause()
        self._loops.listen(undo, run=self._run, start_epoch=self._start_epoch)
        wrap(undo, trainer.strategy, "on_train_batch_start", self._start_batch)  # after everyone else's

    # 2. Before on_train_start: set the counters.

    def _run(self, run: Callable) -> None:
        self._loops.set_counters(self._point)
        callbacks.load_rank_states(self._trainer, self._point.rank_states)
        if self._trainer.is_global_zero and _regroups_gradients(self._trainer):
            self._problems.append(
                "DDP adds up more than two ranks' gradients in another order on a process's first step, so the "
                "samples are the same and the weights differ by rounding (strategy="
                "'ddp_find_unused_parameters_true' keeps one order, if both runs use it)"
            )
        run()
        if self._recorder.is_paused and self._check is not None:  # the run had reached its end already
            self._check.put_back(validates_again=False)

    # 3. In place of the first epoch's start: restore all else, and finish the stopped batch or epoch.

    def _start_epoch(self, start: Callable) -> None:
        loops = self._loops
        if not self._recorder.is_paused or loops.unheard(up_to="start_epoch"):
            start()
            return
        point = self._point
        if self._check is not None:
            self._check.put_back(validates_again=point.stage == TRAINED and point.validating)
        self._recorder.with_held_state(HeldState.begin)
        self._rebuild_loaders()
        self._position_loaders()
        stopped_batch = self._take_stopped_batch()
        if point.is_inside_epoch:  # before the streams: it asks for the loaders' lengths, and they may draw for that
            loops.continue_epoch(self._undo, point)
        self._note_differences()
        self._restore_validation_workers()
        self._restore_module()
        self._restore_trainer()
        self._restore_streams()

        if point.module_hook is not None:
            self._end_module_batch(point.module_hook["outputs"], stopped_batch)
        if point.stage == EPOCH_ENDING:
            loops.finish_epoch(point.epoch, [each.kit_end_epoch for each in members_of(self._trainer, KitCallback)])
            point.stage = EPOCH_OVER

        # From here on, the recorder follows the run as it would have followed the stopped one.
        self._recorder.go_on(point)
        self._point = Point(other_streams=point.other_streams)  # the rest may be as large as the gradients
        self._report(self._problems)
        if point.stage in (TRAINED, VALIDATED):
            loops.finish_batch(validate=point.stage == TRAINED)
        elif point.stage == EPOCH_OVER:
            if self._trainer.should_stop and loops.fit.done:
                raise StopIteration  # which ends Lightning's loop
            start()

    def _rebuild_loaders(self) -> None:
        point = self._point
        if self._loops.trainer.reload_dataloaders_every_n_epochs:
            Streams().write(point.built["streams"])
            self._loops.rebuild(point.built["epoch"])
        self._loops.set_sampler_epochs(point.epoch)
        changes = adapt_to_layout(point, self._trainer, self._recorder.taps)
        if changes:
            self._problems += changes
            self._loops.set_counters(point)
            point.held = only_metrics(point.held)
        if changes or not self._is_own:  # there is no batch to compare with
            point.loaders = [{**each, "checksums": []} for each in point.loaders]
            if self._fast_forward == "auto":
                self._fast_forward = "skip"

    def _position_loaders(self) -> None:
        point = self._point
        taps = self._recorder.taps
        # In epoch 0 Lightning starts the workers before the hooks, in later epochs after them.
        early = [index for index, each in enumerate(taps) if each.workers and point.epoch == 0]
        for index in early:
            self._position_loader(index)
        if point.is_inside_epoch and self._repeat_epoch_start:
            start_epoch_again(self._trainer, point.epoch_streams)
        for index in range(len(taps)):
            if index not in early:
                self._position_loader(index)

    def _position_loader(self, index: int) -> None:
        point = self._point
        forward = FastForward(self._trainer, self._recorder.taps[index], point.loaders[index], self._fast_forward)
        wants_last_batch = point.module_hook is not None
        if wants_last_batch or (point.is_inside_epoch and not point.counters["last_batch"]):
            forward.into_the_pass(point.ahead[index], wants_last_batch)
        else:
            forward.past_the_end()
        self._problems += forward.problems

    def _take_stopped_batch(self) -> list[Any]:
        """Each loader's part, where it was read again for the module's hook."""
        queues = zip((each.queue for each in self._recorder.taps), self._point.ahead, strict=True)
        return [queue.pop(0) for queue, ahead in queues if len(queue) > ahead]

    def _note_differences(self) -> None:
        """All hooks that may set the accumulation, the weights or the rates have run by now."""
        then = self._point.layout[ACCUMULATION]
        now = self._trainer.accumulate_grad_batches
        if then != now and self._point.is_inside_epoch:
            self._problems.append(f"accumulate_grad_batches changed from {then} to {now}")
        if self._check is not None:
            self._problems += self._check.differences()

    def _restore_validation_workers(self) -> None:
        if self._point.validation_workers is None:
            return
        self._loops.build_validation_loaders()
        for loader, live in zip(self._loops.validation_loaders or (), self._point.validation_workers, strict=False):
            if live and getattr(loader, "persistent_workers", False):
                iter(loader)  # starting them later would draw a seed that the stopped run does not
            elif compat.has_live_workers(loader):
                compat.drop_iterator(loader)

    def _restore_module(self) -> None:
        point = self._point
        module = self._trainer.lightning_module
        for name, parameter in module.named_parameters():
            parameter.requires_grad = point.trainable.get(name, parameter.requires_grad)
        for name, layer in module.named_modules():
            layer.training = point.modes.get(name, layer.training)
        held = point.held
        if point.precision != self._trainer.precision and len(held) > len(only_metrics(held)):
            self._problems.append(f"the precision changed from {point.precision} to {self._trainer.precision}")
            held = only_metrics(held)
        failure = self._recorder.with_held_state(lambda state: self._problems.extend(state.write(held)))
        self._problems += failure

    def _restore_trainer(self) -> None:
        point = self._point
        trainer = self._trainer
        callback_metrics(trainer).update(point.metrics)
        self._loops.restore_epoch_sums(point.epoch_sums)
        weights.set_rates(trainer, point.rates)
        if point.gradients:
            compat.restore_gradients(trainer, point.gradients)
        if point.stopped_by is not None:
            trainer.should_stop = True
            pl.utilities.rank_zero_info(f"gradkit: {point.stopped_by} had ended this run, so it trains no further.")

    def _restore_streams(self) -> None:
        point = self._point
        self._recorder.other_streams().write(point.other_streams)
        for each, states in zip(self._recorder.taps, point.streams, strict=False):
            each.streams.write(states)
        device = self._trainer.strategy.root_device
        kind, state = point.device
        if kind != device.type:
            self._problems.append(f"the device changed from {kind} to {device.type}")
        elif self._is_own:
            set_generator_state(device, state)
        if not self._is_own:  # or it would share its dropout with the rank that it borrowed from
            torch.manual_seed(int(torch.randint(2**62, ())) + self._trainer.global_rank)

    def _end_module_batch(self, outputs: Any, parts: list[Any]) -> None:
        """Checkpoints are saved before the module's own ``on_train_batch_end``, where an EMA is updated."""
        device = self._trainer.strategy.root_device
        outputs = apply_to_collection(outputs, Tensor, lambda tensor: tensor.to(device))
        if len(parts) == len(self._recorder.taps):
            batch = self._loops.to_device(parts)
            self._restore_streams()  # the transfer hooks may augment
            self._loops.end_module_batch(outputs, batch)
            return
        try:
            # Most such hooks never look at their batch. One that does will fail on this one.
            self._loops.end_module_batch(outputs, object())
        except (TypeError, AttributeError):
            self._problems.append("the module's on_train_batch_end needs a batch that cannot be read again")

    # 4. After the hooks of the first new batch's start: check what only they could have mended.

    def _start_batch(self, hook: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._awaits_first_batch:
            self._awaits_first_batch = False
            problems = [] if self._check is None else self._check.at_first_batch()
            missing = self._point.other_streams.keys() - self._recorder.other_streams().read().keys()
            if modules := [name.removeprefix(MODULE_STREAMS) for name in missing if name.startswith(MODULE_STREAMS)]:
                what = readable_path(min(modules))
                problems.append(f"the module's {what} does not exist yet to be restored (make it in __init__)")
            self._report(problems)
        return hook(*args, **kwargs)


def _regroups_gradients(trainer: pl.Trainer) -> bool:
    """DDP lays out its buckets anew after its first step. A sum of two does not depend on the order."""
    model = trainer.strategy.model
    if trainer.world_size <= 2 or not isinstance(model, DistributedDataParallel):
        return False
    return model.static_graph or not model.find_unused_parameters
