import copy

import numpy as np
import pytest
import torch
from torch import nn

from bubblenet.config.sections.training import Model
from bubblenet.train.grad_cam import find_last_feature_layer
from bubblenet.train.kernels.fusion import FusedConvolution, supports_onednn
from bubblenet.train.models.backbones import freeze_blocks
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.models.predictor import Predictor

# Together they contain every type in FUSIBLE_CHILDREN and POST_OPERATIONS.
BACKBONES = [
    "efficientnet_b0",
    "mobilenetv2_035",
    "mobilenetv4_conv_small_050",
    "resnet18",
    "test_efficientnet",
    "test_resnet",
    "tf_mobilenetv3_small_075",
]
IMAGES = np.random.default_rng(0).integers(0, 255, (6, 48, 48, 3), np.uint8)
ROWS = np.arange(len(IMAGES))

pytestmark = pytest.mark.skipif(not supports_onednn(torch.float32), reason="needs oneDNN")


def build_network(backbone):
    """Return a classifier with random BatchNorm parameters and fitted running statistics."""
    torch.manual_seed(0)
    network = Classifier(Model(backbone=backbone, dropout=0), 3, 48).train()
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 0.3, 0.7)
            nn.init.normal_(norm.bias, std=0.3)
            norm.momentum = 1.0
    with torch.no_grad():
        network(torch.rand(16, 3, 48, 48))
    return network


def count_fused_layers(network):
    return sum(isinstance(module.forward, FusedConvolution) for module in network.modules())


def compute_gradients(network, images):
    loss = nn.functional.cross_entropy(network(images), torch.arange(len(images)) % 3)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)])


@pytest.mark.parametrize("backbone", BACKBONES)
def test_fused_inference_matches_plain_modules(backbone):
    network = build_network(backbone)
    with network.fuse_for_inference():
        assert count_fused_layers(network) > 0
    assert count_fused_layers(network) == 0
    expected = Predictor.predict_probabilities(network, IMAGES, ROWS, flip_tta=True)
    actual = network.predict_probabilities(IMAGES, ROWS, flip_tta=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_freeze_backbone_keeps_gradients_and_state(backbone):
    fused = build_network(backbone)
    plain = copy.deepcopy(fused)
    fused.freeze_backbone(0.5)
    for norm in freeze_blocks(plain.backbone, 0.5):
        norm.eval()
    assert count_fused_layers(fused) > 0
    # Rounding can change the sign of a ReLU's input, and with it the derivative. SiLU is smooth.
    tolerance = 1e-3 if backbone == "efficientnet_b0" else 0.05
    for size in (48, 64):
        images = torch.rand(8, 1, size, size)
        actual = compute_gradients(fused, images)
        expected = compute_gradients(plain, images)
        assert (actual - expected).norm() < tolerance * expected.norm()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


def test_fused_inference_matches_plain_modules_under_autocast():
    network = build_network("test_efficientnet")
    expected = Predictor.predict_probabilities(network, IMAGES, ROWS)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(network.predict_probabilities(IMAGES, ROWS), expected, atol=0.05)


def test_fused_inference_uses_updated_weights():
    network = build_network("test_efficientnet")
    reference = copy.deepcopy(network)
    network.freeze_backbone(0.5)
    network.predict_probabilities(IMAGES, ROWS)
    for classifier in (network, reference):
        classifier.backbone.conv_head.weight.data.neg_()
    expected = Predictor.predict_probabilities(reference, IMAGES, ROWS)
    np.testing.assert_allclose(network.predict_probabilities(IMAGES, ROWS), expected, atol=1e-4)


def test_fused_inference_falls_back_without_onednn(monkeypatch):
    network = build_network("test_efficientnet")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    expected = Predictor.predict_probabilities(network, IMAGES, ROWS)
    np.testing.assert_array_equal(network.predict_probabilities(IMAGES, ROWS), expected)


def test_fused_convolution_propagates_input_gradients():
    network = build_network("test_efficientnet").eval()
    images = torch.rand(2, 3, 48, 48, requires_grad=True)
    expected = torch.autograd.grad(network(images).sum(), images)
    network.freeze_backbone(0)
    actual = torch.autograd.grad(network(images).sum(), images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert find_last_feature_layer(network, 48) is not None


def test_classifier_does_not_fuse_custom_network():
    model = Model(backbone="timm.models.resnet:resnet10t")
    network = Classifier(model, 3, 48)
    network.freeze_backbone(0.5)
    with network.fuse_for_inference():
        assert count_fused_layers(network) == 0
