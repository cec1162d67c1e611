"""A frozen network that extracts features from images."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bubblenet.config.sections.training import Model
from bubblenet.data.cache.access import make_cache_directory
from bubblenet.data.cache.checksums import is_intact, write_entry
from bubblenet.errors import InputError
from bubblenet.train.checkpoints import deserialize_checkpoint, serialize_checkpoint
from bubblenet.train.device_cache import ImageArray, gather_batch
from bubblenet.train.models.backbones import (
    get_pretraining_size,
    resolve_initial_weights,
    summarize_error,
)
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.random_state import preserve_random_state, seed_generators

FeatureMatrix = NDArray[np.float32]  # (images, features)

TIMING_IMAGE_COUNT = 8


class FeatureExtractor(nn.Module):
    """Maps images to a backbone's pooled features.

    Images larger than the backbone's pretraining size are downscaled to that size.
    """

    def __init__(self, model: Model, size: int, weights_path: Path | None = None) -> None:
        super().__init__()
        self._size = min(get_pretraining_size(model) or size, size)
        self.network = Classifier(model, 0, self._size, weights_path)
        self.eval()

    @classmethod
    def from_checkpoint(cls, backbone: str, size: int, content: bytes | None) -> "FeatureExtractor":
        """Build the extractor of `backbone`, and load the checkpoint in `content`."""
        extractor = cls(Model(backbone=backbone), size)
        extractor.load_state_dict(deserialize_checkpoint(content))
        return extractor

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2] != self._size:
            images = functional.interpolate(images, self._size, mode="bilinear", antialias=True)
        return self.network.compute_pooled_features(images)

    @torch.inference_mode()
    def extract_features(
        self,
        images: ImageArray,
        rows: NDArray[np.int64],
        heartbeat: Callable[[], object] = lambda: None,
    ) -> FeatureMatrix:
        """Return the features of `images[rows]`, calling `heartbeat` before each batch."""
        batch_size = self.network.get_inference_batch_size(self._size)
        batch_features = []
        for start in range(0, len(rows), batch_size):
            heartbeat()
            inputs = gather_batch(images, rows[start : start + batch_size], self.network.device)
            batch_features.append(self(inputs))
        return torch.cat(batch_features).float().cpu().numpy()

    def measure_latency_ms(self, images: ImageArray) -> float:
        """Measure the extraction time per image, in milliseconds."""
        rows = np.arange(min(TIMING_IMAGE_COUNT, len(images)))
        self.extract_features(images, rows)  # The first call initialises the kernels.
        start_time = time.perf_counter()
        self.extract_features(images, rows)
        return 1000 * (time.perf_counter() - start_time) / len(rows)


def cache_extractor_checkpoint(model: Model, size: int, seed: int, cache_root: Path) -> Path:
    """Write the extractor's checkpoint to the cache, and return its content-addressed path.

    Raises:
        InputError: If the network rejects images of `size` px, or returns no features.
    """
    example_setting = f"features.weights='{{{model.backbone}: FILE}}'"
    weights_path = resolve_initial_weights(model, cache_root, example_setting)
    with preserve_random_state(), torch.no_grad():
        seed_generators(seed)
        try:
            extractor = FeatureExtractor(model, size, weights_path)
            probe_features = extractor(torch.linspace(0, 1, size**2).view(1, 1, size, size))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"Backbone '{model.backbone}' does not accept images of {size} px "
                f"({summarize_error(error)}). Change stages.sizes."
            ) from None
    if not probe_features.numel():
        raise InputError(
            f"Backbone '{model.backbone}' returns no features. In features.backbones, use a "
            "function without a num_classes parameter."
        )
    content = serialize_checkpoint(extractor)
    # Custom code can change without a change in its weights, so its output is hashed too.
    output_norm = f"{probe_features.double().norm():.4g}" if model.is_custom else ""
    digest = hashlib.sha256(f"{model.backbone} {output_norm}".encode() + content).hexdigest()
    path = make_cache_directory(cache_root, "weights") / f"network-{digest[:24]}.safetensors"
    if not is_intact(path):
        write_entry(path, content)
    return path
