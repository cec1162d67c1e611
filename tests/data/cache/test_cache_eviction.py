"""The cache's size limit, its leases and the `cache` command."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support import invoke_cli

from bubblenet import InputError
from bubblenet.data.cache.access import load_or_compute, make_cache_directory, open_store
from bubblenet.data.cache.array_store import write_missing_rows
from bubblenet.data.cache.checksums import is_intact, write_entry
from bubblenet.data.cache.entries import list_entries
from bubblenet.data.cache.eviction import LIMIT_VARIABLE, clear_entries, evict_entries
from bubblenet.data.cache.session import open_cache, open_cache_session

KEY = "0123456789abcdef" * 2
ROW_BYTES = 100_000
USER_FILES = (
    "thesis.tex",
    "audits/2024.json",
    "weights/resnet18.safetensors",
    "runs/first/summary.json",
    "images-raw/32.npy",
    "volumes-2/case.nii.gz",
    f"images-{KEY}/notes.txt",
    f"pixels-{KEY}/notes/{KEY}.npy",
)
LEASE_HOLDER_SCRIPT = """
import pathlib, sys
from bubblenet.data.cache.checksums import is_intact
from bubblenet.data.cache.leases import acquire_lease
acquire_lease(pathlib.Path(sys.argv[1]))
print(is_intact(pathlib.Path(sys.argv[2])), flush=True)
sys.stdin.read()
"""


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def advance_time(root, seconds=60):
    """Simulate elapsed time by decreasing every modification time under `root`."""
    for path in root.rglob("*"):
        modification_time = path.stat().st_mtime - seconds
        os.utime(path, (modification_time, modification_time))


def access_row(root, key):
    """Read or compute the row of `key` in a new session, and return whether it was a cache hit."""
    computed_indices = []

    def compute_rows(indices):
        computed_indices.extend(indices)
        return [[np.zeros(ROW_BYTES, np.uint8)] for _ in indices]

    with open_cache_session():
        write_missing_rows([open_store(open_cache(root), "pixels", ())], [key], compute_rows)
    advance_time(root)
    return not computed_indices


def list_stored_keys(root):
    return sorted(open_store(root, "pixels", ()).list_keys())


def test_cache_session_evicts_least_recently_used_segment(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, str(2.5 * ROW_BYTES / 1e9))
    assert [access_row(tmp_path, key) for key in "abac"] == [False, False, True, False]
    assert list_stored_keys(tmp_path) == ["a", "c"]


def test_cache_session_keeps_current_entries_above_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    assert [access_row(tmp_path, key) for key in "abb"] == [False, False, True]
    assert list_stored_keys(tmp_path) == ["b"]


@pytest.mark.parametrize("limit", ["-1", "nan", "20GB"])
def test_open_cache_rejects_invalid_size_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setenv(LIMIT_VARIABLE, limit)
    with pytest.raises(InputError, match=LIMIT_VARIABLE):
        open_cache(tmp_path)


def test_clear_entries_keeps_leased_entry_until_holder_exits(tmp_path):
    directory = make_cache_directory(tmp_path, "audits")
    leased_path = directory / f"{'0' * 32}.json"
    unleased_path = directory / f"{'1' * 32}.json"
    for path in (leased_path, unleased_path):
        write_entry(path, b"[]")
    advance_time(tmp_path)
    arguments = [sys.executable, "-c", LEASE_HOLDER_SCRIPT, tmp_path, leased_path]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"True"
        clear_entries(tmp_path)
        assert leased_path.exists()
        assert not unleased_path.exists()
        process.kill()
    clear_entries(tmp_path)
    assert not list_entries(tmp_path)


def test_evict_entries_removes_outdated_entries_after_one_day(tmp_path):
    outdated_files = [f"images-{KEY}/32.npy", f"audits/{KEY}.json", f"volumes-2/{KEY}-spots.npy"]
    create_files(tmp_path, outdated_files)
    load_or_compute(tmp_path, "current", lambda _: 1)
    evict_entries(tmp_path, 1e9)
    assert all((tmp_path / name).exists() for name in outdated_files)
    advance_time(tmp_path, 25 * 3600)
    evict_entries(tmp_path, 1e9)
    assert not any((tmp_path / name).exists() for name in outdated_files)
    assert load_or_compute(tmp_path, "current", lambda _: 2) == 1


def test_cache_command_lists_and_clears_entries_but_keeps_user_files(phantom_table, tmp_path):
    root = tmp_path / "cache"
    link_target = tmp_path / "link-target"
    create_files(root, USER_FILES)
    create_files(link_target, ["32.npy"])
    (root / f"images-{'f' * 32}").symlink_to(link_target)
    cache_option = "--set", f"data.cache={root}"
    result = invoke_cli("audit", phantom_table, "--out", tmp_path / "audit", *cache_option)
    assert result.exit_code == 0
    write_entry(root / "weights/downloaded.safetensors", b"weights")
    listing = invoke_cli("cache", *cache_option).output
    assert all(text in listing for text in (str(root), "audit results", "weights", "limit 20 GB"))
    assert invoke_cli("cache", "--clear", *cache_option).exit_code == 0
    remaining_paths = [path for path in root.rglob("*") if path.is_file() and path.stat().st_size]
    remaining_files = [path.relative_to(root).as_posix() for path in remaining_paths]
    assert sorted(remaining_files) == sorted(USER_FILES)
    assert (link_target / "32.npy").exists()


@pytest.mark.parametrize("arguments", [[], ["--clear"]])
def test_cache_command_does_not_create_missing_directory(tmp_path, arguments):
    assert (
        invoke_cli("cache", *arguments, "--set", f"data.cache={tmp_path / 'none'}").exit_code == 0
    )
    assert not any(tmp_path.iterdir())


def test_is_intact_detects_modified_large_file(tmp_path):
    path = tmp_path / "large.npy"
    write_entry(path, bytes(2**23 + 1))
    assert is_intact(path)
    with path.open("r+b") as file:
        file.write(b"\1")
    os.utime(path, (time.time() + 5,) * 2)
    assert not is_intact(path)
