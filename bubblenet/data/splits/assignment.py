"""Assign images to train, val and test so that no patient or duplicate is in two splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from bubblenet.config.sections.data import Split
from bubblenet.data.audit.dataset_profile import DatasetProfile, ImageStats
from bubblenet.data.manifest import (
    Sample,
    SplitName,
    format_exclusions,
    format_items,
    normalize_value,
)
from bubblenet.data.splits import leakage_groups
from bubblenet.data.splits.stratification import format_class_counts, stratified_group_split
from bubblenet.errors import InputError, format_suggestion

SPLIT_NAMES: tuple[SplitName, ...] = ("train", "val", "test")


def split_samples(
    samples: Sequence[Sample], profile: DatasetProfile, settings: Split
) -> list[Sample]:
    """Return the samples with their group and split assigned.

    Predefined splits are kept, and any missing split is drawn from the training samples.

    Args:
        samples: The samples, with any predefined splits.
        profile: The duplicates and similar images among `samples`.
        settings: The `split` section of the configuration.

    Raises:
        InputError: If the samples cannot be split as `settings` specifies.
    """
    predefined = apply_predefined_split(samples, settings)
    grouped = leakage_groups.group_duplicates(predefined, profile)
    if settings.by == "patient":
        grouped = leakage_groups.exclude_label_conflicts(grouped, predefined, profile)
        grouped = _exclude_split_overlap(grouped)
        grouped = leakage_groups.group_similar_images(grouped, profile)
    try:
        return _assign_splits(grouped, settings)
    except InputError as error:
        clusters = profile.get_duplicate_clusters()
        if duplicate_count := len(clusters) - len(set(clusters)):
            raise InputError(
                f"{error} {duplicate_count:,} of the images are duplicates, which are grouped "
                "with their originals. Run 'bubblenet audit' to list them."
            ) from None
        raise


def validate_split(samples: Sequence[Sample], settings: Split) -> list[Sample]:
    """Split as if all images were distinct, to raise any InputError before decoding them."""
    return split_by_digests(samples, [str(index) for index in range(len(samples))], settings)


def split_by_digests(
    samples: Sequence[Sample], digests: Sequence[str], settings: Split
) -> list[Sample]:
    """Split the samples, treating only those with equal `digests` as duplicates."""
    profile = DatasetProfile([ImageStats(digest=digest) for digest in digests])
    return split_samples(samples, profile, settings)


def apply_predefined_split(samples: Sequence[Sample], settings: Split) -> list[Sample]:
    """Keep the input's splits, unless `split.hold_out` or `split.folds` overrides them."""
    if settings.hold_out:
        return _hold_out_sites(samples, settings)
    if settings.folds:
        return [
            sample if sample.split == "excluded" else replace(sample, split=None)
            for sample in samples
        ]
    return list(samples)


def _hold_out_sites(samples: Sequence[Sample], settings: Split) -> list[Sample]:
    included = [sample for sample in samples if sample.split != "excluded"]
    column = _find_site_column(included, settings.hold_out_column)

    def get_site(sample: Sample) -> str:
        return dict(sample.extras).get(column, "")

    if images_without_site := [str(sample.source) for sample in included if not get_site(sample)]:
        raise InputError(
            f"split.hold_out requires a {column} for every image, but these have none: "
            f"{format_items(images_without_site, 3)}. Enter the missing values."
        )
    key_by_site = {site: normalize_value(site) for site in dict.fromkeys(map(get_site, included))}
    site_by_key = {key: site for site, key in key_by_site.items()}
    held_out = {normalize_value(site): site for site in settings.hold_out}
    if unknown_keys := held_out.keys() - site_by_key.keys():
        unknown_site = held_out[min(unknown_keys)]
        hint = format_suggestion(unknown_site, sorted(site_by_key.values()))
        raise InputError(f"split.hold_out: no image has the {column} '{unknown_site}'. {hint}")
    return [
        sample
        if sample.split == "excluded"
        else replace(sample, split="test" if key_by_site[get_site(sample)] in held_out else "train")
        for sample in samples
    ]


def _find_site_column(samples: Sequence[Sample], name: str) -> str:
    headings = {heading.casefold(): heading for sample in samples for heading, _ in sample.extras}
    if name.casefold() not in headings:
        hint = format_suggestion(name, headings.values()) if headings else ""
        raise InputError(
            f"split.hold_out requires a table with the column '{name}'. Add it, or set "
            f"split.hold_out_column to another column. {hint}".strip()
        )
    return headings[name.casefold()]


def _exclude_split_overlap(samples: list[Sample]) -> list[Sample]:
    """Keep a group that is in several predefined splits only in test, or otherwise in val."""
    split_by_group: dict[str, SplitName] = {}
    for split in SPLIT_NAMES:
        split_by_group.update({sample.group: split for sample in samples if sample.split == split})
    return [
        sample.with_exclusion(f"its patient or a duplicate is in {split_by_group[sample.group]}")
        if sample.split in SPLIT_NAMES and sample.split != split_by_group[sample.group]
        else sample
        for sample in samples
    ]


def _assign_splits(samples: list[Sample], settings: Split) -> list[Sample]:
    """Assign the folds and the missing splits, modifying the list in place."""
    if settings.folds:
        fold_fractions = [1 / settings.folds] * settings.folds
        test_fold = settings.fold or 1
        for index, subset in _partition_training_samples(samples, fold_fractions, settings).items():
            fold = subset + 1
            fold_split: SplitName = "test" if fold == test_fold else "train"
            samples[index] = replace(samples[index], fold=fold, split=fold_split)
    existing_splits = {sample.split for sample in samples}
    requested: dict[SplitName, float] = {"val": settings.val, "test": settings.test}
    fractions = {split: requested[split] for split in requested if split not in existing_splits}
    if fractions:
        fractions["train"] = 1 - sum(fractions.values())
        splits = list(fractions)
        subsets = _partition_training_samples(samples, list(fractions.values()), settings)
        for index, subset in subsets.items():
            samples[index] = replace(samples[index], split=splits[subset])
    _check_class_coverage(samples)
    return samples


def _partition_training_samples(
    samples: list[Sample], fractions: list[float], settings: Split
) -> dict[int, int]:
    """Map the index of each training or unassigned sample to an index into `fractions`."""
    indices = [index for index, sample in enumerate(samples) if sample.split in (None, "train")]
    if not indices:
        return {}
    groups = [samples[index].group if settings.by == "patient" else str(index) for index in indices]
    labels = [samples[index].label for index in indices]
    subsets = stratified_group_split(groups, labels, fractions, settings.seed)
    return dict(zip(indices, subsets, strict=True))


def _check_class_coverage(samples: list[Sample]) -> None:
    counts = {
        split: Counter(sample.label for sample in samples if sample.split == split)
        for split in SPLIT_NAMES
    }
    train_counts = counts["train"]
    if len(train_counts) < 2 and "" not in train_counts:  # Segmentation cases have no label.
        raise InputError(
            "Training requires two or more classes, but the image counts in the train split are: "
            f"{format_class_counts(train_counts) or 'none'}.{format_exclusions(samples)}"
        )
    for split in ("val", "test"):
        if unseen_classes := sorted(counts[split].keys() - train_counts.keys()):
            raise InputError(
                f"The {split} split has a class with no training image: "
                f"{format_items(unseen_classes)}. The train split has "
                f"{format_class_counts(train_counts)}. Check the labels' spelling and the split."
            )
    if missing_classes := sorted(train_counts.keys() - counts["val"].keys()):
        raise InputError(
            f"No validation image has the class {format_items(missing_classes)}. The val split "
            f"has {format_class_counts(counts['val']) or 'none'}. Change the split."
            f"{format_exclusions(samples)}"
        )
