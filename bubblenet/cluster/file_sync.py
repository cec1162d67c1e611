"""Copy the image cache, the weights and the user's modules from the driver to each node, once."""

import functools
import hashlib
import io
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import ray
from filelock import FileLock, Timeout

from bubblenet.cluster.nodes import get_current_node_id, run_on_node
from bubblenet.cluster.user_code import find_user_modules
from bubblenet.data.cache.access import make_cache_directory, open_cache_root
from bubblenet.data.cache.array_store import write_npy_header
from bubblenet.data.cache.checksums import is_intact, replace_entry
from bubblenet.data.cache.eviction import evict_entries, get_limit_bytes
from bubblenet.data.cache.image_cache import ImageCache
from bubblenet.digests import compute_file_digest
from bubblenet.train.workload import Workload

CHUNK_BYTES = 2**24
LOCK_TIMEOUT_S = 5  # A worker that waits for the lock sends a heartbeat this often.


@dataclass(frozen=True)
class RemoteFile:
    """A file that a node can download from the driver in chunks."""

    read_chunk: Callable[[int], bytes]  # Takes one of `offsets`, and runs on the driver's node.
    offsets: range
    directory_name: str  # In a node's cache. It contains a digest of the content.
    name: str


class FileSync:
    """The files of a workload. The driver constructs it, and workers call `download_files`."""

    def __init__(self, workload: Workload) -> None:
        self._driver_node_id = get_current_node_id()
        self._cache_files = _list_cache_files(workload)
        input_paths = {*workload.weight_paths.values(), workload.generated_images_path}
        self._input_files = {
            path: _create_remote_file(path, f"file-{compute_file_digest(path)}")
            for path in input_paths
            if path is not None
        }
        modules = find_user_modules(workload.config.custom_code_names)
        code_directory_name = f"code-{_compute_modules_digest(modules)}"
        self._module_files = [
            _create_remote_file(path, code_directory_name, name) for name, path in modules.items()
        ]

    def download_files(self, workload: Workload, heartbeat: Callable[[], object]) -> Workload:
        """Download missing files to this node, and return `workload` with the local paths."""
        if get_current_node_id() == self._driver_node_id:
            return workload
        root = open_cache_root(workload.config)
        data = workload.data
        cache_files = self._cache_files
        if cache_files:
            cache = replace(data.cache, directory=root / cache_files[0].directory_name)
            data = replace(data, cache=cache)
            sizes = workload.config.stages.sizes
            # A node that shares the driver's cache directory needs no copy of the images.
            if isinstance(cache, ImageCache) and all(map(cache.has_size, sizes)):
                cache_files = []
        for remote_file in [*cache_files, *self._input_files.values(), *self._module_files]:
            directory = make_cache_directory(root, remote_file.directory_name)
            self._download_file(remote_file, directory, heartbeat)
        # Eviction otherwise runs at the end of a command, and no command runs on this node.
        with suppress(OSError):
            evict_entries(root, get_limit_bytes())
        if self._module_files:
            sys.path.insert(0, str(root / self._module_files[0].directory_name))

        def get_local_path(driver_path: Path | None) -> Path | None:
            if driver_path is None:
                return None
            remote_file = self._input_files[driver_path]
            return root / remote_file.directory_name / remote_file.name

        return replace(
            workload,
            data=data,
            weight_paths={key: get_local_path(path) for key, path in workload.weight_paths.items()},
            generated_images_path=get_local_path(workload.generated_images_path),
        )

    def _download_file(
        self, remote_file: RemoteFile, directory: Path, heartbeat: Callable[[], object]
    ) -> None:
        path = directory / remote_file.name
        while not is_intact(path):
            heartbeat()
            # Another worker on this node may be downloading the same file.
            with suppress(Timeout), FileLock(directory / "lock", timeout=LOCK_TIMEOUT_S):
                if is_intact(path):
                    return
                path.parent.mkdir(parents=True, exist_ok=True)
                for stale_path in path.parent.glob(".*.partial"):  # Left by a killed worker.
                    stale_path.unlink()
                with replace_entry(path) as partial_path, partial_path.open("wb") as file:
                    for offset in remote_file.offsets:
                        chunk = run_on_node(self._driver_node_id, _read_chunk, remote_file, offset)
                        file.write(ray.get(chunk))
                        heartbeat()
                    file.flush()
                    os.fsync(file.fileno())


def _list_cache_files(workload: Workload) -> list[RemoteFile]:
    """Return the files of `workload.data.cache`, or none if the task's data has no cache."""
    cache = getattr(workload.data, "cache", None)
    sizes = workload.config.stages.sizes
    if cache is None:
        return []
    if isinstance(cache, ImageCache):
        return [_create_remote_image_file(cache, size) for size in sizes]
    return [_create_remote_file(path, cache.directory.name) for path in cache.list_files(sizes)]


def _create_remote_file(path: Path, directory_name: str, name: str | None = None) -> RemoteFile:
    return RemoteFile(
        functools.partial(_read_file_chunk, str(path)),
        range(0, path.stat().st_size, CHUNK_BYTES),
        directory_name,
        name or path.name,
    )


def _create_remote_image_file(cache: ImageCache, size: int) -> RemoteFile:
    """Describe one .npy file with this run's rows, and no other image in the driver's store."""
    images = cache.load_images(size)
    rows_per_chunk = max(CHUNK_BYTES // images[0].nbytes, 1)
    return RemoteFile(
        functools.partial(_read_image_rows, cache, size, rows_per_chunk),
        range(0, len(images), rows_per_chunk),
        cache.directory.name,
        cache.get_array_path(size).name,
    )


def _compute_modules_digest(modules: Mapping[str, Path]) -> str:
    digests = sorted((name, compute_file_digest(path)) for name, path in modules.items())
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:32]


def _read_chunk(remote_file: RemoteFile, offset: int) -> bytes:
    return remote_file.read_chunk(offset)


def _read_image_rows(cache: ImageCache, size: int, row_count: int, start: int) -> bytes:
    images = cache.load_images(size)
    chunk = io.BytesIO()
    if start == 0:
        write_npy_header(chunk, images.shape, images.dtype)
    chunk.write(images[start : start + row_count].tobytes())
    return chunk.getvalue()


def _read_file_chunk(path: str, offset: int) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)
