"""Measure ensemble fitting time, prediction overhead, and the gain over the best checkpoint.

Usage:
    python benchmarks/ensembles.py fit
    python benchmarks/ensembles.py predict MODEL IMAGES
    python benchmarks/ensembles.py gain RUN...
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from scipy import special

import bubblenet
from bubblenet.config.sections.results import Ensemble
from bubblenet.data.imaging.scans import read_scan
from bubblenet.ensembles.selection import select_ensemble
from bubblenet.ensembles.validation_predictions import ValidationPredictions

MEMBER_COUNT = 25
IMAGES_PER_PATIENT = 15


def time_call(function, *arguments):
    """Return the elapsed seconds and the result of `function(*arguments)`."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def benchmark_fitting():
    for image_count, class_count in ((3000, 4), (3000, 20), (30_000, 4)):
        rng = np.random.default_rng(0)
        groups = np.arange(image_count) // IMAGES_PER_PATIENT
        labels = groups % class_count
        separations = rng.uniform(1, 3, (MEMBER_COUNT, 1, 1))
        shared_noise = rng.normal(size=(image_count, class_count))
        scores = separations * np.eye(class_count)[labels] + shared_noise
        probabilities = special.softmax(scores + rng.normal(size=scores.shape), axis=2)
        predictions = ValidationPredictions(probabilities, labels, groups)
        classes = list(map(str, range(class_count)))
        milliseconds = [0] * MEMBER_COUNT
        seconds, _ = time_call(select_ensemble, predictions, Ensemble(), classes, milliseconds)
        print(
            f"{MEMBER_COUNT} members, {image_count:,} images, {class_count} classes: "
            f"{seconds:.1f} s",
            flush=True,
        )


def benchmark_prediction(model_directory, image_directory):
    bundle = bubblenet.load(model_directory)
    warmup_image = next(path for path in image_directory.rglob("*.*") if path.is_file())
    bundle.predict(warmup_image)
    total_seconds, predictions = time_call(bundle.predict, image_directory)
    images = [bundle.prepare(read_scan(source).pixels) for source in predictions.sources]
    batch_by_view = {
        view: np.stack(np.broadcast_arrays(*(image[view] for image in images)))
        for view in bundle.views
    }
    network_seconds, _ = time_call(
        bundle.compute_probabilities, batch_by_view, np.arange(len(images))
    )
    print(
        f"{len(images):,} files in {total_seconds:.1f} s: "
        f"{network_seconds / total_seconds:.0%} of the throughput of the networks alone"
    )


def print_ensemble_gain(run_directories):
    rows = []
    for directory in run_directories:
        summary = json.loads((directory / "summary.json").read_text())
        ensemble_scores = summary["test"]
        single_scores = ensemble_scores["by_candidate"][summary["combiner"]["best_single"]]
        row = []
        for metric in ("log_loss", "calibration_error"):
            row += [ensemble_scores[metric], single_scores[metric]]
        rows.append(row)
        print(directory, summary["combiner"]["method"], np.round(row, 3))
    template = "Ensemble, best checkpoint: log loss {:.3f}, {:.3f}; calibration {:.3f}, {:.3f}"
    print(template.format(*np.mean(rows, axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fit")
    predict_parser = commands.add_parser("predict")
    predict_parser.add_argument("model", type=Path)
    predict_parser.add_argument("images", type=Path)
    commands.add_parser("gain").add_argument("runs", type=Path, nargs="+")
    options = parser.parse_args()
    if options.command == "fit":
        benchmark_fitting()
    elif options.command == "predict":
        benchmark_prediction(options.model, options.images)
    else:
        print_ensemble_gain(options.runs)


if __name__ == "__main__":
    main()
