"""The inventory of a cache directory: the files that bubblenet owns, grouped into entries."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bubblenet.data.cache.checksums import CACHE_VERSION

# An empty checksum file whose modification time records the last use of its directory.
USE_MARKER = f".last-use.v{CACHE_VERSION}.crc"
WEIGHTS_TITLE = "downloaded weights"

_KEY = "[0-9a-f]{32}"
_CHECKSUM_FILE = re.compile(r"(?P<parent>.*/)?\.(?P<name>[^/]+)\.v(?P<version>\d+)\.crc")
_PARTIAL_FILE = re.compile(r"(?P<parent>.*/)?\.(?P<name>[^/]+)\.[0-9a-f]{8}\.partial")
_STORE_FILE = rf"(?P<entry>{_KEY})\.(npy|keys|lock|partial/{_KEY}\.(npy|keys))"
_RUN_FILE = (
    r"\.bubblenet-outputs|\.job|journal\.jsonl|config\.yaml|run\.log|gan_samples\.png"
    r"|(split|fingerprints|trials|test_predictions)\.csv|(report|audit)\.html"
    r"|(summary|audit|identifiers)\.json"
    r"|model/((member|network)-[-\w]+\.safetensors|(bundle|seen)\.json)"
    r"|scored/((val|test)\.npz|members\.json)|tables/\w+\.(csv|tex)"
    r"|figures/(\w+\.(pdf|svg)|scans/row-\d+\.jpg)|tensorboard/.+/events\.out\.[\w.]+\.bubblenet"
)


@dataclass(frozen=True)
class EntryKind:
    """A kind of top-level cache directory. Both patterns are regular expressions.

    bubblenet owns the files in it that match `file_pattern` or have a checksum. Files with the same
    value of the named group `entry` are evicted together. If `file_pattern` has no such group, the
    directory is evicted as a unit.
    """

    title: str
    directory_pattern: str
    file_pattern: str
    is_versioned: bool = True


ENTRY_KINDS = (  # The first match applies.
    EntryKind(
        "preprocessed images",
        f"images-{_KEY}",
        r"\d+\.(npy|index)|lock|features-[-\w]+/\d+\.npy|tmp\w{8}/\d+(x\d|\.npy)",
    ),
    EntryKind("preprocessed images", f"pixels-{_KEY}", _STORE_FILE),
    EntryKind("preprocessed volumes", r"volumes-\d+", rf"(?P<entry>{_KEY})-(\d+|spots)\.npy"),
    EntryKind("generated images", f"gan-{_KEY}", r"images\.npy|lock"),
    EntryKind(
        "generated images",
        r"phantoms-\d+",
        r"labels\.csv|\.lock|(diffuse|ring|solid)/phantom\d+_\d+\.png",
        is_versioned=False,
    ),
    EntryKind(
        "files from a driver", f"(file|code)-{_KEY}", r"lock|.+\.(pyc?|npy|safetensors|pth?)"
    ),
    EntryKind("audit results", f"[a-z_]+-{_KEY}", _STORE_FILE),
    EntryKind("audit results", "audits", rf"(?P<entry>{_KEY})\.json"),
    EntryKind("file headers", "headers", rf"headers-(?P<entry>{_KEY})\.json", is_versioned=False),
    EntryKind("timings", "precision", r"(?P<entry>[0-9a-f]{16,})\.(json|lock)", is_versioned=False),
    EntryKind(
        WEIGHTS_TITLE,
        "weights",
        r"(?P<entry>network-[0-9a-f]{24})\.safetensors",
        is_versioned=False,
    ),
    EntryKind(
        "bucket runs", "runs", rf"(?P<entry>[0-9a-f]{{12}})/({_RUN_FILE})", is_versioned=False
    ),
    EntryKind("temporary files", "spool", r"(?!)"),
)


@dataclass
class CacheEntry:
    """A group of files that are evicted together."""

    kind: EntryKind
    paths: list[Path] = field(default_factory=list)
    byte_count: int = 0
    last_used_ns: int = 0
    version: int = 0

    @property
    def is_outdated(self) -> bool:
        return self.kind.is_versioned and self.version < CACHE_VERSION


def _find_entry_kind(directory_name: str) -> EntryKind | None:
    for kind in ENTRY_KINDS:
        if re.fullmatch(kind.directory_pattern, directory_name):
            return kind
    return None


def list_directories(root: Path) -> list[tuple[Path, EntryKind]]:
    """Return each subdirectory of `root` whose name matches an entry kind, with that kind."""
    paths = sorted(root.iterdir()) if root.is_dir() else []
    return [
        (path, kind) for path in paths if (kind := _find_entry_kind(path.name)) and path.is_dir()
    ]


def list_entries(root: Path) -> list[CacheEntry]:
    """Return all entries under `root`. Symbolic links are neither followed nor listed."""
    return [
        entry
        for directory, kind in list_directories(root)
        if not directory.is_symlink()
        for entry in _list_directory_entries(directory, kind)
    ]


def _list_directory_entries(directory: Path, kind: EntryKind) -> list[CacheEntry]:
    file_stats = dict(_walk_files(str(directory)))
    parsed_names = {name: _parse_file_name(name) for name in file_stats}
    checksummed_names = {data_name for data_name, version in parsed_names.values() if version}
    file_pattern = re.compile(kind.file_pattern)
    entries: dict[str, CacheEntry] = {}
    for name, (data_name, version) in parsed_names.items():
        match = file_pattern.fullmatch(data_name)
        if not match and data_name not in checksummed_names:
            continue
        key = ""
        if "entry" in file_pattern.groupindex:
            key = match["entry"] if match else data_name
        entry = entries.setdefault(key, CacheEntry(kind))
        entry.paths.append(directory / name)
        entry.byte_count += file_stats[name].st_size
        entry.last_used_ns = max(entry.last_used_ns, file_stats[name].st_mtime_ns)
        entry.version = max(entry.version, version)
    return list(entries.values())


def _parse_file_name(name: str) -> tuple[str, int]:
    """Return the data file of a checksum or temporary file, and the checksum's version or 0."""
    if match := _PARTIAL_FILE.fullmatch(name):
        name = (match["parent"] or "") + match["name"]
    if match := _CHECKSUM_FILE.fullmatch(name):
        return (match["parent"] or "") + match["name"], int(match["version"])
    return name, 0


def _walk_files(directory: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError), os.scandir(directory) as children:
        for child in children:
            if child.is_dir(follow_symlinks=False):
                yield from _walk_files(child.path, f"{prefix}{child.name}/")
            elif child.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):  # A running command has renamed it.
                    yield prefix + child.name, child.stat()
