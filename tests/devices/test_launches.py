"""What a quiet step with GPT-2's 148 tensors asks of an accelerator. torch's own clip takes 8 launches."""

from contextlib import ExitStack

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import lightning_gradkit as gk
from tests.support.trainers import make_trainer

TRACED_STEP = 4


class Many(pl.LightningModule):
    """Its gradients are set and not computed, which is quick. They shrink, so that nothing is a spike."""

    def __init__(self, unused):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones((4, 3) if place % 3 == 0 else 4) for place in range(148))
        self.used = [weight for place, weight in enumerate(self.weights) if place not in unused]

    def training_step(self, batch):
        return self.weights[1].sum()

    def on_after_backward(self):
        for weight in self.used:
            weight.grad = torch.full_like(weight, 1 / (1 + self.global_step))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, foreach=True)


def trace_of_a_step(twin, callbacks, unused=(), **options):
    traces = []

    class Tracer(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            stack.close()
            if trainer.global_step == TRACED_STEP:
                traces.append(stack.enter_context(twin.traced()))

    with ExitStack() as stack:
        trainer = make_trainer(Tracer(), *callbacks, log_every_n_steps=50, **options)
        trainer.fit(Many(unused), range(TRACED_STEP + 2))
    return traces[0]


SET_UPS = {  # the callbacks, and the most launches and waits
    "GradClip": (lambda: [gk.GradClip()], 16, 0),
    "presets": (lambda: [*gk.basic_callbacks(), *gk.recovery_callbacks()], 12, 1),
    "GradKit without the checkup": (lambda: [gk.GradKit(checkup=False, clip=1.0, recover=True)], 12, 1),
    "ZClip": (lambda: [gk.ZClip(warmup_steps=2)], 50, 0),
    "AdaGC with a guard": (lambda: [gk.AdaGC(warmup_steps=2), gk.NonFiniteGuard()], 20, 1),
    "AdaGC": (lambda: [gk.AdaGC(warmup_steps=2)], 208, 0),
    "AGC": (lambda: [gk.AGC()], 504, 0),
    "UpdateLimit": (lambda: [gk.UpdateLimit()], 16, 1),
    "ExactResume": (lambda: [gk.ExactResume()], 2, 0),
    "AGC and AutoClip with a guard": (lambda: [gk.AGC(), gk.AutoClip(), gk.NonFiniteGuard()], 520, 1),
}


@pytest.mark.parametrize("name", SET_UPS)
@pytest.mark.parametrize("unused", [(), (5, 6, 90)])
def test_launches_and_waits(name, unused, twin):
    callbacks, most_launches, most_waits = SET_UPS[name]
    trace = trace_of_a_step(twin, callbacks(), unused)
    for_the_gaps = 4 * bool(unused)
    assert 0 < trace.of_kit("launch").total() <= most_launches + for_the_gaps, trace.of_kit("launch")
    assert trace.of_kit("wait").total() == most_waits, trace.of_kit("wait")
