"""The surrogate model of the loss, and its expected-improvement acquisition function."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr

from bubblenet.search.dimensions import Array
from bubblenet.search.gp.embedding import Embedding, Features
from bubblenet.search.gp.gaussian_process import Kernel, Posterior
from bubblenet.search.gp.history import Observations
from bubblenet.search.gp.warps import compute_quantiles

# The prior mean at a corner of the cube, relative to its centre. Without it, the first trials all
# go to the boundary, where the variance is highest.
EDGE_PENALTY = 1.5
# The log noise variance grows by this much from the best result to the worst. Poor runs are
# erratic, and fitting them closely would shorten the length scales among the good ones.
LOG_NOISE_SLOPE = 3.0
UNIT_NOISE_QUANTILE = 0.3  # The quantile whose noise multiplier is 1.
# A result above this quantile gets extra noise if its neighbours contradict it, as when a good
# configuration crashed.
MIN_OUTLIER_QUANTILE = 0.65
# With fewer results, an outlier cannot be distinguished from a discontinuity.
MIN_RESULTS_FOR_OUTLIERS = 20
# A lower bound that lets a later stage separate trials that tied in the previous stage.
MIN_STAGE_STD = 0.5
# The kernel is refitted when the number of results has grown by this fraction or this count.
REFIT_GROWTH_FRACTION = 0.1
MAX_RESULTS_BETWEEN_FITS = 25
INITIAL_FIT_EVALUATIONS = 15
REFIT_EVALUATIONS = 5


class Surrogate:
    """A Gaussian process model of the warped losses.

    Args:
        embedding: Maps points to features.
        warp: Maps losses to standardised targets.
        std_multiplier: Scales the predictive standard deviation. Higher values explore more.
        improvement_margin: Improvements below this many standard deviations of the targets count
            as zero. Higher values explore more.
    """

    def __init__(
        self,
        embedding: Embedding,
        warp: Callable[[Array], Array],
        *,
        std_multiplier: float,
        improvement_margin: float,
    ) -> None:
        self._embedding = embedding
        self._warp = warp
        self._std_multiplier = std_multiplier
        self._improvement_margin = improvement_margin
        self._kernel = Kernel(embedding)
        self._result_count_at_fit = 0

    def build_acquisition(
        self, observations: Observations, result_count: int
    ) -> "ExpectedImprovement":
        """Condition the model on `observations`, a subset of all `result_count` results."""
        features = self._embedding.compute_features(observations.points)
        targets = self._compute_targets(features, observations)
        quantiles = compute_quantiles(targets)
        residuals = targets - _compute_prior_mean(features)
        if self._is_refit_due(result_count):
            self._kernel.fit(
                features,
                residuals,
                self._compute_noise_multipliers(features, residuals, quantiles),
                max_evaluations=(
                    REFIT_EVALUATIONS if self._result_count_at_fit else INITIAL_FIT_EVALUATIONS
                ),
            )
            self._result_count_at_fit = result_count
        noise_multipliers = self._compute_noise_multipliers(features, residuals, quantiles)
        posterior = Posterior(self._kernel, features, residuals, noise_multipliers)
        ranking = np.argsort(posterior.denoised_targets + _compute_prior_mean(features))
        running_points = observations.running_points
        if len(running_points):
            # Kriging believer: assume that each running trial ends at its predicted mean, which
            # removes the expected improvement near it.
            predictions, _ = posterior.predict(self._embedding.compute_features(running_points))
            all_points = np.vstack([observations.points, running_points])
            features = self._embedding.compute_features(all_points)
            residuals = np.concatenate([residuals, predictions])
            noise_multipliers = np.concatenate([noise_multipliers, np.zeros(len(predictions))])
            posterior = Posterior(self._kernel, features, residuals, noise_multipliers)
        # Use the denoised minimum, because no point is expected to improve on a low outlier.
        incumbent = (posterior.denoised_targets + _compute_prior_mean(features)).min()
        return ExpectedImprovement(
            self._embedding,
            posterior,
            ranked_points=observations.points[ranking],
            threshold=incumbent - self._improvement_margin,
            std_multiplier=self._std_multiplier,
        )

    def _is_refit_due(self, result_count: int) -> bool:
        interval = min(REFIT_GROWTH_FRACTION * self._result_count_at_fit, MAX_RESULTS_BETWEEN_FITS)
        return result_count - self._result_count_at_fit >= interval

    def _compute_noise_multipliers(
        self, features: Features, residuals: Array, quantiles: Array
    ) -> Array:
        multipliers = np.exp(LOG_NOISE_SLOPE * (quantiles - UNIT_NOISE_QUANTILE))
        if len(residuals) < MIN_RESULTS_FOR_OUTLIERS:
            return multipliers
        posterior = Posterior(self._kernel, features, residuals, multipliers)
        outlier_noise = posterior.compute_outlier_noise()
        return multipliers + np.where(quantiles > MIN_OUTLIER_QUANTILE, outlier_noise, 0)

    def _compute_targets(self, features: Features, observations: Observations) -> Array:
        """Return the warped stage-0 losses, corrected by each later stage in turn.

        Losses are compared only within a stage. They reorder the trials that reached the stage
        around those trials' mean target, and the correction is interpolated to the other trials.
        """
        targets = self._warp(observations.losses)
        for rows, losses in observations.later_stages:
            previous = targets[rows]
            corrected = previous.mean() + max(previous.std(), MIN_STAGE_STD) * self._warp(losses)
            promoted = Features(*(array[rows] for array in features))
            correction = Posterior(self._kernel, promoted, corrected - previous, np.ones(len(rows)))
            targets = targets + correction.predict(features)[0]
            targets[rows] = corrected
        return targets


class ExpectedImprovement:
    """The expected-improvement acquisition function, relative to `threshold`.

    Attributes:
        ranked_points: The observed points, in ascending order of posterior mean.
    """

    def __init__(
        self,
        embedding: Embedding,
        posterior: Posterior,
        ranked_points: Array,
        threshold: float,
        std_multiplier: float,
    ) -> None:
        self.ranked_points = ranked_points
        self._embedding = embedding
        self._posterior = posterior
        self._threshold = threshold
        self._std_multiplier = std_multiplier

    def score_points(self, snapped_points: Array) -> Array:
        """Return E[max(threshold - target, 0)] for each point."""
        features = self._embedding.compute_features(snapped_points)
        mean, std = self._posterior.predict(features)
        std = self._std_multiplier * std
        z = (self._threshold - mean - _compute_prior_mean(features)) / std
        return std * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))


def _compute_prior_mean(features: Features) -> Array:
    return EDGE_PENALTY * features.eccentricity
