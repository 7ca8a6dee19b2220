"""The demo: the same faulty training with stock Lightning and with the kit."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import torch

from ..core import arguments
from ..engine.callback import KitCallback
from ..engine.framework import pl
from ..engine.incidents import Incident
from ..monitors.step_progress_bar import StepProgressBar
from ..presets import basic_callbacks, recovery_callbacks
from ..report.run import load_run
from .data import loaders, read_text
from .faults import FaultyTransformer


class _Incidents(KitCallback):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Incident] = []

    def on_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        self.seen.append(incident)


class Comparison:
    """Checks its arguments at once, so that ``run`` has nothing left to refuse."""

    def __init__(self, text: Path | None, steps: int, output: Path) -> None:
        self.steps = arguments.integer("--steps", steps, at_least=10, at_most=1_000_000)
        self.text, self.output = read_text(text), output.expanduser()
        self.output.mkdir(parents=True, exist_ok=True)
        self.huge, self.garbage, self.high_rate, self.nan = (steps * tenths // 10 for tenths in (2, 4, 6, 9))

    def _train(self, **options: Any) -> tuple[float, pl.Trainer]:
        torch.manual_seed(0)
        model = FaultyTransformer(range(self.high_rate, self.high_rate + 20), factor=100)
        weights, garbage = {self.huge: 1000.0, self.nan: math.nan}, range(self.garbage, self.garbage + 5)
        training, validation = loaders(self.text, self.steps, weights=weights, garbage=garbage)
        trainer = pl.Trainer(
            devices=1,
            max_epochs=1,
            log_every_n_steps=5,
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(model, training, validation)
        return trainer.callback_metrics["val_loss"].item(), trainer

    def run(self) -> None:
        for name in ("lightning.pytorch", "lightning.fabric", "lightning_gradkit"):
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"lightning\.")
        print(
            f"A byte-level transformer trains twice on {len(self.text):,} bytes of text, through the same faults:\n"
            f"  step {self.huge}: a batch whose loss is 1000 times too large\n"
            f"  step {self.garbage}: five batches of random bytes\n"
            f"  step {self.high_rate}: a learning rate 100 times too high, for 20 steps\n"
            f"  step {self.nan}: a batch whose loss is NaN\n\n"
            "Stock Lightning, with gradient_clip_val=1.0:"
        )
        stock, _ = self._train(gradient_clip_val=1.0, logger=False, callbacks=[pl.callbacks.TQDMProgressBar(10)])
        print("\nWith basic_callbacks() and recovery_callbacks():")
        callbacks = [*basic_callbacks(), *recovery_callbacks(), StepProgressBar(10), incidents := _Incidents()]
        kit, trainer = self._train(callbacks=callbacks, logger=pl.loggers.CSVLogger(self.output, name=""))

        print("\nWhat the kit did:")
        for incident in incidents.seen:
            print(f"  step {incident.step}: {incident.message}")
        print(f"\nValidation loss, stock Lightning: {stock:.3f}\nValidation loss, with the kit:    {kit:.3f}")
        page = self.output / "report.html"
        try:
            load_run(str(trainer.log_dir)).save_html(page)
        except ImportError as error:
            print(f"\nNo report was written. {error}")
        else:
            print(f"\nThe report is in {page}.")
