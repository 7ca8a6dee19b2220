"""Brings a training loader back to a recorded position, or to the nearest one if the layout has changed."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from itertools import islice
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from ..engine.framework import pl
from ..engine.patches import shadow
from . import compat
from .loader_tap import LoaderTap, Pass
from .orders import is_in_dataset
from .point import BETWEEN, TRAINED, VALIDATED, Point
from .streams import GLOBAL_STREAMS, States, Streams, drawn, torch_generator

ACCUMULATION = "accumulate_grad_batches"
_CHANGES_NAMED = 2  # the number of batches follows from the others
_SECONDS_BETWEEN_LINES = 10


class FastForward:
    """Afterwards, ``problems`` says why the loader's batches may not be the stopped run's."""

    def __init__(self, trainer: pl.Trainer, tap: LoaderTap, state: dict[str, Any], mode: str) -> None:
        self.problems: list[str] = []
        self._trainer = trainer
        self._tap = tap
        self._mode = mode
        self._stored = Pass.from_state(state)
        self._snapshots = self._stored.native if tap.knows_its_position else {}
        # These keep nothing from pass to pass but their epoch, so a pass can begin without their state.
        self._hugging_face = compat.hugging_face_streams(tap.loader) if self._snapshots else []
        loses_samples = any(map(compat.has_shuffle_buffer, self._hugging_face))
        if self._hugging_face and (mode == "load" or (mode == "auto" and loses_samples)):
            self._snapshots = {}
        tap.close()
        compat.drop_iterator(tap.loader)
        tap.streams = Streams(tap.loader)

    def past_the_end(self) -> None:
        """For a pass that is over. Only persistent workers, and state of the loader's own, go on from it."""
        tap = self._tap
        stored = self._stored
        self._note_known_problems(workers_prefetched=not stored.drained)
        if self._snapshots and not self._hugging_face:
            self._repeat([max(self._snapshots)], keep=0)
            return
        tap.current = stored
        tap.is_idle = True
        tap.orders.write(stored.final_orders)
        if unstored := [path for path, values in stored.final_orders.items() if values is None]:
            self.problems.append(
                f"loader{unstored[0]} changes from epoch to epoch, and is not of a size or type to store"
            )

    def into_the_pass(self, ahead: int, wants_last_batch: bool) -> None:
        """Queue the batches that were fetched ``ahead``, and perhaps the one before, as far as they can be read."""
        self._note_known_problems(workers_prefetched=bool(self._stored.log.unknown))
        keep = ahead + wants_last_batch
        self._repeat(self._starts(max(self._stored.count - max(keep, 1), 0)), keep)
        if len(self._tap.queue) < ahead:
            self.problems.append("the loader's own state lies past a batch that was never trained on")

    def _starts(self, first: int) -> list[int]:
        """The batches from which to try reading, so as to reach batch ``first``."""
        tap = self._tap
        if self._snapshots and not tap.is_litdata:
            jump = max((at for at in self._snapshots if at <= first), default=min(self._snapshots))
            # The state may leave something out, such as the samples in a shuffle buffer.
            can_start_over = 0 in self._snapshots and jump and self._mode != "skip"
            return [jump, 0] if can_start_over else [jump]
        first -= first % tap.round  # batches go to the workers in turn, so whole rounds are skipped
        if self._snapshots:
            if first not in self._snapshots or 0 not in self._snapshots:
                return [max(self._snapshots)]
        elif not tap.is_indexed:
            return [0]
        if first == 0 or self._mode == "load":
            return [0]
        if self._mode == "skip":
            return [first]
        checkable = any(checksum is not None for checksum in self._stored.checksums)
        return [first, 0] if checkable and not (tap.workers and self._stored.drew_late) else [0]

    def _repeat(self, starts: list[int], keep: int) -> None:
        """Read from each start in turn, until the last batch is the checkpoint's. Queue the last ``keep``."""
        tap = self._tap
        stored = self._stored
        tap.orders.write(stored.orders)
        orders = tap.orders.read(unchanged_too=True) if len(starts) > 1 else {}
        batches: deque[Any] = deque(maxlen=keep)
        for start in starts:
            if start != starts[0]:
                tap.orders.write(orders)
            if self._reopen(start) or start == starts[-1]:
                batches.extend(self._read_from(start))
                if start == stored.count or self._has_last_batch():
                    break
        else:
            self.problems.append(self._mismatch())
        tap.queue = list(batches)
        current = tap.current
        if stored.ended:  # a dataset may prepare its next pass after its last sample
            next(tap.source, None)
            current.ended = True
        # Hooks may have changed the dataset's settings since the pass began.
        tap.orders.write({path: each for path, each in stored.final_orders.items() if _is_datasets_setting(path, each)})
        # What was read here is only a part of the pass, and a later save needs the record of all of it.
        current.draws = dict(stored.draws)
        current.drew_late = stored.drew_late
        current.log = stored.log
        if tap.is_litdata:
            current.native = dict(self._snapshots)
        elif 0 in self._snapshots:
            current.native[0] = self._snapshots[0]

    def _reopen(self, start: int) -> bool:
        """Begin the pass again, at batch ``start``. False if the way there cannot be trusted."""
        tap = self._tap
        stored = self._stored
        tap.close()
        compat.drop_iterator(tap.loader)
        again = Pass(stored.start, stored.orders, stored.reused, stored.birth)
        workers = stored.log.before_batch(start)
        first_fetch = stored.draws.get(0, {})
        for stream in self._hugging_face:
            stream.load_state_dict(None)
        if self._snapshots and (start or not self._hugging_face):
            compat.load_own_state(tap.loader, deepcopy(self._snapshots[start]))
            tap.open(again, workers)
            tap.jumped_to = start
            if not start:
                compat.begin_next_pass(tap.loader)
            elif isinstance(tap.loader, DataLoader) and isinstance(tap.source, GeneratorType):
                tap.source = _with_seed_from(first_fetch, tap.loader, tap.source)
            return True
        tap.open(again, workers, skip=start)
        if tap.workers or not start:
            return True
        tap.streams.write(first_fetch)
        if not compat.skip_indices(tap.source, 1):
            return False
        # A sampler that goes on drawing shares its stream with the augmentation that was left out.
        before = tap.streams.read()
        enough = compat.skip_indices(tap.source, start - 1)
        return enough and not set(drawn(before, tap.streams.read())) & set(GLOBAL_STREAMS)

    def _read_from(self, start: int) -> Iterator[Any]:
        tap = self._tap
        tap.current.count = start
        for number in _with_progress(self._trainer, range(start, self._stored.count)):
            tap.streams.write(self._stored.draws.get(number, {}))
            try:
                yield tap.fetch()
            except StopIteration:
                return

    def _has_last_batch(self) -> bool:
        tap = self._tap
        expected = self._stored.checksums
        return not expected or (tap.current.count == self._stored.count and tap.last_batch.matches(expected))

    def _note_known_problems(self, workers_prefetched: bool) -> None:
        """``workers_prefetched`` says whether they made batches for a pass that was cut short."""
        tap = self._tap
        stored = self._stored
        for path in tap.orders.set_anew(stored.final_orders):
            name = path.replace(".__dataset", ".dataset")
            self.problems.append(f"the script begins with another loader{name} than the stopped run did")
        if tap.workers and not getattr(tap.loader, "in_order", True):
            self.problems.append("with in_order=False the order of the batches depends on timing")
        if stored.workers != tap.workers and (stored.log.drew or stored.drew_late or not tap.is_indexed):
            self.problems.append(f"num_workers changed from {stored.workers} to {tap.workers}")
        if stored.persistent and stored.log.drew and workers_prefetched:
            self.problems.append(
                "persistent workers drew random numbers for batches that an epoch cut short never used "
                "(set persistent_workers=False)"
            )
        if not tap.is_standard and getattr(tap.loader, "persistent_workers", False):
            self.problems.append(
                f"the random state of {type(tap.loader).__name__}'s persistent workers is out of reach "
                "(set persistent_workers=False)"
            )

    def _mismatch(self) -> str:
        if self._mode == "skip" and (self._tap.is_indexed or self._tap.is_litdata):
            return "skipping led to another batch than the checkpoint's last one (try fast_forward='load')"
        return (
            "the loader does not repeat the checkpoint's last batch: its data changed, or it draws from a "
            "generator that is unseeded, out of reach, or shared with the model (give the dataset or sampler "
            "a seeded generator as an attribute)"
        )


def _with_seed_from(states: States, loader: DataLoader, batches: Iterator) -> Iterator:
    """A DataLoader whose ``__iter__`` is a generator draws its workers' seed only at the first fetch.

    In the middle of a pass the stopped run drew none, so that draw is made from a copy of the stream.
    """
    state = states.get("torch" if loader.generator is None else ".generator")
    with ExitStack() as undo:
        if state is not None:
            shadow(undo, loader, "generator", torch_generator(state))
        first = list(islice(batches, 1))
    if first:
        yield first.pop()
    yield from batches


def _is_datasets_setting(path: str, value: Any) -> bool:
    return is_in_dataset(path) and isinstance(value, (int, float, str))


def _with_progress(trainer: pl.Trainer, numbers: range) -> Iterable[int]:
    text = "Passing over used batches"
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


def layout_of(trainer: pl.Trainer, taps: list[LoaderTap]) -> dict[str, Any]:
    return {
        "world size": trainer.world_size,
        "batch size": [_batch_size(each.loader) for each in taps],
        "number of batches": [each.length for each in taps],
        ACCUMULATION: trainer.accumulate_grad_batches,
    }


def adapt_to_layout(point: Point, trainer: pl.Trainer, taps: list[LoaderTap]) -> list[str]:
    """With another world size, batch size or dataset, move ``point`` to the same number of samples.

    Returns what has changed.
    """
    then = point.layout
    now = layout_of(trainer, taps)
    names = [name for name in then if then[name] != now[name] and name != ACCUMULATION]
    if not names:
        return []
    batches = point.counters["batches"] * _global_batch_size(then) // _global_batch_size(now)
    batches -= batches % trainer.accumulate_grad_batches
    limit = trainer.num_training_batches
    finished = point.counters["last_batch"] or batches >= limit
    if finished and not math.isinf(limit):
        batches = int(limit)
    ahead = int(any(each.looks_ahead for each in taps) and not finished)
    same_loaders = len(taps) == len(point.loaders)
    loaders = []
    for index, length in enumerate(now["number of batches"]):
        state = dict(point.loaders[index if same_loaders else 0])
        if same_loaders and state["native"] and "world size" not in names:
            state["native"] = state["native"][-1:]
        else:
            count = (batches + ahead - 1) % length + 1 if length and batches else batches + ahead
            state.update(count=count, ended=False, log={}, native=[])
        loaders.append(state)
    point.counters = {**point.counters, "batches": batches, "last_batch": finished}
    if point.stage in (TRAINED, VALIDATED) and not finished:
        point.counters["logger_step"] += not point.gradients
        point.stage = BETWEEN
    point.loaders = loaders
    point.ahead = [ahead] * len(taps)
    point.fetcher = {"fetched": batches, "cycled": []}
    point.gradients = None
    point.module_hook = None
    changes = [f"the {name} changed from {_show(then[name])} to {_show(now[name])}" for name in names[:_CHANGES_NAMED]]
    # A DistributedSampler shuffles alike for any number of ranks. One device's sampler does not, nor does a stream.
    has_new_order = 1 in (then["world size"], now["world size"]) or not all(each.is_indexed for each in taps)
    if "world size" in names and has_new_order and point.is_inside_epoch and not finished:
        changes[0] += (
            ", and with it the order of shuffled or streamed data, so the rest of this epoch repeats samples that "
            "were used and leaves out others"
        )
    return changes


def _batch_size(loader: Any) -> int | None:
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), None)


def _global_batch_size(layout: dict[str, Any]) -> int:
    return layout["world size"] * (layout["batch size"][0] or 1)


def _show(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
