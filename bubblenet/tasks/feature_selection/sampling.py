"""Draw the sample of training images on which feature masks are cross-validated."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.dataset import Subset
from bubblenet.errors import InputError
from bubblenet.metrics.labelled_predictions import create_patient_folds, encode_as_integers
from bubblenet.metrics.scores import Labels

MAX_SAMPLE_SIZE = 3000  # The kernel matrix grows quadratically with the sample size.
MIN_IMAGES_PER_CLASS = 50


@dataclass(frozen=True)
class SelectionSample:
    """Rows of the image cache, with their labels and patient-grouped folds."""

    rows: NDArray[np.int64]
    labels: Labels
    folds: list[NDArray[np.bool_]]  # The complement of each fold contains every class.


def draw_selection_sample(train: Subset, fold_count: int, seed: int) -> SelectionSample:
    """Draw a stratified sample. All jobs of a run get the same one, so their costs are comparable.

    Raises:
        InputError: If no fold leaves every class in its training set.
    """
    rng = np.random.default_rng(seed)
    sample_fraction = MAX_SAMPLE_SIZE / len(train)
    classes = np.unique(train.labels)
    indices = []
    for label in classes:
        class_indices = rng.permutation(np.flatnonzero(train.labels == label))
        image_count = max(round(sample_fraction * len(class_indices)), MIN_IMAGES_PER_CLASS)
        indices += class_indices[:image_count].tolist()
    indices.sort()
    labels = train.labels[indices]
    patients = encode_as_integers(train.groups[indices])
    folds = create_patient_folds(labels, patients, fold_count, seed)
    usable_folds = [fold for fold in folds if len(np.unique(labels[~fold])) == len(classes)]
    if not usable_folds:
        raise InputError(
            "Feature selection uses cross-validation, which requires at least two training "
            "patients in each class. Add patients, or lower split.val and split.test."
        )
    return SelectionSample(train.rows[indices], labels, usable_folds)
