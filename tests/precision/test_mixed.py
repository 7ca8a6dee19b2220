"""SyncedMixedPrecision, and the loss scaling that MasterWeightsPrecision shares with it."""

import math
import pickle
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy

import lightning_gradkit as gk
from tests.support.trainers import fp16_plugin, make_trainer
from tests.support.versions import WEIGHTS_ONLY

from .models import Manual, Net, Slope, assert_equal, fp32_weights, masters, mixed, slopes

both = pytest.mark.parametrize("plugin", [mixed, partial(masters, "16-true")], ids=["mixed", "masters"])


def fit(model, batches, plugin=None, *callbacks, **options):
    trainer = make_trainer(*callbacks, plugins=plugin, **options)
    trainer.fit(model, iter(batches))
    return trainer


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision, dtype", [("16-mixed", torch.float16), ("BF16-mixed", torch.bfloat16)])
def test_the_device_is_the_trainers(precision, dtype, accelerator):
    model, seen = Net(), []
    model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    trainer = fit(model, slopes(2), gk.SyncedMixedPrecision(precision), accelerator=accelerator, devices=1)
    assert seen == [dtype] * 2
    assert (trainer.precision_plugin.scaler is None) == (dtype is torch.bfloat16)


def test_it_trains_like_lightnings_plugin():
    runs = [fit(Net(), slopes(6), plugin) for plugin in (mixed(), fp16_plugin(init_scale=64))]
    assert_equal(*(run.model.state_dict() for run in runs))


@both
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_fused_optimizers_show_and_clip_true_gradients(plugin, algorithm):
    class Watching(Slope):
        def on_before_optimizer_step(self, optimizer):
            seen.append(self.a.grad.clone())

    seen, options = [], {"gradient_clip_val": 0.5, "gradient_clip_algorithm": algorithm}
    make = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    ours = fit(Watching(partial(make, fused=True)), slopes(4), plugin(), **options)
    assert_equal(seen, slopes(4))
    torch.testing.assert_close(fp32_weights(ours), fit(Slope(make), slopes(4), **options).model.state_dict())


def one_backward_two_steps(model, batch, index, first, second):
    model.zero_grad()
    model.manual_backward(model.loss(batch))
    first.step()
    second.step()


def one_optimizer_steps_twice(model, batch, index, first, second):
    for optimizer in (first, first, second):
        model.zero_grad()
        model.manual_backward(model.loss(batch))
        optimizer.step()


def second_accumulates(model, batch, index, first, second):
    model.manual_backward(model.loss(batch))
    for optimizer in (first, second) if index % 2 else (first,):
        optimizer.step()
        optimizer.zero_grad()


def steps_then_accumulates(model, batch, index, first, second):
    for optimizer in (first, second):
        model.manual_backward(model.loss(batch))
        optimizer.step()
        optimizer.zero_grad()


def clips_by_hand(model, batch, index, first, second):
    model.zero_grad()
    model.manual_backward(model.loss(batch))
    model.clip_gradients(first, 0.5, "norm")
    model.clip_gradients(second, 0.5, "value")
    first.step()
    second.step()


@both
@pytest.mark.parametrize(
    "script, shared",
    [
        (one_backward_two_steps, False),
        (one_backward_two_steps, True),
        (one_optimizer_steps_twice, False),
        (second_accumulates, False),
        (steps_then_accumulates, False),
        (clips_by_hand, False),
    ],
)
def test_manual_optimization_equals_fp32_while_the_scale_changes(plugin, script, shared):
    ours = fit(Manual(script, shared), slopes(4), plugin(growth_interval=1))
    assert ours.logger.column("precision/loss_scale") == [128, 256, 512, 1024]
    expected = fit(Manual(script, shared), slopes(4)).model.state_dict()
    rounding = 2e-5 if script is clips_by_hand and plugin is not mixed else 1e-6  # it clips fp16 gradients
    torch.testing.assert_close(fp32_weights(ours), expected, rtol=0, atol=rounding)


@both
def test_clipping_by_hand_hides_no_overflow_and_two_overflows_lower_the_scale_once(plugin):
    ours = fit(Manual(clips_by_hand), [torch.full((4,), math.inf)], plugin())
    assert_equal(fp32_weights(ours), Slope().state_dict())
    assert ours.logger.column("precision/loss_scale") == [32]
    assert ours.logger.column("precision/overflows") == [2]


@both
@pytest.mark.parametrize("callbacks", [lambda: [], lambda: [gk.GradClip(100)]])
def test_an_overflow_is_skipped_and_logged(plugin, callbacks):
    good = slopes(3)
    ours = fit(Slope(), [good[0], good[0] * math.inf, *good[1:]], plugin(), *callbacks())
    assert_equal(fp32_weights(ours), fit(Slope(), good).model.state_dict())
    assert ours.logger.column("precision/loss_scale") == [64, 32, 32, 32]
    assert ours.logger.column("precision/overflows") == [0, 1, 1, 1]


@both
def test_nan_on_every_step_ends_in_a_clear_error(plugin):
    trainer = make_trainer(plugins=plugin())
    with pytest.raises(RuntimeError, match="weights are intact"):
        trainer.fit(Slope(), iter([torch.full((4,), math.nan)] * 40))
    assert_equal(fp32_weights(trainer), Slope().state_dict())
    assert trainer.precision_plugin.scaler.get_scale() == 1


@both
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_step_that_returns_none_shows_true_gradients_and_is_left_out(plugin):
    class Skipping(Slope):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (0, 1, 3) else self.loss(batch)

        def on_before_optimizer_step(self, optimizer):
            seen.append(None if self.a.grad is None else self.a.grad.clone())

    seen, batches = [], slopes(6)
    ours = fit(Skipping(), batches, plugin(growth_interval=1), accumulate_grad_batches=2)
    assert_equal(seen, [None, batches[2] / 2, (batches[4] + batches[5]) / 2])
    assert ours.precision_plugin.scaler.get_scale() == 128


@pytest.mark.parametrize("kinds", [(mixed, fp16_plugin), (fp16_plugin, mixed), (mixed, mixed)])
def test_checkpoints_pass_between_the_plugins(kinds):
    def run(kind, epochs, start=None):
        trainer = make_trainer(plugins=kind(init_scale=64, growth_interval=3), max_epochs=epochs)
        trainer.fit(Net(), torch.utils.data.DataLoader(batches, None), ckpt_path=start, **WEIGHTS_ONLY)
        return trainer

    batches = [torch.full((4,), math.inf), *slopes(4)]
    run(kinds[0], 1).save_checkpoint("first.ckpt")
    resumed, whole = run(kinds[1], 2, "first.ckpt"), run(kinds[1], 2)
    assert_equal(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.precision_plugin.scaler.state_dict() == whole.precision_plugin.scaler.state_dict()
    if kinds == (mixed, mixed):
        assert resumed.logger.column("precision/overflows")[-1] == 2


def test_the_scale_survives_a_resume_that_changes_the_plugin():
    fit(Net(), slopes(2), fp16_plugin(init_scale=4, growth_interval=1)).save_checkpoint("stock.ckpt")
    for plugin in (mixed(), masters("16-true")):
        make_trainer(plugins=plugin).fit(Net(), iter([]), ckpt_path="stock.ckpt")
        assert plugin.scaler.get_scale() == 16


@both
def test_a_second_fit_adds_no_second_callback_and_the_plugin_pickles(plugin):
    trainer = fit(Slope(), slopes(2), plugin())
    count, trainer.fit_loop.max_epochs = len(trainer.callbacks), 2
    trainer.fit(trainer.model, iter(slopes(2)))
    assert len(trainer.callbacks) == count
    assert pickle.loads(pickle.dumps(trainer.precision_plugin)).scaler.get_scale() == 64


def test_a_stock_scaler_becomes_a_synced_one_in_place():
    scaler = torch.amp.GradScaler("cpu", init_scale=2)
    fit(Slope(), [torch.full((4,), math.nan)] * 3, gk.SyncedMixedPrecision("16-mixed", "cpu", scaler))
    assert scaler.get_scale() == 1


@pytest.mark.parametrize(
    "name, precision", [("SyncedMixedPrecision", "16-mixed"), ("MasterWeightsPrecision", "16-true")]
)
def test_the_old_import_name(name, precision):
    import pytorch_lightning

    import lightning_gradkit.pytorch_lightning as old

    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.a = torch.nn.Parameter(torch.zeros(4))

        def training_step(self, batch):
            return (self.a * batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    plugin, model = getattr(old, name)(precision, scaler=gk.SyncedGradScaler("cpu", 64)), Old()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pytorch_lightning.Trainer(plugins=plugin, max_epochs=1, gradient_clip_val=1, **options)
    trainer.fit(model, iter([torch.ones(4)]))
    assert model.a.tolist() == pytest.approx([-0.5] * 4)


def test_bad_set_ups_name_the_way_out():
    with pytest.raises(ValueError, match="16-mixed, bf16-mixed"):
        gk.SyncedMixedPrecision("16-true")
    with pytest.raises(ValueError, match="Remove scaler"):
        gk.SyncedMixedPrecision("bf16-mixed", scaler=gk.SyncedGradScaler("cpu"))
    with pytest.raises(TypeError, match="SyncedGradScaler"):
        gk.SyncedMixedPrecision(scaler=1024)
    with pytest.raises(ValueError, match="Leave device out"):
        fit(Slope(), slopes(1), gk.SyncedMixedPrecision(device="cuda"))
    with pytest.raises(ValueError, match="LBFGS"):
        fit(Slope(torch.optim.LBFGS), slopes(1), mixed())
    with pytest.raises(TypeError, match="use SyncedFSDPPrecision"):
        FSDPStrategy().precision_plugin = mixed()
    with pytest.raises(TypeError, match="precision='bf16-mixed'"):
        FSDPStrategy().precision_plugin = masters()
