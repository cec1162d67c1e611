"""Run `bubblenet run` as an arm, and read the results from its run directory."""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from arms import ARMS, ArmFailedError
from job import Job
from machine import build_environment
from resource_usage import compute_cpu_utilisation, measure_command
from splits import Split, read_table


def run_job(job: Job) -> dict:
    """Run the command with an empty cache, and return its resource usage."""
    command = [sys.executable, "-m", "bubblenet", "run", "--data", str(job.table), "--out", "run"]
    command += ["--minutes", f"{job.budget_seconds / 60:g}"]
    command += ["--seed", str(job.seed), "--set", f"split.seed={job.seed}"]
    if backbone := ARMS[job.arm].backbone:
        command += ["--set", f"model.backbone={backbone}"]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = build_environment(BUBBLENET_CACHE=cache_directory)
        return measure_command(command, environment, job.working_directory, job.timeout_seconds)


def collect_results(job: Job, usage: dict) -> tuple[dict, np.ndarray]:
    """Return the run's metadata, and its test probabilities as a curve of one point."""
    run_directory = job.working_directory / "run"
    if Split(run_directory / "split.csv").samples != job.split.samples:
        raise ArmFailedError(f"{run_directory / 'split.csv'} differs from the audit's split")
    summary_path = run_directory / "summary.json"
    summary = json.loads(summary_path.read_text())
    stages = read_table(run_directory / "trials.csv")
    # The run's clock starts after the interpreter does. The summary has a timestamp on both clocks.
    clock_offset = max(summary_path.stat().st_mtime - usage["started"] - summary["seconds"], 0)
    spans = np.array([[float(stage["started"]), float(stage["finished"])] for stage in stages])
    metadata = {
        "curve": [{"seconds": usage["seconds"], "val_log_loss": summary["val"]["log_loss"]}],
        "candidates": len({stage["trial"] for stage in stages}),
        "candidates_per_size": Counter(stage["size"] for stage in stages),
        "failed": sum(stage["status"] == "failed" for stage in stages),
        **_compute_occupancy(spans + clock_offset, usage, job.core_count),
        "own_test_scores": {key: summary["test"][key] for key in ("accuracy", "log_loss")},
        "ensemble": summary["ensemble"],
        "stages": stages,
    }
    probabilities = _read_test_probabilities(run_directory / "test_predictions.csv", job.split)
    return metadata, probabilities[None]


def _compute_occupancy(spans: np.ndarray, usage: dict, core_count: int) -> dict:
    """Compute the fraction of worker time spent in stages, from their start and end times.

    A worker whose core is used by another worker counts as idle here, but as busy in the CPU
    utilisation.
    """
    start_times, end_times = spans.T
    first_start = start_times.min()
    training_seconds = (end_times - start_times).sum()
    max_concurrency = max(
        int(((start_times <= midpoint) & (midpoint <= end_times)).sum())
        for midpoint in spans.mean(1)
    )
    worker_count = min(max_concurrency, core_count)
    worker_seconds_to_exit = worker_count * (usage["seconds"] - first_start)
    worker_seconds_to_last_stage = worker_count * (end_times.max() - first_start)
    return {
        "first_stage_seconds": first_start,
        "workers": worker_count,
        "training_share": training_seconds / worker_seconds_to_exit,
        "training_share_to_last_stage": training_seconds / worker_seconds_to_last_stage,
        "cpu_utilisation_after_start": compute_cpu_utilisation(usage, core_count, first_start),
    }


def _read_test_probabilities(path: Path, split: Split) -> np.ndarray:
    row_by_path = {row["path"]: row for row in read_table(path)}
    test_paths = [sample.path for sample in split.list_samples("test")]
    if sorted(row_by_path) != test_paths:
        raise ArmFailedError(f"{path} does not have exactly one row for each test image")
    rows = [row_by_path[test_path] for test_path in test_paths]
    probabilities = [[float(row[f"p_{label}"]) for label in split.classes] for row in rows]
    return np.array(probabilities, np.float32)
