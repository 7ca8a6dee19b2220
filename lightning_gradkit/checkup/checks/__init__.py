"""One file a check."""

from ..check import Check
from .batch_dimension import BatchDimension
from .broadcast import Broadcast
from .dead_units import DeadUnits
from .loss_input import LossInput
from .no_gradient import NoGradient
from .not_in_optimizer import NotInOptimizer
from .not_learning import NotLearning
from .not_updated import NotUpdated
from .rate_too_high import RateTooHigh
from .repeated_batches import RepeatedBatches
from .replica_drift import ReplicaDrift
from .schedule import Schedule
from .stale_gradients import StaleGradients
from .wrong_mode import WrongMode

CHECKS: tuple[type[Check], ...] = (
    NotInOptimizer,
    NoGradient,
    NotUpdated,
    StaleGradients,
    Schedule,
    LossInput,
    Broadcast,
    BatchDimension,
    WrongMode,
    DeadUnits,
    RepeatedBatches,
    ReplicaDrift,
    RateTooHigh,
    NotLearning,
)
