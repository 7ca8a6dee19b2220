"""Finding out whether the weights or the data have gone bad."""

from dataclasses import dataclass

from .snapshots import Snapshot


@dataclass
class Trial:
    """Fresh batches go to a snapshot and to the current weights in turn.

    The weights are at fault if the snapshot does well on all of its batches, and they on none of theirs. One
    good batch alone would not tell: a run of bad data may just have ended.
    """

    optimizer_index: int
    snapshot: Snapshot
    rounds: int
    bad_loss: float  # the lowest that the current weights have given
    snapshots_turn: bool = True

    def note_current(self, loss: float) -> None:
        self.bad_loss = min(self.bad_loss, loss)
        self.rounds -= 1
        self.snapshots_turn = self.rounds > 0
