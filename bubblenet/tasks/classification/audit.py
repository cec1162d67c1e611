"""Profile and split a data set. This is the first step of a run, and the `audit` command."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from bubblenet.config.schema import Config
from bubblenet.data.audit import findings
from bubblenet.data.audit.appearance import AppearanceProfile, fit_appearance_profile, list_warnings
from bubblenet.data.audit.dataset_profile import ImageStats, profile_dataset
from bubblenet.data.audit.descriptions import describe_images
from bubblenet.data.audit.shortcuts import measure_shortcuts
from bubblenet.data.cache.access import load_or_compute, open_cache_root
from bubblenet.data.cache.image_cache import hash_images
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.manifest import MAX_UNREADABLE_FRACTION, Manifest, Sample, format_items
from bubblenet.data.splits.assignment import apply_predefined_split, split_samples
from bubblenet.data.splits.leakage_groups import (
    group_duplicates,
    group_similar_images,
    has_patient,
    ignore_boilerplate_images,
)
from bubblenet.data.splits.split_file import write_split_file
from bubblenet.errors import InputError
from bubblenet.experiment.split_summary import summarize_split
from bubblenet.files import write_text
from bubblenet.hardware import count_usable_cpus
from bubblenet.ownership import remove_output
from bubblenet.report.audit import audit_messages
from bubblenet.report.audit.page import write_audit_page
from bubblenet.report.audit.thumbnails import create_preprocessing_samples
from bubblenet.report.terminal import Terminal
from bubblenet.storage.directories import SPLIT_FILE_NAME
from bubblenet.storage.summary import DataSummary, Shortcut

FINDINGS_FILE_NAME = "audit.json"
PAGE_FILE_NAME = "audit.html"
BLANK_SLICE_REASON = "an empty slice"  # Stored in split.csv and summary.json.


class Audit:
    """The profile, split and findings of a data set.

    Data that cannot be split raises no error until `raise_if_invalid` is called, so that the
    findings, which may explain the error, can be written first.

    Args:
        config: The run's configuration.
        manifest: The samples, as the reader listed them.
        terminal: Receives status updates.
        keep_split: Keep each sample in the manifest's split, even if that leaks patients.

    Attributes:
        samples: The samples that the reader did not exclude, with their groups and splits.
        images: The hashed images, in the order of `samples`.
        profile: The statistics and duplicates of those images.
    """

    def __init__(
        self,
        config: Config,
        manifest: Manifest,
        terminal: Terminal,
        keep_split: bool = False,
    ) -> None:
        self._config = config
        self._manifest = manifest
        self._cache_root = open_cache_root(config)
        samples = [sample for sample in manifest.samples if sample.split != "excluded"]
        if not keep_split:
            samples = apply_predefined_split(samples, config.split)

        terminal.set_status(f"Reading {len(samples):,} images")
        thread_count = count_usable_cpus()
        decoding = Decoding.from_settings(config.preprocess)
        self.images = hash_images([sample.source for sample in samples], thread_count, decoding)
        profile = profile_dataset(
            self.images,
            self._cache_root,
            thread_count,
            terminal.set_status,
            include_similar_pairs=not all(map(has_patient, samples)),
        )
        self.profile = ignore_boilerplate_images(samples, profile)

        terminal.set_status("Splitting")
        self._input_samples = list(map(exclude_if_unusable, samples, profile.image_stats))
        self.samples = self._input_samples
        self._error_message: str | None = None
        try:
            self._check_unreadable_fraction()
            self.samples = self._assign_groups_and_splits(keep_split)
        except InputError as error:
            self._error_message = str(error)

    def raise_if_invalid(self) -> None:
        """Raise InputError if too many images are unreadable, or the data cannot be split."""
        if self._error_message is not None:
            raise InputError(self._error_message)

    @cached_property
    def all_rows(self) -> list[Sample]:
        """`samples` and the samples that the reader excluded, in the manifest's order."""
        audited_samples = iter(self.samples)
        return [
            sample if sample.split == "excluded" else next(audited_samples)
            for sample in self._manifest.samples
        ]

    @cached_property
    def data_summary(self) -> DataSummary:
        """The `data` entry of a run's summary. It reveals no test label."""
        summary = summarize_split(self._config, self._manifest, self.all_rows)
        summary["copies"] = len(self.samples) - len(set(self.profile.get_duplicate_clusters()))
        summary["patients_known"] = all(
            has_patient(sample) for sample in self._input_samples if sample.split != "excluded"
        )
        if self._error_message is None:
            # The images that shortcuts are measured on must not depend on the test labels.
            indices = [
                i for i, sample in enumerate(self.samples) if sample.split in ("train", "val")
            ]
            shortcuts = measure_shortcuts(
                [self.samples[index] for index in indices],
                [self.profile.image_stats[index] for index in indices],
            )
            summary["shortcuts"] = cast(list[Shortcut], shortcuts)
        return summary

    @property
    def appearance_profile(self) -> AppearanceProfile | None:
        """The appearance profile of the training and validation images."""
        profile = self._appearance["profile"]
        return profile and AppearanceProfile.model_validate(profile)

    @cached_property
    def warnings(self) -> list[str]:
        """The warning for each of `samples` if its image is blank or an outlier, otherwise ""."""
        warnings = [""] * len(self.samples)
        for index, warning in self._appearance["warnings"]:
            warnings[index] = warning
        return warnings

    @cached_property
    def findings(self) -> dict[str, Any]:
        """The content of audit.json."""
        samples = self._input_samples
        counts_by_class = findings.count_by_class(samples, self.samples)
        class_sizes = [counts["images"] for counts in counts_by_class.values()]
        patients = {s.group for s in samples if s.split != "excluded" and has_patient(s)}
        return {
            "format": findings.FORMAT_VERSION,
            "refusal": self._error_message,
            "images": sum(class_sizes),
            "patients": len(patients),
            "classes": counts_by_class,
            "imbalance": round(max(class_sizes, default=1) / min(class_sizes, default=1), 2),
            "unreadable": [
                findings.create_image_entry(sample) | {"problem": sample.read_error}
                for sample in self.all_rows
                if sample.read_error
            ],
            "warnings": [
                findings.create_image_entry(sample) | {"warning": warning}
                for sample, warning in zip(self.samples, self.warnings, strict=True)
                if warning
            ],
            "copies": findings.list_duplicate_pairs(samples, self.profile),
            "given_split": findings.find_input_split_leaks(samples, self.profile),
            "split": self.data_summary,
            "preprocessing": _average_quality_metrics(self._preprocessing_samples),
        }

    def write_files(self, output_directory: Path) -> None:
        """Write audit.json, audit.html and, if the data could be split, split.csv."""
        findings_json = json.dumps(self.findings, indent=1, allow_nan=False)
        write_text(output_directory / FINDINGS_FILE_NAME, findings_json + "\n")
        split_path = output_directory / SPLIT_FILE_NAME
        if self._error_message is None:
            write_split_file(split_path, self.all_rows)
        else:
            remove_output(split_path)  # An earlier audit's file would be stale.
        write_audit_page(
            output_directory / PAGE_FILE_NAME,
            self.findings,
            self._preprocessing_samples,
            self.images,
            self._cache_root,
        )

    @cached_property
    def _appearance(self) -> dict[str, Any]:
        """The serialised appearance profile, and the (index, warning) pairs."""
        included_indices = [
            i for i, sample in enumerate(self.samples) if sample.split != "excluded"
        ]
        fit_indices = [index for index in included_indices if self.samples[index].split != "test"]
        groups = [self.samples[index].group or str(index) for index in fit_indices]

        def compute_appearance(_: Path) -> dict[str, Any]:
            descriptions = describe_images(self.images, self._cache_root, count_usable_cpus())
            features = descriptions.fingerprints["appearance"]
            profile = fit_appearance_profile(features[fit_indices], groups)
            warnings = list_warnings(features[included_indices], profile)
            indexed_warnings = zip(included_indices, warnings, strict=True)
            return {
                "profile": profile and profile.model_dump(),
                "warnings": [(index, warning) for index, warning in indexed_warnings if warning],
            }

        cache_key = ("appearance", self.images.key, included_indices, fit_indices, groups)
        return load_or_compute(self._cache_root, cache_key, compute_appearance)

    @cached_property
    def _preprocessing_samples(self) -> list[dict[str, Any]]:
        training_samples = [sample for sample in self.samples if sample.split in (None, "train")]
        return create_preprocessing_samples(
            training_samples, self._config.preprocess, self.images, self._cache_root
        )

    def _assign_groups_and_splits(self, keep_split: bool) -> list[Sample]:
        if keep_split:
            samples = group_duplicates(self._input_samples, self.profile)
            return group_similar_images(samples, self.profile)
        return split_samples(self._input_samples, self.profile, self._config.split)

    def _check_unreadable_fraction(self) -> None:
        read_errors = [
            f"{sample.source} ({stats.read_error})"
            for sample, stats in zip(self._input_samples, self.profile.image_stats, strict=True)
            if stats.read_error and not stats.is_non_scan
        ]
        image_count = len(self._input_samples)
        if len(read_errors) > max(1, MAX_UNREADABLE_FRACTION * image_count):
            raise InputError(
                f"{len(read_errors):,} of {image_count:,} images cannot be read: "
                f"{format_items(read_errors, max_count=3)}. Repair or remove them. "
                "'bubblenet audit' lists all of them."
            )


def exclude_if_unusable(sample: Sample, stats: ImageStats) -> Sample:
    """Return `sample`, excluded if it is not a scan, is unreadable or is a blank slice."""
    if stats.read_error and stats.is_non_scan:
        return sample.with_exclusion(stats.read_error)
    if stats.read_error:
        return sample.with_read_error(stats.read_error)
    if stats.is_blank and sample.slice is not None:
        return sample.with_exclusion(BLANK_SLICE_REASON)
    return sample


def _average_quality_metrics(preprocessing_samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each preprocessing step's name and its mean quality metrics over the samples."""
    entries = []
    for step_results in zip(*(sample["steps"] for sample in preprocessing_samples), strict=True):
        entry = {"step": step_results[0]["name"]}
        for metric in audit_messages.QUALITY_METRICS:
            entry[metric] = _compute_rounded_mean([result[metric] for result in step_results])
        entries.append(entry)
    return entries


def _compute_rounded_mean(values: list[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return round(sum(defined_values) / len(defined_values), 3) if defined_values else None
