"""Merge patients, duplicates and similar slices into groups that must stay in one split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bubblenet.data.audit.dataset_profile import DatasetProfile
from bubblenet.data.disjoint_set import DisjointSet
from bubblenet.data.manifest import CONFLICTING_LABELS_REASON, NO_PATIENT_PREFIX, Sample

# Chains of similar images are unbounded. Groups larger than a typical patient would make the test
# set harder than new patients are.
MAX_SIMILAR_GROUP_SIZE = 40
MIN_GROUPS_PER_CLASS = 8  # A small class must keep enough groups to be split.
MIN_BOILERPLATE_PATIENTS = 3
# A larger cluster of near-duplicates is a series of thin slices, not variants of one image.
MAX_IMAGE_VARIANTS = 24


def has_patient(sample: Sample) -> bool:
    return bool(sample.group) and not sample.group.startswith(NO_PATIENT_PREFIX)


def ignore_boilerplate_images(samples: Sequence[Sample], profile: DatasetProfile) -> DatasetProfile:
    """Return `profile` with boilerplate marked as blank, so that it does not count as duplicates.

    Boilerplate is a title card or nearly empty slice that occurs in several patients.
    """
    clusters = profile.get_duplicate_clusters()
    patients_by_cluster = defaultdict(set)
    for sample, stats, cluster in zip(samples, profile.image_stats, clusters, strict=True):
        if stats.is_drawing and has_patient(sample):
            patients_by_cluster[cluster].add(sample.group)
    is_boilerplate = [
        len(patients_by_cluster.get(cluster, ())) >= MIN_BOILERPLATE_PATIENTS
        for cluster in clusters
    ]
    return replace(
        profile,
        image_stats=[
            replace(stats, is_blank=True) if is_boilerplate[index] else stats
            for index, stats in enumerate(profile.image_stats)
        ],
        near_duplicates=[pair for pair in profile.near_duplicates if not is_boilerplate[pair[0]]],
    )


def exclude_label_conflicts(
    samples: Sequence[Sample], ungrouped_samples: Sequence[Sample], profile: DatasetProfile
) -> list[Sample]:
    """Exclude duplicates with different labels, without reading a predefined test split's labels.

    Args:
        samples: The result of `group_duplicates`.
        ungrouped_samples: The same samples with their original patients.
        profile: The duplicates among the samples.
    """
    original_indices = profile.get_original_indices()
    clusters = profile.get_duplicate_clusters()
    indices_by_cluster = defaultdict(list)
    for index, sample in enumerate(ungrouped_samples):
        if sample.split not in ("test", "excluded"):
            indices_by_cluster[clusters[index], sample.split].append(index)
    conflicting_indices = set()
    for indices in indices_by_cluster.values():
        groups = {ungrouped_samples[index].group for index in indices}
        is_one_patient = len(groups) == 1 and has_patient(ungrouped_samples[indices[0]])
        variant_count = len({original_indices[index] for index in indices})
        # Adjacent thin slices are also near-duplicates, and a lesion may start between two of
        # them. Within a series, therefore, only exact duplicates must have the same label.
        is_series = is_one_patient or variant_count > MAX_IMAGE_VARIANTS
        image_keys = {index: original_indices[index] if is_series else None for index in indices}
        labels_by_image = defaultdict(set)
        for index, key in image_keys.items():
            labels_by_image[key].add(ungrouped_samples[index].label)
        conflicting_indices |= {
            index for index, key in image_keys.items() if len(labels_by_image[key]) > 1
        }
    return [
        sample.with_exclusion(CONFLICTING_LABELS_REASON) if index in conflicting_indices else sample
        for index, sample in enumerate(samples)
    ]


def group_duplicates(samples: Sequence[Sample], profile: DatasetProfile) -> list[Sample]:
    """Merge the groups that share an image. An image without a patient starts in a new group."""
    grouped = list(samples)
    for index, (sample, stats) in enumerate(zip(samples, profile.image_stats, strict=True)):
        if not sample.group and sample.split != "excluded":
            suffix = f"blank-{index}" if stats.is_blank else stats.digest[:12]
            grouped[index] = replace(sample, group=NO_PATIENT_PREFIX + suffix)
    groups = DisjointSet(sample.group for sample in grouped)
    first_group_by_cluster: dict[int, str] = {}
    for sample, cluster in zip(grouped, profile.get_duplicate_clusters(), strict=True):
        if sample.split != "excluded":
            groups.merge(sample.group, first_group_by_cluster.setdefault(cluster, sample.group))
    return _rename_groups(grouped, groups)


def group_similar_images(samples: Sequence[Sample], profile: DatasetProfile) -> list[Sample]:
    """Merge groups without a patient within each split, most similar first, up to a size limit."""
    group_by_image: dict[int, str] = {}
    label_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for sample, original_index in zip(samples, profile.get_original_indices(), strict=True):
        if sample.split != "excluded" and not has_patient(sample):
            group_by_image.setdefault(original_index, sample.group)
            # A predefined test split needs groups for its confidence intervals, but its labels
            # must not be read.
            label_counts[sample.group]["" if sample.split == "test" else sample.label] += 1
    splits = {sample.group: sample.split for sample in samples if sample.split != "excluded"}
    label_totals = sum(label_counts.values(), Counter[str]())
    groups = DisjointSet(sample.group for sample in samples)
    for first_image, second_image, _ in profile.similar_pairs:
        if first_image not in group_by_image or second_image not in group_by_image:
            continue
        first = groups[group_by_image[first_image]]
        second = groups[group_by_image[second_image]]
        merged_counts = label_counts[first] + label_counts[second]
        is_within_limits = merged_counts.total() <= MAX_SIMILAR_GROUP_SIZE and all(
            count * MIN_GROUPS_PER_CLASS <= label_totals[label]
            for label, count in merged_counts.items()
        )
        if is_within_limits and splits[first] == splits[second] and groups.merge(first, second):
            label_counts[groups[first]] = merged_counts
    return _rename_groups(samples, groups)


def _rename_groups(samples: Sequence[Sample], groups: DisjointSet[str]) -> list[Sample]:
    """Give each merged group the smallest of its names, preferring patient names."""
    merged_names = {}
    for subset in groups.get_subsets():
        merged_name = min(subset, key=lambda name: (name.startswith(NO_PATIENT_PREFIX), name))
        merged_names.update(dict.fromkeys(subset, merged_name))
    return [sample.with_group(merged_names[sample.group]) for sample in samples]
