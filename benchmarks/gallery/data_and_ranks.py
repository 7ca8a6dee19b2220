"""Cases for repeated_batches and replica_drift. Those with two ranks run under DDP."""

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from .base import BATCH, CLASSES, FEATURES, Classifier, Manual, bug, look_alike

_STEPS = 16


def _draw(generator):
    x = torch.from_numpy(generator.standard_normal((BATCH, FEATURES), np.float32))
    return x, x[:, :CLASSES].argmax(1)


class Stream(IterableDataset):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        generator = np.random.default_rng(self.seed())
        return (_draw(generator) for _ in range(_STEPS))


class Drawn(Dataset):
    """Each worker gets a copy of the generator."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return _STEPS

    def __getitem__(self, index):
        return _draw(self.generator)


class Short(Classifier):
    options = {"max_epochs": 1}


@bug("repeated_batches")
class StreamNotSplitByWorker(Short):
    def training_data(self):
        return DataLoader(Stream(int), None, num_workers=2)


@bug("repeated_batches")
class GeneratorCopiedToWorkers(Short):
    def training_data(self):
        return DataLoader(Drawn(), None, num_workers=2)


@bug("repeated_batches")
class StreamNotSplitByRank(Short):
    ranks = 2

    def training_data(self):
        return DataLoader(Stream(int), None)


def _worker():
    return get_worker_info().id


@look_alike("repeated_batches")
class StreamSplitByWorker(Short):
    def training_data(self):
        return DataLoader(Stream(_worker), None, num_workers=2)


@look_alike("repeated_batches")
class OneBatchOverAndOver(Short):
    def training_data(self):
        return DataLoader([self.examples(BATCH)] * _STEPS, None, num_workers=2)


@look_alike("repeated_batches")
class StreamSplitByRank(StreamNotSplitByRank):
    def training_data(self):
        return DataLoader(Stream(torch.distributed.get_rank), None)


class WithBackbone(Classifier):
    options = {"max_epochs": 2}
    ranks = 2

    def __init__(self):
        super().__init__()
        self.backbone = self.body
        self.body = nn.Identity()

    def forward(self, x):
        return self.head(self.backbone(x))

    def configure_optimizers(self):
        return self.optimizer([p for p in self.parameters() if p.requires_grad])


@bug("replica_drift")
class ThawedUnderDDP(WithBackbone):
    def extra_callbacks(self):
        return [pl.callbacks.BackboneFinetuning(1)]


@bug("replica_drift")
class RateDependsOnTheRank(WithBackbone):
    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] = self.lr * (1 + self.current_epoch * self.global_rank)


@bug("replica_drift")
class WeightsEditedOnRankZero(WithBackbone):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.is_global_zero:
            self.head.weight.data.mul_(0.999)


@look_alike("replica_drift")
class BatchNormStatisticsDiffer(WithBackbone):
    def __init__(self):
        super().__init__()
        self.backbone.append(nn.BatchNorm1d(self.head.in_features))


@look_alike("replica_drift")
class ManualOptimizationUnderDDP(Manual):
    options = {"max_epochs": 1}
    ranks = 2
