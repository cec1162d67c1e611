"""Rejection of false duplicates that share only a scanner's on-screen frame.

The frame's text can supply most of an image's texture, so the duplicate search merges such images
into one cluster. Within that cluster the frame is constant, while the central scan region varies.
"""

from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.audit.duplicates import (
    MIN_TEXTURED_PATCHES,
    PATCHES_PER_SIDE,
    ScoredPair,
    extract_detail,
    find_near_duplicates,
    find_textured_patches,
)
from bubblenet.data.audit.fingerprint import (
    COARSE_FINGERPRINT_DTYPE,
    THUMBNAIL_SIZE,
    compute_fingerprint,
)
from bubblenet.data.cache.segmented_array import SegmentedArray
from bubblenet.data.disjoint_set import DisjointSet
from bubblenet.data.imaging.images import Pixels

Region = tuple[slice, slice]

PIXELS_PER_PATCH_SIDE = THUMBNAIL_SIZE // PATCHES_PER_SIDE
MIN_CLUSTER_SIZE = 3  # Two images may be one scan, with and without an annotation.
TARGET_SAMPLE_SIZE = 12  # The approximate number of images to compare per cluster.
BAND_SIGMAS = ((0.8, 2.0), (2.0, 5.0))  # One pair per difference of Gaussians.
MIN_PATCH_ENERGY = 0.02
MIN_STATIC_CORRELATION = 0.9
MAX_VARYING_CORRELATION = 0.5
MIN_VARYING_PATCHES = 9


def remove_frame_matches(
    pairs: Sequence[ScoredPair], fingerprints: SegmentedArray, threads: int
) -> list[ScoredPair]:
    """Replace the pairs of each framed cluster with those found in its scan region alone."""
    thumbnails = fingerprints["thumbnail"]
    coarse = fingerprints.dtype == COARSE_FINGERPRINT_DTYPE
    rejected_pairs: set[ScoredPair] = set()
    added_pairs = []
    for cluster_pairs in _group_pairs_by_cluster(pairs):
        indices = sorted({index for pair in cluster_pairs for index in pair[:2]})
        if len(indices) < MIN_CLUSTER_SIZE:
            continue
        sample_indices = indices[:: max(len(indices) // TARGET_SAMPLE_SIZE, 1)]
        region = find_scan_region(thumbnails[sample_indices])
        if region is None:
            continue
        rejected_pairs.update(cluster_pairs)
        crops = (_resize_to_thumbnail(thumbnails[index][region]) for index in indices)
        crop_fingerprints = np.array([compute_fingerprint(crop, crop, coarse) for crop in crops])
        for first, second, score in find_near_duplicates(crop_fingerprints, threads=threads):
            added_pairs.append((indices[first], indices[second], score))
    return [pair for pair in pairs if pair not in rejected_pairs] + added_pairs


def find_scan_region(thumbnails: Pixels) -> Region | None:
    """Return the bounding box of the varying region, or None if no static frame surrounds it."""
    correlations = np.array(
        [_correlate_consecutive_images(thumbnails, *sigmas) for sigmas in BAND_SIGMAS]
    )
    is_static = (correlations[0] > MIN_STATIC_CORRELATION).mean(0) > 0.5
    is_static &= find_textured_patches(extract_detail(thumbnails[0]))
    is_varying = (correlations < MAX_VARYING_CORRELATION).any(0).mean(0) > 0.5
    if is_static.sum() < MIN_TEXTURED_PATCHES or not is_varying.any():
        return None
    boxes = cv2.connectedComponentsWithStats(is_varying.astype(np.uint8))[2][1:]
    left, top, width, height, area = boxes[boxes[:, cv2.CC_STAT_AREA].argmax()].tolist()
    centre = PATCHES_PER_SIDE / 2
    contains_centre = left <= centre <= left + width and top <= centre <= top + height
    if area < MIN_VARYING_PATCHES or not contains_centre:
        return None
    rows = slice(top * PIXELS_PER_PATCH_SIDE, (top + height) * PIXELS_PER_PATCH_SIDE)
    columns = slice(left * PIXELS_PER_PATCH_SIDE, (left + width) * PIXELS_PER_PATCH_SIDE)
    return rows, columns


def _group_pairs_by_cluster(pairs: Sequence[ScoredPair]) -> list[list[ScoredPair]]:
    clusters = DisjointSet(index for pair in pairs for index in pair[:2])
    for first, second, _ in pairs:
        clusters.merge(first, second)
    pairs_by_cluster = defaultdict(list)
    for pair in pairs:
        pairs_by_cluster[clusters[pair[0]]].append(pair)
    return list(pairs_by_cluster.values())


def _correlate_consecutive_images(
    thumbnails: Pixels, fine_sigma: float, coarse_sigma: float
) -> NDArray[np.float32]:
    """Return each image's patch correlations with the next, or NaN if either patch is flat."""

    def average_patches(values: NDArray[np.float32]) -> NDArray[np.float32]:
        shape = len(values), PATCHES_PER_SIDE, -1, PATCHES_PER_SIDE, PIXELS_PER_PATCH_SIDE
        return values.reshape(shape).mean((2, 4))

    details = np.array(
        [
            cv2.GaussianBlur(image, (0, 0), fine_sigma)
            - cv2.GaussianBlur(image, (0, 0), coarse_sigma)
            for image in thumbnails.astype(np.float32)
        ]
    )
    energies = average_patches(details * details)
    energies[energies < MIN_PATCH_ENERGY] = np.nan
    return average_patches(details[1:] * details[:-1]) / np.sqrt(energies[1:] * energies[:-1])


def _resize_to_thumbnail(crop: Pixels) -> Pixels:
    shape = THUMBNAIL_SIZE, THUMBNAIL_SIZE
    return np.asarray(cv2.resize(crop, shape, interpolation=cv2.INTER_CUBIC))
