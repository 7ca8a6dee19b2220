"""What all checks know about a fit."""

import math
import statistics
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ..core import devices
from ..core.compat import is_dtensor
from ..engine.framework import pl
from ..engine.losses import batch_loss
from . import compat
from .activations import ActivityLog
from .ledger import Ledger
from .parts import Parts, copies, is_inside_any
from .samples import SAMPLE_SIZE, Samples, Snapshot, rms
from .tracer import Compilation

LOOK_STEPS = 96  # how long a look lasts
EARLY_STEPS = 192  # until here the checks may wait for the device between log steps
# The first seven steps in a row, then primes: a part that runs on every nth step is met too.
_CLOSE_AGES = frozenset((0, 1, 2, 3, 4, 5, 6, 11, 17, 23, 31, 41, 47, 59, 71, 83, 94))
_MAX_LOOKS = 16
_USUAL_GAIN = 0.5  # torch starts a matrix at an RMS of 0.58 over the root of its inputs
_SPARSELY_SAMPLED = 64 * SAMPLE_SIZE


def rates_of(optimizer: Optimizer) -> list[float]:
    """NaN for a group without a rate."""
    return [math.nan if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups]


class Run:
    """A look begins with the fit, and again whenever something is frozen, thawed, replaced or changes its mode.

    Attributes:
        steps: The steps of this fit so far, on the loggers' axis. Equal on all ranks.
        age: The steps since the current look began.
        losses: The loss of each early step that returned one, by step.
        ratios: By step, the median over the weight matrices of the update's norm over the weight's.
        is_warming_up: Whether the rate was at a new peak, ``peak_rate``, at the latest review.
        stepped: The indices of the optimizers that have stepped.
        found: The checks that have found something.
    """

    def __init__(self, trainer: pl.Trainer, compilation: Compilation) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.parts = Parts(self.module, trainer.optimizers)
        self.is_sharded = isinstance(trainer.strategy, pl.strategies.FSDPStrategy)
        self.is_sharded |= any(map(is_dtensor, self.parts.parameters.values()))
        self.is_fresh = True
        self.compilation = compilation
        self.ledger = Ledger()
        self.activity = ActivityLog()
        self.steps = 0
        self.age = 0
        self.looks = 0
        self.peak_rate = 0.0
        self.last_rise = 0
        self.is_warming_up = False
        self.losses: dict[int, float] = {}
        self.keeps_losses_until = EARLY_STEPS if trainer.is_global_zero else 0
        self.ratios: dict[int, float] = {}
        self.stepped: set[int] = set()
        self.found: set[str] = set()
        self.first_weights: Samples = {}  # when the look began
        self.weights: Samples = {}  # after the latest update that was measured
        self._unread_losses: dict[int, Tensor] = {}
        self._edit_counts: dict[str, int] = {}
        self._copies: set[str] = set()
        self._shapes_seen: set[tuple[Any, ...]] = set()
        self._before_step: Snapshot | None = None

    @property
    def is_looking(self) -> bool:
        return self.age < LOOK_STEPS

    @property
    def is_close(self) -> bool:
        return self.age in _CLOSE_AGES

    def has_changed(self) -> bool:
        """Each arrangement counts once, so a GAN that toggles its halves does not start look after look."""
        shape = (
            tuple([(id(parameter), parameter.requires_grad) for parameter in self.parts.parameters.values()]),
            tuple([module.training for module in self.parts.modules.values()]),
            tuple([len(group["params"]) for each in self.trainer.optimizers for group in each.param_groups]),
        )
        if shape in self._shapes_seen or self.looks >= _MAX_LOOKS:
            return False
        self._shapes_seen.add(shape)
        return True

    def list_parts(self) -> None:
        if self.is_sharded:  # after a validation, FSDP shows other parameter objects than the optimizer's
            self.parts.note_optimizers(self.trainer.optimizers)
        else:
            self.parts = Parts(self.module, self.trainer.optimizers)

    def begin_look(self) -> None:
        self.list_parts()
        self.age = 0
        self.looks += 1
        self.activity = ActivityLog()
        self.ratios = {}
        trainable = self.parts.trainable()
        self.ledger.watch(trainable)
        self.first_weights = Snapshot(trainable).read()
        self._edit_counts = {name: compat.edit_count(parameter) for name, parameter in trainable.items()}
        if self.looks == 1:
            self.is_fresh = self.trainer.global_step == 0
            self.note_rate()
            self._copies = copies(self.first_weights)

    def is_set_aside(self, name: str) -> bool:
        return self.parts.is_set_aside(name) or is_inside_any(name, self._copies)

    def has_moved(self, name: str) -> bool:
        """Whether a trainable parameter has changed since the look began. True where that is not known."""
        parameter = self.parts.parameters[name]
        if name not in self.first_weights:
            return True
        if parameter.numel() > _SPARSELY_SAMPLED and compat.edit_count(parameter) != self._edit_counts[name]:
            return True
        now = Snapshot({name: parameter}).read().get(name)
        return now is None or not np.array_equal(now, self.first_weights[name])

    def matrices(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.parts.optimized().items() if p.ndim > 1}

    def size_of(self, name: str, sample: np.ndarray) -> float:
        """A matrix's RMS, but at least the usual initial one: against an adapter's zeros any update is huge."""
        inputs = math.prod(self.parts.parameters[name].shape[1:])
        return max(rms(sample), _USUAL_GAIN / math.sqrt(inputs))

    def before_update(self) -> None:
        self._before_step = Snapshot(self.matrices())

    def after_update(self) -> None:
        if self._before_step is None:
            return
        before = self._before_step.read()
        self._before_step = None
        self.weights = Snapshot(self.matrices()).read()
        names = [name for name, old in before.items() if len(self.weights.get(name, ())) == len(old)]
        with np.errstate(all="ignore"):
            ratios = [rms(self.weights[name] - before[name]) / self.size_of(name, before[name]) for name in names]
        moved = [ratio for ratio in ratios if ratio > 0]
        if ratios and all(map(math.isfinite, ratios)):
            self.ratios[self.steps] = statistics.median(moved or ratios)

    def weight_growth(self) -> float:
        """The median over the weight matrices, since the look began."""
        names = self.weights.keys() & self.first_weights.keys() & self.parts.parameters.keys()
        growths = [rms(self.weights[name]) / self.size_of(name, self.first_weights[name]) for name in names]
        return statistics.median(growths or [1.0])

    def note_loss(self, outputs: Any) -> None:
        loss = batch_loss(self.trainer, outputs) if self.steps < self.keeps_losses_until else None
        if loss is not None:
            self._unread_losses[self.steps] = loss

    def read(self) -> None:
        """Fetch what has gathered on the device."""
        self.ledger.read()
        values = devices.read_scalars(list(self._unread_losses.values()))
        self.losses.update(zip(self._unread_losses, values, strict=True))
        self._unread_losses = {}
        self.note_rate()

    def note_rate(self) -> None:
        rate = self.top_rate()
        self.is_warming_up = rate > self.peak_rate and self.steps > 0
        if rate > self.peak_rate:
            self.peak_rate = rate
            self.last_rise = self.steps

    def top_rate(self) -> float:
        rates = [rate for optimizer in self.trainer.optimizers for rate in rates_of(optimizer)]
        return max((rate for rate in rates if not math.isnan(rate)), default=math.nan)

    def planned(self) -> tuple[float, float]:
        """The steps of an epoch and of the whole run, each infinite where it is open."""
        trainer = self.trainer
        per_epoch = trainer.num_training_batches
        if math.isfinite(per_epoch):
            per_epoch = max(1, math.ceil(per_epoch / trainer.accumulate_grad_batches))
        by_epochs = math.inf if trainer.max_epochs in (None, -1) else per_epoch * (trainer.max_epochs or 1)
        return per_epoch, min(by_epochs, math.inf if trainer.max_steps == -1 else trainer.max_steps)
