"""Compare the class balancing methods on validation patients, paired by split.

Usage: python benchmarks/balancing.py LABELS.csv --out runs/balancing

The table needs patient IDs. The test set is never opened. The "thinned" variant drops training
patients from every class but the largest, down to a tenth of the largest class's image count.
Finished fits are saved in --out and not repeated.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy import special, stats

from bubblenet.config.schema import Config
from bubblenet.config.validation import validate_config
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.cache.image_cache import build_cache
from bubblenet.data.dataset import Subset, TrainValData, seal_test_set
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.hardware import ScalingConfig
from bubblenet.report.terminal import Terminal
from bubblenet.search.schedulers import Job
from bubblenet.tasks.classification.audit import Audit
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.tasks.classification.gan_images import generate_images
from bubblenet.train.class_balance import compute_prior_offsets
from bubblenet.train.models.backbones import resolve_initial_weights
from bubblenet.train.stage import run_stage
from bubblenet.train.train_step import limit_threads
from bubblenet.train.workload import Workload, get_weights_key

SETTINGS = {
    "stages.sizes": [48],
    "stages.unfreeze": 0.8,
    "preprocess.clahe": True,
    "preprocess.bilateral": True,
    "augment.window": 1,
    "train.lr": 2e-3,
    "train.weight_decay": 1e-2,
    "model.dropout": 0.1,
    "gan.steps": 600,
    "train.restore_prior": False,  # It only offsets the logits, so one fit scores both values.
}
EPOCHS_BY_VARIANT = {"thinned": 3, "natural": 2}
METHODS_BY_VARIANT = {
    "thinned": ["none", "weights", "oversample", "gan"],
    "natural": ["none", "oversample"],
}
DECIMALS_BY_METRIC = {
    "Accuracy": 1,
    "Balanced accuracy": 1,
    "Minority recall": 1,
    "Log loss": 3,
    "Balanced log loss": 3,
}
IMBALANCE_RATIO = 10


def subsample_minority_classes(data: TrainValData, groups: np.ndarray, seed: int) -> TrainValData:
    """Drop training patients until each minority class is 1 / IMBALANCE_RATIO of the largest."""
    rng = np.random.default_rng(seed)
    labels = data.train.labels
    class_counts = np.bincount(labels)
    kept_indices = []
    for label, count in enumerate(class_counts):
        indices = np.flatnonzero(labels == label)
        patients, patient_indices = np.unique(groups[data.train.rows[indices]], return_inverse=True)
        order = rng.permutation(len(patients))[patient_indices].argsort(kind="stable")
        if count < class_counts.max():
            indices = indices[order][: class_counts.max() // IMBALANCE_RATIO]
        kept_indices.append(indices)
    selected = np.sort(np.concatenate(kept_indices))
    subset = Subset(data.train.rows[selected], labels[selected], data.train.groups[selected])
    return replace(data, train=subset)


def get_result_path(output_directory: Path, variant: str, seed: int, method: str) -> Path:
    return output_directory / f"{variant}-{seed}-{method}.npz"


def train_and_save(config: Config, data: TrainValData, result_path: Path) -> None:
    """Train one stage on one thread, and save its validation probabilities and CPU time."""
    start_time = time.process_time()
    samples_path = result_path.with_suffix(".png")
    generated_images_path = generate_images(
        config, data, None, ScalingConfig(1, 1, 0), samples_path, Terminal(quiet=True)
    )
    weights_path = resolve_initial_weights(config.model, open_cache_root(config))
    workload = Workload(
        config,
        data,
        result_path.parent,
        {get_weights_key(config.model): weights_path},
        generated_images_path=generated_images_path,
        runner=CLASSIFICATION_TRAINER,
    )
    with limit_threads(1):
        result = run_stage(workload, Job(0, 0, {}), torch.device("cpu"))
    np.savez(
        result_path,
        probabilities=result.validation_outputs,
        labels=data.val.labels,
        counts=np.bincount(data.train.labels),
        seconds=time.process_time() - start_time,
    )


def compute_scores(result_path: Path, restore_prior: bool) -> list[float]:
    """Return the metrics of DECIMALS_BY_METRIC, followed by the CPU seconds.

    Accuracy and log loss weight the classes by training frequency, as a stratified split would.
    """
    saved = np.load(result_path)
    labels = saved["labels"]
    class_counts = saved["counts"]
    config = validate_config({"train.balance": "weights", "train.restore_prior": restore_prior})
    offsets = compute_prior_offsets(config.train, torch.tensor(class_counts)).numpy()
    log_probabilities = special.log_softmax(np.log(saved["probabilities"]) + offsets, 1)
    image_losses = -log_probabilities[np.arange(len(labels)), labels]
    recalls = np.bincount(labels, log_probabilities.argmax(1) == labels) / np.bincount(labels)
    losses = np.bincount(labels, image_losses) / np.bincount(labels)
    class_fractions = class_counts / class_counts.sum()
    return [
        100 * (recalls @ class_fractions),
        100 * recalls.mean(),
        100 * recalls[class_counts < class_counts.max()].mean(),
        losses @ class_fractions,
        losses.mean(),
        float(saved["seconds"]),
    ]


def print_table(output_directory: Path, variant: str, split_count: int) -> None:
    """Print the means of `none`, and each other method's paired difference with a t interval."""

    def load_scores(method: str, restore_prior: bool) -> np.ndarray:
        paths = [
            get_result_path(output_directory, variant, seed, method) for seed in range(split_count)
        ]
        return np.array([compute_scores(path, restore_prior) for path in paths])

    print(f"\n| {variant.title()} | {' | '.join(DECIMALS_BY_METRIC)} | Seconds |\n{'|---' * 7}|")
    baseline_scores = load_scores("none", False)
    for method in METHODS_BY_VARIANT[variant]:
        for restore_prior in (False,) if method == "none" else (False, True):
            scores = load_scores(method, restore_prior)
            cells = []
            for column, decimals in enumerate(DECIMALS_BY_METRIC.values()):
                if method == "none":
                    cells.append(f"{scores[:, column].mean():.{decimals}f}")
                else:
                    differences = scores[:, column] - baseline_scores[:, column]
                    margin = stats.t.ppf(0.975, split_count - 1) * stats.sem(differences)
                    cells.append(f"{differences.mean():+.{decimals}f} ± {margin:.{decimals}f}")
            title = f"`{method}`, prior restored" if restore_prior else f"`{method}`"
            print(f"| {title} | {' | '.join(cells)} | {scores[:, -1].mean():.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    output_directory = options.out.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    # A separate cache has no GAN images yet, so the GAN's training is timed.
    settings = SETTINGS | {"data.cache": output_directory / "cache"}
    manifest = read_manifest(options.table.absolute())
    for seed in range(options.splits):
        config = validate_config(settings | {"split.seed": seed})
        audit = Audit(config, manifest, Terminal(quiet=True))
        audit.raise_if_invalid()
        cache = build_cache(
            audit.images, config.preprocess, config.stages.sizes, open_cache_root(config), 1
        )
        natural_data, _ = seal_test_set(audit.samples, cache)
        groups = np.array([row.group for row in audit.samples])
        data_by_variant = {
            "thinned": subsample_minority_classes(natural_data, groups, seed),
            "natural": natural_data,
        }
        for variant, data in data_by_variant.items():
            for method in METHODS_BY_VARIANT[variant]:
                result_path = get_result_path(output_directory, variant, seed, method)
                if result_path.exists():
                    continue
                overrides = {
                    "seed": seed,
                    "train.balance": method,
                    "stages.epochs": EPOCHS_BY_VARIANT[variant],
                }
                train_and_save(validate_config(settings | overrides), data, result_path)
    for variant in METHODS_BY_VARIANT:
        print_table(output_directory, variant, options.splits)


if __name__ == "__main__":
    main()
