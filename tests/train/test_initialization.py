import pytest
import timm
import torch

from bubblenet.config.sections.training import Model
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.models.initialization import SkipRandomInitialization


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_resnet", "test_vit"])
def test_skip_random_initialization_draws_no_random_numbers(backbone):
    state = torch.get_rng_state()
    with SkipRandomInitialization():
        timm.create_model(backbone)
    assert torch.equal(torch.get_rng_state(), state)


# LeViT has buffers outside its state dict.
@pytest.mark.parametrize("backbone", ["test_efficientnet", "levit_128s", "support:tiny"])
def test_uninitialized_classifier_reproduces_checkpoint(backbone):
    saved = Classifier(Model(backbone=backbone), 3, 32).eval()
    restored = Classifier(Model(backbone=backbone), 3, 32, initialize=False).eval()
    restored.load_state_dict(saved.state_dict())
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(restored(images), saved(images))
