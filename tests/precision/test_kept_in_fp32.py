import copy
import io
import warnings
from contextlib import ExitStack
from functools import partial

import pytest
import pytorch_lightning
import pytorch_optimizer
import schedulefree
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import lightning_gradkit as gk
import lightning_gradkit.pytorch_lightning as old_name
from lightning_gradkit.precision import digits
from tests.support.trainers import make_trainer
from tests.support.versions import WEIGHTS_ONLY

from .models import Manual, Net, Slope, assert_equal, fp32_weights, masters, slopes
from .test_mixed import fit, one_backward_two_steps


def keeping(names, precision="bf16-true"):
    scaler = gk.SyncedGradScaler("cpu", init_scale=64) if precision == "16-true" else None
    return gk.MasterWeightsPrecision(precision, scaler=scaler, keep_fp32=names)


def advice(model, plugin, steps=8):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, slopes(steps), plugin, log_every_n_steps=50)
    return [str(each.message) for each in caught if "keep_fp32" in str(each.message)]


class Averaged(Net):
    def __init__(self, update):
        super().__init__()
        self.average, self.update = copy.deepcopy(self.layers).requires_grad_(False), update

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        for average, live in zip(self.average.parameters(), self.layers.parameters(), strict=True):
            self.update(average, live.to(average.dtype))


UPDATES = {
    "all_rounded_away": lambda average, live: average.lerp_(live, 1e-6),
    "through_data": lambda average, live: average.data.mul_(0.99).add_(live, alpha=0.01),
    "assigned": lambda average, live: setattr(average, "data", 0.99 * average + 0.01 * live),
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_average_in_half_precision_is_named_once(update):
    (text,) = advice(Averaged(UPDATES[update]), masters())
    assert "keep_fp32='average'" in text


def test_an_average_in_a_buffer_is_named():
    class Centered(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.center = 0.9 * self.center + 0.1 * batch

    model = Centered()
    model.register_buffer("center", torch.zeros(4))
    (text,) = advice(model, masters())
    assert "keep_fp32='center'" in text


def test_frozen_thawed_and_normalizing_layers_bring_no_warning():
    class Ordinary(Net):
        def training_step(self, batch, batch_idx):
            return self.layers(self.norm(batch.expand(3, 4) * self.rows)).float().square().mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.layers[3].requires_grad_(batch_idx in (2, 5))

    model = Ordinary(partial(torch.optim.SGD, lr=0.1))
    model.norm = nn.BatchNorm1d(4)
    model.register_buffer("rows", torch.arange(3.0)[:, None])
    model.layers[0].requires_grad_(False)
    model.layers[3].requires_grad_(False)
    assert advice(model, masters(), steps=16) == []


def test_a_pruning_mask_is_no_stalled_average():
    class Pruned(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 3 == 0:
                prune.l1_unstructured(self.layers[0], "weight", amount=1)

    model = Pruned(partial(torch.optim.SGD, lr=0.1))
    assert advice(model, masters(), steps=16) == []
    assert (model.layers[0].weight_mask == 0).sum() == 6


def test_a_kept_average_follows_the_weights_and_can_be_called():
    expected, seen = {}, []

    class Checked(Averaged):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            super().on_train_batch_end()
            expected["weight"] = 0.999 * expected["weight"] + 0.001 * self.layers[0].weight.double()
            seen.append(self.average(batch).dtype)

    model = Checked(lambda average, live: average.lerp_(live, 0.001))
    expected["weight"] = model.average[0].weight.double()
    assert advice(model, keeping("average"), steps=30) == []
    torch.testing.assert_close(model.average[0].weight.double(), expected["weight"], atol=1e-6, rtol=0)
    assert set(seen) == {torch.bfloat16}


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 10_000 ** -(torch.arange(1, 5) / 5), persistent=False)

    def forward(self, x):
        positions = torch.linspace(4000, 4002, 3)  # in the default dtype
        return x * torch.outer(positions, self.inv_freq).cos()


class Rotating(Net):
    def __init__(self):
        super().__init__()
        self.rotary = Rotary()

    def training_step(self, batch, batch_idx):
        self.table = self.rotary(torch.ones_like(batch))
        return self.layers(self.table.to(batch.dtype)).float().square().mean()


def test_rotary_frequencies_are_named_and_can_be_kept():
    exact = Rotary()(torch.ones(4))
    (text,) = advice(model := Rotating(), masters(), steps=1)
    assert "rotary.inv_freq" in text
    assert (model.table - exact).abs().max() > 0.1
    model = Rotating()
    assert advice(model, keeping("rotary"), steps=1) == []
    assert_equal(model.table, exact.bfloat16())
    fit(model := Rotating(), slopes(1), keeping("*.inv_freq"))
    assert_equal(model.rotary.inv_freq, Rotary().inv_freq)


class Language(Net):
    def __init__(self):
        super().__init__()
        self.embedding, self.recurrent, self.head = nn.Embedding(5, 4), nn.GRU(4, 4), nn.Linear(4, 5)
        self.blocks = nn.ModuleList([nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)])
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        states, _ = self.recurrent(input=self.layers(self.embedding(tokens)))
        return self.head(self.blocks[0](states[None]))

    def training_step(self, batch, batch_idx):
        return self(torch.arange(4)).float().square().mean()


@pytest.mark.parametrize("names", ["head", "recurrent", "blocks", "*.norm1", ["layers.1.weight", "layers.1.bias"]])
def test_a_kept_part_runs_in_the_fit_in_copies_and_after_another_cast(names):
    model, tokens = Language(), torch.arange(4)
    reference = copy.deepcopy(model)
    trainer = fit(model, slopes(2), keeping(names))
    fit(reference, slopes(2), None)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32, torch.bfloat16}
    torch.testing.assert_close(fp32_weights(trainer), reference.state_dict(), atol=5e-3, rtol=0)
    model.trainer = None
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), model):
        with torch.no_grad():
            assert twin.eval()(tokens).dtype == torch.bfloat16
            torch.testing.assert_close(twin.float()(tokens), reference.eval()(tokens), atol=0.1, rtol=0)
            assert twin.bfloat16()(tokens).dtype == torch.bfloat16


@pytest.mark.slow
def test_a_kept_part_compiles_into_one_graph():
    model, eager = Net(), Net()
    model.layers = torch.compile(model.layers, backend="eager", fullgraph=True)
    ours, theirs = (fp32_weights(fit(each, slopes(2), keeping("layers.1"))) for each in (model, eager))
    assert_equal(list(ours.values()), list(theirs.values()))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_a_kept_parameter_in_two_optimizers_is_unscaled_once(precision):
    make = partial(Manual, one_backward_two_steps, shared=True)
    ours = fit(make(), slopes(3), keeping("a", precision))
    assert_equal(fp32_weights(ours), fit(make(), slopes(3), None).model.state_dict())


@pytest.mark.parametrize(("first", "second"), [("a", "a"), (None, "a"), ("a", None)])
def test_a_resume_loses_no_digit_even_if_the_kept_parts_change(first, second):
    fit(Slope(), slopes(3), keeping(first)).save_checkpoint("first.ckpt")
    resumed = make_trainer(plugins=keeping(second), max_epochs=2)
    resumed.fit(Slope(seed=1), DataLoader(slopes(3), None), ckpt_path="first.ckpt", **WEIGHTS_ONLY)
    assert_equal(fp32_weights(resumed), fit(Slope(), slopes(3) * 2, None).model.state_dict())


def test_a_name_that_matches_nothing_is_refused_with_the_likely_one():
    with pytest.raises(ValueError, match=r"keep_fp32='inv_freq'.*'\*\.inv_freq' for rotary\.inv_freq"):
        fit(Rotating(), slopes(1), keeping("inv_freq"))


@pytest.mark.parametrize("wrapped", [False, True], ids=["bare", "self.optimizers()"])
@pytest.mark.parametrize(
    "kind", [schedulefree.AdamWScheduleFree, schedulefree.SGDScheduleFree, pytorch_optimizer.ScheduleFreeAdamW]
)
def test_schedule_free_switches_its_points_as_in_fp32(kind, wrapped):
    class Switching(Slope):
        def on_train_epoch_start(self):
            self.optimizers(use_pl_optimizer=wrapped).train()

        def on_validation_start(self):
            self.optimizers(use_pl_optimizer=wrapped).eval()

        def validation_step(self, batch, batch_idx):
            self.validated = self.a.detach().bfloat16().clone()

    def run(plugin):
        trainer, model = make_trainer(plugins=plugin, max_epochs=3), Switching(partial(kind, lr=0.01))
        trainer.fit(model, DataLoader(slopes(3), None), DataLoader(slopes(1), None))
        averaged = fp32_weights(trainer)
        trainer.optimizers[0].train()
        in_training = copy.deepcopy(fp32_weights(trainer))
        trainer.validate(model, DataLoader(slopes(1), None), verbose=False)
        return averaged, in_training, model.validated, fp32_weights(trainer)

    ours, theirs = run(masters()), run(None)
    assert_equal(ours, theirs)
    assert not torch.equal(ours[0]["a"], ours[1]["a"])


def test_sharpness_aware_steps_reach_the_masters():
    class TwoPass(Slope):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for step in (self.optimizers().first_step, self.optimizers().second_step):
                self.manual_backward(self.loss(batch))
                step(zero_grad=True)

    make = partial(TwoPass, lambda parameters: pytorch_optimizer.SAM(parameters, torch.optim.SGD, lr=1e-4))
    assert_equal(fp32_weights(fit(make(), slopes(3), masters())), fit(make(), slopes(3), None).model.state_dict())


@pytest.mark.parametrize("may_wait", [False, True])
def test_joined_merging_equals_merging_one_by_one(monkeypatch, may_wait):
    originals = [torch.randn(7), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(6, 5).T]
    originals += [torch.tensor([torch.inf, torch.nan, 1.001]), torch.randn(()), torch.randn(0), torch.randn(200)]
    halves = [master.bfloat16() for master in originals]
    edits = [torch.rand(master.shape) < 0.5 for master in originals]
    for half, edited in zip(halves, edits, strict=True):
        half.masked_fill_(edited, 9.0)
    merged = [master.clone() for master in originals]
    monkeypatch.setattr(digits, "is_host", lambda device: False)
    monkeypatch.setattr(digits, "chunks", partial(digits.chunks, entries=125))
    digits.merge_all_(dict(zip(halves, merged, strict=True)), may_wait)
    expected = [master.masked_fill(edited, 9.0) for master, edited in zip(originals, edits, strict=True)]
    torch.testing.assert_close(merged, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["MasterWeightsPrecision", "SyncedMixedPrecision"])
def test_a_plugin_from_the_other_import_name_is_refused_with_the_right_one(name):
    with pytest.raises(Exception, match=r"import lightning_gradkit\.pytorch_lightning as gk") as first:
        pytorch_lightning.Trainer(plugins=[getattr(gk, name)()])
    with pytest.raises(Exception, match="import lightning_gradkit as gk") as second:
        make_trainer(plugins=[getattr(old_name, name)()])
    assert "FSDP" not in f"{first.value}{second.value}"


def test_a_step_of_148_tensors_takes_few_launches_and_no_wait(twin):
    class Wide(Slope):
        def __init__(self):
            super().__init__()
            self.more = nn.ParameterList(torch.ones(4) for _ in range(146))

        def loss(self, batch):
            return sum((parameter * batch).float().sum() for parameter in self.parameters())

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.trace = tracing.enter_context(twin.traced())
            if batch_idx == 4:
                tracing.close()

    with ExitStack() as tracing:
        fit(model := Wide(), slopes(5), masters(), log_every_n_steps=50)
    assert 0 < model.trace.of_kit("launch").total() <= 20
    assert not model.trace.of_kit("wait")


def test_a_guarded_run_on_a_device_merges_only_after_an_edit(twin):
    class Edited(Slope):
        def on_train_batch_start(self, batch, batch_idx):
            tracing.close()
            traces.append(tracing.enter_context(twin.traced()))
            if batch_idx == 2:
                self.a.data[:1] = self.b.data[:1] * 0

    traces = []
    with ExitStack() as tracing:
        trainer = fit(Edited(), slopes(4), masters(), gk.NonFiniteGuard())
        expected = fit(Edited(), slopes(4), accelerator="cpu").model.state_dict()
    merges = [sum(name == "where" and "digits" in line for line, name in t.of_kit("launch")) for t in traces[:4]]
    assert merges == [0, 0, 1, 0]
    assert_equal(gk.fp32_state_dict(trainer), expected)


def test_lookahead_swaps_its_slow_weights_without_losing_digits():
    class Swapping(Slope):
        def on_train_batch_end(self, *args):
            self.optimizers().backup_and_load_cache()
            self.slow = self.a.detach().bfloat16().clone()
            self.optimizers().clear_and_load_backup()

    def run(plugin):
        model = Swapping(lambda parameters: pytorch_optimizer.Lookahead(torch.optim.SGD(parameters, lr=0.01), k=3))
        return fp32_weights(fit(model, slopes(5), plugin)), model.slow

    assert_equal(run(masters()), run(None))
