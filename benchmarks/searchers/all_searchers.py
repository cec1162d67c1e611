"""Measure every searcher's regret, and the effect of adding a swarm to `gp`.

python benchmarks/searchers/all_searchers.py
"""

import numpy as np
from markdown_table import print_table
from runs import CPU_SECONDS_COLUMN, compute_regret_curves, format_difference, load_runs
from tasks import HELD_OUT_GROUPS, TASK_GROUPS

from bubblenet.search.registry import BUILTIN_SEARCHERS

TRIAL_COUNT = 100
SHORT_TRIAL_COUNT = 50
GP_SWARMS = ("dcwoa+gp", "adscfgwo+gp")
# `gp` is the same as `auto`. `optuna-gp` wraps `stock-gp`, which is too slow to measure twice.
TRIAL_COUNTS_BY_SEARCHER = {
    **dict.fromkeys(BUILTIN_SEARCHERS.keys() - {"gp", "optuna-gp"}, TRIAL_COUNT),
    **dict.fromkeys([*GP_SWARMS, "stock-gp"], SHORT_TRIAL_COUNT),
}


def print_ranking() -> None:
    rows = []
    for searcher, trial_count in TRIAL_COUNTS_BY_SEARCHER.items():
        regrets = []
        task_seconds = []
        for task_names in HELD_OUT_GROUPS.values():
            results = load_runs(searcher, task_names, trial_count)
            curve = compute_regret_curves(results).mean(axis=(0, 1))
            regrets += [curve[trial - 1] if trial <= trial_count else "" for trial in (15, 50, 100)]
            task_seconds += list(results[..., CPU_SECONDS_COLUMN].mean(axis=(1, 2)))
        rows.append([f"`{searcher}`", *regrets, 1000 * np.mean(task_seconds)])
    header = ["Searcher", "Tables, 15", "50", "100", "Functions, 15", "50", "100", "ms per trial"]
    print_table(header, sorted(rows, key=lambda row: row[2]))


def print_swarm_ablation() -> None:
    rows = []
    for group, task_names in TASK_GROUPS.items():
        gp_curves = compute_regret_curves(load_runs("auto", task_names, TRIAL_COUNT))
        gp_regrets = gp_curves[..., SHORT_TRIAL_COUNT - 1]
        row = [group]
        for searcher in GP_SWARMS:
            curves = compute_regret_curves(load_runs(searcher, task_names, SHORT_TRIAL_COUNT))
            row.append(format_difference(curves[..., -1], gp_regrets))
        rows.append(row)
    print_table(["Tasks", *(f"`{searcher}` minus `gp`" for searcher in GP_SWARMS)], rows)


if __name__ == "__main__":
    print_ranking()
    print_swarm_ablation()
