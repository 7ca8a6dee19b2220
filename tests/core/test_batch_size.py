import collections
import dataclasses
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from lightning_gradkit.core.batch_size import sample_count

NODES = torch.zeros(45, 6)


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    count: int

    def __len__(self):
        return self.count


class IterableGraphs(Graphs):
    def __iter__(self):
        return iter(self.nodes.chunk(self.count))


@dataclasses.dataclass
class Unpacking:
    x: torch.Tensor
    y: torch.Tensor

    def __len__(self):
        return 2

    def __iter__(self):
        return iter((self.x, self.y))


class Packed(collections.namedtuple("Packed", "tokens offsets")):
    def __len__(self):
        return len(self.offsets)


class Store:
    """Its length counts its fields, as that of a graph library's single graph does."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def keys(self):
        return list(vars(self))

    def __getitem__(self, key):
        return vars(self)[key]

    def __len__(self):
        return len(vars(self))


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Broken:
    @property
    def shape(self):
        raise KeyError("not loaded")


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (Graphs(NODES, 5), 5),
        ({"graphs": Graphs(NODES, 5)}, 5),
        (IterableGraphs(NODES, 2), 2),
        (Unpacking(NODES, NODES), 45),
        (Packed(NODES, [0, 9, 20]), 3),
        (Store(x=NODES, y=NODES), 45),
        (Store(x=NODES, num_graphs=4), 4),
        (Store(x=NODES, batch_size=7), 7),
        (collections.UserDict(ids=NODES), 45),
        (AttributeDict(x=NODES), 45),
        (SimpleNamespace(name="train", x=NODES), 45),
        (pd.DataFrame({"x": [1, 2, 3]}), 3),
        (pack_sequence([torch.zeros(9), torch.zeros(4)]), 2),
        (([torch.zeros(3, 8, 8)] * 5, [{"boxes": NODES}] * 5), 5),
        (([NODES, NODES], torch.zeros(45)), 45),
        (Broken(), None),
        (endless(), None),
        (list(range(100_000)), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_size_of_a_batch(batch, size):
    assert sample_count(batch) == size


def test_an_iterator_is_not_used_up():
    parts = iter([NODES])
    assert sample_count(parts) is None
    assert next(parts) is NODES
