"""The audit's summary messages, which the terminal and audit.html share."""

from collections import Counter
from typing import Any

from bubblenet.data.manifest import format_items
from bubblenet.report.formatting import format_count, format_split_size, list_data_notes

QUALITY_METRICS = ("mean", "entropy", "psnr", "ssim", "snr")
MIN_IMBALANCE_RATIO = 3  # The ratio of the largest to the smallest class that triggers a warning.
MAX_LISTED_CLASSES = 10
SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}
UPSTREAM_SPLIT_TITLES = {"val": "training", "test": "training or validation"}


def format_audit_summary(findings: dict[str, Any]) -> list[tuple[str, bool]]:
    """Return `(message, is_warning)` pairs for `findings`, the content of audit.json."""
    split_summary = findings["split"]
    has_split = findings["refusal"] is None
    notes = [_format_dataset_size(findings)]
    if not findings["copies"]:
        notes.append("No duplicates were found.")
    if ignored_ids := split_summary.get("ignored_ids"):
        notes.append(
            f"Not used as IDs, because many patients share one value: {format_items(ignored_ids)}."
        )
    warnings = list_data_warnings(findings)
    if has_split:
        warnings += list_data_notes(split_summary)
    messages = [(note, False) for note in notes] + [(warning, True) for warning in warnings]
    if has_split:
        messages.append((_format_split_summary(split_summary), False))
    return messages


def list_data_warnings(findings: dict[str, Any]) -> list[str]:
    """Return a warning for each problem that the audit found in the input data."""
    warnings = []
    if findings["unreadable"]:
        warnings.append(f"{format_count(len(findings['unreadable']), 'image')} cannot be read.")
    warning_counts = Counter(image["warning"] for image in findings.get("warnings", ()))
    for warning, image_count in sorted(warning_counts.items()):
        warnings.append(
            f"{format_count(image_count, 'image')} kept with the warning '{warning}'; "
            "audit.json lists them."
        )
    if findings["imbalance"] >= MIN_IMBALANCE_RATIO:
        warnings.append(
            f"The largest class has {findings['imbalance']:.1f} times as many images as the "
            "smallest. Compare models by balanced accuracy."
        )
    warnings += _list_duplicate_warnings(findings["copies"])
    untested_classes = [name for name, counts in findings["classes"].items() if not counts["test"]]
    if untested_classes and findings["refusal"] is None:
        warnings.append(
            f"No test image has the class {format_items(untested_classes)}, so it is not evaluated."
        )
    if findings["given_split"] is not None:
        warnings += _list_leakage_warnings(findings["given_split"])
    return warnings


def _format_dataset_size(findings: dict[str, Any]) -> str:
    total_size = format_count(findings["images"], "image")
    if findings["patients"]:
        total_size += f" of {format_count(findings['patients'], 'patient')}"
    class_sizes = [f"{name} {counts['images']:,}" for name, counts in findings["classes"].items()]
    return f"{total_size}: {format_items(class_sizes, max_count=MAX_LISTED_CLASSES)}."


def _format_split_summary(split_summary: dict[str, Any]) -> str:
    split_sizes = ", ".join(
        f"{title} {format_split_size(split_summary, split)}"
        for split, title in SPLIT_TITLES.items()
    )
    message = f"Split sizes: {split_sizes}."
    if split_summary["leaky"]:
        return message
    if split_summary["patients_known"] and not split_summary.get("patients_guessed"):
        return f"{message} No identified patient or duplicate is in more than one split."
    return (
        f"{message} Duplicates are kept in one split; without patient IDs, one patient may be in "
        "several splits."
    )


def _list_duplicate_warnings(pairs: list[dict[str, Any]]) -> list[str]:
    warnings = []
    if pairs:
        exact_count = sum(pair["kind"] == "exact" for pair in pairs)
        near_count = len(pairs) - exact_count
        warnings.append(f"Duplicate images: {exact_count:,} exact and {near_count:,} near.")
    for key, attribute in (("labels_differ", "labels"), ("patients_differ", "patients")):
        if pair_count := sum(pair[key] for pair in pairs):
            warnings.append(f"Duplicate pairs with different {attribute}: {pair_count:,}.")
    return warnings


def _list_leakage_warnings(leaks: dict[str, Any]) -> list[str]:
    warnings = []
    if leaks["patients"]:
        patient_count = format_count(len(leaks["patients"]), "patient")
        warnings.append(f"The input data has {patient_count} in more than one split.")
    for split, upstream_title in UPSTREAM_SPLIT_TITLES.items():
        split_leaks = leaks[split]
        subject = f"Input {SPLIT_TITLES[split]} images"
        image_count = split_leaks["images"]
        if duplicate_count := len(split_leaks["twins"]):
            warnings.append(
                f"{subject} with a duplicate in the {upstream_title} split: "
                f"{duplicate_count:,} of {image_count:,}."
            )
        if similar_count := split_leaks["look_alikes"]:
            warnings.append(
                f"{subject} with a similar slice in the training split, probably from the same "
                f"patient: {similar_count:,} of {image_count:,}. They are kept; set split.folds to "
                "reassign the splits."
            )
    return warnings
