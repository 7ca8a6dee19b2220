"""Checkup as a guest: what it leaves alone, what it costs, and how it fails."""

import copy
import inspect
import json
import pickle
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import lightning_gradkit as gk
from benchmarks.gallery import gradients, layers, losses, threads, train
from benchmarks.gallery.base import FEATURES, WIDTH, Classifier, Manual, Regressor
from lightning_gradkit.checkup.checks import CHECKS, Broadcast
from tests.support.models import Regression, flat_weights, make_batches
from tests.support.ranks import on_ranks
from tests.support.trainers import Incidents, fit, fp16_plugin, make_trainer
from tests.support.versions import WEIGHTS_ONLY, fully_shard

pytestmark = pytest.mark.filterwarnings("ignore:.*(eval mode|target size|validation_step)")
NO_WEIGHTED_L1 = "weight" not in inspect.signature(F.l1_loss).parameters
TRACED = {"loss_input", "broadcast", "batch_dimension", "dead_units", "sees_answer", "labels", "padding", "data_order"}


def checks_of(checkup):
    return [finding["check"] for finding in checkup.findings]


class SelfDistillation(layers.Sequences):
    """Its teacher's pass takes torch's fused attention path, which any hook on a layer, or a mode, turns off."""

    validates = True

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
        self.mixer = nn.TransformerEncoder(layer, 1)
        self.calls = 0

    def features(self, x):
        self.calls += 1
        padding = (torch.arange(self.length) >= 4).expand(len(x), -1)
        return self.mixer(self.body(x), src_key_padding_mask=padding).mean(1)

    def loss(self, x, y):
        was_training = self.training
        with torch.no_grad():
            wanted = self.eval().features(x)
        self.train(was_training)
        features = checkpoint(self.features, x, use_reentrant=False)
        return F.cross_entropy(self.head(features), y) + F.mse_loss(features, wanted)


class SelfDistillationByOneLayer(SelfDistillation):
    def __init__(self):
        super().__init__()
        self.mixer = self.mixer.layers[0]


class WeightedL1(Regressor):
    """torch leaves the weight out when it hands this call to a mode."""

    def loss(self, x, y):
        return F.l1_loss(self(x).squeeze(1), y, weight=x[:, 0].abs())


class ManualWithDropout(Manual, layers.Regularised):
    pass


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (SelfDistillation, dict),
        (SelfDistillationByOneLayer, dict),
        pytest.param(WeightedL1, dict, marks=pytest.mark.skipif(NO_WEIGHTED_L1, reason="new in torch 2.6")),
        (layers.Regularised, lambda: {"precision": "bf16-mixed", "gradient_clip_val": 0.1}),
        (layers.Regularised, lambda: {"precision": "bf16-true", "accumulate_grad_batches": 3}),
        (layers.Regularised, lambda: {"precision": "64-true", "num_sanity_val_steps": 2}),
        (ManualWithDropout, lambda: {"plugins": [fp16_plugin()]}),
    ],
)
def test_weights_random_streams_and_calls_are_those_of_a_stock_run(case, options):
    ends = []
    checkup = gk.Checkup()
    for callbacks in ([], [checkup, gk.ActivationMonitor(log_every_n_steps=2)]):
        model = train(case, *callbacks, limit_train_batches=6, max_epochs=2, **options())
        ends.append((flat_weights(model).tolist(), torch.rand(1).item(), getattr(model, "calls", 0)))
    assert ends[0] == ends[1]
    assert (checkup.findings, checkup.not_run) == ([], {})


def test_a_module_copies_and_pickles_in_the_middle_of_a_traced_step():
    class Copying(Classifier):
        def loss(self, x, y):
            for twin in (copy.deepcopy(self.body), pickle.loads(pickle.dumps(self.body))):
                assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in twin.modules())
                assert torch.equal(twin(x), self.body(x))
            return super().loss(x, y)

    train(Copying, checkup := gk.Checkup(), gk.ActivationMonitor(log_every_n_steps=1), max_steps=4)
    assert (checkup.findings, checkup.not_run) == ([], {})


def test_an_exception_in_a_traced_step_leaves_torch_as_it_was():
    class Failing(Classifier):
        def loss(self, x, y):
            return super().loss(x, y) / float(1 / (self.global_step - 2))

    model = Failing()
    with pytest.raises(ZeroDivisionError):
        fit(model, list(model.training_data()), gk.Checkup())
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert not any(layer._forward_hooks or vars(layer._forward_hooks) for layer in model.modules())


def test_an_exception_in_a_traced_validation_leaves_torch_as_it_was():
    class Failing(Classifier):
        validates = True

        def validation_step(self, batch, batch_idx):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(Failing, gk.Checkup(), limit_train_batches=2)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_its_one_patch_lasts_only_while_it_looks():
    class Thawing(gradients.UnusedLayer):
        def training_step(self, batch, batch_idx):
            patched.append(sorted({"training_step", "validation_step"} & vars(self.trainer.strategy).keys()))
            assert sys.getprofile() is None
            self.head.bias.requires_grad_(self.global_step < 100)
            return super().training_step(batch, batch_idx)

    patched = []
    train(Thawing, gk.Checkup(), max_epochs=5)
    assert patched == [["training_step"]] * 96 + [[]] * 16 + [["training_step"]] * 13


def compiled(where, backend):
    class Compiled(losses.SoftmaxLayerBeforeCrossEntropy, *[Manual] * (where == "manual step")):
        def setup(self, stage):
            if where == "module":
                self.body = torch.compile(self.body, backend=backend)
            elif where == "in place":
                self.forward = torch.compile(self.forward, backend=backend)
            elif where.endswith("step"):
                self.training_step = torch.compile(self.training_step, backend=backend)
            elif where == "hidden":
                self.hidden = [torch.compile(lambda x: self.head(self.body(x)), backend=backend)]

        def loss(self, x, y):
            return self.criterion(self.hidden[0](x) if where == "hidden" else self(x), y)

        def extra_callbacks(self):
            return [gk.DelayedCompile("body", 2, backend=backend)] if where == "delayed" else []

    return Compiled


@pytest.mark.parametrize(
    "where", ["module", "in place", "step", pytest.param("manual step", marks=pytest.mark.slow), "hidden", "delayed"]
)
def test_nothing_is_compiled_again_and_blind_checks_are_listed(where):
    ends = []
    checkup, incidents = gk.Checkup(), Incidents()
    for callbacks in ([], [checkup, incidents]):
        torch.compiler.reset()
        counter = CompileCounter()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*global hooks")
            model = train(compiled(where, counter), *callbacks, max_steps=14)
        ends.append((counter.frame_count, counter.op_count, flat_weights(model).tolist()))
    assert ends[0] == ends[1]
    assert ends[0][0] > 0
    assert set(checkup.not_run) == TRACED
    (listed,) = [incident for incident in incidents.seen if incident.kind == "checks_not_run"]
    assert listed.details["checks"] == checkup.not_run
    assert checks_of(checkup) == (
        [] if where in ("step", "manual step", "hidden") else ["loss_input"]
    )  # where the loss is outside


def test_a_compiled_optimizer_step_is_not_compiled_again():
    """Dynamo follows it into the closure, and so into the training step."""

    class CompiledStep(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.head.parameters(), 0.1)
            optimizer.step = torch.compile(optimizer.step, backend=counter)
            return optimizer

        def on_train_batch_end(self, outputs, batch, batch_idx):
            counts.append(torch._dynamo.utils.counters["frames"]["total"])

    torch.compiler.reset()
    counter, counts = CompileCounter(), []
    with pytest.warns(gk.GradKitWarning, match="ActivationMonitor logs nothing"):
        train(CompiledStep, checkup := gk.Checkup(), gk.ActivationMonitor(log_every_n_steps=4), max_steps=9)
    assert counter.frame_count > 0
    assert counts[-1] == counts[2]
    assert set(checkup.not_run) == TRACED


def test_a_flat_loss_points_to_an_earlier_finding():
    train(gradients.LossWrappedAnew, checkup := gk.Checkup(), max_steps=64)
    assert checks_of(checkup) == ["no_gradient", "not_learning"]
    assert "no_gradient may be the cause" in checkup.findings[1]["message"]


def test_a_check_that_fails_is_listed_and_the_others_go_on(monkeypatch, caplog):
    monkeypatch.setattr(Broadcast, "on_call", lambda self, call: 1 / 0)
    model = train(losses.LogitsIntoNLL, checkup := gk.Checkup(), max_steps=8)
    assert model.global_step == 8
    assert checks_of(checkup) == ["loss_input"]
    assert list(checkup.not_run) == ["broadcast"]
    assert "could not run broadcast" in caplog.text
    assert "broadcast" not in checkup.checks_run
    assert "ZeroDivisionError" in checkup.not_run["broadcast"]


def test_an_error_in_the_shared_part_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr("lightning_gradkit.checkup.run.WatchedRun.after_update", lambda *_: 1 / 0)
    assert train(Classifier, checkup := gk.Checkup(), max_steps=8).global_step == 8
    assert len(checkup.not_run) == len(CHECKS)


def test_a_missing_private_name_makes_it_stand_down(monkeypatch):
    monkeypatch.delattr(torch.utils.checkpoint, "_CachingTorchDispatchMode")
    with pytest.warns(gk.GradKitWarning, match="_CachingTorchDispatchMode"):
        assert train(Classifier, checkup := gk.Checkup(), max_steps=8).global_step == 8
    assert (len(checkup.not_run), checkup.checks_run) == (len(CHECKS), [])


def test_a_run_that_is_too_short_gets_no_clean_bill():
    train(Classifier, checkup := gk.Checkup(), fast_dev_run=True)
    assert checkup.checks_run == []
    assert {"loss_input", "not_in_optimizer", "not_learning"} <= set(checkup.too_short)
    train(Classifier, checkup, max_steps=20)
    assert checkup.too_short == ["not_learning"]
    assert {"loss_input", "not_updated", "data_order"} <= set(checkup.checks_run)
    assert not {"replica_drift", "sees_answer", "validation_data"} & {*checkup.checks_run, *checkup.undecided}


def test_steps_that_lightning_does_not_see_get_no_clean_bill():
    class Raw(Manual, gradients.HeadLeftOut):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.loss(*batch).backward()
            self.optimizers(use_pl_optimizer=False).step()

    train(Raw, checkup := gk.Checkup(), max_epochs=1)
    assert set(checkup.not_run) == {"not_in_optimizer", "no_gradient", "not_updated", "stale_gradients"}


def test_an_inner_optimizer_that_is_never_cleared():
    class Outer(torch.optim.SGD):
        def step(self, closure):
            loss = super().step(closure)
            self.inner.step()
            return loss

    class Nested(Classifier):
        def configure_optimizers(self):
            optimizer = Outer(self.body.parameters(), 0.01)
            optimizer.inner = self.optimizer(self.head.parameters())
            return optimizer

    train(Nested, checkup := gk.Checkup(), max_steps=40)
    assert [(each["check"], each["names"]) for each in checkup.findings] == [
        ("stale_gradients", ["head.weight", "head.bias"])
    ]


def test_half_weights_under_a_mixed_precision_are_told_to_become_floats():
    class Half(gradients.RoundedAwayInBf16):
        def __init__(self):
            super().__init__()
            self.bfloat16()

    train(Half, checkup := gk.Checkup(), incidents := Incidents(), max_steps=32, precision="bf16-mixed")
    (details,) = [incident.details for incident in incidents.seen]
    assert details["cure"].startswith("Call model.float()")
    assert checkup.findings[0]["message"].startswith(f"{details['headline']}. ")


def test_a_loss_that_fell_to_chance_is_not_said_never_to_have_fallen():
    class Frequencies(Classifier):
        lr = 1e-2

        def examples(self, count):
            return torch.zeros(count, FEATURES), torch.multinomial(torch.tensor([4.0, 2, 1, 1]), count, True)

    train(Frequencies, checkup := gk.Checkup(ignore="dead_units"), max_epochs=8)
    assert [finding["headline"][:22] for finding in checkup.findings] == ["The loss has stalled a"]


def test_a_finding_names_the_line_of_the_users_code():
    train(losses.SquaredErrorByHand, checkup := gk.Checkup(), max_steps=3)
    line = losses.SquaredErrorByHand.loss.__code__.co_firstlineno + 1
    assert [finding["names"] for finding in checkup.findings] == [[f"losses.py:{line}"]]


@pytest.mark.parametrize(
    ("ignore", "names"),
    [((), ["head.weight", "head.bias"]), ("Not_In_Optimizer", None), (["not_in_optimizer:*.bias"], ["head.weight"])],
)
def test_ignore_takes_a_check_or_some_of_its_names(ignore, names):
    train(gradients.HeadLeftOut, checkup := gk.Checkup(ignore), max_steps=5)
    assert [finding["names"] for finding in checkup.findings] == ([names] if names else [])


@pytest.mark.parametrize("ignore", ["dead_unit", [3], "schedule:"])
def test_an_unknown_check_is_refused(ignore):
    with pytest.raises(ValueError, match="ignore"):
        gk.Checkup(ignore)


def test_a_resumed_run_does_not_repeat_a_finding():
    model = train(losses.LogitsIntoNLL, first := gk.Checkup(), max_steps=4)
    model.trainer.save_checkpoint("middle.ckpt")
    incidents, resumed = Incidents(), gk.Checkup()
    trainer = pl.Trainer(accelerator="cpu", callbacks=[resumed, incidents], max_steps=10, logger=False)
    trainer.fit(losses.LogitsIntoNLL(), model.training_data(), ckpt_path="middle.ckpt", **WEIGHTS_ONLY)
    assert checks_of(first) == ["loss_input"]
    assert resumed.findings == first.findings
    assert incidents.seen == []


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_sample_still_silences_its_finding(version):
    checkup = gk.Checkup()
    checkup.load_state_dict(
        json.loads((Path(__file__).parents[1] / "samples" / f"checkup_v{version}.json").read_text())
    )
    train(gradients.HeadLeftOut, checkup, incidents := Incidents(), max_steps=5)
    assert [incident.details["names"] for incident in incidents.seen] == [["head.bias"]]


def test_compiled_code_outside_the_step_hides_nothing():
    class CompiledUpdate(layers.NegativeBiases):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            halve[0](self.head.bias.detach())

    torch.compiler.reset()
    halve = [torch.compile(lambda x: x / 2, backend="eager")]
    train(CompiledUpdate, checkup := gk.Checkup(), max_steps=8)
    assert (checks_of(checkup), checkup.not_run) == (["dead_units"], {})


@pytest.mark.parametrize("checkup", [True, False])
def test_gradkit_puts_findings_into_the_record(checkup, tmp_path):
    train(losses.LogitsIntoNLL, gk.GradKit(checkup=checkup, dirpath=tmp_path), max_steps=4)
    found = gk.load_run(tmp_path).findings
    assert ("loss_input" in list(found["check"])) == checkup


def test_from_step_200_it_waits_for_the_device_on_log_steps_only(twin):
    class Idle(Regression):
        def __init__(self):
            super().__init__()
            self.rare = nn.Parameter(torch.ones(3))

        def training_step(self, batch, batch_idx):
            if batch_idx in (200, 249):
                waits.append(trace.of_kit("wait").total())
            return super().training_step(batch, batch_idx) + 0 * self.rare.sum()

    waits = []
    with twin.traced() as trace:
        fit(Idle(), make_batches(250), checkup := gk.Checkup(), log_every_n_steps=50)
    assert waits[0] == waits[1] > 0
    assert checkup.not_run == {}


def test_the_end_of_an_epoch_is_seen_after_the_look_has_ended():
    class LongEpochs(threads.NormalizedInPlace):
        def training_data(self):
            return torch.utils.data.DataLoader(super().training_data().dataset, 4)

    train(LongEpochs, checkup := gk.Checkup(), max_epochs=2, limit_val_batches=0)
    assert checks_of(checkup) == ["data_overwritten"]


def test_a_backward_pass_in_the_sanity_check_disturbs_no_check():
    class Adapting(Classifier):
        validates = True

        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                self.loss(*batch).backward()
            self.zero_grad()

    train(Adapting, checkup := gk.Checkup(), max_steps=4, num_sanity_val_steps=2)
    assert (checkup.findings, checkup.not_run) == ([], {})


def on_fsdp2(is_broken):
    class Sharded(Classifier):
        """Only the second rank's rows of the table ever get a gradient."""

        ranks = 2
        validates = True

        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(8, FEATURES)
            self.spare = nn.LayerNorm(WIDTH) if is_broken else None

        def configure_model(self):
            for part in (self.body, self.head, self.table, *([self.spare] if is_broken else [])):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def forward(self, x):
            logits = super().forward(x + self.table(torch.full((len(x),), 7)))
            return logits.softmax(1) if is_broken else logits

    ends = []
    for callbacks in ([], [checkup := gk.Checkup(), gk.ActivationMonitor()]):
        options = on_ranks("model_parallel", data_parallel_size=2, tensor_parallel_size=1)
        ends.append(flat_weights(train(Sharded, *callbacks, max_epochs=2, **options)))
    assert torch.equal(*ends)
    return {finding["check"]: finding["names"] for finding in checkup.findings}, checkup.not_run


@pytest.mark.parametrize("is_broken", [False, True])
def test_under_fsdp2(two_ranks, is_broken):
    found, not_run = two_ranks.run(on_fsdp2, is_broken)[0]
    assert not_run == {}
    assert set(found) == ({"loss_input", "no_gradient"} if is_broken else set())
    assert found.get("no_gradient", []) == ["spare.weight", "spare.bias"] * is_broken


def on_uneven_shards():
    class Uneven(Classifier):
        def training_data(self):
            torch.manual_seed(torch.distributed.get_rank())
            return torch.utils.data.DataLoader(
                [self.examples(8) for _ in range(5 + 2 * torch.distributed.get_rank())], None
            )

    ends = []
    options = {"max_steps": 20, "max_epochs": -1, "use_distributed_sampler": False}
    for callbacks in ([], [checkup := gk.Checkup()]):
        ends.append(flat_weights(train(Uneven, *callbacks, **options, **on_ranks("ddp"))))
    return torch.equal(*ends), checkup.findings, checkup.not_run


def test_uneven_shards_neither_hang_nor_look_like_a_bug(two_ranks):
    assert two_ranks.run(on_uneven_shards) == [(True, [], {})] * 2


def test_one_odd_batch_is_no_evidence_against_the_rate():
    class OddBatchThenHighRate(Classifier):
        def training_step(self, batch, batch_idx):
            if self.global_step == 8:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.5
            return super().training_step(batch, batch_idx) + 1e6 * (self.global_step == 3)

        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, WIDTH))  # no unit can die

    train(OddBatchThenHighRate, checkup := gk.Checkup())
    (message,) = [finding["message"] for finding in checkup.findings if finding["check"] == "rate_too_high"]
    assert "1e+06" not in message


def test_code_that_only_training_calls_is_not_compiled_again_after_a_sanity_check():
    counter = CompileCounter()

    class Case(compiled("hidden", counter)):
        validates = True

        def validation_step(self, batch, batch_idx):
            self(batch[0])

    torch.compiler.reset()
    train(Case, gk.Checkup(), max_steps=6, num_sanity_val_steps=2)
    assert counter.frame_count == 1


def test_a_check_that_could_not_run_before_a_resume_is_judged_afresh(tmp_path):
    first, resumed = gk.Checkup(), gk.Checkup()
    torch.compiler.reset()
    train(compiled("in place", "eager"), first, max_epochs=1).trainer.save_checkpoint(tmp_path / "first.ckpt")
    model = compiled("nowhere", None)()
    make_trainer(resumed, max_epochs=2).fit(model, model.training_data(), ckpt_path=tmp_path / "first.ckpt")
    assert "broadcast" in first.not_run
    assert "broadcast" in resumed.checks_run
    assert not resumed.not_run
