"""Lowering a learning rate whose updates are too large for the weights."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW

from ..core import arguments
from ..core.compat import fsdp1_slices
from ..core.sample import spread
from ..engine import compat
from ..engine.callback import Metrics
from ..engine.collectives import gather_numbers
from ..engine.framework import pl
from ..engine.incidents import log
from ..engine.layouts import check_whole_parameters
from ..engine.step import StepRecord
from ..engine.update_size import UpdateSize
from ..legacy import old_states
from .rates import LowersRates, scheduled_rates

_ENTRIES = 512
_MOST_MATRICES = 64
_FIRST_UPDATES = 16  # Adam's updates shrink as 1 / sqrt(t) at first, so until here the limit does too
_TOO_HIGH_SCALE = 0.7  # a rate that had to fall this far was not merely on the edge
_STRICTER_SHARE = 0.58  # of the limit, for such a rate
_FIRST_UPDATE_LIMIT = 8.0  # times max_ratio; a larger one kills units that no lower rate revives
_SETTLED_AFTER = 10  # steps within the limit


@dataclass
class _UpdateHistory:
    """Of one optimizer."""

    updates: int = 0
    squares: list[float] = field(default_factory=list)  # of each matrix's sample, from before the rate began to rise
    highest_rate: float = 0.0
    started_at_zero: list[int] = field(default_factory=list)  # such matrices have no ratio
    finding: str | None = None  # what first made the rate fall, until that has been printed
    first_step: int = 0  # of that finding
    last_step: int = 0  # at which the rate fell
    rate: float = math.inf  # the ceiling since then
    told_rate: float = math.inf  # the one that the latest printed message named

    def median_ratio(self, squares: list[float], is_rising: bool) -> float | None:
        """From ``_SampledUpdate.squares``. None if no matrix was updated."""
        count = len(squares) // 2
        if len(self.squares) != count:
            self.squares = [0.0] * count
        ratios = []
        for slot, (weight, change) in enumerate(zip(squares[:count], squares[count:], strict=True)):
            if not (change and math.isfinite(weight + change)) or slot in self.started_at_zero:
                continue
            if weight:
                # Under a rising rate the weights swell, and would hide the size of the updates.
                self.squares[slot] = min(weight, self.squares[slot] or weight) if is_rising else weight
                ratios.append(math.sqrt(change / self.squares[slot]))
            else:  # as LoRA's second matrices: beside nothing, any update is large
                self.started_at_zero.append(slot)
        return median(ratios) if ratios else None

    @property
    def advice(self) -> str:
        return (
            f"UpdateLimit now keeps the learning rate at {self.rate:.3g} or less. Configure about that rate next time."
        )


class _SampledUpdate:
    """A few entries of up to 64 matrices, from before a step."""

    def __init__(self, step: StepRecord, shapes: dict[int, torch.Size]) -> None:
        """``shapes`` has the real shapes of flattened parameters, by ``id``."""
        self.step = step
        parameters = step.parameters
        slots = [step.layout.slots[position] for position in step.positions]
        matrices = [i for i, p in enumerate(parameters) if len(shapes.get(id(p), p.shape)) > 1 and not p.is_complex()]
        every = math.ceil(len(step.layout.names) / (2 * _MOST_MATRICES)) | 1  # odd, as weights and biases alternate
        self._places = [place for place in matrices if slots[place] % every == 0] or matrices[:_MOST_MATRICES]
        self._slots = [slots[place] for place in self._places]
        self._size = UpdateSize(step.trainer, [parameters[place] for place in self._places], _ENTRIES)

    def adams_first_changes(self) -> list[Tensor]:
        """Adam's first update moves every entry that has a gradient by the learning rate."""
        step = self.step
        groups = [group for optimizer in step.optimizers for group in optimizer.param_groups]
        rates = {id(parameter): float(group["lr"]) for group in groups for parameter in group["params"]}
        by_place = [rates.get(id(parameter), 0.0) for parameter in step.parameters]
        return [by_place[place] * (spread(step.gradients[place], _ENTRIES) != 0) for place in self._places]

    @torch.no_grad()
    def squares(self, changes: list[Tensor] | None = None) -> list[float]:
        """By slot and over all ranks: the sums of squares of the weights, and then those of their changes."""
        count = len(self.step.layout.names)
        sums = [0.0] * (2 * count)
        if self._places:
            lengths = torch.tensor([len(each) for each in self._size.before], device="cpu")
            weights = torch.cat(self._size.before)
            entries = torch.cat([weights, *(changes or self._size.changes())]).cpu().double()
            owners = torch.tensor(self._slots, device="cpu").repeat_interleave(lengths)
            sums = torch.bincount(torch.cat([owners, owners + count]), entries.square(), 2 * count).tolist()
        rows = gather_numbers(self.step.trainer, sums) if self.step.layout.spread else [sums]
        return list(map(sum, zip(*rows, strict=True)))


class UpdateLimit(LowersRates):
    """Lower the learning rate for good while the updates are too large for the weights.

    A step's ratio is the median over the weight matrices of ``|Δw| / |w|``, estimated from about 512 entries of
    each. Your scheduler never sees the change. Logs ``update_limit/ratio``, the window's largest, and
    ``update_limit/lr_scale``.

    Args:
        max_ratio: The largest ratio that is left alone. 0.06 suits Adam and its kin; SGD needs about 0.01.
    """

    kit_state_version = 2

    def __init__(
        self,
        max_ratio: float = 0.06,
        *,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local, joint)
        self.max_ratio = arguments.number("max_ratio", max_ratio, above=0)
        self._shapes: dict[int, torch.Size] = {}
        self._waiting: dict[int, _SampledUpdate] = {}  # by optimizer, until it has stepped
        self.kit_reset()

    def kit_reset(self) -> None:
        super().kit_reset()
        self._histories: dict[int, _UpdateHistory] = {}
        self._window: dict[str, float] = {}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        check_whole_parameters(trainer, type(self).__name__)
        slices = fsdp1_slices(trainer.strategy.model or pl_module)
        self._shapes = {key: shape for key, (shape, *_) in slices.items()}

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._patch_optimizers(trainer, expected=self._fresh_adams(trainer))

    def _fresh_adams(self, trainer: pl.Trainer) -> list[int]:
        """The size of their next update is known before it is made."""
        adams = [index for index, each in enumerate(trainer.optimizers) if type(each) in (Adam, AdamW)]
        return [index for index in adams if index not in self._histories and trainer.ckpt_path is None]

    def observe(self, step: StepRecord) -> None:
        index = step.optimizer_index
        if index in self._waiting:  # its second step in this batch
            self._judge(self._waiting.pop(index))
        if step.vetoed:
            return
        update = _SampledUpdate(step, self._shapes)
        self._waiting[index] = update
        if set(step.optimizer_indices) <= set(self._fresh_adams(step.trainer)):
            self._histories[index] = _UpdateHistory()
            ratio = self._histories[index].median_ratio(update.squares(update.adams_first_changes()), is_rising=False)
            limit = _FIRST_UPDATE_LIMIT * self.max_ratio
            if ratio is not None and ratio > limit:
                self._lower(step, ratio, limit / ratio, "The first update would have changed")

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        for index in list(self._waiting):
            self._judge(self._waiting.pop(index))

    def _judge(self, update: _SampledUpdate) -> None:
        step = update.step
        trainer = step.trainer
        history = self._histories.setdefault(step.optimizer_index, _UpdateHistory())
        rate = max(max(scheduled_rates(trainer, index)) for index in step.optimizer_indices)
        ratio = history.median_ratio(update.squares(), is_rising=rate > history.highest_rate)
        history.highest_rate = max(rate, history.highest_rate)
        if ratio is None:
            return
        scale = self._rate_scale(trainer, step.optimizer_indices)
        key = f"update_limit/{step.key_infix}"
        self._window[f"{key}ratio"] = max(ratio, self._window.get(f"{key}ratio", 0.0))
        self._window[f"{key}lr_scale"] = scale
        history.updates += 1
        limit = self.max_ratio * max(1.0, math.sqrt(_FIRST_UPDATES / history.updates))
        limit *= _STRICTER_SHARE if scale < _TOO_HIGH_SCALE else 1.0
        if ratio > limit:
            self._lower(step, ratio, math.sqrt(limit / ratio), "An update changed")
        elif compat.logger_step(trainer) - history.last_step >= _SETTLED_AFTER:
            _print_finding(trainer, history)

    def _lower(self, step: StepRecord, ratio: float, factor: float, what: str) -> None:
        for index in step.optimizer_indices:
            self._lower_for_good(step.trainer, index, factor)
        finding = f"{step.message_prefix}{what} the weights by {ratio:.1%} of their size."
        history = self._histories[step.optimizer_index]
        history.rate = self._ceiling(step.optimizer_indices)
        history.last_step = compat.logger_step(step.trainer)
        if history.finding is None:
            history.finding = finding
            history.first_step = history.last_step
        scale = self._rate_scale(step.trainer, step.optimizer_indices)
        details = {"update_ratio": ratio, "optimizer": step.optimizer_index, "lr": history.rate, "lr_scale": scale}
        self.kit_report(step.trainer, "lr_change", f"{finding} {history.advice}", quiet=True, **details)

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        window = self._window
        self._window = {}
        return {**super().kit_collect(trainer, across_ranks), **window}

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._waiting = {}
        for history in self._histories.values():
            _print_finding(trainer, history)

    def kit_save_statistics(self) -> Any:
        return {index: list(history.squares) for index, history in self._histories.items()}

    def kit_load_statistics(self, statistics: Any) -> None:
        self._waiting = {}  # a rollback is no update
        for index, history in self._histories.items():
            history.squares = list(statistics.get(index, ()))

    def kit_save_state(self) -> dict[str, Any]:
        histories = {index: asdict(each) for index, each in self._histories.items()}
        return {"limits": self._save_limits(), "progress": histories, "window": dict(self._window)}

    def kit_load_state(self, state: dict[str, Any]) -> None:
        if state["version"] == 1:
            state = old_states.update_limit(state)
        self._load_limits(state["limits"])
        self._histories = {index: _UpdateHistory(**deepcopy(each)) for index, each in state["progress"].items()}
        self._window = dict(state["window"])


def _print_finding(trainer: pl.Trainer, history: _UpdateHistory) -> None:
    """Once the rate has settled, and again only if it has fallen clearly since."""
    if history.finding is not None and history.rate < _TOO_HIGH_SCALE * history.told_rate:
        history.told_rate = history.rate
        if trainer.is_global_zero:
            log.warning("gradkit, step %d: %s %s", history.first_step, history.finding, history.advice)
    history.finding = None
