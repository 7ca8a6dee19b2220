"""What only CUDA has: a check for waits, a queue, sensors, pinned memory and fp16 autocast."""

from importlib.util import find_spec

import pytest
import torch

import lightning_gradkit as gk
from tests.balancing import models as balancing
from tests.support import resuming
from tests.support.devices import NAME
from tests.support.health import Scripted, losses
from tests.support.models import Regression, make_batches
from tests.support.trainers import fit, make_trainer

pytestmark = pytest.mark.skipif(NAME != "cuda", reason="for CUDA")

EIGHTH_GIB = 2**25  # float32 entries


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "16-true"])
def test_without_a_guard_nothing_waits_between_log_steps(precision):
    class Strict(Regression):
        def on_after_backward(self):
            torch.cuda.set_sync_debug_mode("error" if self.global_step else "default")

        def on_before_optimizer_step(self, optimizer):
            torch.cuda.set_sync_debug_mode("default")

    callbacks = gk.GradClip(), gk.ZClip(), gk.AutoClip(), gk.AGC(), gk.AdaGC(), gk.ValueClip(1.0), gk.GradMonitor()
    try:
        trainer, _ = fit(Strict(), make_batches(), *callbacks, precision=precision)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(trainer.logger.column("grad/norm")) == 6


def test_queued_work_counts_towards_the_step_time():
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def step(_):
        events[0].record()
        torch.cuda._sleep(100_000_000)
        events[1].record()

    trainer = make_trainer(gk.SpeedMonitor())
    trainer.fit(Scripted(step), losses(*range(5)))
    assert trainer.logger.column("speed/step_seconds")[-1] >= events[0].elapsed_time(events[1]) / 1000


def test_memory_and_sensors_are_read():
    trainer = make_trainer(gk.DeviceMonitor())
    trainer.fit(Scripted(lambda _: torch.ones(EIGHTH_GIB, device="cuda")), losses(1))
    (row,) = trainer.logger.rows
    assert row["device/peak_reserved_gib"] >= row["device/peak_allocated_gib"] >= 0.125
    if find_spec("pynvml") is None:
        pytest.skip("the sensors need nvidia-ml-py")
    assert 0 < row["device/temperature_celsius"] < 120


def test_a_resume_with_workers_and_pinned_memory_is_bit_exact():
    resuming.check_stops(resuming.shuffled(num_workers=2, pin_memory=True), [3, 4])


def test_the_mixin_weighs_as_in_float64_under_fp16_autocast():
    model = balancing.Autoencoder()
    make_trainer(precision="16-mixed").fit(model, balancing.loader(balancing.batches(1)))
    assert model.weights[0].item() == pytest.approx(balancing.plain_loop()[0][0], rel=4e-3)
