"""Final validation loss of the demo's model under common faults. Every method sees the same batches.

python benchmarks/faults.py [standard | varied | healthy] [--seeds 3] [--only NAME] [--methods ours]
"""

import argparse
import logging
import math
import tempfile
import warnings
from collections import Counter
from functools import partial
from statistics import mean

import lightning.pytorch as pl
import torch
from healthy_tasks import GAN, Classifier, digits
from zclip import ZClip

import lightning_gradkit as gk
from lightning_gradkit.demo.data import loaders, read_text
from lightning_gradkit.demo.faults import FaultyTransformer

STEPS = 400


def weighted(steps, factor):
    return {"weights": dict.fromkeys(steps, factor)}


def high_rate(start, length, factor):
    return {"steps": range(start, start + length), "factor": factor}


STANDARD = {
    "no fault": {},
    "3 NaN batches": weighted((100, 200, 300), math.nan),
    "4 batches 1000x, one in warm-up": weighted((10, 100, 200, 300), 1000.0),
    "20 garbage batches": {"garbage": range(200, 220)},
    "learning rate 100x for 20 steps": high_rate(200, 20, 100),
    "loss 8x larger for good": weighted(range(200, STEPS), 8.0),
}
VARIED = {
    "10 NaN batches from step 3": weighted(range(3, 13), math.nan),
    "every 20th batch 30x": weighted(range(30, STEPS, 20), 30.0),
    "10 garbage batches at 60": {"garbage": range(60, 70)},
    "40 garbage batches at 280": {"garbage": range(280, 320)},
    "rate 100x for 20 steps at 60": high_rate(60, 20, 100),
    "rate 100x for 20 steps at 330": high_rate(330, 20, 100),
    "rate 30x for 40 steps at 150": high_rate(150, 40, 30),
    "rate 1000x for 3 steps at 248": high_rate(248, 3, 1000),
    "rate 100x for good from 120": high_rate(120, STEPS, 100),
    "loss 100x larger from 90": weighted(range(90, STEPS), 100.0),
    "loss 3x larger from 300": weighted(range(300, STEPS), 3.0),
}
HEALTHY = {
    "BatchNorm classifier, Adam": (Classifier, 32),
    "BatchNorm classifier, SGD": (partial(Classifier, torch.optim.SGD, lr=0.05, momentum=0.9), 64),
    "BatchNorm classifier, batches of 8": (Classifier, 8),
    "GAN": (GAN, 64),
    "GAN whose losses cross zero": (partial(GAN, 1e-3, wasserstein=True), 64),
}


class PeerZClip(pl.Callback):
    def __init__(self):
        self.zclip = ZClip()

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.zclip.step(pl_module)


METHODS = {
    "none": dict,
    "clip": lambda: {"gradient_clip_val": 1.0},
    "zclip": lambda: {"callbacks": [PeerZClip()]},
    "ours": lambda: {"callbacks": [*gk.basic_callbacks(), *gk.recovery_callbacks()]},
}


def train(model, method, steps, training, validation=None):
    """The validation loss, and how many incidents there were of each kind."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cpu", "logger": False, "default_root_dir": folder, **quiet, **METHODS[method]()}
        trainer = pl.Trainer(max_steps=steps, **options)
        trainer.fit(model, training)
        kinds = Counter(gk.load_run(folder).incidents["kind"] if method == "ours" else ())
        return validation and trainer.validate(model, validation, verbose=False)[0]["val_loss"], kinds


def run_fault(fault, method, seed):
    torch.manual_seed(seed)
    in_data = "factor" not in fault
    model = FaultyTransformer(**({} if in_data else fault))
    return train(model, method, STEPS, *loaders(read_text(), STEPS, seed=seed, **(fault if in_data else {})))


def compare(faults, methods, seeds):
    clean = [run_fault({}, "clip", seed)[0] for seed in seeds]
    print(f"Fault-free with gradient_clip_val=1.0: {mean(clean):.3f}. Above that, mean (worst seed):")
    for name, fault in faults.items():
        for method in methods:
            losses, kinds = zip(*(run_fault(fault, method, seed) for seed in seeds), strict=True)
            above = [loss - base for loss, base in zip(losses, clean, strict=True)]
            incidents = dict(sum(kinds, Counter())) or ""
            print(f"{name:34}{method:6}{mean(above):+8.3f} ({max(above):+.3f})  {incidents}", flush=True)


def count_alarms(seeds):
    for name, (make, batch_size) in HEALTHY.items():
        alarms = Counter()
        for seed in seeds:
            torch.manual_seed(seed)
            alarms += train(make(), "ours", 2000, digits(batch_size))[1]
        print(f"{name:36}{len(seeds)} x 2,000 optimizer steps: {dict(alarms) or 'no incident'}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=["standard", "varied", "healthy"], default="standard")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="part of a fault's name")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if args.suite == "healthy":
        count_alarms(range(args.seeds))
    else:
        suite = STANDARD if args.suite == "standard" else VARIED
        compare({k: v for k, v in suite.items() if args.only in k}, args.methods, range(args.seeds))
