"""A command's use of cache directories: a lease while it runs, and eviction when it ends.

A read-only cache is used through an overlay: a private temporary directory with a symbolic link
to each of its files, which also stores the new entries.
"""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bubblenet.data.cache.entries import USE_MARKER, list_directories
from bubblenet.data.cache.eviction import evict_entries, get_limit_bytes
from bubblenet.data.cache.leases import acquire_lease, find_oldest_lease, lock_cache, release_lease
from bubblenet.errors import InputError

# Local mirrors of runs in a bucket. `Result.folder` points into it, so it outlives the overlay.
RUN_MIRROR_DIRECTORY = "runs"

_writable_roots: dict[Path, Path] = {}  # Maps each cache root to itself or to its overlay.
_session_count = 0
_lock = threading.RLock()


@contextmanager
def open_cache_session() -> Iterator[None]:
    """Open a session. When the outermost one exits, evict from and release each opened cache."""
    global _session_count
    with _lock:
        _session_count += 1
    try:
        yield
    finally:
        with _lock:
            _session_count -= 1
            while _session_count == 0 and _writable_roots:
                _close_cache(*_writable_roots.popitem())


def open_cache(root: Path) -> Path:
    """Lease `root`, or its overlay if `root` is read-only, and return the leased directory."""
    with _lock:
        if root not in _writable_roots:
            get_limit_bytes()  # An invalid limit is reported before any work.
            _writable_roots[root] = root if _try_acquire_lease(root) else _create_overlay(root)
        return _writable_roots[root]


def _try_acquire_lease(root: Path) -> bool:
    try:
        root.mkdir(parents=True, exist_ok=True)
        directories = [root, *(path for path, _ in list_directories(root))]
        if not all(os.access(path, os.R_OK | os.W_OK) for path in directories):
            return False
        acquire_lease(root)
    except OSError:
        if root.is_dir():
            return False
        raise
    return True


def _create_overlay(root: Path) -> Path:
    user_id = os.getuid() if os.name == "posix" else 0
    key = hashlib.sha256(os.fsencode(f"{user_id} {root}")).hexdigest()[:16]
    overlay = Path(tempfile.gettempdir()) / f"bubblenet-cache-{key}"
    overlay.mkdir(mode=0o700, exist_ok=True)
    if overlay.is_symlink() or overlay.stat().st_uid != user_id:
        raise InputError(
            f"The cache in {root} is read-only, and {overlay} belongs to another user. "
            "Set data.cache or TMPDIR to a writable directory."
        )
    acquire_lease(overlay)
    for directory, _ in list_directories(root):
        if directory.name != RUN_MIRROR_DIRECTORY:
            _link_files(directory, overlay / directory.name)
    return overlay


def _link_files(source: Path, destination: Path) -> None:
    for parent, _, names in os.walk(source):
        directory = destination / Path(parent).relative_to(source)
        directory.mkdir(mode=0o700, exist_ok=True)
        for name in names:
            if not name.endswith("lock") and name != USE_MARKER:
                with suppress(FileExistsError):  # Another command shares the overlay.
                    (directory / name).symlink_to(Path(parent, name))


def _close_cache(root: Path, writable_root: Path) -> None:
    with suppress(OSError, InputError):  # Eviction must not mask the command's result or error.
        if writable_root.is_dir():
            evict_entries(writable_root, get_limit_bytes())
    release_lease(writable_root)
    if writable_root != root:
        with suppress(OSError):
            _remove_overlay(writable_root)


def _remove_overlay(overlay: Path) -> None:
    with lock_cache(overlay):
        if find_oldest_lease(overlay) is not None:
            return
        has_run_mirrors = any((overlay / RUN_MIRROR_DIRECTORY).glob("[!.]*"))
        for directory in list(overlay.iterdir()):
            if not (has_run_mirrors and directory.name == RUN_MIRROR_DIRECTORY):
                shutil.rmtree(directory, ignore_errors=True)
    overlay.rmdir()
