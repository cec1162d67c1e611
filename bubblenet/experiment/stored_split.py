"""Restore a run's stored split, when the current rules would split its images differently."""

import csv
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bubblenet.data.manifest import SPLIT_ALIASES, Sample, normalize_value
from bubblenet.experiment.fingerprints import load_fingerprints
from bubblenet.storage.directories import RunDirectory


def restore_split(
    run_directory: RunDirectory,
    samples: Sequence[Sample],
    digests: Sequence[str],
    labels: Sequence[str],
) -> list[Sample] | None:
    """Return the samples that the run was started on, with its order, labels and splits.

    Args:
        run_directory: The run.
        samples: The usable samples as they are read now, with the user's predefined split, if any.
        digests: The digest of each sample's pixels.
        labels: Each sample's label, as a fingerprint stores it.

    Returns:
        None if the user added, removed or relabelled an image, or moved it to another split.
    """
    indices_by_key: dict[tuple[str, str], deque[int]] = defaultdict(deque)
    for index, (digest, label) in enumerate(zip(digests, labels, strict=True)):
        indices_by_key[digest, normalize_value(label)].append(index)

    restored_samples = []
    matched_indices = set()
    for fingerprint in load_fingerprints(run_directory.fingerprints):
        indices = indices_by_key[fingerprint.pixels, normalize_value(fingerprint.label)]
        compatible_splits = (None, "train", fingerprint.split)
        compatible_indices = [i for i in indices if samples[i].split in compatible_splits]
        if not compatible_indices:
            return None
        index = compatible_indices[0]
        # The last index can match again, because the reader now merges a table's repeated rows.
        if len(indices) > 1:
            indices.remove(index)
        matched_indices.add(index)
        sample = replace(samples[index], split=SPLIT_ALIASES[fingerprint.split])
        if sample.label:
            sample = replace(sample, label=fingerprint.label)
        restored_samples.append(sample)

    unmatched_count = len(samples) - len(matched_indices)
    if not restored_samples or unmatched_count > _count_excluded_rows(run_directory.split):
        return None
    return restored_samples


def count_leaking_groups(samples: Sequence[Sample]) -> int:
    """Return the number of groups that are in more than one split."""
    splits_by_group = defaultdict(set)
    for sample in samples:
        if sample.split != "excluded":
            splits_by_group[sample.group].add(sample.split)
    return sum(len(splits) > 1 for splits in splits_by_group.values())


def _count_excluded_rows(split_path: Path) -> int:
    if not split_path.exists():
        return 0
    with split_path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        return sum(row.get("split") == "excluded" for row in csv.DictReader(file))
