import logging
import pickle
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from torch.utils.data import DataLoader, IterableDataset, Sampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_gradkit as gk
from tests.support.resuming import (
    SAMPLES,
    Killed,
    Noisy,
    Samples,
    SaveAndDie,
    Stream,
    Validated,
    assert_same,
    check_stops,
    run,
    shuffled,
    slow_but,
)
from tests.support.versions import DROPOUT_DRAWS_OTHERWISE, LIGHTNING_REPEATS_A_BATCH


class OwnGenerator(Samples):
    def __init__(self):
        super().__init__()
        self.transform = {"rng": np.random.default_rng(5)}

    def __getitem__(self, index):
        return torch.tensor([index / 20, self.transform["rng"].random()], dtype=torch.float32)


class DrawsAsItGoes(Sampler):
    def __len__(self):
        return 20

    def __iter__(self):
        left = list(range(20))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class CountsEpochs(Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 20

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(20), 20))


class Bookmarked(IterableDataset):
    """Knows its own position, and goes on counting from epoch to epoch."""

    def __init__(self):
        self.at = self.laps = 0

    def __iter__(self):
        while self.at < 20:
            self.at += 1
            yield torch.tensor([self.at / 20, self.laps + random.random()])
        self.at, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"at": self.at, "laps": self.laps}

    def load_state_dict(self, state):
        self.at, self.laps = state["at"], state["laps"]


class Batches:
    """Not a DataLoader at all."""

    def __iter__(self):
        return (torch.rand(4, 2) for _ in range(5))


def weighted(kind):
    return lambda: kind(Samples(), batch_size=4, sampler=WeightedRandomSampler(range(1, 21), 20))


# Five batches an epoch each.
IN_PROCESS = {
    "shuffled": shuffled(),
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(3))(),
    "weighted": weighted(DataLoader),
    "dataset's generator": lambda: DataLoader(OwnGenerator(), batch_size=4, shuffle=True),
    "lazy sampler": lambda: DataLoader(Samples(), batch_size=4, sampler=DrawsAsItGoes()),
    "counting sampler": lambda: DataLoader(Samples(), batch_size=4, sampler=CountsEpochs()),
    "iterable": lambda: DataLoader(Stream(), batch_size=4),
    "no DataLoader": Batches,
    "two loaders": lambda: {"long": shuffled()(), "short": shuffled(8)()},
    "sized and unsized": lambda: {"long": DataLoader(Stream(), batch_size=4), "short": shuffled(8)()},
    "stateful": shuffled(kind=StatefulDataLoader),
    "stateful weighted": weighted(StatefulDataLoader),
    "stateful iterable": lambda: StatefulDataLoader(Stream(), batch_size=4),
    "stateful dataset": lambda: StatefulDataLoader(Bookmarked(), batch_size=4),
}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
WITH_WORKERS = {
    "shuffled": shuffled(num_workers=2),
    "persistent": shuffled(**PERSISTENT),
    "persistent, dataset's generator": lambda: DataLoader(OwnGenerator(), batch_size=4, **PERSISTENT),
    "lazy sampler": lambda: DataLoader(Samples(), batch_size=4, sampler=DrawsAsItGoes(), num_workers=1),
    "persistent iterable": lambda: DataLoader(Stream(), batch_size=2, **PERSISTENT),
    "persistent stateful": shuffled(kind=StatefulDataLoader, **PERSISTENT),
    "stateful dataset": lambda: StatefulDataLoader(Bookmarked(), batch_size=4, num_workers=1),
}


@pytest.mark.parametrize("name", IN_PROCESS)
def test_stops_in_epoch_zero_on_a_last_batch_later_and_twice_in_a_row(name):
    check_stops(IN_PROCESS[name], [3, 2, 3, 1])


@pytest.mark.parametrize("name", slow_but(WITH_WORKERS, "shuffled", "persistent iterable", "stateful dataset"))
def test_workers_repeat_their_augmentation(name):
    check_stops(WITH_WORKERS[name], [4, 6, 3])


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 6), min_size=1, max_size=2), st.integers(1, 3), st.sampled_from([1.0, 2, 3]))
def test_any_stopping_point_gives_the_same_weights_and_rows(plan, accumulation, interval):
    options = {"accumulate_grad_batches": accumulation, "val_check_interval": interval}
    whole, parts = check_stops(shuffled(), plan, model=Validated, **options)
    # The kill comes before Lightning writes the row of the batch that was saved.
    rows = [row for part in parts for row in part.trainer.logger.rows]
    assert sum(row not in rows for row in whole.trainer.logger.rows) <= len(plan)
    assert all(row in whole.trainer.logger.rows for row in rows)


@pytest.mark.parametrize(
    "hook", ["on_validation_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_epoch_start"]
)
def test_checkpoints_from_other_hooks(hook):
    first = 2 if hook == "on_train_epoch_start" else 1
    options = {"val_check_interval": 1.0 if "epoch" in hook else 3, "accumulate_grad_batches": 2}
    check_stops(shuffled(), [first, first], hook=hook, model=Validated, num_sanity_val_steps=1, **options)


@pytest.mark.parametrize("loader", slow_but(["shuffled", "iterable", "stateful"], "iterable"))
@pytest.mark.parametrize("stop", [3, 5, 13])
def test_a_run_that_ended_at_max_steps_goes_on(loader, stop):
    options = {"model": Validated, "max_epochs": 3, "val_check_interval": 2}
    whole = run(IN_PROCESS[loader], kit=False, **options)
    first = run(IN_PROCESS[loader], max_steps=stop, **options)
    torch.rand(3)
    first.trainer.save_checkpoint("after.ckpt", weights_only=False)
    assert_same(whole, first, run(IN_PROCESS[loader], seed=1, ckpt="after.ckpt", **options))


def test_the_validation_that_should_stop_forces_leaves_no_trace():
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step == 7

    first = run(shuffled(), Stop(), ModelCheckpoint(".", filename="stop"), model=Validated)
    resumed = run(shuffled(), seed=1, ckpt="stop.ckpt", model=Validated)
    assert_same(run(shuffled(), kit=False, model=Validated), first, resumed)


@pytest.mark.parametrize("loader", ["shuffled", "iterable"])
@pytest.mark.parametrize("step", [7, 9])
def test_a_batch_that_an_exception_cut_short_is_trained_again(loader, step):
    class Breaks(Noisy):
        def training_step(self, batch):
            if self.global_step == step:
                self.net(batch)
                raise Killed
            return super().training_step(batch)

    first = run(IN_PROCESS[loader], OnExceptionCheckpoint(".", "stop"), model=Breaks)
    resumed = run(IN_PROCESS[loader], seed=1, ckpt="stop.ckpt")
    assert_same(run(IN_PROCESS[loader], kit=False), first, resumed)


def test_the_modules_hooks_take_effect_once():
    class Hooked(Noisy):
        def __init__(self):
            super().__init__()
            self.register_buffer("temperature", torch.ones(()))
            self.register_buffer("average", torch.zeros(()))

        def on_train_epoch_start(self):
            self.weight = self.current_epoch + random.random()  # in no checkpoint
            self.temperature *= 0.5
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

        def loss(self, batch):
            return super().loss(batch) * self.weight + self.net[0].weight.sum() * self.temperature

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.average.lerp_(outputs["loss"] + batch.sum() + batch_idx + torch.rand(()), 0.1)

        def on_train_epoch_end(self):
            self.average += 1

    check_stops(shuffled(), [2, 3, 3], model=Hooked)
    check_stops(IN_PROCESS["iterable"], [2, 3, 3], model=Hooked)


def test_an_accumulation_schedule_is_back_in_force():
    def plan():
        return GradientAccumulationScheduler({1: 2})

    first = run(shuffled(), plan(), SaveAndDie(8))
    assert_same(run(shuffled(), plan(), kit=False), first, run(shuffled(), plan(), seed=1, ckpt="stop.ckpt"))


def test_manual_accumulation():
    class Manual(Noisy):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    check_stops(shuffled(), [3, 2, 2], model=Manual)


def test_loaders_that_are_rebuilt_at_random_each_epoch():
    class Resamples(Noisy):
        def train_dataloader(self):
            data = torch.rand(20, 2) + self.current_epoch
            return DataLoader(data, batch_size=4, shuffle=True)

    check_stops(lambda: None, [3, 2, 3], model=Resamples, reload_dataloaders_every_n_epochs=1)
    check_stops(lambda: None, [8], model=Resamples, reload_dataloaders_every_n_epochs=2)


def test_estimated_stepping_batches_beside_a_stateful_loader():
    class Estimates(Noisy):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 15
            return super().configure_optimizers()

    check_stops(IN_PROCESS["stateful"], [3, 4], model=Estimates)


def test_persistent_validation_workers_draw_no_second_seed():
    class Persistent(Validated):
        def val_dataloader(self):
            return DataLoader(Samples(4, augment=False), batch_size=4, num_workers=1, persistent_workers=True)

    check_stops(shuffled(), [7], model=Persistent)
    check_stops(shuffled(), [1], hook="on_validation_batch_end", model=Persistent, max_epochs=2)


def test_used_batches_are_skipped_without_loading():
    loader = shuffled(400, 2)
    _, parts = check_stops(loader, [20], max_steps=22)
    assert parts[1].loader.dataset.reads == 2 + 4  # the batch that is checked, and two new ones

    loaded = run(loader, gk.ExactResume(fast_forward="load"), kit=False, ckpt="stop.ckpt", max_steps=22)
    assert loaded.loader.dataset.reads == 44
    assert loaded.model.seen == parts[1].model.seen


def test_hidden_state_in_the_dataset_falls_back_to_loading():
    def hidden():
        generator = random.Random(1)
        collate = lambda samples: torch.stack(samples) + generator.random()  # noqa: E731
        return DataLoader(Samples(), batch_size=2, num_workers=1, collate_fn=collate)

    whole, _ = check_stops(hidden, [7], max_epochs=1)
    skipped = run(hidden, gk.ExactResume(fast_forward="skip"), kit=False, ckpt="stop.ckpt", max_epochs=1)
    assert "fast_forward='load'" in skipped.complaints[0]
    assert skipped.model.seen != whole.model.seen[7:]


def test_passing_over_shows_progress(capsys, caplog):
    loader = IN_PROCESS["iterable"]
    run(loader, SaveAndDie(3))
    run(loader, pl.callbacks.TQDMProgressBar(), ckpt="stop.ckpt", enable_progress_bar=True)
    assert "Passing over used batches" in capsys.readouterr().err
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(caplog.handler)
    try:
        run(loader, ckpt="stop.ckpt")
    finally:
        logger.removeHandler(caplog.handler)
    assert "Passing over used batches: 0/4" in caplog.text


def test_a_changed_batch_size_is_named_and_no_sample_repeats():
    first = run(shuffled(), SaveAndDie(2), max_epochs=1)
    resumed = run(shuffled(batch_size=2), seed=1, ckpt="stop.ckpt", max_epochs=1)
    assert len(resumed.complaints) == 1
    assert "batch size changed from 4 to 2" in resumed.complaints[0]
    indices = [round(sample[0] * 20) for part in (first, resumed) for batch in part.model.seen for sample in batch]
    assert sorted(indices) == list(range(20))


@pytest.mark.parametrize(
    ("before", "after", "options", "reason"),
    [
        (shuffled(), shuffled(augment=False), {}, "does not repeat the checkpoint's last batch"),
        (shuffled(num_workers=1), shuffled(), {}, "num_workers changed from 1 to 0"),
        (shuffled(**PERSISTENT), shuffled(**PERSISTENT), {"limit_train_batches": 3}, "persistent workers"),
    ],
)
def test_says_why_it_is_not_exact(before, after, options, reason):
    run(before, SaveAndDie(3), **options)
    assert reason in run(after, ckpt="stop.ckpt", **options).complaints[0]


def test_a_long_shuffle_that_shares_dropouts_generator_is_named():
    def loader():
        return DataLoader(Stream(200), batch_size=2)

    run(loader, SaveAndDie(80))
    assert "shared with the model" in run(loader, ckpt="stop.ckpt", max_steps=81).complaints[0]


@pytest.mark.parametrize("loader", ["shuffled", "stateful"])
def test_checkpoints_cross_between_runs_with_and_without_the_kit(loader):
    run(IN_PROCESS[loader], SaveAndDie(3), kit=False)
    resumed = run(IN_PROCESS[loader], SaveAndDie(4), ckpt="stop.ckpt")
    assert "saved without ExactResume" in resumed.complaints[0]
    assert "ExactResume" in torch.load("stop.ckpt", weights_only=True)["callbacks"]
    repeats = 2 if LIGHTNING_REPEATS_A_BATCH and loader == "shuffled" else 0
    assert run(IN_PROCESS[loader], kit=False, ckpt="stop.ckpt").trainer.global_step == 15 + repeats


def test_leaves_the_trainer_and_the_loader_as_they_were():
    def patched(result):
        loops = (result.trainer.fit_loop, result.trainer.fit_loop.epoch_loop)
        return [name for loop in loops for name in vars(loop) if hasattr(type(loop), name)]

    for result in (run(shuffled(num_workers=1), SaveAndDie(2)), run(shuffled())):
        assert patched(result) == []
        assert result.trainer.fit_loop._combined_loader.flattened == [result.loader]
        assert result.loader.worker_init_fn is None


@pytest.mark.parametrize("plugin", ["masters", "compact", "masters in fp16", "scaler"])
def test_half_precision_in_the_middle_of_an_accumulation(plugin):
    make = {
        "masters": lambda: gk.MasterWeightsPrecision("bf16-true"),
        "compact": lambda: gk.MasterWeightsPrecision(compact=True),
        "masters in fp16": lambda: gk.MasterWeightsPrecision("16-true"),
        "scaler": lambda: gk.SyncedMixedPrecision("16-mixed", "cpu"),
    }[plugin]
    check_stops(shuffled(), [7, 1, 1], accumulate_grad_batches=4, strategy_factory=lambda: {"plugins": make()})


def test_what_an_earlier_epoch_thawed_stays_thawed():
    class Pretrained(Noisy):
        def __init__(self):
            super().__init__()
            self.backbone = self.net[0]

        def configure_optimizers(self):
            return torch.optim.Adam(self.net[2].parameters(), lr=0.01)

    def part(*stop, **options):
        return run(shuffled(), BackboneFinetuning(1), *stop, model=Pretrained, **options)

    parts = part(SaveAndDie(7)), part(SaveAndDie(5), ckpt="stop.ckpt"), part(ckpt="stop.ckpt")
    assert_same(part(kit=False), *parts)


def test_what_the_resuming_script_freezes_stays_frozen():
    run(shuffled(), SaveAndDie(3))

    def frozen():
        model = Noisy()
        model.net[0].requires_grad_(False)
        return model

    before = torch.load("stop.ckpt", weights_only=True)["state_dict"]["net.0.weight"]
    assert torch.equal(run(shuffled(), model=frozen, ckpt="stop.ckpt").model.net[0].weight, before)


def test_a_data_modules_own_generator():
    class Augments(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(4)

        def train_dataloader(self):
            return shuffled()()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + torch.rand((), generator=self.generator)

    class EndsBatch(Noisy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            pass  # a resume transfers the stopped batch again, for this hook

    check_stops(Augments, [7])
    check_stops(Augments, [3], model=EndsBatch, max_epochs=1)


def test_a_validation_that_is_made_again_draws_from_the_modules_generator_once():
    class Shares(Validated):
        def __init__(self):
            super().__init__()
            self.generator = random.Random(2)

        def loss(self, batch):
            return super().loss(batch) * self.generator.random()

        def validation_step(self, batch):
            super().validation_step(batch + self.generator.random())

    check_stops(shuffled(), [1], hook="on_validation_batch_end", model=Shares, max_epochs=2)


class Buckets:
    """It shuffles even to count its batches."""

    def __iter__(self):
        order = random.sample(range(20), 20)
        return iter([order[start : start + 4] for start in range(0, 20, 4)])

    def __len__(self):
        return len(list(iter(self)))


@pytest.mark.parametrize(
    ("hook", "count"),
    [("on_train_batch_start", 3), ("on_train_batch_end", 5), ("on_validation_batch_end", 1), ("on_train_epoch_end", 1)],
)
def test_asking_a_loader_for_its_length_changes_neither_the_run_nor_its_resume(hook, count):
    check_stops(lambda: DataLoader(Samples(), batch_sampler=Buckets()), [], [count], hook=hook, model=Validated)


def test_a_sampler_that_shuffles_to_count_its_batches():
    def fit(**options):
        saver = gk.StepCheckpoint(2, "checkpoints")
        return run(lambda: DataLoader(Samples(), batch_sampler=Buckets()), saver, max_epochs=1, **options)

    whole = fit()
    resumed = fit(seed=1, ckpt="checkpoints/iter_2.ckpt")
    assert not resumed.complaints
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_refuses_bad_arguments():
    with pytest.raises(ValueError, match="fast_forward"):
        gk.ExactResume(fast_forward="quick")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_stored_version_resumes(version):
    """All samples were saved after the seventh batch."""
    resumed = run(shuffled(), seed=1, ckpt=SAMPLES / f"exact_resume_v{version}.ckpt")
    assert not resumed.complaints
    assert len(resumed.model.seen) == 8
    if not DROPOUT_DRAWS_OTHERWISE:
        assert resumed.model.seen == run(shuffled(), kit=False).model.seen[7:]


def test_a_release_of_lightning_without_a_private_name_is_refused(monkeypatch):
    monkeypatch.delattr(type(pl.Trainer(accelerator="cpu").fit_loop), "_load_combined_loader_states")
    with pytest.raises(RuntimeError, match=r"ExactResume needs .*_load_combined_loader_states.* is tested with"):
        run(shuffled())


def test_a_large_batch_is_checked_too():
    def loader(shift):
        return lambda: DataLoader(
            [torch.full((40_000, 2), float(index + shift)) for index in range(3)], batch_size=None
        )

    class Quiet(Noisy):
        def loss(self, batch):
            return super().loss(batch[:2])

    check_stops(loader(0), [2], model=Quiet, max_epochs=1)
    assert "does not repeat" in run(loader(1), model=Quiet, ckpt="stop.ckpt", max_epochs=1).complaints[0]


def test_the_stored_state_cannot_make_the_reader_import_anything():
    run(shuffled(), SaveAndDie(2))
    checkpoint = torch.load("stop.ckpt", weights_only=True)
    foreign = bytearray(pickle.dumps(random.Random()))
    checkpoint["callbacks"]["ExactResume"]["ranks"][0]["values"] = torch.frombuffer(foreign, dtype=torch.uint8)
    torch.save(checkpoint, "stop.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="damaged"):
        run(shuffled(), ckpt="stop.ckpt")
