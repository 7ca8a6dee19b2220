"""Accesses to private parts of Lightning's WandbLogger."""

from ..engine.framework import pl


def logged_key(logger: pl.loggers.WandbLogger, key: str) -> str:
    """The name under which W&B receives ``key``. The logger keeps its ``prefix`` argument private."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{key}" if logger._prefix else key
