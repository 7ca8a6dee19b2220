"""The losses and samples between two rows, of this rank and of all."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .named_means import NamedMeans, Totals, merge

Report = tuple[dict[str, list[float]], int]  # one rank's totals by name, and its samples


class LossWindow:
    """Each rank keeps its own part until a row is due, so the ranks talk only at optimizer steps.

    Attributes:
        own: This rank's values since the last row.
        own_samples: This rank's samples since then.
        ranks, ranks_per_batch: Of the run. Under tensor parallelism, several ranks report one batch.
    """

    def __init__(self) -> None:
        self.own = NamedMeans()
        self.own_samples = 0
        self.ranks = 1
        self.ranks_per_batch = 1
        self._restored: dict[str, Totals] = {}  # all ranks' part from before a resume
        self._samples = 0  # of all ranks, but for their own_samples
        self._nonfinite: dict[str, float] = {}

    def report(self) -> Report:
        return _as_lists(self.own.read()), self.own_samples

    def pop_row(self, reports: Sequence[Report]) -> dict[str, float]:
        """``reports`` are those of all ranks, or this one's alone."""
        window = self._window(reports)
        self._samples = self._samples_seen(reports)
        self._restored = {}
        self.own.clear()
        self.own_samples = 0
        row = {}
        for name, totals in sorted(window.items()):
            if name.startswith("grad/"):
                row[name] = totals.mean
            else:
                row[f"{name}/mean"] = totals.mean
                self._nonfinite[name] = self._nonfinite.get(name, 0) + totals.nonfinite
        row.update({f"{name}/nonfinite": count for name, count in self._nonfinite.items()})
        row["loss/max"] = window.get("loss", Totals()).maximum
        row["data/samples_seen"] = self._samples or math.nan
        return row

    def state_dict(self, reports: Sequence[Report]) -> dict[str, Any]:
        """For any number of ranks to go on from."""
        return {
            "window": _as_lists(self._window(reports)),
            "nonfinite": dict(self._nonfinite),
            "samples": self._samples_seen(reports),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restored = _as_totals(state["window"])
        self._nonfinite = dict(state["nonfinite"])
        self._samples = state["samples"]

    def rank_state(self) -> dict[str, Any]:
        """For this very rank to go on from, so that its sums round as in an unbroken run."""
        return {"own": list(self.report()), "restored": _as_lists(self._restored), "samples": self._samples}

    def load_rank_state(self, state: Mapping[str, Any]) -> None:
        totals, self.own_samples = state["own"]
        self.own = NamedMeans(_as_totals(totals))
        self._restored = _as_totals(state["restored"])
        self._samples = state["samples"]

    def _window(self, reports: Sequence[Report]) -> dict[str, Totals]:
        copies = self.ranks_per_batch if len(reports) > 1 else 1
        shared = merge(_as_totals(totals) for totals, _ in reports)
        return merge([self._restored, {name: totals.divided(copies) for name, totals in shared.items()}])

    def _samples_seen(self, reports: Sequence[Report]) -> int:
        """A lone report stands for each of the others too."""
        replicas = self.ranks // self.ranks_per_batch
        return self._samples + sum(samples for _, samples in reports) * replicas // len(reports)


def _as_lists(totals: Mapping[str, Totals]) -> dict[str, list[float]]:
    return {name: list(each) for name, each in totals.items()}


def _as_totals(lists: Mapping[str, Sequence[float]]) -> dict[str, Totals]:
    return {name: Totals(*each) for name, each in lists.items()}
