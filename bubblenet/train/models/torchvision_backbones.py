"""The backbones of the deep-features paper that torchvision provides and timm does not."""

from typing import Any

from torch import nn
from torchvision import models

from bubblenet.errors import InputError, format_suggestion

TORCHVISION_PREFIX = "torchvision/"
TORCHVISION_OPTIONS: dict[str, dict[str, Any]] = {
    f"{TORCHVISION_PREFIX}googlenet": {
        "aux_logits": False,
        "transform_input": True,  # The pretrained weights expect Inception's input scaling.
        "init_weights": False,
    },
    f"{TORCHVISION_PREFIX}shufflenet_v2_x1_0": {},
    f"{TORCHVISION_PREFIX}squeezenet1_1": {},
}


def build_torchvision_backbone(name: str, pretrained: bool = False) -> nn.Module:
    """Build a torchvision network without its classification layer."""
    if name not in TORCHVISION_OPTIONS:
        raise InputError(
            f"Unknown backbone '{name}'. {format_suggestion(name, TORCHVISION_OPTIONS)}"
        )
    architecture = name.removeprefix(TORCHVISION_PREFIX)
    network = models.get_model(architecture, **TORCHVISION_OPTIONS[name])
    if isinstance(network, models.SqueezeNet):
        network.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        network.fc = nn.Identity()
    if pretrained:
        weights = models.get_model_weights(architecture)["DEFAULT"]
        state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        network.load_state_dict({key: state[key] for key in network.state_dict()})
    return network
