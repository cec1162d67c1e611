"""Decide whether a CPU worker may use the cores of idle workers."""

import time

# The main thread runs for at least this fraction of the wall time unless cores are contended.
MIN_CPU_FRACTION = 0.75
BACKOFF_S = 15.0


class ThreadBudget:
    """Grants extra threads, and backs off while other programs contend for the cores.

    A preempted thread stalls the others at each barrier, which is slower than using fewer threads.
    """

    def __init__(self, reserved_thread_count: int) -> None:
        self._reserved_thread_count = reserved_thread_count
        self._retry_time = 0.0
        self._has_extra_threads = False
        self._interval_start = 0.0
        self._interval_cpu_start = 0.0

    def reset(self) -> None:
        """Discard the current interval. Call this after a wait, which is not contention."""
        self._has_extra_threads = False

    def update_thread_count(self, offered_multiplier: float) -> int:
        """Return the number of threads to use until the next call."""
        now = time.monotonic()
        cpu_time = time.thread_time()
        if self._has_extra_threads:
            wall_seconds = now - self._interval_start
            if cpu_time - self._interval_cpu_start < MIN_CPU_FRACTION * wall_seconds:
                self._retry_time = now + BACKOFF_S
        self._interval_start = now
        self._interval_cpu_start = cpu_time
        multiplier = offered_multiplier if now >= self._retry_time else 1
        thread_count = int(self._reserved_thread_count * multiplier)
        self._has_extra_threads = thread_count > self._reserved_thread_count
        return thread_count
