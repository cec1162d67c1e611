"""The cache of pair agreement scores, which lets a repeated audit verify only new pairs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bubblenet.data.audit.duplicates import PairScores
from bubblenet.data.cache.access import open_store
from bubblenet.data.cache.array_store import write_missing_rows


@contextmanager
def cache_pair_scores(root: Path, digests: Sequence[str], coarse: bool) -> Iterator[PairScores]:
    """Yield the stored scores among the images with these pixel digests, and store new entries.

    A pair is two indices into `digests`. Order matters, since `compute_agreement` is asymmetric.
    """
    store = open_store(root, "pairs", coarse)
    index_by_digest = {digest: index for index, digest in enumerate(digests)}
    stored_pairs = {}
    for key in store.list_keys():
        first, second = key.split()
        if first in index_by_digest and second in index_by_digest:
            stored_pairs[key] = index_by_digest[first], index_by_digest[second]
    values = store.locate_rows(list(stored_pairs)).map_rows(np.dtype(np.float64))[:].tolist()
    scores = dict(zip(stored_pairs.values(), values, strict=True))
    yield scores
    if new_pairs := sorted(scores.keys() - stored_pairs.values()):
        write_missing_rows(
            [store],
            [f"{digests[first]} {digests[second]}" for first, second in new_pairs],
            lambda key_indices: ([np.array(scores[new_pairs[index]])] for index in key_indices),
        )
