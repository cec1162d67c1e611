"""Approximate nearest-neighbour search by cosine similarity, with an inverted file index."""

import math

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.parallel import map_in_order

BLOCK_SIZE = 1024  # Rows per matrix product.
MAX_CELL_SIZE = 8192
PCA_SAMPLE_SIZE = 20_000
KMEANS_SAMPLES_PER_CELL = 40
KMEANS_ITERATIONS = 4
NO_NEIGHBOUR_COSINE = -2


def normalize_vectors(vectors: NDArray, centre: NDArray | float) -> NDArray[np.float32]:
    """Subtract `centre` from each row, and scale the row to unit length."""
    centred = vectors.astype(np.float32) - np.float32(centre)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9
    return centred


def find_nearest_neighbours(
    vectors: NDArray,
    groups: NDArray[np.integer],
    neighbour_count: int,
    cell_size: int,
    threads: int = 1,
    dimensions: int | None = None,
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Find the most similar vectors from other groups, for each vector.

    The vectors are partitioned into cells, and compared only within a cell.

    Args:
        vectors: One vector per row.
        groups: The group index of each vector. Vectors of one group are never neighbours.
        neighbour_count: The number of neighbours per vector.
        cell_size: The approximate number of vectors per cell.
        threads: The number of worker threads.
        dimensions: If set, partition on only this many principal components, which is faster.

    Returns:
        The neighbours' indices and cosines, in descending order of cosine. The cosine of a missing
        neighbour is NO_NEIGHBOUR_COSINE.
    """
    neighbours = np.zeros((len(vectors), neighbour_count), np.int32)
    cosines = np.full((len(vectors), neighbour_count), NO_NEIGHBOUR_COSINE, np.float32)
    if not len(vectors):
        return neighbours, cosines
    centre = vectors.mean(0, dtype=np.float64)

    def search_cell(cell: NDArray[np.int64]) -> None:
        unit_vectors = normalize_vectors(vectors[cell], centre)
        cell_groups = groups[cell].astype(np.int32)
        for start in range(0, len(cell), BLOCK_SIZE):
            rows = slice(start, start + BLOCK_SIZE)
            # With a copy, numpy calls GEMM. SYRK and mirroring its triangle take longer.
            similarities = unit_vectors[rows].copy() @ unit_vectors.T
            is_same_group = cell_groups[rows, None] == cell_groups
            np.copyto(similarities, NO_NEIGHBOUR_COSINE, where=is_same_group)
            row_indices = np.arange(len(similarities))
            for rank in range(neighbour_count):
                best_columns = similarities.argmax(1)
                neighbours[cell[rows], rank] = cell[best_columns]
                cosines[cell[rows], rank] = similarities[row_indices, best_columns]
                similarities[row_indices, best_columns] = NO_NEIGHBOUR_COSINE

    if dimensions is None:
        cells = _partition_vectors(vectors, centre, cell_size, threads)
    else:
        cells = _partition_vectors(
            _reduce_dimensions(vectors, centre, dimensions), 0.0, cell_size, threads
        )
    list(map_in_order(search_cell, cells, threads, batch_size=1))
    return neighbours, cosines


def _reduce_dimensions(vectors: NDArray, centre: NDArray, dimensions: int) -> NDArray[np.float32]:
    """Project `vectors` onto principal components that are fitted on an evenly spaced sample."""
    sample = normalize_vectors(vectors[:: math.ceil(len(vectors) / PCA_SAMPLE_SIZE)], centre)
    components = np.linalg.eigh(sample.T @ sample).eigenvectors[:, -dimensions:].copy()
    projected = np.empty((len(vectors), dimensions), np.float32)
    for start in range(0, len(vectors), BLOCK_SIZE):
        rows = slice(start, start + BLOCK_SIZE)
        projected[rows] = (vectors[rows] - np.float32(centre)) @ components
    return projected


def _partition_vectors(
    vectors: NDArray, centre: NDArray | float, cell_size: int, threads: int
) -> list[NDArray[np.int64]]:
    """Return the vector indices of each cell."""
    cell_count = len(vectors) // cell_size
    if cell_count < 2:
        return [np.arange(len(vectors))]
    rng = np.random.default_rng(0)
    sample_indices = rng.choice(len(vectors), KMEANS_SAMPLES_PER_CELL * cell_count, replace=False)
    sample = normalize_vectors(vectors[sample_indices], centre)
    centroids = _fit_spherical_kmeans(sample, cell_count, threads)
    assignments = _assign_to_centroids(vectors, centre, centroids, threads)
    boundaries = np.cumsum(np.bincount(assignments))[:-1]
    cells = np.split(np.argsort(assignments, kind="stable"), boundaries)
    # Identical vectors fall into one cell, and the search time is quadratic in the cell size.
    max_size = max(MAX_CELL_SIZE, 2 * cell_size)
    return [
        chunk
        for cell in cells
        if len(cell)
        for chunk in np.array_split(cell, math.ceil(len(cell) / max_size))
    ]


def _fit_spherical_kmeans(
    sample: NDArray[np.float32], cluster_count: int, threads: int
) -> NDArray[np.float32]:
    """Return the unit-length centroids of spherical k-means (Dhillon and Modha, 2001)."""
    # scikit-learn and scipy offer only Euclidean k-means, whose different cells would change
    # splits: from the same initial centroids, both replace about 60 of 16,276 similar pairs among
    # 8,495 scans. Neither is faster (0.24 s and 0.19 s against 0.17 s to partition 78,336
    # descriptors), and importing scikit-learn takes 2 s.
    centroids = sample[:cluster_count].copy()
    for _ in range(KMEANS_ITERATIONS):
        assignments = _assign_to_centroids(sample, 0.0, centroids, threads)
        for totals, values in zip(centroids.T, sample.T, strict=True):
            np.add.at(totals, assignments, values)  # Several times faster on 1D arrays.
        centroids = normalize_vectors(centroids, 0.0)
    return centroids


def _assign_to_centroids(
    vectors: NDArray, centre: NDArray | float, centroids: NDArray, threads: int
) -> NDArray[np.int64]:
    def assign_block(start: int) -> NDArray[np.int64]:
        block = normalize_vectors(vectors[start : start + BLOCK_SIZE], centre)
        return (block @ centroids.T).argmax(1)

    starts = range(0, len(vectors), BLOCK_SIZE)
    return np.concatenate(list(map_in_order(assign_block, starts, threads, batch_size=1)))
