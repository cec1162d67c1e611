import pytest

from bubblenet import InputError
from bubblenet.config.sections.search import Cluster
from bubblenet.config.validation import validate_config
from bubblenet.hardware import (
    Hardware,
    ScalingConfig,
    StageResources,
    compute_cluster_scaling_config,
    compute_scaling_config,
    compute_stage_resources,
)

HEAD_NODE = Hardware(0, 0, 2**34)
GPU_NODE = Hardware(8, 2, 2**36)


@pytest.mark.parametrize(
    ("settings", "cpus", "gpus", "trials", "expected"),
    [
        ({}, 2, 0, None, ScalingConfig(2, 1, 0)),
        ({}, 2, 0, 1, ScalingConfig(1, 2, 0)),
        ({}, 64, 0, None, ScalingConfig(8, 8, 0)),
        ({}, 16, 2, None, ScalingConfig(2, 8, 1)),
        ({"gpus": 0.5}, 16, 1, None, ScalingConfig(2, 8, 0.5)),
        ({"ray": False}, 4, 0, None, ScalingConfig(1, 4, 0)),
    ],
)
def test_scaling_config_divides_resources_among_workers(settings, cpus, gpus, trials, expected):
    hardware = Hardware(cpus, gpus, 2**36)
    assert compute_scaling_config(Cluster(**settings), hardware, trials) == expected


@pytest.mark.parametrize(
    ("settings", "gpu_gibibytes", "trials", "worker_count"),
    [({}, 80, None, 4), ({}, 12, None, 2), ({}, 80, 3, 2), ({"workers": 2}, 80, None, 2)],
)
def test_scaling_config_runs_two_workers_on_large_gpu(
    settings, gpu_gibibytes, trials, worker_count
):
    hardware = Hardware(16, 2, 2**36, gpu_gibibytes * 2**30)
    scaling = compute_scaling_config(Cluster(**settings), hardware, trials)
    assert scaling.worker_count == worker_count
    assert scaling.worker_count * scaling.gpus_per_worker == 2


@pytest.mark.parametrize("settings", [{"workers": 3}, {"cpus": 4}, {"gpus": 1}])
def test_scaling_config_rejects_request_above_capacity(settings):
    with pytest.raises(InputError, match="there are 2 CPUs and 0 GPUs"):
        compute_scaling_config(Cluster(**settings), Hardware(2, 0, 2**36), None)


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (ScalingConfig(1, 4, 0), "1, with 4 cores"),
        (ScalingConfig(2, 1, 0), "2, with 1 core each"),
        (ScalingConfig(2, 8, 0.5), "2, with 0.5 GPU each"),
    ],
)
def test_scaling_config_formats_worker_resources(scaling, expected):
    assert str(scaling) == expected


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({}, [HEAD_NODE, GPU_NODE, GPU_NODE, Hardware(64, 0, 2**38)], ScalingConfig(4, 2, 1)),
        ({}, [Hardware(4, 4, 2**36), GPU_NODE], ScalingConfig(6, 1, 1)),
        ({"gpus": [0.25, 1, 4]}, [GPU_NODE, GPU_NODE], ScalingConfig(16, 1, 0.25)),
        ({}, [HEAD_NODE, Hardware(16, 0, 12 * 2**30)], ScalingConfig(4, 4, 0)),
        ({"workers": 3}, [Hardware(16, 0, 2**38)] * 2, ScalingConfig(3, 1, 0)),
    ],
)
def test_cluster_scaling_config_fits_workers_to_every_node(settings, nodes, expected):
    assert compute_cluster_scaling_config(Cluster(**settings), nodes, None) == expected


def test_stage_resources_reserve_several_workers_for_large_stage():
    settings = Cluster(gpus=[0.25, 0.5, 1, 4])
    scaling = compute_cluster_scaling_config(settings, [GPU_NODE] * 2, 1)
    assert compute_stage_resources(settings, scaling, 4) == [
        StageResources(1, 1),
        StageResources(1, 2),
        StageResources(1, 4),
        StageResources(4, 4),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": 5}, "never fit: .* 8 CPUs and 2 GPUs on 2 of the nodes"),
        ({"cpus": 9}, "never fit"),
        ({"gpus": [1, 3], "workers": 2}, "requires 3 workers"),
    ],
)
def test_cluster_scaling_config_rejects_request_above_capacity(settings, message):
    with pytest.raises(InputError, match=message):
        compute_cluster_scaling_config(Cluster(**settings), [HEAD_NODE, GPU_NODE, GPU_NODE], None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cluster.gpus": 1.5}, "an integer, got 1.5"),
        ({"cluster.gpus": [0, 1, 1]}, "every stage"),
        ({"cluster.gpus": [1, 2]}, "2 values for the 3"),
        ({"cluster.gpus": 2, "cluster.ray": False}, "requires cluster.ray=true"),
        ({"cluster.address": "ray://head:10001"}, "bubblenet submit"),
        ({"cluster.address": "me:hunter2@head:6379"}, "no credentials"),
    ],
)
def test_validate_config_rejects_invalid_cluster_settings(settings, message):
    with pytest.raises(InputError, match=message) as error:
        validate_config(settings)
    assert "hunter2" not in str(error.value)
