"""Commands return the same results with a corrupt or read-only cache as with an empty one."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import timm
from support import read_untimed_trials, run_quick_search
from volume_files import write_cases

import bubblenet
from bubblenet.config.sections.training import Model
from bubblenet.data.cache.checksums import get_checksum_path
from bubblenet.data.imaging import scans
from bubblenet.data.volumes.case import Case
from bubblenet.data.volumes.discovery import find_cases
from bubblenet.tasks.segmentation import volume_cache
from bubblenet.train.models.backbones import resolve_initial_weights


def flip_bit(path):
    """Flip one bit of the file, and preserve its timestamps."""
    content = bytearray(path.read_bytes())
    file_stat = path.stat()
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite_with_empty_json(path):
    path.write_text("{}")


def replace_with_directory(path):
    path.unlink()
    path.mkdir()


def run_search_with_cache(directory, cache):
    settings = {"data.cache": cache, "data.phantoms": 9, "stages.sizes": [16]}
    result = run_quick_search(directory, None, settings, trials=1)
    return read_untimed_trials(result.folder), result.summary["test"]["log_loss"]


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    """A populated cache directory, and the result of the run that populated it."""
    directory = tmp_path_factory.mktemp("warm")
    return directory / "cache", run_search_with_cache(directory / "run", directory / "cache")


@pytest.mark.parametrize(
    ("corrupt_file", "pattern"),
    [
        (truncate_file, "*"),
        (truncate_file, "[!.]*"),
        (flip_bit, "[!.]*"),
        (flip_bit, "[!.]*.npy"),
        (overwrite_with_empty_json, "[!.]*.[jk]*"),
        (replace_with_directory, "[!.]*.[nji]*"),
    ],
)
def test_run_rebuilds_corrupt_cache_entries(warm_cache, tmp_path, corrupt_file, pattern):
    intact_cache, expected = warm_cache
    cache = shutil.copytree(intact_cache, tmp_path / "cache")
    paths = [path for path in cache.rglob(pattern) if path.is_file() and path.stat().st_size]
    assert paths
    for path in paths:
        corrupt_file(path)
    assert run_search_with_cache(tmp_path / "run", cache) == expected


@pytest.mark.parametrize(
    ("recipe", "settings", "pattern"),
    [
        (
            "wbm-dlnets",
            {"features.backbones": ["support:tiny"], "features.optimizers": []},
            "*/features-*/*.npy",
        ),
        (
            None,
            {"model.backbone": "support:tiny", "train.balance": "gan", "gan.steps": 1},
            "gan-*/*.npy",
        ),
    ],
)
def test_run_rebuilds_corrupt_features_and_gan_images(
    phantom_table, tmp_path, recipe, settings, pattern
):
    cache = tmp_path / "cache"
    settings = settings | {"data.cache": cache, "stages.sizes": [16], "cluster.ray": False}
    options = {"data": phantom_table, "settings": settings | {"report.figures": False}, "trials": 1}
    bubblenet.run(recipe, out=tmp_path / "first", quiet=True, **options)
    sizes = {path: path.stat().st_size for path in [*cache.glob(pattern), *cache.glob("w*/net*")]}
    assert sizes
    for path in sizes:
        truncate_file(path)
    bubblenet.run(recipe, out=tmp_path / "second", quiet=True, **options)
    assert {path: path.stat().st_size for path in sizes} == sizes


def test_cache_case_rebuilds_corrupt_volume(tmp_path):
    (case_files,) = find_cases(write_cases(tmp_path / "cases", 1))
    arguments = Case(case_files.name, case_files.files), "key", [30], tmp_path / "cache"
    volume_cache.cache_case(*arguments)
    (path,) = tmp_path.glob("cache/*/key-30.npy")
    expected = path.read_bytes()
    flip_bit(path)
    volume_cache.cache_case(*arguments)
    assert path.read_bytes() == expected


@pytest.mark.parametrize("has_checksum", [True, False])
def test_resolve_initial_weights_redownloads_only_corrupt_file(tmp_path, monkeypatch, has_checksum):
    downloads = []
    network = timm.create_model("test_resnet", num_classes=0)

    def record_download(*args, **kwargs):
        downloads.append(args)
        return network

    monkeypatch.setattr(timm, "create_model", record_download)
    model = Model(backbone="test_resnet")
    path = resolve_initial_weights(model, tmp_path)
    if not has_checksum:
        get_checksum_path(path).unlink()
    resolve_initial_weights(model, tmp_path)
    assert len(downloads) == 1
    truncate_file(path)
    resolve_initial_weights(model, tmp_path)
    assert len(downloads) == 2


def test_commands_use_read_only_cache_without_modifying_it(
    warm_cache, phantom_table, tmp_path, monkeypatch
):
    cache, expected = warm_cache
    original_tree = read_tree(cache)
    original_access = os.access

    def has_access(path, mode):
        is_cache_write = mode & os.W_OK and Path(path).is_relative_to(cache)
        return original_access(path, mode) and not is_cache_write

    # Permission bits do not restrict the root user, so `os.access` is mocked.
    monkeypatch.setattr(os, "access", has_access)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(scans, "read_scans", None)
        settings = {"data.cache": cache}
        table_path = cache / "phantoms-9/labels.csv"
        bubblenet.audit(table_path, out=tmp_path / "warm", settings=settings, quiet=True)
    assert run_search_with_cache(tmp_path / "run", cache) == expected
    settings["report.figures"] = False
    bubblenet.evaluate(
        tmp_path / "run", phantom_table, out=tmp_path / "new", settings=settings, quiet=True
    )
    assert read_tree(cache) == original_tree
    assert not list(tmp_path.glob("bubblenet-cache-*"))
