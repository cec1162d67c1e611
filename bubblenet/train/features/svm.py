"""The SVM and its kernels, on standardised features with gamma = 1 / feature count."""

from dataclasses import dataclass
from typing import Any

import sklearn
from numpy.typing import NDArray
from sklearn.svm import SVC
from torch import Tensor

from bubblenet.metrics.scores import Labels

# Standardised features are clipped to this magnitude. Otherwise a feature that is 0 in nearly all
# images would dominate the distances of the few in which it is not.
MAX_Z_SCORE = 6.0


@dataclass(frozen=True)
class SvmSettings:
    """The kernel, the regularisation parameter C, and whether to balance the class weights."""

    kernel: str = "rbf"
    c: float = 10.0
    balanced: bool = False

    def fit_on_kernel(self, kernel_matrix: NDArray, labels: Labels) -> SVC:
        """Fit an SVM to a precomputed kernel matrix."""
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            return self._create_classifier(kernel="precomputed").fit(kernel_matrix, labels)

    def fit_on_features(self, features: NDArray, labels: Labels) -> SVC:
        """Fit the same SVM without a kernel matrix, which is many times slower but saves memory."""
        kernel_options: dict[str, Any]
        if self.kernel == "rbf":
            kernel_options = {"kernel": "rbf"}
        elif self.kernel == "cubic":
            kernel_options = {"kernel": "poly", "degree": 3, "coef0": 1.0}
        else:
            kernel_options = {"kernel": "poly", "degree": 1, "coef0": 0.0}
        classifier = self._create_classifier(gamma="auto", cache_size=500, **kernel_options)
        return classifier.fit(features, labels)

    def _create_classifier(self, **options: Any) -> SVC:
        class_weight = "balanced" if self.balanced else None
        # The fit is deterministic, but without a seed it would advance NumPy's global generator.
        return SVC(C=self.c, class_weight=class_weight, random_state=0, **options)


def compute_kernel_matrix(
    kernel: str,
    dot_products: Tensor,
    row_squared_norms: Tensor,
    column_squared_norms: Tensor,
    feature_count: int,
) -> Tensor:
    """Compute the kernel between two sets of vectors. It may overwrite `dot_products`."""
    if kernel == "rbf":
        exponents = dot_products.mul_(2).sub_(row_squared_norms[:, None]).sub_(column_squared_norms)
        return exponents.div_(feature_count).exp_()
    if kernel == "cubic":
        return (dot_products / feature_count + 1) ** 3
    return dot_products / feature_count
