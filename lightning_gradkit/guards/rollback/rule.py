"""When Rollback suspects, compares and goes back. It uses only numbers that all ranks share."""

import math
from dataclasses import asdict, dataclass, field
from enum import Enum
from statistics import median
from typing import Any

from ..spikes import NEW_HEIGHT
from .comparison import ROUNDS, Comparison
from .history import LossHistory, Sign
from .snapshots import Snapshot, SnapshotStore

_VOUCHING_STEPS = 10  # a fault may have begun before it showed
_SHORTEST_PAUSE = 2  # steps between two comparisons
_PAUSE_SHARE = 1 / 16  # of the steps since the data changed
_LEARNT_SHARE = 0.25  # of the run's progress: changed data counts as learnt once its level is this near the old one
_TRIVIAL_SHARE = 0.25  # of the old level: data that is fitted far better than any before, such as constant labels
_RECURS_WITHIN = 100  # steps
_YOUNGEST_BEST = 100  # steps; before that, a low loss may be the passing dip of a task that sets its own targets
_LONGEST_COMPARISON = 25  # steps; its optimizer may have stopped stepping
_LAST_RESORT = 12  # non-finite steps in a row


class Phase(str, Enum):
    WATCHING = "watching"  # snapshots are taken, and nothing is compared
    SUSPICIOUS = "suspicious"  # the loss is high: no snapshots, and a comparison every few steps
    CHANGED = "changed"  # it stayed high and no snapshot won: the best is held, and tried ever more rarely


class Cause(str, Enum):
    BURST = "burst"  # odd data has ended
    JUMP = "jump"
    DECLINE = "decline"


@dataclass
class Win:
    snapshot: Snapshot
    cause: Cause
    loss: float
    snapshot_loss: float
    has_blown_up: bool


@dataclass
class Progress:
    phase: str = Phase.WATCHING.value
    suspect: int = 0  # the optimizer whose loss is compared
    is_game: bool = False  # several optimizers with losses of their own, which do not measure progress
    began_with_jump: bool = False
    suspicious_steps: int = 0
    updates: int = 0  # since the loss jumped
    changed_steps: int = 0  # for which the best has been held
    pause: int = 0  # steps since the last comparison
    is_reported: bool = False
    last_odd_step: int = 0
    # By how much odd data raised the loss:
    odd_rise: float = 0.0  # in its latest stretch
    earlier_rises: list[float] = field(default_factory=list)  # in the two highest stretches before that
    known_rise: float = 0.0  # in both of those, or without limit if the last one was recent
    declines: int = 0
    best_level: float = math.inf  # the lowest of all that were the best, so that tolerances do not add up


class Rule:
    def __init__(self, store: SnapshotStore, patience: int) -> None:
        self.store = store
        self.patience = patience
        self.now = Progress()
        self.comparison: Comparison | None = None

    @property
    def phase(self) -> Phase:
        return Phase(self.now.phase)

    @property
    def is_untouched(self) -> bool:
        """Whether the weights are those from before the jump. A guard may have let its first step through."""
        return self.now.began_with_jump and self.now.updates <= 1

    def _enter(self, phase: Phase) -> None:
        self.now.phase = phase.value
        if phase is Phase.WATCHING:
            self.now.changed_steps = 0

    def suspect(self, index: int, sign: Sign) -> None:
        self._enter(Phase.SUSPICIOUS)
        self.now.suspect = index
        self.now.began_with_jump = sign is Sign.JUMP
        self.now.suspicious_steps = 0
        self.now.is_reported = False
        self.now.pause = _SHORTEST_PAUSE

    def acquit(self) -> None:
        self._enter(Phase.CHANGED if self.now.changed_steps else Phase.WATCHING)

    def is_out_of_patience(self, history: LossHistory) -> bool:
        is_winning = self.comparison is not None and bool(self.comparison.current)
        return max(self.now.suspicious_steps, history.jumps) >= self.patience + is_winning * _LONGEST_COMPARISON

    def note_change(self) -> None:
        """The high loss has lasted. After a jump, the latest snapshot is the last from before it."""
        self._enter(Phase.CHANGED)
        is_from_before = self.store.latest.age >= _VOUCHING_STEPS or self.is_untouched
        if self.now.began_with_jump and is_from_before:
            self.store.keep_only(self.store.latest)
            self.now.changed_steps = 0
        self.now.changed_steps += 1

    def start_afresh(self) -> None:
        """From the only snapshot, or the one that has just been restored."""
        self._enter(Phase.WATCHING)
        self.comparison = None
        for snapshot in self.store.kept:
            snapshot.odd_loss = None
        if len(self.store.kept) == 1:
            self.now.best_level = math.inf

    def plan_comparison(self, history: LossHistory, loss: float | None) -> None:
        if self.comparison is not None or self.phase is Phase.WATCHING:
            return
        self.now.pause += 1
        pause: float = _SHORTEST_PAUSE
        if self.phase is Phase.CHANGED:
            has_fallen = loss is not None and history.is_clearly_above(history.level, loss)
            pause = max(pause, _PAUSE_SHARE * self.now.changed_steps / (ROUNDS if has_fallen else 1))
        if self.now.pause > pause:
            self.now.pause = 0
            self.comparison = Comparison({place: [] for place in self._candidates()})

    def _candidates(self) -> list[int]:
        places = list(range(len(self.store.kept)))
        if self.phase is Phase.CHANGED:
            return places[:1]
        is_trusted = self.store.latest.age >= _VOUCHING_STEPS and not self.now.changed_steps
        return places[-1:] if self.now.began_with_jump and is_trusted else places

    def compare(self, history: LossHistory, losses: list[float] | None, step: int) -> Win | None:
        """Take in one batch's losses, the current weights' first. None stands for a probe that gave none."""
        comparison = self.comparison
        assert comparison is not None
        if history.nonfinite >= _LAST_RESORT:  # the gradients may be non-finite where the loss is not
            losses = [math.inf, *(losses[1:] if losses else [0.0] * len(comparison.snapshots))]
        if losses is None:
            self.comparison = None
            return None
        by_place = dict(zip(comparison.snapshots, losses[1:], strict=True))
        comparison.add(history, losses[0], by_place)
        for place in by_place.keys() - comparison.snapshots.keys():
            self._note_odd_data(self.store.kept[place], by_place[place], history, step)
        if not comparison.is_over:
            return None
        self.comparison = None
        winner = comparison.winner(history)
        return None if winner is None else self._verdict(comparison, winner, history, step)

    def _note_odd_data(self, snapshot: Snapshot, loss: float, history: LossHistory, step: int) -> bool:
        if not history.is_odd(loss, snapshot.level, snapshot.noise):
            return False
        has_lasted = self.now.suspicious_steps >= ROUNDS or self.now.changed_steps
        if math.isfinite(loss) and has_lasted:
            snapshot.odd_loss = loss if snapshot.odd_loss is None else max(loss, snapshot.odd_loss)
        if math.isfinite(loss) and (has_lasted or history.jumps):
            self.note_odd_step(loss - history.level_of(snapshot.level), step)
        return True

    def note_odd_step(self, rise: float, step: int) -> None:
        """Odd steps with no long gap between them are one stretch."""
        now = self.now
        gap = step - now.last_odd_step
        if gap > self.patience and not now.changed_steps:
            now.earlier_rises = sorted([0.0, *now.earlier_rises, now.odd_rise])[-2:]
            now.known_rise = math.inf if now.odd_rise and gap < _RECURS_WITHIN else now.earlier_rises[0]
            now.odd_rise = 0.0
        now.odd_rise = max(now.odd_rise, rise)
        now.last_odd_step = step

    def blame_data(self, step: int) -> None:
        """A burst has been undone. However soon odd data follows, it has returned."""
        self.now.last_odd_step = step - self.patience

    def blame_weights(self, is_decline: bool) -> None:
        """They have been restored, and the high losses were no sign of odd data."""
        self.now.odd_rise = 0.0
        self.now.known_rise = 0.0
        self.now.declines += is_decline

    def _verdict(self, comparison: Comparison, place: int, history: LossHistory, step: int) -> Win | None:
        snapshot = self.store.kept[place]
        loss = median(comparison.current)
        snapshot_loss = median(comparison.snapshots[place])
        has_blown_up = history.has_blown_up(loss, snapshot_loss, self.now.is_game)
        # On garbage, the weights that have learnt less may do better.
        if not has_blown_up and (self.now.is_game or self._note_odd_data(snapshot, snapshot_loss, history, step)):
            return None
        if snapshot.odd_loss is not None and not history.has_blown_up(loss, snapshot.odd_loss):
            cause = Cause.BURST
        elif has_blown_up or history.sign is Sign.JUMP or (self.phase is Phase.SUSPICIOUS and self.now.began_with_jump):
            cause = Cause.JUMP
        else:
            cause = Cause.DECLINE
        return Win(snapshot, cause, loss, snapshot_loss, has_blown_up)

    def may_be_by_design(self, win: Win, step: int) -> bool:
        """Whether to leave the weights as they are, provided that the rate has not gone astray."""
        odd_data_recurs = self.now.odd_rise < NEW_HEIGHT * self.now.known_rise
        if win.cause is Cause.BURST:
            return odd_data_recurs
        if odd_data_recurs and step - self.now.last_odd_step < _RECURS_WITHIN and not win.has_blown_up:
            return True
        is_surrogate = win.snapshot_loss <= 0  # as a policy gradient's, which says little of progress
        is_doubtful = is_surrogate or self.now.declines > 0 or win.snapshot.step < _YOUNGEST_BEST
        return win.cause is Cause.DECLINE and is_doubtful

    def should_promote(self, history: LossHistory) -> bool:
        """Whether the latest snapshot is to replace the best, now that another is due."""
        best = self.store.best
        latest = self.store.latest
        if self.phase is Phase.CHANGED:
            if latest is best or not all(_is_learnt(level, best, history) for level in (latest.level, history.level)):
                return False
            self._enter(Phase.WATCHING)
            self.now.best_level = latest.level
        elif self.now.best_level == math.inf:
            # The first few losses may have been low by chance.
            self.now.best_level = history.start + history.noise() if math.isnan(best.level) else best.level
        tolerance = max(history.margin(latest.level) / 4, history.noise() / 2)
        if not self.now.is_game and latest.level > self.now.best_level + tolerance:
            return False
        if latest.level < self.now.best_level or math.isnan(self.now.best_level):
            self.now.best_level = math.inf if math.isnan(latest.level) else latest.level
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"now": asdict(self.now), "comparison": self.comparison and asdict(self.comparison)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.now = Progress(**state["now"])
        self.comparison = state["comparison"] and Comparison(**state["comparison"])
        if self.comparison is not None:
            self.comparison.current = list(self.comparison.current)


def _is_learnt(level: float, best: Snapshot, history: LossHistory) -> bool:
    if math.isnan(best.level):
        return True
    is_trivial = 0 <= level < _TRIVIAL_SHARE * best.level
    return not is_trivial and level - best.level <= max(
        history.margin(level), _LEARNT_SHARE * history.progress(best.level)
    )
