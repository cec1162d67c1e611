"""Measure segmentation time and memory, and training memory as the case count grows tenfold.

Usage:
    python benchmarks/volumes.py predict MODEL CASE
    python benchmarks/volumes.py memory
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VOLUME_SHAPE = (70, 86, 70, 5)  # A BraTS brain at 2 mm.
STAGE_SIZE = 120
PATCH_COUNT = 160


def measure_subprocess(title, *arguments):
    """Run Python with `arguments`, and print its time and peak memory."""
    start_time = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments]).pid, 0)
    assert status == 0
    print(f"{title}: {time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB")


def benchmark_prediction(model, case):
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ["-m", "bubblenet", "predict", model, case, "--out", output_directory]
        measure_subprocess("bubblenet predict", *arguments)


def benchmark_training_memory():
    for case_count in (16, 160):
        title = f"{PATCH_COUNT} patches from {case_count} cases"
        measure_subprocess(title, __file__, "train", str(case_count))


def train_on_random_cases(case_count):
    # Only the measured subprocess imports these.
    import torch

    from bubblenet.config.layers import load_settings
    from bubblenet.config.validation import validate_config
    from bubblenet.search.schedulers import Job
    from bubblenet.tasks.segmentation.preparation import SEGMENTATION_TRAINER
    from bubblenet.tasks.segmentation.trainer import PATCHES_PER_CASE, SegmentationTrainer
    from bubblenet.tasks.segmentation.volume_cache import VolumeCache, VolumeDataset
    from bubblenet.train.distributed import SINGLE_PROCESS
    from bubblenet.train.workload import Workload

    rng = np.random.default_rng(0)
    case_keys = list(map(str, range(case_count)))
    epochs = PATCH_COUNT / PATCHES_PER_CASE / case_count
    settings = load_settings("unet3d", {"stages.sizes": [STAGE_SIZE], "stages.epochs": epochs})
    with tempfile.TemporaryDirectory() as directory:
        cache = VolumeCache(Path(directory), case_keys)
        for path in cache.list_files([STAGE_SIZE]):
            shape = (9, 3) if "spots" in path.name else VOLUME_SHAPE  # "spots": tumour coordinates.
            np.save(path, rng.random(shape).astype(np.float16))
        dataset = VolumeDataset(cache, case_keys, case_keys[:1])
        workload = Workload(
            validate_config(settings), dataset, directory, {}, runner=SEGMENTATION_TRAINER
        )
        trainer = SegmentationTrainer(
            workload, Job(0, 0, {}), torch.device("cpu"), lambda: 0.0, SINGLE_PROCESS
        )
        trainer.run()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    predict_parser = commands.add_parser("predict")
    predict_parser.add_argument("model")
    predict_parser.add_argument("case")
    commands.add_parser("memory")
    train_parser = commands.add_parser("train", help="The subprocess that `memory` measures.")
    train_parser.add_argument("case_count", type=int)
    options = parser.parse_args()
    if options.command == "predict":
        benchmark_prediction(options.model, options.case)
    elif options.command == "memory":
        benchmark_training_memory()
    else:
        train_on_random_cases(options.case_count)


if __name__ == "__main__":
    main()
