import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from bubblenet.config.validation import validate_config
from bubblenet.data.cache.image_cache import build_cache
from bubblenet.data.dataset import seal_test_set
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.report.terminal import Terminal
from bubblenet.search.schedulers import Job
from bubblenet.tasks.classification.audit import Audit
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.stage import run_stage, try_run_stage
from bubblenet.train.train_step import limit_threads
from bubblenet.train.workload import Workload

CPU = torch.device("cpu")
SETTINGS = {"model.backbone": "support:tiny", "stages.sizes": [16, 24], "stages.epochs": 2}
BACKBONES = ["support:tiny", "support:create_raising_network", "support:create_diverging_network"]


def get_checkpoint_path(workload, stage):
    return workload.checkpoint_directory / f"0-{stage}.safetensors"


def train_and_predict(workload, params, trial=0, stage=0):
    return run_stage(workload, Job(trial, stage, params), CPU).validation_outputs


@pytest.fixture(scope="module")
def phantom_data(phantom_table, tmp_path_factory):
    config = validate_config(SETTINGS)
    audit = Audit(config, read_manifest(phantom_table), Terminal(quiet=True))
    cache_root = tmp_path_factory.mktemp("images")
    cache = build_cache(audit.images, config.preprocess, [16, 24], cache_root, 1)
    data, _ = seal_test_set(audit.samples, cache)
    return data


@pytest.fixture
def workload(phantom_data, tmp_path):
    weight_paths = {(backbone, True, None): None for backbone in BACKBONES}
    with limit_threads(1):
        yield Workload(
            validate_config(SETTINGS),
            phantom_data,
            tmp_path,
            weight_paths,
            runner=CLASSIFICATION_TRAINER,
        )


@pytest.mark.parametrize("optimizer", ["Adam", "RMSprop", "AdamW", "Adamax", "Nadam", "SGD"])
def test_run_stage_reduces_loss_with_each_optimizer(workload, optimizer):
    params = {"train.optimizer": optimizer, "train.lr": 0.03, "stages.epochs": 20}
    result = run_stage(workload, Job(0, 0, {**params, "augment.strength": 0}), CPU)
    losses = [loss for _, loss in result.curves["train/loss"]]
    assert np.mean(losses[-4:]) < 0.95 * losses[0]
    np.testing.assert_allclose(result.validation_outputs.sum(1), np.ones(len(workload.data.val)))


def test_run_stage_preserves_weights_and_statistics_of_frozen_blocks(workload):
    for stage in (0, 1):
        run_stage(workload, Job(0, stage, {"stages.unfreeze": [1, 0.5]}), CPU)
    first_state = load_file(get_checkpoint_path(workload, 0))
    second_state = load_file(get_checkpoint_path(workload, 1))
    for name in ("backbone.0.weight", "backbone.1.running_mean"):
        assert torch.equal(first_state[name], second_state[name])
    for name in ("backbone.3.weight", "backbone.4.running_mean"):
        assert not torch.equal(first_state[name], second_state[name])


def test_run_stage_replaces_batchnorm_statistics_in_single_step(workload):
    run_stage(workload, Job(0, 0, {"stages.epochs": 0.01}), CPU)
    variances = load_file(get_checkpoint_path(workload, 0))["head.0.running_var"]
    assert variances.mean() < 0.5  # They start at 1, and the default momentum would leave 0.9.


def test_run_stage_recomputes_head_statistics_on_uncropped_images(workload):
    train = workload.data.train
    run_stage(workload, Job(0, 0, {"augment.window": 0.5, "train.batch_size": len(train)}), CPU)
    network = Classifier(workload.config.model, 3, 16)
    network.load_state_dict(load_file(get_checkpoint_path(workload, 0)))
    means = []
    network.head[0].register_forward_pre_hook(lambda _, inputs: means.append(inputs[0].mean(0)))
    network.predict_probabilities(workload.data.cache.load_images(16), train.rows)
    torch.testing.assert_close(network.head[0].running_mean, means[0], atol=0.02, rtol=0)


def test_run_stage_disables_cropping_for_fixed_input_size(workload):
    # LeViT upscales every image to 224 px, so a few validation images keep the test fast.
    val = workload.data.val
    small_val = replace(val, rows=val.rows[:2], labels=val.labels[:2], groups=val.groups[:2])
    workload = replace(
        workload,
        data=replace(workload.data, val=small_val),
        weight_paths={("levit_128s", False, None): None},
    )
    params = {"model.backbone": "levit_128s", "model.pretrained": False, "train.batch_size": 2}
    params |= {"stages.sizes": [24], "stages.epochs": 0.01}
    expected = train_and_predict(workload, params | {"augment.window": 1})
    np.testing.assert_array_equal(train_and_predict(workload, params), expected)


def test_run_stage_is_deterministic_per_trial(workload):
    expected = train_and_predict(workload, {})
    np.testing.assert_array_equal(train_and_predict(workload, {}), expected)
    assert not np.array_equal(train_and_predict(workload, {}, trial=1), expected)


def test_run_stage_handles_remainder_of_one_image(workload):
    params = {"model.head": "three_dense", "train.batch_size": len(workload.data.train) - 1}
    assert try_run_stage(workload, Job(0, 0, params), CPU).error is None


def test_run_stage_truncates_training_at_deadline(workload):
    workload = replace(workload, deadline=time.time())
    result = run_stage(workload, Job(0, 0, {"stages.epochs": 1000}), CPU)
    assert 0 < result.completed_fraction < 0.01
    assert get_checkpoint_path(workload, 0).exists()


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("support:create_raising_network", "broken"),
        ("support:create_diverging_network", "NonFiniteLossError"),
    ],
)
def test_try_run_stage_returns_error_and_writes_no_checkpoint(workload, backbone, message):
    result = try_run_stage(workload, Job(0, 0, {"model.backbone": backbone}), CPU)
    assert message in result.error
    assert not get_checkpoint_path(workload, 0).exists()


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: content[:-1], lambda content: content[:-9] + b"corrupted", lambda _: b""],
    ids=["truncated", "overwritten", "empty"],
)
def test_try_run_stage_attributes_error_to_corrupt_checkpoint(workload, corrupt_content):
    run_stage(workload, Job(0, 0, {}), CPU)
    path = get_checkpoint_path(workload, 0)
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert try_run_stage(workload, Job(0, 1, {}), CPU).error_source == "checkpoint"


def test_run_stage_in_bfloat16_approximates_float32(workload):
    float32 = train_and_predict(workload, {"train.precision": "float32"})
    bfloat16 = train_and_predict(workload, {"train.precision": "bfloat16"})
    assert 0 < np.abs(float32 - bfloat16).max() < 0.05


def test_run_stage_applies_flip_tta_only_in_last_stage_with_flip_augmentation(workload):
    for stage, flip, expects_tta in [(0, True, False), (1, True, True), (1, False, False)]:
        params = {"augment.flip": flip, "augment.flip_in_prediction": True}
        with_tta = train_and_predict(workload, params, stage=stage)
        params["augment.flip_in_prediction"] = False
        without_tta = train_and_predict(workload, params, stage=stage)
        assert np.array_equal(with_tta, without_tta) != expects_tta
