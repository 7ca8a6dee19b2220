import json
import math
import os
import random
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.amp import GradScaler

import lightning_gradkit as gk
from lightning_gradkit.monitors import spikes
from tests.support.health import loader
from tests.support.ranks import on_ranks
from tests.support.trainers import make_trainer


class TwoLayers(pl.LightningModule):
    """A batch gives the loss, and the gradient of each layer."""

    def __init__(self):
        super().__init__()
        self.large = torch.nn.Parameter(torch.zeros(()))
        self.small = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        loss, large, small = batch
        return loss + (self.large - self.large.detach()) * large + (self.small - self.small.detach()) * small

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batches(count, odd):
    noise = random.Random(0)
    usual = [[size * noise.lognormvariate(0, 0.1) for size in (2, 1, 0.01)] for _ in range(count)]
    return loader(torch.tensor(odd.get(index, each)) for index, each in enumerate(usual))


def fit(data, *more, model=None, ckpt_path=None, **options):
    callbacks = gk.GradMonitor(), gk.LossMonitor(), gk.RunRecorder("out")
    make_trainer(*callbacks, *more, **options).fit(model or TwoLayers(), data, ckpt_path=ckpt_path)


def recorded(*fields):
    lines = [json.loads(line) for file in sorted(Path("out").rglob("*.jsonl")) for line in file.open()]
    return [tuple(line[field] for field in fields) for line in lines if line["type"] == "spike"]


@pytest.mark.parametrize("interval", [7, 1000])
def test_each_spike_has_its_own_step_numbers_and_layer(interval, either_path, monkeypatch):
    monkeypatch.setattr(spikes, "_MOST_UNREAD", 70)
    odd = {
        9: [90.0, 1.0, 0.0],
        30: [2.0, 12.0, 5.0],
        31: [3.0, 16.0, 0.0],
        75: [9.0, 2.0, 0.0],
        79: [2.0, math.inf, 0.0],
    }
    fit(batches(80, odd), log_every_n_steps=interval)
    assert recorded("step", "batch_idx", "loss", "layer") == [
        (9, 9, 90, "large"),
        (30, 30, 2, "small"),
        (31, 31, 3, "large"),
        (75, 75, 9, "large"),
    ]
    assert [norm for (norm,) in recorded("grad_norm")] == pytest.approx([1, 13, 16, 2])


def test_an_accumulated_spike_names_its_worst_batch():
    odd = {30: [2.0, 1.0, 0.0], 31: [8.0, 28.0, 0.0], 32: [2.0, 1.0, 0.0]}
    fit(batches(36, odd), gk.GradClip(0.5), accumulate_grad_batches=3, log_every_n_steps=50)
    assert recorded("step", "batch_idx", "loss", "grad_norm") == [pytest.approx((10, 31, 4, 10))]


@pytest.mark.parametrize("interval", [3, 1000])
def test_batches_that_accumulate_by_hand_belong_to_their_step(interval):
    class ByHand(TwoLayers):
        def training_step(self, batch, batch_idx):
            self.manual_backward(loss := super().training_step(batch) / 2)
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
            return 2 * loss.detach()

    (model := ByHand()).automatic_optimization = False
    fit(batches(24, {20: [8.0, 29.0, 0.0], 21: [2.0, 1.0, 0.0]}), model=model, log_every_n_steps=interval)
    assert recorded("step", "batch_idx", "loss", "grad_norm") == [(21, 20, 5, 15)]


def test_a_spike_whose_gradient_overflows_is_listed_by_its_loss():
    fit(batches(32, {30: [50.0, 1e35, 0.0]}), plugins=[gk.SyncedMixedPrecision("16-mixed", "cpu", GradScaler("cpu"))])
    assert recorded("step", "loss", "layer") == [(30, 50, None)]


def test_a_new_level_soon_becomes_the_usual_one():
    fit(batches(110, {index: [2.0, 30.0, 0.01] for index in range(16, 110)}), log_every_n_steps=50)
    assert 0 < len(recorded("step")) <= 16


def test_a_checkpoint_keeps_the_spikes_before_it_and_the_usual_level():
    class Stop(pl.callbacks.Checkpoint):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint("epoch.ckpt")
            assert recorded("step") == [(10,)]

    fit(batches(12, {10: [2.0, 50.0, 0.0]}), Stop(), enable_checkpointing=True, log_every_n_steps=50)
    fit(batches(12, {0: [2.0, 50.0, 0.0]}), ckpt_path="epoch.ckpt", max_epochs=2)
    assert recorded("step", "epoch", "batch_idx") == [(10, 0, 10), (12, 1, 0)]


def spike_on_rank_one():
    rank = int(os.environ["RANK"])
    data = batches(12, {10: [4.0, 20.0 * rank, 0.0] if rank else [2.0, 0.0, 0.0]})
    callbacks = gk.GradMonitor(), gk.LossMonitor(), gk.RunRecorder("out")
    options = {**on_ranks("ddp"), "use_distributed_sampler": False, "log_every_n_steps": 50}
    make_trainer(*callbacks, **options).fit(TwoLayers(), data)


def test_the_loss_of_a_spike_is_the_mean_over_the_ranks(two_ranks):
    two_ranks.run(spike_on_rank_one)
    assert recorded("step", "loss", "grad_norm") == [(10, 3, 10)]


def test_the_search_goes_on_after_a_checkpoint_is_loaded_in_mid_run():
    class Finder(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    (model := TwoLayers()).lr = 0.1
    fit(batches(12, {10: [2.0, 50.0, 0.0]}), Finder(num_training_steps=2, update_attr=False), model=model, max_epochs=3)
    assert [epoch for (epoch,) in recorded("epoch")][-1] == 2
