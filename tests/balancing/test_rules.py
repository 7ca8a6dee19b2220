"""Each rule against its definition, on losses whose gradients are chosen."""

import math

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_gradkit as gk

NAMES = ["a", "b", "c"]
positive = st.floats(1e-3, 1e3)
histories = st.lists(st.lists(positive, min_size=3, max_size=3), min_size=1, max_size=6)


class Tasks(gk.AdaptiveLossMixin, pl.LightningModule):
    def __init__(self, rule):
        super().__init__()
        self.rule, self.w = rule, torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def configure_loss_balancer(self):
        return self.rule

    def get_last_layer(self):
        return self.w

    def weights(self, norms, values=(1, 1, 1)):
        losses = [self.w[i] * norm + values[i] for i, norm in enumerate(norms)]
        total = self.balance_losses(dict(zip(NAMES, losses, strict=False)))
        return [g.item() for g in torch.autograd.grad(total, losses)]


@given(histories)
def test_norm_ratio_with_a_cap_factors_and_smoothing(history):
    model, expected = Tasks(gk.NormRatio("1e-3", 50, factors={"c": 0.5}, smoothing=0.8)), None
    for a, b, c in history:
        raw = np.array([1, min(a / (b + 1e-3), 50), 0.5 * min(a / (c + 1e-3), 50)])
        expected = raw if expected is None else 0.8 * expected + 0.2 * raw
        assert model.weights([a, b, c]) == pytest.approx(expected, rel=1e-9)


@given(histories)
def test_share_balancer(history):
    model, average = Tasks(gk.ShareBalancer({"c": 5, "a": 1, "b": 2}, total_norm=3)), 0
    for step, norms in enumerate(history, 1):
        average = 0.999 * average + 0.001 * np.array(norms)
        expected = 3 * np.array([1, 2, 5]) / 8 / (average / (1 - 0.999**step) + 1e-12)
        assert model.weights(norms) == pytest.approx(expected, rel=1e-9)


def test_gradnorm_equals_double_backward():
    model, w = Tasks(gk.GradNorm()), torch.ones(3, dtype=torch.float64, requires_grad=True)
    history = torch.rand(12, 2, 3, dtype=torch.float64) + 0.1
    for norms, values in history:
        assert model.weights(norms, values) == pytest.approx(w.tolist(), rel=1e-9)
        losses = model.w * norms + values
        pulls = torch.stack([torch.autograd.grad(x, model.w, create_graph=True)[0].norm() for x in w * losses])
        rate = values / history[0, 1]
        target = (pulls.mean() * (rate / rate.mean()) ** 1.5).detach()
        w = w - 0.025 * torch.autograd.grad((pulls - target).abs().sum(), w)[0]
        w = (3 * w / w.sum()).detach().requires_grad_()


@given(histories)
def test_gradnorm_weights_stay_positive_and_sum_to_the_task_count(history):
    model = Tasks(gk.GradNorm())
    for norms in history:
        weights = model.weights(norms, norms[::-1])
        assert min(weights) > 0
        assert sum(weights) == pytest.approx(3)


@pytest.mark.parametrize("rule", [gk.NormRatio(smoothing=0.5), gk.GradNorm(), gk.ShareBalancer()])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_probe_leaves_no_trace(rule, bad):
    model, clean, last = Tasks(rule), Tasks(rule), [1, 1, 1]
    for norms in ([1, 2, 3], [2, 1, 5], [3, 3, 1]):
        assert model.weights([1, bad, 1]) == last
        last = model.weights(norms)
        assert last == clean.weights(norms)


@pytest.mark.parametrize("first", [0, -1])
def test_gradnorm_waits_for_positive_losses(first):
    model, clean = Tasks(gk.GradNorm()), Tasks(gk.GradNorm())
    model.weights([1, 2, 3], [1, first, 1])
    for _ in range(3):
        assert model.weights([1, 2, 3]) == clean.weights([1, 2, 3])


def test_weights_are_held_between_probes_and_a_new_loss_is_probed_at_once():
    model = Tasks(gk.NormRatio(eps=0, every_n_steps=3))
    assert [model.weights([step, 1])[1] for step in range(1, 6)] == [1, 1, 1, 4, 4]
    assert model.weights([6, 1, 2]) == [1, 6, 3]


@pytest.mark.parametrize(
    ("build", "word"),
    [
        (lambda: gk.NormRatio(eps=-1), "eps"),
        (lambda: gk.NormRatio(smoothing=1), "smoothing"),
        (lambda: gk.NormRatio(factors={"gan": math.nan}), "gan"),
        (lambda: gk.GradNorm(every_n_steps=0), "every_n_steps"),
        (lambda: gk.ShareBalancer([1, 2]), "maps loss names"),
        (lambda: gk.ShareBalancer({"a": 0}), "above 0"),
        (lambda: Tasks(gk.ShareBalancer({"a": 1})).weights([1, 1]), r"no share for \['b'\]"),
    ],
)
def test_bad_settings_are_named(build, word):
    with pytest.raises(ValueError, match=word):
        build()
