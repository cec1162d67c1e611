import numpy as np
import pytest
import torch

from bubblenet.tasks.segmentation.patches import extract_patch


@pytest.mark.parametrize("direction", [1, -1], ids=["identity", "flipped"])
def test_extract_patch_copies_voxels_without_rotation(direction):
    volume = np.random.default_rng(0).integers(4, size=(20, 24, 28, 5)).astype(np.float16)
    centre = np.array([9, 12, 15])
    patch = extract_patch(volume, centre, np.diag([direction, 1, 1]), 8, torch.device("cpu"))
    expected = np.moveaxis(volume[5:13, 8:16, 11:19][::direction], 3, 0)
    np.testing.assert_allclose(patch[:4], expected[:4], atol=1e-4)
    np.testing.assert_allclose(patch[4:].sum(0), expected[4], atol=1e-4)
