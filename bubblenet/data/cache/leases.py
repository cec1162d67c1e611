"""Leases, which prevent the eviction of cache files that a running command uses.

A lease is a locked file that is named after the command's start time. Each use of a cache entry
updates a modification time, and eviction skips entries used since the oldest lease started.
All times are file system timestamps in nanoseconds, so host clocks need not be synchronised.
"""

import os
import secrets
import threading
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

LEASE_DIRECTORY = ".bubblenet-leases"

_leases: dict[Path, FileLock] = {}  # The leases of this process, by cache directory.
_leases_lock = threading.Lock()


def acquire_lease(root: Path) -> None:
    """Hold a lease on `root` until `release_lease`, or until the process ends."""
    with _leases_lock:
        if root in _leases:
            return
        with lock_cache(root):
            clock_path = root / LEASE_DIRECTORY / "clock"
            clock_path.touch()
            start_time_ns = clock_path.stat().st_mtime_ns
            path = clock_path.with_name(f"{start_time_ns}-{secrets.token_hex(8)}.lease")
            lease = FileLock(path, thread_local=False)
            lease.acquire()
        _leases[root] = lease


def release_lease(root: Path) -> None:
    with _leases_lock, suppress(OSError):
        if lease := _leases.pop(root, None):
            lease.release()
            Path(lease.lock_file).unlink()


def lock_cache(root: Path) -> AbstractContextManager[object]:
    """Acquire the eviction lock, which `acquire_lease` and `mark_used` also wait for."""
    (root / LEASE_DIRECTORY).mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(root / LEASE_DIRECTORY / "eviction.lock").acquire(poll_interval=0.002)


def find_oldest_lease(root: Path) -> int | None:
    """Return the start time of the oldest running command. The caller must hold `lock_cache`."""
    start_times_ns = []
    for path in (root / LEASE_DIRECTORY).glob("[0-9]*-*.lease"):
        try:
            with FileLock(path, timeout=0):
                pass
            path.unlink(missing_ok=True)  # The process that held the lease has exited.
        except Timeout:
            start_times_ns.append(int(path.name.partition("-")[0]))
    return min(start_times_ns, default=None)


def mark_used(path: Path) -> None:
    """Update the modification time of `path`, after any eviction that is in progress."""
    root = next((parent for parent in path.parents if parent in _leases), None)
    with suppress(OSError):  # The file is missing or read-only.
        if root is None:
            os.utime(path)
            return
        with lock_cache(root):
            os.utime(path)
