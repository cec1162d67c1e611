"""Compare `auto` with Optuna's stock samplers.

python benchmarks/searchers/against_optuna.py
"""

import numpy as np
from markdown_table import print_table
from runs import CPU_SECONDS_COLUMN, compute_regret_curves, format_difference, load_runs
from tasks import HELD_OUT_GROUPS, TASK_GROUPS

from bubblenet.search.dimensions import Array

TRIAL_COUNT = 100
GP_TRIAL_COUNT = 50
GP_STARTUP_TRIAL_COUNT = 10  # GPSampler's first trials are random, so timings exclude them.


def format_trials_to_target(curves: Array, targets: Array) -> str:
    """Format the trial at which the mean curve reaches the mean target.

    The 90% interval is a bootstrap over seeds.
    """

    def count_trials(seeds: Array) -> int:
        return int((curves[:, seeds].mean(axis=(0, 1)) > targets[:, seeds].mean()).sum()) + 1

    def format_count(count: int) -> str:
        return str(count) if count <= TRIAL_COUNT else f">{TRIAL_COUNT}"

    seed_count = curves.shape[1]
    resamples = np.random.default_rng(0).integers(seed_count, size=(1000, seed_count))
    low, high = np.quantile(list(map(count_trials, resamples)), [0.05, 0.95], method="nearest")
    estimate = count_trials(np.arange(seed_count))
    return f"{format_count(estimate)} ({format_count(low)} to {format_count(high)})"


def compare_with_tpe() -> None:
    rows = []
    for group, task_names in TASK_GROUPS.items():
        auto_curves = compute_regret_curves(load_runs("auto", task_names, TRIAL_COUNT))
        # bubblenet's `tpe` does not count duplicates, which occur only in the tables.
        baselines = ["stock-tpe", "tpe"] if group.startswith("tables") else ["stock-tpe"]
        for baseline in baselines:
            tpe_curves = compute_regret_curves(load_runs(baseline, task_names, TRIAL_COUNT))
            row: list[object] = [group, "counted" if baseline == "stock-tpe" else "not counted"]
            for trial_count in (50, 100):
                targets = tpe_curves[..., trial_count - 1]
                row += [targets.mean(), format_trials_to_target(auto_curves, targets)]
            rows.append(row)
    header = ["Tasks", "TPE duplicates", "TPE at 50", "`auto` needs", "TPE at 100", "`auto` needs"]
    print_table(header, rows)


def compare_with_gp_sampler() -> None:
    regret_rows = []
    time_rows = []
    for group, task_names in HELD_OUT_GROUPS.items():
        auto_results = load_runs("auto", task_names, TRIAL_COUNT)[:, :, :GP_TRIAL_COUNT]
        gp_results = load_runs("stock-gp", task_names, GP_TRIAL_COUNT)
        for trial_count in (15, 25, GP_TRIAL_COUNT):
            auto_regrets = compute_regret_curves(auto_results)[..., trial_count - 1]
            gp_regrets = compute_regret_curves(gp_results)[..., trial_count - 1]
            difference = format_difference(auto_regrets, gp_regrets)
            regret_rows.append(
                [group, trial_count, auto_regrets.mean(), gp_regrets.mean(), difference]
            )
        auto_ms = 1000 * auto_results[:, :, GP_STARTUP_TRIAL_COUNT:, CPU_SECONDS_COLUMN].mean()
        gp_ms = 1000 * gp_results[:, :, GP_STARTUP_TRIAL_COUNT:, CPU_SECONDS_COLUMN].mean()
        time_rows.append([group, auto_ms, gp_ms, f"1/{gp_ms / auto_ms:.0f}"])
    print_table(["Tasks", "Trials", "`auto`", "GPSampler", "Difference"], regret_rows)
    print_table(["Tasks", "`auto`, ms", "GPSampler, ms", "Ratio"], time_rows)


if __name__ == "__main__":
    compare_with_tpe()
    compare_with_gp_sampler()
