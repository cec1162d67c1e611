"""Out-of-distribution detection for blank images, noise and other modalities.

The features are image statistics, so the result is independent of any network.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from bubblenet.data.imaging.images import Pixels

IMAGE_SIZE = 64
LAYOUT_SIZE = 4
PYRAMID_LEVELS = 4
MIN_SATURATION = 0.01
QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
# The constant term counts 1 contrast, 5 colour and 2 symmetry features.
FEATURE_COUNT = 8 + 3 * PYRAMID_LEVELS + len(QUANTILES) + LAYOUT_SIZE**2

BLANK_WARNING = "blank image"
OUTLIER_WARNING = "unlike the training images"
MAX_PROFILE_SAMPLES = 5_000
MIN_GROUP_COUNT = 5
FOLD_COUNT = 5
SHRINKAGE = 0.05
MIN_STANDARD_DEVIATION = 0.02  # Keeps JPEG noise in a constant feature from producing outliers.
# Maps a quantile of the held-out distances to its multiplier. The threshold is the smallest
# product. The second entry applies if the training images themselves include outliers.
THRESHOLD_MARGINS = {0.99: 1.05, 0.95: 1.4}
TRIMMING_ROUNDS = 2
TRIMMED_FRACTION = 0.02
MIN_CONTRAST = 1 / 255  # The standard deviation below which an image is blank.

Features = NDArray[np.float32]

_QUANTILE_INDICES = (np.array(QUANTILES) * (IMAGE_SIZE // 2) ** 2).astype(int)


def compute_appearance(pixels: Pixels) -> Features:
    """Compute statistics of intensity, colour, texture and layout. The first is log contrast."""
    image = _downsample_image(pixels)
    colour_features = [0.0] * 4
    if image.ndim == 3:
        image, *chroma_channels = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
        colour_features = []
        for channel in chroma_channels:
            mean, standard_deviation = cv2.meanStdDev(channel)
            colour_features += [4 * (mean.item() - 0.5), 4 * standard_deviation.item()]
    colour_features.append(math.log(sum(map(abs, colour_features)) + MIN_SATURATION) / 4)
    contrast = cv2.meanStdDev(image)[1].item()
    quantiles = np.sort(image[::2, ::2], axis=None)[_QUANTILE_INDICES]
    layout = cv2.resize(image, (LAYOUT_SIZE, LAYOUT_SIZE), interpolation=cv2.INTER_AREA)
    layout = (layout - quantiles[len(QUANTILES) // 2]) / (4 * contrast + 4e-3)
    feature_groups: list[ArrayLike] = [
        [math.log(contrast + 1e-3)],
        colour_features,
        np.log(_compute_texture_features(image, contrast)),
        quantiles,
        layout.ravel(),
    ]
    return np.concatenate(feature_groups, dtype=np.float32)


class AppearanceProfile(BaseModel):
    """A multivariate Gaussian model of the features. It stores only aggregate statistics."""

    mean: list[float]
    whitening: list[list[float]]
    threshold: float  # The Mahalanobis distance above which an image is an outlier.

    def find_outliers(self, features: Features) -> NDArray[np.bool_]:
        distances = _compute_distances(features, np.array(self.mean), np.array(self.whitening))
        return distances > self.threshold


def fit_appearance_profile(features: Features, groups: Sequence[str]) -> AppearanceProfile | None:
    """Fit the Gaussian, and calibrate its threshold by cross-validation over `groups`.

    Returns None if there are fewer than MIN_GROUP_COUNT groups.
    """
    stride = math.ceil(len(features) / MAX_PROFILE_SAMPLES) or 1
    features = features[::stride]
    group_names, group_indices = np.unique(groups[::stride], return_inverse=True)
    if len(group_names) < MIN_GROUP_COUNT:
        return None
    folds = group_indices % FOLD_COUNT
    distances = np.empty(len(features))
    for fold in range(FOLD_COUNT):
        gaussian = _fit_gaussian(features[folds != fold])
        distances[folds == fold] = _compute_distances(features[folds == fold], *gaussian)
    mean, whitening = _fit_gaussian(features)
    threshold = min(
        margin * float(np.quantile(distances, quantile))
        for quantile, margin in THRESHOLD_MARGINS.items()
    )
    return AppearanceProfile(
        mean=mean.round(5).tolist(), whitening=whitening.round(4).tolist(), threshold=threshold
    )


def list_warnings(features: Features, profile: AppearanceProfile | None) -> list[str]:
    """Return BLANK_WARNING, OUTLIER_WARNING or "" for each image."""
    warnings = np.full(len(features), "", object)
    if profile is not None:
        warnings[profile.find_outliers(features)] = OUTLIER_WARNING
    warnings[features[:, 0] < math.log(MIN_CONTRAST + 1e-3)] = BLANK_WARNING
    return warnings.tolist()


def _downsample_image(pixels: Pixels) -> NDArray:
    """Resize to IMAGE_SIZE pixels per side, and scale the intensities to [0, 1]."""
    stride = max(min(pixels.shape[:2]) // (4 * IMAGE_SIZE), 1)
    double_shape = 2 * IMAGE_SIZE, 2 * IMAGE_SIZE
    image = cv2.resize(pixels[::stride, ::stride], double_shape, interpolation=cv2.INTER_LINEAR)
    image = cv2.resize(image, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)
    return image.astype(np.float32) / 255


def _compute_texture_features(grey: NDArray, contrast: float) -> list[float]:
    """Compute three statistics per Laplacian pyramid level, and the asymmetry about each axis."""
    features = []
    level = grey
    for _ in range(PYRAMID_LEVELS):
        next_level = cv2.pyrDown(level)
        detail = cv2.subtract(level, cv2.pyrUp(next_level))
        l1_norm = cv2.norm(detail, cv2.NORM_L1) / detail.size + 1e-4
        l2_norm = cv2.norm(detail) / len(detail) + 1e-4
        vertical_variation = cv2.norm(level[1:], level[:-1], cv2.NORM_L1) + 0.1
        horizontal_variation = cv2.norm(level[:, 1:], level[:, :-1], cv2.NORM_L1) + 0.1
        anisotropy = vertical_variation / horizontal_variation
        features += [l1_norm / (contrast + 1e-3), l2_norm / l1_norm, anisotropy]
        level = next_level
    asymmetries = [cv2.norm(level, cv2.flip(level, axis)) for axis in (0, 1)]
    return features + [asymmetry / (contrast + 1e-3) + 0.5 for asymmetry in asymmetries]


def _fit_gaussian(features: Features) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and a whitening matrix, refitted after trimming the most distant images."""
    inliers = features
    for _ in range(TRIMMING_ROUNDS):
        covariance = np.cov(inliers, rowvar=False)
        covariance += np.diag(SHRINKAGE * covariance.diagonal() + MIN_STANDARD_DEVIATION**2)
        mean = inliers.mean(0, dtype=np.float64)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        distances = _compute_distances(features, mean, whitening)
        inliers = features[distances <= np.quantile(distances, 1 - TRIMMED_FRACTION)]
    return mean, whitening


def _compute_distances(features: Features, mean: NDArray, whitening: NDArray) -> NDArray:
    return np.linalg.norm((features - mean) @ whitening.T, axis=1)
