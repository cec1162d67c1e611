"""Temperature scaling, and the decision threshold for binary classification."""

import math

import numpy as np
from scipy import optimize, special

from bubblenet.ensembles.combiner import PROBABILITY_FLOOR
from bubblenet.metrics.intervals import PSEUDO_PATIENT_WEIGHT
from bubblenet.metrics.labelled_predictions import Array
from bubblenet.metrics.scores import Labels, Probabilities

# Without a prior, one confidently misclassified patient would determine the temperature.
LOG_TEMPERATURE_PRIOR_STD = 0.5
THRESHOLD_BANDWIDTH = 0.15  # Relative to the standard deviation of the log-odds.
THRESHOLD_GRID_SIZE = 201


def fit_temperature(probabilities: Probabilities, labels: Labels, patient_count: int) -> float:
    """Fit the temperature (Guo et al., 2017) by MAP estimation with a log-normal prior.

    The likelihood includes a misclassified pseudo-patient. A small validation set often has no
    such patient, which would drive the temperature to zero.
    """
    log_probabilities = np.log(np.maximum(probabilities, PROBABILITY_FLOOR))
    class_count = log_probabilities.shape[1]
    true_class_mean = log_probabilities[np.arange(len(labels)), labels].mean()
    other_class_mean = (log_probabilities.sum(1).mean() - true_class_mean) / (class_count - 1)
    label_smoothing = PSEUDO_PATIENT_WEIGHT / patient_count
    target_mean = true_class_mean + label_smoothing * (other_class_mean - true_class_mean)

    def compute_loss(log_temperature: float) -> float:
        inverse_temperature = math.exp(-log_temperature)
        # Log-probabilities are at most 0, so the sum cannot overflow.
        log_normalizers = np.log(np.exp(inverse_temperature * log_probabilities).sum(1))
        log_loss = log_normalizers.mean() - inverse_temperature * target_mean
        return patient_count * log_loss + (log_temperature / LOG_TEMPERATURE_PRIOR_STD) ** 2 / 2

    solution = optimize.minimize_scalar(compute_loss, bounds=(-3, 3), options={"xatol": 1e-3})
    return math.exp(solution.x)


def fit_threshold(
    probabilities: Probabilities, labels: Labels, positive_index: int, sensitivity: float | None
) -> float:
    """Fit the decision threshold on the second class's probability.

    It maximises specificity at the target `sensitivity` or, if that is None, Youden's J.
    """
    if len(np.unique(labels)) < 2:
        return 0.5
    log_odds = np.diff(np.log(np.maximum(probabilities, PROBABILITY_FLOOR)))[:, 0]
    if sensitivity is None:
        return float(special.expit(_maximize_youden(log_odds[labels == 0], log_odds[labels == 1])))
    sign = 1 if positive_index else -1
    positive_scores = sign * log_odds[labels == positive_index]
    negative_scores = sign * log_odds[labels != positive_index]
    required_count = math.ceil(sensitivity * len(positive_scores) - 1e-9)
    min_positive_score = np.sort(positive_scores)[-required_count]
    # Lowering the threshold halfway to the next negative score does not reduce specificity.
    next_negative_score = max(
        negative_scores[negative_scores < min_positive_score], default=min_positive_score - 0.01
    )
    return float(special.expit(sign * (min_positive_score + next_negative_score) / 2))


def _maximize_youden(first_class_scores: Array, second_class_scores: Array) -> float:
    """Return the threshold that maximises a kernel-smoothed Youden's J.

    Smoothing centres the threshold in a gap between the classes instead of next to one image.
    """
    scores = np.r_[first_class_scores, second_class_scores]
    thresholds = np.linspace(scores.min(), scores.max(), THRESHOLD_GRID_SIZE)
    bandwidth = THRESHOLD_BANDWIDTH * scores.std() + PROBABILITY_FLOOR

    def compute_fractions_above(class_scores: Array) -> Array:
        return special.expit((class_scores[:, None] - thresholds) / bandwidth).mean(0)

    true_positive_rates = compute_fractions_above(second_class_scores)
    false_positive_rates = compute_fractions_above(first_class_scores)
    return thresholds[(true_positive_rates - false_positive_rates).argmax()]
