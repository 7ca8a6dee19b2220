"""Workers and ranks that should differ and do not, and replicas that should not and do."""

import hashlib
import math
import multiprocessing
import pickle
import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...core.compat import is_dtensor
from ...core.names import matches, without_wrappers
from ...core.nested import leaves
from ...core.sample import has_numbers
from ...engine.compat import runs_local_sgd
from ...engine.coordinator import members_of
from ...engine.framework import pl
from ...engine.gradient_callback import GradientCallback
from ..check import Check
from ..inspection import SAMPLE_SIZE, dataset_name, entries_of, generators_in, only_loader, sample

_BATCHES = 12
_LEAST_ROUNDS = 3
_LEAST_ENTRIES = 4  # fewer are a counter for a module that makes its own data
_TOLERANCE = 1e-6  # of the sample's norm: different devices may round an update differently


def _fingerprint(batch: Any) -> bytes | None:
    digest = hashlib.blake2b(digest_size=8)
    entries = 0
    for _, leaf in leaves(batch):
        if has_numbers(leaf) or isinstance(leaf, np.ndarray | str):
            values = entries_of(leaf, 8 * SAMPLE_SIZE) if has_numbers(leaf) else np.array(leaf)
            digest.update(values.tobytes())
            entries += len(leaf) if isinstance(leaf, str) else values.size
        elif not (leaf is None or isinstance(leaf, int | float | torch.Tensor)):
            return None  # what cannot be read may be just what differs
    return digest.digest() if entries >= _LEAST_ENTRIES else None


def _repeat(ours: list[bytes | None], theirs: list[bytes | None]) -> bool:
    """One batch over and over is full-batch training, so the data must change from round to round."""
    rounds = min(len(ours), len(theirs))
    return ours[:rounds] == theirs[:rounds] and len(set(ours[:rounds]) - {None}) >= _LEAST_ROUNDS


def _generator_states(item: Any) -> dict[str, bytes]:
    """As a worker's ``collate_fn``, it runs just after an item was read."""
    states = {"numpy.random": np.random.get_state(), "random": random.getstate()}
    own = generators_in({"dataset": getattr(get_worker_info(), "dataset", None)})
    for name, each in {"torch": torch.default_generator, **own}.items():
        states[name] = each.get_state().numpy() if isinstance(each, torch.Generator) else each
    return {name: hashlib.blake2b(pickle.dumps(state)).digest() for name, state in states.items()}


class RepeatedBatches(Check):
    """Workers or ranks that yield the same batches, or workers that draw the same random numbers."""

    name = "repeated_batches"
    shares = True
    least_steps = 4

    def begin_fit(self) -> None:
        self._first: list[bytes | None] = []
        self._by_worker: tuple[list[bytes | None], ...] = [], []
        self._has_tried_workers = False

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        trainer = self.run.trainer
        if (self.run.looks > 1 and self._first) or getattr(trainer, "overfit_batches", False):
            return
        if trainer.world_size > 1 and len(self._first) < _BATCHES:
            self._first.append(_fingerprint(batch))
        workers = getattr(loader := only_loader(trainer.train_dataloader), "num_workers", 0)
        self.applies = workers > 1 or trainer.world_size > 1
        self.is_done = not self.applies
        if loader is not None and workers > 1 and batch_idx % workers < 2 and len(self._by_worker[1]) <= _LEAST_ROUNDS:
            if batch_idx % workers == 0:
                del self._by_worker[0][len(self._by_worker[1]) :]  # an epoch has ended inside a round
            self._by_worker[batch_idx % workers].append(_fingerprint(batch))
            if _repeat(*self._by_worker):
                self._has_tried_workers = True
                self.find(
                    [dataset_name(loader)],
                    "The loader's workers yield the same batches from {names}",
                    "Split the data, or seed its generator, by torch.utils.data.get_worker_info().id.",
                    f"Each is trained on {workers} times in a row.",
                )

    def review(self, is_last: bool) -> None:
        loader = only_loader(self.run.trainer.train_dataloader)
        if self._has_tried_workers or loader is None or not (is_last or self.run.steps >= _BATCHES):
            return
        self._has_tried_workers = True
        if loader.num_workers < 2 or isinstance(loader.dataset, IterableDataset):
            return
        seeder = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
        has_own_seeds = generators_in(loader.dataset) or not (seeder is None or "lightning" in str(seeder.__module__))
        forks = (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork"
        if self.run.is_preflight or (has_own_seeds and forks):
            self._try_workers(loader)

    def _try_workers(self, loader: DataLoader) -> None:
        """Two further workers each read the first item twice. What that does to their copies of the dataset is lost."""
        settings = {name: getattr(loader, name) for name in ("dataset", "worker_init_fn", "multiprocessing_context")}
        settings |= {"sampler": [0] * 4, "num_workers": 2, "generator": torch.Generator(), "timeout": 60}
        try:
            first, others_first, second, _ = DataLoader(batch_size=None, collate_fn=_generator_states, **settings)
        except (TypeError, LookupError, RuntimeError):
            self.doubt = "the dataset's first item could not be read"
            return
        self.find(
            [name for name, state in first.items() if others_first.get(name) == state != second.get(name, state)],
            "The loader's workers draw the same random numbers from {names}",
            "Seed it in worker_init_fn from torch.utils.data.get_worker_info().seed, or draw from torch.",
            "So each augmentation is repeated by every worker.",
        )

    def share(self) -> Any:
        # The ranks of one tensor-parallel group must get the same data, and have the same place here.
        place = (getattr(self.run.trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("rank")
        return (place, self._first) if self.run.steps <= 2 * _BATCHES else None

    def compare(self, shares: list[Any]) -> None:
        ours = shares[0]
        others = {rank: share[1] for rank, share in enumerate(shares) if ours and share and share[0] != ours[0]}
        if same := [rank for rank, theirs in others.items() if _repeat(self._first, theirs)]:
            self.conclude(
                [dataset_name(only_loader(self.run.trainer.train_dataloader))],
                f"Ranks 0 and {same[0]} get the same batches from {{names}}",
                "Split the data by trainer.global_rank, or let Lightning add its DistributedSampler.",
            )


def _piece(parameter: Any) -> tuple[int, ...] | None:
    """Which piece of a DTensor this rank holds. None if no other rank holds the same."""
    places = list(zip(parameter.device_mesh.get_coordinate(), parameter.placements, strict=True))
    own = [place for place, placement in places if not placement.is_replicate()]
    return (*own, int(parameter.device_mesh.mesh.min())) if len(own) < len(places) else None


class ReplicaDrift(Check):
    """Replicas whose weights differ."""

    name = "replica_drift"
    shares = True

    def begin_fit(self) -> None:
        trainer = self.run.trainer
        self._is_ddp = isinstance(trainer.strategy, pl.strategies.DDPStrategy)
        self._is_ddp &= not isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy)
        self._rank_local = list(map(without_wrappers, getattr(trainer.strategy.model, "parameters_to_ignore", ())))
        self._rank_local += [name for member in members_of(trainer, GradientCallback) for name in member.rank_local]
        self.applies = trainer.world_size > 1

    def share(self) -> dict[tuple[str, Any], tuple[float, float]]:
        """The sum and norm of a sample of each trained parameter. Its size, and so its entries, vary by step."""
        shared = {}
        for name, parameter in () if runs_local_sgd(self.run.trainer) else self.run.trainable().items():
            piece = _piece(parameter) if is_dtensor(parameter) else () if self._is_ddp else None
            if piece is not None and not matches(name, self._rank_local):
                shared[name, piece] = parameter
        samples = sample(shared, SAMPLE_SIZE + self.run.steps % 251)
        return {key: (float(values.sum()), math.sqrt(values @ values)) for key, values in samples.items()}

    def compare(self, shares: list[Any]) -> None:
        first: dict[tuple[str, Any], tuple[float, float]] = {}
        drifted = {}
        for key, (total, norm) in (entry for share in shares for entry in (share or {}).items()):
            first_total, first_norm = first.setdefault(key, (total, norm))
            if max(abs(total - first_total), abs(norm - first_norm)) > _TOLERANCE * norm:
                drifted[key[0]] = True
        headline = "The replicas of {names} have drifted apart"
        if thawed := [name for name in drifted if name in self.run.frozen_at_first and self._is_ddp]:
            details = "DDP never averages the gradients of parameters that were frozen when it wrapped the model."
            cure = "Freeze them later, in on_fit_start, with find_unused_parameters=True."
            self.find(thawed, headline, cure, details)
        elif drifted:  # one cause spreads to all weights, so one finding is enough
            cure = "Make every change to weights, gradients and learning rates the same on all ranks."
            self.conclude(drifted, headline, cure, "Each rank trains a model of its own, and only rank 0's is saved.")
