"""Gaussian process regression over configurations, for standardised targets.

The covariance is the sum of a Matérn 5/2 kernel, an additive kernel with one term per parameter,
and a constant. The additive kernel transfers the effect of one parameter to configurations that
differ in all the others.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from bubblenet.search.dimensions import Array
from bubblenet.search.gp.embedding import Embedding, Features


class LogNormalPrior(NamedTuple):
    median: float
    log_std: float


# The median is multiplied by sqrt(parameter count), because distances grow by that factor.
LENGTH_SCALE_PRIOR = LogNormalPrior(0.35, 0.6)
VARIANCE_PRIORS = (
    LogNormalPrior(1.0, 0.9),  # The Matérn kernel.
    LogNormalPrior(0.37, 0.9),  # The additive kernel.
    LogNormalPrior(0.007, 1.5),  # The noise.
)
# Lengthens the prior scale of a Choice, whose values are as far apart as the two ends of a range.
CATEGORICAL_LENGTH_FACTOR = 2.0
CONSTANT_VARIANCE = 1.0
OUTLIER_Z_SCORE = 2.0
JITTER = 1e-8


class Kernel:
    """The covariance function and its hyperparameters.

    Attributes:
        log_params: The logarithms of one length scale per parameter, followed by those of the
            three variances in `VARIANCE_PRIORS`.
    """

    def __init__(self, embedding: Embedding) -> None:
        self._embedding = embedding
        parameter_count = len(embedding.space)
        length_scales = (
            LENGTH_SCALE_PRIOR.median
            * np.sqrt(parameter_count)
            * np.where(embedding.is_categorical, CATEGORICAL_LENGTH_FACTOR, 1)
        )
        variances, variance_log_stds = zip(*VARIANCE_PRIORS, strict=True)
        self._prior_means = np.log([*length_scales, *variances])
        self._prior_stds = np.array(
            [LENGTH_SCALE_PRIOR.log_std] * parameter_count + list(variance_log_stds)
        )
        self.log_params = self._prior_means.copy()

    def fit(
        self, features: Features, targets: Array, noise_multipliers: Array, *, max_evaluations: int
    ) -> None:
        """Move `log_params` towards the maximum a posteriori estimate, with L-BFGS-B."""
        self.log_params = minimize(
            self.compute_objective,
            self.log_params,
            args=(features, targets, noise_multipliers),
            method="L-BFGS-B",
            jac=True,
            bounds=self._prior_means[:, None] + self._prior_stds[:, None] * [-4, 4],
            options={"maxfun": max_evaluations},
        ).x

    def compute_objective(
        self, log_params: Array, features: Features, targets: Array, noise_multipliers: Array
    ) -> tuple[float, Array]:
        """Return the negative log posterior of `log_params`, and its gradient."""
        position, effects = self.scale_features(features, log_params)
        signal_variance, _, noise_variance = np.exp(log_params[-3:])
        correlation, slope = _compute_matern(position, position)
        covariance = signal_variance * correlation + effects @ effects.T + CONSTANT_VARIANCE
        inverse_factor = _invert_cholesky_factor(covariance, noise_variance * noise_multipliers)
        precision = inverse_factor.T @ inverse_factor
        weights = precision @ targets
        prior_z_scores = (log_params - self._prior_means) / self._prior_stds
        quadratic_terms = targets @ weights + prior_z_scores @ prior_z_scores
        objective = quadratic_terms / 2 - np.log(inverse_factor.diagonal()).sum()

        # With K the covariance, each partial derivative is sum(W * dK) / 2.
        W = precision - np.outer(weights, weights)
        weighted_slope = signal_variance * W * slope
        cross_terms = (position * (weighted_slope @ position)).sum(axis=0)
        position_gradient = weighted_slope.sum(axis=1) @ position**2 - cross_terms
        effect_gradient = (effects * (W @ effects)).sum(axis=0)
        length_gradient = np.bincount(self._embedding.position_parameters, position_gradient)
        length_gradient -= np.bincount(self._embedding.effect_parameters, effect_gradient)
        variance_gradient = [
            signal_variance * np.vdot(W, correlation) / 2,
            effect_gradient.sum() / 2,
            noise_variance * (W.diagonal() @ noise_multipliers) / 2,
        ]
        likelihood_gradient = np.concatenate([length_gradient, variance_gradient])
        return objective, likelihood_gradient + prior_z_scores / self._prior_stds

    def scale_features(self, features: Features, log_params: Array) -> tuple[Array, Array]:
        """Return the scaled position and effects. A longer length scale also shrinks the effect."""
        log_amplitudes = (self._prior_means - log_params)[self._embedding.effect_parameters]
        amplitudes = np.exp(log_amplitudes + log_params[-2] / 2)
        inverse_length_scales = np.exp(-log_params[self._embedding.position_parameters])
        return features.position * inverse_length_scales, features.effects * amplitudes


class Posterior:
    """The process conditioned on `targets`. `noise_multipliers` scales each noise variance.

    Attributes:
        denoised_targets: The posterior mean at the observed points.
    """

    def __init__(
        self, kernel: Kernel, features: Features, targets: Array, noise_multipliers: Array
    ) -> None:
        self._kernel = kernel
        self._signal_variance, _, self._noise_variance = np.exp(kernel.log_params[-3:])
        self._position, self._effects = kernel.scale_features(features, kernel.log_params)
        covariance = self._compute_covariance(self._position, self._effects)
        noise_variances = self._noise_variance * noise_multipliers
        self._inverse_factor = _invert_cholesky_factor(covariance, noise_variances)
        self._weights = self._inverse_factor.T @ (self._inverse_factor @ targets)
        self.denoised_targets: Array = targets - noise_variances * self._weights

    def predict(self, features: Features) -> tuple[Array, Array]:
        """Return the posterior mean and standard deviation, excluding the observation noise."""
        position, effects = self._kernel.scale_features(features, self._kernel.log_params)
        covariance = self._compute_covariance(position, effects)
        prior_variance = self._signal_variance + (effects**2).sum(axis=1) + CONSTANT_VARIANCE
        explained_variance = ((covariance @ self._inverse_factor.T) ** 2).sum(axis=1)
        std = np.sqrt(np.maximum(prior_variance - explained_variance, JITTER))
        return covariance @ self._weights, std

    def compute_outlier_noise(self) -> Array:
        """Return the increase in each noise multiplier that would explain a high outlier.

        It is zero unless the target exceeds its leave-one-out prediction by more than
        `OUTLIER_Z_SCORE` standard deviations.
        """
        variances = 1 / (self._inverse_factor**2).sum(axis=0)
        positive_residuals = np.maximum(self._weights * variances, 0)
        excess_variances = np.maximum(positive_residuals**2 - OUTLIER_Z_SCORE**2 * variances, 0)
        return excess_variances / self._noise_variance

    def _compute_covariance(self, position: Array, effects: Array) -> Array:
        correlation, _ = _compute_matern(position, self._position)
        return self._signal_variance * correlation + effects @ self._effects.T + CONSTANT_VARIANCE


def _compute_matern(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the Matérn 5/2 correlations, and their derivatives with respect to -distance² / 2."""
    squared_distances = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    r = np.sqrt(5 * np.maximum(squared_distances, 0))
    decay = np.exp(-r)
    slope = (1 + r) * decay
    return slope + r**2 / 3 * decay, 5 / 3 * slope


def _invert_cholesky_factor(covariance: Array, noise_variances: Array) -> Array:
    # Call LAPACK directly: at these sizes, SciPy's wrappers cost more than the factorisation.
    factor, _ = lapack.dpotrf(covariance + np.diag(noise_variances + JITTER), lower=True)
    return lapack.dtrtri(factor, lower=True)[0]
