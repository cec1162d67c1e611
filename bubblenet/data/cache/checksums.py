"""Cache files with checksums, so that a corrupt file is detected and recomputed.

The size, modification time and CRC-32 of `NAME` are in the hidden file `.NAME.vVERSION.crc`. That
file's modification time records the last use.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bubblenet.data.cache.leases import mark_used
from bubblenet.files import replace_atomically, write_text

# Increment on any change to decoding, preprocessing, the data set profile or the cache layout.
CACHE_VERSION = 8
# A larger file is read for its checksum only if its modification time has changed.
MAX_ALWAYS_VERIFIED_BYTES = 2**23


def is_intact(path: Path, validate: Callable[[Path], object] | None = None) -> bool:
    """Return whether `path` exists and matches its checksum, and mark it as used.

    Args:
        path: A file that `replace_entry` or `write_entry` may have written.
        validate: The fallback for a file without a checksum. Must raise if the file is unusable.
    """
    checksum_path = get_checksum_path(path)
    mark_used(checksum_path)
    try:
        size_bytes, modified_ns, checksum = map(int, checksum_path.read_bytes().split())
    except (OSError, ValueError):
        with suppress(Exception):  # Each parser has its own exception types.
            if validate is not None:
                validate(path)
                return True
        return False
    try:
        file_stat = path.stat()
        if file_stat.st_size != size_bytes:
            return False
        if size_bytes > MAX_ALWAYS_VERIFIED_BYTES and file_stat.st_mtime_ns == modified_ns:
            return True
        return _compute_checksum([path]) == checksum
    except OSError:
        return False


@contextmanager
def replace_entry(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then store its checksum and atomically rename it to `path`."""
    with replace_atomically(path) as temporary_path:
        yield temporary_path
        for target in (path, get_checksum_path(path)):
            if target.is_dir():
                target.rmdir()
        write_checksum(temporary_path, path)


def write_entry(path: Path, content: bytes) -> None:
    with replace_entry(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_checksum(source: Path, path: Path) -> None:
    """Store the checksum of `source`, which is about to be renamed to `path`."""
    file_stat = source.stat()
    checksum = _compute_checksum([source])
    write_text(get_checksum_path(path), f"{file_stat.st_size} {file_stat.st_mtime_ns} {checksum}")


def ensure_files(directory: Path, patterns: Sequence[str], generate: Callable[[], object]) -> None:
    """Call `generate` unless the files that match the glob `patterns` match their checksum."""

    def list_files() -> list[Path]:
        return sorted(path for pattern in patterns for path in directory.glob(pattern))

    checksum_path = get_checksum_path(directory / "generated-files")
    with suppress(OSError, ValueError):
        if int(checksum_path.read_bytes()) == _compute_checksum(list_files()):
            return
    for path in list_files():
        path.unlink()
    generate()
    write_text(checksum_path, str(_compute_checksum(list_files())))


def get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.v{CACHE_VERSION}.crc")


def _compute_checksum(paths: Sequence[Path]) -> int:
    checksum = 0
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return checksum
