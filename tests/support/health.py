"""A model whose losses and gradients a test dictates, and a clock that it moves by hand."""

import time

import lightning.pytorch as pl
import torch


class Scripted(pl.LightningModule):
    """A batch's loss is the mean of its ``loss`` entry, and its gradient the mean of ``slope``."""

    def __init__(self, on_step=None, on_validation=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.on_step, self.on_validation = on_step, on_validation

    def loss(self, batch):
        return batch["loss"].mean() + (self.weight - self.weight.detach()) * batch["slope"].mean()

    def training_step(self, batch):
        if self.on_step:
            self.on_step(self)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if self.on_validation:
            self.on_validation(self)
        return batch["loss"].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batch(loss=1.0, size=2, slope=1.0, **more):
    return {"loss": torch.full((size,), float(loss)), "slope": torch.full((size,), float(slope)), **more}


def loader(batches):
    return torch.utils.data.DataLoader(list(batches), batch_size=None)


def losses(*values):
    return loader(map(batch, values))


def kind_of(batch):
    return batch["kind"]


class Clock:
    """Stands in for the ``time`` module of the monitors' stopwatch, so that durations are exact."""

    def __init__(self):
        self.now = time.perf_counter() // 1

    def perf_counter(self):
        return self.now

    def taking(self, seconds):
        def advance(*_, **__):
            self.now += seconds

        return advance


class SlowLoader:
    """Takes ``waits[i]`` seconds of the clock for batch i, and ``start`` seconds for an iterator."""

    def __init__(self, clock, waits, size=2, start=0):
        self.clock, self.waits, self.size, self.start = clock, waits, size, start

    def __len__(self):
        return len(self.waits)

    def __iter__(self):
        self.clock.now += self.start
        return map(self._load, self.waits)

    def _load(self, wait):
        self.clock.now += wait
        return batch(size=self.size)
