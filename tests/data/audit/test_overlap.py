"""Sketches, and matching images against a model's training fingerprints."""

import hashlib

import numpy as np
import pytest
from support import create_textured_head

from bubblenet.data.audit import hamming
from bubblenet.data.audit.overlap import SKETCH_BITS, TrainingFingerprints, compute_sketches

# Computed by release 0.1.0, whose bundles store sketches.
RELEASED_SKETCH = "4dc560b0a712582bf2ba41852cddf041767730edba9e23979ea652f85cc6af2a"
BLANK_THUMBNAIL = np.zeros((128, 128), np.uint8)


def create_thumbnails(count):
    return [np.ascontiguousarray(create_textured_head(seed)[::2, ::2]) for seed in range(count)]


def test_compute_sketches_matches_released_version():
    random_bytes = hashlib.shake_128(b"thumbnail").digest(128 * 128)
    thumbnail = np.frombuffer(random_bytes, np.uint8).reshape(128, 128)
    assert compute_sketches([thumbnail, BLANK_THUMBNAIL]) == [RELEASED_SKETCH, ""]


def test_compute_sketches_is_independent_of_batch_size():
    thumbnails = create_thumbnails(13)
    expected = [compute_sketches([thumbnail], all_views=True)[0] for thumbnail in thumbnails]
    assert compute_sketches(thumbnails, all_views=True) == expected
    assert compute_sketches(thumbnails) == [sketch[: SKETCH_BITS // 4] for sketch in expected]


def test_match_images_detects_equal_digests_and_reoriented_duplicates():
    first, second, unrelated = create_thumbnails(3)
    training_sketches = compute_sketches([first, second, BLANK_THUMBNAIL])
    fingerprints = TrainingFingerprints.from_hashes(["training"], training_sketches)
    queries = [np.rot90(first), second[::-1], unrelated, BLANK_THUMBNAIL, BLANK_THUMBNAIL]
    sketches = compute_sketches(queries, all_views=True)
    is_match = fingerprints.match_images(["a", "b", "c", "training", "d"], sketches)
    assert is_match.tolist() == [True, True, False, True, False]


def test_match_images_returns_no_match_for_empty_fingerprints():
    sketches = compute_sketches(create_thumbnails(1), all_views=True)
    assert not TrainingFingerprints().match_images(["a"], sketches).any()


@pytest.mark.parametrize("code_count", [1, 299, 300, 301])
def test_compute_nearest_distances_equals_brute_force(monkeypatch, code_count):
    monkeypatch.setattr(hamming, "QUERY_BLOCK_SIZE", 128)
    monkeypatch.setattr(hamming, "CODE_BLOCK_SIZE", 16)
    rng = np.random.default_rng(0)
    codes = (rng.random((code_count, 256)) < rng.uniform(0.1, 0.9, (code_count, 1))).astype("u1")
    queries = np.resize(codes, (510, 256))
    for index, query in enumerate(queries):
        query[rng.permutation(256)[: index // 2]] ^= 1
    expected = (queries[:, None] != codes).sum(2).min(1)
    actual = hamming.compute_nearest_distances(np.packbits(queries, 1), np.packbits(codes, 1), 2)
    np.testing.assert_array_equal(actual, expected)
