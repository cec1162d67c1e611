"""Classical classifiers that scikit-learn fits, and that are stored and evaluated as tensors.

The keys of a head's state are checkpoint keys, so they must not be renamed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.nn import functional

from bubblenet.metrics.scores import Labels
from bubblenet.search.masks import Mask
from bubblenet.train.features.extractor import FeatureMatrix
from bubblenet.train.features.svm import MAX_Z_SCORE, SvmSettings, compute_kernel_matrix

HeadState = dict[str, Any]  # Maps buffer names to arrays.

MAX_PRECOMPUTED_KERNEL_ROWS = 8000  # The kernel matrix of this many images needs 0.8 GB.
NEIGHBOUR_COUNT = 5
MAX_PCA_COMPONENTS = 256
MIN_LEAF_SIZE = 5
PSEUDOCOUNT = 0.5  # Added to each class count, so that no class has a probability of 0.
PREDICTION_BATCH_SIZE = 1024


class FeatureHead(nn.Module):
    """Maps features to class logits: selection, standardisation, a classifier and calibration.

    The buffers common to all heads are `columns` (the indices of the selected features), `mean`,
    `scale` and `sharpness` (the inverse temperature).
    """

    def __init__(self, state: Mapping[str, Any], kernel: str) -> None:
        super().__init__()
        self.kernel = kernel
        for name, value in state.items():
            self.register_buffer(name, torch.as_tensor(value))

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    @classmethod
    def fit(cls, features: FeatureMatrix, labels: Labels, mask: Mask, svm: SvmSettings) -> Self:
        """Fit an uncalibrated head to the features in `mask`. `labels` must contain every class."""
        scaler = StandardScaler()
        inputs = scaler.fit_transform(features[:, mask]).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        state = cls._fit_classifier(inputs, labels, svm)
        scaling = {"mean": scaler.mean_, "scale": scaler.scale_, "sharpness": 1.0}
        state |= {name: np.float32(value) for name, value in scaling.items()}
        return cls(state | {"columns": np.flatnonzero(mask)}, svm.kernel)

    def fit_calibration(self, folds: Sequence[tuple[Tensor, Labels]]) -> None:
        """Fit the inverse temperature with smoothed targets, as in Platt scaling.

        Args:
            folds: For each cross-validation fold, its out-of-fold margins and its labels.
        """
        margins = torch.cat([margins for margins, _ in folds]).double()
        labels = torch.from_numpy(np.concatenate([labels for _, labels in folds]))
        label_smoothing = 2 / (len(labels) + 2)

        def compute_loss(log_scale: float) -> float:
            logits = self._compute_logits(np.exp(log_scale) * margins)
            return float(functional.cross_entropy(logits, labels, label_smoothing=label_smoothing))

        self["sharpness"].fill_(np.exp(optimize.minimize_scalar(compute_loss, bounds=(-7, 4)).x))

    def forward(self, features: Tensor) -> Tensor:
        return self._compute_logits(self["sharpness"] * self.compute_margins(features))

    def compute_margins(self, features: Tensor) -> Tensor:
        """Return the classifier's uncalibrated decision values."""
        inputs = (features[:, self["columns"]] - self["mean"]) / self["scale"]
        return self._apply_classifier(inputs.clamp(-MAX_Z_SCORE, MAX_Z_SCORE))

    @torch.inference_mode()
    def predict_probabilities(self, features: FeatureMatrix) -> NDArray[np.float64]:
        """Return the calibrated class probabilities."""
        batches = torch.from_numpy(features).to(self["mean"].device).split(PREDICTION_BATCH_SIZE)
        return torch.cat([self(batch) for batch in batches]).cpu().double().softmax(1).numpy()

    @staticmethod
    def _fit_classifier(inputs: FeatureMatrix, labels: Labels, svm: SvmSettings) -> HeadState:
        """Fit the classifier to standardised features, and return its buffers."""
        raise NotImplementedError

    def _apply_classifier(self, inputs: Tensor) -> Tensor:
        """Return the margins for standardised features."""
        raise NotImplementedError

    def _compute_logits(self, margins: Tensor) -> Tensor:
        return margins


class SvmHead(FeatureHead):
    """A one-vs-one kernel SVM, whose margins have the shape (batch, classes, classes).

    The buffer `places` maps two classes to the index of their binary classifier, and `signs`
    orients its decision value.
    """

    @staticmethod
    def _fit_classifier(inputs: FeatureMatrix, labels: Labels, svm: SvmSettings) -> HeadState:
        if len(inputs) > MAX_PRECOMPUTED_KERNEL_ROWS:
            classifier = svm.fit_on_features(inputs, labels)
        else:
            gram_matrix = torch.from_numpy(inputs @ inputs.T)
            squared_norms = gram_matrix.diagonal().clone()
            kernel_matrix = compute_kernel_matrix(
                svm.kernel, gram_matrix, squared_norms, squared_norms, inputs.shape[1]
            )
            classifier = svm.fit_on_kernel(kernel_matrix.numpy(), labels)
        class_count = len(classifier.classes_)
        support_labels = labels[classifier.support_]
        class_pairs = list(combinations(range(class_count), 2))
        weights = np.zeros((len(support_labels), len(class_pairs)))
        pair_indices = np.zeros((class_count, class_count), np.int64)
        for pair_index, (first, second) in enumerate(class_pairs):
            is_first = support_labels == first
            is_second = support_labels == second
            weights[is_first, pair_index] = classifier.dual_coef_[second - 1, is_first]
            weights[is_second, pair_index] = classifier.dual_coef_[first, is_second]
            pair_indices[first, second] = pair_index
            pair_indices[second, first] = pair_index
        signs = np.sign(np.arange(class_count) - np.arange(class_count)[:, None])
        if class_count <= 2:  # scikit-learn negates libsvm's coefficients for two classes.
            signs = -signs
        state = _to_float32(
            vectors=inputs[classifier.support_],
            weights=weights,
            biases=classifier.intercept_,
            signs=signs,
        )
        return state | {"places": pair_indices}

    def _apply_classifier(self, inputs: Tensor) -> Tensor:
        support_vectors = self["vectors"]
        kernel_matrix = compute_kernel_matrix(
            self.kernel,
            inputs @ support_vectors.T,
            inputs.square().sum(1),
            support_vectors.square().sum(1),
            inputs.shape[1],
        )
        return (kernel_matrix @ self["weights"] + self["biases"])[:, self["places"]] * self["signs"]

    def _compute_logits(self, margins: Tensor) -> Tensor:
        return -(-margins).logsumexp(2)  # Pairwise coupling, by the method of Price et al.


class LinearSvmHead(SvmHead):
    """A linear SVM in primal form, so that it stores no training image's features."""

    @staticmethod
    def _fit_classifier(inputs: FeatureMatrix, labels: Labels, svm: SvmSettings) -> HeadState:
        state = SvmHead._fit_classifier(inputs, labels, replace(svm, kernel="linear"))
        state["weights"] = state.pop("vectors").T @ state["weights"] / inputs.shape[1]
        return state

    def _apply_classifier(self, inputs: Tensor) -> Tensor:
        return (inputs @ self["weights"] + self["biases"])[:, self["places"]] * self["signs"]


class NearestNeighboursHead(FeatureHead):
    """A k-nearest-neighbours classifier with the Euclidean distance."""

    @staticmethod
    def _fit_classifier(inputs: FeatureMatrix, labels: Labels, svm: SvmSettings) -> HeadState:
        return _to_float32(vectors=inputs, votes=np.eye(labels.max() + 1)[labels])

    def _apply_classifier(self, inputs: Tensor) -> Tensor:
        vectors = self["vectors"]
        # The negative squared distance, up to a constant for each input.
        similarities = 2 * inputs @ vectors.T - vectors.square().sum(1)
        neighbour_indices = similarities.topk(min(NEIGHBOUR_COUNT, len(vectors))).indices
        return (self["votes"][neighbour_indices].sum(1) + PSEUDOCOUNT).log()


class LinearDiscriminantHead(FeatureHead):
    """Linear discriminant analysis after PCA, with shrinkage since features outnumber patients."""

    @staticmethod
    def _fit_classifier(inputs: FeatureMatrix, labels: Labels, svm: SvmSettings) -> HeadState:
        pca = PCA(min(MAX_PCA_COMPONENTS, *inputs.shape), random_state=0)
        with np.errstate(invalid="ignore"):  # Constant features explain 0 / 0 of the variance.
            components = pca.fit(inputs).components_.T
        classifier = LinearDiscriminantAnalysis("lsqr", shrinkage="auto")
        classifier.fit(inputs @ components, labels)
        weights = components @ classifier.coef_.T
        biases = classifier.intercept_
        if len(biases) == 1:  # For two classes, scikit-learn returns only the second one's logit.
            weights = np.pad(weights, ((0, 0), (1, 0)))
            biases = np.r_[0, biases]
        return _to_float32(weights=weights, biases=biases)

    def _apply_classifier(self, inputs: Tensor) -> Tensor:
        return inputs @ self["weights"] + self["biases"]


class DecisionTreeHead(FeatureHead):
    """A decision tree, whose logits are the log class counts of a leaf."""

    @staticmethod
    def _fit_classifier(inputs: FeatureMatrix, labels: Labels, svm: SvmSettings) -> HeadState:
        classifier = DecisionTreeClassifier(min_samples_leaf=MIN_LEAF_SIZE, random_state=0)
        tree = classifier.fit(inputs, labels).tree_
        children = np.c_[tree.children_left, tree.children_right]
        class_counts = tree.value[:, 0] * tree.n_node_samples[:, None]
        return _to_float32(leaves=np.log(class_counts + PSEUDOCOUNT)) | {
            # Both children of a leaf are the leaf itself.
            "branches": np.where(children < 0, np.arange(len(children))[:, None], children),
            "tested": np.maximum(tree.feature, 0),
            "cuts": tree.threshold.copy(),
            # The depth is stored as a shape, since ONNX export cannot loop on a tensor's value.
            "levels": np.arange(tree.max_depth + 1),
        }

    def _apply_classifier(self, inputs: Tensor) -> Tensor:
        nodes = torch.zeros_like(inputs[:, 0], dtype=torch.int64)
        for _ in range(len(self["levels"])):
            values = inputs.gather(1, self["tested"][nodes][:, None])[:, 0].double()
            exceeds_threshold = values > self["cuts"][nodes]
            nodes = self["branches"][nodes, exceeds_threshold.long()]
        return self["leaves"][nodes]


HEAD_TYPES: dict[str, type[FeatureHead]] = {
    "svm": SvmHead,
    "linear_svm": LinearSvmHead,
    "nearest_neighbours": NearestNeighboursHead,
    "linear_discriminant": LinearDiscriminantHead,
    "decision_tree": DecisionTreeHead,
}


def get_head_type(classifier: str, kernel: str) -> type[FeatureHead]:
    """Return the class for a classifier name. An SVM with a linear kernel uses the primal form."""
    return HEAD_TYPES["linear_svm" if (classifier, kernel) == ("svm", "linear") else classifier]


def _to_float32(**arrays: NDArray) -> HeadState:
    return {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
