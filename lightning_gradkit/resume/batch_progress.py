"""A checkpoint from inside a training batch resumes at that batch's start or at its end."""

from typing import Any

from torch import Tensor

from ..core.devices import generator_state
from ..core.optimizers import parameters_of
from ..engine.callback import KitCallback
from ..engine.compat import is_accumulating
from ..engine.coordinator import members_of
from ..engine.gradient_callback import GradientCallback
from ..storage.secrets import without_secrets
from . import weights
from .compat_loops import Loops
from .loader_tap import LoaderTap
from .point import BETWEEN, TRAINED, Point
from .streams import MODULE_STREAMS

_INSIDE_UPDATE = "the checkpoint was taken in the middle of an update"


class BatchProgress:
    """Where the run stood before a batch, and how far that batch has come."""

    def __init__(self, loops: Loops, taps: list[LoaderTap]) -> None:
        self._trainer = trainer = loops.trainer
        self._loops = loops
        self._taps = taps
        self._global_step = trainer.global_step
        self._counters = loops.counters()
        self._fetcher = loops.fetcher_state()
        self._handed = [each.handed for each in taps]
        self._had_ended = [each.current.ended for each in taps]
        self._device_stream = generator_state(trainer.strategy.root_device)
        self._rates = weights.rates(trainer)
        self.was_accumulating = is_accumulating(trainer)
        # The hooks note these, in this order.
        self.has_run_backward = False
        self.stepped_optimizers: set[int] = set()  # by id
        self.schedulers_have_stepped = False
        self.kit_has_seen_it = False
        self.outputs: Any = None

    def leaves_gradients(self) -> bool:
        """Under manual optimization, one optimizer may go on accumulating while another steps."""
        if self._trainer.global_step == self._global_step:
            return True
        idle = [each for each in self._trainer.optimizers if id(each) not in self.stepped_optimizers]
        return any(each.grad is not None for optimizer in idle for each in parameters_of(optimizer))

    def settle(self, point: Point, module_hook_is_due: bool) -> None:
        """Move ``point`` to the batch's end, or else to its start."""
        has_begun = point.counters["total_batches"] > self._counters["total_batches"]
        phase = self._loops.batch_phase() if has_begun else "fetching"
        if phase not in ("processed", "completed") and self._trainer.global_step == self._global_step:
            self._move_to_start(point, has_started=phase == "started")
            return
        point.stage = TRAINED
        has_companions = len(members_of(self._trainer, KitCallback)) > 1
        if not self.schedulers_have_stepped:
            point.problems.append(_INSIDE_UPDATE)
        elif phase == "completed":
            return
        elif not self.kit_has_seen_it and (has_companions or module_hook_is_due):
            point.problems.append(
                "the checkpoint was taken before the kit's callbacks had seen the batch (list the callback that "
                "saves after them)"
            )
        elif module_hook_is_due:
            point.module_hook = {"outputs": _storable(self.outputs)}

    def _move_to_start(self, point: Point, has_started: bool) -> None:
        trainer = self._trainer
        fetched = [each.handed - handed for each, handed in zip(self._taps, self._handed, strict=True)]
        point.stage = BETWEEN
        point.counters = self._counters
        point.fetcher = self._fetcher
        point.weights_must_hold = True
        point.ahead = [self._fetcher["ahead"] + count for count in fetched]
        point.device = point.device[0], self._device_stream
        if self._rates != weights.rates(trainer):  # the hook that set them will run again
            point.rates = self._rates
        if any(each.lost_workers for each in self._taps):
            return
        # On an unsized loader's last batch, Lightning's look ahead finds the end instead.
        just_ended = [each.current.ended and not had for each, had in zip(self._taps, self._had_ended, strict=True)]
        if not all(count or ended for count, ended in zip(fetched, just_ended, strict=True)):
            point.problems.append("the checkpoint was taken while a batch was being loaded")
            return
        point.streams = [each.after_fetch for each in self._taps]
        has_buffers = next(trainer.lightning_module.buffers(), None) is not None
        has_own_streams = any(name.startswith((MODULE_STREAMS, "script.")) for name in point.other_streams)
        has_own_state = has_own_streams or any(each["kind"] in ("value", "metric") for each in point.held.values())
        # The kit's clips and guards learn from an update's gradients as soon as these are complete.
        has_all_gradients = self.has_run_backward and not is_accumulating(trainer)
        if self.stepped_optimizers or (has_all_gradients and members_of(trainer, GradientCallback)):
            point.problems.append(_INSIDE_UPDATE)
        elif has_started and (has_buffers or has_own_state or self.was_accumulating):
            point.problems.append(
                "the checkpoint was taken during a batch, which may have reached buffers or gradients already, "
                "or other state"
            )


def _storable(outputs: Any) -> Any:
    """What ``training_step`` returned, as tensors and primitives, since a checkpoint may hold nothing else."""
    if isinstance(outputs, dict):
        return {key: _storable(item) for key, item in outputs.items() if isinstance(key, (str, int))}
    if isinstance(outputs, (list, tuple)):
        return [_storable(item) for item in outputs]
    if isinstance(outputs, Tensor):
        return outputs.detach()
    if type(outputs) is str:
        return without_secrets(outputs)
    return outputs if type(outputs) in (int, float, bool) else None
