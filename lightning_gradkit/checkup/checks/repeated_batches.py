"""Workers or ranks that yield the same data.

One batch over and over is full-batch training, or a placeholder. So it counts only if the data changes from round to
round, and within a round is the same for two workers or ranks.
"""

import hashlib
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ..check import Check, Find
from ..run import Run
from ..samples import is_plain, leaves, pick, to_numpy

_BATCHES = 12
_LEAST_ROUNDS = 3
_LEAST_ENTRIES = 4  # fewer are a counter for a module that makes its own data
_SAMPLE_SIZE = 4096


def _fingerprint(batch: Any) -> bytes | None:
    digest = hashlib.blake2b(digest_size=8)
    entries = 0
    for leaf in leaves(batch):
        if is_plain(leaf) and not leaf.is_complex() and leaf.numel():
            digest.update(to_numpy(pick(leaf, _SAMPLE_SIZE)).tobytes())
            entries += leaf.numel()
        elif isinstance(leaf, np.ndarray):
            digest.update(leaf.tobytes())
            entries += leaf.size
        elif isinstance(leaf, str):
            digest.update(leaf.encode(errors="replace"))
            entries += len(leaf)
        elif leaf is not None and not isinstance(leaf, int | float):
            return None  # what cannot be read may be just what differs
    return digest.digest() if entries >= _LEAST_ENTRIES else None


def _repeat(pairs: list[tuple[bytes | None, bytes | None]]) -> bool:
    equal = {first for first, second in pairs if first == second and first is not None}
    return len(equal) >= _LEAST_ROUNDS and all(first == second for first, second in pairs)


class RepeatedBatches(Check):
    name = "repeated_batches"
    shares = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._first: list[bytes | None] = []
        self._rounds: list[list[bytes | None]] = []  # the first two workers' batches

    def _loader(self) -> DataLoader | None:
        loaders = list(leaves(self.run.trainer.train_dataloader))
        return loaders[0] if len(loaders) == 1 and isinstance(loaders[0], DataLoader) else None

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        if (self.run.looks > 1 and self._first) or getattr(self.run.trainer, "overfit_batches", False):
            return
        if self.run.trainer.world_size > 1 and len(self._first) < _BATCHES:
            self._first.append(_fingerprint(batch))
        loader = self._loader()
        if loader is None or loader.num_workers < 2 or len(self._rounds) > _LEAST_ROUNDS + 1:
            return
        worker = batch_idx % loader.num_workers
        if worker == 0:
            self._rounds.append([_fingerprint(batch)])
        elif worker == 1 and self._rounds:
            self._rounds[-1].append(_fingerprint(batch))
            if _repeat([(turn[0], turn[1]) for turn in self._rounds if len(turn) > 1]):
                self.find(
                    [type(loader.dataset).__name__],
                    f"The loader's {loader.num_workers} workers yield the same batches from "
                    f"{type(loader.dataset).__name__}, so each is trained on {loader.num_workers} times in a row. "
                    "Split the data, or seed its generator, by torch.utils.data.get_worker_info().id.",
                )

    def share(self) -> Any:
        strategy = self.run.trainer.strategy
        # The ranks of one tensor-parallel group must get the same data, and have the same place here.
        place = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("rank")
        return (place, self._first) if self.run.steps <= 2 * _BATCHES else None

    def compare(self, shares: list[Any]) -> None:
        if shares[0] is None:
            return
        place, ours = shares[0]
        others = [(rank, share[1]) for rank, share in enumerate(shares) if share and share[0] != place]
        same = [rank for rank, theirs in others if _repeat(list(zip(ours, theirs, strict=False)))]
        if same:
            loader = self._loader()
            dataset = "the training data" if loader is None else type(loader.dataset).__name__
            self.conclude(
                [dataset],
                f"Ranks 0 and {same[0]} get the same batches from {dataset}, so the extra ranks add nothing. Split "
                "the data by trainer.global_rank, or let Lightning add its DistributedSampler.",
            )
