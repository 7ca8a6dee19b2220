"""GradClip, NonFiniteGuard and GradMonitor together, against torch's ``clip_grad_norm_`` alone.

python benchmarks/clip.py [--device cuda] [--threads 2] [--only bf16]

The kit's time is that of all its hooks in a real Trainer, rows of metrics included, and each is timed on a step
whose gradients were just written. The floor is the time of summing the gradients, and of one multiplication if they
are clipped, over torch's time. In the AdamW rows, both sides include a fused optimizer's step.

On an accelerator this waits before and after the pass, which hides what a guard's own wait costs. steps.py shows that.
"""

import argparse
import logging
import math
import random
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

import lightning.pytorch as pl
import torch
from torch import nn

import lightning_gradkit as gk
from lightning_gradkit.engine.coordinator import Coordinator

BLOCK = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
GPT2 = [(50257, 768), (1024, 768), *BLOCK * 12, (768,), (768,)]
HOOKS = ("on_train_batch_start", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end")


def small(count):
    return [(size,) for size in random.Random(0).choices(range(64, 1025), k=count)]


class Idle(torch.optim.Optimizer):
    def step(self, closure=None):
        return closure()


class Gradients(pl.LightningModule):
    """Holds gradients of the given shapes, and times the three ways on them in turn."""

    def __init__(self, shapes, dtype, clips, fused):
        super().__init__()
        layers = [shapes[start : start + 12] for start in range(0, len(shapes), 12)]
        self.layers = nn.ModuleList(nn.ParameterList(torch.ones(s, dtype=dtype) for s in layer) for layer in layers)
        self.clips = clips
        self.fused = fused
        self.clipper = gk.GradClip()
        self.times = defaultdict(list)
        self.kit_seconds = 0.0
        self.pass_ended = 0.0

    def configure_optimizers(self):
        if self.fused:
            return torch.optim.AdamW(self.parameters(), lr=1e-6, fused=True)
        return Idle(self.parameters(), {"lr": 0.0})

    def optimizer_zero_grad(self, *_):
        pass

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        if self.fused:
            self.kit_seconds += self.now() - self.pass_ended

    def on_train_start(self):
        self.all = list(self.parameters())
        for parameter in self.all:
            parameter.grad = torch.randn_like(parameter)
        self.gradients = [parameter.grad for parameter in self.all]
        true = math.sqrt(sum(gradient.cpu().double().square().sum().item() for gradient in self.gradients))
        self.error = abs(gk.grad_norm(self.all).item() / true - 1)
        self.torch_error = abs(nn.utils.clip_grad_norm_(self.all, math.inf).item() / true - 1)
        self.limit = self.clipper.max_norm = true * (0.5 if self.clips else 2)

    def refresh(self):
        """Undo the last clip, which also leaves the caches as a backward pass would."""
        torch._foreach_mul_(self.gradients, 2.0 if self.clips else 1.0)

    def now(self):
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize()
        return time.perf_counter()

    def time(self, function, *args):
        started = self.now()
        function(*args)
        return self.now() - started

    def clip_with_torch(self):
        nn.utils.clip_grad_norm_(self.all, self.limit)
        if self.fused:
            self.trainer.optimizers[0].step()

    def training_step(self, batch):
        self.times["torch"].append(self.time(self.clip_with_torch))
        self.refresh()
        self.times["sum"].append(self.time(lambda: [gradient.sum() for gradient in self.gradients]))
        self.times["multiply"].append(
            self.time(torch._foreach_mul_, self.gradients, torch.ones((), device=self.device))
        )
        return torch.zeros((), device=self.device, requires_grad=True)

    def on_train_batch_end(self, *_):
        self.times["kit"].append(self.kit_seconds)
        self.kit_seconds = 0.0
        self.refresh()


def measure(shapes, dtype, clips, fused, steps, device):
    model = Gradients(shapes, dtype, clips, fused)

    def timed(hook):
        clock = model.now if hook.__name__ == "on_before_optimizer_step" else time.perf_counter

        def run(*args, **kwargs):
            model.now()
            started = time.perf_counter()
            hook(*args, **kwargs)
            model.pass_ended = clock()
            model.kit_seconds += model.pass_ended - started

        return run

    callbacks = [model.clipper, gk.NonFiniteGuard(), gk.GradMonitor()]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, logger=False, **quiet)
    with ExitStack() as stack:
        for name in HOOKS:  # the coordinator does the work of all three callbacks
            stack.enter_context(patch.object(Coordinator, name, timed(getattr(Coordinator, name))))
        trainer.fit(model, range(steps))
    assert trainer.callback_metrics["grad/clip_rate"] == clips
    kit = model.times["kit"][2:]
    # The median would hide the steps that write a row, so their extra time is spread over the others.
    rows = sum(max(0, seconds - median(kit)) for seconds in model.times["kit"][49::50]) / len(kit)
    floor = median(model.times["sum"][2:]) + clips * median(model.times["multiply"][2:])
    return model, median(kit) + rows, median(model.times["torch"][2:]), floor


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="part of a row's name")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    cases = [
        ("GPT-2 small, fp32", GPT2, torch.float32, 50),
        ("GPT-2 small, bf16", GPT2, torch.bfloat16, 50),
        ("GPT-2 small, AdamW", GPT2, torch.float32, 50),
        ("2,000 small, fp32", small(2000), torch.float32, 100),
        ("2,000 small, bf16", small(2000), torch.bfloat16, 100),
        ("20,000 small, fp32", small(20000), torch.float32, 15),
    ]
    print(f"{'':20}{'clips':>6}{'kit ms':>9}{'torch ms':>10}{'ratio':>7}{'floor':>8}{'error':>9}{'torch error':>13}")
    for name, shapes, dtype, steps in (case for case in cases if args.only in case[0]):
        if "AdamW" in name and args.device == "mps":  # its fused kernels take no scale
            continue
        for clips in (False, True):
            model, kit, peer, floor = measure(shapes, dtype, clips, "AdamW" in name, steps, args.device)
            times = f"{kit * 1e3:9.2f}{peer * 1e3:10.2f}{kit / peer:7.2f}"
            times += " " * 8 if model.fused else f"{floor / peer:8.2f}"
            print(f"{name:20}{clips!s:>6}{times}{model.error:9.0e}{model.torch_error:13.0e}", flush=True)
