"""Where in a ``fit`` a checkpoint was taken. Each stage names what has been done; the rest is done on resuming."""

from typing import Any

Point = dict[str, Any]  # a stage, and all else that one rank needs to go on from there

FRESH = "fresh"  # no batch yet
IN_BATCH = "in_batch"  # never stored: such a point is moved to the batch's start or end
TRAINED = "trained"  # validation may be due
VALIDATED = "validated"  # plateau schedulers and the loggers' step are due
BETWEEN = "between_batches"
EPOCH_ENDING = "epoch_ending"  # the epoch's plateau schedulers are due
EPOCH_OVER = "epoch_over"


def is_inside_epoch(stage: str) -> bool:
    return stage not in (EPOCH_ENDING, EPOCH_OVER)


def unreadable(error: Exception) -> Point:
    """In place of a point that could not be read. Lightning resumes from such a checkpoint in its own way."""
    return {"stage": FRESH, "problems": [f"the position could not be read when it was saved ({error!r})"]}
