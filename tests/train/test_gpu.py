"""Compare GPU training with CPU training, for `make gpu-check-agreement`.

Without a GPU, one case per optimizer runs with the CPU as the device under test.
"""

import warnings
from functools import partial

import numpy as np
import pytest
import torch

from bubblenet.cluster.rendezvous import RendezvousServer, join_process_group
from bubblenet.config.sections.training import Augment, Model, Train
from bubblenet.config.validation import validate_config
from bubblenet.data.cache.image_cache import ImageCache
from bubblenet.data.dataset import Subset, TrainValData
from bubblenet.search.schedulers import Job
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.train import device_cache
from bubblenet.train.augmentation import augment_batch
from bubblenet.train.distributed import SINGLE_PROCESS, DistributedContext
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.stage import run_stage
from bubblenet.train.train_step import TrainStep
from bubblenet.train.workload import Workload, get_weights_key

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

CPU = torch.device("cpu")
GPU = torch.device("cuda") if HAS_GPU else CPU
# Each device has a separate random number generator, so comparisons disable random operations.
DETERMINISTIC_PARAMS = {
    "augment.strength": 0,
    "augment.window": 1,
    "augment.flip": False,
    "model.dropout": 0,
}
STEP_COUNT = 40


@pytest.fixture
def workload(tmp_path):
    """A workload with one epoch of STEP_COUNT steps."""
    rows = np.arange(16 * STEP_COUNT)
    labels = rows % 3
    noise = np.random.default_rng(0).integers(0, 200, (len(rows), 32, 32, 1))
    np.save(tmp_path / "32.npy", (noise + 25 * labels[:, None, None, None]).astype(np.uint8))
    subset = Subset(rows, labels, rows)
    settings = {"model.backbone": "test_resnet", "model.pretrained": False, "train.batch_size": 16}
    config = validate_config(settings | {"stages.sizes": [32], "stages.epochs": 1})
    data = TrainValData(ImageCache(tmp_path), list("abc"), subset, subset)
    return Workload(
        config, data, tmp_path, {get_weights_key(config.model): None}, runner=CLASSIFICATION_TRAINER
    )


@pytest.fixture(scope="module")
def cpu_probabilities():
    """The reference results by optimizer, which the first test that needs one computes."""
    return {}


@pytest.mark.parametrize("precision", ["float32", "auto", "float16"] if HAS_GPU else ["float32"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adamax", "nadam", "rmsprop"])
@pytest.mark.parametrize(
    ("use_cuda_graph", "memory_fraction"),
    [(True, 0.15), (True, 0), (False, 0.15)] if HAS_GPU else [(True, 0)],
)
def test_run_stage_on_gpu_approximates_cpu_result(
    workload, cpu_probabilities, monkeypatch, precision, optimizer, use_cuda_graph, memory_fraction
):
    monkeypatch.setattr(device_cache, "MAX_GPU_MEMORY_FRACTION", memory_fraction)
    params = DETERMINISTIC_PARAMS | {
        "train.optimizer": optimizer,
        "train.cuda_graph": use_cuda_graph,
    }
    if optimizer not in cpu_probabilities:
        job = Job(0, 0, params | {"train.precision": "float32"})
        cpu_probabilities[optimizer] = run_stage(workload, job, CPU).validation_outputs
    result = run_stage(workload, Job(0, 0, params | {"train.precision": precision}), GPU)
    assert np.abs(result.validation_outputs - cpu_probabilities[optimizer]).mean() < 0.03
    images = device_cache.load_to_device(workload.data, 32, GPU)
    assert isinstance(images, torch.Tensor) == (memory_fraction > 0)


@needs_gpu
def test_run_stage_restores_cuda_random_state(workload):
    expected = torch.cuda.get_rng_state()
    run_stage(workload, Job(0, 0, {}), GPU)
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@needs_gpu
@pytest.mark.parametrize("use_cuda_graph", [True, False])
def test_run_stage_needs_no_host_sync_within_epoch(workload, use_cuda_graph):
    sync_counts = []
    with warnings.catch_warnings(record=True) as sync_warnings:

        def record_sync_count():
            sync_counts.append(len(sync_warnings))
            return 0.0

        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        job = Job(0, 0, {"train.cuda_graph": use_cuda_graph})
        try:
            run_stage(workload, job, GPU, record_sync_count)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # A heartbeat precedes each step. The next one follows the copy of the epoch's losses.
    assert len(sync_counts) > STEP_COUNT
    assert sync_counts[5] == sync_counts[STEP_COUNT - 1]  # Step 5 follows the graph capture.
    assert sync_counts[STEP_COUNT] == sync_counts[STEP_COUNT - 1] + 1


def create_warm_train_step(
    backbone, size, batch_size, optimizer="adamw", precision="bfloat16", distributed=SINGLE_PROCESS
):
    """Return a TrainStep that has run three steps beyond its CUDA graph's warm-up."""
    network = Classifier(Model(backbone=backbone, pretrained=False), 3, size).to(GPU).train()
    train_step = TrainStep(
        network,
        Train(precision=precision, optimizer=optimizer),
        1e-3,
        GPU,
        class_weights=torch.ones(3),
        transform=partial(augment_batch, settings=Augment(), crop_size=size - 8),
        use_cuda_graph=True,
        distributed=distributed,
    )
    images = torch.rand(batch_size, 1, size, size).to(GPU)
    labels = torch.arange(batch_size).to(GPU) % 3
    step_count = train_step.graph.warm_up_steps + 3
    losses = [train_step.train_batch(images, labels, 0.5) for _ in range(step_count)]
    assert torch.stack(losses).isfinite().all()
    return train_step


@needs_gpu
@pytest.mark.parametrize("backbone", ["resnet18", "efficientnet_b0", "legacy_xception"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_train_step_captures_common_backbones(backbone, optimizer):
    assert create_warm_train_step(backbone, 100, 8, optimizer).graph.is_captured


@needs_gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd", "adamax", "nadam", "rmsprop"])
def test_train_step_captures_every_optimizer_and_precision(optimizer, precision):
    train_step = create_warm_train_step("test_efficientnet", 40, 8, optimizer, precision)
    assert train_step.graph.is_captured


class SingleRankContext(DistributedContext):
    """Enables the distributed code paths with one rank, since NCCL rejects two on one GPU."""

    is_distributed = True


@needs_gpu
def test_train_step_captures_ddp_over_nccl(workload):
    context = SingleRankContext()
    params = DETERMINISTIC_PARAMS | {"train.precision": "float32", "train.optimizer": "sgd"}
    job = Job(0, 0, params)
    expected = run_stage(workload, job, GPU)
    server = RendezvousServer("127.0.0.1")
    for group_index in range(2):  # A reused worker joins several process groups in sequence.
        with join_process_group(server.address, group_index, context, GPU, 60):
            train_step = create_warm_train_step("test_efficientnet", 40, 8, distributed=context)
            assert train_step.graph.is_captured
            train_step.release_memory()
            result = run_stage(workload, job, GPU, distributed=context)
        assert np.abs(result.validation_outputs - expected.validation_outputs).mean() < 0.01


@needs_gpu
def test_train_step_splits_batch_after_cuda_out_of_memory_error():
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 2**30
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(limit_bytes / total_bytes)
    try:
        assert create_warm_train_step("efficientnet_b0", 256, 64).accumulation_steps > 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
