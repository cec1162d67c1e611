"""The audit's single pass over the pixels, which caches statistics and a fingerprint per image."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.audit.appearance import compute_appearance
from bubblenet.data.audit.fingerprint import (
    COARSE_FINGERPRINT_DTYPE,
    FINGERPRINT_DTYPE,
    compute_fingerprint,
    downsample_to_grey,
    is_drawing,
    measure_border,
    trim_margins,
)
from bubblenet.data.audit.overlap import SKETCH_BATCH_SIZE, SKETCH_BITS, compute_sketches
from bubblenet.data.cache.access import check_disk_space, open_store, translate_write_errors
from bubblenet.data.cache.array_store import write_missing_rows
from bubblenet.data.cache.image_cache import ImageSet
from bubblenet.data.cache.segmented_array import SegmentedArray
from bubblenet.data.cache.spool import ImageSpool, SpoolEntry
from bubblenet.data.imaging.images import (
    NON_SCAN_REASONS,
    NotAnImageError,
    Pixels,
    Scan,
    UnreadableImageError,
)
from bubblenet.data.manifest import ImageSource
from bubblenet.data.parallel import limit_library_threads

MAX_SMALL_IMAGE_SIZE = 128  # In pixels. Keypoint matching misses some duplicates up to this size.
MAX_FINE_IMAGES = 20_000  # Larger data sets use the cheaper, coarse duplicate search.
MIN_IMAGES_PER_PROCESS = 2_500  # Fewer do not amortise a process's start-up, so threads are used.

ProgressCallback = Callable[[str, float], None]


@dataclass(frozen=True, slots=True)
class ImageStats:
    """The statistics and hashes of one image."""

    read_error: str | None = None  # If set, all other fields have their default values.
    digest: str = ""  # The hash of the decoded pixels.
    is_blank: bool = False  # Whether all pixels have one value.
    format: str = ""
    width: int = 0
    height: int = 0
    border_intensity: int = 0
    border_fraction: float = 0.0
    is_drawing: bool = False
    # Invariant to reflections and 90-degree rotations. Set only if keypoints may miss those.
    dihedral_digest: str = ""
    sketch: str = ""  # The sketch of the original orientation, as a bundle stores it.

    @property
    def is_non_scan(self) -> bool:
        """Whether `read_error` reports an intact file that is not a scan, not a corrupt file."""
        return self.read_error in NON_SCAN_REASONS


# The fields of `ImageStats` after `read_error`, in order, under the names that the cache stores.
IMAGE_STATS_DTYPE = np.dtype(
    [
        ("digest", "U32"),
        ("blank", bool),
        ("format", "U64"),
        ("width", np.int64),
        ("height", np.int64),
        ("border_shade", np.uint8),
        ("border_share", np.float64),
        ("drawing", bool),
        ("turned_digest", "U32"),
        ("sketches", f"U{SKETCH_BITS // 4}"),
    ]
)
BYTES_PER_IMAGE = IMAGE_STATS_DTYPE.itemsize + FINGERPRINT_DTYPE.itemsize


class ImageDescriptions(NamedTuple):
    """The statistics and the fingerprint of each source."""

    stats: list[ImageStats]
    fingerprints: SegmentedArray  # Memory-mapped. The row of an unreadable image is zero.


class _ImageRecords(NamedTuple):
    stats: NDArray[np.void]  # A record of IMAGE_STATS_DTYPE.
    fingerprint: NDArray[np.void]
    spool_entry: SpoolEntry | None


def should_use_coarse_search(image_set: ImageSet) -> bool:
    return len(image_set.sources) > MAX_FINE_IMAGES


def describe_images(
    image_set: ImageSet,
    root: Path,
    threads: int,
    on_progress: ProgressCallback = lambda *_: None,
    spool: ImageSpool | None = None,
) -> ImageDescriptions:
    """Return the statistics and fingerprints of `image_set`.

    Only images that are missing from the cache in `root` are decoded. They are added to `spool`.
    """
    coarse = should_use_coarse_search(image_set)
    # Errors are not cached per image, because the cause may be transient, such as low memory.
    read_errors: dict[str, str] = {}

    def describe_missing_images(indices: Sequence[int]) -> Iterator[tuple[NDArray, NDArray] | None]:
        check_disk_space(root, len(indices) * BYTES_PER_IMAGE, root)
        create_entry = spool.get_entry_factory(image_set.decoding) if spool else None
        describe_scan = partial(_describe_scan, coarse, create_entry)
        process_count = min(threads, len(indices) // MIN_IMAGES_PER_PROCESS)
        use_processes = process_count > 1
        worker_count = process_count if use_processes else threads
        results = _add_sketches(
            image_set.map_sources(describe_scan, indices, worker_count, use_processes)
        )
        for completed_count, (index, result) in enumerate(zip(indices, results, strict=True)):
            on_progress(f"Reading {len(indices):,} images", completed_count / len(indices))
            if isinstance(result, UnreadableImageError):
                read_errors[image_set.source_keys[index]] = str(result)
                yield None
                continue
            if spool and result.spool_entry:
                spool.add_entry(image_set.sources[index], result.spool_entry)
            yield result.stats, result.fingerprint

    stores = [
        open_store(root, "stats", image_set.decoding),
        open_store(root, "fingerprints", (coarse, image_set.decoding)),
    ]
    with translate_write_errors(root), limit_library_threads():
        stats_index, fingerprint_index = write_missing_rows(
            stores, image_set.source_keys, describe_missing_images
        )
    records = stats_index.map_rows(IMAGE_STATS_DTYPE)[:].tolist()
    stats = [
        ImageStats(read_errors[key]) if key in read_errors else ImageStats(None, *record)
        for key, record in zip(image_set.source_keys, records, strict=True)
    ]
    dtype = COARSE_FINGERPRINT_DTYPE if coarse else FINGERPRINT_DTYPE
    return ImageDescriptions(stats, fingerprint_index.map_rows(dtype))


def _describe_scan(
    coarse: bool, create_entry: Callable[[Scan], SpoolEntry] | None, _: ImageSource, scan: Scan
) -> _ImageRecords:
    """Compute everything except the sketch, which `_add_sketches` computes in batches."""
    if scan.non_scan_reason and scan.decoding.version > 1:
        raise NotAnImageError(scan.non_scan_reason)
    pixels = scan.pixels
    height, width = pixels.shape[:2]
    grey = downsample_to_grey(pixels)
    content = trim_margins(grey)
    border_intensity, border_fraction = measure_border(grey, content)
    is_drawn = is_drawing(grey)
    needs_dihedral_digest = is_drawn or max(height, width) <= MAX_SMALL_IMAGE_SIZE
    fields = (
        _compute_pixel_digest(pixels),
        is_drawn and scan.is_blank,
        scan.format,
        width,
        height,
        border_intensity,
        border_fraction,
        is_drawn,
        _compute_dihedral_digest(pixels) if needs_dihedral_digest else "",
        "",
    )
    fingerprint = compute_fingerprint(grey, content, coarse)
    fingerprint["appearance"] = compute_appearance(pixels)
    spool_entry = create_entry(scan) if create_entry else None
    return _ImageRecords(np.array(fields, IMAGE_STATS_DTYPE), fingerprint, spool_entry)


def _add_sketches(
    results: Iterator[_ImageRecords | UnreadableImageError],
) -> Iterator[_ImageRecords | UnreadableImageError]:
    while batch := list(islice(results, SKETCH_BATCH_SIZE)):
        readable = [result for result in batch if not isinstance(result, UnreadableImageError)]
        if readable:
            sketches = compute_sketches([result.fingerprint["thumbnail"] for result in readable])
            for result, sketch in zip(readable, sketches, strict=True):
                result.stats["sketches"] = sketch
        yield from batch


def _compute_dihedral_digest(pixels: Pixels) -> str:
    """Hash the lexicographically smallest of the eight reflections and 90-degree rotations."""
    views = (
        view if axis is None else cv2.flip(view, axis)
        for view in (pixels, cv2.transpose(pixels))
        for axis in (None, 0, 1, -1)
    )
    return _compute_pixel_digest(min(views, key=lambda view: (view.shape, view.tobytes())))


def _compute_pixel_digest(pixels: NDArray) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(pixels).data)
    digest.update(repr(pixels.shape).encode())
    return digest.hexdigest()[:32]
