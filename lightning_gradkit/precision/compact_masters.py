"""Compact mode: a master is its bf16 weight and an int16 remainder, and the optimizer steps a chunk at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from ..core.compat import has_step_hooks
from ..core.devices import is_host
from ..core.gradients import scale_
from ..core.nested import map_leaves
from ..engine.patches import wrap
from . import compat, digits
from .digits import Joined
from .full_masters import MasterOptimizer, MasterStore
from .turns import Turns, check_optimizer, is_shaped_like

# These treat each entry by itself, so a large tensor can be cut. Others get whole tensors.
_BY_ENTRY = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop"
_CUTTABLE = tuple(getattr(optim, name) for name in _BY_ENTRY.split())
_CHUNK_ENTRIES = 2**20
_HOST_CHUNK_ENTRIES = 2**18  # fits a CPU's cache
_DEVICE_CHUNKS = 64  # of a large model, so that launches take less time than kernels


class CompactStore(MasterStore):
    """Its twins are the remainders. An edit of a weight changes the master at once, and leaves the remainder."""

    steps = 0  # they choose the noise for rounding
    factors: Mapping[Tensor, Tensor] = {}  # by parameter, for the gradients of the update that is under way
    _full: MasterStore | None = None  # between ``swap_in`` and ``swap_out``

    @property
    def showing_masters(self) -> bool:
        return self._full is not None

    def master(self, parameter: Tensor, on_host: bool = False) -> Tensor:
        remainder = self._twins[parameter].cpu() if on_host else self._twins[parameter]
        return digits.join(parameter.detach().to(remainder.device).bfloat16(), remainder)

    def pick_masters(self, parameters: list[Tensor], pick: Callable[[Tensor], Tensor]) -> list[Tensor]:
        picks = {pick(parameter): pick(self._twins[parameter]).to(parameter.device) for parameter in parameters}
        masters: dict[Tensor, Tensor] = {}
        for chunk in digits.chunks(picks):
            masters.update(zip(chunk, _join_all(chunk, [picks[half] for half in chunk]).parts, strict=True))
        return [masters[half] for half in picks]

    def edited_master(self, parameter: Tensor) -> Tensor:
        return self.master(parameter)

    def put(self, parameter: Tensor, values: Tensor) -> None:
        self._twins[parameter] = torch.zeros_like(parameter, dtype=torch.int16)
        if values is not parameter:
            self.load(parameter, values)

    def load(self, parameter: Tensor, values: Tensor) -> None:
        wide = values.detach().to(parameter.device, torch.float32, copy=True)
        self._twins[parameter].copy_(wide.view(torch.int32).to(torch.int16))
        is_rounded_by_torch = wide.bfloat16() == parameter  # which rounds a tie the other way half the time
        parameter.data.copy_(digits.round_(wide).where(is_rounded_by_torch, parameter.data))

    def take_in_edits(self, parameters: Iterable[Tensor]) -> None:
        pass

    def copy_to_parameters(self, parameters: Iterable[Tensor]) -> None:
        pass

    def swap_in(self, parameters: list[Tensor], with_gradients: bool) -> None:
        """All masters at once, for a rare call such as schedule-free's ``eval()``, in a store of the default mode."""
        self._full = MasterStore()
        for parameter in parameters:
            self._full.put(parameter, self.master(parameter))
        self._full.copy_to_parameters(parameters)  # with ties rounded as that store expects
        self._full.swap_in(parameters, with_gradients)

    def swap_out(self, copy: bool) -> None:
        if (full := self._full) is not None:
            self._full = None
            full.swap_out(copy)
            for parameter, master in full._twins.items():
                self.load(parameter, master)


def _join_all(halves: Sequence[Tensor], remainders: Sequence[Tensor]) -> Joined:
    masters = Joined(halves, torch.float32)
    digits.add_remainders_(masters.flat, Joined(remainders, torch.int32, like=halves).flat)
    return masters


class _Piece(NamedTuple):
    """A parameter, or some of its rows."""

    parameter: Tensor
    weights: Tensor
    remainder: Tensor
    gradient: Tensor


class CompactOptimizer(MasterOptimizer):
    """Turns one ``step`` of the user's optimizer into one for each chunk, in which only that chunk has gradients."""

    store: CompactStore

    def __init__(self, optimizer: Optimizer, store: CompactStore) -> None:
        self._spared_keys = check_optimizer(optimizer)
        super().__init__(optimizer, store)

    def _redirect_step(self) -> None:
        wrap(self._undo, self.optimizer, "step", self._step)

    @torch.compiler.disable(recursive=False)
    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.store.showing_masters:
            return original(*args, **kwargs)

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            try:
                with torch.enable_grad():
                    loss = None if closure is None else closure()
                self._update(partial(original, **options, **({} if closure is None else {"closure": lambda: loss})))
            finally:
                self.store.factors = {}
            return loss

        with_hooks: Any = Optimizer.profile_hook_step(step) if has_step_hooks(self.optimizer) else step
        return with_hooks(self.optimizer, *args, **kwargs)

    @torch.compiler.disable
    @torch.no_grad()
    def _update(self, step: Callable[[], Any]) -> None:
        halves = [p for p in self._prepare() if p.grad is not None and p.dtype is torch.bfloat16]
        sums = self.store.accumulator.pop(halves)
        self.store.note_trained(halves)
        self.store.steps += bool(halves)
        with Turns(self.optimizer, step) as turns:
            gradients = turns.gradients | sums
            kept = [parameter for parameter in gradients if parameter.dtype is not torch.bfloat16]
            if kept or not halves:  # a step without any gradient must still reach the optimizer
                self._clip({p: gradients[p] for p in kept})
                turns.call(kept)
            entries = _chunk_entries(halves)
            for chunk in digits.chunks(halves, entries):
                pieces = [_Piece(p, p.detach(), self.store.hidden(p), gradients[p]) for p in chunk]
                cuts = min(chunk[0].numel() // entries, len(chunk[0])) if chunk[0].ndim else 0
                if cuts > 1 and type(self.optimizer) in _CUTTABLE and not pieces[0].gradient.is_sparse:
                    self._step_by_rows(turns, pieces[0], cuts)
                else:
                    self._step_pieces(turns, pieces)

    def _step_by_rows(self, turns: Turns, whole: _Piece, cuts: int) -> None:
        """Each piece starts from the parameter's step count, and the last one's counts."""
        table = self.optimizer.state
        state = table[whole.parameter]
        by_rows = {k: v.tensor_split(cuts) for k, v in state.items() if is_shaped_like(v, whole.weights)}
        results = []
        try:
            for cut, tensors in enumerate(zip(*(each.tensor_split(cuts) for each in whole[1:]), strict=True)):
                own = {k: by_rows[k][cut] if k in by_rows else map_leaves(_clone, v) for k, v in state.items()}
                table[whole.parameter] = own
                self._step_pieces(turns, [_Piece(whole.parameter, *tensors)])
                results.append(own)
        finally:
            table[whole.parameter] = state
        for key, value in results[-1].items():
            if not is_shaped_like(value, tensors[0]):
                state[key] = value
            elif key not in by_rows or value is not by_rows[key][-1]:  # it was not written in place
                state[key] = torch.cat([result[key] for result in results])

    def _step_pieces(self, turns: Turns, pieces: list[_Piece]) -> None:
        halves = [piece.weights for piece in pieces]
        masters = _join_all(halves, [piece.remainder for piece in pieces])
        narrow = self._state_of(pieces)
        moments = _widen_state(narrow)
        for (parameter, key), wide in zip(narrow, moments.parts if moments else (), strict=True):
            self.optimizer.state[parameter][key] = wide

        twins = [nn.Parameter(master) for master in masters.parts]
        gradients = digits.cast_all([piece.gradient for piece in pieces], torch.float32)
        self._clip({piece.parameter: gradient for piece, gradient in zip(pieces, gradients, strict=True)})
        for twin, gradient in zip(twins, gradients, strict=True):
            twin.grad = gradient
        with ExitStack() as undo:
            for piece, twin in zip(pieces, twins, strict=True):
                compat.swap_contents(piece.parameter, twin)
                undo.callback(compat.swap_contents, piece.parameter, twin)
            turns.call()

        if not masters.holds(twins):
            masters = Joined(twins, torch.float32, like=halves)
        compat.copy_all([piece.remainder for piece in pieces], [part.view(torch.int32) for part in masters.parts])
        digits.round_(masters.flat)
        compat.copy_all(halves, masters.parts)
        self._narrow_state(self._state_of(pieces), moments, narrow, seed=(self.store.steps << 32) + turns.calls)

    def _clip(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Apply the factors that wait for these parameters, in one launch if they are the same."""
        factors = {gradient: self.store.factors[p] for p, gradient in gradients.items() if p in self.store.factors}
        for gradient in [each for each in factors if each.is_sparse]:
            gradient.mul_(factors.pop(gradient))
        if each := list(factors.values()):
            scale_(list(factors), each[0] if all(factor is each[0] for factor in each) else torch.stack(each))

    def _is_narrowed(self, key: Any, value: Any, weights: Tensor) -> bool:
        """Whether this entry of the state is kept in bf16."""
        if key in self._spared_keys or not is_shaped_like(value, weights):
            return False
        return value.device == weights.device and value.dtype in (torch.float32, torch.bfloat16)

    def _state_of(self, pieces: list[_Piece]) -> dict[tuple[Tensor, Any], Tensor]:
        return {
            (piece.parameter, key): value
            for piece in pieces
            for key, value in self.optimizer.state.get(piece.parameter, {}).items()
            if self._is_narrowed(key, value, piece.weights)
        }

    def _narrow_state(
        self, wide: Mapping[Any, Tensor], moments: Joined | None, narrow: Mapping[Any, Tensor], seed: int
    ) -> None:
        if moments is None or not moments.holds(list(wide.values())):
            moments = _widen_state(wide)
        if moments is None:
            return
        digits.round_stochastically_(moments.flat, seed)
        targets = []
        for (parameter, key), values in zip(wide, moments.parts, strict=True):
            target = narrow.get((parameter, key))
            if target is None or target.dtype is not torch.bfloat16:
                target = torch.empty_like(values, dtype=torch.bfloat16)
            self.optimizer.state[parameter][key] = target
            targets.append(target)
        compat.copy_all(targets, moments.parts)

    def _load_in_fp32(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """``load_state_dict`` casts all state to bf16. What is not kept in bf16 gets its digits back."""
        result = self._load(state_dict, *args, **kwargs)
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        indices = (index for group in state_dict.get("param_groups", ()) for index in group["params"])
        for parameter, index in zip(parameters, indices, strict=False):
            state = self.optimizer.state.get(parameter, {}) if parameter.dtype is torch.bfloat16 else {}
            for key, saved in state_dict["state"].get(index, {}).items():
                if key in state and key != "step" and not self._is_narrowed(key, state[key], parameter):
                    state[key] = map_leaves(partial(_clone, device=parameter.device), saved)
        return result


def _widen_state(state: Mapping[Any, Tensor]) -> Joined | None:
    return Joined(list(state.values()), torch.float32, multiple=digits.NOISE_PERIOD) if state else None


def _clone(value: Any, device: torch.device | None = None) -> Any:
    return value.to(device or value.device, copy=True) if isinstance(value, Tensor) else value


def _chunk_entries(parameters: Sequence[Tensor]) -> int:
    if not parameters or is_host(parameters[0].device):
        return _HOST_CHUNK_ENTRIES
    return max(_CHUNK_ENTRIES, sum(parameter.numel() for parameter in parameters) // _DEVICE_CHUNKS)
