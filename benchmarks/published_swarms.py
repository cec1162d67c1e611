"""Compare the published swarms with mealpy's implementations, at equal evaluation counts.

    pip install --no-deps mealpy
    python benchmarks/published_swarms.py

Prints a Markdown table, and exits with an error if a method's final error exceeds
MAX_ERROR_RATIO times mealpy's.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import mealpy
import numpy as np

from bubblenet.search import Float, Optimizer, Space, Swarm, create
from bubblenet.search.dimensions import Array
from bubblenet.search.swarms.aso import ASO
from bubblenet.search.swarms.sca import SCA

POPULATION = 10
MAX_ERROR_RATIO = 3
PILOT_EPOCH_COUNT = 5

Objective = Callable[[Array], float]

OBJECTIVES: dict[str, Objective] = {
    "sphere": lambda z: (z**2).sum(),
    "rastrigin": lambda z: (z**2 + 10 - 10 * np.cos(2 * np.pi * z)).sum(),
    "rosenbrock": lambda z: (100 * (z[1:] + 1 - (z[:-1] + 1) ** 2) ** 2 + z[:-1] ** 2).sum(),
}

# The settings match bubblenet's defaults, within the ranges that mealpy accepts.
MEALPY_OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "woa": (mealpy.WOA.OriginalWOA, {}),
    "gwo": (mealpy.GWO.OriginalGWO, {}),
    "sca": (mealpy.SCA.OriginalSCA, {}),
    "mpa": (mealpy.MPA.OriginalMPA, {}),
    "aso": (mealpy.ASO.OriginalASO, {"alpha": 50, "beta": 0.2}),
    "hho": (mealpy.HHO.OriginalHHO, {}),
    "bat": (mealpy.BA.OriginalBA, {"pf_max": 5.0}),
    "firefly": (mealpy.FFA.OriginalFFA, {"gamma": 0.99, "beta_base": 1, "alpha_damp": 0.97}),
    "ga": (mealpy.GA.BaseGA, {"pc": 0.8, "pm": 0.1}),
}
SEARCHERS_NOT_IN_MEALPY = ["cwoa", "dcwoa", "adscfgwo", "boa", "random"]


class MealpyRulesMixin(Swarm):
    """Adds mealpy's two rules: greedy acceptance, and resampling of out-of-bounds coordinates."""

    def _move_agent(self, agent: int) -> Array:
        point = super()._move_agent(agent)
        return np.where((point < 0) | (point > 1), self.rng.random(len(point)), point)

    def _accepts_position(self, agent: int, point: Array, loss: float) -> bool:
        return loss < self.losses[agent]


# MAX_ERROR_RATIO applies to these variants, because mealpy's rules change the errors severalfold.
VARIANTS_WITH_MEALPY_RULES = {
    "sca": type("SCA", (MealpyRulesMixin, SCA), {}),
    "aso": type("ASO", (MealpyRulesMixin, ASO), {}),
}


def shift_objective(objective: Objective, dimension_count: int, seed: int) -> Objective:
    """Map `objective` to the unit cube, with its optimum away from the centre and the corners."""
    rng = np.random.default_rng([seed, dimension_count])
    optimum = 0.5 + rng.choice([-1, 1], dimension_count) * rng.uniform(0.1, 0.35, dimension_count)
    return lambda point: float(objective(10 * (point - optimum)))


def run_bubblenet(
    factory: Callable[..., Optimizer],
    objective: Objective,
    dimension_count: int,
    budget: int,
    seed: int,
) -> float:
    space = Space({f"x{index}": Float(0, 1) for index in range(dimension_count)})
    optimizer = factory(space, budget=budget, seed=seed)
    for _ in range(budget):
        candidate = optimizer.ask()
        optimizer.tell(candidate, objective(candidate.point))
    return optimizer.best_loss


def run_mealpy(
    name: str, objective: Objective, dimension_count: int, budget: int, seed: int
) -> float:
    optimizer_class, settings = MEALPY_OPTIMIZERS[name]

    def run_epochs(epoch_count: int) -> list[float]:
        losses: list[float] = []

        def record_loss(point: Array) -> float:
            losses.append(objective(point))
            return losses[-1]

        bounds = mealpy.FloatVar(lb=[0.0] * dimension_count, ub=[1.0] * dimension_count)
        problem = {"obj_func": record_loss, "bounds": bounds, "minmax": "min", "log_to": None}
        optimizer = optimizer_class(epoch=epoch_count, pop_size=POPULATION, **settings)
        optimizer.solve(problem, seed=seed)
        return losses

    # Some methods evaluate an agent several times per epoch. Measure that in a pilot run, so that
    # their schedules also end at the budget.
    evaluations_per_epoch = (len(run_epochs(PILOT_EPOCH_COUNT)) - POPULATION) / PILOT_EPOCH_COUNT
    epoch_count = max(round((budget - POPULATION) / evaluations_per_epoch), 1)
    return min(run_epochs(epoch_count)[:budget])


def print_comparison_row(label: str, errors: Array, mealpy_errors: Array) -> float:
    """Print a table row, and return the geometric mean of `errors` / `mealpy_errors`."""
    ratio = np.exp(np.log(errors / mealpy_errors).mean())
    values = [*np.column_stack([errors, mealpy_errors]).ravel(), ratio]
    cells = ("" if np.isnan(value) else f"{float(f'{value:.3g}'):g}" for value in values)
    print(f"| {label} |", " | ".join(cells), "|", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--dimensions", type=int, default=10)
    parser.add_argument("--budget", type=int, default=500)
    options = parser.parse_args()

    def measure_median_errors(run_search: Callable[..., float], method: Any) -> Array:
        errors = np.empty((options.seeds, len(OBJECTIVES)))
        for seed in range(options.seeds):
            for column, objective in enumerate(OBJECTIVES.values()):
                shifted = shift_objective(objective, options.dimensions, seed)
                errors[seed, column] = run_search(
                    method, shifted, options.dimensions, options.budget, seed
                )
        return np.median(errors, axis=0)

    print("| Searcher |", " | ".join(f"{name} | mealpy" for name in OBJECTIVES), "| Ratio |")
    print("|---" * (2 * len(OBJECTIVES) + 2) + "|")
    failed_names = []
    for name in [*MEALPY_OPTIMIZERS, *SEARCHERS_NOT_IN_MEALPY]:
        mealpy_errors = np.full(len(OBJECTIVES), np.nan)
        if name in MEALPY_OPTIMIZERS:
            mealpy_errors = measure_median_errors(run_mealpy, name)
        errors = measure_median_errors(run_bubblenet, partial(create, name))
        ratio = print_comparison_row(f"`{name}`", errors, mealpy_errors)
        if name in VARIANTS_WITH_MEALPY_RULES:
            errors = measure_median_errors(run_bubblenet, VARIANTS_WITH_MEALPY_RULES[name])
            ratio = print_comparison_row(f"`{name}`, mealpy's rules", errors, mealpy_errors)
        if ratio > MAX_ERROR_RATIO:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"The error exceeds {MAX_ERROR_RATIO} times mealpy's: {', '.join(failed_names)}.")


if __name__ == "__main__":
    main()
