"""Distinguish segmentation masks from scans by name or, if the name is ambiguous, by content."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from bubblenet.data.formats import read_scans
from bubblenet.data.imaging.images import UnreadableImageError

MASK_EXCLUSION_REASON = "identified as a mask"
SAMPLE_SIZE = 6  # The number of files decoded per ambiguous suffix or directory name.
MAX_MASK_LEVELS = 8
JPEG_TOLERANCE_LEVELS = 16  # Compression may move a binary mask's grey levels by this much.
MIN_WHITE_FRACTION = 0.8  # Of the non-black pixels of a JPEG-compressed binary mask.

_MASK_WORD = r"(masks?|seg|segmentations?|gt)"
_MASK_FILE = re.compile(rf"(^|[\W_\d]){_MASK_WORD}($|[\W_\d])", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(_MASK_WORD, re.IGNORECASE)
# The Br35H data set includes a Mask-RCNN directory at the class level.
_MASK_CLASS = re.compile(r"masks|.*mask[\W_]?r[\W_]?cnn", re.IGNORECASE)
_MASK_VOLUME = re.compile(
    rf"(^|[\W_\d])(d?{_MASK_WORD}|labels?|roi|truth)\.nii(\.gz)?$", re.IGNORECASE
)
# These words also occur in the names of scans, such as a cropped region of interest.
_AMBIGUOUS_WORD = re.compile(
    r"mask|segm|label|lbl|annot|truth|contour|outline|(?<![a-z])roi", re.IGNORECASE
)
_STEM_WITH_SUFFIX = re.compile(r"(.+?)[-_. ]+([^\W\d_]{2,})[-_ ]?\d?")


def is_mask_volume(path: Path, label: str = "") -> bool:
    """Return whether a NIfTI file's name identifies it as a mask.

    This test is reliable enough to override a table, which is often generated with a wildcard.
    """
    return bool(_MASK_VOLUME.search(path.name)) and not _MASK_FILE.search(label)


def is_mask_directory(name: str) -> bool:
    return bool(_MASK_DIRECTORY.fullmatch(name))


def is_mask(path: Path, label: str, directory_names: Sequence[str]) -> bool:
    """Return whether the file name, the label or a directory name identifies a mask."""
    # A class may be called "mask", and its files may be named after the class.
    return bool(
        (_MASK_FILE.search(path.stem) and not _MASK_FILE.search(label))
        or is_mask_volume(path, label)
        or _MASK_CLASS.fullmatch(label)
        or any(map(is_mask_directory, directory_names))
    )


def find_masks_by_content(paths: Collection[Path]) -> set[Path]:
    """Find masks such as `12_label.png`, `annotations/12.png`, or `12_tumour.png` with `12.png`.

    Files are grouped by suffix or directory name, and each group is classified from a sample.
    """
    stems = {path: path.name.removesuffix(".gz").rpartition(".")[0] for path in paths}
    distinct_stems = set(stems.values())
    candidates: dict[str, list[Path]] = defaultdict(list)
    for path, stem in stems.items():
        if word := _AMBIGUOUS_WORD.search(stem):
            candidates[word[0].casefold()].append(path)
        elif (match := _STEM_WITH_SUFFIX.fullmatch(stem)) and match[1] in distinct_stems:
            candidates[match[2].casefold()].append(path)
        elif _AMBIGUOUS_WORD.search(path.parent.name):
            candidates[f"{path.parent.name}/"].append(path)
    mask_paths = {path for group in candidates.values() if _are_label_maps(group) for path in group}
    if not mask_paths:
        return set()
    # If the other files also resemble label maps, the data set consists of synthetic images.
    other_paths = [path for path in paths if path not in mask_paths]
    return mask_paths if other_paths and not _are_label_maps(other_paths) else set()


def _are_label_maps(paths: Sequence[Path]) -> bool:
    """Return whether no sampled file has a scan's texture. A normal scan's mask is blank."""
    results = []
    for path in paths[:: max(len(paths) // SAMPLE_SIZE, 1)]:
        with suppress(UnreadableImageError):
            results.append(all(_is_label_map(scan.pixels) for scan in read_scans(path)))
    return bool(results) and all(results)


def _is_label_map(pixels: np.ndarray) -> bool:
    histogram = np.bincount(pixels.ravel(), minlength=256)
    if np.count_nonzero(histogram) <= MAX_MASK_LEVELS:
        return True
    black_count = histogram[:JPEG_TOLERANCE_LEVELS].sum()
    white_count = histogram[-JPEG_TOLERANCE_LEVELS:].sum()
    return bool(white_count > MIN_WHITE_FRACTION * (pixels.size - black_count))
