"""The text of a searcher comparison, shared by the terminal and the HTML report."""

import math
from collections.abc import Iterator
from typing import Any

from bubblenet.metrics.comparison import ALPHA, compute_min_block_count
from bubblenet.report.formatting import format_count

Summary = dict[str, Any]

MAX_COST_RATIO = 1.1  # A larger ratio of the highest to the lowest searcher cost triggers a note.
RANKING_ALIGNMENTS = "<>>><"


def format_number(value: float | None) -> str:
    """Return `value` with three significant digits, or as an integer from 1,000 to 10 million."""
    if value is None:
        return "n/a"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}"  # Adding 0.0 converts -0.0 to 0.0.


def format_budget(setup: dict[str, Any]) -> str:
    limits = []
    if setup["trials"]:
        limits.append(format_count(setup["trials"], "trial"))
    if setup["minutes"]:
        limits.append(f"{setup['minutes']:g} simulated minutes")
    workers = format_count(setup["simulated_workers"], "simulated worker")
    return f"{' or '.join(limits)} on {workers} for each search"


def count_blocks(summary: Summary) -> int:
    """Return the number of (task, seed) pairs, which are the blocks of the paired tests."""
    return len(summary["tasks"]) * summary["setup"]["seeds"]


def get_regret_label(summary: Summary) -> str:
    return "Regret (%)" if summary["regret_unit"] == "percent" else "Regret"


def describe_regret(summary: Summary) -> str:
    """Return the definition of regret that applies to the comparison."""
    if summary["regret_unit"] == "percent":
        return (
            "Regret is a search's best loss minus the table's minimum, as a percentage of the "
            "distance from that minimum to the table's median (or to its maximum, if the median "
            "equals the minimum)."
        )
    (task,) = summary["tasks"]
    reference = f"{task['reference']:.6g}"
    if task["optimum_known"]:
        return f"Regret is a search's best loss minus the stated optimum, {reference}."
    return (
        f"The optimum is unknown, so regret is a search's best loss minus {reference}, the lowest "
        "loss in this comparison. This underestimates the true regret by a constant, which does "
        "not affect ranks, differences or tests."
    )


def describe_swarm(swarm: dict[str, Any] | None) -> str:
    if swarm is None:
        return "no swarm"
    mode = "synchronous" if swarm["synchronous"] else "asynchronous"
    return f"{mode}, {swarm['population']} agents"


def is_significant(pair: dict[str, Any]) -> bool:
    return pair["p_holm"] is not None and pair["p_holm"] < ALPHA


def format_ranking(summary: Summary) -> str:
    """Return a plain-text table of each searcher's mean rank and regret."""
    rows = [["Searcher", "Mean rank", f"{get_regret_label(summary)}: mean", "median", "Swarm"]]
    for searcher in summary["searchers"]:
        rows.append(
            [
                searcher["name"],
                f"{searcher['mean_rank']:.2f}",
                format_number(searcher["regret"]["mean"]),
                format_number(searcher["regret"]["median"]),
                describe_swarm(searcher["swarm"]) if searcher["swarm"] else "",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = zip(row, RANKING_ALIGNMENTS, widths, strict=True)
        lines.append("  ".join(f"{text:{align}{width}}" for text, align, width in cells).rstrip())
    return "\n".join(lines)


def format_verdict(summary: Summary) -> str:
    """Return the conclusion: the best-ranked searcher, and its paired tests against the others."""
    searchers = summary["searchers"]
    tasks = summary["tasks"]
    task_description = tasks[0]["name"] if len(tasks) == 1 else f"{len(tasks)} tasks"
    scope = f"{task_description} with {format_count(summary['setup']['seeds'], 'seed')}"
    if all(pair["ties"] == count_blocks(summary) for pair in summary["pairs"]):
        return f"All searchers tied in every search, on {scope}. Use fewer trials or a harder task."
    best_rank = searchers[0]["mean_rank"]
    best_names = [searcher["name"] for searcher in searchers if searcher["mean_rank"] == best_rank]
    verb = "has" if len(best_names) == 1 else "share"
    ranking = f"{_join_names(best_names)} {verb} the best mean rank ({best_rank:.2f}) on {scope}."
    if count_blocks(summary) == 1:
        return f"{ranking} One seed allows no significance test, so this may be due to chance."
    return f"{ranking} {_describe_best_searcher_tests(summary)}"


def list_notes(summary: Summary) -> list[str]:
    """Return the limitations of the comparison."""
    notes = [
        *_generate_power_notes(summary),
        *_generate_failure_notes(summary),
        *_generate_budget_notes(summary),
    ]
    for task in summary["tasks"]:
        notes += task["notes"]
        if task["stated_optimum"] is not None and not task["optimum_known"]:
            notes.append(
                f"A search found a loss below the stated optimum of {task['stated_optimum']:g}."
            )
    if unused_count := summary["other_saved_searches"]:
        notes.append(
            f"Saved searches in the output directory that are not part of this comparison: "
            f"{unused_count:,}."
        )
    return notes


def _describe_best_searcher_tests(summary: Summary) -> str:
    searchers = summary["searchers"]
    names_by_outcome: dict[str, list[str]] = {}
    for pair in summary["pairs"][: len(searchers) - 1]:  # The best searcher's pairs come first.
        if not is_significant(pair):
            outcome = "different from"
        elif (pair["rank_biserial"] or 0) > 0:
            outcome = "better than"
        else:
            outcome = "worse than"
        names_by_outcome.setdefault(outcome, []).append(pair["second"])
    clauses = []
    for outcome, names in sorted(names_by_outcome.items()):
        qualifier = "not significantly" if outcome == "different from" else "significantly"
        clauses.append(f"{qualifier} {outcome} {_join_names(names)}")
    return (
        f"{searchers[0]['name']} is {', and '.join(clauses)} "
        f"(paired Wilcoxon tests, Holm-corrected, at the {ALPHA:.0%} level)."
    )


def _generate_power_notes(summary: Summary) -> Iterator[str]:
    searcher_count = len(summary["searchers"])
    min_block_count = compute_min_block_count(searcher_count)
    if count_blocks(summary) < min_block_count:
        min_seed_count = math.ceil(min_block_count / len(summary["tasks"]))
        yield (
            "There are too few seeds for any difference to be significant, even if one searcher "
            f"always wins. A comparison of {searcher_count} searchers requires "
            f"{format_count(min_seed_count, 'seed')}; increase --seeds to add them."
        )


def _generate_failure_notes(summary: Summary) -> Iterator[str]:
    if failed_count := sum(search["failed_stages"] for search in summary["searches"]):
        total_count = sum(search["stages"] for search in summary["searches"])
        yield (
            f"{failed_count:,} of {total_count:,} evaluations failed and were charged to the "
            f"budget. The most frequent cause: {next(iter(summary['failure_causes']))}"
        )
    incomplete_searchers = [
        f"{searcher['name']} ({searcher['without_result']} of {count_blocks(summary)})"
        for searcher in summary["searchers"]
        if searcher["without_result"]
    ]
    if incomplete_searchers:
        yield (
            f"Some searches by {_join_names(incomplete_searchers)} have no result at the last "
            "stage. Each is assigned the worst last-stage loss observed on its task, so ranks are "
            "more reliable than means."
        )
    if excluded_tasks := summary["tasks_without_result"]:
        yield (
            "Excluded, because no search has a result at the last stage: "
            f"{_join_names(excluded_tasks)}."
        )


def _generate_budget_notes(summary: Summary) -> Iterator[str]:
    searchers = summary["searchers"]
    names = [searcher["name"] for searcher in searchers if _is_within_first_population(searcher)]
    if names:
        yield (
            f"The budget ended within the initial population of {_join_names(names)}, which is "
            "equivalent to random search. Increase --trials, or reduce the population."
        )
    if summary["setup"]["minutes"] is not None:
        return
    cheapest, *_, costliest = sorted(searchers, key=lambda searcher: searcher["relative_cost"])
    cost_ratio = costliest["relative_cost"] / cheapest["relative_cost"]
    if cost_ratio > MAX_COST_RATIO:
        yield (
            f"Equal trial counts had unequal training costs: {costliest['name']} used "
            f"{cost_ratio:.2f} times as much as {cheapest['name']}. Use --minutes to give each "
            "searcher the same time."
        )


def _is_within_first_population(searcher: dict[str, Any]) -> bool:
    swarm = searcher["swarm"]
    if not swarm or swarm["guided"]:
        return False
    return searcher["effort"]["trials"] <= swarm["population"]


def _join_names(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
