"""Write report.md and curves.png from the speed benchmark's saved results."""

import argparse
from pathlib import Path

import numpy as np
from arms import ARMS, COMPARED_ARMS
from paired_comparison import (
    RESAMPLE_COUNT,
    Pair,
    bootstrap_difference,
    compute_seconds_to_match,
    pair_results,
)
from plot import plot_curves
from results import Result, ResultsByArm, load_results

MAX_BACKGROUND_CORES = 0.1  # More background load than this makes an arm's time unreliable.
USAGE_COLUMNS = {  # Title and format spec, by metadata key.
    "seconds": ("Total time (s)", ".0f"),
    "first_stage_seconds": ("Start-up (s)", ".0f"),
    "training_share": ("Worker occupancy after start-up", ".0%"),
    "cpu_utilisation_after_start": ("CPU use after start-up", ".0%"),
    "cpu_utilisation": ("CPU use overall", ".0%"),
    "peak_memory_gb": ("Peak memory (GB)", ".1f"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="The --out of run.py.")
    directory = parser.parse_args().directory
    saved_results = load_results(directory)
    results_by_arm = {
        arm: dict(sorted(saved_results[arm].items())) for arm in ARMS if arm in saved_results
    }
    if not results_by_arm:
        parser.error(f"{directory} contains no results; run run.py with it as --out")
    plot_curves(results_by_arm, directory / "curves.png")
    blocks = [
        "# Speed benchmark",
        *_format_warnings(results_by_arm),
        "## Test accuracy and log loss",
        _format_score_table(results_by_arm),
        "![Test accuracy and log loss against time](curves.png)",
        *_format_comparisons(results_by_arm),
        "## Time, cores and memory",
        _format_usage_table(results_by_arm),
        "## Hardware and code",
        _format_provenance_table(results_by_arm),
    ]
    text = "\n\n".join(blocks) + "\n"
    (directory / "report.md").write_text(text, encoding="utf-8")
    print(text, end="")


def _format_warnings(results_by_arm: ResultsByArm) -> list[str]:
    warnings = []
    for name, metadata in _list_runs(results_by_arm):
        budget_seconds = 60 * ARMS[metadata["arm"]].minutes * metadata["scale"]
        overrun_seconds = metadata["curve"][-1]["seconds"] - budget_seconds
        if metadata["scale"] != 1:
            warnings.append(f"{name} ran with --scale {metadata['scale']:g}.")
        if overrun_seconds > 1:
            warnings.append(f"{name} exceeded its time limit by {overrun_seconds:.0f} s.")
        if metadata["failed"]:
            warnings.append(f"{name} had {metadata['failed']} failed trials or stages.")
        if metadata["arm"] == "tuned" and metadata["actors"] > 2:
            warnings.append(f"{name} started {metadata['actors']} actors, expected 2.")
        if metadata["other_cores"] > MAX_BACKGROUND_CORES:
            warnings.append(f"{name} had a background load of {metadata['other_cores']:.2f} cores.")
    return ["\n".join(f"- {warning}" for warning in warnings)] if warnings else []


def _format_mean_scores(results: list[Result]) -> str:
    accuracy, log_loss = np.mean([result.scores[-1] for result in results], axis=0)
    return f"{accuracy:.1%}, {log_loss:.3f}"


def _format_score_table(results_by_arm: ResultsByArm) -> str:
    seeds = sorted({seed for results in results_by_arm.values() for seed in results})
    rows = []
    for arm, results in results_by_arm.items():
        cells = [_format_mean_scores([results[seed]]) if seed in results else "" for seed in seeds]
        rows.append([arm, *cells, _format_mean_scores(list(results.values()))])
    return _format_table(["Arm", *(f"Seed {seed}" for seed in seeds), "Mean"], rows)


def _format_comparisons(results_by_arm: ResultsByArm) -> list[str]:
    difference_rows = []
    ratio_rows = []
    notes = []
    for arm, baseline_arm in COMPARED_ARMS:
        pairs, mismatches = pair_results(
            results_by_arm.get(arm, {}), results_by_arm.get(baseline_arm, {})
        )
        for seed, keys in mismatches.items():
            notes.append(f"Not paired: seed {seed}'s {arm} and {baseline_arm} ({', '.join(keys)}).")
        pair_groups = {str(seed): [pair] for seed, pair in pairs.items()}
        if len(pairs) > 1:
            pair_groups[f"Mean of {len(pairs)}"] = list(pairs.values())
        for label, group in pair_groups.items():
            accuracy, log_loss = bootstrap_difference(group)
            cells = [_format_interval(100 * accuracy, "+.1f"), _format_interval(log_loss, "+.3f")]
            difference_rows.append([f"{arm} minus {baseline_arm}", label, *cells])
            ratio_rows.append([f"{baseline_arm} over {arm}", label, *_format_time_ratios(group)])
    if not difference_rows:
        return notes
    return [
        "## Paired differences",
        _format_table(["Arms", "Seed", "Accuracy (points)", "Log loss"], difference_rows),
        f"The 95% intervals come from {RESAMPLE_COUNT:,} resamples of each seed's test patients. "
        "They omit the variance between runs on the same split.",
        *notes,
        "## Time ratios",
        _format_table(
            ["Arms", "Seed", "Total", "To equal accuracy", "To equal log loss"], ratio_rows
        ),
        "The baseline's time divided by bubblenet's: in total, and at the first point of its curve "
        "that matches bubblenet's result. The match may have occurred at any time since the "
        "previous point.",
    ]


def _format_time_ratios(pairs: list[Pair]) -> list[str]:
    total_seconds = [[result.times[-1] for result in pair] for pair in pairs]
    bubblenet_seconds, baseline_seconds = np.mean(total_seconds, axis=0)
    cells = [f"{baseline_seconds / bubblenet_seconds:.1f}"]
    for seconds in compute_seconds_to_match(pairs):
        if seconds is None:
            cells.append("not reached")
        else:
            cells.append(f"{seconds / bubblenet_seconds:.1f} (by {seconds / 60:.3g} min)")
    return cells


def _format_usage_table(results_by_arm: ResultsByArm) -> str:
    rows = []
    for name, metadata in _list_runs(results_by_arm):
        cells = [
            format(metadata[key], format_spec) if key in metadata else ""
            for key, (_, format_spec) in USAGE_COLUMNS.items()
        ]
        if counts := metadata.get("candidates_per_size"):
            candidates = ", ".join(f"{count} at {size} px" for size, count in counts.items())
        else:
            candidates = f"{metadata['candidates']}, with {metadata['epochs']} epochs in total"
        rows.append([name, *cells, candidates])
    titles = [title for title, _ in USAGE_COLUMNS.values()]
    return _format_table(["Run", *titles, "Candidates"], rows)


def _format_provenance_table(results_by_arm: ResultsByArm) -> str:
    rows = []
    for name, metadata in _list_runs(results_by_arm):
        cpu = metadata["processor"]
        processor = f"{cpu['cores']} cores of {cpu['name']} ({', '.join(cpu['instructions'])})"
        commit = (metadata["commit"] or "unknown")[:7]
        if metadata["uncommitted_changes"]:
            commit += " with changes"
        versions = ", ".join(
            f"{package} {metadata['versions'][package]}" for package in ("torch", "timm", "ray")
        )
        rows.append([name, processor, commit, versions])
    return _format_table(["Run", "Processor", "Commit", "Versions"], rows)


def _list_runs(results_by_arm: ResultsByArm) -> list[tuple[str, dict]]:
    """Return the display name and metadata of each result."""
    return [
        (f"{arm}, seed {seed}", result.metadata)
        for arm, results in results_by_arm.items()
        for seed, result in results.items()
    ]


def _format_interval(values: np.ndarray, format_spec: str) -> str:
    estimate, low, high = values
    return f"{estimate:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    main()
