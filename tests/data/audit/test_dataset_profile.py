"""Data set profiles and their cache, with both the fine and the coarse search."""

import tempfile

import cv2
import numpy as np
import pytest
from support import create_textured_head

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.audit import descriptions, duplicates
from bubblenet.data.audit.dataset_profile import profile_dataset
from bubblenet.data.cache.image_cache import hash_images
from bubblenet.data.cache.spool import ImageSpool
from bubblenet.data.imaging import scans
from bubblenet.data.manifest import ImageSource


@pytest.fixture(scope="module", params=["fine", "coarse"], autouse=True)
def search_mode(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "coarse":
            monkeypatch.setattr(descriptions, "MAX_FINE_IMAGES", 0)
        yield request.param


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """A corrupt file, ten heads, a blank image, and duplicates of heads 0 (twice), 1 and 2."""
    directory = tmp_path_factory.mktemp("heads")
    heads = [create_textured_head(seed) for seed in range(10)]
    blank_image = np.zeros_like(heads[0])
    images = [*heads, blank_image, heads[0][::-1], heads[0][30:, 20:], np.rot90(heads[1])]
    png_paths = [directory / f"{index}.png" for index in range(len(images))]
    for path, image in zip(png_paths, images, strict=True):
        cv2.imwrite(str(path), image)
    (directory / "corrupt.png").write_bytes(b"not an image")
    cv2.imwrite(str(directory / "exact.bmp"), heads[2])
    return [directory / "corrupt.png", *png_paths, directory / "exact.bmp"]


@pytest.fixture(scope="module")
def cold_profile(search_mode, paths, tmp_path_factory):
    """The profile of `paths`, computed on one thread with an empty cache."""
    return profile_paths(paths, tmp_path_factory.mktemp(search_mode), threads=1)


@pytest.fixture(scope="module")
def cold_subset_profile(search_mode, paths, tmp_path_factory):
    """The profile of `paths[2:]`, computed on one thread with an empty cache."""
    return profile_paths(paths[2:], tmp_path_factory.mktemp(search_mode), threads=1)


def profile_paths(paths, root, threads=2, **options):
    image_set = hash_images([ImageSource(path) for path in paths], threads)
    return profile_dataset(image_set, root, threads, **options)


def record_calls(monkeypatch, module, function_name):
    """Patch a function to append its arguments to a list, and return that list."""
    calls = []
    original_function = getattr(module, function_name)

    def record_call(*args):
        calls.append(args)
        return original_function(*args)

    monkeypatch.setattr(module, function_name, record_call)
    return calls


@pytest.mark.parametrize("cached_slice", [np.s_[:-3], np.s_[3:], np.s_[::-1], np.s_[::2], np.s_[:]])
def test_profile_dataset_is_independent_of_cache_state(
    paths, cold_profile, cold_subset_profile, tmp_path, cached_slice
):
    profile_paths(paths[cached_slice], tmp_path)
    assert profile_paths(paths, tmp_path) == cold_profile
    assert profile_paths(paths[2:], tmp_path) == cold_subset_profile


def test_profile_dataset_clusters_duplicates(paths, cold_profile):
    clusters = cold_profile.get_duplicate_clusters()
    assert len(set(clusters)) == len(paths) - 4
    assert [clusters[index] for index in (1, 1, 2, 3)] == clusters[-4:]


def test_profile_dataset_flags_unreadable_and_blank_images(cold_profile):
    assert cold_profile.image_stats[0].read_error
    assert cold_profile.image_stats[11].is_blank


def test_profile_dataset_decodes_only_added_files(paths, tmp_path, monkeypatch):
    profile_paths(paths[1:-2], tmp_path)
    decode_calls = record_calls(monkeypatch, scans, "read_scans")
    profile_paths(paths[1:], tmp_path)
    assert sorted(path for path, _ in decode_calls) == sorted(paths[-2:])


def test_profile_dataset_reuses_cached_pair_scores(paths, tmp_path, monkeypatch):
    scoring_calls = record_calls(monkeypatch, duplicates, "compute_agreement")
    profile_paths(paths[:-1], tmp_path)
    assert scoring_calls
    scoring_calls.clear()
    profile_paths(paths, tmp_path)
    assert not scoring_calls


def test_profile_dataset_computes_similar_pairs_only_on_request(paths, cold_profile, tmp_path):
    assert not profile_paths(paths, tmp_path, include_similar_pairs=False).similar_pairs
    assert profile_paths(paths, tmp_path) == cold_profile


def test_profile_dataset_caches_fine_and_coarse_results_separately(paths, tmp_path, monkeypatch):
    profile_paths(paths, tmp_path / "warm")
    monkeypatch.setattr(descriptions, "MAX_FINE_IMAGES", len(paths) - 1)
    for subset in (paths, paths[1:]):
        expected = profile_paths(subset, tmp_path / f"cold-{len(subset)}")
        assert profile_paths(subset, tmp_path / "warm") == expected


def test_describe_images_returns_same_result_on_threads_and_processes(
    phantom_table, tmp_path, monkeypatch
):
    sources = [ImageSource(path) for path in sorted(phantom_table.parent.glob("ring/*.png"))[:12]]
    image_set = hash_images([*sources, ImageSource(phantom_table)], 1)
    expected = descriptions.describe_images(image_set, tmp_path / "threads", 2)
    monkeypatch.setattr(descriptions, "MIN_IMAGES_PER_PROCESS", 4)
    monkeypatch.setattr(scans, "read_scans", None)  # Only another process can decode now.
    view = Preprocess(), 16
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        spool = ImageSpool(file, [view])
        actual = descriptions.describe_images(image_set, tmp_path / "processes", 2, spool=spool)
        assert spool.read_views(sources[-1])[view].shape == (16, 16, 1)
    assert actual.stats == expected.stats
    assert actual.stats[-1].read_error
    assert actual.fingerprints[:].tobytes() == expected.fingerprints[:].tobytes()
