"""Duplicate detection among images that share a scanner's on-screen frame."""

import cv2
import numpy as np
import pytest
from screen_captures import create_capture
from support import create_textured_head

from bubblenet.data.audit.dataset_profile import profile_dataset
from bubblenet.data.audit.fingerprint import compute_fingerprint
from bubblenet.data.audit.overlap import TrainingFingerprints, compute_sketches
from bubblenet.data.cache.image_cache import hash_images
from bubblenet.data.manifest import ImageSource

# The radius of the scan and the blur sigma of its texture, in pixels.
LAYOUTS = [(50, 2), (70, 2), (70, 5), (90, 8)]


def compress_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])[1], 0)


def find_duplicate_clusters(images, directory):
    sources = [ImageSource(directory / f"{index}.png") for index in range(len(images))]
    for source, image in zip(sources, images, strict=True):
        cv2.imwrite(str(source.path), image)
    image_set = hash_images(sources, 1)
    profile = profile_dataset(image_set, directory / "cache", 1, include_similar_pairs=False)
    return profile.get_duplicate_clusters()


def compute_image_sketches(images, all_views):
    thumbnails = [compute_fingerprint(image)["thumbnail"] for image in images]
    return compute_sketches(thumbnails, all_views)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_profile_dataset_ignores_shared_screen_frame(layout, tmp_path):
    images = [create_capture(seed, *layout) for seed in range(20)]
    clusters = find_duplicate_clusters([*images, compress_jpeg(images[3])], tmp_path)
    assert len(set(clusters)) == 20
    assert clusters[20] == clusters[3]


def test_profile_dataset_clusters_annotated_and_noisy_duplicates(tmp_path):
    rng = np.random.default_rng(0)
    original = create_textured_head(0)
    annotated = [cv2.putText(original.copy(), text, (100, 135), 0, 0.6, 255) for text in "+x#"]
    noisy = [np.clip(original + rng.normal(0, 3, original.shape), 0, 255) for _ in range(3)]
    images = [image.astype(np.uint8) for image in (original, *annotated, *noisy)]
    assert len(set(find_duplicate_clusters(images, tmp_path))) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_match_images_ignores_shared_screen_frame(layout):
    training_images = [create_capture(seed, *layout) for seed in range(100)]
    cohort_images = [compress_jpeg(image) for image in training_images[:5]]
    cohort_images += [create_capture(seed, *layout) for seed in range(100, 140)]
    training_sketches = compute_image_sketches(training_images, all_views=False)
    cohort_sketches = compute_image_sketches(cohort_images, all_views=True)
    fingerprints = TrainingFingerprints.from_hashes([], training_sketches)
    is_match = fingerprints.match_images([""] * 45, cohort_sketches)
    assert is_match.tolist() == [True] * 5 + [False] * 40
