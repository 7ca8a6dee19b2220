"""The ways out of a run on which Lightning does not reach the coordinator's ``on_exception``."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

from . import compat
from .framework import pl
from .parts import has_hook
from .patches import wrap


def watch(undo: ExitStack, trainer: Any, coordinator: pl.Callback, finish: Callable[[BaseException], None]) -> None:
    """Have ``finish`` called on each of them."""

    def in_the_strategy(original: Callable[..., None], exception: BaseException) -> None:
        """It hears of an exception even while the Tuner has swapped the callbacks."""
        finish(exception)
        original(exception)

    def in_an_earlier_callback(original: Callable[..., None], failed: Any, module: Any, exception: Any) -> None:
        """After an error in its ``on_exception``, Lightning tells nobody else."""
        try:
            original(failed, module, exception)
        except BaseException:
            if failed is trainer:  # the callback may serve another Trainer too
                finish(exception)
            raise

    def in_a_spawned_rank(run: Callable[[], Any]) -> Any:
        """Lightning handles an exception only in the parent process."""
        try:
            return run()
        except BaseException as exception:
            trainer.state.status = pl.trainer.states.TrainerStatus.INTERRUPTED
            finish(exception)
            raise

    wrap(undo, trainer.strategy, "on_exception", in_the_strategy)
    for callback in takewhile(lambda each: each is not coordinator, trainer.callbacks):
        if has_hook(callback, "on_exception"):
            wrap(undo, callback, "on_exception", in_an_earlier_callback)
    if compat.is_spawned(trainer):
        compat.wrap_stage(undo, trainer, in_a_spawned_rank)
