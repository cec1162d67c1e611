"""Thumbnails to embed in audit.html. They are cached, because decoding a volume is slow."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import cv2

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.cache.access import load_or_compute
from bubblenet.data.cache.image_cache import ImageSet
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import Pixels, Scan, UnreadableImageError
from bubblenet.data.imaging.quality import measure_steps
from bubblenet.data.imaging.scans import map_scans
from bubblenet.data.manifest import ImageSource, Sample
from bubblenet.hardware import count_usable_cpus
from bubblenet.report.audit.audit_messages import QUALITY_METRICS

MAX_THUMBNAIL_SIZE = 160  # Pixels along the longer side.
JPEG_OPTIONS = [cv2.IMWRITE_JPEG_QUALITY, 80]
MAX_PREPROCESSING_SAMPLES = 12
PLACEHOLDER_URI = "data:image/svg+xml," + quote(
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 100" font-size="9" fill="#888" '
    'text-anchor="middle" font-family="sans-serif"><text x="50" y="46">Hidden: it may have</text>'
    '<text x="50" y="58">burnt-in text</text></svg>'
)


def render_thumbnails(
    sources: Sequence[ImageSource], image_set: ImageSet, root: Path
) -> dict[ImageSource, str]:
    """Return a data URI for each source, or "" if it is unreadable."""
    indices = _find_source_indices(sources, image_set)
    ordered_sources = [image_set.sources[index] for index in indices]

    def encode_sources(_: Path) -> list[str]:
        results = map_scans(
            lambda scan: _encode_thumbnail(scan.pixels, scan),
            ordered_sources,
            count_usable_cpus(),
            image_set.decoding,
        )
        return ["" if isinstance(result, UnreadableImageError) else result for result in results]

    data_uris = load_or_compute(root, ("pictures", image_set.key, indices), encode_sources)
    return dict(zip(ordered_sources, data_uris, strict=True))


def create_preprocessing_samples(
    samples: Sequence[Sample], settings: Preprocess, image_set: ImageSet, root: Path
) -> list[dict[str, Any]]:
    """Return the label, and each preprocessing step's thumbnail and metrics, for a few samples."""
    labels = {sample.source: sample.label for sample in _select_stratified_samples(samples)}
    indices = _find_source_indices(list(labels), image_set)
    ordered_sources = [image_set.sources[index] for index in indices]

    def measure_scan(scan: Scan) -> list[dict[str, Any]]:
        return [
            {
                "name": step.name,
                "picture": _encode_thumbnail(step.pixels, scan),
                "histogram": step.histogram,
            }
            | {metric: getattr(step, metric) for metric in QUALITY_METRICS}
            for step in measure_steps(scan.pixels, settings)
        ]

    def measure_sources(_: Path) -> list[Any]:
        decoding = Decoding.from_settings(settings)
        results = map_scans(measure_scan, ordered_sources, count_usable_cpus(), decoding)
        return [None if isinstance(result, UnreadableImageError) else result for result in results]

    key = "steps", image_set.key, indices, settings.model_dump()
    steps_by_source = load_or_compute(root, key, measure_sources)
    return [
        {"label": labels[source], "steps": steps}
        for source, steps in zip(ordered_sources, steps_by_source, strict=True)
        if steps is not None
    ]


def _select_stratified_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Select evenly spaced samples from as many classes as possible."""
    samples_by_class: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_class[sample.label].append(sample)
    count_per_class = max(MAX_PREPROCESSING_SAMPLES // max(len(samples_by_class), 1), 1)
    return [
        class_samples[(2 * index + 1) * len(class_samples) // (2 * count_per_class)]
        for class_samples in list(samples_by_class.values())[:MAX_PREPROCESSING_SAMPLES]
        for index in range(count_per_class)
    ]


def _find_source_indices(sources: Sequence[ImageSource], image_set: ImageSet) -> list[int]:
    if not sources:
        return []
    requested_sources = set(sources)
    return [index for index, source in enumerate(image_set.sources) if source in requested_sources]


def _encode_thumbnail(pixels: Pixels, scan: Scan) -> str:
    """Encode `pixels`, derived from `scan`, as a data URI, unless `scan` may contain text."""
    if scan.may_have_annotation:
        return PLACEHOLDER_URI
    pixels = replace(scan, pixels=pixels).display_pixels
    height, width = pixels.shape[:2]
    scale = min(MAX_THUMBNAIL_SIZE / max(height, width), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    if thumbnail.ndim == 3:
        thumbnail = thumbnail[..., ::-1]  # OpenCV encodes BGR.
    _, jpeg = cv2.imencode(".jpg", thumbnail, JPEG_OPTIONS)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
