"""What Rollback tells the user."""

import math

from .pacing import Rate
from .rule import Cause, Win

STAND_IN = (
    "Rollback compares with snapshots that the checkpoint did not hold, and the weights that the run resumed with "
    "stand in for them. The unbroken run may have gone back to others, so the resume is not exact from here. If the "
    "loss stays high, resume from an earlier checkpoint."
)
TIMED = (
    "This rollback follows a resume, and its snapshots were spaced by the clock, so the resume is not exact from "
    "here. Give Rollback(every_n_steps=...) for runs that must repeat."
)
UNDECIDED = (
    "Training ended on several bad steps in a row, before Rollback could tell whether the weights or the data were "
    "at fault. Check the final weights, or train a few steps more."
)


def finding(win: Win, rate: Rate) -> str:
    now = f"a loss of {win.loss:.3g}" if math.isfinite(win.loss) else "NaN or inf"
    evidence = (
        f"on the same batches they gave {now}, and those of step {win.snapshot.step} gave {win.snapshot_loss:.3g}."
    )
    if rate is Rate.ASTRAY:
        return f"The weights had gone bad, as the learning rate had jumped or crept above any that worked: {evidence}"
    if win.cause is Cause.BURST:
        return f"A run of odd batches has ended, and the weights had gone bad on it: {evidence}"
    return f"The weights had {'slowly ' * (win.cause is Cause.DECLINE)}gone bad: {evidence}"


def action(to_step: int, rate: float, lasts: bool, recovery_steps: int) -> str:
    back = f"Training goes on from the weights of step {to_step}"
    if lasts:
        return f"{back}, and the learning rate stays at {rate:.3g} or less. Lower it, or check its schedule."
    return f"{back}, at a lower learning rate for {recovery_steps} steps."


def after_burst(to_step: int) -> str:
    return f"Training goes on from the weights of step {to_step}. Check the data since that step."


def stop(max_retries: int, path: str | None) -> str:
    saved = f"It is saved in {path}." if path else "It could not be saved, but the model holds it."
    return (
        f"Rollback has used its {max_retries} retries, so training stops at the last good state. {saved} "
        "Lower the learning rate or mend what the incidents name, and resume from there."
    )
