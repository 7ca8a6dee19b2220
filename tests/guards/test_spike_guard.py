import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_gradkit as gk
from benchmarks.healthy_tasks import GAN, Classifier, digits
from lightning_gradkit.guards.spikes import SpikeDetector
from tests.support.models import GivenNorms, Regression, TwoOptimizers, make_batches, with_batch_norm
from tests.support.trainers import Incidents, fit, make_trainer


class GivenLosses(GivenNorms):
    def training_step(self, batch):
        return self.weight - self.weight.detach() + batch


def noisy(count, centre=1.0, spread=0.1, seed=0):
    generator = random.Random(seed)
    return [generator.gauss(centre, spread) for _ in range(count)]


def skipped(model, values, *callbacks):
    _, incidents = fit(model, values, *(callbacks or [gk.SpikeGuard()]))
    return [place for place, gradient in enumerate(model.applied) if gradient is None], incidents


@pytest.mark.parametrize("kind", [Regression, TwoOptimizers])
def test_a_spike_leaves_the_run_as_if_it_never_came(kind, either_path):
    batches, states = make_batches(60, {40: 1000.0}), []
    for data in (batches[:40] + batches[41:], batches):
        trainer, incidents = fit(model := kind(with_batch_norm(), torch.optim.AdamW), data, gk.SpikeGuard())
        states.append([model.state_dict(), [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert {(incident.kind, incident.step, incident.batch_idx) for incident in incidents} == {("spike", 40, 40)}
    details = incidents[0].details
    assert 300 < details["norm"] / details["usual_norm"] < 3000
    assert 300 < details["loss"] / details["usual_loss"] < 3000
    assert (details["lr"], len(details["layers"])) == (1e-3, 3)


def test_the_incident_names_the_layer_that_grew():
    model, calls = Regression(optimizer=torch.optim.AdamW), iter(range(100))
    model.net[2].weight.register_hook(lambda gradient: gradient * (1e4 if next(calls) == 35 else 1))
    _, (incident,) = fit(model, make_batches(40), gk.SpikeGuard())
    assert next(iter(incident.details["layers"])) == "net.2.weight"


@pytest.mark.parametrize("centre", [3.0, 0.0, -5.0])
def test_a_loss_spike_is_seen_at_any_level_of_loss(centre):
    losses = noisy(300, centre)
    losses[200] += 4
    assert skipped(GivenLosses(), losses)[0] == [200]


def test_noisy_first_steps_raise_no_alarm_and_do_not_blind_it():
    norms = [80.0, 0.01, 5.0, 1000.0, 3.0, *noisy(60)]
    norms[50] = 500.0
    assert skipped(GivenNorms(), norms)[0] == [50]


def test_a_lasting_change_becomes_the_level_and_the_guard_stays_awake():
    norms = noisy(40) + noisy(80, 20, 2)
    norms[100] = 2000.0
    steps, incidents = skipped(GivenNorms(), norms)
    assert steps == [*range(40, 65), 100]
    assert [incident.step for incident in incidents if incident.kind == "new_level"] == [65]


def test_a_new_kind_of_batch_among_the_old_is_accepted_too():
    norms = [norm * (20 if place > 40 and place % 2 else 1) for place, norm in enumerate(noisy(200))]
    assert skipped(GivenNorms(), norms)[0] == [41]


@given(st.integers(0, 1000), st.integers(2, 400), st.integers(1, 20), st.floats(1, 6))
def test_a_recurring_kind_of_batch_loses_its_first_streak_at_the_most(seed, gap, length, exponent):
    detector = SpikeDetector(6.0, 25, 25)
    refused = []
    for occurrence in range(4):
        for norm in noisy(gap + 30 * (not occurrence), seed=seed + occurrence):
            detector.learn(norm, None)
        for norm in noisy(length, 10**exponent, 10 ** (exponent - 1), seed + occurrence):
            assert detector.is_norm_spike(norm)
            refused += [occurrence] * detector.note_spike(norm, None, by_norm=True, by_loss=False)
    assert refused == [0] * length


def test_a_single_spike_does_not_blind_it_to_a_streak_or_a_higher_one():
    norms = noisy(90)
    norms[30] = norms[40] = 100.0
    norms[50:54] = [50.0] * 4
    norms[70] = 1000.0
    assert skipped(GivenNorms(), norms)[0] == [30, 51, 52, 53, 70]


def test_a_streak_is_known_once_a_shorter_one_has_come():
    norms = noisy(80)
    norms[30:33] = [50.0] * 3
    norms[50:70] = [50.0] * 20
    assert skipped(GivenNorms(), norms)[0] == [30, 31, 32]


def test_beside_a_clipper_a_single_moderate_spike_is_taken():
    norms = noisy(60)
    norms[30] = 10.0
    norms[45] = 1000.0
    assert skipped(GivenNorms(), norms, gk.GradClip(), gk.SpikeGuard())[0] == [45]


class LateLoss(Regression):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (batch_idx >= 40)


class LateHead(Regression):
    def __init__(self):
        super().__init__(optimizer=torch.optim.AdamW)
        self.head = torch.nn.Linear(3, 1)

    def training_step(self, batch, batch_idx):
        late = (self.head(self.net(batch[0])) - 5).square().mean()
        return super().training_step(batch, batch_idx) + 100 * (batch_idx >= 40) * late


class LateOpponent(TwoOptimizers):
    def manual_backward(self, loss):
        before, after = (0, 1) if self.trainer.global_step % 2 else (1, 100)
        super().manual_backward(loss * (after if self.trainer.fit_loop.batch_idx >= 40 else before))


@pytest.mark.parametrize("kind", [LateLoss, LateHead, LateOpponent])
def test_a_loss_that_is_switched_on_costs_no_step(kind):
    model = kind() if kind is LateHead else kind(optimizer=torch.optim.AdamW)
    _, incidents = fit(model, make_batches(75), *gk.recovery_callbacks())
    assert {incident.kind for incident in incidents} <= {"trial"}


@pytest.mark.parametrize("guards", [[gk.SpikeGuard], [gk.Rollback], [gk.Rollback, gk.SpikeGuard, gk.NonFiniteGuard]])
def test_a_nan_is_skipped_and_reported_once_and_leaves_no_trace(guards):
    norms = noisy(60)
    norms[10] = norms[30] = math.nan
    norms[45] = 100.0
    steps, incidents = skipped(GivenNorms(), norms, *(guard() for guard in guards))
    assert steps == [10, 30] + [45] * (gk.SpikeGuard in guards)
    assert [incident.step for incident in incidents] == steps


@given(st.integers(0, 1000), st.floats(-8, 8), st.floats(0.01, 1.0))
def test_log_normal_noise_raises_no_alarm_at_any_scale(seed, exponent, spread):
    detector = SpikeDetector(6.0, 25, 25)
    for value in (10**exponent * math.exp(draw) for draw in noisy(300, 0, spread, seed)):
        assert not detector.is_norm_spike(value)
        assert not detector.is_loss_spike(value)
        detector.learn(value, value)
    assert detector.is_norm_spike(1e4 * 10**exponent)


def test_a_hard_batch_in_a_well_fitted_run_is_no_spike_unless_it_is_worse_than_the_start():
    fitted = [math.exp(draw) for draw in noisy(300, -7, 1.0)]
    values = noisy(30, 2.0) + fitted
    values[200], values[300] = 1.5, 20.0
    for kind in (GivenNorms, GivenLosses):
        assert skipped(kind(), values)[0] == [300]


@pytest.mark.parametrize("kind", [Classifier, GAN])
def test_healthy_runs_raise_no_alarm(kind):
    trainer = make_trainer(*gk.recovery_callbacks(), incidents := Incidents(), max_steps=400, log_every_n_steps=50)
    trainer.fit(kind(), digits())
    assert not incidents.seen
