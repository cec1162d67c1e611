"""Measure worker utilisation and the driver's cost per trial, with stubs in place of training.

python benchmarks/driver.py [busy] [simulated] [cost]

`busy` and `cost` are complete runs on Ray, with the default searcher, the journal and TensorBoard.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import bubblenet
from bubblenet.search import Float, Space, create
from bubblenet.search.schedulers.protocol import Budget
from bubblenet.search.schedulers.simulation import JobEvaluation, SimulatedClock, simulate_search
from bubblenet.search.schedulers.successive_halving import SuccessiveHalvingScheduler
from bubblenet.storage.backend import Storage
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.train.job_result import JobResult

STAGE_DURATIONS_S = [2.0, 4.0, 8.0]  # Each job's duration varies by up to 25%.
WORKER_COUNT = 8
WINDOW_TRIALS = 400  # The driver's cost is averaged over this many trials.


def sample_job_seconds(job):
    jitter = np.random.default_rng([job.trial, job.stage]).uniform(0.75, 1.25)
    return STAGE_DURATIONS_S[job.stage] * jitter


@functools.cache
def create_untrained_checkpoint(model, class_count):
    from bubblenet.train import checkpoints
    from bubblenet.train.models.classifier import Classifier

    return checkpoints.serialize_checkpoint(Classifier(model, class_count, 32))


def run_instant_stage(workload, job, *_):
    """Write a checkpoint, and return predictions whose quality depends on the learning rate."""
    start_time = time.time()
    checkpoint = create_untrained_checkpoint(workload.config.model, 3)
    checkpoint_name = get_checkpoint_name(job.trial, job.stage)
    Storage(workload.checkpoint_directory).write(checkpoint_name, checkpoint)
    noise = np.random.default_rng([job.trial, job.stage]).normal(0, 0.02)
    confidence = 0.8 - 0.1 * abs(np.log(job.params["train.lr"] / 2e-3)) + noise
    is_true_class = np.eye(3)[workload.data.val.labels]
    probabilities = np.where(is_true_class, confidence, (1 - confidence) / 2)
    return JobResult(start_time, time.time(), probabilities, {"train/loss": [(1, 1 - confidence)]})


def run_sleeping_stage(workload, job, *_):
    """Sleep, and record the interval, so that only the sleep counts as busy time."""
    result = run_instant_stage(workload, job)
    start_time = time.time()
    time.sleep(max(min(sample_job_seconds(job), workload.deadline - start_time), 0))
    result.curves["sleep"] = [(0, start_time), (1, time.time())]
    return result


def collect_ray_results(stage_function, worker_count, **budget):
    """Return each job with its result and the driver's cumulative CPU time."""
    from bubblenet.cluster.connection import start_private_cluster
    from bubblenet.experiment.search_runner import SearchRunner

    results = []
    record_result = SearchRunner.record_result

    def record_cpu_time(search, job, result):
        record_result(search, job, result)
        results.append((job, result, time.process_time()))

    import_name = f"{Path(__file__).stem}:{stage_function.__name__}"
    settings = {
        "cluster.workers": worker_count,
        "cluster.cpus": 1,
        "open_test": False,
        "trials": None,
        "report.figures": False,
        **budget,
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        start_private_cluster(cpus=worker_count),
        patch("bubblenet.cluster.executor.STAGE_FUNCTION", import_name),
        patch.object(SearchRunner, "record_result", record_cpu_time),
    ):
        bubblenet.run("demo", out=Path(directory) / "run", settings=settings, quiet=True)
    return results


def measure_ray_utilization():
    results = collect_ray_results(run_sleeping_stage, WORKER_COUNT, minutes=4)
    intervals = np.array(
        [[timestamp for _, timestamp in result.curves["sleep"]] for _, result, _ in results]
    )
    start_times, end_times = intervals.T
    # Measure from the first time at which all workers are busy.
    all_busy_time = next(
        timestamp
        for timestamp in np.sort(start_times)
        if sum((start_times <= timestamp) & (timestamp < end_times)) == WORKER_COUNT
    )
    seconds = end_times.max() - all_busy_time
    utilization = np.ptp(intervals.clip(all_busy_time), axis=1).sum() / (WORKER_COUNT * seconds)
    print(
        f"{WORKER_COUNT} workers on Ray: {utilization:.1%} busy, "
        f"over {seconds:.0f} s and {len(intervals)} stages"
    )


def measure_simulated_utilization(worker_count=1000, deadline=180.0):
    clock = SimulatedClock()
    optimizer = create("random", Space(x=Float(0, 1)), budget=1, seed=0)
    budget = Budget(deadline=deadline, worker_count=worker_count)
    scheduler = SuccessiveHalvingScheduler(optimizer, STAGE_DURATIONS_S, budget, clock)

    def evaluate_job(job):
        return JobEvaluation(job.params["x"], min(sample_job_seconds(job), deadline - clock()))

    durations = [result.seconds for _, result in simulate_search(scheduler, clock, evaluate_job)]
    utilization = sum(durations) / (worker_count * deadline)
    print(
        f"{worker_count:,} simulated workers: {utilization:.1%} busy, "
        f"over {len(durations):,} stages"
    )


def measure_driver_cost():
    results = collect_ray_results(run_instant_stage, 2, trials=5000)
    cpu_times = [cpu_time for job, _, cpu_time in results if job.stage == 0]

    def compute_trial_ms(trial_count):
        window_seconds = cpu_times[trial_count - 1] - cpu_times[trial_count - 1 - WINDOW_TRIALS]
        return 1000 * window_seconds / WINDOW_TRIALS

    early_ms = compute_trial_ms(500)
    late_ms = compute_trial_ms(5000)
    print(
        f"Driver CPU time per trial: {early_ms:.1f} ms at trial 500, "
        f"{late_ms:.1f} ms at trial 5,000 (ratio {late_ms / early_ms:.2f})"
    )


def main():
    benchmarks = {
        "busy": measure_ray_utilization,
        "simulated": measure_simulated_utilization,
        "cost": measure_driver_cost,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(benchmarks))
    for name in parser.parse_args().names:
        benchmarks[name]()


if __name__ == "__main__":
    main()
