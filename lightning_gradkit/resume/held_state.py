"""State that training changes and ``state_dict`` leaves out: attributes, unsaved buffers, a Metric's sums.

All that the module, the data module and the user's callbacks hold is compared with what they held when training
began. What has changed goes into the checkpoint: its value if that is plain and small, and else its checksum.
A resume puts back all of an owner's values, or else names them and leaves them as Lightning does.
"""

import enum
import io
import math
import re
import sys
import time
import zlib
from abc import ABC
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ..core.names import short_list
from ..core.nested import Path
from ..core.reachable import Place, places, readable_path
from ..engine.framework import pl
from ..engine.pickling import is_ours
from ..storage.secrets import without_secrets
from .callbacks import foreign_callbacks, overrides
from .compat import unsaved_buffers
from .held_values import CONTAINERS, SCALARS, copy_out, first_leaves, mark, memory_of, put_back, shapes, stored_bytes
from .streams import GENERATORS, NOT_THE_USERS, is_users

_MAX_BYTES = 2**24  # of each rank's values in a checkpoint
_MODEL_ROOTS = ("module", "datamodule")
_VALUES = (*SCALARS, *CONTAINERS, Tensor, np.ndarray, np.generic, enum.Enum)
_NAME_OF_A_TIME = re.compile(r"time|clock|start|begin|since|last|prev|tic|^_?t\d?$")
_LONGEST_JOB_SECONDS = 7 * 24 * 3600
_OTHER_PACKAGES = {"lightning", "pytorch_lightning", "lightning_fabric", __name__.partition(".")[0], "deepspeed"}
_OTHER_PACKAGES |= {"wandb", "mlflow", "tensorboard", "tqdm", "rich", "matplotlib", "pandas"}
_OTHER_PACKAGES |= sys.stdlib_module_names - {"abc", "argparse", "builtins", "collections", "itertools", "types"}

# An attribute as ``HeldState.read`` stores it. Its "kind" is one of:
#   "value", "metric"     changed by training, and put back if the entry has a "value". A Metric is its own owner.
#   "flag", "object"      changed and not stored, so that the owner's values stay out too
#   "constant"            an array that training left alone, which is only compared
#   "iterator"            always named, as its position is unknown
Entry = dict[str, Any]


class _Elsewhere(ABC):  # noqa: B024 - only for isinstance
    """Objects that someone else restores, or that belong to this process."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        if issubclass(kind, (*NOT_THE_USERS, *GENERATORS, DataLoader, Dataset, Sampler, io.IOBase)):
            return True
        name = str(kind.__module__)
        if issubclass(kind, (nn.Module, Tensor, *CONTAINERS)):
            return issubclass(kind, nn.Module) and name.startswith("lightning_gradkit")
        return name.partition(".")[0] in _OTHER_PACKAGES or name.startswith(("torch.distributed", "torch._dynamo"))


class _Held(NamedTuple):
    place: Place
    value: Any
    marks: dict[Path, int]  # a checksum for each of its first leaves

    @property
    def checksum(self) -> int:
        size = len(self.value) if isinstance(self.value, CONTAINERS) else None
        return zlib.crc32(repr((size, self.marks)).encode())

    @property
    def is_setting(self) -> bool:
        """Larger arrays may be drawn without a seed."""
        return all(math.prod(shape) == 1 for shape in shapes(self.value))


class HeldState:
    """Made before a checkpoint is loaded, when the objects are as the script built them."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._clocks = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
        held = self._walk()
        self._built = {path: each.checksum for path, each in held.items()}
        self._settings: dict[str, int] = defaultdict(int)  # a checksum for each root
        for path, each in held.items():
            self._settings[_root_of(path)] ^= zlib.crc32(path.encode(), each.checksum) if each.is_setting else 0
        self._has_begun = False
        self._first: dict[str, int] = {}
        self._first_owners: set[int] = set()
        self._first_ids: dict[str, set[int]] = {}
        self._marks: dict[str, dict[Path, int]] = {}
        self._rewrites: Counter[str] = Counter()  # that were seen. A container with none has only grown.

    def begin(self) -> None:
        """After the start-up hooks, whose work a resumed run does again. Only the first call counts."""
        if self._has_begun:
            return
        self._has_begun = True
        for path, each in self.look().items():
            self._first[path] = each.checksum
            self._first_owners.add(id(each.place.owner))
            self._first_ids[path] = {id(each.value), *(id(leaf) for _, leaf in first_leaves(each.value))}

    def look(self) -> dict[str, _Held]:
        """Call it now and then, so that state can be told from logs and from what is set only once."""
        held = self._walk()
        for path, each in held.items():
            if any(each.marks.get(leaf) != old for leaf, old in self._marks.get(path, {}).items()):
                self._rewrites[path] += 1
        self._marks = {path: each.marks for path, each in held.items()}
        return held

    def read(self, has_new_transform: bool) -> dict[str, Entry]:
        """If the dataset's transform was replaced, no attribute is put back: one of them may record that change."""
        entries: dict[str, Entry] = {}
        for root in self._roots() if has_new_transform else ():
            entries[f".{root}.transform of the dataset"] = {"checksum": None, "kind": "object"}
        logs: tuple[str, ...] = ()
        room: float = _MAX_BYTES
        for path, held in self.look().items():
            kind = None if path.startswith(logs) else self._kind(path, held)
            if kind == "log":
                logs += (f"{path}.",)
            elif kind is not None:
                entries[path] = {
                    "checksum": held.checksum,
                    "kind": kind,
                    "shapes": shapes(held.value),
                    "rewrites": self._rewrites[path],
                    "built": self._built.get(path),
                    "settings": self._settings[_root_of(path)],
                }
            kept = self._first_ids.get(path, ())
            if kind in ("value", "metric") and (size := stored_bytes(path, held.value, kept)) <= room:
                entries[path].update(copy_out(held.value, kept))
                room -= size
        # A callback that only counts may be counting for this job alone, as one that stops it after N batches does.
        stateful = {*_MODEL_ROOTS, *(_root_of(path) for path, entry in entries.items() if entry.get("shapes"))}
        return {without_secrets(path): entry for path, entry in entries.items() if _root_of(path) in stateful}

    def write(self, entries: dict[str, Entry]) -> list[str]:
        """Put back what differs, and return what could not be."""
        held = self._walk()
        roots = self._roots()
        holders = {path.rpartition(".")[0]: place for path, place, _ in places(roots, (_Elsewhere,))}
        groups: dict[str, list[str]] = defaultdict(list)
        unlike = []
        for path, entry in entries.items():
            is_same = path in held and held[path].checksum == entry["checksum"]
            if entry["kind"] == "iterator":
                unlike.append(path)
            elif entry["kind"] == "constant" and not is_same:
                unlike += [path] if path in held and shapes(held[path].value) == entry["shapes"] else []
            elif not is_same and _root_of(path) in roots:
                groups[path.rpartition(".")[0] if entry["kind"] == "metric" else _root_of(path)].append(path)
        for paths in groups.values():
            targets: Any = {path: held[path].place if path in held else _new_place(path, holders) for path in paths}
            lost = [path for path in paths if not (targets[path] and self._fits(path, entries[path], held.get(path)))]
            # All or nothing: a count may say that the object beside it has been made, or that a cache is full.
            if lost:
                unlike += [path for path in dict.fromkeys([*lost, *paths]) if entries[path]["kind"] != "object"]
                continue
            for path in paths:
                put_back(targets[path], entries[path], self._trainer.strategy.root_device)
                self._rewrites[path] = max(entries[path].get("rewrites", 0), 1)
                self._marks.pop(path, None)
        if not unlike:
            return []
        return [
            f"{short_list(list(map(readable_path, unlike)))} could not be put back as in the stopped run, which "
            "matters if training reads that (save it in on_save_checkpoint, or seed what makes it)"
        ]

    def _fits(self, path: str, entry: Entry, live: _Held | None) -> bool:
        """Whether it was stored, and leaves this script's settings in force."""
        if "value" not in entry or "built" not in entry:
            return "value" in entry
        if entry["kind"] == "metric":  # it may have other classes or thresholds now
            return not entry["shapes"] or entry["built"] == self._built.get(path)
        if entry["settings"] == self._settings[_root_of(path)]:
            return True
        # What was set only once may derive from a setting that has changed. So may what this run has set already.
        is_set_anew = live is not None and live.is_setting and live.checksum != entry["built"]
        return entry["rewrites"] > 1 and not is_set_anew

    def paths_of(self, owners: Iterable[Any]) -> tuple[str, ...]:
        """How the paths of these objects' attributes begin."""
        wanted = set(map(id, owners))
        return tuple(f"{path}." for path, _, value in places(self._roots(), (_Elsewhere,)) if id(value) in wanted)

    def _roots(self) -> dict[str, Any]:
        """A callback with a ``state_dict`` has said what its state is."""
        trainer = self._trainer
        roots = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}  # type: ignore[attr-defined]
        for callback in foreign_callbacks(trainer):
            if not overrides(callback, "state_dict") and not isinstance(callback, pl.callbacks.Checkpoint):
                name = type(callback).__name__
                roots[name if name not in roots else f"{name}{len(roots)}"] = callback
        return roots

    def _walk(self) -> dict[str, _Held]:
        trainer = self._trainer
        module = trainer.lightning_module
        unsaved = unsaved_buffers(module)
        weights = [*module.parameters(), *(each for name, each in module.named_buffers() if name not in unsaved)]
        saved = {id(each) for each in (*weights, *trainer.optimizers)}
        saved_memory = set(map(memory_of, weights)) - {None}
        # These strategies keep their own books in the attributes of the user's layers.
        skips_layers = isinstance(trainer.strategy, (pl.strategies.FSDPStrategy, pl.strategies.DeepSpeedStrategy))
        held = {}
        for path, place, value in places(self._roots(), (_Elsewhere,)):
            if place.owner is None or id(value) in saved or id(place.owner) in saved or is_ours(type(value)):
                continue
            if isinstance(place.owner, nn.Module) and not _is_layers_own(place):
                if str(place.key).endswith("_hooks") and isinstance(value, dict) and any(map(is_users, value.values())):
                    held[path] = _Held(place, object(), {})  # it matters only whether they are there
                continue
            if skips_layers and "._modules." in path and not _is_metric(place.owner):
                continue
            if self._is_clock_reading(place.key, value):
                continue
            parts = list(first_leaves(value))
            # A copy cannot stand in for a file, a generator, or a view of the weights.
            is_view = any(id(leaf) in saved or memory_of(leaf) in saved_memory for _, leaf in parts)
            if is_view or (type(value) not in SCALARS and isinstance(value, _Elsewhere)):
                held[path] = _Held(place, object(), {(): mark(type(value).__name__)})
            else:
                held[path] = _Held(place, value, {at: mark(leaf) for at, leaf in parts})
        return held

    def _is_clock_reading(self, name: str, value: Any) -> bool:
        """It would mean nothing to another process, and a deadline would end that at once."""
        if type(value) is not float:
            return False
        if self._clocks[time.time] <= value <= time.time() + _LONGEST_JOB_SECONDS:
            return True
        is_in_range = any(start <= value <= clock() for clock, start in self._clocks.items())
        return is_in_range and bool(_NAME_OF_A_TIME.search(str(name)))

    def _kind(self, path: str, held: _Held) -> str | None:
        """None for what a checkpoint can leave out."""
        value = held.value
        has_arrays = bool(shapes(value))
        is_models = _root_of(path) in _MODEL_ROOTS
        if isinstance(value, Iterator):
            return "iterator" if is_models else None
        if not isinstance(value, _VALUES):  # also one from the sanity check, which a resumed run does not make
            is_new = held.checksum != self._built.get(path) and not _is_metric(held.place.owner)
            return "object" if is_new else None
        if held.checksum == self._first.get(path):
            return "constant" if has_arrays and is_models else None  # it may have been drawn without a seed
        if _is_metric(held.place.owner):
            return "metric"
        if isinstance(value, (dict, list, deque)) and getattr(value, "maxlen", None) is None:
            return "value" if self._rewrites[path] or _is_counted(held, has_arrays) else "log"
        is_new_objects = path not in self._first and id(held.place.owner) not in self._first_owners
        if is_new_objects and not has_arrays and not self._rewrites[path]:
            return None
        # A flag that has turned once may stand for an action that no checkpoint holds, so it is never put back.
        return "flag" if type(value) is bool and self._rewrites[path] < 2 else "value"


def only_metrics(entries: dict[str, Entry]) -> dict[str, Entry]:
    """For a run whose batches or ranks are not the stopped run's. Carried state may not fit it."""
    return {path: entry for path, entry in entries.items() if entry["kind"] == "metric"}


@cache
def _lightnings_attributes() -> frozenset[str]:
    return frozenset(vars(pl.LightningModule())) - {"_hparams"} | {"_compiled_call_impl"}


def _root_of(path: str) -> str:
    return path.split(".")[1]


def _is_layers_own(place: Place) -> bool:
    """Not torch's or Lightning's, nor a weight that pruning or a norm computes from ``weight_orig`` or ``weight_v``."""
    if place.key in _lightnings_attributes() or str(place.key).endswith("_hooks"):
        return False
    parameters = vars(place.owner).get("_parameters", {})
    return f"{place.key}_orig" not in parameters and f"{place.key}_v" not in parameters


def _is_metric(owner: Any) -> bool:
    return any(str(kind.__module__).startswith("torchmetrics") for kind in type(owner).__mro__)


def _is_counted(held: _Held, has_arrays: bool) -> bool:
    """A pool that is still filling, beside its size or position. The module's own lists of numbers are logs."""
    if isinstance(held.place.owner, pl.LightningModule) and not has_arrays:
        return False
    return any(type(each) is int and each == len(held.value) for each in held.place.holder.values())


def _new_place(path: str, neighbours: dict[str, Place]) -> Place | None:
    """For an attribute that a step has added."""
    parent, _, key = path.rpartition(".")
    neighbour = neighbours.get(parent)
    is_attribute = neighbour is not None and neighbour.holder is getattr(neighbour.owner, "__dict__", None)
    return neighbour._replace(key=key) if neighbour is not None and is_attribute else None
