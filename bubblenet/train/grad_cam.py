"""Grad-CAM (Selvaraju et al., 2017) for any convolutional classifier."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bubblenet.data.imaging.images import Pixels
from bubblenet.train.device_cache import gather_batch, upload_array
from bubblenet.train.models.predictor import Predictor


@torch.no_grad()
def find_last_feature_layer(network: Predictor, size: int) -> nn.Module | None:
    """Return the last layer that outputs a spatial feature map for images of `size` px.

    Returns None if that map has no gradient, and for a transformer, whose last feature map is its
    patch embedding.
    """
    if any(hasattr(module, "patch_embed") for module in network.modules()):
        return None
    layers = []

    def record_layer(layer: nn.Module, inputs: Any, output: Any) -> None:
        is_feature_map = isinstance(output, Tensor) and output.ndim == 4
        if is_feature_map and output.shape[2] == output.shape[3] > 1:
            layers.append(layer)

    hooks = [layer.register_forward_hook(record_layer) for layer in network.modules()]
    network.eval()(torch.zeros(1, 3, size, size, device=network.device))
    for hook in hooks:
        hook.remove()
    blank_images = np.zeros((1, size, size, 1), np.uint8)
    try:
        compute_grad_cam(network, layers[-1], blank_images, np.zeros(1, np.int64))
    except (IndexError, RuntimeError):  # A custom network may detach its feature map.
        return None
    return layers[-1]


@torch.enable_grad()
def compute_grad_cam(
    network: Predictor, layer: nn.Module, images: Pixels, class_indices: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Compute each image's heat map in [0, 1] for its class, at the resolution of `layer`.

    This leaves `network` in eval mode, with its parameters frozen.
    """
    feature_maps = []

    @torch.enable_grad()  # A custom network may run its backbone under `no_grad`.
    def capture_feature_map(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if output.ndim != 4:  # The head may reuse the same activation module.
            return output
        feature_maps.append(output.detach().requires_grad_())
        return feature_maps[-1].clone()  # The next layer may operate in place.

    network.eval().requires_grad_(False)
    with layer.register_forward_hook(capture_feature_map):
        logits = network(gather_batch(images, np.arange(len(images)), network.device))
    # Centre the logits, since the first logit of a binary classifier is the constant 0.
    centred_logits = logits - logits.mean(1, keepdim=True)
    class_logits = centred_logits.gather(1, upload_array(class_indices, network.device)[:, None])
    (gradients,) = torch.autograd.grad(class_logits.sum(), feature_maps[-1])
    heat_maps = (gradients.mean((2, 3), keepdim=True) * feature_maps[-1].detach()).sum(1).relu()
    return (heat_maps / heat_maps.amax((1, 2), keepdim=True).clamp_min(1e-30)).cpu().numpy()
