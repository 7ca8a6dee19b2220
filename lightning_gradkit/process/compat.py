"""The private parts of Python that the process callbacks use, each with its reason."""

import multiprocessing.util
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core.requirements import require


def require_fork_hook(feature: str) -> None:
    require(feature, multiprocessing.util, "register_after_fork")


def require_frames(feature: str) -> None:
    require(feature, sys, "_current_frames")


def after_worker_fork(owner: Any, function: Callable[[Any], None]) -> None:
    """Call ``function(owner)`` in each forked worker, for as long as ``owner`` lives.

    The documented ``os.register_at_fork`` cannot be undone.
    """
    multiprocessing.util.register_after_fork(owner, function)


def thread_frames() -> dict[int, FrameType]:
    """faulthandler, the public way, needs a real file descriptor and does not name the threads."""
    return sys._current_frames()
