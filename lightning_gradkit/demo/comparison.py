"""The demo: one training without faults, and the same with four faults, in stock Lightning and with the kit."""

import logging
import math
import sys
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from tqdm import tqdm

import lightning_gradkit as gk

from .data import loaders, read_text
from .faults import FaultyTransformer

MIN_STEPS = 10
MAX_STEPS = 1_000_000
GARBAGE_STEPS = 5
HIGH_RATE_STEPS = 20
# Each fault: the tenth of the run at which it begins, and the one at which its cost is read.
FAULTS = {
    "a batch whose loss is 1000 times too large": (2, 3),
    f"{GARBAGE_STEPS} batches of random bytes": (4, 5),
    f"a learning rate 100 times too high, for {HIGH_RATE_STEPS} steps": (6, 8),
    "an empty sample, which makes the loss NaN": (9, 10),
}


class ValidationLosses(pl.Callback):
    """Keeps the validation losses, and shows one bar that leaves no line behind."""

    def __init__(self, steps: int) -> None:
        self.losses: dict[int, float] = {}
        self._bar = tqdm(total=steps, unit="step", leave=False, disable=None)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._bar.update()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.losses[trainer.global_step] = trainer.callback_metrics["val_loss"].item()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._bar.close()


class Demo:
    """Checks its arguments at once, so that ``run`` has nothing left to refuse."""

    def __init__(self, text: Path | None, steps: int, output: Path) -> None:
        if not MIN_STEPS <= steps <= MAX_STEPS:
            raise ValueError(f"--steps must be at least {MIN_STEPS} and at most {MAX_STEPS:,}, got {steps}.")
        self.tenth = steps // 10
        self.text = read_text(text)
        self.output = output.expanduser()
        self.output.mkdir(parents=True, exist_ok=True)

    def _train(self, has_faults: bool, *callbacks: pl.Callback, **options: Any) -> dict[int, float]:
        huge, garbage, high_rate, nan = (begin * self.tenth for begin, _ in FAULTS.values())
        torch.manual_seed(0)
        model = FaultyTransformer(range(high_rate, high_rate + HIGH_RATE_STEPS) if has_faults else (), factor=100)
        faults: Any = {"weights": {huge: 1000.0}, "garbage": range(garbage, garbage + GARBAGE_STEPS), "empty": [nan]}
        training, validation = loaders(self.text, 10 * self.tenth, **(faults if has_faults else {}))
        progress = ValidationLosses(10 * self.tenth)
        trainer = pl.Trainer(
            devices=1,
            max_epochs=1,
            log_every_n_steps=5,
            val_check_interval=self.tenth,
            limit_val_batches=8,
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            callbacks=[*callbacks, progress],
            **options,
        )
        trainer.fit(model, training, validation)
        return progress.losses

    def run(self) -> None:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"lightning\.")
        print(f"A byte-level transformer trains three times on {len(self.text):,} bytes of text.\n\n1. Without faults.")
        clean = self._train(False, gradient_clip_val=1.0, logger=False)
        print("2. Through four faults, in stock Lightning with gradient_clip_val=1.0.")
        stock = self._train(True, gradient_clip_val=1.0, logger=False)
        print("3. Through the same faults, with GradKit(clip=1.0, recover=True):\n")
        logging.getLogger("lightning_gradkit").addHandler(logging.StreamHandler(sys.stdout))
        logger = pl.loggers.CSVLogger(self.output, name="")
        speed = gk.SpeedMonitor(warmup_steps=0)  # prints nothing, so that each line here is about a fault
        kit = self._train(True, gk.GradKit(clip=1.0, recover=True, name="demo"), speed, logger=logger)
        self._print_costs(clean, stock, kit)
        self._write_report(logger.log_dir)

    def _print_costs(self, clean: dict[int, float], stock: dict[int, float], kit: dict[int, float]) -> None:
        width = max(map(len, FAULTS))
        print("\nWhat the faults have cost so far: the validation loss soon after each, above that of run 1.")
        print(f"  {'step':>5}  {'fault':<{width}}  {'stock':>7}  {'the kit':>7}")
        for fault, (begin, read) in FAULTS.items():
            costs = [losses[read * self.tenth] - clean[read * self.tenth] for losses in (stock, kit)]
            cells = [f"{cost:+7.3f}" if math.isfinite(cost) else f"{'NaN':>7}" for cost in costs]
            print(f"  {begin * self.tenth:>5}  {fault:<{width}}  {'  '.join(cells)}")
        last = 10 * self.tenth
        print(f"\nValidation loss, stock Lightning: {stock[last]:.3f}")
        print(f"Validation loss, with the kit:    {kit[last]:.3f}")
        print(f"Without faults, it is             {clean[last]:.3f}")

    def _write_report(self, log_dir: str) -> None:
        page = self.output / "report.html"
        try:
            gk.load_run(log_dir).save_html(page)
        except ImportError as error:
            print(f"\nNo report was written. {error}")
        else:
            print(f"\nThe report is in {page}.")
