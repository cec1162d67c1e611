from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bubblenet import InputError
from bubblenet.config.sections.training import Train
from bubblenet.config.validation import validate_config
from bubblenet.data.dataset import Subset, TrainValData
from bubblenet.hardware import ScalingConfig
from bubblenet.report.terminal import Terminal
from bubblenet.search.schedulers import Job
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.tasks.classification.gan_images import generate_images
from bubblenet.train.batches import generate_batches
from bubblenet.train.checkpoints import deserialize_checkpoint
from bubblenet.train.gan import ConditionalGan
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.stage import run_stage
from bubblenet.train.train_step import limit_threads
from bubblenet.train.workload import Workload, get_weights_key

CPU = torch.device("cpu")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SETTINGS = {
    "model.backbone": "support:tiny",
    "stages.sizes": [16],
    "stages.epochs": 8,
    "train.lr": 0.02,
    "train.balance": "gan",
    "gan.steps": 3,
    "augment.strength": 0,
}
VALIDATION_IMAGES_PER_CLASS = 50
SAMPLE_SHEET_NAME = "samples.png"


@dataclass(frozen=True)
class FakeImageCache:
    path: Path

    def load_images(self, size):
        return np.load(self.path, mmap_mode="r")


def create_dataset(directory, class_counts=(200, 10), size=16, channel_count=1, intensity_gap=30):
    """Return classes with overlapping distributions of mean intensity."""
    rng = np.random.default_rng(0)
    classes = np.arange(len(class_counts))
    val_labels = classes.repeat(VALIDATION_IMAGES_PER_CLASS)
    labels = np.concatenate([val_labels, classes.repeat(class_counts)])
    intensities = rng.normal(70 + intensity_gap * labels, 15)[:, None, None, None]
    images = intensities + rng.normal(0, 10, (len(labels), size, size, channel_count))
    np.save(directory / "images.npy", images.clip(1, 254).astype(np.uint8))
    val_rows, train_rows = np.split(np.arange(len(labels)), [len(val_labels)])
    return TrainValData(
        FakeImageCache(directory / "images.npy"),
        [f"$_{label}^$" for label in classes],  # Invalid as matplotlib's mathtext.
        Subset(train_rows, labels[train_rows], train_rows),
        Subset(val_rows, labels[val_rows], val_rows),
    )


def generate_gan_images(data, directory, settings=(), minutes=None, gpus=0):
    config = validate_config({**SETTINGS, "data.cache": directory / "cache", **dict(settings)})
    scaling = ScalingConfig(1, 1, gpus)
    sheet_path = directory / SAMPLE_SHEET_NAME
    return generate_images(config, data, minutes, scaling, sheet_path, Terminal())


def train_and_predict(data, directory, settings, generated_images_path=None, device=CPU):
    config = validate_config(SETTINGS | settings)
    weight_paths = {get_weights_key(config.model): None}
    workload = Workload(
        config,
        data,
        directory,
        weight_paths,
        generated_images_path=generated_images_path,
        runner=CLASSIFICATION_TRAINER,
    )
    return run_stage(workload, Job(0, 0, {}), device).validation_outputs


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    with limit_threads(1):
        yield


@pytest.fixture(scope="module")
def imbalanced_data(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def generated_images_path(imbalanced_data, tmp_path_factory):
    return generate_gan_images(imbalanced_data, tmp_path_factory.mktemp("gan"), {"gan.steps": 80})


@pytest.fixture(scope="module")
def unbalanced_probabilities(imbalanced_data, tmp_path_factory):
    settings = {"train.balance": "none", "train.restore_prior": False}
    return train_and_predict(imbalanced_data, tmp_path_factory.mktemp("unbalanced"), settings)


@pytest.mark.parametrize("balance", ["weights", "oversample", "gan"])
def test_class_balancing_raises_minority_recall_reproducibly(
    imbalanced_data, generated_images_path, unbalanced_probabilities, tmp_path, balance
):
    settings = {"train.balance": balance, "train.restore_prior": False}
    balanced = train_and_predict(imbalanced_data, tmp_path, settings, generated_images_path)
    repeated = train_and_predict(imbalanced_data, tmp_path, settings, generated_images_path)
    is_minority = imbalanced_data.val.labels == 1
    unbalanced_recall = unbalanced_probabilities[is_minority].argmax(1).mean()
    assert balanced[is_minority].argmax(1).mean() > unbalanced_recall + 0.25
    np.testing.assert_array_equal(balanced, repeated)


def test_prior_offsets_follow_bayes_rule_and_persist_in_checkpoint(imbalanced_data, tmp_path):
    data = imbalanced_data
    settings = {"train.balance": "weights"}
    uniform_prior = train_and_predict(data, tmp_path, settings | {"train.restore_prior": False})
    restored_prior = train_and_predict(data, tmp_path, settings | {"train.restore_prior": True})
    expected = uniform_prior * [200, 10]
    np.testing.assert_allclose(restored_prior, expected / expected.sum(1, keepdims=True), atol=1e-2)
    network = Classifier(validate_config(SETTINGS).model, 2, 16)
    network.load_state_dict(deserialize_checkpoint((tmp_path / "0-0.safetensors").read_bytes()))
    loaded = network.predict_probabilities(data.cache.load_images(16), data.val.rows, flip_tta=True)
    np.testing.assert_allclose(loaded, restored_prior, atol=1e-2)


@pytest.mark.parametrize("balance", ["oversample", "gan"])
def test_generate_batches_equalizes_class_counts_and_generated_fractions(tmp_path, balance):
    data = create_dataset(tmp_path, class_counts=(120, 30, 1), size=24)
    # An image's intensity is its label plus 10 if it is real, or plus 100 if it is generated.
    images = np.array(data.cache.load_images(24))
    images[data.val.rows] = 0
    images[data.train.rows] = 10 + data.train.labels[:, None, None, None]
    generated = np.arange(100, 103, dtype=np.uint8).repeat(2 * 16 * 16).reshape(3, 2, 16, 16, 1)
    generated_path = tmp_path / "generated.npy"
    np.save(generated_path, generated)
    settings = Train(balance=balance, generated_share=0.4)
    rng = np.random.default_rng(0)
    batches = generate_batches(images, data.train, generated_path, settings, 36, rng, CPU)
    inputs, labels = map(torch.cat, zip(*islice(batches, 50), strict=True))
    assert labels.bincount().tolist() == [600, 600, 600]
    origins = (255 * inputs.mean((1, 2, 3))).round() - labels
    assert set(origins.tolist()) <= {10, 100}
    fractions = [(origins[labels == label] == 100).float().mean() for label in range(3)]
    expected_fraction = 0.4 if balance == "gan" else 0
    assert fractions == pytest.approx([expected_fraction] * 3, abs=0.06)


def test_gan_generates_diverse_images_of_each_class(tmp_path):
    data = create_dataset(tmp_path, class_counts=(100, 10), intensity_gap=100)
    gan = ConditionalGan(data.cache.load_images(16)[data.train.rows], data.train.labels, 0, CPU)
    list(islice(gan.run_training_steps(), 80))
    intensities = gan.generate_images(100).mean((2, 3, 4))
    assert intensities.mean(1) == pytest.approx([70, 170], abs=25)
    assert intensities.std(1).min() > 2


def test_generate_images_depends_only_on_training_images_and_seed(tmp_path):
    data = create_dataset(tmp_path)
    expected = np.load(generate_gan_images(data, tmp_path))
    images = np.load(data.cache.path, mmap_mode="r+")
    images[data.val.rows] = 255
    relabelled_data = replace(data, val=replace(data.val, labels=0 * data.val.labels))
    path = generate_gan_images(relabelled_data, tmp_path, {"data.cache": tmp_path / "empty"})
    np.testing.assert_array_equal(np.load(path), expected)
    assert not np.array_equal(np.load(generate_gan_images(data, tmp_path, {"seed": 1})), expected)
    images[data.train.rows[-1]] = 255
    assert not np.array_equal(np.load(generate_gan_images(data, tmp_path)), expected)


def test_generate_images_stops_at_time_limit_and_caches_result(imbalanced_data, tmp_path, capsys):
    settings = {"gan.steps": 10**9}
    path = generate_gan_images(imbalanced_data, tmp_path, settings, minutes=0.02)
    assert "The GAN stopped after" in capsys.readouterr().out
    modification_time = path.stat().st_mtime_ns
    (tmp_path / SAMPLE_SHEET_NAME).unlink()
    assert generate_gan_images(imbalanced_data, tmp_path, settings, minutes=0.02) == path
    assert path.stat().st_mtime_ns == modification_time
    assert (tmp_path / SAMPLE_SHEET_NAME).exists()


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=NEEDS_GPU)])
def test_gan_supports_colour_odd_size_and_singleton_class(tmp_path, gpus):
    data = create_dataset(tmp_path, class_counts=(8, 2, 1), size=21, channel_count=3)
    settings = {"stages.sizes": [21]}
    path = generate_gan_images(data, tmp_path, settings, gpus=gpus)
    assert np.load(path).shape == (3, 8, 32, 32, 3)
    device = torch.device("cuda" if gpus else "cpu")
    np.testing.assert_allclose(train_and_predict(data, tmp_path, settings, path, device).sum(1), 1)
    with Image.open(tmp_path / SAMPLE_SHEET_NAME) as sheet:
        assert sheet.width > 3 * sheet.height


@pytest.mark.parametrize(
    ("default_balance", "balance_space", "expects_gan"),
    [
        ("weights", None, False),
        ("none", ["none", "GAN"], True),
        ("gan", ["none", "weights"], False),
        ("gan", {"values": ["none"], "when": {"train.optimizer": ["sgd"]}}, True),
    ],
)
def test_generate_images_trains_gan_only_if_candidate_can_use_it(
    imbalanced_data, tmp_path, default_balance, balance_space, expects_gan
):
    space = {"train.optimizer": ["sgd", "adam"]}
    if balance_space:
        space["train.balance"] = balance_space
    settings = {"train.balance": default_balance, "search.space": space}
    path = generate_gan_images(imbalanced_data, tmp_path, settings)
    assert (path is not None) == expects_gan
    assert (tmp_path / SAMPLE_SHEET_NAME).exists() == expects_gan


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.balance": "smote"}, "'none', 'weights', 'oversample' or 'gan'"),
        ({"gan.size": 100}, "16, 32, 64, 128 or 256"),
        ({"search.space": {"gan.steps": [10, 20]}}, "cannot contain 'gan.steps'"),
    ],
)
def test_validate_config_rejects_invalid_balancing(settings, message):
    with pytest.raises(InputError, match=message):
        validate_config(settings)
