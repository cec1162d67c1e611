"""The sections of audit.json that describe classes, duplicates and leakage."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from bubblenet.data.audit.dataset_profile import DatasetProfile
from bubblenet.data.manifest import Sample
from bubblenet.data.splits.assignment import SPLIT_NAMES
from bubblenet.data.splits.leakage_groups import has_patient

FORMAT_VERSION = 1
# On Figshare, 90% of the similar pairs above this threshold are from one patient.
MIN_SAME_PATIENT_COSINE = 0.8
# For each held-out split, the splits that it must not overlap with.
UPSTREAM_SPLITS = {"val": {"train"}, "test": {"train", "val"}}


def create_image_entry(sample: Sample) -> dict[str, Any]:
    """Return the representation of an image in audit.json."""
    return {
        "path": str(sample.path),
        "slice": sample.slice,
        "label": sample.label,
        "patient": sample.group if has_patient(sample) else None,
        "given_split": sample.split,
    }


def count_by_class(
    input_samples: Sequence[Sample], assigned_samples: Sequence[Sample]
) -> dict[str, dict[str, int]]:
    """Count each class's input images and identified patients, and its images in each split."""
    included_samples = [sample for sample in input_samples if sample.split != "excluded"]
    image_counts = Counter(sample.label for sample in included_samples)
    label_patient_pairs = {
        (sample.label, sample.group) for sample in included_samples if has_patient(sample)
    }
    patient_counts = Counter(label for label, _ in label_patient_pairs)
    split_counts = Counter((sample.label, sample.split) for sample in assigned_samples)
    return {
        label: {"images": image_counts[label], "patients": patient_counts[label]}
        | {split: split_counts[label, split] for split in SPLIT_NAMES}
        for label in sorted(image_counts)
    }


def list_duplicate_pairs(
    samples: Sequence[Sample], profile: DatasetProfile
) -> list[dict[str, Any]]:
    """Return one pair per redundant image, so a cluster of n duplicates has n - 1 pairs."""
    exact_duplicates = [
        (original_index, index, None)
        for index, original_index in enumerate(profile.get_original_indices())
        if original_index != index
    ]
    pairs = []
    for first_index, second_index, agreement in [*exact_duplicates, *profile.near_duplicates]:
        first = samples[first_index]
        second = samples[second_index]
        if agreement is not None and first.path == second.path:
            continue  # Adjacent slices of one volume.
        has_both_patients = has_patient(first) and has_patient(second)
        pairs.append(
            {
                "kind": "exact" if agreement is None else "near",
                "agreement": agreement,
                "images": [create_image_entry(first), create_image_entry(second)],
                "labels_differ": first.label != second.label,
                "patients_differ": has_both_patients and first.group != second.group,
                "splits_differ": first.split != second.split,
            }
        )
    return pairs


def find_input_split_leaks(
    samples: Sequence[Sample], profile: DatasetProfile
) -> dict[str, Any] | None:
    """Return the patients, duplicates and similar slices that cross the user's own splits.

    Returns None if the input has neither a validation nor a test split.
    """
    if not any(sample.split in UPSTREAM_SPLITS for sample in samples):
        return None
    clusters = profile.get_duplicate_clusters()
    splits_by_cluster = defaultdict(set)
    splits_by_patient = defaultdict(set)
    for sample, cluster in zip(samples, clusters, strict=True):
        if sample.split in SPLIT_NAMES:
            splits_by_cluster[cluster].add(sample.split)
            if has_patient(sample):
                splits_by_patient[sample.group].add(sample.split)
    clusters_similar_to_train = set()
    for first, second, cosine in profile.similar_pairs:
        if cosine < MIN_SAME_PATIENT_COSINE:
            continue
        for index, neighbour_index in ((first, second), (second, first)):
            if "train" in splits_by_cluster[clusters[neighbour_index]]:
                clusters_similar_to_train.add(clusters[index])
    leaks: dict[str, Any] = {
        "patients": sorted(
            patient for patient, splits in splits_by_patient.items() if len(splits) > 1
        )
    }
    for split, upstream_splits in UPSTREAM_SPLITS.items():
        split_members = [
            (sample, cluster)
            for sample, cluster in zip(samples, clusters, strict=True)
            if sample.split == split
        ]
        leaks[split] = {
            "images": len(split_members),
            "twins": [
                create_image_entry(sample)
                for sample, cluster in split_members
                if splits_by_cluster[cluster] & upstream_splits
            ],
            "look_alikes": sum(
                cluster in clusters_similar_to_train and not has_patient(sample)
                for sample, cluster in split_members
            ),
        }
    return leaks
