import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from bubblenet.config.sections.training import Model
from bubblenet.data.dataset import Subset
from bubblenet.errors import InputError
from bubblenet.tasks.feature_selection.mask_cost import GramMatrixCache, MaskCost
from bubblenet.tasks.feature_selection.sampling import MAX_SAMPLE_SIZE, draw_selection_sample
from bubblenet.train.checkpoints import deserialize_checkpoint, serialize_checkpoint
from bubblenet.train.features import heads
from bubblenet.train.features.extractor import FeatureExtractor
from bubblenet.train.features.heads import HEAD_TYPES, SvmHead
from bubblenet.train.features.svm import SvmSettings
from bubblenet.train.models.torchvision_backbones import TORCHVISION_OPTIONS

SKLEARN_KERNELS = {
    "rbf": {"kernel": "rbf"},
    "linear": {"kernel": "poly", "degree": 1},
    "cubic": {"kernel": "poly", "degree": 3, "coef0": 1},
}
FEATURE_COUNT = 30


def create_blobs(class_count, image_count=240):
    """Return Gaussian clusters and their labels. The first feature is constant."""
    rng = np.random.default_rng(class_count)
    labels = np.arange(image_count) % class_count
    centres = 0.5 * rng.normal(size=(class_count, FEATURE_COUNT))
    features = centres[labels] + rng.normal(size=(image_count, FEATURE_COUNT))
    features[:, 0] = 0.1
    return (3 * features + 7).astype(np.float32), labels


@given(st.integers(0, 1000), st.floats(0.01, 0.6))
def test_gram_matrix_cache_matches_direct_computation(seed, flip_probability):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(9, 40)).astype(np.float32)
    mask = rng.random(40) < 0.5
    cache = GramMatrixCache(features)
    for _ in range(30):
        mask = mask ^ (rng.random(40) < flip_probability)
        expected = np.triu(features[:, mask] @ features[:, mask].T)
        np.testing.assert_allclose(cache.compute_upper_triangle(mask), expected, atol=1e-4)


@pytest.mark.parametrize("kernel", SKLEARN_KERNELS)
def test_mask_cost_matches_sklearn_cross_validation(kernel):
    features, labels = create_blobs(3)
    rng = np.random.default_rng(0)
    fold_indices = rng.integers(3, size=len(features))
    folds = [fold_indices == index for index in range(3)]
    mask_cost = MaskCost(features, labels, folds, SvmSettings(kernel), 0.01)
    reference = SVC(C=10, gamma="auto", **SKLEARN_KERNELS[kernel])
    scaled = StandardScaler().fit_transform(features)
    splitter = PredefinedSplit(fold_indices)
    for mask in rng.random((5, FEATURE_COUNT)) < 0.4:
        predictions = cross_val_predict(reference, scaled[:, mask], labels, cv=splitter)
        expected = 0.99 * (predictions != labels).mean() + 0.01 * mask.mean()
        assert mask_cost(mask) == pytest.approx(expected, abs=1.01 / len(features))
    assert mask_cost(np.zeros(FEATURE_COUNT, bool)) == 0.99
    assert 0.5 < mask_cost(np.arange(FEATURE_COUNT) == 0) < 0.9


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("name", HEAD_TYPES)
def test_deserialized_head_matches_sklearn_and_is_calibrated(name, class_count):
    features, labels = create_blobs(class_count, 600)
    train_features, test_features = np.split(features, 2)
    train_labels, test_labels = np.split(labels, 2)
    mask = np.arange(FEATURE_COUNT) % 3 < 2
    head = HEAD_TYPES[name].fit(train_features, train_labels, mask, SvmSettings())
    head.fit_calibration([(head.compute_margins(torch.from_numpy(test_features)), test_labels)])
    restored_head = HEAD_TYPES[name](deserialize_checkpoint(serialize_checkpoint(head)), "rbf")
    probabilities = restored_head.predict_probabilities(test_features)

    scaler = StandardScaler().fit(train_features)
    reference = {
        "svm": SVC(C=10, gamma="auto"),
        "linear_svm": SVC(C=10, gamma="auto", **SKLEARN_KERNELS["linear"]),
        "nearest_neighbours": KNeighborsClassifier(),
        "linear_discriminant": LinearDiscriminantAnalysis("lsqr", shrinkage="auto"),
        "decision_tree": DecisionTreeClassifier(min_samples_leaf=5, random_state=0),
    }[name].fit(scaler.transform(train_features)[:, mask], train_labels)
    expected = reference.predict(scaler.transform(test_features)[:, mask])
    assert (probabilities.argmax(1) == expected).mean() > 0.95
    accuracy = (probabilities.argmax(1) == test_labels).mean()
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.08)


@pytest.mark.parametrize("kernel", SKLEARN_KERNELS)
def test_svm_head_gives_same_result_without_precomputed_kernel(kernel, monkeypatch):
    features, labels = create_blobs(3)
    mask = np.ones(FEATURE_COUNT, bool)
    precomputed_head = SvmHead.fit(features, labels, mask, SvmSettings(kernel))
    monkeypatch.setattr(heads, "MAX_PRECOMPUTED_KERNEL_ROWS", 10)
    direct_head = SvmHead.fit(features, labels, mask, SvmSettings(kernel))
    expected = precomputed_head.predict_probabilities(features)
    np.testing.assert_allclose(direct_head.predict_probabilities(features), expected, atol=0.01)


@pytest.mark.parametrize("name", HEAD_TYPES)
def test_head_returns_valid_probabilities_for_constant_features(name):
    features = np.ones((12, 4), np.float32)
    head = HEAD_TYPES[name].fit(features, np.arange(12) % 3, np.ones(4, bool), SvmSettings())
    np.testing.assert_allclose(head.predict_probabilities(features).sum(1), 1)


@pytest.fixture(scope="module")
def selection_sample():
    """A sample of 30,000 images, with 10 images per patient and 40 images in class 2."""
    rows = np.arange(30_000)
    labels = np.where(rows < 40, 2, rows // 10 % 2)
    return draw_selection_sample(Subset(rows, labels, rows // 10), 3, seed=0)


def test_selection_sample_has_bounded_size(selection_sample):
    assert len(selection_sample.rows) < MAX_SAMPLE_SIZE + 50


def test_selection_sample_keeps_all_images_of_rare_class(selection_sample):
    assert (selection_sample.labels == 2).sum() == 40


def test_selection_sample_assigns_each_patient_to_one_fold(selection_sample):
    patients = selection_sample.rows // 10
    assert sum(len(set(patients[fold])) for fold in selection_sample.folds) == len(set(patients))


def test_selection_sample_requires_two_patients_per_class():
    rows = np.arange(6)
    with pytest.raises(InputError, match="two training patients"):
        draw_selection_sample(Subset(rows, rows // 3, rows // 3), 3, seed=0)


@pytest.mark.parametrize("backbone", TORCHVISION_OPTIONS)
def test_feature_extractor_supports_torchvision_backbones(backbone):
    extractor = FeatureExtractor(Model(backbone=backbone), 64)
    features = extractor.extract_features(np.zeros((2, 64, 64, 1), np.uint8), np.arange(2))
    assert features.shape == (2, 512 if "squeeze" in backbone else 1024)
