"""Decode many images in parallel, in order and in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TypeVar

from bubblenet.data.formats import read_scans
from bubblenet.data.imaging.decode_settings import DEFAULT_DECODING, Decoding
from bubblenet.data.imaging.images import Scan, UnreadableImageError
from bubblenet.data.manifest import ImageSource
from bubblenet.data.parallel import map_batches

S = TypeVar("S")
T = TypeVar("T")
ScanReader = Callable[[Sequence[ImageSource], Decoding], Iterator[Scan | UnreadableImageError]]

MAX_BATCH_SIZE = 8  # Sources per task, which amortises the cost of submitting one.


def map_scans(
    function: Callable[[Scan], T],
    sources: Sequence[ImageSource],
    thread_count: int,
    decoding: Decoding = DEFAULT_DECODING,
) -> Iterator[T | UnreadableImageError]:
    """Yield `function(scan)`, or the read error, for each source in order.

    A volume is decoded once for all of its consecutive slices.
    """
    return map_sources(lambda _, scan: function(scan), sources, thread_count, decoding)


def map_sources(
    function: Callable[[ImageSource, Scan], T],
    sources: Sequence[ImageSource],
    worker_count: int,
    decoding: Decoding = DEFAULT_DECODING,
    use_processes: bool = False,
) -> Iterator[T | UnreadableImageError]:
    """Yield `function(source, scan)`, or the read error, for each source in order.

    Decoders release the GIL, so `use_processes` is faster only if `function` is Python-bound.
    """
    batches = _create_batches(sources, min(MAX_BATCH_SIZE, len(sources) // (4 * worker_count)))
    process_batch = partial(_process_batch, function, decoding)
    return map_batches(process_batch, batches, worker_count, use_processes)


def read_scans_sequentially(
    sources: Sequence[ImageSource], decoding: Decoding = DEFAULT_DECODING
) -> Iterator[Scan | UnreadableImageError]:
    """Yield the scans at their original size, decoded on one thread."""
    return map_scans(lambda scan: scan, sources, 1, decoding)


def read_scan(source: ImageSource, decoding: Decoding = DEFAULT_DECODING) -> Scan:
    """Decode one image or slice, or raise UnreadableImageError."""
    return _select_slice(read_scans(source.path, decoding), source.slice)


def _process_batch(
    function: Callable[[ImageSource, Scan], T], decoding: Decoding, batch: Sequence[ImageSource]
) -> list[T | UnreadableImageError]:
    def process_file(sources: Sequence[ImageSource]) -> list[T | UnreadableImageError]:
        scans = _capture_read_error(lambda path: read_scans(path, decoding), sources[0].path)
        if isinstance(scans, UnreadableImageError):
            return [scans] * len(sources)

        def process_source(source: ImageSource) -> T:
            return function(source, _select_slice(scans, source.slice))

        return [_capture_read_error(process_source, source) for source in sources]

    return [result for sources in _group_by_file(batch) for result in process_file(sources)]


def _select_slice(scans: list[Scan], index: int | None) -> Scan:
    if index is None and len(scans) > 1:
        raise UnreadableImageError(f"a volume of {len(scans):,} slices, but no slice is specified")
    index = index or 0
    if not 0 <= index < len(scans):
        raise UnreadableImageError(f"slice must be between 0 and {len(scans) - 1}, got {index}")
    return scans[index]


def _capture_read_error(function: Callable[[S], T], argument: S) -> T | UnreadableImageError:
    try:
        return function(argument)
    except UnreadableImageError as error:
        # Return a copy, because the traceback would keep the file's content in memory.
        return type(error)(*error.args)


def _group_by_file(sources: Sequence[ImageSource]) -> Iterator[list[ImageSource]]:
    return (list(group) for _, group in groupby(sources, lambda source: source.path))


def _create_batches(sources: Sequence[ImageSource], min_size: int) -> Iterator[list[ImageSource]]:
    """Yield batches that never separate the consecutive slices of one file."""
    batch: list[ImageSource] = []
    for file_sources in _group_by_file(sources):
        batch += file_sources
        if len(batch) >= min_size:
            yield batch
            batch = []
    if batch:
        yield batch
