"""Measure the CPU time of one trial's suggestion and result, through each adapter.

    python benchmarks/adapter_overhead.py

The objective's cost is negligible. Tune's searchers receive the same calls as in a Tune run, but
Ray is not started.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import optuna
from optuna.samplers import BaseSampler, RandomSampler
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from bubblenet.search import Float, Space, create
from bubblenet.search.optuna import SwarmSampler
from bubblenet.search.tune import SwarmSearch

PARAMETER_NAMES = [f"x{index}" for index in range(8)]
# Each reported time is the median of the WINDOW_SIZE trials that end at one of these counts.
TRIAL_COUNTS = (100, 2000)
WINDOW_SIZE = 50
BUDGET = max(TRIAL_COUNTS)

TrialRunner = Callable[[int], None]  # Runs the trial with the given index.


def compute_loss(params: dict[str, float]) -> float:
    return sum((value - 0.3) ** 2 for value in params.values())


def create_ask_tell_runner(searcher: str) -> TrialRunner:
    space = Space(dict.fromkeys(PARAMETER_NAMES, Float(0, 1)))
    optimizer = create(searcher, space, budget=BUDGET, seed=0)

    def run_trial(_: int) -> None:
        candidate = optimizer.ask()
        optimizer.tell(candidate, compute_loss(candidate.params))

    return run_trial


def create_tune_runner(search: Searcher) -> TrialRunner:
    space = {name: tune.uniform(0, 1) for name in PARAMETER_NAMES}
    search.set_search_properties("loss", "min", space, num_samples=BUDGET)

    def run_trial(index: int) -> None:
        trial_id = str(index)
        result = {"loss": compute_loss(search.suggest(trial_id)), "training_iteration": 1}
        search.on_trial_result(trial_id, result)
        search.on_trial_complete(trial_id, result)

    return run_trial


def create_optuna_runner(sampler: BaseSampler) -> TrialRunner:
    study = optuna.create_study(sampler=sampler)

    def run_trial(_: int) -> None:
        trial = study.ask()
        params = {name: trial.suggest_float(name, 0, 1) for name in PARAMETER_NAMES}
        study.tell(trial, compute_loss(params))

    return run_trial


def measure_trial_times_ms(run_trial: TrialRunner) -> list[float]:
    timestamps = [time.process_time()]
    for index in range(BUDGET):
        run_trial(index)
        timestamps.append(time.process_time())
    seconds = np.diff(timestamps)
    return [1000 * float(np.median(seconds[count - WINDOW_SIZE : count])) for count in TRIAL_COUNTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searcher", default="dcwoa")
    searcher = parser.parse_args().searcher
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    runners = {
        f"`{searcher}` by ask and tell": create_ask_tell_runner(searcher),
        "`SwarmSearch`": create_tune_runner(SwarmSearch(searcher, seed=0)),
        "`SwarmSampler`": create_optuna_runner(SwarmSampler(searcher, seed=0, budget=BUDGET)),
        "Optuna's `RandomSampler`": create_optuna_runner(RandomSampler(0)),
        "`RandomSampler` in Tune's `OptunaSearch`": create_tune_runner(
            OptunaSearch(sampler=RandomSampler(0))
        ),
    }
    print("| Interface |", " | ".join(f"ms at {count:,} trials" for count in TRIAL_COUNTS), "|")
    print("|---" * (len(TRIAL_COUNTS) + 1) + "|")
    for label, run_trial in runners.items():
        cells = (f"{time_ms:.2f}" for time_ms in measure_trial_times_ms(run_trial))
        print(f"| {label} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
