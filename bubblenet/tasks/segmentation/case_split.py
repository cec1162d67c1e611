"""Profile and split a run's cases. A run started under earlier rules keeps its stored split."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from bubblenet.config.schema import Config
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.manifest import Sample
from bubblenet.data.splits.assignment import split_by_digests
from bubblenet.data.volumes.case import LABELS_COLUMN, Case
from bubblenet.data.volumes.threads import map_in_threads
from bubblenet.experiment.fingerprints import Fingerprint
from bubblenet.experiment.resume import ResumeValidator
from bubblenet.experiment.stored_split import restore_split
from bubblenet.report.terminal import Terminal
from bubblenet.storage.directories import RunDirectory
from bubblenet.tasks.segmentation.volume_cache import CaseProfile, profile_case

STORED_EXCLUSION_REASON = "left out of the stored split"  # Stored in split.csv and summary.json.


def split_cases(
    samples: list[Sample],
    config: Config,
    validator: ResumeValidator,
    run_directory: RunDirectory,
    terminal: Terminal,
) -> tuple[list[Sample], list[CaseProfile]]:
    """Return the samples with their splits assigned, and the profile of each."""
    is_earlier_format = validator.needs_stored_split([])
    if is_earlier_format and any(Case.from_row(sample).has_decathlon_labels for sample in samples):
        terminal.print_warning(
            "These masks use the Decathlon's labels, but this run reads them as BraTS labels, as "
            "it did when it started. Its tumour core is therefore the wrong region. Train again "
            "with a different --out."
        )
        samples = [_drop_mask_labels(sample) for sample in samples]
    profiles = _profile_cases(samples, open_cache_root(config), terminal)
    scan_digests = [profile.scans_digest for profile in profiles]
    assigned_samples = split_by_digests(samples, scan_digests, config.split)
    if not validator.needs_stored_split(list_fingerprints(assigned_samples, profiles)):
        return assigned_samples, profiles

    mask_digests = [profile.mask_digest for profile in profiles]
    restored_samples = restore_split(run_directory, samples, scan_digests, mask_digests)
    if restored_samples is None:
        return assigned_samples, profiles
    profile_by_path = dict(zip((sample.path for sample in samples), profiles, strict=True))
    restored_samples = [
        sample.with_exclusion(STORED_EXCLUSION_REASON) if sample.split == "excluded" else sample
        for sample in restored_samples
    ]
    return restored_samples, [profile_by_path[sample.path] for sample in restored_samples]


def list_fingerprints(samples: list[Sample], profiles: list[CaseProfile]) -> list[Fingerprint]:
    """Return the fingerprint of each case. The digest of its mask is the label."""
    return [
        Fingerprint(
            profile.scans_digest, profile.mask_digest, str(sample.split), Case.from_row(sample).name
        )
        for sample, profile in zip(samples, profiles, strict=True)
    ]


def _profile_cases(
    samples: list[Sample], cache_root: Path, terminal: Terminal
) -> list[CaseProfile]:
    return map_in_threads(
        lambda index: profile_case(Case.from_row(samples[index]), cache_root),
        len(samples),
        partial(terminal.set_status, f"Checking {len(samples):,} cases"),
    )


def _drop_mask_labels(sample: Sample) -> Sample:
    extras = tuple((column, value) for column, value in sample.extras if column != LABELS_COLUMN)
    return replace(sample, extras=extras)
