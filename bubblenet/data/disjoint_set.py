"""A disjoint-set (union-find) structure that does not import SciPy.

Importing `scipy.cluster.hierarchy.DisjointSet` or `scipy.sparse.csgraph` takes 0.6 to 0.8 s of CPU
time. A cached audit of 18 patients takes 1.6 s and imports no other part of SciPy.
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class DisjointSet(Generic[T]):
    """Partition hashable members into subsets, using quick-find with union by size."""

    def __init__(self, members: Iterable[T]) -> None:
        self._subset_by_member = {member: [member] for member in members}

    def __getitem__(self, member: T) -> T:
        """Return the representative of the subset that contains `member`."""
        return self._subset_by_member[member][0]

    def get_subset_size(self, member: T) -> int:
        return len(self._subset_by_member[member])

    def merge(self, first: T, second: T) -> bool:
        """Merge the subsets of two members. Return False if they were already in one subset."""
        subsets = (self._subset_by_member[first], self._subset_by_member[second])
        smaller, larger = sorted(subsets, key=len)
        if smaller is larger:
            return False
        larger += smaller
        self._subset_by_member.update(dict.fromkeys(smaller, larger))
        return True

    def get_subsets(self) -> list[list[T]]:
        return [subset for member, subset in self._subset_by_member.items() if member == subset[0]]
