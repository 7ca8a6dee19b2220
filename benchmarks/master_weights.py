"""MasterWeightsPrecision against fp32, plain bf16 and torch-optimi's Kahan AdamW, on the demo's transformer.

python benchmarks/master_weights.py loss    # validation loss at a small learning rate, and memory
python benchmarks/master_weights.py time    # step time; run it on an idle machine
"""

import argparse
import logging
import statistics
import time
import warnings

import lightning as L
import optimi
import torch

import lightning_gradkit as gk
from lightning_gradkit.demo.data import loaders, read_text
from lightning_gradkit.demo.model import ByteTransformer

METHODS = ["32-true", "bf16-true", "MasterWeightsPrecision", "bf16-true, Kahan AdamW"]
ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
BATCH_SIZE = 4


class Model(ByteTransformer):
    def __init__(self, method):
        super().__init__()
        self.method = method

    def configure_optimizers(self):
        if "Kahan" in self.method:
            return optimi.AdamW(self.parameters(), kahan_sum=True, **ADAMW)
        return torch.optim.AdamW(self.parameters(), **ADAMW)


class Stopwatch(L.Callback):
    """Times whole batches, and their part from the end of backward on."""

    def __init__(self):
        self.batches, self.updates = [], []

    def on_train_batch_start(self, *args):
        self.started = time.perf_counter()

    def on_after_backward(self, *args):
        self.backward_ended = time.perf_counter()

    def on_train_batch_end(self, *args):
        now = time.perf_counter()
        self.batches.append(now - self.started)
        self.updates.append(now - self.backward_ended)


def train(method, seed, steps, callbacks=()):
    torch.manual_seed(seed)
    ours = method == "MasterWeightsPrecision"
    precision = {"plugins": gk.MasterWeightsPrecision()} if ours else {"precision": method.split(",")[0]}
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision,
    )
    training, validation = loaders(read_text(), steps, batch_size=BATCH_SIZE, seed=seed)
    trainer.fit(Model(method), training)
    return trainer, validation


def bytes_per_parameter(trainer):
    """What stays allocated between steps: weights, gradients, optimizer state and masters."""
    parameters = list(trainer.model.parameters())
    tensors = parameters + [parameter.grad for parameter in parameters]
    tensors += [value for state in trainer.optimizers[0].state.values() for value in state.values()]
    tensors += trainer.precision_plugin.state_dict().get("masters", {}).values()
    return sum(t.nbytes for t in tensors if torch.is_tensor(t)) / sum(p.numel() for p in parameters)


def compare_losses(methods, seeds, steps):
    print("| Method | Validation loss by seed | Mean | LayerNorm gains that moved | Bytes per parameter |")
    print("|---|---|---|---|---|")
    for method in methods:
        losses, moved = [], []
        for seed in range(seeds):
            trainer, validation = train(method, seed, steps)
            size = bytes_per_parameter(trainer)
            model = trainer.model.float()  # all are judged in fp32, on the weights that they would deploy
            with torch.no_grad():
                losses.append(statistics.mean(model.loss(tokens).item() for tokens, _ in validation))
            gains = torch.cat([m.weight for m in model.modules() if isinstance(m, torch.nn.LayerNorm)])
            moved.append((gains != 1).float().mean().item())
        by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
        cells = f"{by_seed} | {statistics.mean(losses):.3f} | {statistics.mean(moved):.0%} | {size:.0f}"
        print(f"| {method} | {cells} |", flush=True)


def compare_times(methods):
    watches = {method: Stopwatch() for method in methods}
    for _ in range(6):
        for method, watch in watches.items():
            train(method, 0, 20, [watch])
    print(f"| Method | Step, ms | Over {methods[0]} | Update alone, ms |\n|---|---|---|---|")
    first = statistics.median(watches[methods[0]].batches)
    for method, watch in watches.items():
        batch, update = statistics.median(watch.batches), statistics.median(watch.updates)
        print(f"| {method} | {batch * 1e3:.1f} | {batch / first:.2f} | {update * 1e3:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["loss", "time"], nargs="?", default="loss")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    if options.what == "loss":
        compare_losses(options.methods, options.seeds, options.steps)
    else:
        compare_times(options.methods)


if __name__ == "__main__":
    main()
