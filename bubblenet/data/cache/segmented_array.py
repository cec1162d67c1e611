"""A read-only array whose rows are stored in several memory-mapped files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

MISSING = -1  # The segment index of a row that is not stored. Such a row reads as zeros.


@dataclass(frozen=True, eq=False)
class SegmentedArray:
    """A lazy array whose row `i` is `segments[segment_indices[i]][offsets[i]]`.

    Each row is broadcast to the row shape. Indexing copies the selected rows into an ndarray.
    Indexing with a field name returns another lazy array.
    """

    segments: Sequence[NDArray]
    segment_indices: NDArray[np.int64]
    offsets: NDArray[np.int64]
    row_dtype: np.dtype  # A structured or subarray dtype that describes one row.

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_dtype.shape

    @property
    def dtype(self) -> np.dtype:
        return self.row_dtype.base

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_dtype.itemsize

    def select_rows(self, rows: Sequence[int]) -> "SegmentedArray":
        """Return a lazy array of the rows at the indices `rows`."""
        return replace(self, segment_indices=self.segment_indices[rows], offsets=self.offsets[rows])

    def __len__(self) -> int:
        return len(self.offsets)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            fields = [segment[key] for segment in self.segments]
            return replace(self, segments=fields, row_dtype=self.row_dtype[key])
        rows, *inner_key = key if isinstance(key, tuple) else (key,)
        segment_indices = np.asarray(self.segment_indices[rows])
        offsets = np.asarray(self.offsets[rows])
        result = np.zeros(offsets.shape, self.row_dtype)
        for index in set(segment_indices.ravel().tolist()) - {MISSING}:
            in_segment = segment_indices == index
            result[in_segment] = self.segments[index][offsets[in_segment]]
        return result[(*[slice(None)] * offsets.ndim, *inner_key)]
