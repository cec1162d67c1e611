"""Prepare volumes for a search: validate, split and preprocess the cases."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bubblenet.config.schema import Config
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.dataset import SealedTestSet
from bubblenet.data.manifest import Manifest, Sample
from bubblenet.data.splits.split_file import write_split_file
from bubblenet.data.volumes.case import REGIONS, Case
from bubblenet.data.volumes.threads import map_in_threads
from bubblenet.experiment.preparation import (
    PreparationContext,
    PreparedData,
    Score,
    Scorer,
    check_batch_sizes,
)
from bubblenet.experiment.resume import ResumeValidator
from bubblenet.experiment.split_summary import summarize_split
from bubblenet.experiment.training_patients import collect_identifiers, save_identifiers
from bubblenet.report.terminal import Terminal
from bubblenet.storage.summary import DataSummary
from bubblenet.tasks.segmentation.case_split import list_fingerprints, split_cases
from bubblenet.tasks.segmentation.defaults import fit_volume_defaults
from bubblenet.tasks.segmentation.volume_cache import (
    CaseProfile,
    VolumeCache,
    VolumeDataset,
    cache_case,
    check_cache_space,
    ensure_volume_directory,
)
from bubblenet.train.workload import Workload

SEGMENTATION_TRAINER = "bubblenet.tasks.segmentation.trainer:SegmentationTrainer"
CASE_SCORING_TIME_S = 4.0  # To read a case and compute its surface distances.
MAX_VALIDATION_CASES = 24  # Every stage of every trial segments each of them in full.
DECATHLON_ENHANCING_LABEL = 3


@dataclass(frozen=True)
class PreparedVolumes(PreparedData):
    """The preprocessed cases of a run.

    Attributes:
        enhancing_labels: The mask value of enhancing tumour, by `Case.naming_scheme`.
        training_digests: The digests of the training and validation scans.
        scoring_seconds: The estimated time to score the test set.
    """

    test: SealedTestSet[list[Sample]]
    data: VolumeDataset
    val: list[Sample]
    enhancing_labels: dict[str, int]
    training_digests: list[str]
    scoring_seconds: float

    def create_workload(self, checkpoint_directory: str | Path) -> Workload:
        return Workload(
            self.config, self.data, checkpoint_directory, {}, runner=SEGMENTATION_TRAINER
        )

    @property
    def scorer(self) -> Scorer:
        return _score_dice

    @property
    def target_description(self) -> dict[str, str]:
        return {"Regions": ", ".join(REGIONS)}

    @property
    def finalization_seconds(self) -> float:
        return self.scoring_seconds


def prepare_volumes(manifest: Manifest, context: PreparationContext) -> PreparedVolumes:
    validator = ResumeValidator(context)
    run_directory = context.run_directory
    config = validator.resolved.config
    samples, profiles = split_cases(
        manifest.samples, config, validator, run_directory, context.terminal
    )
    cases = [Case.from_row(sample) for sample in samples]
    train_indices = [index for index, sample in enumerate(samples) if sample.split == "train"]
    val_indices = [index for index, sample in enumerate(samples) if sample.split == "val"]
    val_indices.sort(key=lambda index: profiles[index].scans_digest)  # A reproducible shuffle.
    val_indices = sorted(val_indices[:MAX_VALIDATION_CASES])
    test_samples = [sample for sample in samples if sample.split == "test"]
    scoring_seconds = CASE_SCORING_TIME_S * len(test_samples) if config.open_test else 0.0

    config = validator.apply_defaults(
        partial(
            fit_volume_defaults,
            training_cases=[cases[index] for index in train_indices],
            scaling_config=context.scaling_config,
            reserved_seconds=scoring_seconds,
            run_on_gpu=context.run_on_gpu,
        )
    )
    check_batch_sizes(config, context.scaling_config)
    validator.check_data(list_fingerprints(samples, profiles))
    used_cases = [cases[index] for index in train_indices + val_indices]
    used_profiles = [profiles[index] for index in train_indices + val_indices]
    cache = _fill_cache(config, used_cases, used_profiles, context.terminal)

    validator.start_run()
    save_identifiers(run_directory.path, collect_identifiers(samples))
    write_split_file(run_directory.split, samples)
    return PreparedVolumes(
        config=config,
        test=SealedTestSet(test_samples),
        data_summary=summarize_case_split(config, manifest, samples),
        data=VolumeDataset(
            cache,
            [profiles[index].key for index in train_indices],
            [profiles[index].key for index in val_indices],
        ),
        val=[samples[index] for index in val_indices],
        enhancing_labels=_find_enhancing_labels(used_cases, used_profiles),
        training_digests=sorted(profile.scans_digest for profile in used_profiles),
        scoring_seconds=scoring_seconds,
    )


def summarize_case_split(config: Config, manifest: Manifest, samples: list[Sample]) -> DataSummary:
    summary = summarize_split(config, manifest, samples)
    summary["unit"] = "case"
    summary["patients_known"] = True
    return summary


def _fill_cache(
    config: Config, cases: list[Case], profiles: list[CaseProfile], terminal: Terminal
) -> VolumeCache:
    cache_root = open_cache_root(config)
    sizes = sorted(set(config.stages.sizes))
    check_cache_space(profiles, sizes, cache_root)
    map_in_threads(
        lambda index: cache_case(cases[index], profiles[index].key, sizes, cache_root),
        len(cases),
        partial(terminal.set_status, f"Preprocessing {len(cases):,} cases"),
    )
    return VolumeCache(ensure_volume_directory(cache_root), [profile.key for profile in profiles])


def _find_enhancing_labels(cases: list[Case], profiles: list[CaseProfile]) -> dict[str, int]:
    labels = {c.naming_scheme: DECATHLON_ENHANCING_LABEL for c in cases if c.has_decathlon_labels}
    for case, profile in zip(cases, profiles, strict=True):
        if profile.enhancing_label:
            labels[case.naming_scheme] = profile.enhancing_label
    return labels


def _score_dice(dice: NDArray[np.float64]) -> Score:
    """Score a matrix of Dice by case and region. The secondary metric is the whole tumour's."""
    return Score(1 - float(dice.mean()), None, float(dice[:, 0].mean()))
