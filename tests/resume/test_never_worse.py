"""What a resume puts back must not break a run that Lightning alone would resume, nor leak into its checkpoint."""

import io
import random
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.fabric.utilities.data import _replace_dunder_methods
from torch.utils.data import DataLoader, IterableDataset

from tests.support.resuming import Noisy, Samples, SaveAndDie, Validated, check_stops, run, shuffled

WORLD = {}
TOKEN = "hf_" + "a1B2" * 8


def stop_and_resume(first, second=None, loader=None, stop=(3,), **options):
    loader = loader or shuffled()
    run(loader, SaveAndDie(*stop), model=first, **options)
    WORLD.clear()
    resumed = run(loader, model=second or first, ckpt="stop.ckpt", max_epochs=2, **options)
    assert resumed.trainer.current_epoch == 2
    return resumed


ONE_TIME_ACTIONS = {
    "file": (lambda module: io.StringIO(), lambda made: made.write("row")),
    "generator": (lambda module: np.random.default_rng(0), lambda made: made.normal()),
    "variable": (lambda module: torch.ones(2, requires_grad=True), lambda made: made.sum().backward()),
    "parameters": (lambda module: list(module.parameters()), lambda made: torch.autograd.grad(made[0].sum(), made[0])),
    "defaultdict": (lambda module: defaultdict(int), lambda made: made[len(made)]),
}


@pytest.mark.parametrize("name", ONE_TIME_ACTIONS)
def test_what_the_first_call_makes_is_made_again(name):
    make, use = ONE_TIME_ACTIONS[name]

    class Lazy(Noisy):
        def __init__(self):
            super().__init__()
            self.calls, self.made = 0, None

        def loss(self, batch):
            if not self.calls:
                self.made = make(self)
            self.calls += 1
            use(self.made)
            return super().loss(batch)

    resumed = stop_and_resume(Lazy)
    assert "module.calls" in resumed.complaints[0]
    assert resumed.model.calls == 7


def test_a_flag_never_keeps_an_action_outside_the_module_from_being_repeated():
    class Lazy(Noisy):
        is_ready = False

        def loss(self, batch):
            if not self.is_ready:
                WORLD["scale"], self.is_ready = 2, True
            return super().loss(batch) * WORLD["scale"]

    assert "module.is_ready" in stop_and_resume(Lazy).complaints[0]


def test_what_the_sanity_check_made_is_made_again():
    class Lazy(Validated):
        calls = 0

        def validation_step(self, batch):
            if not self.calls:
                self.file = io.StringIO()
            self.calls += self.file.write(".")
            super().validation_step(batch)

    assert "module.calls" in stop_and_resume(Lazy, stop=(7,), num_sanity_val_steps=1).complaints[0]


class Annealed(Noisy):
    def __init__(self, heat, use):
        super().__init__()
        self.heat, self.use, self.derived = heat, use, None

    def on_train_epoch_start(self):
        if self.use == "each_epoch":
            self.derived = self.heat * (1 + self.current_epoch)

    def on_train_batch_start(self, *_):
        if self.use == "decays":
            self.derived = self.heat = self.heat / 2
        elif self.derived is None:
            self.derived = torch.full((2,), self.heat)
        WORLD.setdefault("first", float(torch.as_tensor(self.derived).max()))


@pytest.mark.parametrize(("use", "first"), [("decays", 4), ("cached", 8), ("each_epoch", 16)])
def test_a_hyperparameter_that_the_script_changed_stands(use, first):
    resumed = stop_and_resume(partial(Annealed, 1.0, use), partial(Annealed, 8.0, use), stop=(7,))
    assert WORLD["first"] == first
    assert "module.derived" in resumed.complaints[0]


def test_a_count_goes_on_when_another_setting_changed():
    class Counts(Noisy):
        def __init__(self, folder):
            super().__init__()
            self.folder, self.calls, self.deadline = folder, 0, None

        def on_train_batch_start(self, *_):
            self.calls += 1
            self.deadline = self.deadline or time.time() + 60

    resumed = stop_and_resume(partial(Counts, "job/1"), partial(Counts, "job/2"))
    assert (resumed.model.calls, resumed.complaints) == (10, [])


def test_a_metric_with_other_thresholds_starts_anew():
    class Scored(Noisy):
        def __init__(self, thresholds):
            super().__init__()
            self.score = torchmetrics.classification.BinaryAUROC(thresholds=thresholds)

        def on_train_batch_start(self, batch, _):
            self.score.update(batch[:, 0], batch[:, 0] > 0.5)

    assert "module.score" in stop_and_resume(partial(Scored, 5), partial(Scored, 9)).complaints[0]


def test_a_pool_comes_back_with_its_position_and_shared_values_stay_shared():
    class Pool:
        def __init__(self):
            self.items, self.position = [], 0

    class Pooled(Noisy):
        def __init__(self):
            super().__init__()
            self.pool = Pool()
            self.early, self.late = torch.zeros(2), torch.ones(2)
            self.mask = self.early
            self.weights = self.net.weights = [1.0]
            self.sums = self.net.sums = np.zeros(2)

        def loss(self, batch):
            self.pool.items.append(None)
            self.pool.items[self.pool.position] = batch
            self.pool.position += 1
            self.mask = self.late
            self.weights[0] *= 0.9
            self.sums += 1
            return super().loss(batch) * (self.net.weights[0] + self.net.sums[0] + self.early.sum())

    check_stops(shuffled(), [3], model=Pooled, max_epochs=1)


def in_a_hook(make):
    """Lightning watches the construction of a loader in ``train_dataloader``, and leaves notes on it."""
    with _replace_dunder_methods(DataLoader, "dataset"):
        return make()


@pytest.mark.parametrize("build", [lambda make: make(), in_a_hook])
def test_a_dataset_that_the_script_builds_anew_keeps_its_setting(build):
    class Teaches(Noisy):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.level += 1

    def loader(level):
        data = Samples()
        data.level = level
        return build(lambda: DataLoader(data, 10))

    run(partial(loader, 0), SaveAndDie(1, "on_train_epoch_end"), model=Teaches)
    resumed = run(partial(loader, 10), model=Teaches, ckpt="stop.ckpt", max_epochs=2)
    assert resumed.loader.dataset.level == 11
    assert "another loader.dataset.level" in resumed.complaints[0]


@pytest.mark.parametrize("build", [lambda make: make(), in_a_hook])
def test_a_stream_loads_its_shard_again(build):
    class Sharded(IterableDataset):
        def __init__(self):
            self.loaded, self.shard = -1, None

        def __iter__(self):
            if self.loaded != 0:
                self.loaded, self.shard = 0, torch.arange(24.0).view(12, 2) / 24
            yield from self.shard

    check_stops(partial(build, lambda: DataLoader(Sharded(), 4)), [4], max_epochs=2)


def test_the_checkpoint_opens_and_holds_no_secret():
    class Image(torch.Tensor):
        pass

    class Signs(Noisy):
        def __init__(self):
            super().__init__()
            self.remote = {"password": "swordfish", "calls": 0}

        def training_step(self, batch):
            self.remote["calls"] += 1
            self.url = f"https://bucket.example/a?signature=abcdef{self.global_step}"
            self.trainer.train_dataloader.dataset.session = TOKEN
            self.image = batch.as_subclass(Image)
            return {"loss": super().training_step(batch), "image": self.image, "source": self.url, Image: 1}

        def on_train_batch_end(self, *_):
            pass

    def loader():
        data = Samples()
        data.session = ""
        return DataLoader(data, 4)

    run(loader, SaveAndDie(3), model=Signs)
    assert torch.load("stop.ckpt", weights_only=True)["callbacks"]["ExactResume"]["ranks"][0]["stage"] == "trained"
    stored = Path("stop.ckpt").read_bytes()
    assert not [secret for secret in ("swordfish", "abcdef", TOKEN) if secret.encode() in stored]


def test_a_save_inside_a_validation_whose_start_could_not_be_read_is_left_to_lightning():
    class Stateless(random.Random):
        def getstate(self):
            raise NotImplementedError

    class Holds(Validated):
        def __init__(self):
            super().__init__()
            self.generator = Stateless()

    resumed = stop_and_resume(Holds, stop=(1, "on_validation_batch_end"))
    assert "could not be read" in resumed.complaints[0]
