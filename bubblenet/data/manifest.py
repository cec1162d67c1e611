"""The manifest: one `Sample` per image, independent of the input's format and layout."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Literal

from bubblenet.errors import InputError

SplitName = Literal["train", "val", "test", "excluded"]

PatientOrigin = Literal["table", "folders", "pattern", "headers", "volumes", "cases"]
# The content of a table's group column: patient IDs, case IDs, or the groups of a split.csv.
GroupLevel = Literal["patient", "case", "split"]

MAX_IMAGES = 2_000_000
MAX_UNREADABLE_FRACTION = 0.05
NO_PATIENT_PREFIX = "no-patient-"  # The group name prefix of images whose patient is unknown.
CONFLICTING_LABELS_REASON = "duplicate image with conflicting labels"
MISSING_VALUE_MARKERS = ("", "na", "n/a", "nan", "none", "null", "unknown", "?", "-")
SPLIT_ALIASES: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "excluded": "excluded",
}

# Integers as exported by pandas (17.0), a decimal-comma locale (17,0) and R (1e+05).
_INTEGER_WITH_FRACTION = re.compile(r"(-?\d+)(?:\.0*|,00?)")
_SCIENTIFIC_NOTATION = re.compile(r"-?\d(?:\.\d+)?e\+\d\d?")


@dataclass(frozen=True, slots=True)
class ImageSource:
    """The location of an image: a file and, for a multi-slice file, a zero-based slice index."""

    path: Path
    slice: int | None = None

    def __str__(self) -> str:
        return str(self.path) if self.slice is None else f"{self.path}, slice {self.slice}"


@dataclass(frozen=True, slots=True)
class Sample:
    """One image with its label, group and split.

    Attributes:
        path: The image file.
        label: The class name. It is empty for a segmentation case.
        group: The patient, if known. After splitting, the name of the set of images that must
            stay in one split.
        split: The assigned split, or None if it is not assigned yet.
        reason: The exclusion reason, if `split` is "excluded".
        slice: The zero-based slice index in a multi-slice file.
        extras: The (heading, value) pairs of the table's other columns.
        fold: The one-based cross-validation fold.
        identifiers: A "kind:digest" entry for each ID that can recur in another data set. A short
            ID can be recovered from its digest, so these are never written to a report or bundle.
        read_error: The error message, if the sample is excluded because its file is unreadable.
    """

    path: Path
    label: str
    group: str = ""
    split: SplitName | None = None
    reason: str = ""
    slice: int | None = None
    extras: tuple[tuple[str, str], ...] = ()
    fold: int | None = None
    identifiers: tuple[str, ...] = field(default=(), compare=False, repr=False)
    read_error: str = ""

    @property
    def source(self) -> ImageSource:
        return ImageSource(self.path, self.slice)

    def with_group(self, group: str) -> "Sample":
        """Return a copy in `group`, or `self` if it is unchanged: copying every sample is slow."""
        return self if group == self.group else replace(self, group=group)

    def with_exclusion(self, reason: str) -> "Sample":
        return replace(self, split="excluded", reason=reason)

    def with_read_error(self, error: str) -> "Sample":
        """Return a copy that is excluded as unreadable."""
        return replace(self, split="excluded", reason=f"unreadable: {error}", read_error=error)


@dataclass(frozen=True)
class Manifest:
    """The samples of a data set, and how their patients were identified.

    Attributes:
        samples: One sample per image, including excluded images.
        patients_from: The most common source of patient IDs, or None if no patient is known.
        patients_guessed: Whether any patient was inferred from a path or case, not from an ID.
        ignored_ids: Descriptions of the ID sources that were rejected as counters or constants.
    """

    samples: list[Sample]
    patients_from: PatientOrigin | None
    patients_guessed: bool = False
    ignored_ids: tuple[str, ...] = ()


def normalize_samples(samples: list[Sample]) -> list[Sample]:
    """Unify the spellings in each column, and sort so that the input order has no effect."""
    label_spellings = get_canonical_spellings([sample.label for sample in samples])
    group_spellings = get_canonical_spellings([sample.group for sample in samples])
    extra_columns = zip(*(sample.extras for sample in samples), strict=True)
    extra_spellings = [
        get_canonical_spellings([text for _, text in column]) for column in extra_columns
    ]

    def normalize_sample(sample: Sample) -> Sample:
        label = label_spellings[sample.label]
        group = group_spellings[sample.group]
        extras = tuple(
            (heading, spellings[text])
            for (heading, text), spellings in zip(sample.extras, extra_spellings, strict=True)
        )
        if (label, group, extras) == (sample.label, sample.group, sample.extras):
            return sample
        return replace(sample, label=label, group=group, extras=extras)

    return sorted(
        map(normalize_sample, samples),
        key=lambda sample: (str(sample.path), sample.slice or 0, sample.label),
    )


def get_canonical_spellings(texts: Sequence[str]) -> dict[str, str]:
    """Map each text to the most common spelling that has the same `normalize_value`."""
    counts = Counter(texts)
    variants_by_key: dict[str, Counter[str]] = defaultdict(Counter)
    keys = {text: normalize_value(text) for text in sorted(counts)}
    for text, key in keys.items():
        variants_by_key[key][" ".join(text.split())] += counts[text]
    canonical_by_key = {
        key: key if key.isdecimal() and key in variants else max(variants, key=variants.__getitem__)
        for key, variants in variants_by_key.items()
    }
    return {text: canonical_by_key[key] for text, key in keys.items()}


def normalize_value(text: str) -> str:
    """Return the comparison key of a cell: `17.0` equals `17`, but `007` does not equal `7`."""
    key = unicodedata.normalize("NFKC", " ".join(text.split())).casefold()
    if match := _INTEGER_WITH_FRACTION.fullmatch(key):
        return match[1]
    if _SCIENTIFIC_NOTATION.fullmatch(key):
        number = Decimal(key)
        if number == int(number):
            return str(int(number))
    return key


def check_image_count(count: int, source: Path) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{source} exceeds the limit of {MAX_IMAGES:,} images.")


def format_exclusions(samples: list[Sample]) -> str:
    """Describe the three most common exclusion reasons, as sentences to append to a message."""
    reasons = Counter(sample.reason for sample in samples if sample.split == "excluded")
    return "".join(f" {count:,} excluded: {reason}." for reason, count in reasons.most_common(3))


def format_items(items: list[str], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and append the number of omitted items."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix
