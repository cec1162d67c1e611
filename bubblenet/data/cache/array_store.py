"""An append-only key-value store of arrays, which any number of processes can memory-map.

A store is a directory of immutable segments. A segment is `NAME.npy`, with rows of one shape, and
`NAME.keys`, with a line for each row. The keys file is renamed into place last, so readers need no
lock and never see the output of a writer that was killed. Each file has a checksum, and a corrupt
segment is deleted, so that its rows are recomputed.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from bubblenet.data.cache.checksums import is_intact, replace_entry, write_checksum
from bubblenet.data.cache.leases import mark_used
from bubblenet.data.cache.segmented_array import MISSING, SegmentedArray

AppendRow = Callable[[str, NDArray], None]
# For the keys at some indices, yields a row per store, or None if there is nothing to store.
ComputeRows = Callable[[Sequence[int]], Iterable[Sequence[NDArray] | None]]


@dataclass(frozen=True)
class RowIndex:
    """The location of each of a sequence of keys in a store."""

    files: list[Path]
    segments: NDArray[np.int64]  # Indices into `files`, or MISSING.
    offsets: NDArray[np.int64]  # Row numbers within the segment, or MISSING.

    @classmethod
    def load(cls, path: Path) -> "RowIndex":
        with np.load(path) as archive:
            files = [path.parent / name for name in archive["files"].tolist()]
            return cls(files, archive["segments"], archive["offsets"])

    @classmethod
    def is_loadable(cls, path: Path) -> bool:
        """Return whether the index in `path` and its segments are intact, and mark them as used."""
        return is_intact(path) and all(map(is_intact, cls.load(path).files))

    def save(self, path: Path) -> None:
        """Write the index, with segment paths relative to `path` so that the cache can be moved."""
        names = [os.path.relpath(file, path.parent) for file in self.files]
        with replace_entry(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, files=np.array(names, str), segments=self.segments, offsets=self.offsets)
            file.flush()
            os.fsync(file.fileno())

    def map_segments(self) -> list[NDArray]:
        return [np.load(file, mmap_mode="r") for file in self.files]

    def map_rows(self, row_dtype: np.dtype) -> SegmentedArray:
        segments = [np.asarray(segment) for segment in self.map_segments()]
        return SegmentedArray(segments, self.segments, self.offsets, row_dtype)


@dataclass(frozen=True)
class ArrayStore:
    """A directory of array rows, addressed by string keys.

    A key must determine its row: if several segments contain the key, any of them is used.
    """

    directory: Path

    def list_keys(self) -> Iterator[str]:
        for file, keys in self._read_segment_keys():
            if _verify_segment(file):
                yield from keys

    def locate_rows(self, keys: Sequence[str]) -> RowIndex:
        """Return the segment and offset of each key, or MISSING for a key that is not stored."""
        locations = dict.fromkeys(keys, (MISSING, MISSING))
        remaining_keys = set(keys)
        files: list[Path] = []
        for file, segment_keys in self._read_segment_keys():
            matching_keys = remaining_keys.intersection(segment_keys)
            if matching_keys and _verify_segment(file):
                for offset, key in enumerate(segment_keys):
                    if key in matching_keys:
                        locations[key] = len(files), offset
                files.append(file)
                remaining_keys -= matching_keys
        segments, offsets = np.array([locations[key] for key in keys], np.int64).reshape(-1, 2).T
        return RowIndex(files, segments, offsets)

    @contextmanager
    def open_writer(self, name: str) -> Iterator[AppendRow]:
        """Yield a function that appends a row. The rows are published if the block succeeds.

        Writers with the same `name` exclude each other; others run concurrently.
        """
        self._remove_abandoned_writes()
        staging_directory = self.directory / f"{name}.partial"
        writers: dict[tuple[int, ...], _SegmentWriter] = {}
        mark_used(staging_directory.with_suffix(".lock"))
        with FileLock(staging_directory.with_suffix(".lock")), ExitStack() as stack:
            staging_directory.mkdir(exist_ok=True)
            stack.callback(shutil.rmtree, staging_directory, ignore_errors=True)

            def append_row(key: str, row: NDArray) -> None:
                if row.shape not in writers:
                    writers[row.shape] = _SegmentWriter(
                        staging_directory / secrets.token_hex(16), row
                    )
                    stack.callback(writers[row.shape].file.close)
                writers[row.shape].append(key, row)

            yield append_row
            for writer in writers.values():
                writer.publish(self.directory)

    def _read_segment_keys(self) -> Iterator[tuple[Path, list[str]]]:
        for path in sorted(self.directory.glob("*.keys")):
            try:
                keys = path.read_text(errors="replace").splitlines()
            except OSError:  # The file is unreadable, or was evicted concurrently.
                continue
            yield path.with_suffix(".npy"), keys

    def _remove_abandoned_writes(self) -> None:
        for staging_directory in self.directory.glob("[!.]*.partial"):
            with suppress(Timeout), FileLock(staging_directory.with_suffix(".lock"), timeout=0):
                shutil.rmtree(staging_directory, ignore_errors=True)


def write_missing_rows(
    stores: Sequence[ArrayStore], keys: Sequence[str], compute_rows: ComputeRows
) -> list[RowIndex]:
    """Compute and store the rows that any of `stores` lacks, and return each store's index.

    A repeated key is computed once. If concurrent calls have the same `keys`, one computes the
    rows and the others wait for it.
    """
    indexes = [store.locate_rows(keys) for store in stores]
    if all((index.segments != MISSING).all() for index in indexes):
        return indexes
    writer_name = hashlib.sha256("\n".join(keys).encode()).hexdigest()[:32]
    with ExitStack() as stack:
        appenders = [stack.enter_context(store.open_writer(writer_name)) for store in stores]
        is_missing = np.array([store.locate_rows(keys).segments == MISSING for store in stores])
        first_indices: dict[str, int] = {}
        for index in np.flatnonzero(is_missing.any(0)).tolist():
            first_indices.setdefault(keys[index], index)
        indices = list(first_indices.values())
        for index, rows in zip(indices, compute_rows(indices), strict=True):
            if rows is not None:
                for store_index in np.flatnonzero(is_missing[:, index]).tolist():
                    appenders[store_index](keys[index], rows[store_index])
    return [store.locate_rows(keys) for store in stores]


def write_npy_header(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Write an NPY header. numpy pads it for in-place growth, so `shape[0]` does not resize it."""
    header = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, header)


def _verify_segment(file: Path) -> bool:
    """Return whether both files of a published segment are intact, and delete them if not."""
    paths = file.with_suffix(".keys"), file
    if all(map(is_intact, paths)):
        return True
    for path in paths:
        with suppress(OSError):
            path.unlink()
    return False


class _SegmentWriter:
    def __init__(self, path: Path, first_row: NDArray) -> None:
        self._path = path
        self._row_shape = first_row.shape
        self._dtype = first_row.dtype
        self._keys: list[str] = []
        self.file = path.with_suffix(".npy").open("wb", buffering=2**20)
        self._write_header()

    def append(self, key: str, row: NDArray) -> None:
        self.file.write(row.tobytes())
        self._keys.append(key)

    def publish(self, directory: Path) -> None:
        self.file.seek(0)
        self._write_header()
        with self._path.with_suffix(".keys").open("wb") as keys_file:
            keys_file.write("\n".join(self._keys).encode())
            for file in (self.file, keys_file):
                file.flush()
                os.fsync(file.fileno())
        self.file.close()
        for suffix in (".npy", ".keys"):
            staged_path = self._path.with_suffix(suffix)
            write_checksum(staged_path, directory / staged_path.name)
            staged_path.replace(directory / staged_path.name)

    def _write_header(self) -> None:
        write_npy_header(self.file, (len(self._keys), *self._row_shape), self._dtype)
