"""Stratified group splitting: give each subset its fraction of every class, with groups intact."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from bubblenet.data.manifest import format_items
from bubblenet.errors import InputError

PERMUTATION_COUNT = 32  # The number of random assignments compared per stratum.


def stratified_group_split(
    groups: Sequence[str], labels: Sequence[str], fractions: Sequence[float], seed: int
) -> list[int]:
    """Assign each image to a subset, balancing both the image and group counts of each class.

    scikit-learn's `StratifiedGroupKFold` balances only image counts, supports only equal folds,
    and may omit a rare class from a fold.

    Args:
        groups: The group of each image. All images of a group go to the same subset.
        labels: The class of each image.
        fractions: The target fraction of each subset, with the training subset last.
        seed: The random seed.

    Returns:
        For each image, an index into `fractions`.

    Raises:
        InputError: If a class has fewer groups than there are subsets.
    """
    label_counts_by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for group, label in zip(groups, labels, strict=True):
        label_counts_by_group[group][label] += 1
    _check_group_counts(label_counts_by_group, len(fractions))
    label_totals = Counter(labels)
    strata = defaultdict(list)
    for group in sorted(label_counts_by_group):
        # A group with several labels is stratified by its rarest label.
        rarest = min(label_counts_by_group[group], key=lambda label: (label_totals[label], label))
        strata[rarest].append(group)
    rng = np.random.default_rng(seed)
    subset_by_group: dict[str, int] = {}
    for label in sorted(strata):
        group_sizes = np.array([label_counts_by_group[group].total() for group in strata[label]])
        subsets = _sample_balanced_assignment(group_sizes, np.array(fractions), rng)
        subset_by_group.update(zip(strata[label], subsets, strict=True))
    _fill_missing_classes(subset_by_group, label_counts_by_group, len(fractions))
    return [subset_by_group[group] for group in groups]


def format_class_counts(counts: Counter[str]) -> str:
    """Format class names with their counts, in ascending order of count."""
    ascending = sorted(counts.items(), key=lambda item: (item[1], item[0]))
    return format_items([f"{label} {count:,}" for label, count in ascending], max_count=10)


def _check_group_counts(label_counts_by_group: dict[str, Counter[str]], subset_count: int) -> None:
    group_counts = Counter(label for labels in label_counts_by_group.values() for label in labels)
    unlabelled_count = group_counts[""]  # Segmentation cases have no label.
    if 0 < unlabelled_count < subset_count:
        raise InputError(
            f"Splitting requires at least {subset_count} patients, got {unlabelled_count}."
        )
    if min(group_counts.values()) < subset_count:
        raise InputError(
            f"Splitting requires at least {subset_count} patients (or distinct images) per class, "
            f"got: {format_class_counts(group_counts)}. Add patients, or remove the small classes."
        )


def _fill_missing_classes(
    subset_by_group: dict[str, int], labels_by_group: dict[str, Counter[str]], subset_count: int
) -> None:
    """Move a group into each subset that lacks a class, if no other subset then lacks one.

    A subset can lack a class whose groups were stratified by other labels.
    """
    group_counts = Counter(
        (label, subset)
        for group, subset in subset_by_group.items()
        for label in labels_by_group[group]
    )
    classes = sorted({label for label, _ in group_counts})
    for missing_label, target in itertools.product(classes, range(subset_count)):
        if group_counts[missing_label, target]:
            continue
        movable_groups = [
            group
            for group, subset in subset_by_group.items()
            if missing_label in labels_by_group[group]
            and all(group_counts[label, subset] > 1 for label in labels_by_group[group])
        ]
        if not movable_groups:
            continue
        group = max(
            movable_groups, key=lambda group: group_counts[missing_label, subset_by_group[group]]
        )
        group_counts.subtract((label, subset_by_group[group]) for label in labels_by_group[group])
        group_counts.update((label, target) for label in labels_by_group[group])
        subset_by_group[group] = target


def _sample_balanced_assignment(
    group_sizes: np.ndarray, fractions: np.ndarray, rng: np.random.Generator
) -> list[int]:
    """Return the random assignment of groups whose image fractions are closest to `fractions`."""

    def compute_max_deviation(assignment: np.ndarray) -> float:
        image_counts = np.bincount(assignment, group_sizes, len(fractions))
        return np.abs(image_counts / group_sizes.sum() - fractions).max()

    subset_indices = _allocate_groups(len(group_sizes), fractions)
    assignments = (rng.permutation(subset_indices) for _ in range(PERMUTATION_COUNT))
    return min(assignments, key=compute_max_deviation).tolist()


def _allocate_groups(group_count: int, fractions: np.ndarray) -> np.ndarray:
    """Return `group_count` subset indices. The last subset (training) has the highest priority."""
    if np.ptp(fractions) == 0:
        return (len(fractions) - 1 - np.arange(group_count)) % len(fractions)
    counts = np.maximum(np.rint(group_count * fractions), 1).astype(int)
    counts[-1] = max(group_count - counts[:-1].sum(), 1)
    while counts.sum() > group_count:
        counts[np.argmax(counts[:-1])] -= 1
    return np.repeat(np.arange(len(fractions)), counts)
