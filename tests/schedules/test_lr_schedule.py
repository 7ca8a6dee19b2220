import math
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch.utils.data import DataLoader

import lightning_gradkit as gk
from tests.support.models import Manual, Regression, TwoOptimizers, as_loader, batch_loss, flat_weights, make_batches
from tests.support.resuming import Noisy, Rates, SaveAndDie, Stream, cosine, run, shuffled
from tests.support.trainers import fp16_plugin, make_trainer

TWO_BAD = {0: math.nan, 4: math.nan}
UPDATES_BEFORE = [0, 0, 1, 2, 3, 3, 4, 5, 6, 7]


def fit(*callbacks, model=None, count=10, weights=None, ckpt=None, **options):
    rates = Rates()
    trainer = make_trainer(*callbacks, rates, **options)
    trainer.fit(model or Regression(), as_loader(make_batches(count, weights)), ckpt_path=ckpt)
    return rates


def test_trains_like_torchs_scheduler_and_keeps_the_groups_apart():
    def groups(parameters):
        first, *rest = parameters
        return torch.optim.SGD([{"params": [first], "lr": 0.01}, {"params": rest}], lr=0.1)

    class Scheduled(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    ours, theirs = Regression(optimizer=groups), Scheduled(optimizer=groups)
    fit(gk.LRSchedule("cosine", floor=0), model=ours)
    fit(model=theirs)
    torch.testing.assert_close(flat_weights(ours), flat_weights(theirs))


@pytest.mark.parametrize(
    ("model", "options", "total"),
    [
        (Regression, {"max_epochs": 2}, 20),
        (Regression, {"max_epochs": 2, "accumulate_grad_batches": 3}, 8),
        (Regression, {"max_epochs": 5, "max_steps": 13}, 13),
        (Regression, {"max_epochs": 2, "limit_train_batches": 0.4}, 8),
        (Manual, {}, 10),
        (TwoOptimizers, {}, 10),
        (TwoOptimizers, {"max_steps": 14}, 7),
    ],
)
def test_sizes_itself_and_peaks_at_update_n(model, options, total):
    rates = fit(gk.LRSchedule("cosine", warmup_steps=3), model=model(), **options)
    assert list(rates.by_optimizer.values()) == [cosine(range(total), 3, total)] * (1 + (model is TwoOptimizers))


def test_sizes_itself_by_an_accumulation_schedule():
    rates = fit(gk.LRSchedule("cosine", 3), GradientAccumulationScheduler({1: 4}), max_epochs=2)
    assert rates.seen == cosine(range(13), 3, 13)


@pytest.mark.filterwarnings("error:Detected call")
@pytest.mark.parametrize("model", [Regression, Manual])
@pytest.mark.parametrize("skipper", ["guard", "scaler", "fused", "synced", "masters"])
def test_two_of_ten_skipped_steps_do_not_count(model, skipper, either_path):
    device = either_path.type
    plugins = {
        "guard": lambda: None,
        "synced": lambda: gk.SyncedMixedPrecision("16-mixed", device, gk.SyncedGradScaler(device, 64.0)),
        "masters": lambda: gk.MasterWeightsPrecision("16-true", scaler=gk.SyncedGradScaler(device, 64.0)),
    }.get(skipper, lambda: fp16_plugin(init_scale=64.0))()
    module = model(optimizer=partial(torch.optim.Adam, lr=0.1, fused=skipper == "fused"))
    guards = [] if plugins else [gk.NonFiniteGuard()]
    rates = fit(gk.LRSchedule("cosine", 3), *guards, model=module, weights=TWO_BAD, plugins=plugins)
    assert rates.seen == cosine(UPDATES_BEFORE, 3, 10)
    assert {int(state["step"]) for state in module.trainer.optimizers[0].state.values()} == {8}


def test_a_batch_without_a_loss_does_not_count():
    class Passes(Regression):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in TWO_BAD else super().training_step(batch, batch_idx)

    assert fit(gk.LRSchedule("cosine", 3), model=Passes()).seen == cosine(UPDATES_BEFORE, 3, 10)


def test_each_optimizer_counts_its_own_updates():
    class Alternates(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(batch_loss(self.net, batch))
            self.optimizers()[int(batch_idx % 3 == 0)].step()

    schedules = gk.LRSchedule("cosine", 2, 6, optimizers=0), gk.LRSchedule("cosine", 1, 4, optimizers=1)
    assert fit(*schedules, model=Alternates()).by_optimizer == {0: cosine(range(6), 2, 6), 1: cosine(range(4), 1, 4)}
    assert fit(schedules[0], model=Alternates()).by_optimizer == {0: cosine(range(6), 2, 6), 1: [0.1] * 4}


@pytest.mark.filterwarnings("error::lightning_gradkit.GradKitWarning")
def test_the_steps_of_a_raw_optimizer_count_too():
    class Raw(Manual):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=False)
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.zero_grad()
            self.manual_backward(batch_loss(self.net, batch))
            optimizer.step()

    seen = []
    fit(gk.LRSchedule("cosine", 3), model=Raw())
    assert seen == cosine(range(10), 3, 10)


def test_lbfgs_advances_once_a_step():
    model = Regression(optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=3))
    rates = fit(gk.LRSchedule("cosine", 3), model=model)
    assert rates.seen[::3] == cosine(range(10), 3, 10)


def test_a_tensor_rate_is_changed_in_place():
    rate = torch.tensor(0.1)
    rates = fit(gk.LRSchedule("cosine", 3), model=Regression(optimizer=partial(torch.optim.Adam, lr=rate)))
    assert rates.seen == cosine(range(10), 3, 10)
    assert rate.item() == pytest.approx(0.005)


def test_a_group_that_is_added_later_joins_the_schedule():
    class Thaws(Regression):
        def configure_optimizers(self):
            return self.make_optimizer(self.net[2:].parameters())

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers[0].add_param_group({"params": self.net[:2].parameters(), "lr": 0.02})

    rates = fit(gk.LRSchedule("cosine", 3), model=Thaws(), max_epochs=2)
    assert rates.seen[10:] == cosine(range(10, 20), 3, 20, peak=0.02)


@pytest.mark.parametrize("model", [Regression, Manual])
def test_shows_in_the_learning_rate_monitor(model):
    module = model()
    fit(LearningRateMonitor("step"), gk.LRSchedule("cosine", 3), model=module)
    assert module.trainer.logger.column("lr-SGD") == cosine(range(10), 3, 10)


def test_resumes_with_its_own_count_and_without_it():
    trainer = make_trainer(gk.LRSchedule("cosine", 3, 20), gk.NonFiniteGuard())
    trainer.fit(Regression(), as_loader(make_batches(10, TWO_BAD)))
    trainer.save_checkpoint("ours.ckpt", weights_only=False)
    assert fit(gk.LRSchedule("cosine", 3), ckpt="ours.ckpt", max_epochs=2).seen == cosine(range(8, 18), 3, 20)

    trainer = make_trainer(gk.LRSchedule("cosine", 3), rates := Rates())
    trainer.validate(Regression(), as_loader(make_batches()), ckpt_path="ours.ckpt")
    trainer.fit(Regression(), as_loader(make_batches(10)))
    assert rates.seen == cosine(range(10), 3, 10)

    rates = Rates()
    run(shuffled(), SaveAndDie(7))
    run(shuffled(), gk.LRSchedule("cosine", 3), rates, ckpt="stop.ckpt")
    assert rates.seen == cosine(range(7, 15), 3, 15, peak=0.01)


def test_a_used_schedule_pickles_starts_again_and_leaves_the_strategy_alone():
    schedule, model = gk.LRSchedule("cosine", 3), Regression()
    fit(schedule, model=model)
    assert "optimizer_step" not in vars(model.trainer.strategy)
    assert fit(pickle.loads(pickle.dumps(schedule)), count=6).seen == cosine(range(6), 3, 6)


def test_a_run_of_unknown_length_needs_total_steps():
    with pytest.raises(ValueError, match="Give total_steps"):
        make_trainer(gk.LRSchedule("cosine")).fit(Noisy(), DataLoader(Stream(), batch_size=4))
    with pytest.warns(gk.GradKitWarning, match="ends inside"):
        fit(gk.LRSchedule("cosine", 10))


@pytest.mark.parametrize("returned", [True, False])
def test_refuses_an_optimizer_with_a_scheduler(returned):
    class Scheduled(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            return ([optimizer], [self.scheduler]) if returned else optimizer

    with pytest.raises(ValueError, match="already has a scheduler"):
        fit(gk.LRSchedule(), model=Scheduled())


def test_refuses_other_callbacks_that_set_the_rate():
    with pytest.raises(ValueError, match="already has a scheduler"):
        fit(gk.LRSchedule(), gk.LRSchedule("linear", optimizers=0))
    with pytest.raises(ValueError, match="StochasticWeightAveraging"):
        fit(gk.LRSchedule(), StochasticWeightAveraging(0.1))


@pytest.mark.parametrize(
    "bad",
    [
        {"name": "cosin"},
        {"warmup_steps": -1},
        {"warmup_steps": 0.1},
        {"total_steps": 0},
        {"total_steps": 5, "warmup_steps": 5},
        {"floor": 1.5},
        {"cycle_steps": 5},
        {"t_mult": 0.5},
        {"decay_share": 0},
    ],
)
def test_refuses_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        gk.LRSchedule(**bad)


def linear(start, steps):
    return pytest.approx([0.1 * start * (1 - step / steps) for step in range(steps)])


@pytest.mark.parametrize(("count", "accumulate", "left"), [(4, 1, 8), (8, 3, 6), (20, 1, 40), (8, 1, 16)])
def test_a_resume_with_other_epochs_goes_on_from_where_it_stands(count, accumulate, left):
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fit(gk.LRSchedule("linear", floor=0), saver, count=8, max_epochs=4, enable_checkpointing=True)
    options = {"count": count, "accumulate_grad_batches": accumulate, "max_epochs": 4}
    saver = ModelCheckpoint(".", "again_{epoch}", save_top_k=-1)
    rates = fit(gk.LRSchedule("linear", floor=0), saver, ckpt="epoch=1.ckpt", enable_checkpointing=True, **options)
    assert rates.seen == linear(0.5, left)
    assert fit(gk.LRSchedule("linear", floor=0), ckpt="again_epoch=2.ckpt", **options).seen == rates.seen[left // 2 :]


def test_a_second_fit_on_less_data_gets_the_rest_of_the_stretched_curve():
    trainer, model = make_trainer(gk.LRSchedule("linear", floor=0), rates := Rates(), max_epochs=2), Regression()
    trainer.fit(model, as_loader(make_batches(20)))
    trainer.fit_loop.max_epochs = 4
    trainer.fit_loop._combined_loader = None  # or Lightning keeps the first loader
    trainer.fit(model, as_loader(make_batches(3)))
    assert rates.seen[40:] == linear(0.5, 6)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=4))
def test_each_epoch_takes_its_share_of_the_curve_however_its_loader_changes(sizes):
    class Curriculum(Regression):
        def train_dataloader(self):
            return as_loader(make_batches(sizes[self.current_epoch]))

    schedule, rates = gk.LRSchedule("linear", floor=0), Rates()
    make_trainer(schedule, rates, max_epochs=len(sizes), reload_dataloaders_every_n_epochs=1).fit(Curriculum())
    progress = [(epoch + step / size) / len(sizes) for epoch, size in enumerate(sizes) for step in range(size)]
    assert rates.seen == pytest.approx([0.1 * (1 - each) for each in progress])


def test_the_first_versions_state_goes_on_with_shorter_epochs():
    trainer = make_trainer(gk.LRSchedule("linear", floor=0), max_epochs=2)
    trainer.fit(Regression(), as_loader(make_batches(8)))
    trainer.save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt")
    old = {"version": 1, "updates": {0: 16}, "peaks": {0: [0.1]}, "total_steps": 32, "for": [-1, 4]}
    checkpoint["callbacks"]["LRSchedule"] = old
    del checkpoint["optimizer_states"][0]["param_groups"][0]["initial_lr"]
    torch.save(checkpoint, "a.ckpt")
    assert fit(gk.LRSchedule("linear", floor=0), ckpt="a.ckpt", count=3, max_epochs=4).seen == linear(0.5, 6)


def test_groups_that_share_a_tensor_rate_or_come_first_keep_their_peaks():
    class Grows(Regression):
        def configure_optimizers(self):
            return torch.optim.Adam([{"params": self.net[i].parameters()} for i in (2, 4)], torch.tensor(0.1))

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                optimizer = self.trainer.optimizers[0]
                optimizer.add_param_group({"params": self.net[0].parameters(), "lr": 0.02})
                optimizer.param_groups.reverse()

        def on_before_optimizer_step(self, optimizer):
            seen.append([float(group["lr"]) for group in optimizer.param_groups])

    seen = []
    fit(gk.LRSchedule(lambda step: 0.5), model=Grows(), count=1, max_epochs=2)
    assert seen == [pytest.approx([0.05, 0.05]), pytest.approx([0.01, 0.05, 0.05])]


@pytest.mark.parametrize("finder_first", [True, False])
def test_it_follows_the_learning_rate_finder(finder_first):
    callbacks = [LearningRateFinder(1e-4, 0.1, 12, update_attr=False), gk.LRSchedule("linear", floor=0)]
    assert fit(*callbacks[:: 1 if finder_first else -1], max_steps=4).seen[-4:] == linear(1, 4)
