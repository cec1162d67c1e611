"""Stacked generalisation (Wolpert, 1992), with logistic regression on log-probabilities.

The meta-learner has a weight for each member and a bias for each class. A weight for each member
and pair of classes would overfit a validation set of 20 patients.
"""

import numpy as np
from scipy import optimize, special

from bubblenet.ensembles.combiner import PROBABILITY_FLOOR, CombinationRule
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.metrics.labelled_predictions import Array

FOLD_COUNT = 5
# The Gaussian prior is centred on uniform weights and zero biases.
WEIGHT_PRIOR_STD = 0.3
BIAS_PRIOR_STD = 0.3
MIN_WEIGHT = 1e-6  # Positive, so that the ensemble always has at least one member.
MIN_RELATIVE_WEIGHT = 1e-3  # Weights below this fraction of the largest are set to 0.


def fit_stacking(validation: ValidationPredictions) -> CombinationRule:
    """Average the meta-learners that are each fitted without one fold of the patients."""
    folds = validation.create_folds(FOLD_COUNT)
    training_sets = [validation.select_rows(~fold) for fold in folds] or [validation]
    parameters = np.mean([_fit_meta_learner(subset) for subset in training_sets], axis=0)
    return _create_rule(parameters, len(validation.member_probabilities))


def fit_blending(validation: ValidationPredictions) -> CombinationRule:
    """Fit one meta-learner on half of the patients."""
    folds = validation.create_folds(2)
    training_set = validation.select_rows(folds[0]) if folds else validation
    return _create_rule(_fit_meta_learner(training_set), len(validation.member_probabilities))


def _fit_meta_learner(validation: ValidationPredictions) -> Array:
    """Return the MAP estimate of the member weights, followed by the class biases."""
    member_count, image_count, class_count = validation.member_probabilities.shape
    probabilities = np.maximum(validation.member_probabilities, PROBABILITY_FLOOR)
    features = np.log(probabilities).reshape(member_count, -1)
    one_hot_labels = np.eye(class_count)[validation.labels]
    prior_mean = np.r_[np.full(member_count, 1 / member_count), np.zeros(class_count)]
    prior_std = np.repeat([WEIGHT_PRIOR_STD, BIAS_PRIOR_STD], [member_count, class_count])
    l2_coefficients = prior_std**-2 / validation.effective_sample_size

    def compute_loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        weights = parameters[:member_count]
        biases = parameters[member_count:]
        logits = (weights @ features).reshape(image_count, class_count) + biases
        log_probabilities = special.log_softmax(logits, axis=1)
        logit_gradients = (np.exp(log_probabilities) - one_hot_labels) / image_count
        penalty_gradient = l2_coefficients * (parameters - prior_mean)
        penalty = penalty_gradient @ (parameters - prior_mean) / 2
        loss = penalty - (log_probabilities * one_hot_labels).sum() / image_count
        gradient = np.r_[features @ logit_gradients.ravel(), logit_gradients.sum(0)]
        return loss, gradient + penalty_gradient

    bounds = [(MIN_WEIGHT, np.inf)] * member_count + [(-np.inf, np.inf)] * class_count
    solution = optimize.minimize(
        compute_loss_and_gradient, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6
    )
    return solution.x


def _create_rule(parameters: Array, member_count: int) -> CombinationRule:
    weights, biases = np.split(parameters, [member_count])
    weights = np.where(weights < MIN_RELATIVE_WEIGHT * weights.max(), 0.0, weights)
    return CombinationRule(kind="linear", weights=weights.tolist(), biases=biases.tolist())
