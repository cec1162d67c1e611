import numpy as np
import pytest
import torch

from bubblenet.train import device_cache
from bubblenet.train.device_cache import copy_to_device, gather_batch

CPU = torch.device("cpu")


def test_gather_batch_scales_pixels_to_unit_interval():
    pixels = np.array([0, 51, 255], np.uint8).reshape(3, 1, 1, 1)
    batch = gather_batch(pixels, np.array([2, 1]), CPU)
    assert batch.flatten().tolist() == pytest.approx([1, 0.2])


def test_gather_batch_returns_same_batch_from_device_copy(monkeypatch):
    monkeypatch.setattr(device_cache, "UPLOAD_CHUNK_BYTES", 600)
    images = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), np.uint8)
    rows = np.array([9, 0, 3, 3])
    device_images = copy_to_device(images, CPU)
    assert torch.equal(gather_batch(device_images, rows, CPU), gather_batch(images, rows, CPU))
