import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from lightning_gradkit.schedules.curves import NAMES, Schedule

warmups, spans, floors = st.integers(0, 20), st.integers(1, 60), st.floats(0, 1)


def torchs_factors(count, kind, *args, **kwargs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, factors = kind(optimizer, *args, **kwargs), []
    for _ in range(count):
        factors.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return factors


def factors(schedule, start, count):
    return [schedule.factor(start + step) for step in range(count)]


@given(st.sampled_from(NAMES), warmups, spans, floors)
def test_rises_in_a_line_peaks_after_the_warmup_and_ends_on_the_floor(name, warmup, span, floor):
    schedule = Schedule(name, warmup, warmup + span, floor)
    assert factors(schedule, 0, warmup) == [max(floor, step / warmup) for step in range(warmup)]
    assert schedule.factor(warmup) == 1
    assert all(floor <= factor <= 1 for factor in factors(schedule, warmup, span))
    assert factors(schedule, warmup + span, 100) == [floor] * 100


@given(warmups, spans, floors)
def test_cosine_and_linear_equal_torchs_cut_off_at_the_floor(warmup, span, floor):
    for name, expected in {
        "cosine": torchs_factors(span, lr_scheduler.CosineAnnealingLR, span),
        "linear": torchs_factors(span, lr_scheduler.LinearLR, 1.0, 0.0, span),
    }.items():
        found = factors(Schedule(name, warmup, warmup + span, floor), warmup, span)
        assert found == pytest.approx([max(floor, factor) for factor in expected])


@given(warmups, st.integers(1, 9), st.integers(1, 3))
def test_sgdr_equals_torchs_warm_restarts(warmup, cycle, t_mult):
    expected = torchs_factors(150, lr_scheduler.CosineAnnealingWarmRestarts, cycle, t_mult)
    assert factors(Schedule("sgdr", warmup, None, 0.0, cycle, t_mult), warmup, 150) == pytest.approx(expected)


@given(warmups, st.integers(1, 9))
def test_three_cycles_fill_a_run(warmup, first):
    found = factors(Schedule("sgdr", warmup, warmup + 7 * first, 0.0), warmup, 7 * first)
    assert [step for step, factor in enumerate(found) if factor == 1] == [0, first, 3 * first]


def test_wsd_holds_and_then_falls_in_a_line():
    found = factors(Schedule("wsd", 2, 12, 0.0, decay_share=0.4), 0, 13)
    assert found == [0, 0.5, *[1] * 7, 0.75, 0.5, 0.25, 0]


def test_a_function_gets_the_warmup_and_the_floor():
    assert factors(Schedule(lambda step: 2 / step, 2, None, 0.45), 0, 6) == [0.45, 0.5, 1, 2 / 3, 0.5, 0.45]


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
def test_a_function_must_return_a_usable_factor(value):
    with pytest.raises(ValueError, match="for update 3"):
        Schedule(lambda step: value, 0, None, 0.0).factor(3)
