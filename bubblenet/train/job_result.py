"""The result of a job. Tune's actors import this module, so it must not import torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# For each metric name, pairs of (samples processed in this stage, value).
Curves = dict[str, list[tuple[int, float]]]


@dataclass(frozen=True)
class JobResult:
    """The outputs and timings of a job, or its error.

    Attributes:
        start_time: The start of the job, from `time.time()`.
        end_time: The end of the job, from `time.time()`.
        validation_outputs: One row per validation sample: class probabilities, or Dice scores.
        curves: The learning curves.
        completed_fraction: The steps that ran within the time limit, over the planned steps.
        extra_cpu_ratio: The idle workers' CPUs that the job used, over its worker's CPUs.
        warmup_seconds: One-time overhead, which this worker's later stages do not incur.
        reserved_seconds: Time left unused before the deadline, for test-set predictions.
        metadata: Task-specific values for the journal.
        return_value: The result of a `WorkerFunction`.
        error: The error message, or None if the job succeeded.
        error_traceback: The formatted traceback of the error.
        error_source: What caused the error: the candidate, the checkpoint that the stage starts
            from, or the system (storage or network).
    """

    start_time: float
    end_time: float
    validation_outputs: NDArray[np.float64] | None = None
    curves: Curves = field(default_factory=dict)
    completed_fraction: float = 1.0
    extra_cpu_ratio: float = 0.0
    warmup_seconds: float = 0.0
    reserved_seconds: float = 0.0
    metadata: dict[str, Any] = field(default_factory=dict)
    return_value: Any = None
    error: str | None = None
    error_traceback: str = ""
    error_source: Literal["candidate", "checkpoint", "system"] = "candidate"
