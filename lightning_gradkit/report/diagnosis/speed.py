"""Findings about time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..columns import finite
from .evidence import tail, times

if TYPE_CHECKING:
    from ..run import Run


def data_wait(run: "Run") -> Iterator[str]:
    waits, shares = finite(run.metrics, "data/wait_seconds"), finite(run.metrics, "data/wait_share")
    if shares.empty:
        shares = waits / finite(run.metrics, "speed/step_seconds")
    # Collating in the training process takes a millisecond or so, which only a toy model notices.
    slow = waits.index[(shares.reindex(waits.index) >= 0.25) & (waits >= 0.003)]
    # The first row holds the start of the loader's workers.
    if len(slow) < max(len(waits) / 4, min(2, len(waits)), 1):
        return
    who = "Training waits"
    slowest = finite(run.metrics, "data/slowest_rank").reindex(slow).value_counts(normalize=True)
    if run.job.get("world_size", 1) > 1 and len(slowest):
        who = f"Rank {slowest.index[0]:.0f} waits" if slowest.iloc[0] >= 0.7 else "Several ranks wait"
    scope = "" if len(slow) >= 0.9 * len(waits) else f", in {len(slow)} of {len(waits)} rows from step {slow[0]} on"
    yield (
        f"{who} for data: {1000 * waits[slow].median():,.0f} ms a batch, {shares[slow].median():.0%} of the "
        f"step{scope}."
    )


def slowdown(run: "Run") -> Iterator[str]:
    seconds = finite(run.metrics, "speed/step_seconds")
    if len(seconds) < 10:
        return
    last = tail(seconds)
    early, late = seconds.iloc[: len(last)].median(), last.median()
    if late >= 2 * early > 0 and late * (last.index[-1] - last.index[0]) >= 30:  # not a passing disturbance
        yield f"Training slowed {times(late / early)}, from {early:.3g} s a step at first to {late:.3g} s."
