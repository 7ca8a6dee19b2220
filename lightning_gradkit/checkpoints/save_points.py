"""The moments at which all ranks can save together: for a signal, for the clock, and at the end.

They agree on them in the rounds of ``rounds.py``:

- After each update a rank owes one round. It reads the result after the next update, when that has long arrived.
- A rank that is about to validate waits for that round. If all are, they go on with one round a validation batch.
- If the signal can kill a loader's workers, one rank may get a batch where another does not. The ranks then keep
  in *lockstep*: each waits for one more round between loading a batch and using it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from ..engine.collectives import has_ranks, on_any_rank
from ..engine.coordinator import status_of
from ..engine.framework import pl
from ..resume.compat_loops import loops_of
from ..resume.weights import TrainingWeights, is_swa_statistics_epoch
from ..storage.secrets import without_login
from . import compat
from .rounds import NextStep, Rounds
from .saver import Saver
from .signals import Signals, requeue
from .start import Start

_MAX_BATCHES_WITHOUT_UPDATE = 32  # after a signal. Under manual optimization, an update may never come.


@dataclass
class _SharedValidation:
    """One that all ranks have begun at the same step, and so can leave together."""

    training_weights: TrainingWeights
    has_had_batch: bool = False


class SavePoints:
    """Follows one fit for all of its StepCheckpoints. A pre-emption saves with the first of ``savers``.

    The methods stand in the order of a fit. StepCheckpoint's hooks call the public ones. Those that ``listen`` names
    take the place of a method of Lightning's loops, which is their first argument.
    """

    def __init__(self, trainer: pl.Trainer, undo: ExitStack, savers: list[Saver], start: Start) -> None:
        self.savers = savers
        self.start = start
        self._trainer = trainer
        self._signals = Signals(trainer, undo)
        self._rounds = Rounds(trainer, undo, savers, self._signals)
        self._is_alone = not has_ranks(trainer)
        self._ranks_share_batches = self._is_alone or compat.ranks_meet_at_every_batch(trainer)
        self._in_lockstep = False
        self._step_before_batch: int | None = None  # None until this fit has finished a batch
        self._batches_since_signal = 0
        self._validation: _SharedValidation | None = None
        self._loops = loops_of(trainer)
        self._loops.listen(
            undo,
            tuning_batch=self._tuning_batch,
            run=self._run,
            batch=self._batch,
            after_batch=self._after_batch,
            validation=self._validate,
            end_validation=self._end_validation,
            end_training=self._end_training,
        )

    # The start

    def _tuning_batch(self, advance: Callable, *args: Any) -> None:
        """Nothing of the Tuner's trial is worth saving."""
        if self._signals.has_come:
            raise compat.termination(self._trainer)
        advance(*args)

    def _run(self, run: Callable) -> None:
        def stop_before_an_epochs_first_batch() -> None:
            """Take the steps with which the other ranks begin that batch."""
            self._rounds.post_if_owed()
            compat.meet_at_batch_start(self._trainer)
            self._stop_unless_all_have_a_batch(NextStep.NO_BATCH)

        self._despite_dead_workers(run, stop_before_an_epochs_first_batch)

    def start_training(self) -> None:
        trainer = self._trainer
        self.start.leave_note(self.savers[0])
        self._rounds.owes_one = True  # a resumed run may begin with a validation
        if not self._is_alone and (self._ranks_share_batches or trainer.accumulate_grad_batches == 1):
            self._in_lockstep = on_any_rank(trainer, self._signals.has_exposed_workers())

    # A training batch

    def _batch(self, load_and_train: Callable, *args: Any) -> None:
        if self._step_before_batch is None:
            self._signals.claim()  # a start-up hook may have set a handler
        self._rounds.post_if_owed()
        step = self._trainer.global_step
        stop = partial(self._stop_unless_all_have_a_batch, NextStep.NO_BATCH)
        self._despite_dead_workers(partial(load_and_train, *args), stop)
        self._step_before_batch = step

    def before_training_batch(self) -> None:
        if self._in_lockstep:
            self._stop_unless_all_have_a_batch(NextStep.TRAIN)

    def _stop_unless_all_have_a_batch(self, next_step: NextStep) -> None:
        if NextStep.NO_BATCH in self._rounds.exchange(next_step).next_steps:
            self._stop()

    def _after_batch(self, validate_if_due: Callable, *args: Any) -> None:
        if self._step_before_batch is not None:  # or else a resume is finishing the stopped run's batch
            if self._step_before_batch != self._trainer.global_step:
                self._after_update()
            elif self._ranks_share_batches:
                self._between_updates()
        validate_if_due(*args)
        self._rounds.post_if_owed()

    def _after_update(self) -> None:
        result = self._rounds.latest()
        if result.has_signal:
            self._stop()
        for saver in result.written:
            saver.settle()
        self._save_unsaved(result.due)
        if not self.is_last_update():
            self._rounds.owes_one = True
        elif self._rounds.exchange(NextStep.END_TRAINING).next_steps == {NextStep.END_TRAINING}:
            self._save_unsaved(self.savers)  # now, as the hooks that follow may put an average in the weights' place
            self._rounds.owes_one = True

    def is_last_update(self) -> bool:
        """As far as this rank can foresee. Early stopping comes unannounced."""
        trainer = self._trainer
        if 0 <= trainer.max_steps <= trainer.global_step:
            return True
        is_last_epoch = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch + 1
        is_last_epoch |= is_swa_statistics_epoch(trainer, trainer.current_epoch + 1)
        return is_last_epoch and self._loops.is_last_batch()

    def _between_updates(self) -> None:
        """The signal waits for the update in hand, unless none may come."""
        trainer = self._trainer
        self._rounds.owes_one = True
        if is_swa_statistics_epoch(trainer, trainer.current_epoch) and self._rounds.latest().has_signal:
            self._stop()
        if not trainer.lightning_module.automatic_optimization and self._rounds.latest().has_signal:
            self._batches_since_signal += 1
            if self._batches_since_signal >= _MAX_BATCHES_WITHOUT_UPDATE:
                self._stop(always_save=True)

    # A validation

    def _validate(self, run: Callable) -> Any:
        if not (self._is_alone or self._rounds.owes_one or self._trainer.sanity_checking):
            return run()  # this rank has already posted that it does something else
        result = self._rounds.exchange(NextStep.VALIDATE)
        if result.next_steps != {NextStep.VALIDATE}:
            return run()
        if result.has_signal:
            self._stop()
        self._validation = _SharedValidation(TrainingWeights(self._trainer))
        try:
            results = self._despite_dead_workers(run, partial(self._validation_round, NextStep.NO_BATCH))
            self._wait_for_validating_ranks()  # without batches, a rank skips ``_end_validation`` too
        finally:
            self._validation = None
        return results

    def before_validation_batch(self) -> None:
        if self._validation is not None:
            self._validation.has_had_batch = True
            self._validation_round(NextStep.VALIDATE)

    def _end_validation(self, end: Callable) -> Any:
        self._wait_for_validating_ranks()
        return end()

    def _wait_for_validating_ranks(self) -> None:
        while self._validation is not None:
            # DDP broadcasts buffers in the others' first batch, which this rank matches only with its next forward.
            buffers = self._trainer.lightning_module.buffers()
            holds_up_others = not self._validation.has_had_batch and next(buffers, None) is not None
            self._validation_round(NextStep.LEAVE_VALIDATION if holds_up_others else NextStep.WAIT_FOR_VALIDATION)

    def _validation_round(self, next_step: NextStep) -> None:
        """Stop for a signal. The rounds end when no rank has a batch left, or one has had to leave."""
        if self._validation is None:
            return
        result = self._rounds.exchange(next_step) if self._in_lockstep else self._rounds.latest()
        one_has_left = NextStep.LEAVE_VALIDATION in result.next_steps
        if result.has_signal and not one_has_left:
            self._validation.training_weights.put_back()
            self._stop()
        if one_has_left or NextStep.VALIDATE not in result.next_steps:
            self._validation = None
        elif not self._in_lockstep:
            self._rounds.post(next_step)

    # The end

    def _end_training(self, end: Callable) -> None:
        self._rounds.post_if_owed()
        if self._rounds.exchange(NextStep.END_TRAINING).has_signal:
            self._stop()
        self._settle()  # if that save has failed, it is made again
        self._save_unsaved(self.savers)
        self._settle()
        if self._rounds.exchange(NextStep.END_TRAINING).has_signal:  # the save may have taken minutes
            self._stop()
        end()

    # Saving and stopping, for all ranks together

    def save(self, saver: Saver) -> None:
        self._settle()  # one save in flight, whoever started it
        saver.save()

    def _save_unsaved(self, savers: list[Saver]) -> None:
        for saver in savers:
            if saver.has_unsaved_updates:
                self.save(saver)

    def _settle(self) -> None:
        for saver in self.savers:
            saver.settle()

    def _despite_dead_workers(self, loop: Callable[[], Any], stop: Callable[[], None]) -> Any:
        """Run ``loop``. If the signal kills the workers of its loader, ``stop`` tells the other ranks and saves."""
        try:
            return loop()
        except Exception as error:
            can_tell_the_others = self._in_lockstep or self._is_alone
            if not (can_tell_the_others and self._signals.explains(error)):
                raise
            failure = error
        stop()  # outside the handler, where the save would count as an emergency of one rank
        raise failure

    def _stop(self, always_save: bool = False) -> NoReturn:
        """Save, requeue and exit."""
        trainer = self._trainer
        status_of(trainer).preempted = True
        must_requeue = on_any_rank(trainer, self._signals.asks_for_requeue)
        self._settle()
        saver = self.savers[0]
        # A checkpoint of this very update may be there, but it does not say that the run was about to end.
        if on_any_rank(trainer, trainer.should_stop) or always_save or saver.has_unsaved_updates:
            saver.save(at_once=True)
        if saver.has_unsaved_updates:  # it has failed, and no later save will make up for it
            saver.save(at_once=True)
        latest = without_login(saver.callback.last_model_path)
        saved = f"The last checkpoint is {latest}." if latest else "There is no checkpoint."
        pl.utilities.rank_zero_info(f"gradkit: pre-empted after {saver.run.updates} steps. {saved}")
        self.start.leave_note(saver, is_preempted=True)
        if trainer.is_global_zero and must_requeue:
            requeue()
        # Also a barrier: a rank that left earlier could end the job before it is requeued.
        one_rank_is_the_parent = on_any_rank(trainer, compat.has_launched_ranks(trainer))
        raise compat.termination(trainer, is_watched=one_rank_is_the_parent and trainer.local_rank > 0)
