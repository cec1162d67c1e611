import copy
from functools import partial

import numpy as np
import pytest
import torch
from support import TrainingHook
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bubblenet.config.sections.training import Augment, Model, Train
from bubblenet.train.augmentation import augment_batch
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.train_step import TrainStep, compute_lr_factor, select_compute_dtype

CPU = torch.device("cpu")
SGD_SETTINGS = Train(optimizer="sgd", precision="float32")
HOST_SYNC_OPERATORS = {"_local_scalar_dense", "item", "nonzero", "masked_select", "is_nonzero"}


def create_memory_limit(max_batch_size):
    """Return a layer that raises OutOfMemoryError for a batch above `max_batch_size`."""

    def check_batch_size(features):
        if len(features) > max_batch_size:
            raise torch.OutOfMemoryError("out of memory")
        return features

    return TrainingHook(check_batch_size)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operator_names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operator_names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def test_train_step_accumulates_gradients_after_out_of_memory_error():
    torch.manual_seed(0)
    reference_network = nn.Linear(5, 3)
    limited_network = nn.Sequential(copy.deepcopy(reference_network), create_memory_limit(5))
    inputs = torch.randn(19, 5)
    labels = torch.arange(19) % 3
    class_weights = torch.tensor([1, 2, 0.5])
    reference_step = TrainStep(reference_network, SGD_SETTINGS, 0.1, CPU, class_weights)
    limited_step = TrainStep(limited_network, SGD_SETTINGS, 0.1, CPU, class_weights)
    for _ in range(3):
        expected_loss = reference_step.train_batch(inputs, labels, 0.3)
        torch.testing.assert_close(limited_step.train_batch(inputs, labels, 0.3), expected_loss)
    torch.testing.assert_close(limited_network[0].weight, reference_network.weight)
    assert (reference_step.accumulation_steps, limited_step.accumulation_steps) == (1, 4)


def test_train_step_raises_if_smallest_micro_batch_exceeds_memory():
    network = nn.Sequential(nn.Linear(5, 3), create_memory_limit(1))
    train_step = TrainStep(network, SGD_SETTINGS, 0.1, CPU)
    with pytest.raises(torch.OutOfMemoryError):
        train_step.train_batch(torch.randn(16, 5), torch.arange(16) % 3, 0.5)


def test_predictor_halves_batch_size_after_out_of_memory_error():
    network = Classifier(Model(backbone="test_resnet", pretrained=False), 3, 32)
    images = np.random.default_rng(0).integers(0, 256, (21, 32, 32, 1), np.uint8)
    rows = np.arange(21)
    expected = network.predict_probabilities(images, rows)
    network.register_forward_pre_hook(lambda _, inputs: create_memory_limit(5)(*inputs))
    assert network.predict_probabilities(images, rows) == pytest.approx(expected, abs=1e-6)


def test_train_step_decays_weights_but_not_biases_or_norms():
    network = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    expected = {name: value.detach().clone() for name, value in network.named_parameters()}
    expected["0.weight"] *= 1 - 0.5 * 0.1
    settings = Train(optimizer="adamw", weight_decay=0.1, schedule="constant", precision="float32")
    train_step = TrainStep(network, settings, 0.5, CPU, loss_fn=lambda logits, _: 0 * logits.sum(1))
    train_step.train_batch(torch.randn(4, 5), torch.arange(4) % 3, 0.5)
    torch.testing.assert_close(dict(network.named_parameters()), expected)


def test_sgd_recovers_from_float16_overflow_in_first_step():
    torch.manual_seed(0)
    network = nn.Linear(64, 64)
    initial_weight = network.weight.detach().clone()
    train_step = TrainStep(network, Train(optimizer="sgd", precision="float16"), 1e-6, CPU)
    # Fill freed memory with NaN, which an uninitialised momentum buffer would then contain.
    nan_tensors = [torch.full((64, 64), torch.nan) for _ in range(50)]
    del nan_tensors
    for scale in (1e3, 1e-3):
        train_step.train_batch(scale * torch.randn(8, 64), torch.arange(8), 0.5)
    assert 0 < (network.weight - initial_weight).abs().max() < 1e-5


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_train_step_calls_no_host_sync_operator(optimizer):
    network = Classifier(Model(backbone="test_efficientnet", pretrained=False), 3, 32).train()
    settings = Train(optimizer=optimizer, label_smoothing=0.1, precision="float32")
    transform = partial(augment_batch, settings=Augment())
    train_step = TrainStep(network, settings, 1e-3, CPU, torch.ones(3), transform)
    with OperatorRecorder() as recorder:
        train_step.train_batch(torch.rand(4, 1, 32, 32), torch.arange(4) % 3, 0.5)
    assert "grid_sampler_2d" in recorder.operator_names
    assert not recorder.operator_names & HOST_SYNC_OPERATORS


def test_step_schedule_drops_learning_rate_after_each_period():
    settings = Train(schedule="step", drop_factor=0.1, drop_epochs=10)
    factors = [compute_lr_factor(settings, epoch / 25, 25) for epoch in (0.5, 9.5, 10.5, 24.5)]
    assert factors == pytest.approx([1, 1, 0.1, 0.01])


@pytest.mark.parametrize(("is_native", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_select_compute_dtype_requires_native_bfloat16_on_cpu(monkeypatch, is_native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    assert select_compute_dtype("auto", CPU) == dtype


@pytest.mark.parametrize(
    ("major", "dtype"), [(6, torch.float32), (7, torch.float16), (8, torch.bfloat16)]
)
def test_select_compute_dtype_follows_cuda_capability(monkeypatch, major, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert select_compute_dtype("auto", torch.device("cuda")) == dtype
