import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lightning_gradkit as gk

from .models import assert_equal


def step(scaler, optimizer, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


@given(st.lists(st.booleans(), min_size=1, max_size=14), st.booleans())
def test_above_the_floor_it_is_the_stock_scaler(overflows, fused):
    results = []
    for kind in (gk.SyncedGradScaler, torch.amp.GradScaler):
        scaler, weight = kind("cpu", growth_interval=2), nn.Parameter(torch.arange(3.0))
        optimizer = torch.optim.AdamW([weight], fused=fused)
        for overflow in overflows:
            step(scaler, optimizer, weight.square().sum() * (math.inf if overflow else 1))
        results.append((weight.tolist(), scaler.state_dict()))
    assert results[0] == results[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [False, True])
def test_nan_on_every_step_ends_at_the_floor_with_the_weights_intact(fused, device):
    scaler, weight = gk.SyncedGradScaler(device, 8, patience=3), nn.Parameter(torch.ones(3, device=device))
    optimizer, scales = torch.optim.AdamW([weight], fused=fused), []
    with pytest.raises(RuntimeError, match=r"3 steps in a row.*min_scale=1"):
        for _ in range(20):
            step(scaler, optimizer, weight.sum() * math.nan)
            scales.append(scaler.get_scale())
    assert scales == [4, 2, 1, 1, 1]
    assert weight.tolist() == [1, 1, 1]


def test_a_good_step_at_the_floor_restarts_the_count():
    scaler, weight = gk.SyncedGradScaler("cpu", 0.25, patience=3), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for factor in [math.nan, math.nan, 1] * 3:
        step(scaler, optimizer, weight.sum() * factor)
    assert (weight.item(), scaler.get_scale()) == (0.25, 0.25)


def test_fused_sgd_survives_an_overflow_on_its_first_step():
    scaler, weight = gk.SyncedGradScaler("cpu"), nn.Parameter(torch.ones(64))
    optimizer = torch.optim.SGD([weight], lr=0.25, momentum=0.5, dampening=0.5, fused=True)
    for factor in (math.inf, 1, 1):
        step(scaler, optimizer, weight.sum() * factor)
    assert_equal(weight.detach(), torch.full((64,), 0.5))


@pytest.mark.parametrize("overflow", [False, True])
@pytest.mark.parametrize("kind", ["sparse", "complex", "conjugate"])
def test_sparse_and_complex_gradients(kind, overflow):
    weight = nn.Parameter(torch.ones(4, 2, dtype=torch.float32 if kind == "sparse" else torch.complex64))

    def loss():
        if kind == "sparse":
            return nn.functional.embedding(torch.tensor([1, 1, 3]), weight, sparse=True).square().sum()
        return ((weight.conj() if kind == "conjugate" else weight) * (2 + 3j)).imag.sum()

    expected = torch.autograd.grad(loss(), weight)[0].to_dense()
    scaler, optimizer = gk.SyncedGradScaler("cpu", 1024), torch.optim.SGD([weight], lr=1)
    step(scaler, optimizer, loss() * (math.inf if overflow else 1))
    assert_equal(weight.detach(), torch.ones_like(weight) if overflow else 1 - expected)
    assert scaler.get_scale() == (512 if overflow else 1024)
    assert weight.grad.is_sparse == (kind == "sparse")


def test_disabled_it_passes_through():
    scaler, weight = gk.SyncedGradScaler("cpu", enabled="false"), nn.Parameter(torch.ones(1))
    optimizer, loss = torch.optim.SGD([weight], lr=0.5), weight.sum()
    assert scaler.scale(loss) is loss
    scaler.unscale_(optimizer)
    step(scaler, optimizer, loss)
    scaler.load_state_dict({})
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (0.5, 1, {})


def test_a_loss_that_was_never_scaled_is_refused():
    weight = nn.Parameter(torch.ones(1))
    weight.sum().backward()
    with pytest.raises(AssertionError, match=r"scaler\.scale"):
        gk.SyncedGradScaler("cpu").step(torch.optim.SGD([weight]))


def test_fp16_gradients_are_refused_with_a_way_out():
    scaler, weight = gk.SyncedGradScaler("cpu", 2), nn.Parameter(torch.ones(1).half())
    with pytest.raises(ValueError, match="MasterWeightsPrecision"):
        step(scaler, torch.optim.SGD([weight]), weight.sum())


def test_a_collapsed_stock_scale_is_raised_to_the_floor_and_pickles():
    scaler, weight = gk.SyncedGradScaler("cpu", min_scale="5e-1"), nn.Parameter(torch.ones(1))
    scaler.load_state_dict({**torch.amp.GradScaler("cpu").state_dict(), "scale": 0.0})
    step(scaler, torch.optim.SGD([weight]), weight.sum())
    assert pickle.loads(pickle.dumps(scaler)).get_scale() == 0.5
    scaler.update(8)
    assert scaler.get_scale() == 8


@pytest.mark.parametrize(
    "bad",
    [{"device": "gpu0"}, {"init_scale": 0}, {"growth_factor": 1}, {"backoff_factor": 0}, {"min_scale": 1e9}],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        gk.SyncedGradScaler(**{"device": "cpu", **bad})
