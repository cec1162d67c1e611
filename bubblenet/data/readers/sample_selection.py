"""Merge repeated samples and subsample the slices of volumes."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from bubblenet.data.manifest import CONFLICTING_LABELS_REASON, Sample
from bubblenet.errors import InputError


def merge_repeated_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Merge the samples of one image, as in a table with one row per bounding box or finding.

    Samples in different splits are not merged, so that the audit reports the leakage.
    """
    samples_by_image: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_image[sample.path, sample.slice, sample.group, sample.split].append(sample)
    return [
        repeats[0] if len(repeats) == 1 else _merge_samples(repeats)
        for repeats in samples_by_image.values()
    ]


def _merge_samples(samples: list[Sample]) -> Sample:
    first = min(samples, key=lambda sample: (sample.label, sample.extras))
    identifiers = sorted({identifier for sample in samples for identifier in sample.identifiers})
    merged = replace(first, identifiers=tuple(identifiers))
    if first.split != "excluded" and any(sample.label != first.label for sample in samples):
        return merged.with_exclusion(CONFLICTING_LABELS_REASON)
    return merged


def subsample_slices(samples: Sequence[Sample], step: int) -> list[Sample]:
    """Keep the slices with `index % step == step // 2`, and at least one per volume and label."""
    if step == 1:
        return list(samples)
    indices_by_volume: dict[tuple[Path, str], list[int]] = defaultdict(list)
    for sample in samples:
        if sample.slice is not None and sample.split != "excluded":
            indices_by_volume[sample.path, sample.label].append(sample.slice)
    if not indices_by_volume:
        raise InputError(
            f"data.slice_step is {step}, but the data contains no multi-slice volume. "
            "Remove the setting."
        )
    selected_indices = {
        key: {index for index in indices if index % step == step // 2}
        or {indices[len(indices) // 2]}
        for key, indices in indices_by_volume.items()
    }
    return [
        sample
        for sample in samples
        if sample.slice is None
        or sample.split == "excluded"
        or sample.slice in selected_indices[sample.path, sample.label]
    ]
