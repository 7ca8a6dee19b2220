"""One optimizer step in several calls, and the check that an optimizer gives the same result that way."""

import copy
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..core.compat import write_count
from ..core.optimizers import parameters_of, set_rate
from ..engine.framework import pl
from . import compat
from .full_masters import STORE_ATTRIBUTE

_TRIAL_STEPS = 12  # some couple their tensors only every few steps
_TRIAL_SIZE = 4  # of each dimension
_TRIAL_RATE = 1e-2  # a warm-up may have set the rate to 0
_LARGEST_POWER = 4  # of ten, in a gradient: beyond the limit of a clip inside the optimizer
_BF16_ERROR = 2**-8
_TRIAL_GROUPS = 3  # later ones count as one


class Turns(ExitStack):
    """Lets several calls of ``step`` pass for one. Until it closes, the parameters have no gradients and no hook runs.

    Each call finds the numbers in the optimizer and its groups, such as a step count, as they were before the first.
    """

    def __init__(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        super().__init__()
        self.gradients = {p: p.grad for p in parameters_of(optimizer) if p.grad is not None}
        self.calls = 0
        self._step = step
        self._tables = _tables(optimizer)
        self._before = [dict(table) for table in self._tables]
        self._changes: list[dict[str, Any]] = [{} for _ in self._tables]
        self.enter_context(compat.without_step_hooks(optimizer))
        self.callback(torch.set_default_dtype, torch.get_default_dtype())
        self.callback(self._finish)
        torch.set_default_dtype(torch.float32)  # manual optimization steps inside the forward context
        for parameter in self.gradients:
            parameter.grad = None

    def call(self, parameters: Sequence[Tensor] = ()) -> None:
        """One call of ``step``, for which these parameters get their own gradients back."""
        self.calls += 1
        for table in self._tables:  # a counter may be a tensor, which the step changes in place
            table.update({k: v.clone() for k, v in table.items() if isinstance(v, Tensor) and _is_number(k, v)})
        for parameter in parameters:
            parameter.grad = self.gradients[parameter]
        self._step()
        for parameter in parameters:
            parameter.grad = None
        for table, before, changes in zip(self._tables, self._before, self._changes, strict=True):
            for key in [k for k, v in table.items() if _is_number(k, v) and v is not before.get(k)]:
                value = table.pop(key)
                if not (isinstance(value, Tensor) and key in changes and write_count(value) == 0):
                    changes[key] = value
                if key in before:
                    table[key] = before[key]

    def _finish(self) -> None:
        for table, changes in zip(self._tables, self._changes, strict=True):
            table.update(changes)
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient


def _is_number(key: str, value: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is Tensor and value.ndim == 0 and key != "lr")


def _tables(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [vars(optimizer), *optimizer.param_groups]


def check_optimizer(optimizer: Optimizer) -> frozenset[Any]:
    """Refuse it unless a miniature ends alike when it steps all tensors at once, and one at a time.

    Returns the keys of its state that must keep their dtype.
    """
    if hasattr(optimizer, "consolidate_state_dict") or getattr(optimizer, "master_weights", False):
        _refuse(optimizer, "shards its state, or keeps master weights of its own")
    errors = []
    for sparse in (False, True):  # SparseAdam takes no dense gradients
        try:
            with _without_trace(optimizer):
                whole = _Trial(optimizer, sparse).results(in_turns=False)
            with _without_trace(optimizer):
                in_turns = _Trial(optimizer, sparse).results(in_turns=True)
            spared_keys = _find_spared_keys(optimizer, sparse)
        except _NeedsClosure:
            _refuse(optimizer, "needs a closure that runs the model again")
        except Exception as error:  # noqa: BLE001 - it is the user's code, and is reported below
            errors.append(error)
            continue
        if len(whole) != len(in_turns) or not all(map(_are_alike, whole, in_turns)):
            _refuse(optimizer, "couples the updates of its tensors: a trial that way ended elsewhere")
        return spared_keys
    reason = f"needs a closure, or more than gradients: a trial step raised {type(errors[0]).__name__}: {errors[0]}"
    _refuse(optimizer, reason.rstrip("."), errors[0])


def _refuse(optimizer: Optimizer, reason: str, cause: Exception | None = None) -> NoReturn:
    raise ValueError(
        f"MasterWeightsPrecision(compact=True) steps a few tensors at a time, and {type(optimizer).__name__} {reason}. "
        "Remove compact=True, or use an optimizer that updates each tensor by itself."
    ) from cause


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-3, atol=0, equal_nan=True)


def _find_spared_keys(optimizer: Optimizer, sparse: bool) -> frozenset[Any]:
    """Those of copies of the weights, of what it narrows itself, and of what an update cannot bear to have rounded."""

    def second_update(rounded_key: Any = None) -> tuple[Tensor, dict[Any, bool]]:
        with _without_trace(optimizer):
            trial = _Trial(optimizer, sparse)
            trial.step(largest_power=-2)
            is_special = {}
            for parameter, key, value in trial.state():
                is_special[key] = value.dtype != parameter.dtype or torch.allclose(value, parameter, rtol=0.1)
                if key == rounded_key:
                    value.mul_(1 + _BF16_ERROR)
            return trial.step(largest_power=-2), is_special

    exact, is_special = second_update()
    # A centered variance is the difference of two averages, which draw close only after more steps than a trial has.
    if any(group.get("centered") for group in optimizer.param_groups):
        return frozenset(is_special)
    errors = {key: (second_update(key)[0] - exact).abs().median() for key in is_special if not is_special[key]}
    return frozenset(key for key in is_special if is_special[key] or errors[key] > 0.1 * exact.abs().median())


@contextmanager
def _without_trace(optimizer: Optimizer) -> Iterator[None]:
    on_cuda = any(parameter.is_cuda for parameter in parameters_of(optimizer))
    with pl.utilities.seed.isolate_rng(on_cuda), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        yield


class _NeedsClosure(Exception):
    pass


class _Trial:
    """A copy of the optimizer on small fp32 tensors, with made-up gradients and losses."""

    def __init__(self, optimizer: Optimizer, sparse: bool) -> None:
        self._source = torch.Generator().manual_seed(0)
        self._sparse = sparse
        self._optimizer = self._miniature(optimizer)
        self._parameters = _one_pair_of_each_kind(self._optimizer)
        if callable(train := getattr(self._optimizer, "train", None)):
            train()  # a schedule-free optimizer refuses to step before

    def results(self, in_turns: bool) -> list[Tensor]:
        """The updates, and the sums that it keeps over all tensors, which may take long to show in those."""
        updates = [self.step(_LARGEST_POWER, in_turns) for _ in range(_TRIAL_STEPS)]
        values = (value for table in _tables(self._optimizer) for _, value in sorted(table.items()))
        return [*updates, *(torch.as_tensor(value) for value in values if type(value) in (float, Tensor))]

    def state(self) -> Iterator[tuple[Tensor, Any, Tensor]]:
        for parameter in self._parameters:
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if is_shaped_like(value, parameter):
                    yield parameter, key, value

    def step(self, largest_power: int, in_turns: bool = False) -> Tensor:
        """Return the update."""
        for parameter in self._parameters:
            power = int(torch.randint(-2, largest_power + 1, (), generator=self._source, device="cpu"))
            gradient = (10.0**power * (self._random(parameter.shape) - 0.25)).to(parameter)
            parameter.grad = gradient.to_sparse() if self._sparse else gradient
        before = self._weights()
        loss = (1 + self._random(())).to(self._parameters[0].device)
        with Turns(self._optimizer, partial(self._call, loss)) as turns:
            for part in [[p] for p in self._parameters] if in_turns else [self._parameters]:
                turns.call(part)
        return self._weights() - before

    def _call(self, loss: Tensor) -> None:
        """It may ask for the loss once, before it moves the weights. The real steps give it the one that they have."""
        unasked = [self._weights()]

        def closure() -> Any:
            if not unasked or not torch.equal(unasked.pop().nan_to_num(), self._weights().nan_to_num()):
                raise _NeedsClosure
            return loss

        self._optimizer.step(closure=closure)

    def _weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten().cpu() for parameter in self._parameters])

    def _random(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._source, dtype=torch.float32, device="cpu")

    def _miniature(self, optimizer: Optimizer) -> Optimizer:
        memo: dict[int, Any] = {}
        for parameter in parameters_of(optimizer):
            shape = [_TRIAL_SIZE] * 2 if is_lazy(parameter) else [min(size, _TRIAL_SIZE) for size in parameter.shape]
            dtype = parameter.dtype if parameter.is_complex() else torch.float32
            small = nn.Parameter((8 + 8 * self._random(shape)).to(parameter.device, dtype))
            vars(small).update(vars(parameter))
            memo[id(parameter)] = small
            corner = tuple(map(slice, shape))
            for value in optimizer.state.get(parameter, {}).values():  # some constructors make their state
                if is_shaped_like(value, parameter):
                    is_copy = value[corner].any() and torch.equal(value[corner].to(parameter), parameter[corner])
                    memo[id(value)] = (small if is_copy else value[corner]).detach().to(dtype, copy=True)
        miniature = _bare_copy(optimizer, memo)
        for group in miniature.param_groups:
            if group.get("lr") is not None and group["lr"] < _TRIAL_RATE:
                set_rate(group, _TRIAL_RATE)
        if len(only := parameters_of(miniature)) == 1:  # more may join it later
            second = copy.deepcopy(only[0])
            miniature.param_groups[0]["params"].append(second)
            miniature.state[second] = copy.deepcopy(miniature.state.get(only[0], {}))
        return miniature


def _bare_copy(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """With all its attributes, which a plain copy drops, and without hooks and patches."""
    bare = memo[id(optimizer)] = object.__new__(type(optimizer))
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer) and id(value) not in memo:
            _bare_copy(value, memo)
    for name, value in vars(optimizer).items():
        if name != STORE_ATTRIBUTE and not (callable(value) and hasattr(type(optimizer), name)):
            vars(bare)[name] = OrderedDict() if name.endswith("_hooks") else copy.deepcopy(value, memo)
    return bare


def _one_pair_of_each_kind(optimizer: Optimizer) -> list[Tensor]:
    counts: Counter[Any] = Counter()
    chosen = []
    for index, group in enumerate(optimizer.param_groups):
        switches = tuple(value for value in group.values() if isinstance(value, bool))
        for parameter in group["params"]:
            kind = min(index, _TRIAL_GROUPS), switches, parameter.ndim
            counts[kind] += 1
            if counts[kind] <= 2:
                chosen.append(parameter)
    return list(dict.fromkeys(chosen))


def is_shaped_like(value: Any, parameter: Tensor) -> bool:
    """Never for a single number, which could be a step count."""
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and parameter.numel() > 1 and value.shape == parameter.shape
