"""The cache of preprocessed images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import QUICK_SETTINGS

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.config.validation import validate_config
from bubblenet.data.cache.image_cache import ImageCache, build_cache, hash_images
from bubblenet.data.dataset import Subset, TrainValData
from bubblenet.data.imaging.preprocess import preprocess_image
from bubblenet.data.manifest import ImageSource
from bubblenet.errors import InputError
from bubblenet.hardware import get_usable_memory_bytes
from bubblenet.search.schedulers import Job
from bubblenet.tasks.classification.fine_tuning_preparation import CLASSIFICATION_TRAINER
from bubblenet.train.stage import run_stage
from bubblenet.train.workload import Workload, get_weights_key

DEFAULT_SETTINGS = Preprocess()


@pytest.fixture
def paths(phantom_table, tmp_path):
    """Writable copies of a few greyscale images."""
    return [Path(shutil.copy(path, tmp_path)) for path in phantom_table.parent.glob("ring/*1_*")]


def cache_images(paths, directory, settings=DEFAULT_SETTINGS, sizes=(16, 32)):
    """Return the image cache of `paths`, and the number of images that were decoded."""
    progress_counts = []
    image_set = hash_images([ImageSource(path) for path in paths], 2)
    cache = build_cache(image_set, settings, sizes, directory / "cache", 2, progress_counts.append)
    return cache, len(progress_counts)


def load_cached_images(paths, directory):
    cache, _ = cache_images(paths, directory)
    return cache.load_images(16)


def count_stored_images(directory):
    return sum(len(np.load(path, mmap_mode="r")) for path in directory.glob("cache/*/*.npy"))


def write_colour_image(path):
    Image.new("RGB", (40, 40), (200, 50, 10)).save(path)


def test_build_cache_stores_preprocessed_pixels(paths, tmp_path):
    cache, decoded_count = cache_images(paths, tmp_path)
    assert decoded_count == len(paths) > 0
    (expected,) = preprocess_image(np.array(Image.open(paths[2])), DEFAULT_SETTINGS, [32])
    np.testing.assert_array_equal(cache.load_images(32)[2], expected)


def test_build_cache_reuses_entry_after_file_rename(paths, tmp_path):
    cache, _ = cache_images(paths, tmp_path)
    paths[0] = paths[0].rename(tmp_path / "renamed.png")
    assert cache_images(paths, tmp_path) == (cache, 0)


def test_build_cache_creates_new_entry_for_different_settings(paths, tmp_path):
    default_cache, _ = cache_images(paths, tmp_path)
    clahe_cache, _ = cache_images(paths, tmp_path, Preprocess(clahe=True))
    assert clahe_cache != default_cache


def test_build_cache_detects_changed_file_content(paths, tmp_path):
    original_images = load_cached_images(paths, tmp_path)
    shutil.copy(paths[1], paths[0])
    np.testing.assert_array_equal(load_cached_images(paths, tmp_path)[0], original_images[1])


def test_build_cache_adds_new_size_to_existing_entry(paths, tmp_path):
    cache, _ = cache_images(paths, tmp_path)
    extended_cache, _ = cache_images(paths, tmp_path, sizes=[16, 24])
    assert extended_cache == cache
    assert cache.load_images(24).shape == (len(paths), 24, 24, 1)


def test_build_cache_broadcasts_greyscale_images_in_colour_dataset(paths, tmp_path):
    grey_images = load_cached_images(paths, tmp_path)
    write_colour_image(paths[2])
    mixed_images = load_cached_images(paths, tmp_path)
    for index in (0, 3):
        np.testing.assert_array_equal(mixed_images[index], grey_images[index].repeat(3, -1))
    assert np.ptp(mixed_images[2, 8, 8]) > 100


def test_build_cache_returns_zero_row_for_unreadable_file(paths, tmp_path):
    original_images = load_cached_images(paths, tmp_path)
    paths[1].write_bytes(b"")
    images = load_cached_images(paths, tmp_path)
    assert not images[1].any()
    np.testing.assert_array_equal(images[2:], original_images[2:])


def test_build_cache_stores_only_added_images(paths, tmp_path):
    cache_images(paths[2:], tmp_path, sizes=[16])
    incremental_cache, decoded_count = cache_images(paths, tmp_path, sizes=[16])
    cold_cache, _ = cache_images(paths, tmp_path / "cold", sizes=[16])
    expected = cold_cache.load_images(16)
    assert decoded_count == 2
    assert count_stored_images(tmp_path) == len(paths)
    assert isinstance(expected, np.memmap)
    np.testing.assert_array_equal(incremental_cache.load_images(16), expected, strict=True)


def test_build_cache_stores_nothing_for_reordered_subset(paths, tmp_path):
    full_cache, _ = cache_images(paths, tmp_path, sizes=[16])
    subset_cache, decoded_count = cache_images(paths[:0:-1], tmp_path, sizes=[16])
    assert decoded_count == 0
    assert count_stored_images(tmp_path) == len(paths)
    np.testing.assert_array_equal(subset_cache.load_images(16), full_cache.load_images(16)[:0:-1])


def test_build_cache_returns_one_channel_after_removing_colour_image(paths, tmp_path):
    write_colour_image(paths[0])
    assert load_cached_images(paths, tmp_path).shape[-1] == 3
    assert load_cached_images(paths[1:], tmp_path).shape[-1] == 1


def test_build_cache_rebuilds_deleted_store(paths, tmp_path):
    expected = np.array(load_cached_images(paths, tmp_path))
    for directory in tmp_path.glob("cache/pixels-*"):
        shutil.rmtree(directory)
    np.testing.assert_array_equal(load_cached_images(paths, tmp_path), expected)


def test_build_cache_rejects_file_modified_after_hashing(paths, tmp_path):
    image_set = hash_images([ImageSource(path) for path in paths], 2)
    shutil.copy(paths[1], paths[0])
    with pytest.raises(InputError, match="changed while"):
        build_cache(image_set, DEFAULT_SETTINGS, [16], tmp_path / "cache", 2)
    assert count_stored_images(tmp_path) == 0


def test_build_cache_creates_owner_only_directories(paths, tmp_path):
    cache_images(paths, tmp_path)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "cache").iterdir()} == {0o700}


def test_run_stage_trains_on_cache_larger_than_memory(tmp_path):
    # The file is sparse, so only the 64 rows that are written use disk space.
    image_count = 4 * get_usable_memory_bytes() // 32**2
    array_path = tmp_path / "32.npy"
    images = np.lib.format.open_memmap(array_path, "w+", np.uint8, (image_count, 32, 32, 1))
    row_indices = np.linspace(0, image_count - 1, 64).astype(np.int64)
    labels = np.arange(64) % 2
    images[row_indices] = 60 + 120 * labels[:, None, None, None]
    subset = Subset(row_indices, labels, row_indices)
    data = TrainValData(ImageCache(tmp_path), ["dark", "bright"], subset, subset)
    config = validate_config(
        {**QUICK_SETTINGS, "stages.sizes": [32], "stages.epochs": 15, "train.lr": 0.02}
    )
    workload = Workload(
        config, data, tmp_path, {get_weights_key(config.model): None}, runner=CLASSIFICATION_TRAINER
    )
    result = run_stage(workload, Job(0, 0, {}), torch.device("cpu"))
    array_path.unlink()
    assert (result.validation_outputs.argmax(1) == labels).all()
