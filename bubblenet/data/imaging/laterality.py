"""Decide from the training images whether a horizontal flip preserves the label.

Two cross-validated kernel ridge classifiers are compared on inexpensive features. One uses only the
even component, which a flip preserves. The other also uses the odd component, which a flip negates.
If the second has a significantly higher AUC for any pair of classes, the labels are lateral.
"""

from itertools import combinations

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.dataset import Subset
from bubblenet.data.imaging.images import Pixels

MAX_SAMPLE_SIZE = 600
MAX_CLASS_COUNT = 20  # The largest classes are tested.
SIDE_PX = 48
ORIENTATION_COUNT = 8
RIDGE_PENALTY = 0.3
MIN_AUC_GAIN = 0.1
MIN_STANDARD_ERRORS = 2.5


def has_lateral_labels(images: Pixels, train: Subset) -> bool:
    """Return whether horizontal flips would erase the difference between two classes of `train`."""
    return compute_laterality_score(images, train) > 1


def compute_laterality_score(images: Pixels, train: Subset) -> float:
    """Return the largest AUC gain over pairs of classes, as a multiple of its threshold."""
    sample = _sample_classes(train.labels)
    labels = np.unique(train.labels[sample], return_inverse=True)[1]
    groups = np.unique(train.groups[sample], return_inverse=True)[1]
    blocks = [
        _split_by_parity(block) for block in _compute_feature_blocks(images, train.rows[sample])
    ]
    even_kernels = [_compute_linear_kernel(even) for even, _ in blocks]
    odd_kernels = [_compute_linear_kernel(odd) for _, odd in blocks]
    invariant_kernel = _compute_rbf_kernel(np.mean(even_kernels, 0))
    invariant_scores = _cross_validate(invariant_kernel, labels, groups)
    sensitive_kernels = [
        *odd_kernels,
        _compute_rbf_kernel(np.mean([*odd_kernels, *even_kernels], 0)),
    ]
    return max(
        _compute_pair_score(scores, invariant_scores, labels, groups, pair)
        for scores in (_cross_validate(kernel, labels, groups) for kernel in sensitive_kernels)
        for pair in combinations(range(labels.max() + 1), 2)
    )


def _sample_classes(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    rng = np.random.default_rng(0)
    classes = np.argsort(-np.bincount(labels), kind="stable")[:MAX_CLASS_COUNT]
    class_size = MAX_SAMPLE_SIZE // len(classes)
    samples = [rng.permutation(np.flatnonzero(labels == label))[:class_size] for label in classes]
    return np.sort(np.concatenate(samples))


def _compute_feature_blocks(images: Pixels, rows: NDArray[np.int64]) -> list[NDArray[np.float32]]:
    """Return blocks of shape (2, images, features), for the original and the flipped images."""
    small_images = [
        np.atleast_3d(cv2.resize(images[row], (SIDE_PX, SIDE_PX), interpolation=cv2.INTER_AREA))
        for row in rows
    ]
    stack = np.array(small_images, np.float32)
    views = [_compute_features(stack), _compute_features(stack[:, :, ::-1])]
    return [np.array(pair) for pair in zip(*views, strict=True)]


def _compute_features(stack: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Return cell means, cell extrema, and gradient orientation histograms by cell and overall."""

    def split_cells(values: NDArray[np.float32], grid_size: int) -> NDArray[np.float32]:
        cell_side = SIDE_PX // grid_size
        cells = values.reshape(len(values), grid_size, cell_side, grid_size, cell_side, -1)
        return np.moveaxis(cells, (2, 4), (-2, -1)).reshape(len(values), -1, cell_side**2)

    row_gradient, column_gradient = np.gradient(stack.mean(3), axis=(1, 2))
    angles = np.linspace(0, 2 * np.pi, ORIENTATION_COUNT, endpoint=False, dtype=np.float32)
    slopes = row_gradient[..., None] * np.sin(angles) + column_gradient[..., None] * np.cos(angles)
    edges = split_cells(np.maximum(slopes, 0) ** 2, 4).mean(2)
    regions = split_cells(stack, 4)
    return [
        split_cells(stack, 12).mean(2),
        np.hstack([regions.max(2), regions.min(2)]),
        np.sqrt(edges),
        np.sqrt(edges.reshape(len(stack), -1, ORIENTATION_COUNT).mean(1)),
    ]


def _split_by_parity(block: NDArray[np.float32]) -> tuple[NDArray, NDArray]:
    """Return the even and odd components, which a flip preserves and negates."""
    return block[0] + block[1], block[0] - block[1]


def _compute_linear_kernel(features: NDArray) -> NDArray[np.float64]:
    centred = features.astype(np.float64) - features.mean(0)
    kernel = centred @ centred.T
    return kernel / (kernel.diagonal().mean() + 1e-9)


def _compute_rbf_kernel(linear_kernel: NDArray[np.float64]) -> NDArray[np.float64]:
    norms = linear_kernel.diagonal() / 2
    return 2 * np.exp(linear_kernel - norms[:, None] - norms)


def _cross_validate(
    kernel: NDArray[np.float64], labels: NDArray[np.int64], groups: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the leave-one-group-out class scores of kernel ridge regression, in closed form."""
    targets = np.eye(labels.max() + 1)[labels]
    targets -= targets.mean(0)
    inverse = np.linalg.inv(kernel + RIDGE_PENALTY * np.eye(len(kernel)))
    coefficients = inverse @ targets
    scores = targets.copy()
    for group in range(groups.max() + 1):
        rows = np.flatnonzero(groups == group)
        scores[rows] -= np.linalg.solve(inverse[np.ix_(rows, rows)], coefficients[rows])
    return scores


def _compute_pair_score(
    scores: NDArray[np.float64],
    invariant_scores: NDArray[np.float64],
    labels: NDArray[np.int64],
    groups: NDArray[np.int64],
    pair: tuple[int, int],
) -> float:
    first, second = (np.flatnonzero(labels == label) for label in pair)

    def compute_wins(class_scores: NDArray[np.float64]) -> NDArray[np.float64]:
        margins = class_scores[:, pair[0]] - class_scores[:, pair[1]]
        return (np.sign(margins[first, None] - margins[second]) + 1) / 2

    wins = compute_wins(scores)
    baseline_wins = compute_wins(invariant_scores)
    # A cross-validated AUC can be below chance without any loss of information, so clip it.
    gains = wins - (baseline_wins if baseline_wins.mean() > 0.5 else 0.5)
    # DeLong's variance, with groups as the independent units.
    residuals = gains - gains.mean()
    influence = np.r_[residuals.mean(1) / len(first), residuals.mean(0) / len(second)]
    standard_error = np.linalg.norm(np.bincount(groups[np.r_[first, second]], influence))
    # With few groups that estimate can be near zero, so bound it by the AUC's null standard error.
    group_counts = [len(np.unique(groups[rows])) for rows in (first, second)]
    null_error = np.sqrt((sum(group_counts) + 1) / (12 * np.prod(group_counts)))
    threshold = max(MIN_AUC_GAIN, MIN_STANDARD_ERRORS * max(standard_error, null_error))
    return float(gains.mean() / threshold)
