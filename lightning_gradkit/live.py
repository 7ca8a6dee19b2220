"""The view that ``GradKit(live=True)`` redraws in a notebook."""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from .engine.callback import KitCallback
from .engine.coordinator import members_of
from .engine.framework import pl
from .records.run_recorder import RunRecorder
from .report.board import Board
from .report.reader import read_attempts
from .report.run import Run

_SHARE_OF_TIME = 0.015
_REDRAW_SECONDS = 0.5
_DIAGNOSIS_SECONDS = 15.0
_FIRST_DIAGNOSIS_COST = 0.1  # in seconds, until one was timed
_PANDAS_IMPORT_COST = 2.0
_MOST_DIAGNOSED_VALUES = 2_000_000  # the diagnosis holds the whole record in memory


class LiveView(KitCallback):
    """Follows a RunRecorder's lines. It times its own work, and pauses until the run has earned that time back."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()  # a stall is reported from another thread
        self._recorder: RunRecorder | None = None
        self.reset()

    def reset(self) -> None:
        self._board = Board()
        self._show: Callable[[str], None] | None = None
        self._has_news = False
        self._values = 0
        self._spent = 0.0
        self._began = time.perf_counter()
        self._drawn = self._began
        self._diagnosed = self._began
        self._diagnosis_cost = _FIRST_DIAGNOSIS_COST

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.reset()
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if not _in_notebook():
            warnings.warn(
                "GradKit(live=True) cannot draw here, because this process is no notebook. Training goes on. For "
                f"the report so far, run: python -m lightning_gradkit report {trainer.default_root_dir}",
                stacklevel=2,
            )
            return
        self._recorder = members_of(trainer, RunRecorder)[0]
        self._recorder.listeners.append(self._take)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._has_news and time.perf_counter() - self._drawn >= _REDRAW_SECONDS and self._credit() > 0:
            with self._working():
                if time.perf_counter() - self._diagnosed >= _DIAGNOSIS_SECONDS:
                    self._diagnose()
                self._draw()

    def _take(self, line: Mapping[str, Any]) -> None:
        if self._recorder is None:
            return
        with self._working():
            self._board.add(line)
            self._values += len(line.get("metrics", ()))
            self._has_news = True
            if line["type"] == "end":
                self._diagnose()
            if line["type"] in ("first_step", "end"):
                self._draw()

    def _credit(self) -> float:
        return _SHARE_OF_TIME * (time.perf_counter() - self._began) - self._spent

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            start = time.perf_counter()
            try:
                yield
            except Exception as error:  # noqa: BLE001 - a picture must not end the run
                self._recorder = None
                self._has_news = False
                warnings.warn(f"The live view stops, and training goes on. {error!r}", stacklevel=2)
            self._spent += time.perf_counter() - start

    def _diagnose(self) -> None:
        """The rules read the record from disk, so they wait until that fits into the view's share of the time."""
        folder = self._recorder and self._recorder.local_folder
        loaded = "pandas" in sys.modules
        cost = self._diagnosis_cost + (0 if loaded else _PANDAS_IMPORT_COST)
        if not folder or cost > self._credit() or self._values > _MOST_DIAGNOSED_VALUES or not find_spec("pandas"):
            return
        start = time.perf_counter()
        findings = Run(read_attempts(folder, {}, distant=False)).findings
        self._board.diagnosis = findings["message"][~findings["check"].isin(self._board.incident_kinds)].tolist()
        self._diagnosed = time.perf_counter()
        if loaded:
            self._diagnosis_cost = 2 * (self._diagnosed - start)  # the record grows

    def _draw(self) -> None:
        if self._show is None:
            self._show = _new_output()
        self._show(self._board.html())
        self._has_news = False
        self._drawn = time.perf_counter()


def _in_notebook() -> bool:
    """A terminal's IPython has no kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _new_output() -> Callable[[str], None]:
    """A function that replaces the content of one output of the cell."""
    from IPython.display import display

    handle = display({"text/plain": ""}, raw=True, display_id=True)
    return lambda html: handle.update({"text/html": html, "text/plain": "GradKit's live view"}, raw=True)
