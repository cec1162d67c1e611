"""Exclude from a cohort the images, and the patients, that a model was trained or tuned on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bubblenet.config.schema import Config
from bubblenet.data.audit.appearance import list_warnings
from bubblenet.data.audit.dataset_profile import DatasetProfile, profile_dataset
from bubblenet.data.audit.descriptions import ImageDescriptions, describe_images
from bubblenet.data.audit.overlap import SKETCH_BATCH_SIZE, TrainingFingerprints, compute_sketches
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.cache.image_cache import hash_images
from bubblenet.data.cache.spool import ImageSpool
from bubblenet.data.manifest import Manifest, Sample
from bubblenet.data.parallel import limit_library_threads, map_in_order
from bubblenet.data.splits import leakage_groups
from bubblenet.ensembles.bundle import Bundle
from bubblenet.experiment.training_patients import SAME_ID_REASON, load_identifiers, match_patients
from bubblenet.hardware import count_usable_cpus
from bubblenet.report.terminal import Terminal
from bubblenet.tasks.classification.audit import exclude_if_unusable

# The exclusion reasons are stored in cohort.csv and summary.json, and hashed into the inputs key.
SEEN_IMAGE_REASON = "the model was trained or tuned on it, or on a copy"
SEEN_GROUP_REASON = "of the same patient as, or a copy of, an image that the model has seen"


@dataclass(frozen=True)
class FilteredCohort:
    """A cohort without the samples that overlap with the training data.

    Attributes:
        samples: Every sample of the manifest, either in the `test` split or excluded.
        digests: The pixel digests of the `test` samples.
        warnings: The appearance warning of each `test` sample.
        coincident_id_count: The number of IDs that denote other patients in the training data.
    """

    samples: list[Sample]
    digests: set[str]
    warnings: list[str]
    coincident_id_count: int

    @property
    def test_samples(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.split == "test"]


def filter_cohort(
    manifest: Manifest,
    bundles: Sequence[Bundle],
    class_by_label: Mapping[str, str],
    config: Config,
    spool: ImageSpool,
    terminal: Terminal,
) -> FilteredCohort:
    """Exclude samples that are unusable, overlap with training data or have an unknown class.

    `class_by_label` maps the cohort's labels to the models' classes. Decoded images are written
    to `spool`.
    """
    training_fingerprints = [bundle.load_training_fingerprints() for bundle in bundles]
    samples = [replace(s, split="test") for s in manifest.samples if s.split != "excluded"]
    samples, profile, descriptions_by_decoding = _profile_cohort(
        samples, bundles, open_cache_root(config), spool, terminal
    )

    terminal.set_status("Searching for the model's training images")
    is_blank = [stats.is_blank for stats in profile.image_stats]
    matches_by_decoding = [
        _match_training_images(training_fingerprints, descriptions, is_blank)
        for descriptions in descriptions_by_decoding
    ]
    is_seen = np.any(matches_by_decoding, axis=0).tolist()
    training_identifiers = _list_training_identifiers(bundles, training_fingerprints)
    has_training_id, coincident_id_count = match_patients(
        samples, training_identifiers, config.data.same_patient_ids, is_seen
    )
    samples = _apply_exclusions(samples, is_seen, has_training_id, class_by_label)
    samples = leakage_groups.group_similar_images(samples, profile)

    test_indices = [index for index, sample in enumerate(samples) if sample.split == "test"]
    appearance_features = descriptions_by_decoding[0].fingerprints["appearance"][test_indices]
    filtered_samples = iter(samples)
    return FilteredCohort(
        samples=[s if s.split == "excluded" else next(filtered_samples) for s in manifest.samples],
        digests={profile.image_stats[index].digest for index in test_indices},
        warnings=list_warnings(appearance_features, training_fingerprints[0].appearance),
        coincident_id_count=coincident_id_count,
    )


def _profile_cohort(
    samples: list[Sample],
    bundles: Sequence[Bundle],
    cache_root: Path,
    spool: ImageSpool,
    terminal: Terminal,
) -> tuple[list[Sample], DatasetProfile, list[ImageDescriptions]]:
    """Return the samples with duplicates grouped, their profile and their descriptions."""
    thread_count = count_usable_cpus()
    # A bundle's hashes depend on its decoding, so describe the images once for each decoding.
    decodings = list(dict.fromkeys(chain.from_iterable(bundle.decodings for bundle in bundles)))
    images = hash_images([sample.source for sample in samples], thread_count, decodings[0])
    descriptions_by_decoding = [
        describe_images(
            images.with_decoding(decoding), cache_root, thread_count, terminal.set_status, spool
        )
        for decoding in decodings
    ]
    for descriptions in descriptions_by_decoding:
        samples = list(map(exclude_if_unusable, samples, descriptions.stats))
    profile = profile_dataset(
        images,
        cache_root,
        thread_count,
        terminal.set_status,
        include_similar_pairs=not all(map(leakage_groups.has_patient, samples)),
        descriptions=descriptions_by_decoding[0],
    )
    profile = leakage_groups.ignore_boilerplate_images(samples, profile)
    return leakage_groups.group_duplicates(samples, profile), profile, descriptions_by_decoding


def _match_training_images(
    training_fingerprints: list[TrainingFingerprints],
    descriptions: ImageDescriptions,
    is_blank: list[bool],
) -> NDArray[np.bool_]:
    """Return whether each image is a duplicate of a training image of any model."""
    thread_count = count_usable_cpus()
    digests = [
        "" if is_blank_image else stats.digest
        for stats, is_blank_image in zip(descriptions.stats, is_blank, strict=True)
    ]
    thumbnails = descriptions.fingerprints["thumbnail"]

    def compute_batch_sketches(start: int) -> list[str]:
        return compute_sketches(thumbnails[start : start + SKETCH_BATCH_SIZE], all_views=True)

    starts = range(0, len(thumbnails), SKETCH_BATCH_SIZE)
    with limit_library_threads():
        batches = map_in_order(compute_batch_sketches, starts, thread_count, 1)
        sketches = list(chain.from_iterable(batches))
    matches_by_model = [
        fingerprints.match_images(digests, sketches, thread_count)
        for fingerprints in training_fingerprints
    ]
    return np.any(matches_by_model, axis=0)


def _list_training_identifiers(
    bundles: Sequence[Bundle], training_fingerprints: list[TrainingFingerprints]
) -> list[str]:
    identifiers = []
    for bundle, fingerprints in zip(bundles, training_fingerprints, strict=True):
        identifiers += load_identifiers(bundle.directory.parent)
        identifiers += fingerprints.studies
    return identifiers


def _apply_exclusions(
    samples: list[Sample],
    is_seen: list[bool],
    has_training_id: list[bool],
    class_by_label: Mapping[str, str],
) -> list[Sample]:
    """Exclude each group that has a training image or ID, and samples of unknown classes."""
    reason_by_group = {
        sample.group: SAME_ID_REASON for sample in compress(samples, has_training_id)
    }
    reason_by_group |= {sample.group: SEEN_GROUP_REASON for sample in compress(samples, is_seen)}

    def filter_sample(sample: Sample, is_seen_image: bool) -> Sample:
        if sample.split == "excluded":
            return sample
        if is_seen_image:
            return sample.with_exclusion(SEEN_IMAGE_REASON)
        if sample.group in reason_by_group:
            return sample.with_exclusion(reason_by_group[sample.group])
        if sample.label not in class_by_label:
            return sample.with_exclusion(f"the model has no class '{sample.label}'")
        return sample

    return list(map(filter_sample, samples, is_seen))
