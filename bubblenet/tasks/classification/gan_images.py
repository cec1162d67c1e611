"""Train one GAN for a run, cache its images, and plot them beside real images."""

import hashlib
import math
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from bubblenet.config.schema import Config
from bubblenet.data.cache.access import make_cache_directory, open_cache_root
from bubblenet.data.cache.checksums import is_intact, replace_entry
from bubblenet.data.dataset import TrainValData
from bubblenet.data.imaging.images import Pixels
from bubblenet.files import replace_atomically
from bubblenet.gpus import detect_gpus
from bubblenet.hardware import ScalingConfig, count_usable_cpus
from bubblenet.report.terminal import Terminal
from bubblenet.train.gan import ConditionalGan, resize_rows
from bubblenet.train.train_step import limit_threads

CACHE_VERSION = 1
MAX_TIME_FRACTION = 0.1  # The fraction of --minutes that training the GAN may take.
MAX_IMAGE_COUNT = 12_000  # Limits both the training and the generated images, which are in memory.
GRID_IMAGES_PER_CLASS = 6
MAX_GRID_CLASSES = 40
MAX_CLASS_NAME_LENGTH = 40


def generate_images(
    config: Config,
    data: TrainValData,
    minutes: float | None,
    scaling_config: ScalingConfig,
    grid_path: Path,
    terminal: Terminal,
) -> Path | None:
    """Return `Workload.generated_images_path`, or None if `train.balance` cannot be `gan`.

    `minutes` is the run's initial time limit, so that a resumed run has the same cache key.
    A grid of real and generated samples is written to `grid_path`.
    """
    if "gan" not in config.get_possible_values("train.balance"):
        return None
    real_images, labels = _sample_training_images(config, data)
    path = _get_cache_path(config, minutes, real_images, labels)
    with FileLock(path.with_name("lock")):
        if not is_intact(path):
            max_threads = scaling_config.worker_count * scaling_config.cpus_per_worker
            with limit_threads(min(max_threads, count_usable_cpus())):
                # The driver of a cluster may have no GPU.
                uses_cuda = scaling_config.uses_cuda and detect_gpus().count
                device = torch.device("cuda" if uses_cuda else "cpu")
                gan = ConditionalGan(real_images, labels, config.seed, device)
                time_limit_seconds = MAX_TIME_FRACTION * 60 * (minutes or math.inf)
                _train_gan(gan, config.gan.steps, time_limit_seconds, terminal)
                generated_images = gan.generate_images(int(np.bincount(labels).max()))
            del gan
            torch.cuda.empty_cache()  # Release the GPU memory for the workers.
            with replace_entry(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, generated_images)
    _write_sample_grid(grid_path, data.classes, real_images, labels, np.load(path, mmap_mode="r"))
    return path


def _get_cache_path(
    config: Config, minutes: float | None, real_images: Pixels, labels: NDArray[np.int64]
) -> Path:
    settings = (CACHE_VERSION, config.seed, config.gan.steps, minutes, real_images.shape)
    digest = hashlib.sha256(repr(settings).encode())
    digest.update(real_images.data)
    digest.update(labels.data)
    directory = make_cache_directory(open_cache_root(config), f"gan-{digest.hexdigest()[:32]}")
    return directory / "images.npy"


def _sample_training_images(config: Config, data: TrainValData) -> tuple[Pixels, NDArray[np.int64]]:
    """Return training images at the GAN's size, and their labels."""
    stage_sizes = config.stages.sizes
    # The GAN's size need not exceed the smallest power of two that covers the last stage.
    gan_size = min(config.gan.size, 2 ** math.ceil(math.log2(stage_sizes[-1])))
    source_size = next((size for size in stage_sizes if size >= gan_size), stage_sizes[-1])
    labels = data.train.labels
    max_per_class = max(MAX_IMAGE_COUNT // len(data.classes), 1)
    rng = np.random.default_rng(config.seed)
    indices_by_class = [
        rng.permutation(np.flatnonzero(labels == label))[:max_per_class]
        for label in range(len(data.classes))
    ]
    indices = np.concatenate(indices_by_class)
    images = resize_rows(data.cache.load_images(source_size), data.train.rows[indices], gan_size)
    return images, labels[indices]


def _train_gan(
    gan: ConditionalGan, max_steps: int, time_limit_seconds: float, terminal: Terminal
) -> None:
    start_time = time.monotonic()
    for step_count, _ in enumerate(islice(gan.run_training_steps(), max_steps), 1):
        time_fraction = (time.monotonic() - start_time) / time_limit_seconds
        terminal.set_status("Training the GAN", min(max(step_count / max_steps, time_fraction), 1))
        if time_fraction >= 1 and step_count < max_steps:
            terminal.print_warning(
                f"The GAN stopped after {step_count:,} of {max_steps:,} steps, at its limit of "
                f"{MAX_TIME_FRACTION:.0%} of --minutes. Inspect its samples. A lower gan.size "
                "trains faster."
            )
            return


def _write_sample_grid(
    path: Path,
    classes: list[str],
    real_images: Pixels,
    labels: NDArray[np.int64],
    generated_images: Pixels,
) -> None:
    """Plot one row for each of the `MAX_GRID_CLASSES` smallest classes."""
    from matplotlib.figure import Figure  # Slow to import, and most runs have no GAN.

    row_labels = np.sort(np.bincount(labels).argsort(kind="stable")[:MAX_GRID_CLASSES])
    row_count = len(row_labels)
    size = real_images.shape[1]
    tiles = np.full((2, row_count, GRID_IMAGES_PER_CLASS, size, size, 3), 255, np.uint8)
    for row, label in enumerate(row_labels):
        for panel, class_images in enumerate(
            (real_images[labels == label], generated_images[label])
        ):
            images = class_images[:GRID_IMAGES_PER_CLASS]
            tiles[panel, row, : len(images)] = images

    figure = Figure(
        figsize=(2 * GRID_IMAGES_PER_CLASS + 1.5, row_count + 0.5), layout="constrained"
    )
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, panel_tiles in zip(panels, ("Real", "Generated"), tiles, strict=True):
        axes.imshow(np.vstack([np.hstack(row_tiles) for row_tiles in panel_tiles]))
        axes.set(title=title, xticks=[])
        axes.tick_params(length=0)
    names = [classes[label][:MAX_CLASS_NAME_LENGTH] for label in row_labels]
    panels[0].set_yticks((np.arange(row_count) + 0.5) * size, names, parse_math=False)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=max(size, 100))
