import copy
import inspect
import itertools
import pickle
from contextlib import ExitStack

import pytest
import torch

from lightning_gradkit.engine.patches import Hook, shadow, wrap


class Counter:
    def __init__(self):
        self.count = 1

    def plus(self, amount):
        return self.count + amount

    minus = lambda self, amount: self.count - amount  # noqa: E731 - its name is not "minus"


def doubled(original, *args):
    return 2 * original(*args)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_the_original_method_bound_to_itself(duplicate):
    counter = Counter()
    with ExitStack() as undo:
        wrap(undo, counter, "plus", lambda original, amount: 10 * original(amount))
        wrap(undo, counter, "plus", doubled)
        twin = duplicate(counter)
        twin.count = 5
        assert (counter.plus(1), twin.plus(1)) == (40, 6)
        assert b"lightning_gradkit" not in pickle.dumps(counter)
        assert list(inspect.signature(counter.plus).parameters) == ["amount"]


def test_a_method_under_another_name_pickles_again_and_again():
    counter = Counter()
    with ExitStack() as undo:
        wrap(undo, counter, "minus", doubled)
        twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(counter))))
    twin.count = 5
    assert twin.minus(1) == 4


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_patches_come_off_in_any_order(order):
    counter = Counter()
    stacks = [ExitStack() for _ in order]
    for stack in stacks:
        wrap(stack, counter, "plus", doubled)
    for closed, index in enumerate(order, start=1):
        stacks[index].close()
        assert counter.plus(0) == 2 ** (3 - closed)
    assert vars(counter) == {"count": 1}


def test_a_plain_value_comes_back():
    counter = Counter()
    with ExitStack() as undo:
        shadow(undo, counter, "count", 7)
        shadow(undo, counter, "new", 8)
        assert counter.plus(counter.new) == 15
    assert vars(counter) == {"count": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_and_a_patch_share_an_optimizers_step(scheduler_first):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    calls = []
    with ExitStack() as undo:
        if scheduler_first:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        wrap(undo, optimizer, "step", lambda original: calls.append(original()))
        if not scheduler_first:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.step()
        scheduler.step()
    optimizer.step()
    scheduler.step()
    assert (len(calls), scheduler.get_last_lr()) == (1, [0.25])


def test_a_hook_does_nothing_in_a_copy_of_its_module():
    layer = torch.nn.Identity()
    layer.register_forward_hook(Hook(lambda module, inputs, output: 2 * output))
    assert [each(1) for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))] == [2, 1, 1]
