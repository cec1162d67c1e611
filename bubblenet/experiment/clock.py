"""The elapsed time of a run, which continues across resumes."""

import time


class RunClock:
    """A callable that returns the run's elapsed seconds.

    Args:
        elapsed_seconds: The time that the run had used before this process started.
        start_time: When this process's command started, as `time.time()`.
    """

    def __init__(self, elapsed_seconds: float, start_time: float) -> None:
        self._origin = start_time - elapsed_seconds

    def __call__(self) -> float:
        return time.time() - self._origin

    def to_wall_time(self, elapsed_seconds: float) -> float:
        """Convert to `time.time()`, which the workers share with the driver."""
        return self._origin + elapsed_seconds
