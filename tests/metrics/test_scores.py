import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from bubblenet.metrics import scores


@given(st.integers(0, 1000), st.integers(2, 5))
def test_objective_losses_match_scikit_learn(seed, class_count):
    labels = np.arange(40) % class_count
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(class_count), 40)
    predicted_labels = probabilities.argmax(1)
    auc_scores = probabilities if class_count > 2 else probabilities[:, 1]
    expected = {
        "log_loss": metrics.log_loss(labels, probabilities),
        "balanced_accuracy": 1 - metrics.balanced_accuracy_score(labels, predicted_labels),
        "macro_f1": 1 - metrics.f1_score(labels, predicted_labels, average="macro"),
        "auc": 1 - metrics.roc_auc_score(labels, auc_scores, multi_class="ovr"),
    }
    actual = {name: scores.compute_objective_loss(name, labels, probabilities) for name in expected}
    assert actual == pytest.approx(expected)
