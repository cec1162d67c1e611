"""Hard-voting ensemble methods, in which each member votes for one class."""

import numpy as np

from bubblenet.ensembles.combiner import CombinationRule
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.metrics.scores import SCORE_FUNCTIONS

BOOSTING_ROUND_COUNT = 20
MIN_ERROR_RATE = 1e-6


def fit_voting(validation: ValidationPredictions) -> CombinationRule:
    """Return an unweighted majority vote."""
    return CombinationRule.from_weights("vote", np.ones(len(validation.member_probabilities)))


def fit_weighted_voting(validation: ValidationPredictions) -> CombinationRule:
    """Weight each vote by the member's score, or by its accuracy if the objective is log loss."""
    metric = "accuracy" if validation.objective == "log_loss" else validation.objective
    scores = [
        SCORE_FUNCTIONS[metric](validation.labels, probabilities)
        for probabilities in validation.member_probabilities
    ]
    return CombinationRule.from_weights("vote", np.array(scores))


def fit_boosting(validation: ValidationPredictions) -> CombinationRule:
    """Fit vote weights by SAMME (Zhu et al., 2009), with the members as the fixed weak learners."""
    member_count, image_count, class_count = validation.member_probabilities.shape
    is_misclassified = validation.member_probabilities.argmax(2) != validation.labels
    sample_weights = np.full(image_count, 1 / image_count)
    member_weights = np.zeros(member_count)
    for _ in range(BOOSTING_ROUND_COUNT):
        error_rates = is_misclassified @ sample_weights
        best_index = error_rates.argmin()
        error_rate = max(error_rates.min(), MIN_ERROR_RATE)
        if error_rate >= 1 - 1 / class_count - MIN_ERROR_RATE:  # No member is better than chance.
            break
        learner_weight = np.log((class_count - 1) * (1 - error_rate) / error_rate)
        member_weights[best_index] += learner_weight
        sample_weights *= np.exp(learner_weight * is_misclassified[best_index])
        sample_weights /= sample_weights.sum()
    return CombinationRule.from_weights("vote", member_weights)
