"""Takes a ``fit`` back to a recorded point, and does what the stopped run had left to do there."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..engine.callback import KitCallback
from ..engine.coordinator import Coordinator
from ..engine.framework import pl
from . import compat_loader
from .compat_parameters import restore_gradients, restore_trainable, unsaved_buffers
from .loader_tap import LoaderTap
from .random_streams import Streams, write_device
from .recorder import BETWEEN, EPOCH_ENDING, EPOCH_OVER, TRAINED, VALIDATED, Point, Recorder

_SECONDS_BETWEEN_LINES = 10


class Replay:
    """Wraps the loops outside the recorder, and acts only between ``begin`` and the first new batch."""

    def __init__(
        self, recorder: Recorder, undo: ExitStack, mode: str, repeat_hooks: bool, done: Callable[[list], None]
    ) -> None:
        self._recorder, self._trainer, self._loops = recorder, recorder.trainer, recorder.loops
        self._mode, self._repeat_hooks, self._done = mode, repeat_hooks, done
        self._point: Point = {}
        self._own = True
        self._loops.wrap_all(
            undo,
            run=self._run,
            start_epoch=self._start_epoch,
            reset_epoch=self._reset_epoch,
            open_epoch=self._open_epoch,
        )

    def begin(self, point: Point, own: bool) -> None:
        """Resume from ``point``. A rank that the stopped run did not have borrows one that is not its ``own``."""
        self._point, self._own, self._recorder.resuming = dict(point), own, True
        self._problems: list[str] = list(point["problems"])
        self._reread: list[list[Any]] = []

    @property
    def _in_epoch(self) -> bool:
        return self._point["stage"] not in (EPOCH_ENDING, EPOCH_OVER)

    def _run(self, run: Callable) -> None:
        if self._point:
            self._loops.place(self._point["epoch"], self._in_epoch, self._point["counters"])
            if self._trainer.is_global_zero and _regroups_gradients(self._trainer):
                self._problems.append(
                    "DDP adds up more than two ranks' gradients in another order on a process's first step, so the "
                    "samples are the same and the weights differ by rounding (strategy="
                    "'ddp_find_unused_parameters_true' keeps one order, if both runs use it)"
                )
        run()

    def _start_epoch(self, start: Callable) -> None:
        if not self._point:
            return start()
        point, recorder, loops = self._point, self._recorder, self._loops
        if loops.trainer.reload_dataloaders_every_n_epochs:
            Streams().write(point["built"]["streams"])
            loops.rebuild(point["built"]["epoch"])
        recorder.epoch, recorder.epoch_streams = point["epoch"], point["epoch_streams"]
        loops.set_sampler_epochs(point["epoch"])
        self._adapt_to_layout()
        self._restore_loaders()
        if self._in_epoch:
            return None
        self._restore_state()
        if point["stage"] == EPOCH_ENDING and point["counters"]["last_batch"]:
            loops.step_plateau_schedulers(point["epoch"])
        self._hand_over(EPOCH_OVER)
        return start()

    def _reset_epoch(self, reset: Callable) -> None:
        if not self._point:
            reset()

    def _open_epoch(self, open_epoch: Callable, fetcher: Any) -> None:
        if not self._point:
            return open_epoch(fetcher)
        point, loops = self._point, self._loops
        if point["layout"]["accumulate_grad_batches"] != (now := self._trainer.accumulate_grad_batches):
            then = point["layout"]["accumulate_grad_batches"]
            self._problems.append(f"accumulate_grad_batches changed from {then} to {now}")
        loops.reopen_fetcher(point["fetcher"], open_epoch, finished=point["counters"]["last_batch"])
        self._restore_state()
        if point["module_hook"]:
            self._end_module_batch(point["module_hook"])
        self._hand_over(point["stage"])
        if point["stage"] in (TRAINED, VALIDATED):
            loops.finish_batch(validate=point["stage"] == TRAINED)
        return None

    def _hand_over(self, stage: str) -> None:
        recorder = self._recorder
        recorder.stage, recorder.resuming, recorder.stepped = stage, False, not self._point["gradients"]
        for each in recorder.taps:
            each.parked = False
        self._point, self._reread = {}, []
        self._done(self._problems)

    def _adapt_to_layout(self) -> None:
        """With another world size, batch size or dataset, go on after the same number of samples."""
        point, taps = self._point, self._recorder.taps
        then, now = point["layout"], self._recorder.layout()
        names = [name for name in then if then[name] != now[name] and name != "accumulate_grad_batches"]
        if not names:
            return
        self._problems += [f"the {n} changed from {_show(then[n])} to {_show(now[n])}" for n in names[:2]]
        old, new = (each["world size"] * (each["batch size"][0] or 1) for each in (then, now))
        limit = self._trainer.num_training_batches
        batches = point["counters"]["batches"] * old // new
        batches -= batches % self._trainer.accumulate_grad_batches
        finished = point["counters"]["last_batch"] or batches >= limit
        batches = int(limit) if finished and limit != float("inf") else batches
        ahead = int(any(each.looks_ahead for each in taps) and not finished)
        same_loaders = len(taps) == len(point["loaders"])
        loaders = []
        for index, length in enumerate(now["number of batches"]):
            state = point["loaders"][index if same_loaders else 0]
            keeps_native = same_loaders and state["native"] and "world size" not in names
            count = batches + ahead if not length or not batches else (batches + ahead - 1) % length + 1
            moved: Point = {"count": count, "ended": False, "checksums": [], "log": {}, "native": []}
            loaders.append(state if keeps_native else {**state, **moved})
        counters = {**point["counters"], "batches": batches, "last_batch": finished}
        if point["stage"] in (TRAINED, VALIDATED) and not finished:
            counters["logger_step"] += not point["gradients"]
            point["stage"] = BETWEEN
        point.update(loaders=loaders, counters=counters, ahead=[ahead] * len(taps), gradients=None)
        point.update(module_hook=None, fetcher={"fetched": batches, "cycled": []}, moved=True)
        self._loops.place(point["epoch"], self._in_epoch, counters)

    def _restore_loaders(self) -> None:
        point, taps = self._point, self._recorder.taps
        # In epoch 0 Lightning starts the workers before the hooks, in later epochs after them.
        early = [bool(each.workers) and point["epoch"] == 0 for each in taps]
        self._reread = [[] for _ in taps]
        for before_hooks in (True, False):
            if not before_hooks and self._in_epoch and self._repeat_hooks:
                self._start_epoch_again()
            for index, each in enumerate(taps):
                if early[index] == before_hooks:
                    self._restore_loader(index, each)

    def _restore_loader(self, index: int, each: LoaderTap) -> None:
        point = self._point
        wants_batch = bool(point["module_hook"] and point["module_hook"]["batch"])
        needed = wants_batch or (self._in_epoch and not point["counters"]["last_batch"])
        ahead = point["ahead"][index] if needed else 0
        mode = "skip" if point.get("moved") and self._mode == "auto" else self._mode
        batches, problems = each.restore(point["loaders"][index], ahead + wants_batch, mode, self._progress, needed)
        if len(batches) < ahead:
            problems.append("the loader's own state lies past a batch that was never trained on")
        split = max(len(batches) - ahead, 0)
        self._reread[index], each.held, each.parked = batches[:split], batches[split:], True
        self._problems += problems

    def _start_epoch_again(self) -> None:
        """Hooks set up an epoch (a dataset's epoch, frozen layers, loss weights), and that is not saved."""
        trainer = self._trainer
        kept_out = (KitCallback, Coordinator, pl.callbacks.LearningRateMonitor)
        callbacks = [c for c in trainer.callbacks if not isinstance(c, kept_out)]  # type: ignore[attr-defined]
        with _saved_state_kept(trainer, callbacks):
            Streams().write(self._point["epoch_streams"])
            self._loops.start_epoch_again(callbacks)

    def _restore_state(self) -> None:
        point, trainer, loops = self._point, self._trainer, self._loops
        device = trainer.strategy.root_device
        if point["validation_workers"] is not None:
            loops.build_validation_loaders()
            for loader, live in zip(loops.validation_loaders or (), point["validation_workers"], strict=False):
                if live and getattr(loader, "persistent_workers", False):
                    iter(loader)  # starting them later would draw a seed that the stopped run does not
                elif compat_loader.has_live_workers(loader):
                    compat_loader.drop_iterator(loader)
        loops.latest_metrics().update(point["metrics"])
        loops.restore_epoch_sums(point["epoch_sums"])
        restore_trainable(trainer.lightning_module, point["trainable"])
        if point["gradients"]:
            restore_gradients(trainer, point["gradients"])
        streams = [self._recorder.other_streams(), *(each.streams for each in self._recorder.taps)]
        for each, states in zip(streams, [point["other_streams"], *point["streams"]], strict=False):
            each.write(states)
        kind, state = point["device"]
        if kind != device.type:
            self._problems.append(f"the device changed from {kind} to {device.type}")
        elif state is not None and self._own:
            write_device(device, state)
        if not self._own:  # or it would share its dropout with the rank that it borrowed from
            torch.manual_seed(int(torch.randint(2**62, ())) + trainer.global_rank)

    def _end_module_batch(self, hook: dict[str, Any]) -> None:
        """Checkpoints are saved before the module's own ``on_train_batch_end``, where an EMA is updated."""
        if hook["batch"] and not all(self._reread):
            self._problems.append("the module's on_train_batch_end needs a batch that cannot be read again")
            return
        device = self._trainer.strategy.root_device
        outputs = apply_to_collection(hook["outputs"], Tensor, lambda tensor: tensor.to(device))
        parts = [batches[-1] for batches in self._reread] if hook["batch"] else None
        host = Streams()
        states = host.read()
        batch = None if parts is None else self._loops.to_device(parts)
        host.write(states)  # the transfer hooks may augment
        self._loops.end_module_batch(outputs, batch)

    def _progress(self, numbers: range) -> Iterable[int]:
        trainer, text = self._trainer, "Passing over used batches"
        if not trainer.is_global_zero or len(numbers) < 2:
            yield from numbers
        elif getattr(trainer.progress_bar_callback, "is_enabled", False):
            bar = pl.callbacks.progress.tqdm_progress.Tqdm
            yield from bar(numbers, desc=text, initial=numbers.start, total=numbers.stop, leave=False)
        else:
            due = 0.0
            for number in numbers:
                if time.monotonic() >= due:
                    pl.utilities.rank_zero_info(f"{text}: {number}/{numbers.stop}")
                    due = time.monotonic() + _SECONDS_BETWEEN_LINES
                yield number


def _regroups_gradients(trainer: pl.Trainer) -> bool:
    """DDP lays out its buckets anew after its first step. A sum of two does not depend on the order."""
    model = trainer.strategy.model
    if trainer.world_size <= 2 or not isinstance(model, DistributedDataParallel):
        return False
    return model.static_graph or not model.find_unused_parameters


def _show(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _may_change_state(owner: Any) -> bool:
    hook = getattr(owner.on_train_epoch_start, "__func__", None)
    idle = hook in (pl.Callback.on_train_epoch_start, pl.LightningModule.on_train_epoch_start)
    return not idle and not isinstance(owner, pl.callbacks.ProgressBar)


@contextmanager
def _saved_state_kept(trainer: pl.Trainer, callbacks: list[Any]) -> Iterator[None]:
    """Undo what a repeated hook does to anything in the checkpoint, which holds its first call's effect."""
    module, active = trainer.lightning_module, list(filter(_may_change_state, callbacks))
    if not active and not _may_change_state(module):
        yield
        return

    def tensors() -> dict[str, Tensor]:
        named = (*module.named_parameters(), *module.named_buffers())
        return {name: getattr(tensor.detach(), "to_local", tensor.detach)() for name, tensor in named}

    unsaved = unsaved_buffers(module)
    values = {name: each.to("cpu", copy=True) for name, each in tensors().items() if name not in unsaved}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    options = [{key: deepcopy(value) for key, value in group.items() if key != "params"} for group in groups]
    owners = [*active, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    states = [deepcopy(owner.state_dict()) for owner in owners]
    yield
    for name, tensor in tensors().items():
        if name in values and tensor.shape == values[name].shape:
            tensor.copy_(values[name])
    for group, saved in zip(groups, options, strict=True):
        group.update(saved)
    for owner, state in zip(owners, states, strict=True):
        if state:
            owner.load_state_dict(state)
