"""Read each file's header once per process and, with a cache file, once across runs."""

import json
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from bubblenet.data.cache.checksums import is_intact, write_entry
from bubblenet.data.formats import read_header
from bubblenet.data.imaging.images import ImageHeader, NotAnImageError, UnreadableImageError

CACHE_VERSION = 2  # Increment when the result of any format's `read_header` changes.

_DEFAULT_HEADER = ImageHeader()


class HeaderCache(dict[Path, ImageHeader]):
    """A mapping from file path to header that reads each header on first access.

    An unreadable file gets the default single-image header, so that decoding reports the error.

    Attributes:
        read_errors: The error message for each unreadable file.
        non_image_reasons: A description of each valid file that contains no image.
    """

    def __init__(self, cache_path: Path | None = None) -> None:
        super().__init__()
        self.read_errors: dict[Path, str] = {}
        self.non_image_reasons: dict[Path, str] = {}
        self._cache_path = cache_path
        self._stored_entries: dict[str, list] = {}
        self._current_entries: dict[str, list] = {}
        if cache_path and is_intact(cache_path):
            with suppress(OSError, ValueError):
                self._stored_entries = json.loads(cache_path.read_bytes())

    def __missing__(self, path: Path) -> ImageHeader:
        self[path] = _DEFAULT_HEADER
        try:
            self[path] = self._load_cached_header(path) or self._read_header(path)
        except NotAnImageError as error:
            self.non_image_reasons[path] = str(error)
        except UnreadableImageError as error:
            self.read_errors[path] = str(error)
        return self[path]

    def get_slice_indices(self, path: Path) -> list[int | None]:
        """Return the file's slice indices, or `[None]` if it contains a single image."""
        slice_count = self[path].slice_count
        return [None] if slice_count == 1 else list(range(slice_count))

    def save(self) -> None:
        """Write the headers that were accessed to the cache file, if they have changed."""
        if self._cache_path and self._current_entries != self._stored_entries:
            with suppress(OSError):  # A failed write only makes the next run slower.
                write_entry(self._cache_path, json.dumps(self._current_entries).encode())

    def _load_cached_header(self, path: Path) -> ImageHeader | None:
        entry = self._stored_entries.get(str(path))
        if entry is None or entry[0] != _get_file_signature(path):
            return None
        self._current_entries[str(path)] = entry
        return ImageHeader(*entry[1:])

    def _read_header(self, path: Path) -> ImageHeader:
        header = read_header(path)
        if self._cache_path and header != _DEFAULT_HEADER:
            self._current_entries[str(path)] = [_get_file_signature(path), *astuple(header)]
        return header


def _get_file_signature(path: Path) -> list[int]:
    try:
        status = path.stat()
    except OSError as error:
        raise UnreadableImageError(str(error.strerror).lower()) from None
    return [CACHE_VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
