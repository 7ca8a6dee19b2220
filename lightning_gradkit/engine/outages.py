"""A failing disk, bucket or logger service warns and never ends a training run."""

import warnings
from types import TracebackType


class tolerate_outage:
    """Turn a failure of ``service`` inside the block into a warning, and set ``failed``.

    Services fail with I/O errors, RuntimeError or classes of their own (botocore's, wandb's). Python's other
    errors, such as TypeError and KeyError, are bugs and pass through.
    """

    def __init__(self, service: str) -> None:
        self.service = service
        self.failed = False

    def __enter__(self) -> "tolerate_outage":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        # torch wraps the failures of a sharded checkpoint in a class that is no Exception.
        if kind is None or not (issubclass(kind, Exception) or kind.__name__ == "CheckpointException"):
            return False
        self.failed = issubclass(kind, (OSError, RuntimeError)) or kind.__module__ != "builtins"
        if self.failed:
            warnings.warn(
                f"{self.service} failed, and training goes on. {kind.__name__}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        return self.failed
