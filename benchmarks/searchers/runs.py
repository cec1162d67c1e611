"""Searches on a simulated clock, with a disk cache of their results."""

import heapq
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from platformdirs import user_cache_path
from scipy import stats
from tasks import Task, load_task

from bubblenet.search import Choice, Float, Int, Space, create
from bubblenet.search.dimensions import Array
from bubblenet.search.space import Params

# After changing a searcher, delete its subdirectory.
CACHE_DIRECTORY = Path(
    os.environ.get("SEARCHER_RUNS", user_cache_path("bubblenet") / "searcher-runs")
)
STOCK_SAMPLERS = {"stock-tpe": optuna.samplers.TPESampler, "stock-gp": optuna.samplers.GPSampler}
SEED_COUNT = 20
# A run has one row per trial, with these columns.
REGRET_COLUMN = 0
END_TIME_COLUMN = 1
CPU_SECONDS_COLUMN = 2


class Suggestion(NamedTuple):
    trial: optuna.Trial
    params: Params


class StockOptunaSearcher:
    """An unmodified Optuna sampler with default settings. Its duplicates count as trials."""

    def __init__(self, name: str, space: Space, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.space = space
        self.study = optuna.create_study(sampler=STOCK_SAMPLERS[name](seed=seed))

    def ask(self) -> Suggestion:
        trial = self.study.ask()
        params: Params = {}
        for name, dimension in self.space.items():
            if all(params.get(parent) in values for parent, values in dimension.when.items()):
                params[name] = self._suggest_value(trial, name)
        return Suggestion(trial, params)

    def tell(self, suggestion: Suggestion, loss: float) -> None:
        self.study.tell(suggestion.trial, loss)

    def _suggest_value(self, trial: optuna.Trial, name: str) -> Any:
        dimension: Any = self.space[name]
        if isinstance(dimension, Int):
            return trial.suggest_int(name, dimension.low, dimension.high, log=dimension.log)
        if isinstance(dimension, Float):
            return trial.suggest_float(name, dimension.low, dimension.high, log=dimension.log)
        if isinstance(dimension, Choice):
            return trial.suggest_categorical(name, dimension.values)
        return dimension.values[trial.suggest_int(name, 0, dimension.value_count - 1)]


def create_optimizer(searcher: str, space: Space, trial_count: int, seed: int) -> Any:
    if searcher in STOCK_SAMPLERS:
        return StockOptunaSearcher(searcher, space, seed)
    return create(searcher, space, budget=trial_count, seed=seed)


def run_search(
    optimizer: Any, task: Task, trial_count: int, seed: int, worker_count: int = 1
) -> Array:
    """Return one row per trial, in order of completion. Durations are log-normal with mean 1."""
    durations = np.random.default_rng(seed).lognormal(-0.125, 0.5, trial_count)
    running_trials: list[tuple[float, int, Any, float]] = []  # A heap, by end time.
    rows = []
    now = 0.0
    for index in range(trial_count + worker_count - 1):
        if index < trial_count:
            start_time = time.process_time()
            candidate = optimizer.ask()
            ask_seconds = time.process_time() - start_time
            heapq.heappush(running_trials, (now + durations[index], index, candidate, ask_seconds))
        if index >= worker_count - 1:
            now, _, candidate, ask_seconds = heapq.heappop(running_trials)
            loss = task.compute_loss(candidate.params)
            start_time = time.process_time()
            optimizer.tell(candidate, loss)
            regret = task.compute_regret(candidate.params)
            rows.append((regret, now, ask_seconds + time.process_time() - start_time))
    return np.array(rows)


def load_runs(
    searcher: str, task_names: Sequence[str], trial_count: int, worker_count: int = 1
) -> Array:
    """Return results of shape (task, seed, trial, column), running the uncached searches."""

    def load_run(task_name: str, seed: int) -> Array:
        path = CACHE_DIRECTORY / searcher / f"{task_name}-{trial_count}-{worker_count}-{seed}.npy"
        if not path.exists():
            task = load_task(task_name, seed)
            optimizer = create_optimizer(searcher, task.space, trial_count, seed)
            rows = run_search(optimizer, task, trial_count, seed, worker_count)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, rows)
        return np.load(path)

    return np.array([[load_run(name, seed) for seed in range(SEED_COUNT)] for name in task_names])


def compute_regret_curves(results: Array) -> Array:
    """Return the running minimum of the regret along the trial axis."""
    return np.minimum.accumulate(results[..., REGRET_COLUMN], axis=-1)


def format_difference(regrets: Array, baseline_regrets: Array) -> str:
    """Format the mean difference, with its 95% confidence interval over seeds."""
    differences = (regrets - baseline_regrets).mean(axis=0)
    half_width = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{differences.mean():+.2f} ± {half_width:.2f}"
