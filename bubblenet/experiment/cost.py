"""Estimate the time and disk space of a search from the time of each stage."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bubblenet.config.schema import Config
from bubblenet.experiment.stage_defaults import count_stage_trials
from bubblenet.hardware import ScalingConfig, estimate_speedup
from bubblenet.report.formatting import format_count
from bubblenet.search.schedulers.rungs import MAX_PROMOTION_QUEUE_SIZE
from bubblenet.train.plan import format_stage_plans


@dataclass(frozen=True)
class CostEstimate:
    """The cost of one run, or of one fold of a cross-validation."""

    description: str
    seconds: float
    cache_bytes: float
    run_bytes: float
    shared_seconds: float = 0.0  # Further time for cached work, which all folds share.


def estimate_search_cost(
    config: Config,
    stage_seconds: Sequence[float] | NDArray[np.float64],
    checkpoint_bytes: float,
    scaling_config: ScalingConfig,
) -> CostEstimate:
    """Estimate a successive-halving search from one worker's `stage_seconds` for one trial."""
    stage_count = len(stage_seconds)
    trial_count = config.trials or 1
    worker_count = scaling_config.worker_count
    stage_trial_counts = count_stage_trials(config, trial_count)
    if config.stages.order == "search_first" and not config.ensemble.fixed:
        stage_trial_counts = [float(trial_count)] + [1.0] * (stage_count - 1)

    total_seconds = 0.0
    for count, seconds in zip(stage_trial_counts, stage_seconds, strict=True):
        busy_worker_count = min(count, worker_count)
        speedup = 1.0
        if not scaling_config.gpus_per_worker:  # Busy workers use the idle workers' cores.
            speedup = estimate_speedup(worker_count / busy_worker_count - 1)
        total_seconds += float(count * seconds / busy_worker_count / speedup)

    queued_count = (stage_count - 1) * MAX_PROMOTION_QUEUE_SIZE
    checkpoint_count = queued_count + stage_count + 2 * worker_count + config.max_member_count
    description = format_stage_plans(config)
    if config.trials:
        checkpoint_count = min(checkpoint_count, trial_count * stage_count)
        description = f"{format_count(trial_count, 'candidate')}: {description}"
    run_bytes = checkpoint_bytes * (checkpoint_count + config.max_member_count)
    return CostEstimate(description, total_seconds, cache_bytes=0, run_bytes=run_bytes)
