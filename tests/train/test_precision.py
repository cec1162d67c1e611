import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from bubblenet.config.validation import validate_config
from bubblenet.train import precision
from bubblenet.train.precision import resolve_classifier_precision, resolve_precision

CPU = torch.device("cpu")


@pytest.fixture
def capabilities(monkeypatch):
    values = {"cpu_name": "first", "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: values)
    monkeypatch.setattr(precision, "supports_onednn", lambda dtype: True)
    return values


@pytest.fixture
def config(tmp_path, capabilities):
    settings = {"model.backbone": "test_efficientnet", "stages.sizes": [16, 24]}
    return validate_config({**settings, "data.cache": str(tmp_path)})


def create_mock_timer(bfloat16_seconds):
    seconds = {"float32": 1.0, "bfloat16": bfloat16_seconds}
    return Mock(side_effect=lambda settings: seconds[settings.precision])


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0.5, "bfloat16"), (0.95, "float32"), (2.8, "float32")]
)
def test_resolve_precision_selects_bfloat16_only_if_clearly_faster(config, seconds, expected):
    assert (
        resolve_precision(config, CPU, "network", create_mock_timer(seconds)).precision == expected
    )


def test_resolve_precision_skips_timing_without_native_bfloat16(config, capabilities):
    capabilities["avx512_bf16"] = False
    timer = create_mock_timer(0.5)
    assert resolve_precision(config, CPU, "network", timer).precision == "float32"
    timer.assert_not_called()


@pytest.mark.parametrize(("setting", "device"), [("bfloat16", "cpu"), ("auto", "cuda")])
def test_resolve_precision_keeps_explicit_and_cuda_settings(config, setting, device):
    config = config.with_params({"train.precision": setting})
    timer = create_mock_timer(2.0)
    assert resolve_precision(config, torch.device(device), "network", timer) == config.train
    timer.assert_not_called()


def test_resolve_precision_times_once_for_concurrent_workers(config):
    timer = create_mock_timer(0.5)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: resolve_precision(config, CPU, "net", timer), range(4)))
    assert {settings.precision for settings in results} == {"bfloat16"}
    assert timer.call_count == 2


def test_resolve_precision_times_each_network_processor_and_version(
    config, capabilities, monkeypatch
):
    timer = create_mock_timer(0.5)
    resolve_precision(config, CPU, "first", timer)
    resolve_precision(config, CPU, "second", timer)
    capabilities["cpu_name"] = "second"
    resolve_precision(config, CPU, "second", timer)
    monkeypatch.setattr(torch, "__version__", "99.0")
    resolve_precision(config, CPU, "second", timer)
    assert timer.call_count == 8


def test_resolve_classifier_precision_times_real_steps_and_preserves_random_state(config, tmp_path):
    state = torch.get_rng_state()
    resolve_classifier_precision(config, 3, CPU)
    (path,) = tmp_path.glob("precision/*.json")
    assert json.loads(path.read_text()).keys() == {"float32", "bfloat16"}
    assert torch.equal(torch.get_rng_state(), state)
