"""Measure the CPU time of a suggestion, and of a replay, after 2,000 trials.

python benchmarks/searchers/long_search.py
"""

import time

import numpy as np
from markdown_table import print_table
from runs import CPU_SECONDS_COLUMN, run_search
from tasks import create_function_task, load_table_task

from bubblenet.search import create

TRIAL_COUNT = 2000
TIMED_TRIAL_COUNT = 100
TASK_FACTORIES = {
    "A table of 9 parameters": lambda: load_table_task("slice_localization"),
    "10 mixed parameters": lambda: create_function_task("ellipsoid", 0, "ffffffiioc"),
    "50 mixed parameters": lambda: create_function_task("ellipsoid", 0, "ffffffiioc" * 5),
}


def main() -> None:
    rows = []
    for name, create_task in TASK_FACTORIES.items():
        task = create_task()
        # Use the searcher's own trials as history. Unlike random ones, they cluster at the optimum.
        optimizer = create("auto", task.space, budget=TRIAL_COUNT, seed=0)
        results = run_search(optimizer, task, TRIAL_COUNT + TIMED_TRIAL_COUNT, 0)
        times_ms = 1000 * results[TRIAL_COUNT:, CPU_SECONDS_COLUMN]

        candidates = optimizer.candidates[:TRIAL_COUNT]
        losses = [task.compute_loss(candidate.params) for candidate in candidates]
        start_time = time.process_time()
        resumed = create("auto", task.space, budget=TRIAL_COUNT, seed=0)
        for candidate, loss in zip(candidates, losses, strict=True):
            resumed.tell(resumed.adopt(candidate.params), loss)
        resumed.ask()
        replay_seconds = time.process_time() - start_time
        rows.append([name, np.mean(times_ms), np.max(times_ms), replay_seconds])
    print_table(["Space", "Mean, ms", "Slowest, ms", "Replay and first suggestion, s"], rows)


if __name__ == "__main__":
    main()
