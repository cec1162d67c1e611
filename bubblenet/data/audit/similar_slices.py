"""Detection of slices that may belong to one scan: the same outline at the same position."""

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.audit.duplicates import ScoredPair
from bubblenet.data.audit.neighbours import find_nearest_neighbours

NEIGHBOUR_COUNT = 4
CELL_SIZE = 4000
MIN_COSINE = 0.7  # On Figshare, 75% of the pairs above this threshold are from one patient.
# A low gamma weights the outline against the background more than bright tissue.
GAMMA_TABLE = np.linspace(0, 1, 256, dtype=np.float32) ** 0.25


def find_similar_slices(
    previews: NDArray[np.uint8], duplicate_clusters: NDArray[np.int64], threads: int
) -> list[ScoredPair]:
    """Return similar pairs from different duplicate clusters, in descending order of cosine.

    `previews` has the fingerprint field "look" of each image.
    """
    outlines = np.zeros((len(previews), previews[0].size), np.float16)
    for index, preview in enumerate(previews):
        intensities = GAMMA_TABLE[preview]
        edges = (intensities - cv2.GaussianBlur(intensities, (0, 0), 2)).ravel()
        outlines[index] = edges / (np.linalg.norm(edges) + 1e-9)
    neighbours, cosines = find_nearest_neighbours(
        outlines, duplicate_clusters, NEIGHBOUR_COUNT, CELL_SIZE, threads
    )
    cosine_by_pair = {}
    for index, rank in np.argwhere(cosines > MIN_COSINE).tolist():
        first, second = sorted((index, int(neighbours[index, rank])))
        cosine_by_pair[first, second] = round(float(cosines[index, rank]), 3)
    pairs = [(*pair, cosine) for pair, cosine in cosine_by_pair.items()]
    return sorted(pairs, key=lambda pair: (-pair[2], pair))
