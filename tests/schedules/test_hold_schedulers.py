import copy
import math
import weakref

import pytest
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

import lightning_gradkit as gk
from tests.support.models import Manual, Regression, TwoOptimizers, as_loader, make_batches
from tests.support.resuming import Rates, SaveAndDie, run
from tests.support.trainers import fp16_plugin, make_trainer

pytestmark = pytest.mark.filterwarnings("error:Detected call")


class Halving(Regression):
    interval = "step"

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.5), "interval": self.interval}]


class HalvingByHand(Manual):
    interval = "step"

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        if self.interval == "step" or self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [ExponentialLR(optimizer, 0.5)]


def fit(model, *callbacks, bad=(0, 4), **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, as_loader(make_batches(10, dict.fromkeys(bad, math.nan))))
    return [config.scheduler for config in trainer.lr_scheduler_configs]


@pytest.mark.parametrize("model", [Halving, HalvingByHand])
@pytest.mark.parametrize("skipper", ["guard", "scaler"])
def test_two_of_ten_steps_skipped_make_eight_scheduler_steps(model, skipper):
    rates, plugins = Rates(), fp16_plugin(init_scale=64.0) if skipper == "scaler" else None
    (scheduler,) = fit(
        model(), gk.HoldSchedulers(), *([] if plugins else [gk.NonFiniteGuard()]), rates, plugins=plugins
    )
    assert scheduler.last_epoch == 8
    assert rates.seen == [0.1 / 2**updates for updates in (0, 0, 1, 2, 3, 3, 4, 5, 6, 7)]


def test_with_accumulation():
    (scheduler,) = fit(Halving(), gk.NonFiniteGuard(), gk.HoldSchedulers(), bad=[2], accumulate_grad_batches=2)
    assert scheduler.last_epoch == 4


@pytest.mark.parametrize("kind", [Halving, HalvingByHand])
@pytest.mark.parametrize(("interval", "steps"), [("epoch", 2), ("step", 18)])
def test_a_skip_on_the_last_batch_holds_only_step_schedulers(kind, interval, steps):
    model = kind()
    model.interval = interval
    (scheduler,) = fit(model, gk.NonFiniteGuard(), gk.HoldSchedulers(), bad=[9], max_epochs=2)
    assert scheduler.last_epoch == steps
    assert type(scheduler) is ExponentialLR
    assert "lr_scheduler_step" not in vars(model)
    assert "_update_learning_rates" not in vars(model.trainer.fit_loop.epoch_loop)


def test_a_copy_of_the_module_is_freed_as_soon_as_it_is_dropped():
    class Copying(Halving):
        def on_train_end(self):
            self.is_freed = weakref.ref(copy.deepcopy(self))() is None

    model = Copying()
    fit(model, gk.NonFiniteGuard(), gk.HoldSchedulers())
    assert model.is_freed


def test_a_hook_that_the_module_sets_in_setup_is_held_too():
    class Late(Halving):
        def setup(self, stage):
            self.lr_scheduler_step = lambda scheduler, metric: scheduler.step()

    (scheduler,) = fit(Late(), gk.NonFiniteGuard(), gk.HoldSchedulers())
    assert scheduler.last_epoch == 8


def test_a_module_may_call_its_own_hook_in_its_own_way():
    class Own(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.lr_scheduler_step(self.lr_schedulers())

        def lr_scheduler_step(self, scheduler, metric=None):
            scheduler.step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [ExponentialLR(optimizer, 0.5)]

    (scheduler,) = fit(Own(), gk.NonFiniteGuard(), gk.HoldSchedulers())
    assert scheduler.last_epoch == 8


def test_a_held_plateau_scheduler_needs_no_metric():
    class Plateau(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                return None
            self.log("score", 1.0)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": ReduceLROnPlateau(optimizer), "interval": "step", "monitor": "score"}]

    (scheduler,) = fit(Plateau(), gk.HoldSchedulers(), bad=())
    assert scheduler.last_epoch == 9


def test_only_the_skipped_optimizers_scheduler_is_held():
    class Pair(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            for scheduler in self.lr_schedulers():
                scheduler.step()

        def on_after_backward(self):
            if self.trainer.fit_loop.batch_idx == 3:
                self.net[0].bias.grad.fill_(math.inf)

        def configure_optimizers(self):
            optimizers = super().configure_optimizers()
            return optimizers, [ExponentialLR(optimizer, 0.5) for optimizer in optimizers]

    schedulers = fit(Pair(), gk.HoldSchedulers(), gk.NonFiniteGuard(), bad=())
    assert [scheduler.last_epoch for scheduler in schedulers] == [9, 10]


def test_a_plateau_scheduler_is_held_across_a_resume():
    class Plateau(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("score", 1.0)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": ReduceLROnPlateau(optimizer), "interval": "step", "monitor": "score"}]

    def part(*stop, **options):
        loader = as_loader(make_batches(10, {4: math.nan}))
        callbacks = gk.HoldSchedulers(), gk.NonFiniteGuard(), *stop
        return run(lambda: loader, *callbacks, model=Plateau, max_epochs=1, **options).trainer

    part(SaveAndDie(5))
    assert part(ckpt="stop.ckpt").lr_scheduler_configs[0].scheduler.last_epoch == 9
