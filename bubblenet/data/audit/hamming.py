"""Exact nearest-neighbour distances between 256-bit codes, by matrix multiplication.

An index would compare a large fraction of all pairs anyway, since scans of one modality have
correlated bits.
"""

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.parallel import limit_library_threads, map_in_order

QUERY_BLOCK_SIZE = 512
CODE_BLOCK_SIZE = 1024
# A distance fits in a byte, and a float32 holds three bytes exactly, so one multiplication compares
# a query with three codes. Only a code's exact complement would overflow.
BYTE_WEIGHTS = np.array([1, 2**8, 2**16], np.float32)
UNUSED_BYTE_MASK = np.int32(-(2**24))  # Sets the fourth byte to 255.


def compute_nearest_distances(
    queries: NDArray[np.uint8], codes: NDArray[np.uint8], threads: int
) -> NDArray[np.uint8]:
    """Return each query's smallest Hamming distance to `codes`, or 255 if `codes` is empty.

    Both arrays hold packed bits, with 32 bytes in each row.
    """
    group_count = -(-len(codes) // len(BYTE_WEIGHTS))
    groups = np.resize(codes, (group_count, len(BYTE_WEIGHTS), codes.shape[1]))
    # distance = popcount(query) + sum((1 - 2 * query) * code)
    packed = np.full((group_count, 8 * codes.shape[1] + 1), BYTE_WEIGHTS.sum(), np.float32)
    packed[:, :-1] = np.einsum("k,gkb->gb", BYTE_WEIGHTS, np.unpackbits(groups, 2))

    def search_block(start: int) -> NDArray[np.uint8]:
        bits = np.unpackbits(queries[start : start + QUERY_BLOCK_SIZE], 1).astype(np.float32)
        factors = np.c_[1 - 2 * bits, bits.sum(1)]
        min_distances = np.full(len(bits), 255, np.uint8)
        for code_start in range(0, group_count, CODE_BLOCK_SIZE):
            code_block = packed[code_start : code_start + CODE_BLOCK_SIZE]
            distances = (factors @ code_block.T).astype(np.int32)
            distances |= UNUSED_BYTE_MASK
            np.minimum(min_distances, distances.view(np.uint8).min(1), out=min_distances)
        return min_distances

    with limit_library_threads():
        starts = range(0, len(queries), QUERY_BLOCK_SIZE)
        blocks = map_in_order(search_block, starts, threads, batch_size=1)
        return np.concatenate([np.empty(0, np.uint8), *blocks])


def count_differing_bits(codes: NDArray[np.uint8], query: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """Return the Hamming distance between each row of `codes` and the broadcast `query`."""
    word_counts = np.bitwise_count(codes.view(np.uint64) ^ query.view(np.uint64))
    return sum(word_counts.T, np.zeros(len(codes), np.uint16))
