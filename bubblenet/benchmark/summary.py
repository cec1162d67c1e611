"""Build a comparison's summary.json, from which its report is rendered."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from bubblenet.benchmark.problem import Problem
from bubblenet.benchmark.regret import ProblemRegrets, compute_budget_points, compute_regrets
from bubblenet.benchmark.request import ComparisonRequest
from bubblenet.errors import RunError
from bubblenet.metrics import comparison as statistics
from bubblenet.search.dimensions import Array
from bubblenet.storage.comparison import COMPARISON_FORMAT, SearchKey, SearchRecord

Summary = dict[str, Any]

EFFORT_KEYS = ("trials", "stages", "failed_stages", "cost", "clock", "searcher_seconds")
MAX_FAILURE_CAUSES = 3


def build_summary(
    request: ComparisonRequest,
    problems: Sequence[Problem],
    records: Mapping[SearchKey, SearchRecord],
    saved_count: int,
) -> Summary:
    """Compute regrets and statistical tests, and list the searchers in order of mean rank.

    `saved_count` is the number of searches in the output directory, including unrequested ones.

    Raises:
        RunError: If no search has a result at the last stage.
    """
    labels = sorted(request.searchers)
    seeds = range(request.seed_count)
    is_time_budget = request.config.minutes is not None
    budget_points = compute_budget_points(request.config, list(records.values()))
    all_regrets = []
    for problem in problems:
        grid = [
            [records[SearchKey(problem.name, label, seed)] for label in labels] for seed in seeds
        ]
        if regrets := compute_regrets(problem, grid, budget_points, is_time_budget):
            all_regrets.append(regrets)
    if not all_regrets:
        raise RunError("No search has a result at the last stage. Increase --trials or --minutes.")

    # These two are indexed by problem, seed and searcher.
    final_regrets = np.array([regrets.final_regrets for regrets in all_regrets])
    ranks = statistics.compute_ranks(final_regrets)
    order = np.lexsort((final_regrets.mean(axis=(0, 1)), ranks.mean(axis=(0, 1)))).tolist()
    ranked_labels = [labels[searcher_index] for searcher_index in order]
    blocks = final_regrets[..., order].reshape(-1, len(labels))  # A row for each problem and seed.
    searches = [
        _summarize_search(
            records[SearchKey(regrets.problem.name, labels[searcher_index], seed)],
            best_loss=regrets.best_losses[seed, searcher_index],
            regret=final_regrets[problem_index, seed, searcher_index],
            rank=ranks[problem_index, seed, searcher_index],
        )
        for problem_index, regrets in enumerate(all_regrets)
        for seed in seeds
        for searcher_index in order
    ]
    # Normalise within each problem, or the most expensive problem would dominate the mean.
    costs = np.reshape([search["cost"] for search in searches], final_regrets.shape).mean(axis=1)
    relative_costs = (costs / costs.mean(axis=1, keepdims=True)).mean(axis=0).tolist()
    error_counts = sum((Counter(record.errors) for record in records.values()), Counter())
    versions = {item for record in records.values() for item in record.versions.items()}
    mean_curves = np.mean([regrets.curves for regrets in all_regrets], axis=0)
    names_with_result = {regrets.problem.name for regrets in all_regrets}
    summary = {
        "format": COMPARISON_FORMAT,
        "setup": {**request.setup, "seeds": request.seed_count},
        "regret_unit": "loss" if problems[0].regret_scale is None else "percent",
        "searchers": [
            _summarize_searcher(
                request, label, searches[index :: len(labels)], relative_costs[index]
            )
            for index, label in enumerate(ranked_labels)
        ],
        "anova": _to_dict(statistics.run_anova(blocks)),
        "friedman": _to_dict(statistics.run_friedman_test(blocks)),
        "friedman_over_tasks": _to_dict(statistics.run_friedman_test(final_regrets.mean(axis=1))),
        "pairs": [
            {
                **asdict(pair),
                "first": ranked_labels[pair.first],
                "second": ranked_labels[pair.second],
            }
            for pair in statistics.compare_pairs(blocks)
        ],
        "tasks": [_summarize_problem(regrets, order, ranked_labels) for regrets in all_regrets],
        "tasks_without_result": sorted({problem.name for problem in problems} - names_with_result),
        "failure_causes": dict(error_counts.most_common(MAX_FAILURE_CAUSES)),
        "other_saved_searches": saved_count - len(records),
        "versions": sorted(versions),
        "curve_axis": "minutes" if is_time_budget else "trials",
        "curve_points": budget_points.tolist(),
        "curves": _summarize_curves(mean_curves[:, order], ranked_labels),
        "searches": searches,
    }
    # The round trip makes the returned summary equal to the one that is read back from disk.
    return json.loads(json.dumps(summary, allow_nan=False))


def _summarize_search(
    record: SearchRecord, best_loss: float, regret: float, rank: float
) -> dict[str, Any]:
    return {
        **record.key._asdict(),
        "best_loss": _to_json_numbers(best_loss),
        "regret": float(regret),
        "rank": float(rank),
        "trials": record.stages.count(0),
        "stages": len(record.stages),
        "failed_stages": record.losses.count(None),
        "cost": record.cost,
        "clock": max(record.finish_times, default=0.0),
        "searcher_seconds": record.searcher_seconds,
        "best_params": record.best_params,
    }


def _summarize_searcher(
    request: ComparisonRequest, label: str, searches: list[dict[str, Any]], relative_cost: float
) -> dict[str, Any]:
    def get_column(key: str) -> Array:
        return np.array([search[key] for search in searches], dtype=float)

    return {
        "name": label,
        "mean_rank": float(get_column("rank").mean()),
        "regret": statistics.describe_sample(get_column("regret")),
        "without_result": int(np.isnan(get_column("best_loss")).sum()),
        "effort": {key: float(get_column(key).mean()) for key in EFFORT_KEYS},
        "relative_cost": relative_cost,
        "swarm": request.swarm_settings[label],
    }


def _summarize_problem(
    regrets: ProblemRegrets, order: list[int], ranked_labels: list[str]
) -> dict[str, Any]:
    problem = regrets.problem
    space_size = problem.space.count()
    return {
        "name": problem.name,
        "parameters": list(problem.space),
        "configurations": int(space_size) if np.isfinite(float(space_size)) else None,
        "stages": len(problem.stage_costs),
        "stated_optimum": problem.optimum,
        "optimum_known": regrets.is_optimum_known,
        "reference": regrets.reference_loss,
        "scale": problem.regret_scale,
        "notes": list(problem.notes),
        "curves": _summarize_curves(regrets.curves[:, order], ranked_labels),
    }


def _summarize_curves(curves: Array, labels: list[str]) -> dict[str, dict[str, Any]]:
    """Return each searcher's mean over seeds, with a 95% bootstrap interval.

    A point is None until every seed has a result.
    """
    low, high = statistics.compute_bootstrap_interval(curves)
    series = {"mean": curves.mean(axis=0), "low": low, "high": high}
    return {
        label: {name: _to_json_numbers(values[index]) for name, values in series.items()}
        for index, label in enumerate(labels)
    }


def _to_json_numbers(values: Any) -> Any:
    """Convert a NumPy scalar or array to Python numbers, with None for NaN."""
    return np.ma.masked_invalid(values).tolist()


def _to_dict(test_result: Any) -> dict[str, Any] | None:
    return None if test_result is None else asdict(test_result)
