"""Compare DDP between two real processes with one process at the same global batch size."""

import itertools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import train_distributed

from bubblenet.cluster.rendezvous import RendezvousServer
from bubblenet.config.validation import validate_config
from bubblenet.data.cache.image_cache import build_cache
from bubblenet.data.dataset import Subset, seal_test_set
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.report.terminal import Terminal
from bubblenet.search.schedulers.protocol import Job
from bubblenet.tasks.classification.audit import Audit
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.train.distributed import DistributedContext
from bubblenet.train.stage import run_stage
from bubblenet.train.train_step import limit_threads
from bubblenet.train.workload import Workload

TOLERANCE = 1e-4  # The value that docs/benchmarks.md states.
SETTINGS = {
    "model.pretrained": False,
    "stages.sizes": [32],
    "stages.epochs": 3,
    "train.batch_size": 15,  # Shards of 7 and 8 images.
    "train.precision": "float32",
}
FAILING_BACKBONE = "support:create_batch_sensitive_network"  # Raises on a batch of 8.
BACKBONES = ["test_resnet", "test_efficientnet", "support:tiny", FAILING_BACKBONE]


@pytest.fixture(scope="module")
def workload(phantom_table, tmp_path_factory):
    config = validate_config(SETTINGS)
    directory = tmp_path_factory.mktemp("ddp")
    audit = Audit(config, read_manifest(phantom_table), Terminal(quiet=True))
    cache = build_cache(audit.images, config.preprocess, [32], directory, 1)
    data, _ = seal_test_set(audit.samples, cache)
    data = replace(data, val=Subset(data.val.rows[:7], data.val.labels[:7], data.val.groups[:7]))
    weight_paths = {(name, False, None): None for name in BACKBONES}
    with limit_threads(1):
        yield Workload(config, data, directory, weight_paths, runner=CLASSIFICATION_TRAINER)


@pytest.fixture(scope="module")
def ddp_runner():
    """A function that runs a job as rank 0 in this process and as rank 1 in another."""
    with (
        patch.dict(os.environ),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        server = RendezvousServer("127.0.0.1")
        attempt_ids = itertools.count()

        def run_job(rank0_workload, rank1_workload, job):
            arguments = (job, server.address, next(attempt_ids))
            rank1_future = pool.submit(
                train_distributed, rank1_workload, *arguments, DistributedContext(1, 2)
            )
            rank0_result = train_distributed(rank0_workload, *arguments, DistributedContext(0, 2))
            return rank0_result, rank1_future.result()

        yield run_job


@pytest.mark.parametrize(
    "params",
    [
        {"model.backbone": "test_resnet"},
        {"model.backbone": "test_efficientnet", "train.optimizer": "sgd", "stages.unfreeze": 0.5},
        {
            "model.backbone": "support:tiny",
            "train.optimizer": "sgd",
            "model.head": "three_dense",
            # At a ReLU's kink, rounding error changes even a single worker's result by up to 0.02.
            "model.activation": "gelu",
        },
    ],
)
def test_ddp_matches_single_process(workload, ddp_runner, params):
    job = Job(0, 0, params)
    checkpoint_path = workload.checkpoint_directory / "0-0.safetensors"
    expected = run_stage(workload, job, torch.device("cpu"))
    expected_weights = load_file(checkpoint_path)
    checkpoint_path.unlink()
    rank0, rank1 = ddp_runner(workload, workload, job)
    assert rank0.error is None, rank0.error_traceback
    assert rank0.validation_outputs.shape == (7, 3)
    np.testing.assert_array_equal(rank0.validation_outputs, rank1.validation_outputs)
    np.testing.assert_allclose(
        rank0.validation_outputs, expected.validation_outputs, atol=TOLERANCE
    )
    for name, curve in expected.curves.items():
        np.testing.assert_allclose(rank0.curves[name], curve, atol=TOLERANCE)
    torch.testing.assert_close(
        load_file(checkpoint_path), expected_weights, atol=10 * TOLERANCE, rtol=0
    )


def test_ddp_stops_all_ranks_when_one_reaches_deadline(workload, ddp_runner):
    expired_workload = replace(workload, deadline=time.time())
    job = Job(0, 0, {"model.backbone": "support:tiny", "stages.epochs": 1000})
    rank0, rank1 = ddp_runner(workload, expired_workload, job)
    assert (rank0.error, rank1.error) == (None, None)
    assert rank0.completed_fraction == rank1.completed_fraction < 0.01


def test_ddp_error_in_one_rank_unblocks_other_rank(workload, ddp_runner):
    rank0, rank1 = ddp_runner(workload, workload, Job(0, 0, {"model.backbone": FAILING_BACKBONE}))
    assert "this network is broken" in rank1.error
    assert "by peer" in rank0.error


@given(st.integers(0, 100), st.integers(1, 16))
def test_get_shard_partitions_items_evenly(item_count, world_size):
    shards = [
        range(item_count)[DistributedContext(rank, world_size).get_shard(item_count)]
        for rank in range(world_size)
    ]
    assert [item for shard in shards for item in shard] == list(range(item_count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
