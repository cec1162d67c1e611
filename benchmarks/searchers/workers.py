"""Measure the speed-up of 8 simulated workers over one, in the time to reach a target regret.

python benchmarks/searchers/workers.py
"""

import numpy as np
from markdown_table import print_table
from runs import END_TIME_COLUMN, REGRET_COLUMN, compute_regret_curves, load_runs
from tasks import HELD_OUT_GROUPS

from bubblenet.search.dimensions import Array

WORKER_COUNT = 8
SERIAL_TRIAL_COUNT = 100
PARALLEL_TRIAL_COUNT = 140
# Absorbs rounding error, because the serial search reaches the last target exactly.
TARGET_TOLERANCE = 1e-9


def compute_time_to_target(results: Array, target: float) -> float:
    """Return the time at which the mean best regret reaches `target`, or NaN if it never does."""
    times = np.linspace(0, results[..., END_TIME_COLUMN].max(), 4000)
    curves = []
    for run in results.reshape(-1, *results.shape[2:]):
        best_regrets = np.minimum.accumulate([np.inf, *run[:, REGRET_COLUMN]])
        curves.append(best_regrets[run[:, END_TIME_COLUMN].searchsorted(times, "right")])
    times_at_target = times[np.mean(curves, axis=0) <= target + TARGET_TOLERANCE]
    return times_at_target[0] if len(times_at_target) else np.nan


def main() -> None:
    rows = []
    for group, task_names in HELD_OUT_GROUPS.items():
        serial_results = load_runs("auto", task_names, SERIAL_TRIAL_COUNT)
        parallel_results = load_runs("auto", task_names, PARALLEL_TRIAL_COUNT, WORKER_COUNT)
        for trial_count in (25, 50, 75, 100):
            target = compute_regret_curves(serial_results)[..., trial_count - 1].mean()
            serial_time = compute_time_to_target(serial_results, target)
            parallel_time = compute_time_to_target(parallel_results, target)
            speedup = serial_time / parallel_time
            rows.append([group, trial_count, serial_time, parallel_time, speedup])
    header = ["Tasks", "Regret of trial", "Time, 1 worker", f"Time, {WORKER_COUNT}", "Speed-up"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
