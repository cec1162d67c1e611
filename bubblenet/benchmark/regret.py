"""Compute simple regret as a function of the budget spent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bubblenet.benchmark.problem import Problem
from bubblenet.config.schema import Config
from bubblenet.search.dimensions import Array
from bubblenet.storage.comparison import SearchRecord

CURVE_POINT_COUNT = 200


@dataclass(frozen=True)
class ProblemRegrets:
    """The regrets of all searches on one problem."""

    problem: Problem
    reference_loss: float  # The loss whose regret is zero.
    best_losses: Array  # By seed and searcher. NaN for a search with no last-stage result.
    curves: Array  # By seed, searcher and budget point. NaN before a search's first result.

    @property
    def final_regrets(self) -> Array:
        return self.curves[..., -1]

    @property
    def is_optimum_known(self) -> bool:
        return self.reference_loss == self.problem.optimum


def compute_budget_points(config: Config, records: Sequence[SearchRecord]) -> Array:
    """Return the curves' x values: minutes if there is a time limit, and otherwise trials."""
    if config.minutes is not None:
        return np.linspace(0, config.minutes, CURVE_POINT_COUNT + 1)[1:]
    # A search of a small space can end before `config.trials`.
    max_trial_count = max(record.stages.count(0) for record in records)
    return np.unique(np.linspace(1, max_trial_count, CURVE_POINT_COUNT).round())


def compute_regrets(
    problem: Problem,
    records: Sequence[Sequence[SearchRecord]],
    budget_points: Array,
    is_time_budget: bool,
) -> ProblemRegrets | None:
    """Compute regret curves from `records`, which are indexed by seed and searcher.

    Returns None if no search has a result at the last stage.
    """
    results = [
        [_get_last_stage_results(problem, record, is_time_budget) for record in seed_records]
        for seed_records in records
    ]
    all_losses = np.concatenate([losses for seed_results in results for _, losses in seed_results])
    if not len(all_losses):
        return None
    loss_curves = np.array(
        [
            [_compute_best_so_far(costs, losses, budget_points) for costs, losses in seed_results]
            for seed_results in results
        ]
    )
    best_losses = loss_curves[..., -1].copy()
    # Omitting a search that has no result would reward its searcher for failing.
    loss_curves[np.isnan(best_losses)] = all_losses.max()
    reference_loss = float(all_losses.min())
    if problem.optimum is not None:
        reference_loss = float(min(reference_loss, problem.optimum))
    unit = 1.0 if problem.regret_scale is None else problem.regret_scale / 100
    curves = (loss_curves - reference_loss) / unit
    return ProblemRegrets(problem, reference_loss, best_losses, curves)


def _get_last_stage_results(
    problem: Problem, record: SearchRecord, is_time_budget: bool
) -> tuple[Array, Array]:
    """Return the cumulative cost and the loss of each successful job of the last stage."""
    stages = np.array(record.stages)
    losses = np.array(record.losses, dtype=float)
    costs = np.array(record.finish_times) / 60 if is_time_budget else np.cumsum(stages == 0)
    mask = (stages == len(problem.stage_costs) - 1) & ~np.isnan(losses)
    return costs[mask], losses[mask]


def _compute_best_so_far(costs: Array, losses: Array, budget_points: Array) -> Array:
    result_counts = np.searchsorted(costs, budget_points, side="right")
    result_counts[-1] = len(costs)  # The last point includes every result, despite rounding.
    return np.fmin.accumulate(np.append(np.nan, losses))[result_counts]
