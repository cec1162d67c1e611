"""Kill drivers, workers and nodes at random times, and check that every run completes correctly.

python tests/network_isolation.py python tests/chaos.py --kills 30
"""

import argparse
import json
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from loopback_cluster import HEAD_ADDRESS, LoopbackCluster, kill_processes, wait_until

from bubblenet.data.imaging.phantoms import generate_phantoms

KILL_TARGETS = ("driver", "worker", "node")
CONFIG = """
model: {backbone: 'recording_network:build_network'}
stages: {sizes: [16, 24, 32], epochs: 3}
cluster: {gpus: [1, 1, 2]}
report: {figures: false}
"""


def read_stage_results(output_directory):
    """Return the journal's results by (trial, stage)."""
    journal_path = output_directory / "journal.jsonl"
    lines = journal_path.read_text().split("\n")[:-1] if journal_path.exists() else []
    events = [event for event in map(json.loads, lines) if event["event"] == "finished"]
    results = {(event["trial"], event["stage"]): event for event in events}
    assert len(results) == len(events), "A stage is in the journal twice."
    return results


def compute_stage_seed(trial, stage):
    return int(np.random.default_rng([0, trial, stage]).integers(2**63))


def wait_for_kill_time(cluster, driver, rng):
    # Start-up takes longer than training, so most kills first wait for a stage to begin.
    if rng.random() < 0.7:
        stage_count = len(cluster.read_stage_log())
        wait_until(lambda: len(cluster.read_stage_log()) > stage_count or driver.poll() is not None)
        time.sleep(rng.uniform(0, 4))
    else:
        time.sleep(rng.uniform(0, 15))


def run_with_kills(cluster, table, output_directory, trial_count, targets, rng):
    """Run a search, and pop a target to kill from `targets` until it is empty or the run ends."""
    config_path = output_directory.with_suffix(".yaml")
    config_path.write_text(CONFIG)
    command = ["run", config_path, "--data", table, "--out", output_directory]
    command += ["--trials", trial_count, "--address", HEAD_ADDRESS]
    driver = cluster.start_driver(*command)
    snapshots = []  # The results and the length of the stage log, at each kill.
    while targets and driver.poll() is None:
        wait_for_kill_time(cluster, driver, rng)
        workers = cluster.list_train_workers()
        if driver.poll() is not None or (targets[-1] == "worker" and not workers):
            continue
        results = read_stage_results(output_directory)
        snapshots.append((results, len(cluster.read_stage_log())))
        target = targets.pop()
        print(
            f"{output_directory.name}: killing a {target} after {len(results)} stages", flush=True
        )
        if target == "worker":
            kill_processes([rng.choice(workers)])
        elif target == "node":
            cluster.kill_node(rng.choice(cluster.nodes))
            cluster.add_node()
        else:
            driver.kill()
            driver.wait()
            driver = cluster.start_driver(*command)
    assert driver.wait(600) == 0, driver.read_output()
    assert "Traceback" not in driver.read_output(), driver.read_output()
    assert_run_is_consistent(cluster, output_directory, trial_count, snapshots)


def assert_run_is_consistent(cluster, output_directory, trial_count, snapshots):
    results = read_stage_results(output_directory)
    trained_seeds = [entry["seed"] for entry in cluster.read_stage_log()]
    for earlier_results, log_length in snapshots:
        assert earlier_results.items() <= results.items(), "A finished stage was lost."
        finished_seeds = {compute_stage_seed(*key) for key in earlier_results}
        assert not finished_seeds & set(trained_seeds[log_length:]), "A finished stage was rerun."
    assert {compute_stage_seed(*key) for key in results} <= set(trained_seeds)
    assert {result["error"] for result in results.values()} == {None}, "A kill failed a trial."
    assert len((output_directory / "trials.csv").read_text().splitlines()) == 1 + len(results)
    search = json.loads((output_directory / "summary.json").read_text())["search"]
    assert search["candidates"] == trial_count
    assert search["stages"][-1]["candidates"] > 0
    wait_until(lambda: not cluster.list_live_resources(), timeout_s=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    directory = Path(tempfile.mkdtemp(prefix="chaos"))
    targets = [KILL_TARGETS[index % len(KILL_TARGETS)] for index in range(options.kills)]
    rng.shuffle(targets)
    print(f"The runs and their logs are in {directory}", flush=True)
    table = generate_phantoms(directory / "data", patient_count=18)
    run_count = 0
    with closing(LoopbackCluster(directory)) as cluster:
        cluster.start(node_count=2)
        while targets:
            run_with_kills(cluster, table, directory / f"run-{run_count}", 18, targets, rng)
            run_count += 1
    print(f"{options.kills} kills in {run_count} runs, with no stage lost or repeated.")


if __name__ == "__main__":
    main()
