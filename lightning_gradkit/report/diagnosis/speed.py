"""Findings about time."""

from collections.abc import Iterator

from ..columns import finite
from ..data import RunData
from .evidence import Finding, median, tail, times

# Collating in the training process takes a millisecond or so, which only a toy model notices.
_LEAST_WAIT_SECONDS = 0.003
_LEAST_SLOW_SECONDS = 30  # less is a passing disturbance


def data_wait(run: RunData) -> Iterator[Finding]:
    waits = finite(run.metrics, "data/wait_seconds")
    # The first row holds the start of the loader's workers.
    least_rows = max(len(waits) / 4, min(2, len(waits)), 1)
    if (waits.to_numpy() >= _LEAST_WAIT_SECONDS).sum() < least_rows:
        return
    shares = finite(run.metrics, "data/wait_share")
    if shares.empty:
        shares = waits / finite(run.metrics, "speed/step_seconds")
    slow = waits.index[(shares.reindex(waits.index).to_numpy() >= 0.25) & (waits.to_numpy() >= _LEAST_WAIT_SECONDS)]
    if len(slow) < least_rows:
        return
    who = "Training waits"
    slowest = finite(run.metrics, "data/slowest_rank").reindex(slow).value_counts(normalize=True)
    if run.job.get("world_size", 1) != 1 and len(slowest):
        who = f"Rank {slowest.index[0]:.0f} waits" if slowest.iloc[0] >= 0.7 else "Several ranks wait"
    scope = "" if len(slow) >= 0.9 * len(waits) else f", in {len(slow)} of {len(waits)} rows from step {slow[0]} on"
    message = (
        f"{who} for data: {1000 * median(waits[slow]):,.0f} ms a batch, {median(shares[slow]):.0%} of the "
        f"step{scope}. Give the DataLoader more workers, or prepare the data in advance."
    )
    yield Finding("data_wait", slow[0], [], message)


def slowdown(run: RunData) -> Iterator[Finding]:
    seconds = finite(run.metrics, "speed/step_seconds")
    if len(seconds) < 10:
        return
    last = tail(seconds)
    early = median(seconds.iloc[: len(last)])
    late = median(last)
    if late >= 2 * early > 0 and late * (last.index[-1] - last.index[0]) >= _LEAST_SLOW_SECONDS:
        message = (
            f"Training slowed {times(late / early)}, from {early:.3g} s a step at first to {late:.3g} s. Look for "
            "a list or a graph that grows with each step, and for other load on the machine."
        )
        yield Finding("slowdown", last.index[0], [], message)
