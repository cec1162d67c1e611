"""Per-image statistics, duplicates and similar slices of a data set.

None of these depends on the labels, so they are cached by image content.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from bubblenet.data.audit.descriptions import (
    ImageDescriptions,
    ImageStats,
    ProgressCallback,
    describe_images,
    should_use_coarse_search,
)
from bubblenet.data.audit.duplicates import ScoredPair, find_near_duplicates
from bubblenet.data.audit.pair_scores import cache_pair_scores
from bubblenet.data.audit.screen_frames import remove_frame_matches
from bubblenet.data.audit.similar_slices import find_similar_slices
from bubblenet.data.cache.access import load_or_compute
from bubblenet.data.cache.image_cache import ImageSet
from bubblenet.data.disjoint_set import DisjointSet
from bubblenet.data.parallel import limit_library_threads


@dataclass(frozen=True)
class DatasetProfile:
    """The statistics of each image, and the pairs of near duplicates and of similar slices.

    A pair refers to an image by the index of the first source that has the same pixels.
    """

    image_stats: list[ImageStats]
    near_duplicates: Sequence[ScoredPair] = ()
    similar_pairs: Sequence[ScoredPair] = ()  # In descending order of similarity.

    def get_original_indices(self) -> list[int]:
        """Return, for each image, the index of the first image with the same pixels.

        Blank and unreadable images are never duplicates, so they map to themselves.
        """
        first_index_by_digest: dict[str, int] = {}
        return [
            first_index_by_digest.setdefault(stats.digest, index) if _has_content(stats) else index
            for index, stats in enumerate(self.image_stats)
        ]

    def get_duplicate_clusters(self) -> list[int]:
        """Return each image's cluster ID, which it shares with its exact and near duplicates."""
        clusters = DisjointSet(range(len(self.image_stats)))
        for first, second, _ in self.near_duplicates:
            clusters.merge(first, second)
        return [clusters[index] for index in self.get_original_indices()]


def profile_dataset(
    image_set: ImageSet,
    root: Path,
    threads: int,
    on_progress: ProgressCallback = lambda *_: None,
    *,
    include_similar_pairs: bool = True,
    descriptions: ImageDescriptions | None = None,
) -> DatasetProfile:
    """Compute the statistics of the images, and find the duplicates among them.

    An image is decoded, and a pair is verified, only if the cache has no result for it from any
    data set. The result does not depend on the state of the cache.

    Args:
        image_set: The images.
        root: The cache directory.
        threads: The number of worker threads.
        on_progress: Receives the current activity and its completed fraction.
        include_similar_pairs: Whether to compute `similar_pairs`, which only images without a
            patient ID need.
        descriptions: The result of `describe_images`, if the caller already has it.
    """
    coarse = should_use_coarse_search(image_set)

    @cache
    def get_descriptions() -> ImageDescriptions:
        return descriptions or describe_images(image_set, root, threads, on_progress)

    def search_duplicates(_: Path) -> dict[str, Any]:
        image_stats, fingerprints = get_descriptions()
        distinct_indices = _list_distinct_images(DatasetProfile(image_stats))
        digests = [image_stats[index].digest for index in distinct_indices]
        near_duplicates: list[ScoredPair] = []
        if len(distinct_indices) > 1:
            with limit_library_threads(), cache_pair_scores(root, digests, coarse) as scores:
                fingerprints = fingerprints.select_rows(distinct_indices)
                pairs = find_near_duplicates(
                    fingerprints,
                    lambda fraction: on_progress("Searching for duplicates", fraction),
                    threads,
                    scores,
                )
                pairs = remove_frame_matches(pairs, fingerprints, threads)
            near_duplicates = _remap_pairs(pairs, distinct_indices)
            partial_profile = DatasetProfile(image_stats, near_duplicates)
            near_duplicates += _find_dihedral_duplicates(partial_profile, distinct_indices)
        get_fields = attrgetter(*ImageStats.__slots__)
        return {"facts": list(map(get_fields, image_stats)), "near": near_duplicates}

    def search_similar_slices(_: Path) -> list[ScoredPair]:
        distinct_indices = _list_distinct_images(profile)
        if len(distinct_indices) < 2:
            return []
        previews = get_descriptions().fingerprints["look"][distinct_indices]
        clusters = np.array(profile.get_duplicate_clusters())[distinct_indices]
        with limit_library_threads():
            pairs = find_similar_slices(previews, clusters, threads)
        return _remap_pairs(pairs, distinct_indices)

    cached = load_or_compute(root, ("copies", image_set.key, coarse), search_duplicates)
    profile = DatasetProfile([ImageStats(*fields) for fields in cached["facts"]], cached["near"])
    if not include_similar_pairs:
        return profile
    key = "look-alikes", image_set.key, coarse
    return replace(profile, similar_pairs=load_or_compute(root, key, search_similar_slices))


def _has_content(stats: ImageStats) -> bool:
    return not (stats.is_blank or stats.read_error)


def _list_distinct_images(profile: DatasetProfile) -> list[int]:
    """Return the index of the first image with each digest, except blank and unreadable images."""
    return [
        index
        for index, original_index in enumerate(profile.get_original_indices())
        if index == original_index and _has_content(profile.image_stats[index])
    ]


def _remap_pairs(pairs: Sequence[ScoredPair], indices: Sequence[int]) -> list[ScoredPair]:
    return [(indices[first], indices[second], score) for first, second, score in pairs]


def _find_dihedral_duplicates(profile: DatasetProfile, indices: list[int]) -> list[ScoredPair]:
    """Return the exact reflections and 90-degree rotations that are not yet in one cluster."""
    clusters = profile.get_duplicate_clusters()
    first_index_by_digest: dict[str, int] = {}
    pairs = []
    for index in indices:
        if digest := profile.image_stats[index].dihedral_digest:
            original_index = first_index_by_digest.setdefault(digest, index)
            if clusters[original_index] != clusters[index]:
                pairs.append((original_index, index, 1.0))
    return pairs
