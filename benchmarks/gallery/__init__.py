"""Small training runs with one silent bug each, and healthy runs that look like them. The labels are model-labelled."""

from . import data_and_ranks, gradients, layers, losses, rates
from .base import CASES, train

__all__ = ["CASES", "data_and_ranks", "gradients", "layers", "losses", "rates", "train"]
