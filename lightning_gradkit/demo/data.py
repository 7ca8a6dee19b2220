"""Batches of real text, some of them spoiled."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .model import CONTEXT

MIN_BYTES = 2_000
MAX_BYTES = 100_000_000
PADDING = -1
EMPTY_ROW = 3


def read_text(path: str | Path | None = None) -> Tensor:
    """The bytes of a file, or of Python's own documentation."""
    if path is None:
        from pydoc_data.topics import topics

        data = "\n".join(topics[name] for name in sorted(topics)).encode()
    else:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    if not MIN_BYTES <= len(data) <= MAX_BYTES:
        size = "too short" if len(data) < MIN_BYTES else "too long"
        raise ValueError(f"{path} is {size}: the demo takes {MIN_BYTES:,} to {MAX_BYTES:,} bytes of text.")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


@dataclass(eq=False)
class Batches(Dataset[tuple[Tensor, Tensor]]):
    """Batch i depends on the seed and on i alone, so every method sees the same data."""

    text: Tensor
    count: int
    batch_size: int
    seed: int
    weights: Mapping[int, float] = field(default_factory=dict)
    garbage: Collection[int] = ()
    empty: Collection[int] = ()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(self.seed * 1_000_003 + index)
        starts = torch.randint(len(self.text) - CONTEXT, (self.batch_size, 1), generator=generator)
        tokens = self.text[starts + torch.arange(CONTEXT + 1)].long()
        if index in self.garbage:
            tokens = torch.randint(256, tokens.shape, generator=generator)
        if index in self.empty:
            tokens[EMPTY_ROW % self.batch_size] = PADDING
        return tokens, torch.tensor(self.weights.get(index, 1.0))


def loaders(
    text: Tensor,
    steps: int = 400,
    *,
    batch_size: int = 16,
    seed: int = 0,
    weights: Mapping[int, float] | None = None,
    garbage: Collection[int] = (),
    empty: Collection[int] = (),
) -> tuple[DataLoader, DataLoader]:
    """Training batches from the first nine tenths of the text, and validation batches from the rest.

    Args:
        weights: Factors on the loss of some training batches, such as NaN or 1000.
        garbage: The training batches that hold random bytes.
        empty: Those in which one row is all padding, which only ``FaultyTransformer`` takes.
    """
    split = len(text) * 9 // 10
    training = Batches(text[:split], steps, batch_size, seed + 1, weights or {}, garbage, empty)
    validation = Batches(text[split:], 16, 32, 0)
    return DataLoader(training, batch_size=None), DataLoader(validation, batch_size=None)
