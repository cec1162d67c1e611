"""Measure GPU throughput at the DCWOA paper's five sizes, against a plain mixed-precision loop.

python benchmarks/gpu/throughput.py [--backbone legacy_xception]

It needs no data and no Ray. A bubblenet stage is timed end to end on a warm worker, including
building the network, capturing the graph, validation and the checkpoint. For the plain loop, only
the steps are timed. "Warm-up" is the time until a worker's first step at that size has finished.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

from bubblenet.config.schema import Config
from bubblenet.data.cache.image_cache import build_cache, hash_images
from bubblenet.data.dataset import Subset, TrainValData
from bubblenet.data.manifest import ImageSource
from bubblenet.search.schedulers import Job
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.train.stage import run_stage
from bubblenet.train.workload import Workload, get_weights_key

BATCH_SIZE = 32
CLASS_COUNT = 3
PLAIN_LOOP_TIMED_EPOCHS = 2


def write_images(directory, image_count):
    """Write smooth noise at the size of a typical MRI slice, so that decoding time is realistic."""
    rng = np.random.default_rng(0)
    paths = []
    for index in range(image_count):
        path = directory / str(index % CLASS_COUNT) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), cv2.resize(rng.integers(0, 255, (64, 64), "u1"), (512, 512)))
        paths.append(path)
    return paths


def create_subset(image_count):
    rows = np.arange(image_count)
    return Subset(rows, rows % CLASS_COUNT, rows)


def create_dataset(directory, options):
    paths = write_images(directory / "images", options.images)
    image_set = hash_images([ImageSource(path) for path in paths], 8)
    cache = build_cache(image_set, Config().preprocess, options.sizes, directory, 8)
    classes = [str(label) for label in range(CLASS_COUNT)]
    return TrainValData(cache, classes, create_subset(len(paths)), create_subset(len(paths) // 5))


def measure_plain_loop(image_directory, size, options):
    """Return the images per second of a torchvision DataLoader and an eager training loop."""
    transform = v2.Compose(
        [
            v2.Resize((size, size)),
            v2.RandomHorizontalFlip(),
            v2.RandomAffine(15, (0.06, 0.06), (0.89, 1.13)),
            v2.ColorJitter(0.15, 0.15),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    loader = DataLoader(
        datasets.ImageFolder(image_directory, transform),
        BATCH_SIZE,
        shuffle=True,
        drop_last=True,
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=options.device == "cuda",
        persistent_workers=True,
    )
    network = timm.create_model(options.backbone, num_classes=CLASS_COUNT).to(options.device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3)

    def train_epoch():
        for images, labels in loader:
            images = images.to(options.device, non_blocking=True)
            labels = labels.to(options.device, non_blocking=True)
            with torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
                loss = torch.nn.functional.cross_entropy(network(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Synchronise with the device.

    train_epoch()
    start_time = time.perf_counter()
    for _ in range(PLAIN_LOOP_TIMED_EPOCHS):
        train_epoch()
    return PLAIN_LOOP_TIMED_EPOCHS * len(loader) * BATCH_SIZE / (time.perf_counter() - start_time)


def run_job(workload, trial, params, device):
    torch.set_num_threads(1)
    return run_stage(workload, Job(trial, 0, params), torch.device(device))


def run_concurrent_jobs(workers, workload, params, device):
    futures = [
        worker.submit(run_job, workload, trial, params, device)
        for trial, worker in enumerate(workers)
    ]
    return [future.result() for future in futures]


def measure_throughput(workers, workload, options, use_cuda_graph):
    """Return the total images per second of one concurrent stage per worker."""
    params = {"stages.epochs": options.epochs, "train.cuda_graph": use_cuda_graph}
    results = run_concurrent_jobs(workers, workload, params, options.device)
    start_time = min(result.start_time for result in results)
    end_time = max(result.end_time for result in results)
    return len(workers) * options.epochs * len(workload.data.train) / (end_time - start_time)


def print_row(cells):
    print("|", *(f"{cell} |" for cell in cells), flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="efficientnet_b0")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 128, 244, 256, 299])
    parser.add_argument("--images", type=int, default=2048)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--workers", type=int, default=4)
    return parser.parse_args()


def main():
    options = parse_arguments()
    spawn_context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, spawn_context))
            for _ in range(options.workers)
        ]
        for worker in workers:
            worker.submit(int)  # Starts the process, which then imports torch.
        data = create_dataset(directory, options)
        print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", options.backbone)
        print(f"| Size | Warm-up | Plain loop | No graph | One worker | {len(workers)} workers |")
        speedups_by_size = []
        for size in options.sizes:
            model = {"backbone": options.backbone, "pretrained": False}  # No layer is frozen.
            config = Config(model=model, stages={"sizes": [size]}, train={"batch_size": BATCH_SIZE})
            workload = Workload(
                config,
                data,
                directory,
                {get_weights_key(config.model): None},
                runner=CLASSIFICATION_TRAINER,
            )
            warm_up_results = run_concurrent_jobs(
                workers, workload, {"stages.epochs": 1}, options.device
            )
            plain_throughput = measure_plain_loop(directory / "images", size, options)
            throughputs = [
                measure_throughput(workers[:1], workload, options, use_cuda_graph=False),
                measure_throughput(workers[:1], workload, options, use_cuda_graph=True),
                measure_throughput(workers, workload, options, use_cuda_graph=True),
            ]
            speedups = [throughput / plain_throughput for throughput in throughputs]
            speedups_by_size.append(speedups)
            cells = [
                size,
                f"{warm_up_results[0].warmup_seconds:.1f} s",
                f"{plain_throughput:.0f}/s",
            ]
            print_row(cells + [f"{speedup:.2f}" for speedup in speedups])
        means = map(statistics.geometric_mean, zip(*speedups_by_size, strict=True))
        print("| All | | |", *(f"{mean:.2f} |" for mean in means))


if __name__ == "__main__":
    main()
