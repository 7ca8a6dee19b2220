"""What ExactResume adds to a save, for GPT-2 small's tensors under AdamW and a dataset that augments.

python benchmarks/resume_save.py [--ranks 2] [--saves 15]

It times Lightning's assembly of the checkpoint and ``torch.save`` of what ExactResume put in, without writing the
weights, whose seconds would drown the difference. Lightning alone is timed in the same process.
"""

import argparse
import io
import logging
import random
import statistics
import time
import warnings

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_gradkit as gk

WIDTH = 768
BLOCKS = 12
VOCABULARY = 50_257
BATCHES = 70  # enough for the history of random states to be full
TARGET_MS = 20


class Images(Dataset):
    """Draws from Python's, NumPy's and torch's generators for each sample."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.full((3, 224, 224), random.random() + np.random.rand() + torch.rand(()).item())


class Gpt2Shapes(L.LightningModule):
    """Only the first batch has gradients for all, which gives AdamW its state."""

    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            self.tokens = nn.Embedding(VOCABULARY, WIDTH)
            self.positions = nn.Embedding(1024, WIDTH)
            self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH) for _ in range(BLOCKS))
            self.norm = nn.LayerNorm(WIDTH)
        self.to_empty(device="cpu")
        for parameter in self.parameters():
            nn.init.constant_(parameter, 0.01)

    def training_step(self, batch, batch_idx):
        used = self.norm if batch_idx else self
        return sum(parameter.sum() for parameter in used.parameters()) * batch[0, 0, 0, 0]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


class TimeSaves(L.pytorch.callbacks.Checkpoint):
    def __init__(self, saves, clock):
        self.saves = saves
        self.clock = clock

    def milliseconds(self, trainer):
        trainer.strategy.barrier()
        start = self.clock()
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        file = io.BytesIO()
        torch.save(checkpoint["callbacks"], file)
        self.size = file.tell()
        return (self.clock() - start) * 1e3

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx < BATCHES - 1:
            return
        everyone = trainer.callbacks
        alone = []
        with_kit = []
        for _ in range(self.saves):
            trainer.callbacks = [self]
            alone.append(self.milliseconds(trainer))
            trainer.callbacks = everyone
            with_kit.append(self.milliseconds(trainer))
        added = statistics.median(with_kit) - statistics.median(alone)
        module.print(
            f"On {trainer.world_size} rank(s), Lightning assembles a checkpoint in {statistics.median(alone):.1f} ms. "
            f"ExactResume adds {added:.1f} ms (target: {TARGET_MS}) and {self.size / 1e3:.0f} kB."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--saves", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    timer = TimeSaves(args.saves, time.process_time if args.cpu_time else time.perf_counter)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=args.ranks,
        strategy="auto" if args.ranks == 1 else "ddp_find_unused_parameters_true",
        callbacks=[gk.ExactResume(), timer],
        max_epochs=1,
        limit_train_batches=BATCHES,
        accumulate_grad_batches=BATCHES,  # one update, so that the ranks exchange their gradients only once
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Gpt2Shapes(), DataLoader(Images(), batch_size=32, shuffle=True))


if __name__ == "__main__":
    main()
