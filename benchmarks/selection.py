"""Compare feature selection with mealpy around scikit-learn's SVC, on one core.

Usage:
    pip install --no-deps mealpy    # It pins an old numpy, but works with a new one.
    python benchmarks/selection.py speed TABLE [--evaluations N]
    python benchmarks/selection.py cost TABLE [--images N] [--seeds N]

`speed` times each library with its own cost function. `cost` gives both bubblenet's MaskCost, to
compare the optimizers alone.
"""

import argparse
import math
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import mealpy
import numpy as np
import torch
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from bubblenet.config.layers import convert_run_options
from bubblenet.config.resolved import load_config
from bubblenet.experiment.preparation import PreparationContext
from bubblenet.experiment.task import get_task
from bubblenet.hardware import ScalingConfig
from bubblenet.report.terminal import Terminal
from bubblenet.search.masks import create_mask_searcher, search_masks
from bubblenet.storage.directories import RunDirectory
from bubblenet.tasks.feature_selection.feature_cache import FeatureCache
from bubblenet.tasks.feature_selection.job_runner import get_svm_settings
from bubblenet.tasks.feature_selection.mask_cost import MaskCost
from bubblenet.tasks.feature_selection.sampling import draw_selection_sample
from bubblenet.tasks.feature_selection.settings import Features
from bubblenet.train.features.svm import MAX_Z_SCORE, SvmSettings

BACKBONE = "efficientnet_b0"
POPULATION = 10
SIZE_PENALTY = 0.01
CALIBRATION_ITERATIONS = 10
MEALPY_OPTIMIZERS = {  # mealpy has no butterfly optimizer.
    "gwo": mealpy.GWO.OriginalGWO,
    "woa": mealpy.WOA.OriginalWOA,
    "mpa": mealpy.MPA.OriginalMPA,
    "hho": mealpy.HHO.OriginalHHO,
    "aso": mealpy.ASO.OriginalASO,
    "bat": mealpy.BA.OriginalBA,
    "firefly": mealpy.FFA.OriginalFFA,
}


class BudgetExhaustedError(Exception):
    """Raised from the objective to stop mealpy after an exact number of evaluations."""


class Problem(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    folds: list[np.ndarray]
    svm: SvmSettings


def load_problem(table, max_image_count):
    """Extract the features of up to `max_image_count` training images."""
    overrides = {"features.backbones": [BACKBONE], **convert_run_options(data=table)}
    resolved = load_config("wbm-dlnets", overrides)
    task = get_task(resolved.config)
    manifest = task.read_data(resolved.config)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = RunDirectory(temporary_directory)
        journal = run_directory.open_journal()
        context = PreparationContext(
            resolved, ScalingConfig(1, 1, 0), run_directory, journal, Terminal(quiet=True)
        )
        prepared = task.prepare(manifest, context)
        workload = prepared.create_workload(temporary_directory)
        features = FeatureCache(workload, BACKBONE, torch.device("cpu")).load_or_extract_features()
    fold_count = prepared.config.get_section(Features).folds
    sample = draw_selection_sample(prepared.data.train, fold_count, seed=0)
    indices = np.random.default_rng(0).permutation(len(sample.rows))[:max_image_count]
    return Problem(
        features[sample.rows[indices]],
        sample.labels[indices],
        [fold[indices] for fold in sample.folds],
        get_svm_settings(prepared.config),
    )


def create_sklearn_cost_function(problem):
    """Return the cost function of MaskCost, implemented with scikit-learn alone."""
    features = StandardScaler().fit_transform(problem.features).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    split = PredefinedSplit(np.argmax(problem.folds, axis=0))
    classifier = SVC(C=problem.svm.c, gamma="auto")

    def compute_cost(mask):
        predictions = cross_val_predict(classifier, features[:, mask], problem.labels, cv=split)
        error_rate = (predictions != problem.labels).mean()
        return (1 - SIZE_PENALTY) * error_rate + SIZE_PENALTY * mask.mean()

    return compute_cost


def search_with_mealpy(name, cost_function, feature_count, max_evaluations, seed):
    """Return the lowest cost and the number of evaluations."""
    costs = []
    calibration_calls = 0
    rng = np.random.default_rng(seed)

    def evaluate_point(point):
        if len(costs) == max_evaluations:
            raise BudgetExhaustedError
        mask = point > 0.5
        costs.append(cost_function(mask) if mask.any() else 1.0)
        return costs[-1]

    def count_call(point):
        nonlocal calibration_calls
        calibration_calls += 1
        return rng.random()

    def run_optimizer(objective, iteration_count):
        bounds = mealpy.FloatVar(lb=[0.0] * feature_count, ub=[1.0] * feature_count)
        task = {"obj_func": objective, "bounds": bounds, "minmax": "min", "log_to": None}
        MEALPY_OPTIMIZERS[name](epoch=iteration_count, pop_size=POPULATION).solve(task, seed=seed)

    # Some optimizers evaluate an agent several times per iteration, so count the calls first.
    run_optimizer(count_call, CALIBRATION_ITERATIONS)
    iteration_count = math.ceil(
        CALIBRATION_ITERATIONS * (max_evaluations - POPULATION) / (calibration_calls - POPULATION)
    )
    with suppress(BudgetExhaustedError):
        run_optimizer(evaluate_point, max(iteration_count, 2))
    return min(costs), len(costs)


def search_with_bubblenet(name, cost_function, feature_count, evaluation_count, seed):
    """Return the lowest cost."""
    searcher = create_mask_searcher(name, feature_count, POPULATION, evaluation_count, seed)
    return search_masks(searcher, cost_function).best_costs[-1]


def compare_speed(problem, max_evaluations):
    image_count, feature_count = problem.features.shape
    start_time = time.perf_counter()
    mealpy_cost, evaluation_count = search_with_mealpy(
        "gwo", create_sklearn_cost_function(problem), feature_count, max_evaluations, 0
    )
    mealpy_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    bubblenet_cost = search_with_bubblenet(
        "gwo", MaskCost(*problem, SIZE_PENALTY), feature_count, evaluation_count, 0
    )
    bubblenet_seconds = time.perf_counter() - start_time
    print(f"GWO, {evaluation_count} masks of {feature_count} features on {image_count} images")
    print(f"mealpy: {mealpy_seconds:.1f} s, cost {mealpy_cost:.4f}")
    print(f"bubblenet: {bubblenet_seconds:.1f} s, cost {bubblenet_cost:.4f}")
    print(f"Speedup: {mealpy_seconds / bubblenet_seconds:.1f}")


def compare_costs(problem, max_evaluations, seed_count):
    feature_count = problem.features.shape[1]
    cost_function = MaskCost(*problem, SIZE_PENALTY)
    mean_costs = []
    print("Mean cost   mealpy  bubblenet")
    for name in MEALPY_OPTIMIZERS:
        costs = []
        for seed in range(seed_count):
            mealpy_cost, evaluation_count = search_with_mealpy(
                name, cost_function, feature_count, max_evaluations, seed
            )
            bubblenet_cost = search_with_bubblenet(
                name, cost_function, feature_count, evaluation_count, seed
            )
            costs.append((mealpy_cost, bubblenet_cost))
        mean_costs.append(np.mean(costs, axis=0))
        print_cost_row(name, *mean_costs[-1])
    print_cost_row("all", *np.mean(mean_costs, axis=0))


def print_cost_row(name, mealpy_cost, bubblenet_cost):
    print(f"{name:<10}  {mealpy_cost:.4f}  {bubblenet_cost:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["speed", "cost"])
    parser.add_argument("table")
    parser.add_argument("--evaluations", type=int, default=500)
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    problem = load_problem(options.table, options.images)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        if options.comparison == "speed":
            compare_speed(problem, options.evaluations)
        else:
            compare_costs(problem, options.evaluations, options.seeds)


if __name__ == "__main__":
    main()
