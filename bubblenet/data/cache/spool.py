"""A temporary file of decoded images, so that screening and scoring a cohort share one decoding."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from bubblenet.data.imaging.decode_settings import DEFAULT_DECODING, Decoding
from bubblenet.data.imaging.images import Pixels, Scan, UnreadableImageError
from bubblenet.data.imaging.scans import map_scans, read_scans_sequentially
from bubblenet.data.imaging.views import View, group_by_decoding, prepare_views
from bubblenet.data.manifest import ImageSource
from bubblenet.data.parallel import limit_library_threads
from bubblenet.errors import InputError

MAX_TOTAL_SCAN_BYTES = 2**30
MAX_BYTES_PER_SCAN = 2**22  # Bounds the memory of the entries that wait to be added.


class SpoolEntry(NamedTuple):
    """The data that the spool stores for one source and decoding."""

    decoding: Decoding
    images: list[Pixels]  # One per view.
    scan: Scan | None  # At its original size. None if it exceeds MAX_BYTES_PER_SCAN.


class ImageSpool:
    """A spool of images, preprocessed for all `views` and, for Grad-CAM, at their original size.

    Args:
        file: An empty temporary file that no other process can open.
        views: The preprocessing steps and sizes that the models need.
        max_scan_bytes: The disk space for images at their original size. Grad-CAM reads few of
            them, so beyond this limit it is cheaper to decode those few again.
    """

    def __init__(
        self, file: BinaryIO, views: Sequence[View], max_scan_bytes: int = MAX_TOTAL_SCAN_BYTES
    ) -> None:
        self._file = file
        self._views = group_by_decoding(views)
        self._max_scan_bytes = max_scan_bytes
        self._scan_bytes = 0
        self._view_offsets: dict[tuple[ImageSource, Decoding], int] = {}
        self._scan_offsets: dict[tuple[ImageSource, Decoding], int] = {}
        self._end_offset = 0

    def get_entry_factory(self, decoding: Decoding) -> Callable[[Scan], SpoolEntry]:
        """Return a picklable function that creates the entry for a scan with this `decoding`."""
        return partial(_create_entry, self._views[decoding])

    def add_entry(self, source: ImageSource, entry: SpoolEntry) -> None:
        decoding, images, scan = entry
        self._view_offsets[source, decoding] = self._append_record(images)
        if scan is not None:
            self._scan_bytes += scan.pixels.nbytes + (0 if scan.mask is None else scan.mask.nbytes)
            if self._scan_bytes <= self._max_scan_bytes:
                self._scan_offsets[source, decoding] = self._append_record(scan)

    def decode_missing(self, sources: Sequence[ImageSource], threads: int) -> None:
        """Add the sources that are not in the spool, and raise InputError if one is unreadable."""
        for decoding in self._views:
            missing = [source for source in sources if (source, decoding) not in self._view_offsets]
            with limit_library_threads():
                results = map_scans(self.get_entry_factory(decoding), missing, threads, decoding)
                for source, result in zip(missing, results, strict=True):
                    if isinstance(result, UnreadableImageError):
                        raise InputError(f"Cannot read {source}: {result}. Run the command again.")
                    self.add_entry(source, result)

    def read_views(self, source: ImageSource) -> dict[View, Pixels]:
        images: dict[View, Pixels] = {}
        for decoding, views in self._views.items():
            view_images = self._read_record(self._view_offsets[source, decoding])
            images.update(zip(views, view_images, strict=True))
        return images

    def read_scans(
        self, sources: Sequence[ImageSource], decoding: Decoding = DEFAULT_DECODING
    ) -> Iterator[Scan | UnreadableImageError]:
        """Yield the scans at their original size, and decode again those that were not spooled."""
        missing = [source for source in sources if (source, decoding) not in self._scan_offsets]
        decoded = read_scans_sequentially(missing, decoding)
        for source in sources:
            offset = self._scan_offsets.get((source, decoding))
            yield next(decoded) if offset is None else self._read_record(offset)

    def _append_record(self, value: object) -> int:
        offset = self._file.seek(self._end_offset)
        self._end_offset += self._file.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        return offset

    def _read_record(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)


def _create_entry(views: Sequence[View], scan: Scan) -> SpoolEntry:
    images = list(prepare_views(scan.pixels, views).values())
    is_within_limit = scan.pixels.nbytes <= MAX_BYTES_PER_SCAN
    return SpoolEntry(scan.decoding, images, scan if is_within_limit else None)
