"""The objective function of feature selection, which a search evaluates thousands of times."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import sklearn
import torch
from numpy.typing import NDArray
from scipy.linalg import blas
from sklearn.preprocessing import StandardScaler

from bubblenet.metrics.scores import Labels
from bubblenet.search.masks import Mask
from bubblenet.train.features.extractor import FeatureMatrix
from bubblenet.train.features.svm import MAX_Z_SCORE, SvmSettings, compute_kernel_matrix

MAX_CACHED_MATRICES = 12  # One for each agent and leader of a swarm of the default size.


class GramMatrixCache:
    """Computes the Gram matrix of masked features incrementally, from an LRU cache of matrices."""

    def __init__(self, features: FeatureMatrix) -> None:
        self._transposed_features = np.ascontiguousarray(features.T)
        self._triangles: OrderedDict[bytes, FeatureMatrix] = OrderedDict()  # Keyed by mask.

    def compute_upper_triangle(self, mask: Mask) -> FeatureMatrix:
        """Return the Gram matrix of the features in `mask`, with zeros below the diagonal.

        It updates the matrix of the cached mask with the smallest Hamming distance, or starts from
        zeros if that involves fewer features.
        """
        base_masks = [np.zeros_like(mask), *(np.frombuffer(key, bool) for key in self._triangles)]
        base_mask = min(base_masks, key=lambda candidate: np.count_nonzero(candidate ^ mask))
        if base_mask.any():
            self._triangles.move_to_end(base_mask.tobytes())
            triangle = self._triangles[base_mask.tobytes()].copy()
        else:
            image_count = self._transposed_features.shape[1]
            triangle = np.zeros((image_count, image_count), np.float32)
        for sign, is_changed in ((1.0, mask & ~base_mask), (-1.0, base_mask & ~mask)):
            if is_changed.any():
                # Both arrays are transposed, since BLAS updates in place only in Fortran order.
                columns = self._transposed_features[is_changed].T
                blas.ssyrk(sign, columns, beta=1.0, c=triangle.T, lower=True, overwrite_c=True)
        self._triangles[mask.tobytes()] = triangle
        if len(self._triangles) > MAX_CACHED_MATRICES:
            self._triangles.popitem(last=False)
        return triangle


class MaskCost:
    """Equation (1) of the deep-features paper: a weighted sum of SVM error and mask size.

    Args:
        features: One row per image.
        labels: The class of each image.
        folds: Disjoint sets of held-out images. Each is predicted by an SVM that is fitted to all
            other images.
        svm: The SVM's settings.
        size_penalty: The weight of the fraction of selected features, in [0, 1].
    """

    def __init__(
        self,
        features: FeatureMatrix,
        labels: Labels,
        folds: Sequence[NDArray[np.bool_]],
        svm: SvmSettings,
        size_penalty: float,
    ) -> None:
        # Sorting the images by fold lets each fold's kernel matrices be copied in blocks. Images
        # outside all folds have the index 0.
        fold_indices = sum(index * fold for index, fold in enumerate(folds, 1))
        order = np.argsort(fold_indices, kind="stable")
        fold_sizes = [int(fold.sum()) for fold in folds]
        self._held_out_count = sum(fold_sizes)
        fold_ends = len(labels) - self._held_out_count + np.cumsum(fold_sizes)
        self._folds = [
            slice(end - size, end) for end, size in zip(fold_ends, fold_sizes, strict=True)
        ]
        inputs = StandardScaler().fit_transform(features[order]).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        self._gram_cache = GramMatrixCache(inputs)
        self._labels = labels[order]
        self._svm = svm
        self._size_penalty = size_penalty

    def __call__(self, mask: Mask) -> float:
        return self.compute_cost(self.compute_error_rate(mask), mask)

    def compute_cost(self, error_rate: float, mask: Mask) -> float:
        """Return the cost of a mask whose error rate is already known."""
        return (1 - self._size_penalty) * error_rate + self._size_penalty * float(mask.mean())

    def compute_error_rate(self, mask: Mask) -> float:
        """Return the SVM's error rate on the held-out images, or 1 for an empty mask."""
        if not mask.any():
            return 1.0
        kernel_matrix = self._compute_kernel_matrix(mask)
        error_count = 0
        for fold in self._folds:
            train_slices = [slice(fold.start), slice(fold.stop, None)]
            train_kernel = _copy_blocks(kernel_matrix, train_slices, train_slices)
            classifier = self._svm.fit_on_kernel(train_kernel, np.delete(self._labels, fold))
            with sklearn.config_context(assume_finite=True):
                predictions = classifier.predict(_copy_blocks(kernel_matrix, [fold], train_slices))
            error_count += int((predictions != self._labels[fold]).sum())
        return error_count / self._held_out_count

    def _compute_kernel_matrix(self, mask: Mask) -> FeatureMatrix:
        triangle = torch.from_numpy(self._gram_cache.compute_upper_triangle(mask))
        squared_norms = triangle.diagonal().clone()
        gram_matrix = triangle.T.clone(memory_format=torch.contiguous_format).add_(triangle)
        gram_matrix.diagonal().copy_(squared_norms)
        return compute_kernel_matrix(
            self._svm.kernel, gram_matrix, squared_norms, squared_norms, int(mask.sum())
        ).numpy()


def _copy_blocks(
    matrix: FeatureMatrix, row_slices: Sequence[slice], column_slices: Sequence[slice]
) -> NDArray[np.float64]:
    """Return a submatrix as the contiguous float64 array that libsvm requires, with one copy."""
    row_blocks = [matrix[rows] for rows in row_slices]
    column_count = sum(matrix[:0, columns].shape[1] for columns in column_slices)
    submatrix = np.empty((sum(map(len, row_blocks)), column_count))
    start = 0
    for row_block in row_blocks:
        stop = start + len(row_block)
        blocks = [row_block[:, columns] for columns in column_slices]
        np.concatenate(blocks, 1, out=submatrix[start:stop])
        start = stop
    return submatrix
