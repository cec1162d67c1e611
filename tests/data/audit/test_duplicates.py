"""Near-duplicate detection, with both the fine and the coarse search."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import create_textured_head

from bubblenet.data.audit.duplicates import find_near_duplicates
from bubblenet.data.audit.fingerprint import compute_fingerprint, downsample_to_grey
from bubblenet.data.audit.neighbours import find_nearest_neighbours


def compress_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 35])[1], -1)


def rotate_20_degrees(image):
    return cv2.warpAffine(image, cv2.getRotationMatrix2D((128, 128), 20, 1), image.shape)


PERTURBATIONS = {
    "re-encoded": compress_jpeg,
    "downscaled": lambda image: cv2.resize(image, (100, 120), interpolation=cv2.INTER_AREA),
    "upscaled": lambda image: cv2.resize(image, (1300, 1100)),
    "padded with black": lambda image: np.pad(image, ((10, 150), (90, 0))),
    "padded with white": lambda image: np.pad(image, ((0, 60), (40, 25)), constant_values=255),
    "cropped into the head": lambda image: image[55:, :205],
    "flipped": np.fliplr,
    "rotated by 90 degrees": np.rot90,
    "rotated by 20 degrees": rotate_20_degrees,
    "brightened": lambda image: cv2.convertScaleAbs(image, alpha=1.4, beta=25),
    "tinted": lambda image: np.dstack([image, image // 2, image // 3]),
    "captioned": lambda image: cv2.putText(image.copy(), "T1", (110, 130), 0, 0.6, 255, 2),
}


@pytest.fixture(scope="module", params=[False, True], ids=["fine", "coarse"])
def coarse(request):
    return request.param


@pytest.fixture(scope="module")
def heads():
    return [create_textured_head(seed) for seed in range(6)]


@pytest.fixture(scope="module")
def paired_vectors():
    """3,000 vectors, of which vector `i + 1500` is a noisy copy of vector `i`."""
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(1500, 32))
    return np.concatenate([originals, originals + rng.normal(0, 0.05, originals.shape)])


def find_duplicate_pairs(images, coarse):
    fingerprints = [
        compute_fingerprint(downsample_to_grey(image), coarse=coarse) for image in images
    ]
    pairs = find_near_duplicates(np.stack(fingerprints), threads=2)
    return {(first, second) for first, second, _ in pairs}


def add_noise(image, standard_deviation, rng):
    return np.clip(image + rng.normal(0, standard_deviation, image.shape), 0, 255).astype(np.uint8)


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
def test_find_near_duplicates_matches_perturbed_image(heads, coarse, perturbation):
    duplicate = np.ascontiguousarray(PERTURBATIONS[perturbation](heads[2]))
    assert find_duplicate_pairs([*heads, duplicate], coarse) == {(2, 6)}


def test_find_near_duplicates_connects_two_clusters_of_close_duplicates(heads, coarse):
    images = [
        np.rot90(reflection, rotation_count).copy()
        for image in (heads[0], compress_jpeg(heads[0][40:, 50:]))
        for reflection in (image, image.T)
        for rotation_count in range(4)
    ]
    assert len(find_duplicate_pairs(images, coarse)) == len(images) - 1


@pytest.mark.parametrize("noise_level", [0, 2, 15])
def test_find_near_duplicates_ignores_untextured_shapes(coarse, noise_level):
    rng = np.random.default_rng(0)
    images = []
    for index in range(30):
        image = np.full((96, 96), 30, np.uint8)
        cv2.ellipse(image, (48, 48), (40, 44), 0, 0, 360, 90, -1)
        x, y = rng.integers(35, 50, 2).tolist()
        if index % 2:
            cv2.circle(image, (x, y), 12, 220, -1)
        else:
            cv2.rectangle(image, (x, y), (x + 15, y + 15), 220, -1)
        images.append(add_noise(image, noise_level, rng))
    assert find_duplicate_pairs(images, coarse) == set()


@pytest.mark.parametrize(("size", "radius", "noise_level"), [(32, 6, 0), (64, 10, 2), (256, 60, 0)])
def test_find_near_duplicates_ignores_translated_circles(coarse, size, radius, noise_level):
    rng = np.random.default_rng(0)
    images = []
    for centre in rng.integers(radius + 2, size - radius - 2, (12, 2)).tolist():
        image = cv2.circle(np.full((size, size), 20, np.uint8), centre, radius, 220, -1)
        images.append(add_noise(image, noise_level, rng))
    assert find_duplicate_pairs(images, coarse) == set()


def test_find_near_duplicates_matches_low_contrast_scans(heads, coarse):
    low_contrast = heads[0] // 8
    images = [low_contrast, low_contrast[30:, 20:], heads[1] // 8]
    assert find_duplicate_pairs(images, coarse) == {(0, 1)}


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 700), st.sampled_from([(), (3,)]), st.integers(1, 256))
def test_find_near_duplicates_ignores_noise_of_any_shape(
    coarse, height, width, channel_shape, level_count
):
    shape = 2, height, width, *channel_shape
    images = np.random.default_rng(0).integers(0, level_count, shape, np.uint8)
    assert height * width < 100 or find_duplicate_pairs(images, coarse) == set()


@pytest.mark.parametrize("dimensions", [None, 16])
def test_find_nearest_neighbours_has_high_recall(paired_vectors, dimensions):
    neighbours, _ = find_nearest_neighbours(
        paired_vectors, np.arange(3000), 2, cell_size=100, dimensions=dimensions
    )
    assert np.mean(neighbours[:1500, 0] == np.arange(1500, 3000)) > 0.85


@pytest.mark.parametrize("dimensions", [None, 16])
def test_find_nearest_neighbours_excludes_same_group(paired_vectors, dimensions):
    groups = np.arange(3000) % 1500
    neighbours, cosines = find_nearest_neighbours(
        paired_vectors, groups, 2, cell_size=100, dimensions=dimensions
    )
    assert not (groups[neighbours] == groups[:, None])[cosines >= -1].any()
