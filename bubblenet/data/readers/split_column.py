"""Detect the column that contains a predefined split, despite its heading or invalid cells."""

import re
from collections import Counter
from collections.abc import Iterable

from bubblenet.data.identity.id_columns import normalize_heading
from bubblenet.data.manifest import SPLIT_ALIASES
from bubblenet.data.readers.sheets import Sheet

# A column with split names in a smaller fraction of its rows is treated as free-text notes.
MIN_SPLIT_NAME_FRACTION = 0.05

_SPLIT_HEADING = re.compile(r".*(split|partition).*|(data|sub)?(set|subset)|fold|usage|traintest")
# These values identify a split column, but do not map unambiguously to train, val or test.
_AMBIGUOUS_SPLIT_NAME = re.compile(
    r"(hold|held)out|dev|development|eval|evaluation|tune|tuning|tr|trn|ts|tst"
    r"|(train|training|val|validation|test|testing)(set|data|val|\d)"
)


def find_split_column(sheet: Sheet, candidates: Iterable[int]) -> int | None:
    """Return the index of the split column among `candidates`, or None if there is none.

    A fully valid column with several values ranks first, a partly valid column second, and a
    constant column last. The caller must reject the invalid cells.
    """
    ranks = {}
    for index in candidates:
        value_counts = Counter(cells[index].casefold() for _, cells in sheet.rows)
        if value_counts.keys() <= SPLIT_ALIASES.keys():
            ranks[index] = 0 if len(value_counts) > 1 else 2
        elif _is_split_column(sheet.header[index], value_counts):
            ranks[index] = 1
    return min(ranks, key=ranks.__getitem__, default=None)


def _is_split_column(heading: str, value_counts: Counter[str]) -> bool:
    split_counts: Counter[str] = Counter()
    for value, count in value_counts.items():
        if value in SPLIT_ALIASES:
            split_counts[SPLIT_ALIASES[value]] += count
    del split_counts["excluded"]
    if _SPLIT_HEADING.fullmatch(normalize_heading(heading)):
        return bool(split_counts) or any(
            _AMBIGUOUS_SPLIT_NAME.fullmatch(normalize_heading(value)) for value in value_counts
        )
    if split_counts.total() < MIN_SPLIT_NAME_FRACTION * value_counts.total():
        return False
    # Require "train" or "test", because "valid" alone is more often a quality flag.
    has_majority = 2 * split_counts.total() >= value_counts.total() - value_counts[""]
    return "train" in split_counts or ("test" in split_counts and has_majority)
