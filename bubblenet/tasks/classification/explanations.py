"""Explain scored images with Grad-CAM (Selvaraju et al., 2017).

This renders overlays of some images, and plays the pointing game: it measures how often the
activation map's peak is inside the tumour mask.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bubblenet.config.schema import Config
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import NotAnImageError, Pixels, Scan, UnreadableImageError
from bubblenet.data.imaging.scans import ScanReader, read_scan, read_scans_sequentially
from bubblenet.data.manifest import ImageSource, Sample
from bubblenet.ensembles.bundle import Bundle
from bubblenet.ensembles.grad_cam_maps import GradCamMap, compute_grad_cam_maps
from bubblenet.files import to_absolute_path, write_bytes
from bubblenet.metrics.intervals import compute_proportion_interval
from bubblenet.metrics.labelled_predictions import LabelledPredictions, encode_as_integers
from bubblenet.report.overlays import render_scan_with_overlay
from bubblenet.storage.directories import OutputDirectory

MAX_EXAMPLE_COUNT = 6  # Applies separately to misclassified and to correctly classified images.
MAX_MISTAKES_PER_PATIENT = 2
MASK_COLUMNS = ("mask", "maskpath")
# A mask's threshold is its maximum over this: above JPEG ringing, and below any label's value.
MASK_THRESHOLD_DIVISOR = 8

Mask = NDArray[np.bool_]


class PointingResult(NamedTuple):
    is_hit: bool  # Whether the activation map's peak is inside the mask.
    chance: float  # The fraction of the cropped region that the mask covers.


def explain_predictions(
    bundle: Bundle,
    samples: Sequence[Sample],
    predictions: LabelledPredictions,
    config: Config,
    output_directory: OutputDirectory,
    read_scans: ScanReader = read_scans_sequentially,
) -> dict[str, Any]:
    """Write the overlays, and return the `grad_cam` entry of the test scores.

    An overlay's file name is its image's 1-based row in the predictions.
    """
    indices_by_kind = {
        "mistakes": _select_mistakes(predictions),
        "examples": _select_correct_examples(predictions),
    }
    overlay_indices = set(chain(*indices_by_kind.values())) if config.report.scans else set()
    masked_indices = [index for index, sample in enumerate(samples) if _may_have_mask(sample)]
    pointing_indices = set(_sample_evenly(masked_indices, config.report.grad_cam))
    indices = sorted(overlay_indices | pointing_indices)
    sources = [samples[index].source for index in indices]
    target_classes = predictions.predicted_labels[indices]

    output_directory.scan_images.mkdir(parents=True, exist_ok=True)
    has_activation_map = False
    rendered_indices = set()
    pointing_results = {}
    for source_index, cam in compute_grad_cam_maps(bundle, sources, target_classes, read_scans):
        index = indices[source_index]
        has_activation_map = cam.activation_map is not None
        mask = _load_mask(samples[index], cam.scan, config.data.path)
        activations = cam.resize_to_scan()
        if index in overlay_indices and not cam.scan.may_have_annotation:
            overlay = _render_cropped_overlay(cam, activations, mask)
            write_bytes(output_directory.get_scan_image_path(index + 1), overlay)
            rendered_indices.add(index)
        if index in pointing_indices and has_activation_map and mask is not None:
            is_hit = bool(activations.any() and mask.flat[activations.argmax()])
            pointing_results[index] = PointingResult(is_hit, float(mask[cam.region].mean()))

    captions = {
        kind: [
            _create_caption(index, predictions, bundle.classes)
            for index in kind_indices
            if index in rendered_indices
        ]
        for kind, kind_indices in indices_by_kind.items()
    }
    unscored_indices = pointing_indices - pointing_results.keys()
    unusable_mask_count = sum(bool(_get_mask_path(samples[index])) for index in unscored_indices)
    return {
        **captions,
        "mapped": has_activation_map,
        "images": len(indices),
        "masks_unusable": unusable_mask_count if has_activation_map else 0,
        "pointing": _summarize_pointing(pointing_results, predictions),
    }


def _render_cropped_overlay(
    cam: GradCamMap, activations: NDArray[np.float32], mask: Mask | None
) -> bytes:
    """Render the region that the network receives, which also omits any text in the margins."""
    cropped_mask = None if mask is None else mask[cam.region]
    return render_scan_with_overlay(
        cam.scan.pixels[cam.region], activations[cam.region], cropped_mask
    )


def _create_caption(
    index: int, predictions: LabelledPredictions, classes: Sequence[str]
) -> dict[str, Any]:
    predicted_label = predictions.predicted_labels[index]
    return {
        "row": index + 1,
        "label": classes[predictions.labels[index]],
        "predicted": classes[predicted_label],
        "probability": float(predictions.probabilities[index, predicted_label]),
    }


def _summarize_pointing(
    results: dict[int, PointingResult], predictions: LabelledPredictions
) -> dict[str, Any] | None:
    if not results:
        return None
    hits, chances = np.array(list(results.values()), float).T
    patients = encode_as_integers(predictions.groups[list(results)])
    return {
        "images": len(hits),
        "share": float(hits.mean()),
        "share_ci": list(compute_proportion_interval(hits > 0, patients)),
        "chance": float(chances.mean()),
    }


def _select_mistakes(predictions: LabelledPredictions) -> list[int]:
    """Return the indices of the most confident misclassifications."""
    predicted_labels = predictions.predicted_labels
    indices = np.flatnonzero(predicted_labels != predictions.labels)
    confidences = predictions.probabilities[indices, predicted_labels[indices]]
    selected_indices = []
    count_by_patient = Counter[int]()
    for index in indices[np.argsort(-confidences, kind="stable")].tolist():
        patient = predictions.groups[index]
        count_by_patient[patient] += 1
        if count_by_patient[patient] <= MAX_MISTAKES_PER_PATIENT:
            selected_indices.append(index)
    return selected_indices[:MAX_EXAMPLE_COUNT]


def _select_correct_examples(predictions: LabelledPredictions) -> list[int]:
    """Return correctly classified images from across the classes, regardless of their maps."""
    indices = np.flatnonzero(predictions.predicted_labels == predictions.labels)
    indices_by_class = indices[np.argsort(predictions.labels[indices], kind="stable")]
    return _sample_evenly(indices_by_class.tolist(), MAX_EXAMPLE_COUNT)


def _sample_evenly(indices: list[int], max_count: int) -> list[int]:
    """Return the midpoints of up to `max_count` equal intervals of `indices`."""
    count = min(max_count, len(indices))
    return [indices[(2 * step + 1) * len(indices) // (2 * count)] for step in range(count)]


def _may_have_mask(sample: Sample) -> bool:
    return bool(_get_mask_path(sample)) or sample.path.suffix.lower() == ".mat"


def _get_mask_path(sample: Sample) -> str:
    """Return the value of the table's mask column, or an empty string."""
    for column, value in sample.extras:
        if "".join(filter(str.isalpha, column.lower())) in MASK_COLUMNS:
            return value
    return ""


def _read_mask_pixels(source: ImageSource) -> Pixels:
    try:
        return read_scan(source).pixels
    except NotAnImageError:  # Version 1 does not reject label maps.
        return read_scan(source, Decoding(version=1)).pixels


def _load_mask(sample: Sample, scan: Scan, table_path: Path | None) -> Mask | None:
    """Return the mask, or None if it is missing, unreadable, empty or not of the scan's size."""
    mask = scan.mask
    mask_path = _get_mask_path(sample)
    if table_path and mask_path:
        try:
            path = to_absolute_path(mask_path.replace("\\", "/"), table_path.parent)
            pixels = np.atleast_3d(_read_mask_pixels(ImageSource(path, sample.slice))).max(2)
        except (UnreadableImageError, ValueError):
            return None
        mask = pixels > pixels.max() // MASK_THRESHOLD_DIVISOR
    is_usable = mask is not None and mask.shape == scan.pixels.shape[:2] and mask.any()
    return mask if is_usable else None
