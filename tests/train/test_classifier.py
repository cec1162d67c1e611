import logging

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from bubblenet import InputError
from bubblenet.config.sections.training import Model
from bubblenet.train.checkpoints import deserialize_checkpoint, serialize_checkpoint
from bubblenet.train.models.backbones import freeze_blocks, resolve_initial_weights
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.preflight import check_network

ATTENTION = {"squeeze_excite": True, "spatial_attention": True}


@pytest.mark.parametrize("attention", [{}, ATTENTION], ids=["plain", "attention"])
@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_efficientnet", "test_vit", "test_mambaout", "support:tiny"]
)
def test_classifier_loads_checkpoint_from_smaller_image_size(backbone, attention):
    model = Model(backbone=backbone, **attention)
    small = Classifier(model, 3, 40)
    large = Classifier(model, 3, 72)
    large.load_state_dict(deserialize_checkpoint(serialize_checkpoint(small)))
    images = torch.rand(2, 1, 72, 72)
    torch.testing.assert_close(large.eval()(images), small.eval()(images))
    assert large.train()(images).shape == (2, 3)


def test_classifier_builds_dcwoa_architecture():
    model = Model(backbone="legacy_xception", head="three_dense", units=300, **ATTENTION)
    network = Classifier(model, 4, 100)
    widths = [layer.out_features for layer in network.head if isinstance(layer, nn.Linear)]
    assert widths == [300, 128, 128, 4]
    layer_types = [type(layer) for layer in network.head]
    assert (layer_types.count(nn.BatchNorm1d), layer_types.count(nn.Dropout)) == (4, 3)
    assert network(torch.rand(2, 3, 100, 100)).shape == (2, 4)


def test_binary_classifier_uses_single_sigmoid_output():
    network = Classifier(Model(backbone="support:tiny", head="one_dense"), 2, 16)
    outputs = []
    network.head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    images = np.random.default_rng(0).integers(0, 255, (5, 16, 16, 1), np.uint8)
    probabilities = network.predict_probabilities(images, np.arange(5))
    assert outputs[0].shape == (5, 1)
    np.testing.assert_allclose(probabilities[:, 1], outputs[0].sigmoid()[:, 0], atol=1e-6)


@pytest.mark.parametrize("head", ["linear", "three_dense"])
def test_update_head_statistics_standardizes_batchnorm_outputs(head):
    torch.manual_seed(0)
    network = Classifier(Model(backbone="support:tiny", head=head), 3, 16)
    images = torch.rand(40, 1, 16, 16)
    network.update_head_statistics(images.split(7))
    outputs = []
    for layer in network.head:
        if isinstance(layer, nn.BatchNorm1d):
            layer.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    network(images)
    for output in outputs:
        assert output.mean(0).abs().max() < 1e-3
        assert output.std(0).max().item() == pytest.approx(1, abs=0.05)


def test_classifier_adds_no_head_to_custom_network_with_num_classes():
    network = Classifier(Model(backbone="support:CompleteClassifier"), 4, 16).train()
    network(torch.rand(3, 1, 24, 24)).sum().backward()
    assert isinstance(network.head, nn.Identity)
    assert network.backbone.out.weight.grad.shape == (4, 64)


@pytest.fixture(scope="module", params=["weights.safetensors", "weights.pth"])
def resnet_weights(request, tmp_path_factory):
    """The path of a weights file, and the state dict in it."""
    path = tmp_path_factory.mktemp("weights") / request.param
    state = timm.create_model("test_resnet", num_classes=7).state_dict()
    save_state = torch.save if path.suffix == ".pth" else save_file
    save_state(state, path)
    return path, state


def test_classifier_loads_backbone_weights_from_file(resnet_weights):
    path, expected_state = resnet_weights
    network = Classifier(Model(backbone="test_resnet"), 3, 32, path)
    for name, tensor in network.backbone.state_dict().items():
        assert torch.equal(tensor, expected_state[name])


def test_classifier_rejects_weights_of_other_architecture(resnet_weights):
    path, _ = resnet_weights
    with pytest.raises(InputError, match=r"lacks \d+ of the backbone's weights"):
        Classifier(Model(backbone="test_vit"), 3, 32, path)


def test_resolve_initial_weights_suggests_local_file_after_failed_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(InputError, match=r"model\.weights=FILE"):
        resolve_initial_weights(Model(backbone="test_resnet"), tmp_path)


def test_resolve_initial_weights_restores_hub_log_level(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "huggingface_hub")
    monkeypatch.setattr(timm, "create_model", lambda *arguments, **options: nn.Linear(1, 1))
    resolve_initial_weights(Model(backbone="test_resnet"), tmp_path)
    assert logging.getLogger("huggingface_hub").level == logging.INFO


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet_18", "Did you mean 'resnet18'"),
        ("resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("zzzzzz", r"timm\.list_models\(\)"),
        ("nowhere:build", "No module named 'nowhere'"),
        ("support:return_non_network", "must return a torch.nn.Module"),
        ("inception_v3", "does not accept images of 32 px"),
    ],
)
def test_check_network_reports_unusable_backbone(backbone, message):
    with pytest.raises(InputError, match=message):
        check_network(Model(backbone=backbone), 3, [32, 64], None)


def test_freeze_blocks_keeps_last_blocks_trainable():
    parameter_fractions = []
    for trainable_fraction in (0, 0.3, 0.7, 1):
        backbone = timm.create_model("test_efficientnet", num_classes=0)
        freeze_blocks(backbone, trainable_fraction)
        is_trainable = [parameter.requires_grad for parameter in backbone.parameters()]
        assert is_trainable == sorted(is_trainable)
        parameter_fractions.append(np.mean(is_trainable))
    assert parameter_fractions[0] == 0
    assert parameter_fractions[-1] == 1
    assert (np.diff(parameter_fractions) > 0).all()
