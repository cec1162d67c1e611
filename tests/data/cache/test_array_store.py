"""The append-only array store and its segmented arrays."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bubblenet.data.cache.array_store import ArrayStore, write_missing_rows

ROW_DTYPE = np.dtype((np.int64, (2, 3)))
KILLED_WRITER_SCRIPT = """
import os, pathlib, sys, numpy
from bubblenet.data.cache.array_store import ArrayStore
with ArrayStore(pathlib.Path(sys.argv[1])).open_writer("killed") as append_row:
    append_row("1", numpy.full((2, 3), -1))
    os.kill(os.getpid(), 9)
"""


def store_numbers(directory, numbers, on_compute=lambda number: None):
    """Store a row filled with each non-negative number, and return the rows of `numbers`."""

    def compute_rows(indices):
        for number in (numbers[index] for index in indices):
            on_compute(number)
            yield [np.full((2, 3), number)] if number >= 0 else None

    (index,) = write_missing_rows([ArrayStore(directory)], list(map(str, numbers)), compute_rows)
    return index.map_rows(ROW_DTYPE)


def test_write_missing_rows_computes_each_key_once(tmp_path):
    computed_numbers = []
    store_numbers(tmp_path, [1, 2, 1], computed_numbers.append)
    rows = store_numbers(tmp_path, [3, 2, 3, 1], computed_numbers.append)
    assert computed_numbers == [1, 2, 3]
    assert rows[:, 0, 0].tolist() == [3, 2, 3, 1]


@pytest.mark.parametrize(
    "key",
    [2, -1, np.int64(0), slice(1, None, 2), [3, 0, 3], np.array([], int), (1, 0), np.s_[:2, 1, 1:]],
)
def test_segmented_array_indexes_like_ndarray(tmp_path, key):
    store_numbers(tmp_path, [4, 6])
    rows = store_numbers(tmp_path, [5, -1, 6, 7])
    expected = np.array([np.full((2, 3), number) for number in (5, 0, 6, 7)])
    assert rows.shape == expected.shape
    assert rows.nbytes == expected.nbytes
    np.testing.assert_array_equal(rows[key], expected[key], strict=True)


def test_write_missing_rows_deduplicates_identical_concurrent_calls(tmp_path):
    computed_numbers = []
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(
                lambda _: store_numbers(tmp_path, range(200), computed_numbers.append), range(4)
            )
        )
    assert computed_numbers == list(range(200))
    assert all(rows[:, 0, 0].tolist() == computed_numbers for rows in results)


def test_write_missing_rows_runs_overlapping_calls_concurrently(tmp_path):
    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(
            lambda numbers: store_numbers(tmp_path, numbers, lambda _: barrier.wait()),
            [[1, 2], [2, 3]],
        )
        assert [rows[:, 0, 0].tolist() for rows in results] == [[1, 2], [2, 3]]


def test_write_missing_rows_discards_output_of_killed_writer(tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path])
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*.partial/*"))
    assert store_numbers(tmp_path, [1])[0, 0, 0] == 1
    assert not list(tmp_path.glob("*.partial"))
