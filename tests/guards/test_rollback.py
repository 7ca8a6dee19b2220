"""What Rollback heals, and what it leaves alone. Windows end at steps 9, 19 and so on."""

import copy
import logging
import math
import random
import warnings
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import lightning_gradkit as gk
from benchmarks.spiky_tasks import TUNING
from tests.guards.runs import SaveAt, Scheduled, kinds, rollbacks, schedule, with_garbage
from tests.support.faults import Ruin, States, adamw
from tests.support.models import (
    Manual,
    Regression,
    TwoOptimizers,
    as_loader,
    batch_loss,
    flat_weights,
    make_batches,
    with_batch_norm,
)
from tests.support.trainers import Incidents, fit, fp16_plugin, make_trainer

SAMPLES = Path(__file__).parent.parent / "samples"
PLUGINS = {
    "fp32": list,
    "stock fp16": lambda: [fp16_plugin(init_scale=256.0, growth_interval=40)],
    "bf16 masters": lambda: [gk.MasterWeightsPrecision("bf16-true")],
    "compact masters": lambda: [gk.MasterWeightsPrecision("bf16-true", compact=True)],
    "fp16 masters": lambda: [gk.MasterWeightsPrecision("16-true", scaler=gk.SyncedGradScaler("cpu", 256.0))],
}


@pytest.mark.parametrize("precision", PLUGINS)
@pytest.mark.parametrize(
    ("kind", "accumulate", "factor", "step"),
    [(Regression, 1, 30.0, 49), (Regression, 2, math.nan, 23), (TwoOptimizers, 1, math.nan, 23)],
)
def test_all_of_the_state_returns_together(precision, kind, accumulate, factor, step):
    model, states = kind(with_batch_norm(), adamw), States()
    callbacks = gk.GradClip(), *gk.recovery_callbacks(), states, Ruin(22 * accumulate - 1, factor=factor)
    options = {"plugins": PLUGINS[precision](), "accumulate_grad_batches": accumulate}
    trainer, incidents = fit(model, make_batches((step + 3) * accumulate), *callbacks, **options)
    rollback = states.assert_returned(incidents, accumulate)
    assert (rollback.step, rollback.details["to_step"]) == (step, 19)
    assert max(incident.step for incident in incidents) == step
    assert trainer.logger.column("rollback/count")[-1] == 1
    assert set(trainer.logger.column("rollback/lr_scale")) == {1}


@pytest.mark.parametrize(("kind", "accumulate"), [(Regression, 2), (Manual, 1), (TwoOptimizers, 1)])
def test_finite_damage_is_undone_however_the_step_is_made(kind, accumulate):
    callbacks = gk.Rollback(), (states := States()), Ruin(22 * accumulate - 1)
    batches = make_batches(52 * accumulate)
    _, incidents = fit(kind(optimizer=adamw), batches, *callbacks, accumulate_grad_batches=accumulate)
    assert states.assert_returned(incidents, accumulate).step == 49


def test_the_kits_statistics_return_with_the_weights():
    clip, seen = gk.ZClip(warmup_steps=5), {}

    class Spy(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            seen[trainer.fit_loop.batch_idx] = clip.state_dict()["states"]

    fit(Regression(optimizer=adamw), make_batches(51), gk.Rollback(), clip, Spy(), Ruin(21))
    assert seen[49][0]["mean"] in (seen[18][0]["mean"], seen[19][0]["mean"])
    assert seen[48][0]["mean"] != seen[49][0]["mean"]


class Counting(Regression):
    def __init__(self):
        super().__init__(optimizer=adamw)
        self.count = (calls := []).append
        self.calls = calls.__len__

    def training_step(self, batch, batch_idx):
        self.count(batch_idx)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("size", [2, 32])
def test_a_run_without_suspicion_makes_no_extra_call(size):
    _, incidents = fit(model := Counting(), make_batches(200, size=size), gk.Rollback())
    assert (model.calls(), incidents) == (200, [])


@pytest.mark.parametrize(
    "weights",
    [
        dict.fromkeys(range(30, 50), 500.0),
        dict.fromkeys(random.Random(0).sample(range(20, 90), 20), 500.0),
        dict.fromkeys(range(30, 90), 30.0),
        dict.fromkeys((25, 31, 32, 33, 34), math.nan),
    ],
    ids=["a streak", "scattered", "lasting", "NaN"],
)
def test_odd_data_that_does_no_damage_changes_nothing(weights):
    ends = []
    for callback in (gk.NonFiniteGuard(locate=False), gk.Rollback()):
        torch.manual_seed(0)
        model = Regression(with_batch_norm().append(nn.Dropout(0.1)), adamw)
        _, incidents = fit(model, make_batches(90, weights), gk.GradClip(), callback)
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert set(kinds(incidents)) <= {"trial", "nonfinite"}


def test_a_burst_of_garbage_is_undone_once_it_ends_and_the_rate_stays():
    batches = with_garbage(205, range(110, 170))
    _, incidents = fit(Regression(optimizer=adamw), batches, gk.Rollback(), states := States())
    rollback = states.assert_returned(incidents)
    assert (rollback.details["to_step"], rollback.step) == (109, 199)
    assert kinds(incidents) == ["trial", "rollback"]


def test_a_lasting_change_becomes_the_level_and_can_be_returned_to():
    batches = make_batches(125, dict.fromkeys(range(30, 125), 50.0), size=32)
    _, incidents = fit(model := Counting(), batches, gk.GradClip(), gk.Rollback(patience=5), Ruin(91))
    assert [each.details["to_step"] for each in rollbacks(incidents)] == [89]
    assert model.calls() == 125 + 2 * (4 + 3)


def test_a_step_that_differentiates_its_own_output_is_compared():
    class Physics(Regression):
        def training_step(self, batch, batch_idx):
            x = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
            return batch_loss(self.net, batch) + 0.01 * slope.square().mean()

    _, incidents = fit(Physics(optimizer=adamw), make_batches(52), gk.Rollback(), states := States(), Ruin(21))
    states.assert_returned(incidents)


def test_weights_that_an_optimizer_left_nan_are_healed_and_never_saved():
    class Faulty(torch.optim.AdamW):
        def step(self, closure):
            super().step(closure)
            if model.trainer.fit_loop.batch_idx == 12:
                model.table.weight.data[99] = math.nan  # a row that no batch reads

    model = Regression(optimizer=Faulty)
    model.table = nn.Embedding(100, 1)
    model.forbidden = nn.Parameter(torch.tensor([-math.inf]))
    _, incidents = fit(model, make_batches(32), gk.Rollback())
    assert [(each.step, each.details["to_step"]) for each in rollbacks(incidents)] == [(19, 9)]
    assert model.table.weight.isfinite().all()


def test_a_step_that_cannot_be_compared_still_returns_from_nan():
    class Fetching(Regression):
        def training_step(self, dataloader_iter):
            return batch_loss(self.net, [part.to(self.device) for part in next(dataloader_iter)[0]])

    batches = make_batches(36, dict.fromkeys(range(20, 30), 500.0))
    with pytest.warns(gk.GradKitWarning, match="it fetches its own batches"):
        _, incidents = fit(model := Fetching(optimizer=adamw), batches, gk.Rollback(), Ruin(31, factor=math.nan))
    assert len(rollbacks(incidents)) == 1
    assert flat_weights(model).isfinite().all()


def test_weights_that_turn_nan_in_warm_up_return_to_the_start():
    model, states = Regression(optimizer=adamw), States()
    start = [parameter.detach().clone() for parameter in model.parameters()]
    _, incidents = fit(model, make_batches(12), gk.Rollback(), states, Ruin(2, factor=math.nan))
    assert kinds(incidents)[-1] == "rollback"
    torch.testing.assert_close(states.after[incidents[-1].step]["weights"], start, rtol=0, atol=0)
    assert states.after[incidents[-1].step]["moments"] == [[]]


def test_weights_that_show_only_in_non_finite_gradients_return_too():
    class Singular(Regression):
        def training_step(self, batch, batch_idx):
            size = self.net[0].weight.abs().sum()
            return batch_loss(self.net, batch).clamp(max=3) + (size * (size < 100)).sqrt() * 0.001

    states = States()
    _, incidents = fit(Singular(optimizer=adamw), make_batches(46), *gk.recovery_callbacks(), states, Ruin(38))
    states.assert_returned(incidents)


def test_an_infinite_loss_is_not_taken_for_the_scalers_search():
    model = Regression(torch.nn.Linear(6, 3), adamw)
    model.training_step = lambda batch, batch_idx: (model.net(batch[0]).square().sum() * 0.01).float()
    _, incidents = fit(model, make_batches(50), gk.Rollback(), Ruin(38, factor=1e4), plugins=[fp16_plugin()])
    assert [incident.step for incident in incidents if incident.kind == "rollback"] == [43]


@pytest.mark.parametrize("order", [1, -1])
def test_an_average_of_the_weights_returns_with_them(order):
    class Average(pl.Callback):
        def setup(self, trainer, module, stage):
            self.average = torch.optim.swa_utils.AveragedModel(module.net)

        def on_train_batch_end(self, trainer, module, *_):
            self.average.update_parameters(module.net)

    callbacks = [gk.Rollback(), average := Average()][::order]
    fit(Regression(optimizer=adamw), make_batches(45), *callbacks, Ruin(38, factor=math.nan))
    assert all(parameter.isfinite().all() for parameter in average.average.parameters())
    assert average.average.n_averaged == 29 + 5 + (order == 1)


@pytest.mark.parametrize("rate", [0.02, torch.tensor(0.02, dtype=torch.float64)])
def test_each_rollback_soon_after_another_lowers_the_rate_unseen_by_a_recursive_scheduler(rate):
    model = Scheduled(partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.999), rate)
    callbacks = gk.Rollback(), gk.LossMonitor(), Ruin(12, 32, 52, factor=math.nan)
    trainer, incidents = fit(model, make_batches(60), *callbacks)
    scheduled = [0.02 * 0.999**step for step in range(60)]
    scales = trainer.logger.column("rollback/lr_scale")
    used = {step: rate for step, rate in model.used.items() if not math.isnan(rate)}
    assert used == pytest.approx({step: scheduled[step] * scales[step] for step in used})
    assert trainer.logger.column("lr/group0") == pytest.approx(scheduled)
    assert [scales[step] for step in (30, 50, 59)] == pytest.approx([1, 0.5, 0.25])
    assert [incident.step for incident in incidents if incident.kind == "lr_change"] == [34, 54]
    for incident in (each for each in incidents if each.kind != "nonfinite_weights"):
        assert {"norm", "usual_norm", "lr", "layers"} <= incident.details.keys()


def test_the_rate_is_also_lowered_for_a_wrapper_that_has_no_step_hooks():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
            self.defaults, self.zero_grad = inner.defaults, inner.zero_grad

        def step(self, closure=None):
            return self.inner.step(closure)

    class Wrapped(Scheduled):
        def configure_optimizers(self):
            return Wrapper(torch.optim.SGD(self.parameters(), lr=self.rate))

    fit(model := Wrapped(None), make_batches(12), gk.Rollback(), Ruin(2, 6, factor=math.nan))
    assert model.used[11] == pytest.approx(0.01)


@pytest.mark.parametrize("end", [40, 1000])
def test_a_rate_that_broke_the_weights_is_not_used_again(end):
    model = Scheduled(schedule(lambda step: 1000 if 20 <= step < end else 1))
    _, incidents = fit(model, make_batches(70), gk.GradClip(), gk.Rollback())
    (rollback,) = rollbacks(incidents)
    assert [rate for step, rate in model.used.items() if step > rollback.step and rate > 0.0201] == []
    assert ("stays at 0.02 or less" in rollback.message) == (end == 1000)
    assert batch_loss(model.net, make_batches(1, size=500)[0]) < 5


@pytest.mark.parametrize("warm_up", [lambda s: min(1, (s + 1) / 100), lambda s: 1 if s >= 4 else 1e-4])
def test_a_rollback_early_in_a_warm_up_does_not_hold_the_rate_down(warm_up):
    model = Scheduled(schedule(warm_up))
    _, incidents = fit(model, make_batches(20), gk.Rollback(), Ruin(5, factor=math.nan))
    assert "rollback" in kinds(incidents)
    assert model.used[19] == pytest.approx(0.02 * warm_up(19))


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_rate_that_is_set_inside_the_step_is_lowered_and_kept(hook):
    def set_rate(self, trainer, *_):
        if rate := {20: 2000.0, 55: 0.01}.get(trainer.global_step):
            trainer.optimizers[0].param_groups[0]["lr"] = rate

    model = Scheduled(partial(torch.optim.lr_scheduler.ExponentialLR, gamma=1.0))
    _, incidents = fit(model, make_batches(60), gk.Rollback(), type("Setter", (pl.Callback,), {hook: set_rate})())
    assert len(rollbacks(incidents)) == 1
    assert (model.used[54], model.used[59]) == pytest.approx((0.02, 0.01))


def test_a_joint_step_lowers_every_rate():
    class Joint(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(batch_loss(self.net, batch))
            for optimizer in self.optimizers():
                optimizer.step()

    _, incidents = fit(Joint(optimizer=adamw), make_batches(82), gk.Rollback(joint=True), Ruin(21, 51))
    changes = [incident.details for incident in incidents if incident.kind == "lr_change"]
    assert [(each["optimizer"], each["lr"]) for each in changes] == [(0, 0.005), (1, 0.005)]


def test_retries_are_bounded_and_the_last_good_state_is_saved(tmp_path):
    model, states = Manual(optimizer=adamw), States()
    trainer = make_trainer(gk.Rollback(), incidents := Incidents(), states, Ruin(*range(21, 99, 5), factor=math.nan))
    with pytest.raises(RuntimeError, match=r"used its 3 retries.*last_good_step19\.ckpt"):
        trainer.fit(model, as_loader(make_batches(99)))
    assert [each.details["lr_scale"] for each in incidents.seen if each.kind == "lr_change"] == [0.5, 0.25]
    saved = torch.load(tmp_path / "last_good_step19.ckpt", weights_only=True)
    torch.testing.assert_close(list(saved["state_dict"].values()), states.after[18]["weights"], rtol=0, atol=0)
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == 0.01


def test_a_loss_that_rises_by_design_never_ends_the_run():
    class Ascent(Regression):
        def training_step(self, batch, batch_idx):
            size = self.net[4].bias.sum()
            return 100 + size.detach().clamp(2, 12) + size.detach() - size

    _, incidents = fit(Ascent(optimizer=adamw), make_batches(130), gk.Rollback(max_retries=0))
    assert kinds(incidents) == ["trial"]


def test_faults_far_apart_neither_lower_the_rate_nor_use_up_the_retries():
    rollback = gk.Rollback(max_retries=1, recovery_steps=1)
    _, incidents = fit(Regression(optimizer=adamw), make_batches(40), rollback, Ruin(5, 20, 35, factor=math.nan))
    assert (len(rollbacks(incidents)), "lr_change" in kinds(incidents)) == (3, False)


@pytest.mark.parametrize(("every_n_steps", "to_step"), [(None, 49), (3, 51), (30, 39)])
def test_snapshots_are_spaced_by_steps(every_n_steps, to_step):
    callbacks = gk.Rollback(every_n_steps), Ruin(52, factor=math.nan)
    _, incidents = fit(Regression(optimizer=adamw), make_batches(56), *callbacks)
    assert [each.details["to_step"] for each in rollbacks(incidents)] == [to_step]


def test_an_exception_during_a_comparison_leaves_the_current_weights():
    class Failing(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx == 29 and self.net[0].weight.abs().max() < 2:
                raise KeyboardInterrupt
            return batch_loss(self.net, batch)

    model, states = Failing(optimizer=adamw), States()
    with pytest.raises((SystemExit, NameError)):  # Lightning's exit() is no builtin everywhere
        fit(model, make_batches(35), gk.Rollback(), states, Ruin(21))
    torch.testing.assert_close(list(model.state_dict().values()), states.after[28]["weights"], rtol=0, atol=0)


def test_a_run_that_ends_in_a_trial_says_so():
    with pytest.warns(gk.GradKitWarning, match="Check the final weights"):
        fit(Regression(optimizer=adamw), make_batches(42), gk.Rollback(), Ruin(21))


def test_a_rollback_prints_one_message(caplog):
    with caplog.at_level(logging.WARNING, "lightning_gradkit"):
        fit(Regression(optimizer=adamw), make_batches(55), *gk.recovery_callbacks(), Ruin(21))
    (message,) = [record.getMessage() for record in caplog.records if record.name == "lightning_gradkit"]
    assert "goes on from the weights of step 19" in message


@pytest.mark.parametrize("name", ["domains in blocks", "TD learning, own targets"])
def test_a_spiky_task_ends_bit_for_bit_as_without_recovery(name):
    weights = []
    for callbacks in ([], gk.recovery_callbacks()):
        task = TUNING[name]()
        make_trainer(gk.GradClip(), *callbacks, log_every_n_steps=100, max_steps=250).fit(task, task.loader())
        weights.append(flat_weights(task))
    assert torch.equal(*weights)


@pytest.mark.parametrize(("accumulate", "stops"), [(1, (13, 28, 44, 52)), (2, (78, 98))])
def test_a_run_resumed_anywhere_in_a_fault_equals_the_unbroken_one(accumulate, stops):
    def run(*extra, **options):
        model = Scheduled(schedule(lambda step: 3000 if step >= 21 else 1))
        callbacks = gk.GradClip(), *gk.recovery_callbacks(), gk.ExactResume(), *extra
        _, incidents = fit(
            model, make_batches(56 * accumulate), *callbacks, accumulate_grad_batches=accumulate, **options
        )
        return flat_weights(model).tolist(), [(each.step, each.message) for each in rollbacks(incidents)]

    weights, incidents = run(SaveAt(*stops))
    assert [step for step, _ in incidents] == [49]
    for stop in stops:
        torch.load(f"{stop}.ckpt", weights_only=True)
        assert run(ckpt_path=f"{stop}.ckpt") == (weights, incidents * (stop != 52))


@pytest.mark.parametrize(("stop", "is_exact"), [(20, False), (25, True)])
def test_a_large_snapshot_is_stored_only_while_the_loss_is_high_and_a_resume_without_it_says_so(stop, is_exact):
    def run(*extra, **options):
        model = Regression(optimizer=adamw)
        model.register_buffer("ballast", torch.zeros(2**19))
        fit(model, make_batches(52), *gk.recovery_callbacks(), Ruin(21), gk.ExactResume(), *extra, **options)
        return flat_weights(model)

    whole = run(SaveAt(stop))
    assert (Path(f"{stop}.ckpt").stat().st_size > 3 * 2**20) == is_exact
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = run(ckpt_path=f"{stop}.ckpt")
    assert any("not exact" in str(each.message) for each in caught) != is_exact
    assert torch.equal(resumed, whole) == is_exact


def test_a_resume_between_the_third_win_and_the_rollback_goes_on_without_the_snapshot():
    def run(*extra, **options):
        callbacks = gk.Rollback(), gk.ExactResume(), *extra
        return fit(Regression(optimizer=adamw), make_batches(110), *callbacks, accumulate_grad_batches=2, **options)[1]

    run(Ruin(43), SaveAt(98))
    checkpoint = torch.load("98.ckpt")
    assert checkpoint["callbacks"]["Rollback"]["progress"]["damage"]
    checkpoint["callbacks"]["Rollback"]["snapshot"] = None  # as under sharding
    torch.save(checkpoint, "98.ckpt")
    assert [each.details["to_step"] for each in rollbacks(run(Ruin(102, factor=math.nan), ckpt_path="98.ckpt"))] == [49]


@pytest.mark.parametrize(("version", "to_step"), [(1, 25), (2, 25), (3, 29)])
def test_a_stored_checkpoint_from_the_middle_of_a_fault_still_heals(version, to_step):
    """Written after batch 41 of this run with ``Ruin(38)``, and without the optimizer's weight decay."""
    model = Regression(optimizer=partial(adamw, weight_decay=0))
    callbacks = gk.SpikeGuard(), gk.Rollback(), gk.UpdateLimit(10.0)
    _, incidents = fit(model, make_batches(80), *callbacks, ckpt_path=SAMPLES / f"recovery_v{version}.ckpt")
    assert [incident.details["to_step"] for incident in rollbacks(incidents)] == [to_step]
    assert batch_loss(model.net, make_batches(1, size=500)[0]) < 3


def test_a_copy_holds_no_snapshot_and_trains():
    fit(Regression(optimizer=adamw), make_batches(12), rollback := gk.Rollback())
    assert rollback.state_dict()["snapshot"]
    twin = copy.deepcopy(rollback)
    assert not twin.state_dict()["snapshot"]
    _, incidents = fit(Regression(optimizer=adamw), make_batches(8), twin, Ruin(3, factor=math.nan))
    assert len(rollbacks(incidents)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", PLUGINS)
@pytest.mark.parametrize(("kind", "accumulate"), [(Regression, 2), (TwoOptimizers, 1)])
def test_a_trace_and_a_comparison_change_nothing_in_any_precision(precision, kind, accumulate):
    ends = []
    for guards in ([gk.NonFiniteGuard(locate=False)], [gk.NonFiniteGuard(), gk.Rollback()]):
        torch.manual_seed(0)
        model = kind(with_batch_norm().append(nn.Dropout(0.1)), adamw)
        batches = make_batches(44 * accumulate, dict.fromkeys(range(20 * accumulate, 42 * accumulate), 20.0))
        batches[5][0][1, 1] = math.nan
        options = {"plugins": PLUGINS[precision](), "accumulate_grad_batches": accumulate}
        trainer, incidents = fit(model, batches, gk.GradClip(), *guards, **options)
        ends.append([model.state_dict(), trainer.optimizers[0].state_dict()["state"]])
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert set(kinds(incidents)) == {"nonfinite", "trial"}
