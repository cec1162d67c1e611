"""The time model that tasks use to fit stage sizes and epochs to a time limit."""

from bubblenet.config.schema import Config
from bubblenet.search.schedulers.cost import count_trials_per_rung

# The fraction of the training time that one trial may take to pass through every stage.
SINGLE_TRIAL_TIME_FRACTION = 0.65
RUN_OVERHEAD_S = 40.0  # Start-up and finalisation.
MIN_TRAINING_TIME_FRACTION = 0.25


def compute_training_seconds(minutes: float, reserved_seconds: float = 0.0) -> float:
    """Return the part of a time limit that is left for training."""
    seconds = 60 * minutes
    return max(seconds - RUN_OVERHEAD_S - reserved_seconds, MIN_TRAINING_TIME_FRACTION * seconds)


def count_stage_trials(config: Config, trial_count: int) -> list[float]:
    """Return how many of `trial_count` candidates train at each size."""
    reduction = 1 if config.ensemble.fixed else config.stages.reduction
    return count_trials_per_rung(trial_count, len(config.stages.sizes), reduction)
