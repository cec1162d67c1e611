"""The image classifier: input normalisation, a backbone, optional attention, and a head."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bubblenet.config.sections.training import Model
from bubblenet.errors import InputError
from bubblenet.train.device_cache import ImageArray
from bubblenet.train.kernels.cpu_layers import use_small_map_kernels
from bubblenet.train.kernels.depthwise import reroute_depthwise_convolutions
from bubblenet.train.kernels.fusion import fuse_convolutions, fuse_for_inference
from bubblenet.train.models.attention import SpatialAttention, SqueezeExcite
from bubblenet.train.models.backbones import build_backbone, freeze_blocks, load_weights
from bubblenet.train.models.initialization import SkipRandomInitialization
from bubblenet.train.models.predictor import Predictor

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
# The inputs of a linear head with more features are scaled to the total variance of this many.
REFERENCE_FEATURE_COUNT = 128


class Classifier(Predictor):
    """Maps images in [0, 1] to class logits.

    Args:
        model: The settings of the backbone, the attention blocks and the head.
        class_count: With 0, there is no head and only `compute_pooled_features` is useful.
        size: An image size that the backbone accepts, for inferring its output shape.
        weights_path: A file with the backbone's initial weights.
        initialize: Pass False if a checkpoint will be loaded. The backbone's weights may then be 0.

    Raises:
        InputError: If the backbone cannot be built, or its output does not fit the settings.
    """

    mean: Tensor
    std: Tensor
    offsets: Tensor  # Added to the logits in eval mode. A buffer, so that checkpoints include it.

    def __init__(
        self,
        model: Model,
        class_count: int,
        size: int,
        weights_path: Path | None = None,
        initialize: bool = True,
    ) -> None:
        super().__init__()
        # Custom code may keep random tensors outside its state dict.
        needs_initialization = model.is_custom or (initialize and weights_path is None)
        with nullcontext() if needs_initialization else SkipRandomInitialization():
            self.backbone, outputs_logits = build_backbone(model, class_count)
        if weights_path is not None:
            load_weights(self.backbone, weights_path)
        pretrained_config = getattr(self.backbone, "pretrained_cfg", {})
        for name, default in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            channel_values = torch.tensor(pretrained_config.get(name, default))
            self.register_buffer(name, channel_values[:, None, None])
        self.register_buffer("offsets", torch.zeros(class_count))
        self.fixed_input_size: tuple[int, ...] | None = None
        is_resizable = getattr(self.backbone, "dynamic_img_size", False)
        if pretrained_config.get("fixed_input_size") and not is_resizable:
            self.fixed_input_size = tuple(pretrained_config["input_size"][1:])
        has_attention = model.squeeze_excite or model.spatial_attention
        self._uses_unpooled_features = has_attention and not model.is_custom
        self._memory_format = torch.contiguous_format
        # Custom code may modify frozen weights, or read the results between fused layers.
        self._is_fusible = not model.is_custom

        with torch.no_grad():
            features = self.eval()._compute_features(torch.zeros(1, 3, size, size))
        feature_count = features.shape[1]
        if has_attention and features.ndim != 4:
            raise InputError(
                f"Attention requires a feature map, but '{model.backbone}' returns a vector. Set "
                "model.squeeze_excite and model.spatial_attention to false, or return the map."
            )
        if outputs_logits and class_count and features.shape[1:] != (class_count,):
            raise InputError(
                f"'{model.backbone}' was called with num_classes={class_count}, so it must return "
                f"{class_count} logits per image, got the shape {tuple(features.shape[1:])}."
            )
        self.attention = nn.Sequential()
        if model.squeeze_excite:
            self.attention.append(SqueezeExcite(feature_count))
        if model.spatial_attention:
            self.attention.append(SpatialAttention())
        needs_head = class_count and not outputs_logits
        self.head = _build_head(model, feature_count, class_count) if needs_head else nn.Identity()
        self._set_memory_format(torch.channels_last)
        # In custom code, `x.view(len(x), -1)` fails on channels-last activations.
        if model.is_custom and not self._can_run_forward(size):
            self._set_memory_format(torch.contiguous_format)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.head(self.compute_pooled_features(images))
        if logits.shape[1] == 1:
            # softmax(0, z) = (1 - sigmoid(z), sigmoid(z)), so a binary head needs no other loss.
            logits = functional.pad(logits, (1, 0))
        return logits if self.training else logits + self.offsets

    def freeze_backbone(self, trainable_fraction: float) -> list[nn.Module]:
        """Freeze all but the last `trainable_fraction` of the blocks, and select the CPU kernels.

        Call it after loading the weights and moving to the device.

        Returns:
            The frozen BatchNorm layers. They are in eval mode, which `train()` undoes.
        """
        frozen_norms = freeze_blocks(self.backbone, trainable_fraction)
        for norm in frozen_norms:
            norm.eval()
        if self.device.type == "cpu":
            use_small_map_kernels(self)
            if self._is_fusible:
                fuse_convolutions(self.backbone)
        return frozen_norms

    def fuse_for_inference(self) -> AbstractContextManager[None]:
        """Return a context for eval-mode inference, which fuses the backbone's layers on a CPU."""
        return fuse_for_inference(self.backbone) if self._is_fusible else nullcontext()

    def predict_probabilities(
        self, images: ImageArray, rows: NDArray[np.int64], flip_tta: bool = False
    ) -> NDArray[np.float64]:
        with self.fuse_for_inference():
            return super().predict_probabilities(images, rows, flip_tta)

    @torch.no_grad()
    def update_head_statistics(self, batches: Iterable[Tensor]) -> None:
        """Set the running statistics of the head's BatchNorm layers to those of `batches`."""
        self.eval()
        pooled_features = []
        with self.fuse_for_inference():
            for images in batches:
                for chunk in images.split(self.get_inference_batch_size(images.shape[2])):
                    pooled_features.append(self.compute_pooled_features(chunk))
            features = torch.cat(pooled_features)
        for layer in self.head.children():
            if isinstance(layer, nn.BatchNorm1d):
                variance, mean = torch.var_mean(features.float(), 0)
                layer.get_buffer("running_mean").copy_(mean)
                layer.get_buffer("running_var").copy_(variance)
            features = layer(features)

    def compute_pooled_features(self, images: Tensor) -> Tensor:
        """Return the head's input: the features after attention and global average pooling."""
        with reroute_depthwise_convolutions(images.device):
            features = self.attention(self._compute_features(images))
        return features.mean((2, 3)) if features.ndim == 4 else features

    def _compute_features(self, images: Tensor) -> Tensor:
        if self.fixed_input_size is not None:
            images = functional.interpolate(images, self.fixed_input_size, mode="bilinear")
        images = ((images - self.mean) / self.std).contiguous(memory_format=self._memory_format)
        if not self._uses_unpooled_features:
            return self.backbone(images)
        features = self.backbone.forward_features(images)  # type: ignore[operator]
        if features.ndim == 3:  # Reshape a transformer's patch tokens to a feature map.
            patches = features[:, getattr(self.backbone, "num_prefix_tokens", 0) :]
            grid_size = math.isqrt(patches.shape[1])
            return patches.transpose(1, 2).unflatten(2, (grid_size, grid_size))
        is_channels_last = getattr(self.backbone, "output_fmt", None) == "NHWC"
        return features.permute(0, 3, 1, 2) if is_channels_last else features

    def _set_memory_format(self, memory_format: torch.memory_format) -> None:
        self._memory_format = memory_format
        self.to(memory_format=memory_format)

    @torch.no_grad()
    def _can_run_forward(self, size: int) -> bool:
        try:
            self.eval().compute_pooled_features(torch.zeros(2, 3, size, size))
        except RuntimeError:
            return False
        return True


def _build_head(model: Model, feature_count: int, class_count: int) -> nn.Sequential:
    activation_type = ACTIVATIONS[model.activation]
    # Pooled features have a large mean and unequal scales, which slows the head's convergence.
    input_norm = nn.BatchNorm1d(feature_count)
    layers: list[nn.Module] = [input_norm]
    if model.head == "linear":
        scale = min(math.sqrt(REFERENCE_FEATURE_COUNT / feature_count), 1)
        nn.init.constant_(input_norm.weight, scale)
        layers.append(nn.Dropout(model.dropout))
    elif model.head == "one_dense":  # The head of the weighted-ensemble paper.
        layers += [nn.Linear(feature_count, model.units), activation_type()]
        layers += [nn.Dropout(model.dropout), nn.BatchNorm1d(model.units)]
        feature_count = model.units
    else:  # The head of the DCWOA paper.
        for unit_count in (model.units, 128, 128):
            layers += [nn.Linear(feature_count, unit_count), activation_type()]
            layers += [nn.BatchNorm1d(unit_count), nn.Dropout(model.dropout)]
            feature_count = unit_count
    output_count = 1 if class_count == 2 else class_count
    return nn.Sequential(*layers, nn.Linear(feature_count, output_count))
