"""Simulated predictions for test sets in which class 0 has only a few patients."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import special

from bubblenet.metrics.intervals import compute_intervals
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.patient_statistics import (
    compute_metrics,
    compute_patient_statistics,
    sum_statistics,
)

PATIENT_COUNT = 25


@dataclass(frozen=True)
class Population:
    """A distribution of test sets with `rare_count` patients of class 0."""

    rare_count: int
    class_count: int = 2
    separation: float = 1.2  # The true class's logit margin, in standard deviations of the noise.
    has_slices: bool = True
    shared_noise: float = 0.7  # The fraction of the variance common to a patient's slices.

    def draw_sample(self, rng, repeat_count=1):
        common_labels = 1 + np.arange(PATIENT_COUNT - self.rare_count) % (self.class_count - 1)
        patient_labels = np.tile(np.r_[np.zeros(self.rare_count, int), common_labels], repeat_count)
        patient_count = len(patient_labels)
        slice_counts = np.ones(patient_count, int)
        if self.has_slices and repeat_count == 1:
            slice_counts = rng.lognormal(2.3, 0.85, patient_count).round().clip(1, 88).astype(int)
        groups = np.repeat(np.arange(patient_count), slice_counts)
        labels = patient_labels[groups]
        logits = (
            self.separation * np.eye(self.class_count)[labels]
            + self.shared_noise**0.5 * rng.normal(size=(patient_count, self.class_count))[groups]
            + (1 - self.shared_noise) ** 0.5 * rng.normal(size=(len(groups), self.class_count))
        )
        probabilities = special.softmax(1.2 * self.separation * logits, axis=1)
        positive_index = 0 if self.class_count == 2 else None
        return LabelledPredictions(
            labels, groups, probabilities, np.full(len(groups), 0.5), positive_index=positive_index
        )


def measure_coverage(population, sample_count, seed=0):
    """Return each metric's coverage where it is defined, for each class and then overall."""
    rng = np.random.default_rng(seed)
    reference_sample = population.draw_sample(rng, repeat_count=8000)
    true_metrics = compute_metrics(
        sum_statistics(compute_patient_statistics(reference_sample)),
        reference_sample.positive_index,
    )
    outcomes = defaultdict(list)
    for _ in range(sample_count):
        predictions = population.draw_sample(rng)
        statistics = compute_patient_statistics(predictions)
        intervals = compute_intervals(statistics, 100, predictions.positive_index)
        for name, (low, high) in intervals.items():
            is_covered = (low <= true_metrics[name][0]) & (true_metrics[name][0] <= high)
            outcomes[name].append(np.where(np.isnan(low), np.nan, is_covered))
    return {name: np.nanmean(values, axis=0) for name, values in outcomes.items()}
