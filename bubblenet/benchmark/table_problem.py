"""A tabular benchmark: every result is looked up, so a search needs no training."""

import hashlib
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.benchmark.problem import EvaluateFn, Problem
from bubblenet.errors import InputError
from bubblenet.search import Choice, Ordinal, Space
from bubblenet.search.dimensions import Array
from bubblenet.search.schedulers.protocol import Job
from bubblenet.search.schedulers.simulation import JobEvaluation
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler

# On a sparser grid, a search mostly measures how well a searcher finds rows that exist.
MIN_GRID_COVERAGE = 0.25

Levels = Mapping[str, Sequence[Any]]  # The values of each parameter.


@dataclass(frozen=True, kw_only=True)
class TableProblem(Problem):
    """A problem whose losses and durations are precomputed on a grid."""

    levels: Levels
    losses: Array  # By flat grid index and stage. NaN is a failed trial.
    seconds: Array  # Indexed like `losses`.
    has_timings: bool  # Whether `seconds` was measured. Otherwise each stage takes one unit.

    def open_evaluator(
        self, seed: int, scheduler: SuccessiveHalvingScheduler, heartbeat: Callable[[], float]
    ) -> AbstractContextManager[EvaluateFn]:
        return nullcontext(self._look_up_job)

    def _look_up_job(self, job: Job) -> JobEvaluation:
        grid_index = 0
        for name, values in self.levels.items():
            grid_index = grid_index * len(values) + values.index(job.params[name])
        loss = float(self.losses[grid_index, job.stage])
        seconds = float(self.seconds[grid_index, job.stage])
        if math.isnan(loss):
            error = "the table has no loss for this configuration"
            return JobEvaluation(None, seconds, error=error)
        return JobEvaluation(loss, seconds)


def create_table_problem(
    name: str,
    levels: Levels,
    level_indices: NDArray[np.int64],
    stages: NDArray[np.int64],
    losses: Array,
    seconds: Array | None,
) -> TableProblem:
    """Build a problem from the rows of a table. Repeated rows are averaged.

    Args:
        name: The table's name.
        levels: The values of each parameter.
        level_indices: For each row and parameter, the index of its value in `levels`.
        stages: The stage index of each row.
        losses: The loss of each row, or NaN for a failure.
        seconds: The duration of each row, if known.

    Raises:
        InputError: If the rows cover too little of the grid, or no configuration is complete.
    """
    grid_indices = _compute_grid_indices(name, levels, level_indices)
    grid_size = math.prod(len(values) for values in levels.values())
    stage_count = int(stages.max()) + 1

    def compute_cell_means(values: Array) -> Array:
        is_finite = np.isfinite(values)
        cells = (grid_indices * stage_count + stages)[is_finite]
        sums = np.bincount(cells, values[is_finite], grid_size * stage_count)
        counts = np.bincount(cells, minlength=grid_size * stage_count)
        return (sums / np.where(counts, counts, np.nan)).reshape(grid_size, stage_count)

    mean_losses = _restore_ties(compute_cell_means(losses))
    # Only a configuration with a loss at every stage can be promoted to the last one.
    final_losses = mean_losses[np.isfinite(mean_losses).all(axis=1), -1]
    if not len(final_losses):
        raise InputError(f"{name} has no configuration with a loss at every stage.")
    mean_seconds = compute_cell_means(np.ones(len(losses)) if seconds is None else seconds)
    stage_costs = np.nanmean(mean_seconds, axis=0)
    best_loss, median_loss, worst_loss = np.quantile(final_losses, [0, 0.5, 1]).tolist()
    digest = hashlib.sha256(repr(levels).encode() + mean_losses.tobytes() + mean_seconds.tobytes())
    notes = []
    if len(final_losses) < grid_size:
        notes.append(
            f"{name} has no loss for {grid_size - len(final_losses):,} of its {grid_size:,} "
            "configurations. Each of those counts as a failed trial."
        )
    return TableProblem(
        name=name,
        space=Space({key: _create_dimension(values) for key, values in levels.items()}),
        identity={f"the digest of table {name}": digest.hexdigest()[:12]},
        stage_costs=stage_costs.tolist(),
        # Tables of one family share a space, and equal seeds would make their blocks dependent.
        first_seed=zlib.crc32(name.encode()),
        optimum=best_loss,
        regret_scale=(median_loss - best_loss) or (worst_loss - best_loss) or 1.0,
        notes=notes,
        levels=levels,
        losses=mean_losses,
        seconds=np.where(np.isnan(mean_seconds), stage_costs, mean_seconds),
        has_timings=seconds is not None,
    )


def _compute_grid_indices(
    name: str, levels: Levels, level_indices: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return each row's flat grid index. Raises InputError if coverage is too low."""
    shape = [len(values) for values in levels.values()]
    grid_size = math.prod(shape)
    min_count = MIN_GRID_COVERAGE * grid_size
    configuration_count = len(level_indices)
    if configuration_count >= min_count:  # Otherwise the flat indices could overflow.
        grid_indices = np.ravel_multi_index(tuple(level_indices.T), shape)
        configuration_count = len(np.unique(grid_indices))
        if configuration_count >= min_count:
            return grid_indices
    largest_column = max(levels, key=lambda column: len(levels[column]))
    raise InputError(
        f"{name} has at most {configuration_count:,} of the {grid_size:,} combinations of its "
        f"parameters, and needs {MIN_GRID_COVERAGE:.0%}. Every column except loss, stage and "
        "seconds is read as a parameter, so delete any that is not one. The column with the most "
        f"values is '{largest_column}' ({len(levels[largest_column]):,})."
    )


def _restore_ties(means: Array) -> Array:
    """Merge means that differ only by rounding error, which a rank test would count as a win."""
    values = np.unique(means)
    is_distinct = ~np.isclose(values, np.append(np.nan, values[:-1]), rtol=1e-13, atol=0)
    distinct_values = values[is_distinct]
    return distinct_values[np.searchsorted(distinct_values, means, side="right") - 1]


def _create_dimension(values: Sequence[Any]) -> Choice | Ordinal:
    return Choice(values) if isinstance(values[0], str) else Ordinal(values)
