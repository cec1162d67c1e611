"""Detect and describe changes to a run's data between its start and a resume."""

import csv
import hashlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from bubblenet.files import unescape_cell, write_table
from bubblenet.report.formatting import format_count


class Fingerprint(NamedTuple):
    """The identity of one sample. The field names are stored as CSV columns.

    Attributes:
        pixels: The digest of the pixels.
        label: The class name, or the digest of the mask.
        split: The name of the split.
        image: The sample's name, for messages. It is not compared, because the data may move.
    """

    pixels: str
    label: str
    split: str
    image: str


def compute_data_digest(fingerprints: list[Fingerprint]) -> str:
    """Return a digest of the pixels, labels and splits, in order."""
    compared_fields = [(entry.pixels, entry.label, entry.split) for entry in fingerprints]
    return hashlib.sha256(repr(compared_fields).encode()).hexdigest()


def save_fingerprints(path: Path, fingerprints: list[Fingerprint]) -> None:
    write_table(path, Fingerprint._fields, fingerprints)


def load_fingerprints(path: Path) -> list[Fingerprint]:
    """Return the saved fingerprints, or an empty list if the file is missing or corrupt."""
    try:
        with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
            return [Fingerprint(*map(unescape_cell, row)) for row in csv.reader(file)][1:]
    except (OSError, TypeError, csv.Error):
        return []


def describe_difference(path: Path, current: list[Fingerprint]) -> str:
    """Describe how `current` differs from the fingerprints that are saved in `path`."""
    stored = load_fingerprints(path)
    if not stored:
        return "the images, their labels or their split differ"
    # A changed image or label also changes the split, so the first difference is the cause.
    comparisons = [
        ("added or modified", current, stored, 1),
        ("removed", stored, current, 1),
        ("relabelled", current, stored, 2),
        ("moved to another split", current, stored, 3),
    ]
    for change, fingerprints, reference, field_count in comparisons:
        if unmatched := _find_unmatched(fingerprints, reference, field_count):
            return f"{format_count(len(unmatched), 'image')} {change}, such as {unmatched[0].image}"
    return "the same images in a different order"


def _find_unmatched(
    fingerprints: list[Fingerprint], reference: list[Fingerprint], field_count: int
) -> list[Fingerprint]:
    """Return the multiset difference, comparing only the first `field_count` fields."""
    remaining_counts = Counter(fingerprint[:field_count] for fingerprint in reference)
    unmatched = []
    for fingerprint in fingerprints:
        key = fingerprint[:field_count]
        remaining_counts[key] -= 1
        if remaining_counts[key] < 0:
            unmatched.append(fingerprint)
    return unmatched
