"""Predictions with their ground truth and patient IDs, which are the input of every metric."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from bubblenet.metrics.scores import Labels, Probabilities

Array = NDArray[np.float64]


def predict_labels(probabilities: Probabilities, threshold: float | Array = 0.5) -> Labels:
    """Return the most probable class or, for two classes, 1 where p(class 1) > `threshold`."""
    if probabilities.shape[1] == 2:
        return (probabilities[:, 1] > threshold).astype(np.int64)
    return probabilities.argmax(1)


def encode_as_integers(names: Sequence[str] | NDArray) -> Labels:
    """Map the distinct values of `names` to consecutive integers from 0."""
    return np.unique(names, return_inverse=True)[1]


def compute_group_means(groups: Labels, values: Array) -> Array:
    """Return the mean of `values` for each group. `groups` are consecutive integers from 0."""
    sums = np.zeros((groups.max() + 1, *values.shape[1:]))
    np.add.at(sums, groups, values)
    return (sums.T / np.bincount(groups)).T


def create_patient_folds(
    labels: Labels, groups: Labels, max_fold_count: int, seed: int
) -> list[NDArray[np.bool_]]:
    """Return a row mask for each stratified, patient-disjoint fold, or [] for a single patient.

    Patients are shuffled within their class and assigned to folds round-robin.
    """
    patient_count = groups.max() + 1
    patient_labels = np.zeros(patient_count, np.int64)
    patient_labels[groups] = labels
    order = np.lexsort((np.random.default_rng(seed).random(patient_count), patient_labels))
    fold_count = min(max_fold_count, patient_count)
    if fold_count < 2:
        return []
    patient_folds = order.argsort() % fold_count
    return [patient_folds[groups] == fold for fold in range(fold_count)]


@dataclass(frozen=True)
class LabelledPredictions:
    """A model's class probabilities and the true labels, with a row for each image or patient.

    Attributes:
        labels: The index of each row's true class.
        groups: Each row's patient, as consecutive integers from 0.
        probabilities: An array of shape (rows, classes).
        thresholds: Each row's decision threshold, which differs between cross-validation folds.
        subgroups: Each row's subgroup name, by metadata column.
        positive_index: For two classes, the index of the class whose rates are reported.
    """

    labels: Labels
    groups: Labels
    probabilities: Probabilities
    thresholds: Array
    subgroups: Mapping[str, NDArray[np.str_]] = field(default_factory=dict)
    positive_index: int | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def predicted_labels(self) -> Labels:
        return predict_labels(self.probabilities, self.thresholds)

    def with_probabilities(
        self, probabilities: Probabilities, threshold: float = 0.5
    ) -> "LabelledPredictions":
        """Return a copy with another model's `probabilities` and decision `threshold`."""
        return replace(self, probabilities=probabilities, thresholds=np.full(len(self), threshold))

    def select_rows(self, rows: NDArray) -> "LabelledPredictions":
        """Return the rows that a mask or an index array selects, without subgroups."""
        return LabelledPredictions(
            self.labels[rows],
            encode_as_integers(self.groups[rows]),
            self.probabilities[rows],
            self.thresholds[rows],
            positive_index=self.positive_index,
        )

    def aggregate_by_patient(self) -> "LabelledPredictions":
        """Return a row for each patient, with the mean probabilities and the majority label.

        A tie goes to the rarer class. A patient's slices are not aggregated separately by label,
        because that grouping would leak the labels into the predictions.
        """
        one_hot_labels = np.eye(self.probabilities.shape[1])[self.labels]
        label_fractions = compute_group_means(self.groups, one_hot_labels)
        labels = (label_fractions - 1e-9 * label_fractions.mean(0)).argmax(1)
        return LabelledPredictions(
            labels,
            np.arange(len(labels)),
            compute_group_means(self.groups, self.probabilities),
            compute_group_means(self.groups, self.thresholds),
            positive_index=self.positive_index,
        )

    def count_mixed_label_patients(self) -> int:
        """Return the number of patients whose slices have more than one label."""
        patient_label_pairs = np.unique(np.c_[self.groups, self.labels], axis=0)
        return int((np.bincount(patient_label_pairs[:, 0]) > 1).sum())


def concatenate_predictions(
    batches: Sequence[LabelledPredictions], patient_ids: Sequence[str]
) -> LabelledPredictions:
    """Concatenate `batches`. `patient_ids` has the patient of each row of the result."""
    subgroups = {
        column: np.concatenate([batch.subgroups[column] for batch in batches])
        for column in batches[0].subgroups
    }
    return LabelledPredictions(
        np.concatenate([batch.labels for batch in batches]),
        encode_as_integers(patient_ids),
        np.concatenate([batch.probabilities for batch in batches]),
        np.concatenate([batch.thresholds for batch in batches]),
        subgroups,
        batches[0].positive_index,
    )
