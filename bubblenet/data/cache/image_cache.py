"""Content hashes of images, and the cache of their preprocessed pixels."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.cache.access import (
    check_disk_space,
    compute_key,
    make_cache_directory,
    open_store,
    translate_write_errors,
)
from bubblenet.data.cache.array_store import RowIndex, write_missing_rows
from bubblenet.data.cache.checksums import is_intact
from bubblenet.data.cache.segmented_array import SegmentedArray
from bubblenet.data.imaging.decode_settings import DEFAULT_DECODING, Decoding
from bubblenet.data.imaging.images import Pixels, Scan, UnreadableImageError, read_file_bytes
from bubblenet.data.imaging.preprocess import preprocess_image
from bubblenet.data.imaging.scans import map_sources
from bubblenet.data.manifest import ImageSource
from bubblenet.data.parallel import limit_library_threads, map_in_order
from bubblenet.errors import InputError

T = TypeVar("T")

HASH_BATCH_SIZE = 32


@dataclass(frozen=True)
class ImageSet:
    """A list of images, with a key that depends on their bytes, order and decoding, not paths."""

    sources: list[ImageSource]
    key: str
    source_keys: list[str]  # Per source: the digest of its file, and its slice.
    decoding: Decoding = DEFAULT_DECODING  # A store keyed by `source_keys` must include it.

    def with_decoding(self, decoding: Decoding) -> "ImageSet":
        """Return the same images with another decoding, without hashing the files again."""
        if decoding == self.decoding:
            return self
        return replace(self, key=compute_key((self.source_keys, decoding)), decoding=decoding)

    def map_sources(
        self,
        function: Callable[[ImageSource, Scan], T],
        indices: Sequence[int],
        threads: int,
        use_processes: bool = False,
    ) -> Iterator[T | UnreadableImageError]:
        """Apply `function` to the sources at `indices`, and verify that their keys are current.

        Raises:
            InputError: A file no longer has the content that `hash_images` hashed.
        """
        sources = [self.sources[index] for index in indices]
        results = map_sources(function, sources, threads, self.decoding, use_processes)
        verified_path = None
        for index, result in zip(indices, results, strict=True):
            source = self.sources[index]
            if source.path != verified_path:
                if _format_source_key(_hash_file(source.path), source) != self.source_keys[index]:
                    raise InputError(
                        f"{source.path} changed while the images were being read. "
                        "Run the command again once the files are no longer being modified."
                    )
                verified_path = source.path
            yield result


@dataclass(frozen=True)
class ImageCache:
    """Preprocessed images, one row per source in order, without labels.

    The row of an unreadable image is black. For each size, `directory` contains either an index
    into the image store that all data sets share or, on a node that received the images from the
    driver, the array itself.
    """

    directory: Path

    def load_images(self, size: int) -> Pixels:
        """Return a memory map of shape (rows, size, size, channels), which the workers share.

        Unless the rows are exactly those of one file, the result is a `SegmentedArray`, which
        supports indexing, `len`, `shape`, `nbytes` and `np.asarray`.
        """
        if self.get_array_path(size).exists():
            return np.load(self.get_array_path(size), mmap_mode="r")
        index = RowIndex.load(self.get_index_path(size))
        segments = index.map_segments()
        channel_count = max((segment.shape[-1] for segment in segments), default=1)
        if len(segments) == 1 and np.array_equal(index.offsets, np.arange(len(segments[0]))):
            return segments[0]
        row_dtype = np.dtype((np.uint8, (size, size, channel_count)))
        return cast(Pixels, SegmentedArray(segments, index.segments, index.offsets, row_dtype))

    def has_size(self, size: int) -> bool:
        """Return whether the images at `size` are stored and intact, and mark them as used."""
        if is_intact(self.get_array_path(size)):
            return True
        with suppress(OSError):  # `load_images` would prefer a corrupt array to the index.
            self.get_array_path(size).unlink()
        return RowIndex.is_loadable(self.get_index_path(size))

    def get_array_path(self, size: int) -> Path:
        return self.directory / f"{size}.npy"

    def get_index_path(self, size: int) -> Path:
        return self.directory / f"{size}.index"


def hash_images(
    sources: Sequence[ImageSource], threads: int, decoding: Decoding = DEFAULT_DECODING
) -> ImageSet:
    """Hash the files of `sources`, and return them with their cache keys."""
    paths = list(dict.fromkeys(source.path for source in sources))
    digests = map_in_order(_hash_file, paths, threads, HASH_BATCH_SIZE)
    digest_by_path = dict(zip(paths, digests, strict=True))
    source_keys = [_format_source_key(digest_by_path[source.path], source) for source in sources]
    key = compute_key((source_keys, decoding))
    return ImageSet(list(sources), key, source_keys, decoding=decoding)


def build_cache(
    image_set: ImageSet,
    settings: Preprocess,
    sizes: Sequence[int],
    root: Path,
    threads: int,
    on_progress: Callable[[int], None] = lambda completed_count: None,
) -> ImageCache:
    """Preprocess the images that are not stored yet, and index all of `image_set` at each size."""
    image_set = image_set.with_decoding(Decoding.from_settings(settings))
    settings_dict = settings.model_dump()
    key = compute_key((image_set.key, settings_dict))
    cache = ImageCache(make_cache_directory(root, f"images-{key}"))
    new_sizes = sorted({size for size in sizes if not cache.has_size(size)})
    if not new_sizes:
        return cache
    stores = [open_store(root, "pixels", (settings_dict, size)) for size in new_sizes]

    def preprocess_missing_images(indices: Sequence[int]) -> Iterator[list[Pixels] | None]:
        grey_bytes = sum(size**2 for size in new_sizes)
        check_disk_space(root, len(indices) * grey_bytes, root)
        results = image_set.map_sources(
            lambda _, scan: preprocess_image(scan.pixels, settings, new_sizes), indices, threads
        )
        has_colour = False
        cached_count = len(image_set.sources) - len(indices)
        for completed_count, images in enumerate(results, cached_count + 1):
            on_progress(completed_count)
            if isinstance(images, UnreadableImageError):
                yield None
                continue
            if images[0].shape[-1] > 1 and not has_colour:
                has_colour = True
                remaining_count = len(image_set.sources) - completed_count + 1
                check_disk_space(root, remaining_count * 3 * grey_bytes, root)
            yield images

    with translate_write_errors(root), limit_library_threads():
        indexes = write_missing_rows(stores, image_set.source_keys, preprocess_missing_images)
        for size, index in zip(new_sizes, indexes, strict=True):
            index.save(cache.get_index_path(size))
    return cache


def _hash_file(path: Path) -> str:
    """Return the digest of the file's bytes, or the error message if they cannot be read."""
    try:
        return hashlib.sha256(read_file_bytes(path)).hexdigest()[:32]
    except UnreadableImageError as error:
        return str(error)


def _format_source_key(file_digest: str, source: ImageSource) -> str:
    return file_digest if source.slice is None else f"{file_digest}:{source.slice}"
