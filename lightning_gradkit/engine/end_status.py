"""The word for how a ``fit`` ended."""

from .coordinator import coordinator_of
from .framework import pl


def end_status(trainer: pl.Trainer, exception: BaseException | None) -> str:
    """For ``release``: finished, pre-empted, interrupted or failed."""
    coordinator = coordinator_of(trainer)
    if coordinator is not None and coordinator.preempted:
        return "pre-empted"
    if exception is None:
        return "finished"
    # Ctrl+C and a scheduler's SIGTERM, which Lightning raises as a SystemExit, are no faults of the run.
    return "interrupted" if isinstance(exception, (KeyboardInterrupt, SystemExit)) else "failed"
