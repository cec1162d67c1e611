"""The `cache` command: list the cache's entries by kind, or clear it."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from bubblenet.data.cache.access import translate_write_errors
from bubblenet.data.cache.entries import CacheEntry, list_entries
from bubblenet.data.cache.eviction import LIMIT_VARIABLE, clear_entries, get_limit_bytes


def describe_cache(root: Path) -> Iterator[str]:
    """Yield the lines of a table with the size and last use of each kind of entry."""
    limit_bytes = get_limit_bytes()
    entries = _list_nonempty_entries(root)
    entries_by_title: dict[str, list[CacheEntry]] = defaultdict(list)
    for entry in entries:
        title = "earlier versions" if entry.is_outdated else entry.kind.title
        entries_by_title[title].append(entry)
    yield f"Cache: {root}"
    for title, group in sorted(entries_by_title.items()):
        last_used = datetime.fromtimestamp(max(entry.last_used_ns for entry in group) / 1e9)
        size = _format_size(sum(entry.byte_count for entry in group))
        yield f"{title:<22} {size:>9}  last used {last_used:%Y-%m-%d %H:%M}"
    total_size = _format_size(sum(entry.byte_count for entry in entries))
    yield f"{'total':<22} {total_size:>9}  limit {limit_bytes / 1e9:g} GB ({LIMIT_VARIABLE})"


def clear_cache(root: Path) -> Iterator[str]:
    """Delete the entries that are not in use, and yield the lines of the report."""
    with translate_write_errors(root):
        freed_bytes = clear_entries(root) if list_entries(root) else 0
    yield f"Deleted {_format_size(freed_bytes)} from {root}"
    if kept_bytes := sum(entry.byte_count for entry in _list_nonempty_entries(root)):
        yield f"Kept {_format_size(kept_bytes)} that a running command may be using."


def _list_nonempty_entries(root: Path) -> list[CacheEntry]:
    return [entry for entry in list_entries(root) if entry.byte_count]


def _format_size(byte_count: int) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count} B"
