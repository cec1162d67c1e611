"""Compare the default stages' throughput on one CPU thread with a checkout of another commit.

python benchmarks/cpu_stage.py figshare/labels.csv --baseline ../released --seeds 0 1

Each checkout trains one trial through all sizes in a subprocess, with a Ray worker's allocator
settings. Within a stage, the subprocesses alternate in short time slices, since the speed of a
shared host drifts. A stage's CPU time includes building the network, validation and the checkpoint.
The seed also selects the split.
"""

import argparse
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import bubblenet
from bubblenet.data.dataset import Subset
from bubblenet.report.terminal import Terminal
from bubblenet.train.stage import run_stage
from bubblenet.train.workload import Workload

# A worker imports bubblenet from its checkout, which may have the older module layout.
IS_LEGACY_CHECKOUT = find_spec("bubblenet.train.network") is not None
if IS_LEGACY_CHECKOUT:
    from bubblenet.config import Preprocess
    from bubblenet.config.checking import check as validate_config
    from bubblenet.config.layers import gather as load_settings
    from bubblenet.data.cache import cache_root as open_cache_root
    from bubblenet.data.dataset import seal as seal_test_set
    from bubblenet.metrics.scores import log_loss as compute_log_loss
    from bubblenet.search.schedule import Job
    from bubblenet.study.auditing import Audit
    from bubblenet.study.images import build_cache
    from bubblenet.study.inputs import read_data
    from bubblenet.train import network as classifier
    from bubblenet.train.backbones import starting_weights as resolve_initial_weights
    from bubblenet.train.workload import weights_key as get_weights_key

    WORKLOAD_OPTIONS = {}
else:
    from bubblenet.config.layers import load_settings
    from bubblenet.config.sections.preprocess import Preprocess
    from bubblenet.config.validation import validate_config
    from bubblenet.data.cache.access import open_cache_root
    from bubblenet.data.cache.image_cache import build_cache
    from bubblenet.data.dataset import seal_test_set
    from bubblenet.experiment.inputs import read_data
    from bubblenet.metrics.scores import compute_log_loss
    from bubblenet.search.schedulers.successive_halving import Job
    from bubblenet.tasks.classification.audit import Audit
    from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
    from bubblenet.train.models import classifier
    from bubblenet.train.models.backbones import resolve_initial_weights
    from bubblenet.train.workload import get_weights_key

    WORKLOAD_OPTIONS = {"runner": CLASSIFICATION_TRAINER}

REPOSITORY = Path(__file__).resolve().parents[1]
TIME_SLICE_S = 0.5


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="a labels table")
    parser.add_argument("--baseline", type=Path, required=True, help="checkout of another commit")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[88, 128, 216])
    parser.add_argument("--epochs", type=float, default=1.0, help="per stage")
    parser.add_argument("--backbone", default="efficientnet_b0")
    parser.add_argument("--stride", type=int, default=1, help="use every n-th image of the split")
    parser.add_argument("--worker", nargs=2, metavar=("CHECKOUT", "SEED"), help=argparse.SUPPRESS)
    return parser.parse_args()


def isolate_initialization_rng():
    """Give both checkouts the same random numbers, however many their initialisation draws."""
    build_backbone = classifier.build_backbone

    def build_with_forked_rng(*arguments, **options):
        with torch.random.fork_rng(devices=[]):
            return build_backbone(*arguments, **options)

    classifier.build_backbone = build_with_forked_rng


def subsample_rows(subset, stride):
    return Subset(subset.rows[::stride], subset.labels[::stride], subset.groups[::stride])


def run_worker(arguments, seed):
    """For each line of input, run a stage and print its throughput, log loss and peak memory."""
    settings = {
        "data.path": str(arguments.table),
        "model.backbone": arguments.backbone,
        "stages.sizes": arguments.sizes,
        "stages.epochs": arguments.epochs,
        "seed": seed,
    }
    if "version" in Preprocess.model_fields:  # So that both checkouts train on the same pixels.
        settings["preprocess.version"] = 1
    config = validate_config(load_settings(None, settings))
    cache_root = open_cache_root(config)
    audit = Audit(config, read_data(config), Terminal(quiet=True))
    images = audit.contents if IS_LEGACY_CHECKOUT else audit.images
    samples = audit.rows if IS_LEGACY_CHECKOUT else audit.samples
    cache = build_cache(images, config.preprocess, arguments.sizes, cache_root, 1)
    data, _ = seal_test_set(samples, cache)
    train = subsample_rows(data.train, arguments.stride)
    data = replace(data, train=train, val=subsample_rows(data.val, arguments.stride))
    weight_paths = {
        get_weights_key(config.model): resolve_initial_weights(config.model, cache_root)
    }
    print("ready", flush=True)
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        workload = Workload(
            config, data, Path(checkpoint_directory), weight_paths, **WORKLOAD_OPTIONS
        )
        for stage, _ in enumerate(sys.stdin):
            start_time = time.process_time()
            result = run_stage(workload, Job(0, stage, {}), torch.device("cpu"))
            seconds = time.process_time() - start_time
            image_count, _ = result.curves["train/loss"][-1]
            probabilities = (
                result.probabilities if IS_LEGACY_CHECKOUT else result.validation_outputs
            )
            loss = compute_log_loss(data.val.labels, probabilities)
            peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
            print(json.dumps([image_count / seconds, loss, peak_megabytes]), flush=True)


def start_worker(checkout, seed):
    # This imports Ray, which the workers do not need.
    from bubblenet.cluster.worker_pool import MALLOC_ENVIRONMENT

    environment = {**os.environ, **MALLOC_ENVIRONMENT}
    environment.update(OMP_NUM_THREADS="1", PYTHONPATH=str(checkout))
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", str(checkout), str(seed)]
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
    read_line(worker)
    return worker


def read_line(worker):
    line = worker.stdout.readline()
    if not line:
        sys.exit(f"A worker exited with status {worker.wait()}.")
    return line


def measure_stage(workers):
    """Run the next stage in all workers, of which only one is scheduled at a time."""
    results = {}
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
        print(file=worker.stdin, flush=True)
    try:
        while len(results) < len(workers):
            for worker in [worker for worker in workers if worker not in results]:
                worker.send_signal(signal.SIGCONT)
                if select.select([worker.stdout], [], [], TIME_SLICE_S)[0]:
                    results[worker] = json.loads(read_line(worker))
                worker.send_signal(signal.SIGSTOP)
    finally:
        for worker in workers:
            worker.send_signal(signal.SIGCONT)
    return [results[worker] for worker in workers]


def print_table(sizes, baseline, current):
    """Print the means over seeds of two arrays with the shape (seed, stage, measurement)."""
    print("| Size | Images/s: baseline, current | Ratio (range) | Log loss | Peak memory (MB) |")
    print("|---|---|---|---|---|")
    for stage, size in enumerate(sizes):
        speeds, losses, memory = np.stack([baseline[:, stage], current[:, stage]]).mean(1).T
        ratios = current[:, stage, 0] / baseline[:, stage, 0]
        print(
            f"| {size} px | {speeds[0]:.1f}, {speeds[1]:.1f} "
            f"| {speeds[1] / speeds[0]:.2f} ({ratios.min():.2f} to {ratios.max():.2f}) "
            f"| {losses[0]:.4f}, {losses[1]:.4f} | {memory[0]:.0f}, {memory[1]:.0f} |"
        )


def main():
    arguments = parse_arguments()
    if arguments.worker:
        checkout, seed = arguments.worker
        if not Path(bubblenet.__file__).is_relative_to(checkout):
            sys.exit(f"Expected bubblenet from {checkout}, but imported {bubblenet.__file__}.")
        isolate_initialization_rng()
        run_worker(arguments, int(seed))
        return
    results = []
    for seed in arguments.seeds:
        with (
            start_worker(arguments.baseline.resolve(), seed) as baseline,
            start_worker(REPOSITORY, seed) as current,
        ):
            results.append([measure_stage([baseline, current]) for _ in arguments.sizes])
    print_table(arguments.sizes, *np.moveaxis(results, 2, 0))


if __name__ == "__main__":
    main()
