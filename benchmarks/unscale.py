"""The time of SyncedGradScaler.unscale_ over that of torch's GradScaler, on one process.

python benchmarks/unscale.py [--device cuda]
"""

import argparse
import statistics
import time

import torch

import lightning_gradkit as gk

TARGET = 1.05


def transformer_shapes(width, depth):
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return (matrices + [shape[:1] for shape in matrices] + [(width,)] * 4) * depth


MODELS = {
    "transformer, 85M in 144 tensors": (transformer_shapes(768, 12), 40),
    "transformer, 3M in 48 tensors": (transformer_shapes(256, 4), 400),
    "1,000 tensors of 64": ([(64,)] * 1000, 400),
}


def medians(shapes, rounds, device):
    parameters = [torch.empty(shape, device=device, requires_grad=True) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.SGD(parameters)
    # At a scale of 1 the gradients keep their size from round to round.
    times = {kind(device, 1.0, growth_interval=10**9): [] for kind in (torch.amp.GradScaler, gk.SyncedGradScaler)}
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for index in range(rounds):
        for scaler in list(times)[:: 1 if index % 2 else -1]:
            scaler.scale(torch.ones((), device=device))
            wait()
            start = time.perf_counter()
            scaler.unscale_(optimizer)
            wait()
            times[scaler].append(time.perf_counter() - start)
            scaler.update()
    return [statistics.median(seconds) for seconds in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    print(f"| Gradients | GradScaler, ms | SyncedGradScaler, ms | Ratio (target {TARGET}) |\n|---|---|---|---|")
    for name, (shapes, rounds) in MODELS.items():
        stock, synced = medians(shapes, rounds, device)
        print(f"| {name} | {stock * 1e3:.2f} | {synced * 1e3:.2f} | {synced / stock:.2f} |")


if __name__ == "__main__":
    main()
