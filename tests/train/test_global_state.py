"""Imports and in-process training must leave the caller's global state unchanged."""

import importlib.util
import logging
import pkgutil
import random
import warnings
from contextlib import contextmanager
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import run_quick_search

import bubblenet.train
from bubblenet.config.validation import validate_config
from bubblenet.train.features.heads import HEAD_TYPES
from bubblenet.train.features.svm import SvmSettings
from bubblenet.train.gan import ConditionalGan
from bubblenet.train.preflight import check_network, measure_cpu_throughput
from bubblenet.train.random_state import IsolatedRandomState, preserve_random_state
from bubblenet.train.train_step import limit_threads

CPU = torch.device("cpu")
MODULE_NAMES = [
    "bubblenet.gpus",
    "bubblenet.hardware",
    *(
        module.name
        for module in pkgutil.walk_packages(bubblenet.train.__path__, "bubblenet.train.")
    ),
]


def get_global_state():
    _, numpy_key, numpy_position, *_ = np.random.get_state()
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": (numpy_key.tobytes(), numpy_position),
        "python": random.getstate(),
        "thread_count": torch.get_num_threads(),
    }


@contextmanager
def assert_global_state_unchanged():
    # Advance the generators, so that reseeding cannot reproduce their state.
    torch.rand(1)
    np.random.random()
    random.random()
    with limit_threads(2):  # The code under test uses 1.
        expected = get_global_state()
        yield
        changed_keys = [key for key, value in get_global_state().items() if value != expected[key]]
    assert changed_keys == []


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_import_preserves_global_state(module_name):
    # The first import loads the third-party packages, whose side effects are not under test.
    spec = pytest.importorskip(module_name, exc_type=ModuleNotFoundError).__spec__
    with (
        assert_global_state_unchanged(),
        warnings.catch_warnings(),
        patch.object(logging.Logger, "setLevel") as set_level,
        patch.object(logging.Logger, "addHandler") as add_handler,
    ):
        warnings.resetwarnings()
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        assert warnings.filters == []
    set_level.assert_not_called()
    add_handler.assert_not_called()


def test_run_preserves_global_state(phantom_table, tmp_path):
    with assert_global_state_unchanged():
        run_quick_search(tmp_path / "run", phantom_table, trials=2)


def test_preflight_preserves_global_state():
    config = validate_config({"model.backbone": "support:tiny", "stages.sizes": [16]})
    with assert_global_state_unchanged():
        check_network(config.model, 3, [16], None)
        assert measure_cpu_throughput(config, 3, 16, 1) > 0


def test_gan_preserves_global_state():
    images = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 1), np.uint8)
    with assert_global_state_unchanged(), limit_threads(1):
        gan = ConditionalGan(images, np.arange(6) % 2, 0, CPU)
        list(islice(gan.run_training_steps(), 2))
        gan.generate_images(2)


@pytest.mark.parametrize("name", HEAD_TYPES)
def test_head_fit_preserves_global_state(name):
    features = np.random.default_rng(0).random((12, 4), np.float32)
    with assert_global_state_unchanged():
        HEAD_TYPES[name].fit(features, np.arange(12) % 3, np.ones(4, bool), SvmSettings())


def test_preserve_random_state_restores_state_after_exception():
    with assert_global_state_unchanged(), pytest.raises(KeyError), preserve_random_state():
        torch.rand(1)
        raise KeyError


def test_isolated_random_state_continues_seeded_sequence():
    generator = torch.Generator().manual_seed(7)
    random_state = IsolatedRandomState(7, CPU)
    for _ in range(2):
        with random_state.activate():
            assert torch.equal(torch.rand(3), torch.rand(3, generator=generator))
        torch.rand(5)
