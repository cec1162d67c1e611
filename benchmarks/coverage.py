"""Measure the coverage of the 95% confidence intervals on simulated patients.

Usage: python benchmarks/coverage.py [--samples N] [--resamples N]
"""

import argparse
from collections import defaultdict
from itertools import product

import numpy as np
from scipy import special

from bubblenet.metrics.assessment import compute_point_estimates
from bubblenet.metrics.intervals import compute_intervals
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.patient_statistics import compute_patient_statistics

CLASS_FRACTIONS = [0.47, 0.3, 0.23]
SEPARATION_BY_ACCURACY = {"0.80": 1.65, "0.94": 2.6}
# Whether a patient has several slices, and the correlation of the noise between them.
SLICE_MODELS = {
    "one image": (False, 0.0),
    "weakly correlated": (True, 0.35),
    "strongly correlated": (True, 0.7),
}
METRICS = [
    "accuracy",
    "balanced_accuracy",
    "f1",
    "auc",
    "mcc",
    "log_loss",
    "brier",
    "calibration_error",
]


def simulate_cohort(rng, patient_count, separation, has_slices, correlation):
    """Return simulated predictions. As in Figshare, patients have about 10 slices, and up to 88."""
    slice_counts = rng.lognormal(2.3, 0.85, patient_count).round().clip(1, 88) if has_slices else 1
    groups = np.repeat(np.arange(patient_count), np.int64(slice_counts))
    quantiles = (np.arange(patient_count) + 0.5) / patient_count
    labels = np.searchsorted(np.cumsum(CLASS_FRACTIONS), quantiles)[groups]
    patient_noise = rng.normal(size=(patient_count, 3))[groups]
    slice_noise = rng.normal(size=(len(groups), 3))
    scores = (
        separation * np.eye(3)[labels]
        + correlation**0.5 * patient_noise
        + (1 - correlation) ** 0.5 * slice_noise
    )
    probabilities = special.softmax(1.2 * separation * scores + np.log(CLASS_FRACTIONS), axis=1)
    return LabelledPredictions(labels, groups, probabilities, np.full(len(groups), 0.5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--resamples", type=int, default=200)
    options = parser.parse_args()
    rng = np.random.default_rng(1)
    print("| Patients | Slices | Accuracy |", " | ".join(METRICS), "| Per-class recall |")
    for accuracy, separation in SEPARATION_BY_ACCURACY.items():
        true_values = compute_point_estimates(simulate_cohort(rng, 300_000, separation, False, 0.0))
        for patient_count, (model_name, slice_model) in product((25, 100), SLICE_MODELS.items()):
            is_covered = defaultdict(list)
            for _ in range(options.samples):
                cohort = simulate_cohort(rng, patient_count, separation, *slice_model)
                intervals = compute_intervals(compute_patient_statistics(cohort), options.resamples)
                for metric, (low, high) in intervals.items():
                    true_value = true_values[metric]
                    is_covered[metric].append((low <= true_value) & (true_value <= high))
            # Each metric has one entry per class, followed by the overall value.
            coverages = [np.mean(is_covered[metric], axis=0)[-1] for metric in METRICS]
            coverages.append(np.mean(is_covered["recall"], axis=0)[:-1].mean())
            cells = " | ".join(f"{100 * coverage:.1f}" for coverage in coverages)
            print(f"| {patient_count} | {model_name} | {accuracy} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
