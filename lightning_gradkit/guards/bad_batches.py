"""Keeping a step's batches, so that a bad one can be run again, saved, and found in the dataset."""

import copy
import io
import time
import uuid
from collections import Counter, OrderedDict, UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..core.batch_size import sample_count
from ..core.devices import generator_state
from ..core.nested import children_of, leaves
from ..core.sample import has_numbers, is_readable
from ..engine.collectives import value_of_rank
from ..engine.coordinator import status_of
from ..engine.framework import pl
from ..engine.incidents import Moment, log
from ..engine.kept_state import CannotRepeat, state_kept, stopped_at
from ..engine.run_directory import run_directory
from ..engine.step import StepRecord
from ..storage.outages import tolerate_outage
from ..storage.paths import join, write_atomically

BATCH_FORMAT = 1
MAX_SAVED_BATCHES = 5
MAX_BATCH_BYTES = 100 * 2**20
_LEAST_KEPT_BYTES = 2**20  # of an accumulation's earlier batches
_KEPT_SHARE = 0.02  # of the weights' size, if that is more
_MOST_SEARCHED = 20_000  # samples
_MOST_DRAWN = 10_000_000  # samples; a shuffle makes a list of them all
_SEARCH_SECONDS = 10.0
_MOST_PARTS = 10_000  # of a batch, whose objects may lead to the whole dataset


@dataclass
class KeptBatch:
    batch: Any
    batch_idx: int
    global_step: int
    host_state: Tensor
    device_state: Tensor | None


class KeptBatches:
    """References to the batches of the current step.

    Attributes:
        dropped: How many of an accumulation's earlier batches were let go, as they would raise the peak of memory.
    """

    def __init__(self) -> None:
        self.kept: list[KeptBatch] = []
        self.dropped = 0
        self._earlier_bytes = 0
        self._budget: float | None = None
        self._saved = 0
        self._name = uuid.uuid4().hex[:8]  # tells this fit's files from another's
        self._epoch_starts: list[list[tuple[torch.Generator, Tensor]]] = []

    def keep(self, trainer: pl.Trainer, batch: Any, batch_idx: int, at_any_size: bool) -> None:
        if self.kept:
            self._limit_earlier(trainer, at_any_size)
        if type(batch) in (dict, list):  # the step may pop its labels
            batch = batch.copy()
        elif type(batch) is OrderedDict or isinstance(batch, UserDict):
            batch = copy.copy(batch)
        random_states = torch.default_generator.get_state(), generator_state(trainer.strategy.root_device)
        self.kept.append(KeptBatch(batch, batch_idx, trainer.global_step, *random_states))

    def _limit_earlier(self, trainer: pl.Trainer, at_any_size: bool) -> None:
        if self._budget is None:
            weights = sum(p.numel() * p.itemsize for p in trainer.lightning_module.parameters() if is_readable(p))
            self._budget = max(_KEPT_SHARE * weights, MAX_BATCH_BYTES if at_any_size else _LEAST_KEPT_BYTES)
        size = _bytes_of(self.kept[-1].batch) + self.kept[-1].host_state.numel()
        if self._earlier_bytes + size <= self._budget:
            self._earlier_bytes += size
        else:
            self.kept.pop()
            self.dropped += 1

    def forget(self) -> None:
        self.kept = []
        self.dropped = 0
        self._earlier_bytes = 0

    def save(self, step: StepRecord, folder: bool | str, rank: int) -> str | None:
        """Have ``rank`` write its batches, and return the path. All ranks must call it."""
        if self._saved >= MAX_SAVED_BATCHES:
            return None
        self._saved += 1
        trainer = step.trainer
        moment = step.moment or Moment.now(trainer)
        if not isinstance(folder, str):
            folder = join(status_of(trainer).dirpath or value_of_rank(trainer, run_directory(trainer)), "bad_batches")
        path = join(folder, f"step{moment.step}_rank{rank}_{self._name}_{self._saved}.pt")
        written = trainer.global_rank == rank and self._write(path)
        return value_of_rank(trainer, path if written else None, rank)

    def _write(self, path: str) -> bool:
        batches = [kept.batch for kept in self.kept]
        with tolerate_outage("Saving the bad batch") as saving:
            content = io.BytesIO()
            if not self.dropped and _bytes_of(batches) <= MAX_BATCH_BYTES:
                # Copies, because a slice would take its whole dataset into the file.
                copies = apply_to_collection(batches, Tensor, _host_copy, allow_frozen=True)
                torch.save({"version": BATCH_FORMAT, "batches": copies}, content)
            if not 0 < content.tell() <= MAX_BATCH_BYTES:
                raise OSError(f"it is larger than the limit of {MAX_BATCH_BYTES // 2**20} MiB")
            write_atomically(path, content.getvalue())
        return not saving.failed

    def note_epoch_start(self, trainer: pl.Trainer) -> None:
        """The epoch's order will be drawn from these streams. The first one's may be drawn at the fit's start."""
        loader = trainer.train_dataloader
        own = [getattr(each, "generator", None) for each in (loader, _sampler_of(loader))]
        streams = [torch.default_generator, *(each for each in own if isinstance(each, torch.Generator))]
        self._epoch_starts = [[(stream, stream.get_state()) for stream in streams], *self._epoch_starts[:1]]

    def dataset_indices(self, trainer: pl.Trainer, kept: KeptBatch, rows: list[int]) -> list[int]:
        """Those of the rows, in the loader's dataset. Empty unless loading them again gives the same values.

        Nothing is noted while the run is healthy: the order is drawn again, or else a small dataset is searched.
        """
        loader: Any = trainer.train_dataloader
        is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if not is_indexed or loader.batch_sampler is None:
            return []
        size = sample_count(kept.batch)
        by_row = {name: values.cpu() for name, values in fields_of(kept.batch).items() if values.shape[:1] == (size,)}
        try:
            with state_kept(trainer, loader), stopped_at(time.monotonic() + _SEARCH_SECONDS):
                for indices in self._drawn_again(loader, kept.batch_idx):
                    if len(indices) == size and _is_batch_of(loader, indices, by_row):
                        return sorted({int(indices[row]) for row in rows})
                return _search_dataset(loader, by_row, rows)
        except Exception:  # noqa: BLE001 - a dataset is its author's code, and may load only in a worker
            log.debug("The samples of a bad batch could not be loaded again.", exc_info=True)
            return []

    def _drawn_again(self, loader: DataLoader, batch_idx: int) -> Iterator[list[Any]]:
        """The indices that the batch may have had. Only torch's own samplers are known to start again without harm."""
        samplers: list[Any] = [loader.batch_sampler, _sampler_of(loader)]
        is_torchs = all(type(each).__module__.startswith(("torch.", "builtins")) for each in samplers)
        if not is_torchs or len(loader.dataset) > _MOST_DRAWN:  # type: ignore[arg-type]
            return
        for streams in self._epoch_starts:
            for draws_workers_seed in (True, False):
                for stream, state in streams:
                    stream.set_state(state)
                if draws_workers_seed:  # as a new iterator does, before its sampler starts
                    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
                yield from islice(samplers[0], batch_idx, batch_idx + 1)


def fields_of(batch: Any) -> dict[str, Tensor]:
    """A batch's tensors and arrays, under names such as ``batch['image']``."""
    fields = {}
    for path, value in _leaves_of(batch):
        name = "batch" + "".join(f"[{key!r}]" for key in path)
        if isinstance(value, Tensor):
            fields[name] = value.detach()
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
            fields[name] = torch.tensor(value, device="cpu")
    return fields


def take_rows(batch: Any, rows: list[int]) -> Any:
    """A batch of these rows. Whatever does not have an entry for each sample is taken to hold for all rows."""
    size = sample_count(batch)

    def take(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return value[rows] if value.shape[:1] == (size,) else value
        if type(value) in (list, tuple) and value is not batch and len(value) == size:
            return type(value)(value[row] for row in rows)
        if isinstance(value, list | tuple):
            parts = [take(part) for part in value]
            return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
        twin = copy.copy(value) if _parts_of(value) is not None else value
        for key, part in _parts_of(value) or ():
            (twin if isinstance(twin, Mapping) else vars(twin))[key] = take(part)  # type: ignore[index]
        return twin

    try:
        return take(batch)
    except (TypeError, RecursionError) as error:
        raise CannotRepeat("its batch cannot be cut") from error


def _parts_of(value: Any) -> Any:
    """Also the attributes of a batch object. The iterator of a step that fetches for itself is no batch."""
    parts = children_of(value)
    is_opaque = isinstance(value, Tensor | Iterator | torch.nn.Module) or callable(value)
    return list(vars(value).items()) if parts is None and type(value).__dictoffset__ and not is_opaque else parts


def _leaves_of(batch: Any) -> Iterator[tuple[Any, Any]]:
    """Past the limit, every value is a leaf, so that objects which refer to each other end the walk."""
    visits = iter(range(_MOST_PARTS))
    walk = leaves(batch, children=lambda value: None if next(visits, None) is None else _parts_of(value))
    return islice(walk, _MOST_PARTS)


def _bytes_of(batch: Any) -> int:
    return sum(each.nbytes for _, each in _leaves_of(batch) if isinstance(each, np.ndarray) or has_numbers(each))


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", None)


def _is_same(loaded: Tensor | None, values: Tensor) -> bool:
    """The Trainer may have cast the batch."""
    if loaded is None or loaded.shape != values.shape:
        return False
    loaded = loaded.to("cpu", values.dtype)
    return bool(((loaded == values) | (loaded.isnan() & values.isnan())).all())


def _is_batch_of(loader: DataLoader, indices: list[Any], by_row: dict[str, Tensor]) -> bool:
    """Whether these samples gave the batch, in this order. Under random augmentation, the labels have to show it."""
    samples = [loader.dataset[index] for index in indices]
    loaded = fields_of(loader.collate_fn(samples))
    rolled = fields_of(loader.collate_fn(samples[-1:] + samples[:-1]))  # a collate function may sort its samples
    same = [
        v for name, v in by_row.items() if _is_same(loaded.get(name), v) and _is_same(rolled.get(name), v.roll(1, 0))
    ]
    return 0 < len(same) == len(by_row) or any(map(_is_telling, same))


def _is_telling(values: Tensor) -> bool:
    """Whether three rows differ from the most common one, so that a match is hardly chance."""
    counts = Counter(repr(row.flatten()[:64].tolist()) for row in values)
    return len(values) - max(counts.values()) >= 3


def _search_dataset(loader: DataLoader, by_row: dict[str, Tensor], rows: list[int]) -> list[int]:
    """Each row's one equal in the whole dataset."""
    size = len(loader.dataset)  # type: ignore[arg-type]
    matches: dict[int, list[int]] = {row: [] for row in rows}
    deadline = time.monotonic() + _SEARCH_SECONDS
    for index in range(size if by_row and size <= _MOST_SEARCHED else 0):
        if time.monotonic() > deadline:
            return []
        loaded = fields_of(loader.collate_fn([loader.dataset[index]]))
        for row, found in matches.items():
            if all(_is_same(loaded.get(name), values[row : row + 1]) for name, values in by_row.items()):
                found.append(index)
    is_known = all(len(found) == 1 for found in matches.values())
    return sorted({found[0] for found in matches.values()}) if is_known else []
