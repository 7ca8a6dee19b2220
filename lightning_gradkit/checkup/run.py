"""What all checks know about a fit: its model by name, and the gradients, losses and updates so far."""

import math
import re
import statistics
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..core import devices
from ..core.compat import is_dtensor, local_shard, write_count
from ..core.names import without_wrappers
from ..core.optimizers import parameters_of
from ..core.sample import has_numbers
from ..engine.framework import pl
from ..engine.losses import batch_loss
from ..engine.update_size import UpdateSize
from .inspection import SAMPLE_SIZE, Samples, by_name, entries_of, is_inside, parent_of, rates_of, rms, sample
from .tracer import Compilation, Fields, Tracer

LOOK_STEPS = 96  # how long a look lasts
EARLY_STEPS = 192  # until here the checks may wait for the device between log steps
# The first steps in a row, then primes: a part that runs on every nth step is met too.
_TRACED_AGES = frozenset((0, 1, 2, 3, 5, 17, 23, 47, 71, 94))
_FURTHER_AGES = frozenset((4, 6, 11, 31, 41, 59, 83))
_MAX_LOOKS = 16
_MOST_MATRICES = 16  # whose updates are measured
_USUAL_GAIN = 0.5  # torch starts a matrix at an RMS of 0.58 over the root of its inputs
_TEACHER = re.compile(
    r"(^|[._])(teacher|ema|target|momentum|frozen|ref|reference|shadow|avg|averaged?|swa|old)([._\d]|$)"
    r"(?!emb|pos|tok)"  # a translator's target_embedding
)


class WatchedRun:
    """A look begins with the fit, and again whenever something is frozen, thawed, replaced or changes its mode.

    Attributes:
        steps: The steps of this fit so far, counted from 0 also after a resume. Equal on all ranks.
        age: The steps since the current look began.
        losses: The loss of each early step that returned one, by step.
        ratios: By step, the median over the weight matrices of the update's norm over the weight's.
        without_gradient: The trainable parameters that have had no gradient yet, or only zeros.
        stored: What the checks keep in a checkpoint.
    """

    def __init__(
        self, trainer: pl.Trainer, undo: ExitStack, is_preflight: bool = False, knows_job_length: bool = True
    ) -> None:
        self.is_preflight = is_preflight  # on a copy, in preflight, where a check may do what a real run forbids
        self.knows_job_length = knows_job_length  # the Trainer's limits are those of the real job
        self.trainer = trainer
        self.undo = undo
        self.module = trainer.lightning_module
        self._list_layers()
        self.list_optimizers()
        self.is_sharded = isinstance(trainer.strategy, pl.strategies.FSDPStrategy)
        self.is_sharded |= any(map(is_dtensor, self.parameters.values()))
        self.frozen_at_first = self.parameters.keys() - self.trainable().keys()
        self.steps = 0
        self.age = 0
        self.looks = 0
        self._arrangements: set[tuple[Any, ...]] = set()

        self.compilation = Compilation(self.module)
        self.tracer = Tracer(self.compilation)  # the latest
        self.fields = Fields(None)
        self.has_trained = False  # a training step may compile code that no validation has called
        self.validations_traced = 0

        self.stepped: set[int] = set()  # the indices of optimizers
        self.without_gradient: dict[str, Tensor] = {}
        self.had_zero_gradient: set[str] = set()
        self.had_gradient: set[str] = set()
        self._has_noted_gradients = False
        self.losses: dict[int, float] = {}
        self.keeps_losses_until = EARLY_STEPS if trainer.is_global_zero else 0
        self._unread: dict[str | int, Tensor] = {}  # gradients' sizes by name, and losses by step
        self.peak_rate = 0.0
        self.last_rise = 0
        self.is_warming_up = False  # the rate was at a new peak at the latest review
        self.weights: Samples = {}  # after the latest update that was measured
        self._update: tuple[list[str], UpdateSize] | None = None

        # What the checks leave for each other and for the callback.
        self.wants_more_traces = False
        self.mixes_on_purpose = False  # its samples attend to each other
        self.found: set[str] = set()
        self.waiting: list[tuple[str, list[str], str, str, str]] = []  # findings to be announced
        self.stored: dict[str, Any] = {}

    # The model

    def list_model(self) -> None:
        """Take note of it as it is now: a layer may have been added or replaced."""
        if not self.is_sharded:  # after a validation, FSDP shows other parameter objects than the optimizer's
            self._list_layers()
        self.list_optimizers()

    def _list_layers(self) -> None:
        named = [(without_wrappers(name), module) for name, module in self.module.named_modules()]
        self.modules = dict(named)
        self.parameters: dict[str, Tensor] = by_name(self.module.named_parameters())
        self._names = {id(module): name for name, module in named}

    def list_optimizers(self) -> None:
        optimizers = enumerate(self.trainer.optimizers)
        self.optimizer_of = {id(each): index for index, optimizer in optimizers for each in parameters_of(optimizer)}

    def name_of(self, module: nn.Module | None) -> str | None:
        """Empty for the root, and None for a module that the model does not register."""
        return self._names.get(id(module))

    def trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.parameters.items() if p.requires_grad and not is_lazy(p)}

    def optimized(self, *indices: int) -> dict[str, Tensor]:
        """The trainable parameters of some optimizers, or of all."""
        chosen = indices or range(len(self.trainer.optimizers))
        return {name: p for name, p in self.trainable().items() if self.optimizer_of.get(id(p)) in chosen}

    def left_out(self) -> dict[str, Tensor]:
        """The trainable parameters that no optimizer lists."""
        return {name: p for name, p in self.trainable().items() if id(p) not in self.optimizer_of}

    def is_teacher(self, name: str) -> bool:
        """Whether a parameter's part is in eval mode in a training model, is named like a teacher, or is a copy."""
        is_in_eval_mode = self.module.training and not self.modules.get(parent_of(name), self.module).training
        return is_in_eval_mode or _TEACHER.search(name.lower()) is not None or is_inside(name, *self._copies)

    # Looks

    @property
    def is_looking(self) -> bool:
        return self.looks > 0 and self.age < LOOK_STEPS

    @property
    def is_traced_step(self) -> bool:
        return self.age in _TRACED_AGES or (self.wants_more_traces and self.age in _FURTHER_AGES)

    def begin_look_if_changed(self) -> bool:
        """Each arrangement counts once, so a GAN that toggles its halves does not start look after look."""
        arrangement = (
            tuple([(id(parameter), parameter.requires_grad) for parameter in self.parameters.values()]),
            tuple([module.training for module in self.modules.values()]),
            tuple([len(group["params"]) for each in self.trainer.optimizers for group in each.param_groups]),
        )
        if arrangement in self._arrangements or self.looks >= _MAX_LOOKS:
            return False
        self._arrangements.add(arrangement)
        self.list_model()
        self.age = 0
        self.looks += 1
        self.ratios: dict[int, float] = {}
        self.dead_shares: dict[str, list[float]] = {}  # by layer
        self.peaks: dict[str, list[Tensor]] = {}  # by layer, of the first and the latest trace
        trainable = self.trainable()
        self.without_gradient = {name: p for name, p in trainable.items() if name not in self.had_gradient}
        self.first_weights = sample(trainable)
        self._write_counts = {name: write_count(parameter) for name, parameter in trainable.items()}
        if self.looks == 1:
            self.is_fresh = self.trainer.global_step == 0
            self.read()
            self._copies = _copies(self.first_weights)
        return True

    def has_moved(self, name: str) -> bool:
        """Whether a trainable parameter has changed since the look began. True where that is not known."""
        parameter = self.parameters[name]
        if name not in self.first_weights:
            return True
        is_sparsely_sampled = parameter.numel() > 64 * SAMPLE_SIZE
        if is_sparsely_sampled and write_count(parameter) != self._write_counts[name]:
            return True
        return not np.array_equal(entries_of(parameter), self.first_weights[name])

    # Gradients

    def idle_parameters(self) -> list[str]:
        """Those of the optimizers that Lightning has not seen step."""
        idle = set(range(len(self.trainer.optimizers))) - self.stepped
        return list(self.optimized(*idle)) if idle else []

    def unseen_steps(self) -> str | None:
        """Why the steps cannot be judged, if an optimizer's weights move although Lightning never saw it step."""
        names = self.idle_parameters() if self.is_looking else []
        if any(self.has_moved(name) for name in names[-2:] if name not in self.had_gradient or not self.stepped):
            return "an optimizer steps where Lightning cannot see it. Step what self.optimizers() returns"
        return None

    def note_gradients(self) -> None:
        """Each parameter is watched until its first gradient that is not zero, so a healthy run soon costs nothing."""
        self._has_noted_gradients = True
        for name, parameter in self.without_gradient.items():
            if parameter.grad is None:
                continue
            # any() would copy the gradient. One that cannot be read, as a sparse one, counts as there.
            gradient = local_shard(parameter.grad)
            is_dense = has_numbers(gradient)
            size = torch.linalg.vector_norm(gradient.detach(), math.inf) if is_dense else torch.tensor(gradient.numel())
            self._unread[name] = size + self._unread[name] if name in self._unread else size

    def note_step(self, optimizer: Optimizer) -> None:
        self.stepped.add(self.trainer.optimizers.index(optimizer))
        if not (self._has_noted_gradients and self.module.automatic_optimization):  # they may be set by hand
            self.note_gradients()

    # Updates

    def matrices(self) -> dict[str, Tensor]:
        found = [(name, p) for name, p in self.optimized().items() if p.ndim > 1 and has_numbers(local_shard(p))]
        return dict(found[:: len(found) // _MOST_MATRICES + 1 | 1])

    def size_of(self, name: str, values: np.ndarray) -> float:
        """A matrix's RMS, but at least the usual initial one: against an adapter's zeros any update is huge."""
        return max(rms(values), _USUAL_GAIN / math.sqrt(math.prod(self.parameters[name].shape[1:])))

    def before_update(self) -> None:
        matrices = self.matrices()
        self._update = list(matrices), UpdateSize(self.trainer, list(matrices.values()), SAMPLE_SIZE)

    def after_update(self, outputs: Any) -> None:
        self._has_noted_gradients = False
        if self.steps < self.keeps_losses_until and (loss := batch_loss(self.trainer, outputs)) is not None:
            self._unread[self.steps] = loss
        if self.age == 0:  # after one step nearly all parameters have had their gradient
            self.read()
        if self._update is None:
            return
        names, update = self._update
        self._update = None
        before = sample(dict(zip(names, update.before, strict=True)))
        changes = sample(dict(zip(names, update.changes(), strict=True)))
        with np.errstate(all="ignore"):
            self.weights = {name: before[name] - changes[name] for name in before}
            ratios = [rms(changes[name]) / self.size_of(name, before[name]) for name in before]
        if ratios and all(map(math.isfinite, ratios)):
            self.ratios[self.steps] = statistics.median([ratio for ratio in ratios if ratio > 0] or ratios)

    def read(self) -> None:
        """Fetch what has gathered on the device, and note the rate."""
        for key, value in zip(self._unread, devices.read_scalars(list(self._unread.values())), strict=True):
            if isinstance(key, int):
                self.losses[key] = value
            elif value:
                self.had_gradient.add(key)
                self.had_zero_gradient.discard(key)
                self.without_gradient.pop(key, None)
            else:
                self.had_zero_gradient.add(key)
        self._unread = {}
        rate = self.top_rate()
        self.is_warming_up = rate > self.peak_rate and self.steps > 0
        if rate > self.peak_rate:
            self.peak_rate = rate
            self.last_rise = self.steps

    def top_rate(self) -> float:
        rates = [rate for optimizer in self.trainer.optimizers for rate in rates_of(optimizer)]
        return max((rate for rate in rates if not math.isnan(rate)), default=math.nan)


def _copies(weights: Samples) -> set[str]:
    """The modules that start as a deep copy of another, as teachers do. Clones in a stack of layers do not count."""
    first_with: dict[bytes, str] = {}
    found = set()
    for name, values in weights.items():
        ours = name.split(".")
        theirs = first_with.setdefault(values.tobytes(), name).split(".")
        while ours and theirs and ours[-1] == theirs[-1]:
            ours.pop()
            theirs.pop()
        if ours and theirs and not ours[-1].isdigit() and values.min() != values.max():
            found.add(".".join(ours))
    return found
