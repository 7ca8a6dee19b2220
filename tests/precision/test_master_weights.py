import copy
import itertools
import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import lightning_gradkit as gk
from tests.support.trainers import make_trainer
from tests.support.versions import WEIGHTS_ONLY

from .models import Manual, Net, Slope, assert_equal, compact, fp32_weights, loop_with_masters, masters, sgd, slopes
from .test_mixed import fit, one_backward_two_steps

both = pytest.mark.parametrize("precision", ["bf16-true", "16-true"])


def assert_like_fp32(make_model, batches, plugin, callbacks=list, **options):
    ours = fit(make_model(), batches, plugin, *callbacks(), **options)
    reference = fit(make_model(), batches, None, *callbacks(), **options)
    assert_equal(fp32_weights(ours), reference.model.state_dict())
    return ours, reference


class Lookahead(torch.optim.SGD):
    """Copies the weights in its constructor, and calls its parent's ``step``."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["slow"] = parameter.detach().clone()

    def step(self, closure=None):
        loss = super().step(closure)
        for parameter, state in self.state.items():
            parameter.data = state["slow"].lerp_(parameter.data, 0.5).clone()
        return loss


@pytest.mark.parametrize(
    "make_optimizer",
    [
        sgd,
        torch.optim.AdamW,
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.RMSprop, foreach=True),
        partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
        torch.optim.NAdam,
        Lookahead,
    ],
)
def test_any_optimizer_equals_the_textbook_recipe(make_optimizer):
    trainer = fit(Net(make_optimizer), slopes(5), masters())
    weights = fp32_weights(trainer)
    assert_equal(weights, loop_with_masters(Net(make_optimizer), slopes(5)))
    assert_equal(trainer.model.state_dict(), {key: value.bfloat16() for key, value in weights.items()})
    states = trainer.optimizers[0].state.values()
    assert {value.dtype for state in states for value in state.values()} == {torch.float32}


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@both
def test_many_tiny_updates_move_a_layer_norm_gain(precision, accelerator):
    class Gain(Net):
        def training_step(self, batch, batch_idx):
            return self.layers[1].weight.sum()

    def gain(**options):
        model = Gain(partial(torch.optim.SGD, lr=1e-4))
        fit(model, slopes(80), accelerator=accelerator, devices=1, **options)
        return model.layers[1].weight[0].item()

    assert gain(precision=precision) == 1
    assert gain(plugin=masters(precision)) == pytest.approx(1 - 80e-4, abs=2**-9)


def test_only_real_floating_point_values_are_cast():
    class Typed(Slope):
        def training_step(self, batch, batch_idx):
            seen.extend(value.dtype for value in (*batch.values(), self.a, self.phase, self))
            return self.loss(batch["x"]) + self.phase.imag.sum()

    seen, model = [], Typed()
    model.phase = nn.Parameter(torch.tensor([1j]))
    batch = {"x": torch.ones(4), "label": torch.ones(1).long(), "image": torch.ones(1).byte()}
    fit(model, [batch], masters())
    assert seen == [torch.bfloat16, torch.int64, torch.uint8, torch.bfloat16, torch.complex64, torch.bfloat16]
    assert model.phase.item() == pytest.approx(0.99j)


@both
def test_groups_schedulers_ties_and_a_group_added_later(precision):
    class Busy(Slope):
        def __init__(self):
            super().__init__()
            self.twin, self.late = self.a, nn.Parameter(self.b.detach() / 3, requires_grad=False)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + ((self.twin + self.late) * batch).float().sum()

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.optimizers[0].add_param_group({"params": [self.late.requires_grad_()]})

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW([{"params": [self.a]}, {"params": [self.b], "weight_decay": 0.5}])
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    assert_like_fp32(Busy, slopes(5), masters(precision))


def toggles(model, batch, index, first, second):
    for optimizer, frozen in ((first, model.b), (second, model.a)):
        model.zero_grad()
        model.toggle_optimizer(optimizer)
        model.manual_backward(model.loss(batch))
        optimizer.step()
        assert frozen.grad is None
        model.untoggle_optimizer(optimizer)


def steps_bare_optimizers(model, batch, index, first, second):
    one_backward_two_steps(model, batch, index, first.optimizer, second.optimizer)


def steps_with_closures(model, batch, index, first, second):
    def closure():
        assert model.a.dtype == model.b.dtype == batch.dtype
        model.zero_grad()
        model.manual_backward(model.loss(batch))

    first.step(closure=closure)
    second.optimizer.step(closure)


@pytest.mark.parametrize("script", [toggles, one_backward_two_steps, steps_bare_optimizers, steps_with_closures])
def test_several_optimizers(script):
    assert_like_fp32(partial(Manual, script), slopes(3), masters())


class Wrapper(torch.optim.Optimizer):
    """Skips ``Optimizer.__init__``, and so has no step hooks."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = (
            inner,
            inner.param_groups,
            inner.state,
            inner.defaults,
        )

    def step(self, closure=None):
        return self.inner.step(closure)


class Wrapped(Manual):
    def configure_optimizers(self):
        return [Wrapper(optimizer) for optimizer in super().configure_optimizers()]


@pytest.mark.parametrize("script", [steps_bare_optimizers, steps_with_closures])
def test_a_bare_step_of_a_wrapper_without_hooks_reaches_the_masters(script):
    ours, reference = (fit(Wrapped(script), slopes(3), plugin) for plugin in (masters(), None))
    assert_equal(gk.fp32_state_dict(ours), reference.model.state_dict())


def test_a_wrapper_without_hooks_trains_on_after_its_bare_step_has_raised():
    def survives(model, batch, index, first, second):
        with pytest.raises(ZeroDivisionError):
            first.optimizer.step(lambda: 1 / 0)
        with pytest.raises(TypeError):
            first.optimizer.step(unknown=True)
        assert model.a.dtype == batch.dtype
        steps_bare_optimizers(model, batch, index, first, second)

    ours, reference = (fit(Wrapped(survives), slopes(3), plugin) for plugin in (masters(), None))
    assert_equal(gk.fp32_state_dict(ours), reference.model.state_dict())


def test_a_bare_step_gets_its_other_arguments_as_they_are():
    class TakesMore(torch.optim.SGD):
        def step(self, closure=None, other=None):
            given.append((closure, other))

    class Passes(Manual):
        def configure_optimizers(self):
            return [TakesMore([self.a]), TakesMore([self.b])]

    def script(model, batch, index, first, second):
        first.optimizer.step(None, print)
        second.optimizer.step(model)

    given, model = [], Passes(script)
    fit(model, slopes(1), masters())
    assert given == [(None, print), (model, None)]


def test_lbfgs_evaluates_the_half_model_at_each_new_point():
    class Bowl(Slope):
        def training_step(self, batch, batch_idx):
            assert self.a.dtype is torch.bfloat16
            return (self.a - batch).float().square().sum()

    model = Bowl(torch.optim.LBFGS)
    fit(model, slopes(1), masters())
    torch.testing.assert_close(model.a.float(), slopes(1)[0], atol=0.02, rtol=0)


@both
def test_clippers_guards_and_layer_names_see_fp32(precision):
    def callbacks():
        return [gk.GradClip(0.5), gk.NonFiniteGuard(), gk.GradMonitor()]

    batches = [*slopes(2), torch.full((4,), math.nan), *slopes(2, seed=1)]
    ours, reference = assert_like_fp32(Slope, batches, masters(precision), callbacks)
    keys = {key for row in reference.logger.rows for key in row if "norm" in key or "layer" in key}
    assert any("layer" in key for key in keys)
    assert all(ours.logger.column(key) == reference.logger.column(key) for key in keys)


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("last_returns_none", [False, True])
def test_accumulation_adds_up_in_fp32(last_returns_none):
    class Summing(Slope):
        def training_step(self, batch, batch_idx):
            return None if last_returns_none and batch_idx % 8 == 7 else self.loss(batch)

    # In bf16, 256 + 1 is 256.
    batches = [torch.full((4,), value) for value in (256.0, 1, 1, 1, 1, 1, 1, 0)] * 2
    assert_like_fp32(Summing, batches, masters(), accumulate_grad_batches=8)


def test_an_edit_between_steps_reaches_the_masters():
    class Clamped(Slope):
        def on_train_batch_end(self, *args):
            self.a.data[0] = 0.5

    assert_like_fp32(Clamped, slopes(4), masters())


def test_sparse_gradients():
    class Table(Slope):
        def training_step(self, batch, batch_idx):
            rows = nn.functional.embedding(torch.tensor([1, 1, 2]), self.table, sparse=True)
            return (rows * batch).float().sum()

    def make():
        model = Table(lambda _: torch.optim.SparseAdam([model.table]))
        model.table = nn.Parameter(torch.linspace(0, 1, 12).view(3, 4))
        return model

    assert_like_fp32(make, slopes(3), masters())


@pytest.mark.slow
def test_a_compiled_model_equals_an_eager_one():
    model = Net()
    model.layers = torch.compile(model.layers, backend="aot_eager")
    weights = fp32_weights(fit(model, slopes(3), masters()))
    assert_equal(list(weights.values()), list(loop_with_masters(Net(), slopes(3)).values()))


def run(plugin, epochs, start=None, model=None, *callbacks):
    trainer = make_trainer(*callbacks, plugins=plugin, max_epochs=epochs)
    trainer.fit(
        model or Net(seed=int(start is not None)),
        DataLoader(slopes(3), None),
        ckpt_path=start,
        **WEIGHTS_ONLY,
    )
    return trainer


@both
def test_resume_is_bit_exact(precision):
    plugin = partial(masters, precision, growth_interval=2)
    run(plugin(), 1).save_checkpoint("first.ckpt")
    resumed, whole = run(plugin(), 2, "first.ckpt"), run(plugin(), 2)
    assert_equal(fp32_weights(resumed), fp32_weights(whole))
    assert_equal(*(trainer.optimizers[0].state_dict()["state"] for trainer in (resumed, whole)))
    assert resumed.logger.rows == whole.logger.rows[3:]


@pytest.mark.parametrize("cast_already", [False, True])
def test_an_fp32_checkpoint_starts_a_run(cast_already):
    def run_slope(plugin, epochs, start=None, dtype=torch.float32):
        return run(plugin, epochs, start, Slope(torch.optim.AdamW, seed=int(bool(start))).to(dtype))

    run_slope(None, 1).save_checkpoint("fp32.ckpt")
    resumed = run_slope(masters(), 2, "fp32.ckpt", torch.bfloat16 if cast_already else torch.float32)
    assert_equal(fp32_weights(resumed), run_slope(None, 2).model.state_dict())


@pytest.mark.parametrize("plugin", [masters, compact])
def test_a_lazy_layer_trains_and_a_metric_keeps_its_sums(plugin):
    model = Net()
    model.layers[0], model.mean = nn.LazyLinear(8), torchmetrics.MeanMetric()
    weight = gk.fp32_state_dict(fit(model, slopes(2), plugin()))["layers.0.weight"]
    assert not torch.equal(weight, model.layers[0].weight.float())
    assert [getattr(model.mean, name).dtype for name in model.mean._defaults] == [torch.float32] * 2


def test_layers_built_in_configure_model_keep_their_digits():
    class Late(Slope):
        def configure_model(self):
            self.a = nn.Parameter(torch.linspace(1, 1.001, 4))

    assert_like_fp32(Late, slopes(2), masters())


@pytest.mark.parametrize("widen", [False, True])
def test_masters_outlive_validation_and_a_second_fit(widen):
    make = partial(torch.optim.SGD, lr=1e-3)
    trainer, model = make_trainer(plugins=masters()), Net(make)
    for epochs in (1, 2):
        trainer.validate(model, DataLoader(slopes(1), None), verbose=False)
        trainer.fit_loop.max_epochs, trainer.limit_val_batches = epochs, 0
        trainer.fit(model.float() if widen else model, DataLoader(slopes(3), None))
        trainer.limit_val_batches = 1
    assert_equal(fp32_weights(trainer), loop_with_masters(Net(make), slopes(3) * 2))


@both
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_snapshot_in_mid_run_is_restored_in_any_order(precision, order):
    class GoBack(pl.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            owners = [model, trainer.precision_plugin, trainer.optimizers[0]]
            if batch_idx == 2:
                self.states = [copy.deepcopy(owner.state_dict()) for owner in owners]
            elif batch_idx == 4:
                for index in order:
                    owners[index].load_state_dict(self.states[index])

    batches, plugin = slopes(6), partial(masters, precision, growth_interval=1)
    ours, reference = fit(Net(), batches, plugin(), GoBack()), fit(Net(), batches[:2] + batches[4:], plugin())
    assert_equal(*(run.precision_plugin.state_dict()["masters"] for run in (ours, reference)))
    assert ours.precision_plugin.state_dict().get("scale") == (1024 if precision == "16-true" else None)


def test_a_checkpoint_of_swapped_in_weights_does_not_change_the_run():
    class SaveAnAverage(pl.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            live = copy.deepcopy(model.state_dict())
            model.load_state_dict({name: value / 2 for name, value in live.items()})
            assert_equal(fp32_weights(trainer), {name: value.float() / 2 for name, value in live.items()})
            model.load_state_dict(live)

    assert_equal(*(fp32_weights(fit(Net(), slopes(3), masters(), *extra)) for extra in ([SaveAnAverage()], [])))


def test_an_exception_in_the_step_leaves_a_half_precision_model():
    class Failing(Net):
        def on_before_optimizer_step(self, optimizer):
            raise KeyError("stop")

    model, trainer = Failing(), make_trainer(plugins=masters())
    with pytest.raises(KeyError, match="stop"):
        trainer.fit(model, iter(slopes(1)))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert "load_state_dict" not in vars(trainer.optimizers[0])
    assert_equal(fp32_weights(trainer), Net().state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_step_by_hand_in_a_compiled_module_keeps_the_swap_out_of_the_graph():
    def weights(prepare):
        return fp32_weights(fit(prepare(Manual(one_backward_two_steps)), slopes(2), masters()))

    assert_equal(weights(partial(torch.compile, backend="eager")), weights(lambda model: model))
