"""The cache's size limit, enforced by least-recently-used (LRU) eviction."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bubblenet.data.cache.entries import WEIGHTS_TITLE, CacheEntry, list_entries
from bubblenet.data.cache.leases import find_oldest_lease, lock_cache
from bubblenet.errors import InputError
from bubblenet.ownership import remove_empty_directories

LIMIT_VARIABLE = "BUBBLENET_CACHE_GB"
DEFAULT_LIMIT_GB = 20
# Earlier versions acquire no lease, so an outdated entry that is recent may still be in use.
OUTDATED_RETENTION_NS = 24 * 3600 * 10**9


def get_limit_bytes() -> float:
    """Return the cache size limit, and raise InputError if LIMIT_VARIABLE is invalid."""
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes >= 0, or inf; got {text!r}.")


def evict_entries(root: Path, limit_bytes: float) -> None:
    """Delete outdated entries, and then the least recently used until `limit_bytes` remain.

    Entries that a running command may be using are kept, even above the limit.
    """
    expiry_ns = time.time_ns() - OUTDATED_RETENTION_NS

    def should_evict(entry: CacheEntry, total_bytes: int) -> bool:
        return total_bytes > limit_bytes or (entry.is_outdated and entry.last_used_ns < expiry_ns)

    _delete_entries(root, should_evict)


def clear_entries(root: Path) -> int:
    """Delete every entry that no running command may be using, and return the bytes freed."""
    return _delete_entries(root, lambda entry, total_bytes: True)


def _delete_entries(root: Path, should_evict: Callable[[CacheEntry, int], bool]) -> int:
    freed_bytes = 0
    with lock_cache(root):
        leased_since_ns = find_oldest_lease(root) or math.inf
        entries = sorted(list_entries(root), key=_get_eviction_order)
        total_bytes = sum(entry.byte_count for entry in entries)
        for entry in entries:
            is_leased = entry.last_used_ns >= leased_since_ns
            if not is_leased and should_evict(entry, total_bytes - freed_bytes):
                for path in entry.paths:
                    path.unlink(missing_ok=True)
                for directory in sorted({path.parent for path in entry.paths}, reverse=True):
                    remove_empty_directories(directory, root)
                freed_bytes += entry.byte_count
    return freed_bytes


def _get_eviction_order(entry: CacheEntry) -> tuple[bool, bool, int]:
    """Sort outdated entries first, and weights last because restoring them needs a download."""
    return not entry.is_outdated, entry.kind.title == WEIGHTS_TITLE, entry.last_used_ns
