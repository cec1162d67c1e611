"""Near-duplicate detection by keypoint matching, affine alignment and texture correlation.

Outline and layout are not sufficient, because adjacent slices and other patients share them.
"""

from collections.abc import Callable, Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.audit.fingerprint import COARSE_FINGERPRINT_DTYPE, THUMBNAIL_SIZE
from bubblenet.data.audit.neighbours import find_nearest_neighbours, normalize_vectors
from bubblenet.data.cache.segmented_array import SegmentedArray
from bubblenet.data.disjoint_set import DisjointSet
from bubblenet.data.parallel import map_in_order

ScoredPair = tuple[int, int, float]  # Two image indices and their similarity.
PairScores = dict[tuple[int, int], float]  # `compute_agreement` by pair of image indices.

# Candidate search.
NEIGHBOUR_COUNT = 3
CELL_SIZE = 600
MIN_VOTE_COSINE = 0.7
MIN_VOTES = 3
MAX_CANDIDATES_PER_IMAGE = 4
MAX_SEARCH_ROUNDS = 4
COARSE_KMEANS_DIMENSIONS = 32
COARSE_BASE_VOTE_WEIGHT = 0.05
COARSE_MIN_PAIR_WEIGHT = 0.9

# Alignment.
MIN_KEYPOINT_MATCHES = 5
MIN_MATCH_COSINE = 0.9
COARSE_MIN_MATCH_COSINE = 0.8
ECC_STOP_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)

# Verification.
PATCHES_PER_SIDE = 16
MIN_TEXTURED_PATCHES = 24  # Per image.
MIN_GRADIENT_ISOTROPY = 0.1  # Determinant over squared trace of the structure tensor.
MIN_PATCH_ENERGY = 0.15
# Duplicates of Figshare slices score above 0.8, and adjacent slices below 0.6.
MIN_AGREEMENT = 0.7
MIN_CORRELATION_TO_REFINE = 0.6


def find_near_duplicates(
    fingerprints: NDArray[np.void] | SegmentedArray,
    on_progress: Callable[[float], None] = lambda fraction: None,
    threads: int = 1,
    scores: PairScores | None = None,
) -> list[ScoredPair]:
    """Return the edges of a spanning tree of each cluster of near duplicates.

    `scores` memoises `compute_agreement`, and is updated in place. Neither `scores` nor `threads`
    affects the result.
    """
    clusters = DisjointSet(range(len(fingerprints)))
    coarse = fingerprints.dtype == COARSE_FINGERPRINT_DTYPE
    cached_scores = {} if scores is None else scores

    def score_pair(pair: tuple[int, int]) -> ScoredPair:
        if pair not in cached_scores:
            cached_scores[pair] = compute_agreement(fingerprints[pair[0]], fingerprints[pair[1]])
        return *pair, cached_scores[pair]

    def filter_unmerged_pairs(candidates: list[list[int]]) -> Iterator[tuple[int, int]]:
        for index, (first, second) in enumerate(candidates):
            on_progress(index / len(candidates))
            if clusters[first] != clusters[second]:
                yield first, second

    pairs = []
    active_indices = np.arange(len(fingerprints))
    for _ in range(MAX_SEARCH_ROUNDS):
        active_pairs = _find_candidate_pairs(
            fingerprints["descriptors"][active_indices], threads, coarse
        )
        candidates = active_indices[active_pairs].tolist()
        merged_indices = []
        # Scoring runs ahead of merging, so a scored pair may already be in one cluster.
        scored_pairs = map_in_order(score_pair, filter_unmerged_pairs(candidates), threads)
        for first, second, score in scored_pairs:
            if score >= MIN_AGREEMENT and clusters.merge(first, second):
                pairs.append((first, second, round(score, 3)))
                merged_indices.append(first)
        # A few close duplicates receive all of each other's votes, which hides more distant ones.
        # In that case, search again with one representative per cluster.
        if all(clusters.get_subset_size(index) < NEIGHBOUR_COUNT for index in merged_indices):
            break
        active_indices = np.array(sorted(min(cluster) for cluster in clusters.get_subsets()))
    return pairs


def compute_agreement(first: np.void, second: np.void) -> float:
    """Return the lower quartile of the patch correlations of two aligned fingerprints.

    If only some patches correlate, the alignment may hold in one region only. It is then refined by
    enhanced correlation coefficient (ECC) maximisation (Evangelidis and Psarakis, 2008).
    """
    transform = _estimate_alignment(first, second)
    if transform is None:
        return 0.0
    fixed_detail = extract_detail(first["thumbnail"])
    moving_image = second["thumbnail"]
    lower_quartile, upper_quartile = _correlate_patches(fixed_detail, moving_image, transform)
    if lower_quartile < MIN_AGREEMENT and upper_quartile > MIN_CORRELATION_TO_REFINE:
        try:
            _, transform = cv2.findTransformECC(
                fixed_detail,
                extract_detail(moving_image),
                transform.astype(np.float32),
                cv2.MOTION_AFFINE,
                ECC_STOP_CRITERIA,
            )
        except cv2.error:  # ECC did not converge.
            return lower_quartile
        lower_quartile, _ = _correlate_patches(fixed_detail, moving_image, transform)
    return lower_quartile


def find_textured_patches(detail: NDArray) -> NDArray[np.bool_]:
    """Return a mask of the patches that have gradients in several directions.

    Patches with a single edge are excluded, because any two skulls correlate along one.
    """
    dx = cv2.Sobel(detail, -1, 1, 0)
    dy = cv2.Sobel(detail, -1, 0, 1)
    xx = _average_patches(dx * dx)
    yy = _average_patches(dy * dy)
    xy = _average_patches(dx * dy)
    return xx * yy - xy * xy > MIN_GRADIENT_ISOTROPY * (xx + yy) ** 2


def extract_detail(thumbnail: NDArray) -> NDArray:
    """Return the fine texture of `thumbnail`, as a difference of Gaussians."""
    image = thumbnail.astype(np.float32)
    return cv2.GaussianBlur(image, (0, 0), 0.8) - cv2.GaussianBlur(image, (0, 0), 2.0)


def _find_candidate_pairs(descriptors: NDArray, threads: int, coarse: bool) -> NDArray[np.int64]:
    """Return pairs of image indices. Each keypoint votes for the images of its neighbours."""
    image_count, keypoint_count, descriptor_length = descriptors.shape
    flat_descriptors = descriptors.reshape(-1, descriptor_length)
    nonzero_rows = np.flatnonzero(flat_descriptors.any(1))
    sum_votes = _sum_weighted_votes if coarse else _count_votes
    pair_codes, votes = sum_votes(
        flat_descriptors[nonzero_rows], nonzero_rows // keypoint_count, image_count, threads
    )
    order = np.lexsort((-votes, pair_codes // image_count))
    first, second = np.divmod(pair_codes[order], image_count)
    ranks = np.arange(len(first)) - np.searchsorted(first, first)
    top_pairs = np.c_[first, second][ranks < MAX_CANDIDATES_PER_IMAGE]
    return np.unique(np.sort(top_pairs, axis=1), axis=0)


def _count_votes(
    descriptors: NDArray[np.uint8], image_indices: NDArray[np.int64], image_count: int, threads: int
) -> tuple[NDArray[np.int64], NDArray]:
    """Return the pairs with enough votes, as `query * image_count + match`, and their votes."""
    neighbours, cosines = find_nearest_neighbours(
        descriptors, image_indices, NEIGHBOUR_COUNT, CELL_SIZE, threads
    )
    match_codes = image_indices[:, None] * image_count + image_indices[neighbours]
    pair_codes, votes = np.unique(match_codes[cosines > MIN_VOTE_COSINE], return_counts=True)
    is_candidate = votes >= MIN_VOTES
    return pair_codes[is_candidate], votes[is_candidate]


def _sum_weighted_votes(
    descriptors: NDArray[np.int8], image_indices: NDArray[np.int64], image_count: int, threads: int
) -> tuple[NDArray[np.int64], NDArray]:
    """Return pairs as `_count_votes` does, with votes weighted by Lowe's distance ratio.

    A match counts for both images. This finds more duplicates than unweighted votes do, and
    proposes fewer unrelated pairs.
    """
    neighbours, cosines = find_nearest_neighbours(
        descriptors,
        image_indices,
        NEIGHBOUR_COUNT + 1,
        CELL_SIZE,
        threads,
        COARSE_KMEANS_DIMENSIONS,
    )
    distances = np.sqrt(np.maximum(1 - cosines, 1e-9))
    is_match = cosines[:, :-1] > MIN_VOTE_COSINE
    weights = (COARSE_BASE_VOTE_WEIGHT + 1 - distances[:, :-1] / distances[:, -1:])[is_match]
    queries = image_indices.repeat(is_match.sum(1))
    matches = image_indices[neighbours[:, :-1][is_match]]
    match_codes = np.minimum(queries, matches) * image_count + np.maximum(queries, matches)
    pair_codes, pair_indices = np.unique(match_codes, return_inverse=True)
    votes = np.bincount(pair_indices, weights)
    is_candidate = votes >= COARSE_MIN_PAIR_WEIGHT
    first, second = np.divmod(pair_codes[is_candidate], image_count)
    symmetric_codes = np.r_[first * image_count + second, second * image_count + first]
    return symmetric_codes, np.tile(votes[is_candidate], 2)


def _estimate_alignment(first: np.void, second: np.void) -> NDArray | None:
    """Fit an affine transform, reflections included, to mutual keypoint matches with RANSAC."""
    first_descriptors = normalize_vectors(first["descriptors"], 0.0)
    second_descriptors = normalize_vectors(second["descriptors"], 0.0)
    cosines = first_descriptors @ second_descriptors.T
    best_matches = cosines.argmax(1)
    is_mutual = cosines.argmax(0)[best_matches] == np.arange(len(best_matches))
    coarse = first.dtype == COARSE_FINGERPRINT_DTYPE
    min_cosine = COARSE_MIN_MATCH_COSINE if coarse else MIN_MATCH_COSINE
    matched_indices = np.flatnonzero(is_mutual & (cosines.max(1) > min_cosine))
    if len(matched_indices) < MIN_KEYPOINT_MATCHES:
        return None
    transform, inliers = cv2.estimateAffine2D(
        first["points"][matched_indices],
        second["points"][best_matches[matched_indices]],
        ransacReprojThreshold=1.5,
        maxIters=300,
    )
    if transform is None or inliers.sum() < MIN_KEYPOINT_MATCHES:
        return None
    return transform


def _correlate_patches(
    fixed_detail: NDArray, moving_image: NDArray, transform: NDArray
) -> tuple[float, float]:
    """Return the lower and upper quartile of the correlations, or zeros if texture is too rare."""

    def warp_image(image: NDArray) -> NDArray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        shape = THUMBNAIL_SIZE, THUMBNAIL_SIZE
        return cv2.warpAffine(image.astype(np.float32), transform, shape, flags=flags)

    warped_detail = extract_detail(warp_image(moving_image))
    fixed_energy = _average_patches(fixed_detail * fixed_detail)
    warped_energy = _average_patches(warped_detail * warped_detail)
    is_textured = find_textured_patches(fixed_detail)
    is_in_both_images = _average_patches(warp_image(np.ones_like(moving_image))) > 0.999
    has_energy = np.minimum(fixed_energy, warped_energy) > MIN_PATCH_ENERGY
    is_valid = is_textured & is_in_both_images & has_energy
    if is_valid.sum() < MIN_TEXTURED_PATCHES:
        return 0.0, 0.0
    covariances = _average_patches(fixed_detail * warped_detail)[is_valid]
    correlations = np.sort(covariances / np.sqrt(fixed_energy * warped_energy)[is_valid])
    patch_count = len(correlations)
    return float(correlations[patch_count // 4]), float(correlations[3 * patch_count // 4])


def _average_patches(values: NDArray) -> NDArray:
    return cv2.resize(values, (PATCHES_PER_SIDE, PATCHES_PER_SIDE), interpolation=cv2.INTER_AREA)
