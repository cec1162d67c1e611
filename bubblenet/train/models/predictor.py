"""The base class of ensemble members, which implements batched inference."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bubblenet.gpus import detect_gpus
from bubblenet.train.device_cache import ImageArray, gather_batch

MAX_CPU_BATCH_PIXELS = 2**19  # Larger batches exceed the CPU cache.
MAX_CUDA_BATCH_PIXELS = 2**22
MAX_CUDA_BATCH_SIZE = 128


def select_prediction_device() -> torch.device:
    """Return a usable GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if detect_gpus().count else "cpu")


class Predictor(nn.Module):
    """Maps images in [0, 1], with one channel or three, to one logit per class."""

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def compute_logits(self, images: Tensor, flip_tta: bool) -> Tensor:
        """Return float32 logits. `flip_tta` averages them over a horizontal flip."""
        views = [images, images.flip(3)] if flip_tta else [images]
        return torch.stack([self(view).float() for view in views]).mean(0)

    @torch.inference_mode()
    def predict_probabilities(
        self, images: ImageArray, rows: NDArray[np.int64], flip_tta: bool = False
    ) -> NDArray[np.float64]:
        """Return the class probabilities of `images[rows]`.

        The batch size is halved after each out-of-memory error. `flip_tta` enables test-time
        augmentation with a horizontal flip.
        """
        self.eval()
        batch_size = self.get_inference_batch_size(images.shape[1])
        is_cuda = self.device.type == "cuda"
        logits = []
        start = 0
        while start < len(rows):
            try:
                batch_rows = rows[start : start + batch_size]
                # cuDNN selects kernels for each new shape, so the last batch is padded on a GPU.
                padded_rows = np.resize(batch_rows, batch_size) if is_cuda else batch_rows
                inputs = gather_batch(images, padded_rows, self.device)
                logits.append(self.compute_logits(inputs, flip_tta)[: len(batch_rows)])
                start += batch_size
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise
                batch_size //= 2
        return torch.cat(logits).cpu().double().softmax(1).numpy()

    def get_inference_batch_size(self, size: int) -> int:
        """Return the batch size for images of `size` px on this network's device."""
        if self.device.type == "cuda":
            return max(min(MAX_CUDA_BATCH_PIXELS // size**2, MAX_CUDA_BATCH_SIZE), 1)
        return max(MAX_CPU_BATCH_PIXELS // size**2, 1)
