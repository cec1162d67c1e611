"""Summarise a split for any task, without revealing a test label."""

from collections import Counter
from collections.abc import Sequence

from bubblenet.config.schema import Config
from bubblenet.data.manifest import Manifest, Sample
from bubblenet.data.splits.leakage_groups import has_patient
from bubblenet.experiment.stored_split import count_leaking_groups
from bubblenet.storage.summary import DataSummary, SplitSize


def summarize_split(config: Config, manifest: Manifest, samples: Sequence[Sample]) -> DataSummary:
    """Return the `data` entry of a summary. `samples` are those of `manifest`, after splitting."""
    settings = config.split
    has_predefined_split = any(sample.split in ("val", "test") for sample in manifest.samples)
    summary: DataSummary = {
        "train": measure_split(samples, "train"),
        "val": measure_split(samples, "val"),
        "test": measure_split(samples, "test"),
        "excluded": count_exclusions(samples),
        "patients_known": all(has_patient(s) for s in manifest.samples if s.split != "excluded"),
        "patients_from": manifest.patients_from,
        "patients_guessed": manifest.patients_guessed,
        "ignored_ids": list(manifest.ignored_ids),
        "synthetic": config.data.path is None,
        "leaky": settings.by == "slice",
        "fold": [settings.fold or 1, settings.folds] if settings.folds else None,
        "held_out": {settings.hold_out_column: settings.hold_out} if settings.hold_out else None,
        "given_split_replaced": has_predefined_split and bool(settings.folds or settings.hold_out),
        "shortcuts": [],
    }
    if not summary["leaky"] and (group_count := count_leaking_groups(samples)):
        summary["leaky"] = True
        summary["leaking_groups"] = group_count
    return summary


def measure_split(samples: Sequence[Sample], split: str) -> SplitSize:
    groups = [sample.group for sample in samples if sample.split == split]
    return {"images": len(groups), "groups": len(set(groups))}


def count_exclusions(samples: Sequence[Sample]) -> dict[str, int]:
    return dict(Counter(sample.reason for sample in samples if sample.split == "excluded"))


def keep_test_split(summary: DataSummary) -> DataSummary:
    """Return a copy of `summary` for a result that has no training or validation split."""
    summary = summary.copy()
    del summary["train"]
    del summary["val"]
    return summary
