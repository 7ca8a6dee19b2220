"""What the live view shows, kept up from the lines of a record as they are written."""

import re
from collections.abc import Mapping
from functools import lru_cache
from html import escape
from typing import Any

from . import names, sketch
from .episodes import FINDING, Episodes

_NORM = re.compile(r"grad/(opt\d+/)?norm")
_RETURNED_VALIDATION = "loss/validation"
_MOST_KEYS = 64
_MOST_OTHER_VALUES = 8
_MOST_FINDINGS = 20
_MOST_BANDS = 200
_MOST_EPISODE_LINES = 3
_MESSAGE_LENGTH = 400


@lru_cache(maxsize=8)  # most rows have the keys of the one before
def _drawn_kit_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if key in ("loss/mean", _RETURNED_VALIDATION) or _NORM.fullmatch(key)]


class Board:
    """Holds a bounded summary, whatever the length of the run."""

    def __init__(self) -> None:
        self.name = ""
        self.status = "training"
        self.diagnosis: list[str] = []  # of the rules that look at the whole record
        self._first_step = 0
        self._last_step = 0
        self._traces: dict[str, sketch.Trace] = {}
        self._stages: dict[str, str] = {}  # of the user's keys
        self._findings: list[str] = []
        self._episodes = Episodes()

    @property
    def incident_kinds(self) -> set[str]:
        return {kind for episode in self._episodes.all for kind in episode.counts}

    def add(self, line: Mapping[str, Any]) -> None:
        self._last_step = max(self._last_step, line.get("step", 0))
        if line["type"] == "start":
            self.name = line.get("name", "")
        elif line["type"] == "first_step":
            self._first_step = line["step"]
        elif line["type"] == "end":
            self.status = line["status"]
        elif line["type"] == "row":
            self._add_row(line["step"], line.get("stage"), line["metrics"])
        elif line["type"] == "incident" and line["kind"] == FINDING:
            self._findings = [*self._findings, line["message"]][:_MOST_FINDINGS]
        elif line["type"] == "incident":
            self._episodes.add(line["step"], line["kind"], line["message"])
            del self._episodes.all[:-_MOST_BANDS]

    def _add_row(self, step: int, stage: str | None, metrics: Mapping[str, float]) -> None:
        if stage is None:
            metrics = {key: metrics[key] for key in _drawn_kit_keys(tuple(metrics))}
        for key, value in metrics.items():
            if key in self._traces and self._stages.get(key) != stage:
                key = f"{key} ({stage or 'kit'})"
            if key not in self._traces:
                if key == "epoch" or (stage is not None and len(self._traces) >= _MOST_KEYS):
                    continue
                self._traces[key] = sketch.Trace()
                if stage is not None:
                    self._stages[key] = stage
            self._traces[key].add(step, value)

    def html(self) -> str:
        own = names.worth_drawing(self._stages)
        losses = self._loss_keys(own)
        norms = [key for key in self._traces if _NORM.fullmatch(key)][: sketch.MOST_TRACES]
        steps = (self._first_step, self._last_step)
        charts = [
            sketch.chart(title, {key: self._traces[key] for key in keys}, steps, self._episodes.all)
            for title, keys in (("Loss", losses), ("Gradient norm", norms))
        ]
        others = [key for key in own if key not in losses and not names.is_main_loss(key)][:_MOST_OTHER_VALUES]
        heading = [self.name, f"step {self._last_step:,}", self.status]
        heading += [f"{key} {self._traces[key].latest:.4g}" for key in others]
        events = [
            f"Step {episode.steps}, {episode.summary}: {episode.message[:_MESSAGE_LENGTH]}"
            for episode in self._episodes.all[-_MOST_EPISODE_LINES:]
        ]
        told = dict.fromkeys(" ".join(text.split()) for text in [*self._findings, *self.diagnosis, *events])
        items = "".join(f"<li>{escape(text)}</li>" for text in told) or "<li>No findings.</li>"
        # The last two classes keep a notebook from typesetting the "$" in a name.
        return (
            '<div class="gradkit-live tex2jax_ignore mathjax_ignore" style="font:13px/1.5 system-ui,sans-serif;'
            f'color:#1c2429;background:#fff;padding:8px 12px"><p>{escape(" · ".join(filter(None, heading)))}</p>'
            f'<div style="display:flex;flex-wrap:wrap;gap:16px">{"".join(charts)}</div>'
            f'<ul style="margin:8px 0 0">{items}</ul></div>'
        )

    def _loss_keys(self, own: list[str]) -> list[str]:
        """The training loss, the validation loss, and then the user's other losses."""
        keys = ["loss/mean"] if "loss/mean" in self._traces else []
        # What validation_step returns may be a score. Whoever logs there gets what was logged.
        if _RETURNED_VALIDATION in self._traces and names.VALIDATION not in self._stages.values():
            keys.append(_RETURNED_VALIDATION)
        logged = [key for key in own if names.is_loss(key)]
        if "loss/mean" in keys:
            logged = [key for key in logged if not names.is_main_loss(key) or self._stages[key] != names.TRAIN]
        logged.sort(key=lambda key: (not names.is_main_loss(key), self._stages[key] == names.TRAIN))
        return (keys + logged)[: sketch.MOST_TRACES]
