"""Validation on the wrong data, batches in the order of their labels, and a dataset that reading changes."""

from collections import Counter
from collections.abc import Sized
from itertools import islice
from typing import Any

import numpy as np
from lightning_utilities import is_overridden
from torch import Tensor, nn
from torch.utils import data

from ...core.nested import Path, leaves
from ...core.reachable import places, readable_path
from ...core.sample import has_numbers
from ...engine.framework import pl
from ..check import Check
from ..inspection import (
    BINARY_LOSSES,
    CLASS_LOSSES,
    Samples,
    arrays_of,
    dataset_name,
    entries_of,
    fields_of,
    is_layer,
    only_loader,
    rms,
    sample,
    unchanged,
)
from ..tracer import Call

_MOST_BATCHES = 64
_ROW_ENTRIES = 256
_LEAST_SHARED = 8
_FAR_OFF = 20
_DRAWS = ("rand", "rand_like", "randn", "randn_like", "normal", "randint")
_MOST_ARRAYS = 32
_FIRST_ITEMS = 8


def _row_hashes(batch: Any) -> list[int]:
    """Of all of each sample's fields, as one image may come with another question. Two numbers tell too little."""
    tensors = [tensor for tensor in arrays_of(batch) if not tensor.is_complex()]
    count = len(max(tensors, key=Tensor.numel)) if tensors else 0
    tensors = [tensor for tensor in tensors if len(tensor) == count]
    columns = []
    for tensor in tensors if sum(map(Tensor.numel, tensors)) > 2 * count else ():
        while tensor.numel() > _ROW_ENTRIES * count:
            axis = 1 + int(np.argmax(tensor.shape[1:]))
            tensor = tensor[(*[slice(None)] * axis, slice(None, None, 2))]
        rows = tensor.detach()[:_ROW_ENTRIES].cpu().double().numpy()
        columns.append([row.tobytes().rstrip(b"\0") for row in rows])  # however long the batch's padding is
    return list(map(hash, zip(*columns, strict=True)))


def _source(loader: data.DataLoader | None) -> tuple[Any, np.ndarray]:
    """The dataset behind a loader and its subsets, and the indices that are read, as far as the sampler shows them."""
    whole = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.SubsetRandomSampler)
    if loader is None or not loader.batch_size or type(loader.sampler) not in whole:
        return None, np.arange(0)
    dataset: Any = loader.dataset
    indices = np.asarray(getattr(loader.sampler, "indices", range(min(len(dataset), 2**16))), int)
    while type(dataset) is data.Subset:
        dataset, indices = dataset.dataset, np.asarray(dataset.indices, int)[indices]
    return dataset, indices


class ValidationData(Check):
    """Validation rows that the model trains on, or inputs on another scale."""

    name = "validation_data"
    doubt: str | None = "no validation ran"
    traces = ("training", "validation")
    calls = ("unfold",)

    def begin_fit(self) -> None:
        self.applies = self.run.is_preflight  # or once a validation runs
        self._trained: Counter[int] = Counter()
        self._trained_batches = 0
        self._epochs = 0
        self._validated: set[int] = set()
        self._validated_batches = 0
        self._first_batches: list[Samples] = []  # of the first two validations
        self._inputs: dict[tuple[int, str | None, bool], list[np.ndarray]] = {}  # by layer, and whether in training
        self._takes_whole_rows = True

    def begin_epoch(self) -> None:
        self._epochs += 1

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        if self._epochs <= 1 and self._trained_batches < _MOST_BATCHES and self.run.trainer.enable_validation:
            self._trained.update(_row_hashes(batch))
            self._trained_batches += 1

    def before_validation_batch(self, batch: Any, batch_idx: int, loader_index: int) -> None:
        self.applies, self.doubt = True, None
        if self._validated_batches < _MOST_BATCHES:
            self._validated_batches += 1
            self._validated.update(_row_hashes(batch))
        if batch_idx == loader_index == 0 and len(self._first_batches) < 2:
            self._first_batches.append(sample(fields_of(batch)))

    def begin_trace(self, batch: Any) -> None:
        self._awaits_first_layer = self.run.trainer.enable_validation
        self._row_counts = {len(tensor) for tensor in arrays_of(batch)}

    def on_call(self, call: Call) -> None:
        self._takes_whole_rows &= not self._awaits_first_layer

    def on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        run = self.run
        if not (self._awaits_first_layer and is_layer(module)):
            return
        self._awaits_first_layer = False
        if has_numbers(first_input) and first_input.ndim > 1 and len(first_input) > 1:
            self._takes_whole_rows &= not self._row_counts.isdisjoint(first_input.shape[:2])
        may_be_noised = run.tracer.has_called(*_DRAWS)
        if has_numbers(first_input) and first_input.is_floating_point() and not may_be_noised:
            seen = self._inputs.setdefault((id(module), run.name_of(module), run.trainer.training), [])
            seen.append(entries_of(first_input))

    def review(self, is_last: bool) -> None:
        trainer = self.run.trainer
        loader = only_loader(trainer.val_dataloaders)  # of several, one may be the training set on purpose
        if self.doubt or getattr(trainer, "overfit_batches", False):
            return
        # The step itself may make the split: by masks over one whole graph, or by cutting windows from each series.
        is_split_by_loaders = self._takes_whole_rows and trainer.num_training_batches > 1
        if loader is not None and self._trained and is_split_by_loaders and (details := self._overlap(loader)):
            cure = "Check which dataset each loader is given, and split the data before you make the loaders."
            self.conclude([dataset_name(loader)], "The model is validated on its training data", cure, details)
        for (layer, name, is_training), seen in self._inputs.items():
            if not is_training and (trained := self._inputs.get((layer, name, True))) and _are_far_apart(trained, seen):
                ours, theirs = (f"{min(map(min, each)):.3g} to {max(map(max, each)):.3g}" for each in (trained, seen))
                self.conclude(
                    [name or "the first layer"],
                    "The inputs are on another scale in validation",
                    "Scale and normalize both in the same way.",
                    f"{{names}} gets {ours} in training, and {theirs} in validation.",
                )
        self.is_done |= len(self._first_batches) > 1 and not self.run.is_looking

    def _overlap(self, loader: data.DataLoader) -> str | None:
        trainer = self.run.trainer
        shared = len(self._validated & self._trained.keys())
        # Where few rows are possible, training rows meet each other as often as they meet those of the validation.
        by_chance = sum(count for count in self._trained.values() if count > 1) / self._trained.total()
        seen = min(1, max(0.1, self._trained_batches / trainer.num_training_batches))
        if shared >= _LEAST_SHARED and shared / len(self._validated) > 4 * by_chance + 0.1 * seen:
            return f"Of {len(self._validated)} validation samples, {shared} were in the first training batches."
        if len(self._first_batches) != 2:
            return None
        # Augmentation changes the rows. But a dataset that gives the same labels twice does not make its data up.
        first, second = self._first_batches
        self._first_batches.append({})
        is_fixed = any(np.ptp(first[path]) for path in unchanged(first, second))
        (ours, trained), (theirs, validated) = _source(only_loader(trainer.train_dataloader)), _source(loader)
        both = np.isin(validated, trained).sum() if is_fixed and ours is theirs else 0
        is_shared = both > max(_LEAST_SHARED, len(validated) / 10)
        return "Both loaders read the same items of one dataset." if is_shared else None


def _are_far_apart(trained: list[np.ndarray], validated: list[np.ndarray]) -> bool:
    """Further than a real shift goes: as bytes are from fractions, or fractions from standardized values."""
    for ours, theirs in ((trained, validated), (validated, trained)):
        fractions, others = np.concatenate(ours), np.concatenate(theirs)
        spans_unit = 0 <= fractions.min() < 0.1 and 0.9 < fractions.max() <= 1 and len(fractions) >= _ROW_ENTRIES
        if min(map(rms, ours)) > _FAR_OFF * max(map(rms, theirs)) > 0 or (spans_unit and (others < -0.5).mean() > 0.15):
            return True
    return False


class DataOrder(Check):
    """Labels that agree within batches far more than between them."""

    name = "data_order"
    needs = "trace"
    least_steps = 8
    calls = (*CLASS_LOSSES, *BINARY_LOSSES)
    applies = False

    def begin_fit(self) -> None:
        self._columns: dict[Path, list[np.ndarray]] = {}
        self._labels: Path | None = None
        self._classes = 0

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        fields = {path: each for path, each in fields_of(batch).items() if self._labels in (None, path)}
        columns = {path: each for path, each in fields.items() if each.ndim and each.numel() == len(each) >= 4}
        for path, values in sample(columns).items():
            self._columns.setdefault(path, []).append(values)

    def on_call(self, call: Call) -> None:
        path = self.run.fields.of(call.target)
        if self._labels is None and path in self._columns and not (self._columns[path][-1] % 1).any():
            self._labels = path
            self._classes = 2 if call.name in BINARY_LOSSES else call.input.shape[-1]
            self.applies = True

    def review(self, is_last: bool) -> None:
        if self.run.age < self.least_steps:
            return
        loader = only_loader(self.run.trainer.train_dataloader)
        if self._labels is None or type(getattr(loader, "batch_sampler", None)) not in (data.BatchSampler, type(None)):
            self.is_done = True  # a batch sampler of the user's groups the classes on purpose
            return
        batches = self._columns[self._labels]
        counts = [np.unique(labels, return_counts=True)[1] for labels in batches]
        within = sum(each @ (each - 1) for each in counts) / sum(len(each) * (len(each) - 1) for each in batches)
        totals = np.unique(np.concatenate(batches), return_counts=True)[1]
        overall = totals @ totals / totals.sum() ** 2
        first = np.concatenate(batches[:4])
        is_sorted = len(set(first)) > 2 and bool((np.diff(first) >= 0).all())
        is_grouped = totals.sum() - totals.max() >= 16 and within - overall > 0.6 * (1 - overall)
        is_one_class = len(totals) == 1 and self._classes > 2 and len(batches) >= 48
        self.doubt = "nearly all labels so far are the same" if overall > 0.95 else None
        self.is_done = not self.run.is_looking or bool(within < min(0.5, 1.2 * overall))
        if is_sorted or is_grouped or is_one_class:
            self.conclude(
                [dataset_name(loader)],
                "The batches come in the order of their labels",
                "Pass shuffle=True, or shuffle a stream's files and enlarge its buffer.",
                f"Two samples of a batch have the same label in {within:.0%} of the cases.",
            )


def _stored_values(dataset: Any) -> Samples:
    """Some entries of a dataset's arrays and records, among them those of its first items, by name and id."""
    found: Samples = {}
    for path, _, value in places({"dataset": dataset}, (nn.Module, pl.Trainer), max_items=_MOST_ARRAYS):
        name = readable_path(path), id(value)
        is_array = (has_numbers(value) or type(value) is np.ndarray) and value.ndim
        if type(value) is list and len(value) > _MOST_ARRAYS:
            items = [*value[:_FIRST_ITEMS], *value[_FIRST_ITEMS :: len(value) // _MOST_ARRAYS]]
            held = dict(islice(leaves(items, max_items=2 * _MOST_ARRAYS + _FIRST_ITEMS), 1024))
            others = [entries_of(leaf, 32) for leaf in held.values() if not isinstance(leaf, Tensor)]
            found[name] = np.concatenate([*sample(held, 32).values(), *others, []])
        elif is_array and 4 * len(value) >= len(dataset) and not _is_order(value):  # a shorter one is for scratch
            found[name] = np.concatenate([entries_of(value[:_FIRST_ITEMS], 1024), entries_of(value, 2048)])
        if len(found) >= _MOST_ARRAYS:
            break
    return found


def _is_order(values: Any) -> bool:
    """Some datasets shuffle a list of their indices as they are read."""
    first = entries_of(values[:64], 64) if values.ndim == 1 else np.zeros(2)
    return len(set(first)) == len(first) and not (first % 1).any()


class DataOverwritten(Check):
    """What a dataset stores changes in one epoch, and again in the next. A cache changes once, or from a filler."""

    name = "data_overwritten"
    doubt: str | None = "it takes a whole epoch, or two"

    def begin_fit(self) -> None:
        self._dataset: Any = None
        self._before: Samples = {}
        self._before_step: Samples = {}
        self._changes: list[Samples] = []  # of each epoch, which entries changed

    def begin_epoch(self) -> None:
        loader = only_loader(self.run.trainer.train_dataloader)
        if loader is None or isinstance(loader.dataset, data.IterableDataset) or not isinstance(loader.dataset, Sized):
            self.applies, self.is_done = False, True
        elif self.run.is_preflight:
            self._read_twice(loader.dataset)
        elif loader.num_workers:  # they read copies, which last for one epoch unless they are persistent
            self.applies, self.is_done = loader.persistent_workers, True
            self.doubt = "the loader's workers read copies of the data, which only preflight can try"
        else:
            self._dataset = loader.dataset
            self._before = _stored_values(self._dataset)

    def _read_twice(self, dataset: Any) -> None:
        while type(dataset) is data.Subset:
            dataset = dataset.dataset
        self._dataset = dataset
        for _ in range(2):
            self._before = _stored_values(dataset)
            try:
                for index in range(min(_FIRST_ITEMS, len(dataset))):
                    dataset[index]
            except (TypeError, LookupError, AttributeError):  # its sampler or its workers make it usable
                self.doubt, self.is_done = "its items cannot be read by number", True
                return
            self.before_last_batch()

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        is_early = self._before and self.run.steps < 4
        if is_early and getattr(self.run.trainer.train_dataloader, "batch_size", None):  # the step gets a copy
            self._before_step = _stored_values(self._dataset)

    def after_batch(self) -> None:
        """What the step itself writes, as into a replay buffer, is written on purpose."""
        if self._before_step and self._changed(self._before_step):
            self.applies, self.is_done = False, True
        self._before_step = {}

    def _changed(self, before: Samples) -> Samples:
        now = _stored_values(self._dataset)
        pairs = {name: (old, now[name]) for name, old in before.items() if np.shape(now.get(name, 0)) == old.shape}
        changes = {name: (old != new) & ~np.isnan(old) for name, (old, new) in pairs.items()}
        return {name: where for name, where in changes.items() if where.any()}

    def before_last_batch(self) -> None:
        """The reading is over, and the hooks that may renew the data at an epoch's end are still to come."""
        changes = self._changed(self._before)
        self._changes.append({name: where for name, where in changes.items() if np.ptp(self._before[name][where]) > 0})
        if len(self._changes) == 1 and self._changes[0]:
            return
        self.doubt, self.is_done = None, True
        trainer = self.run.trainer
        reads_all = self.run.is_preflight or (trainer.limit_train_batches == 1.0 and trainer.world_size == 1)
        names = []
        for key, second in self._changes[-1].items():
            first = self._changes[0].get(key, np.zeros(0))
            is_as_much = reads_all and second.sum() > first.sum() / 2
            if first.shape == second.shape and (is_as_much or (first & second).any()):
                names.append(key[0])
        has_hook = is_overridden("on_train_batch_end", self.run.module, pl.LightningModule)
        if names and has_hook and not self.run.is_preflight:
            self.doubt = "the data changes, perhaps in on_train_batch_end, which only preflight can rule out"
            return
        cure = "Copy each item in __getitem__ before it is normalized, augmented or masked in place."
        self.find(names, "Reading the data changes {names}", cure, "The changes add up from epoch to epoch.")
