import numpy as np
import pytest
import torch

from bubblenet.config.sections.training import Model
from bubblenet.train.grad_cam import compute_grad_cam, find_last_feature_layer
from bubblenet.train.models.classifier import Classifier

IMAGES = np.random.default_rng(0).integers(256, size=(2, 96, 96, 1), dtype=np.uint8)


@pytest.mark.parametrize("class_count", [2, 3])
def test_grad_cam_equals_class_activation_map_for_frozen_linear_head(class_count):
    torch.manual_seed(0)
    network = Classifier(Model(backbone="support:tiny"), class_count, 96)
    network.requires_grad_(False).eval()
    layer = find_last_feature_layer(network, 96)
    heat_maps = compute_grad_cam(network, layer, IMAGES, np.array([0, 1]))
    weights = network.head[-1].weight
    if class_count == 2:
        weights = torch.cat([0 * weights, weights])
    features = network._compute_features(torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255)
    expected = torch.einsum("nc,nchw->nhw", (weights - weights.mean(0))[:2], features).relu()
    np.testing.assert_allclose(heat_maps, expected / expected.amax((1, 2), keepdim=True), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "map_size"),
    [
        ({"backbone": "efficientnet_b0"}, 3),
        ({"backbone": "test_resnet", "spatial_attention": True, "squeeze_excite": True}, 3),
        ({"backbone": "support:CompleteClassifier"}, 2),
    ],
)
def test_grad_cam_uses_last_feature_map_and_preserves_predictions(settings, map_size):
    network = Classifier(Model(**settings), 3, 96)
    rows = np.arange(2)
    expected = network.predict_probabilities(IMAGES, rows)
    layer = find_last_feature_layer(network, 96)
    assert compute_grad_cam(network, layer, IMAGES, rows).shape == (2, map_size, map_size)
    np.testing.assert_allclose(network.predict_probabilities(IMAGES, rows), expected, atol=1e-6)


def test_find_last_feature_layer_supports_backbone_under_no_grad():
    network = Classifier(Model(backbone="support:CompleteClassifier"), 3, 96)
    backbone = network.backbone
    compute_features = torch.no_grad()(backbone.body.__call__)
    backbone.forward = lambda images: backbone.out(compute_features(images).flatten(1))
    assert find_last_feature_layer(network, 96) is not None


def test_find_last_feature_layer_returns_none_for_detached_features():
    network = Classifier(Model(backbone="support:CompleteClassifier"), 3, 96)
    backbone = network.backbone
    backbone.forward = lambda images: backbone.out(backbone.body(images).detach().flatten(1))
    assert find_last_feature_layer(network, 96) is None


def test_find_last_feature_layer_returns_none_for_transformer():
    assert find_last_feature_layer(Classifier(Model(backbone="test_vit"), 3, 160), 160) is None
