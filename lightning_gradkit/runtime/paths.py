"""Where a run's files go."""

import os

from .framework import pl


def absolute(location: "str | os.PathLike[str]") -> str:
    """A URL as it is, and a local path in a form that a later ``chdir`` cannot move."""
    text = os.fspath(location)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def run_directory(trainer: pl.Trainer) -> str:
    """``trainer.log_dir`` as an absolute path or a URL, without that property's broadcast.

    Trust rank 0's answer only: on the others, a logger that numbers its versions may already count the folder
    that rank 0 made. Without such a logger, successive runs share the directory, which may not exist yet.
    """
    logger = trainer.logger
    if isinstance(logger, (pl.loggers.CSVLogger, pl.loggers.TensorBoardLogger)):
        return absolute(logger.log_dir)
    return absolute((logger.save_dir if logger is not None else None) or trainer.default_root_dir)
