import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_gradkit as gk
from tests.support.health import Scripted, batch, losses
from tests.support.trainers import make_trainer


class Cycle:
    def __init__(self):
        self.itself = self


def test_collection_is_off_after_the_warmup_and_back_after_a_failure():
    enabled = []

    def step(model):
        enabled.append(gc.isenabled())
        assert model.global_step < 3

    with pytest.raises(AssertionError):
        make_trainer(gk.ManualGC(warmup_steps=2)).fit(Scripted(step), losses(*range(5)))
    assert enabled == [True, True, False, False]
    assert gc.isenabled()


def test_a_user_who_had_turned_it_off_keeps_it_off():
    gc.disable()
    try:
        make_trainer(gk.ManualGC(warmup_steps=0)).fit(Scripted(), losses(1))
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_garbage_stays_bounded_in_training_and_validation():
    alive, counts = weakref.WeakSet(), []

    def litter(_):
        alive.add(Cycle())
        counts.append(len(alive))

    trainer = make_trainer(gk.ManualGC(every_n_steps=4, warmup_steps=0))
    trainer.fit(Scripted(litter, litter), losses(*range(12)), losses(*range(12)))
    assert counts == [1, 2, 3, 4] * 6


def test_garbage_that_has_grown_old_goes_in_the_full_collection():
    alive, counts = weakref.WeakSet(), []

    def litter(model):
        model.latest = Cycle()
        alive.add(model.latest)
        counts.append(len(alive))

    callback = gk.ManualGC(every_n_steps=1, warmup_steps=0, full_every_n_steps=5)
    make_trainer(callback).fit(Scripted(litter), losses(*range(7)))
    assert counts == [1, 2, 3, 4, 5, 2, 3]


class AsksItsWorker(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return batch(collecting=gc.isenabled())


def test_workers_of_later_epochs_and_of_validation_keep_collecting():
    seen = []

    class Model(Scripted):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen.append((batch["collecting"], gc.isenabled()))
            return batch

    data = DataLoader(AsksItsWorker(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    make_trainer(gk.ManualGC(warmup_steps=0), max_epochs=2).fit(Model(), data, data)
    assert seen == [(True, False)] * 8
