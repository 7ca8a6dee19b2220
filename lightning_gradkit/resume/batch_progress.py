"""A checkpoint from inside a training batch resumes at that batch's start or at its end."""

from typing import Any

from ..core.devices import generator_state
from ..core.optimizers import parameters_of
from ..engine import compat
from . import training_state
from .compat_loops import Loops
from .loader_tap import LoaderTap
from .module_hooks import storable
from .stages import BETWEEN, TRAINED, Point

_INSIDE_UPDATE = "the checkpoint was taken in the middle of an update"


class BatchProgress:
    """Where the run stood before a batch, and how far that batch has come."""

    def __init__(self, loops: Loops, taps: list[LoaderTap]) -> None:
        trainer = loops.trainer
        self.was_accumulating = compat.is_accumulating(trainer)
        self.update_has_begun = False
        self.schedulers_have_stepped = False
        self.kit_has_seen_it = False
        self.outputs: Any = None
        self.stepped_optimizers: set[int] = set()  # by id
        self._trainer = trainer
        self._loops = loops
        self._taps = taps
        self._global_step = trainer.global_step
        self._counters = loops.counters()
        self._fetcher = loops.fetcher_state()
        self._handed = [each.handed for each in taps]
        self._had_ended = [each.current.ended for each in taps]
        self._device_stream = generator_state(trainer.strategy.root_device)
        self._rates = training_state.rates(trainer)

    def has_stepped(self) -> bool:
        return self._trainer.global_step != self._global_step

    def leaves_gradients(self) -> bool:
        """Under manual optimization, one optimizer may go on accumulating while another steps."""
        idle = [each for each in self._trainer.optimizers if id(each) not in self.stepped_optimizers]
        return not self.has_stepped() or any(each.grad is not None for one in idle for each in parameters_of(one))

    def settle(self, point: Point, module_hook_is_due: bool, has_companions: bool) -> None:
        """Move ``point`` to the batch's end, or else to its start."""
        has_begun = point["counters"]["total_batches"] > self._counters["total_batches"]
        phase = self._loops.batch_phase() if has_begun else "fetching"
        if phase not in ("processed", "completed") and not self.has_stepped():
            self._move_to_start(point, has_started=phase == "started")
            return
        point["stage"] = TRAINED
        if not self.schedulers_have_stepped:
            point["problems"].append(_INSIDE_UPDATE)
        elif phase == "completed":
            return
        elif not self.kit_has_seen_it and (has_companions or module_hook_is_due):
            point["problems"].append(
                "the checkpoint was taken before the kit's callbacks had seen the batch (list the callback that "
                "saves after them)"
            )
        elif module_hook_is_due:
            point["module_hook"] = {"outputs": storable(self.outputs)}

    def _move_to_start(self, point: Point, has_started: bool) -> None:
        fetched = [each.handed - handed for each, handed in zip(self._taps, self._handed, strict=True)]
        point.update(stage=BETWEEN, counters=self._counters, fetcher=self._fetcher, weights_must_hold=True)
        point["ahead"] = [self._fetcher["ahead"] + count for count in fetched]
        point["device"][1] = self._device_stream
        if self._rates != training_state.rates(self._trainer):  # the hook that set them will run again
            point["rates"] = self._rates
        # On an unsized loader's last batch, Lightning's look ahead finds the end instead.
        just_ended = [each.current.ended and not had for each, had in zip(self._taps, self._had_ended, strict=True)]
        if not all(count or ended for count, ended in zip(fetched, just_ended, strict=True)):
            point["problems"].append("the checkpoint was taken while a batch was being loaded")
            return
        point["streams"] = [each.after_fetch for each in self._taps]
        has_buffers = next(self._trainer.lightning_module.buffers(), None) is not None
        if self.update_has_begun:
            point["problems"].append(_INSIDE_UPDATE)
        elif has_started and (has_buffers or self.was_accumulating):
            point["problems"].append(
                "the checkpoint was taken during a batch, which may have reached buffers or gradients already"
            )
