"""Unusable GPUs, simulated by making torch's device queries return real failures."""

from types import SimpleNamespace

import pytest
import torch
from support import QUICK_SETTINGS

import bubblenet
from bubblenet.config.sections.search import Cluster
from bubblenet.gpus import detect_gpus
from bubblenet.hardware import (
    StageResources,
    compute_scaling_config,
    compute_stage_resources,
    detect_hardware,
)
from bubblenet.train.models.predictor import select_prediction_device


@pytest.fixture
def outdated_driver(monkeypatch):
    def raise_driver_error(index):
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12020). Please update "
            "your GPU driver by downloading and installing a new version."
        )

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", raise_driver_error)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_detect_gpus_reports_required_driver_version(outdated_driver):
    status = detect_gpus()
    assert (status.count, select_prediction_device().type) == (0, "cpu")
    assert "found version 12020" in status.problem
    assert "NVIDIA driver 580 or newer" in status.problem


@pytest.mark.parametrize(("major", "count"), [(6, 0), (8, 1), (13, 1)])
def test_detect_gpus_rejects_architecture_older_than_torch_build(monkeypatch, major, count):
    gpu = SimpleNamespace(name="A GPU", major=major, minor=1, total_memory=2**33)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120", "compute_120"])
    status = detect_gpus()
    assert status.count == count
    assert ("compute capability 7.5" in (status.problem or "")) == (count == 0)


@pytest.mark.parametrize("gpus", [None, 0.5, [1, 2]])
def test_scaling_config_falls_back_to_cpu_if_gpu_is_unusable(outdated_driver, gpus):
    settings = Cluster(gpus=gpus)
    scaling = compute_scaling_config(settings, detect_hardware(), None)
    assert (scaling.device, scaling.gpus_per_worker) == ("cpu", 0)
    assert compute_stage_resources(settings, scaling, 2) == [StageResources(), StageResources()]


@pytest.mark.parametrize(("recipe", "message_count"), [(None, 1), ("cpu", 0)])
def test_run_reports_unusable_gpu_once(
    outdated_driver, phantom_table, tmp_path, capsys, recipe, message_count
):
    result = bubblenet.run(
        recipe, data=phantom_table, out=tmp_path / "run", trials=1, settings=QUICK_SETTINGS
    )
    assert result.summary["search"]["failed"] == 0
    assert capsys.readouterr().out.count("The GPU cannot be used") == message_count
