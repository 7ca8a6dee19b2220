"""The record of a comparison between a snapshot and the current weights."""

from dataclasses import dataclass


@dataclass
class Trial:
    """Fresh batches go to a snapshot and to the current weights in turn.

    The weights are at fault if the snapshot does well on all of its batches, and they on none of theirs. One
    good batch alone would not tell: a run of bad data may just have ended.
    """

    optimizer_index: int
    snapshot_step: int
    rounds: int
    bad_loss: float  # the lowest that the current weights have given, inf for non-finite gradients
    by_norm: bool  # whether only the norm told, on some batch
    snapshots_turn: bool = True

    def note_current(self, loss: float, by_norm: bool) -> None:
        self.bad_loss, self.by_norm = min(self.bad_loss, loss), self.by_norm or by_norm
        self.rounds -= 1
        self.snapshots_turn = self.rounds > 0
