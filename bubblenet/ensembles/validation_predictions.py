"""The members' validation probabilities, which are the only data that ensembles are fitted on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bubblenet.metrics.bootstrap import draw_bootstrap_weights
from bubblenet.metrics.labelled_predictions import Array, create_patient_folds, encode_as_integers
from bubblenet.metrics.scores import MIN_PROBABILITY, Labels, Probabilities, compute_objective_loss

LOG_LOSS_TIEBREAK_WEIGHT = 1e-6
WEIGHT_BATCH_SIZE = 64  # The number of weight vectors in one matrix product.


@dataclass(frozen=True)
class ValidationPredictions:
    """Every member's predictions for the validation images, with their labels.

    Attributes:
        member_probabilities: An array of shape (members, images, classes).
        labels: The index of each image's true class.
        groups: Each image's patient, as consecutive integers from 0.
        objective: The name of the objective that ensemble methods minimise.
        seed: The seed for folds, bootstrap resamples and weight searches.
    """

    member_probabilities: Probabilities
    labels: Labels
    groups: Labels
    objective: str = "log_loss"
    seed: int = 0

    @property
    def patient_count(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def effective_sample_size(self) -> float:
        """The geometric mean of the patient and image counts, since slices are correlated."""
        return math.sqrt(self.patient_count * len(self.labels))

    def select_rows(self, rows: NDArray) -> Self:
        """Return the images that a mask or an index array selects."""
        return replace(
            self,
            member_probabilities=self.member_probabilities[:, rows],
            labels=self.labels[rows],
            groups=encode_as_integers(self.groups[rows]),
        )

    def create_folds(self, max_fold_count: int) -> list[NDArray[np.bool_]]:
        """Return an image mask for each patient-disjoint fold, or [] for a single patient."""
        return create_patient_folds(self.labels, self.groups, max_fold_count, self.seed)

    def draw_bootstrap_rows(self, rng: np.random.Generator) -> NDArray[np.intp]:
        """Return the image indices of one bootstrap resample of the patients."""
        patient_weights = draw_bootstrap_weights(rng, self.patient_count)
        return np.repeat(np.arange(len(self.labels)), patient_weights[self.groups])

    def compute_losses(self, weights: Array) -> Array:
        """Compute the objective loss of the members' weighted mean, for each row of `weights`."""
        batches = (
            weights[start : start + WEIGHT_BATCH_SIZE] @ self._true_class_probabilities
            for start in range(0, len(weights), WEIGHT_BATCH_SIZE)
        )
        log_losses = np.concatenate([-np.log(batch).mean(1) for batch in batches])
        if self.objective == "log_loss":
            return log_losses
        means = (np.tensordot(row, self.member_probabilities, axes=1) for row in weights)
        losses = [compute_objective_loss(self.objective, self.labels, mean) for mean in means]
        # The other objectives are piecewise constant, so log loss guides the search on plateaus.
        return np.array(losses) + LOG_LOSS_TIEBREAK_WEIGHT * log_losses

    @cached_property
    def _true_class_probabilities(self) -> Array:
        probabilities = self.member_probabilities[:, np.arange(len(self.labels)), self.labels]
        return np.maximum(probabilities, MIN_PROBABILITY)
