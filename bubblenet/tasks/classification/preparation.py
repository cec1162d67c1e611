"""Prepare labelled images for a search: audit, split and preprocess them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bubblenet.config.layers import Settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.data.audit.descriptions import describe_images
from bubblenet.data.audit.overlap import TrainingFingerprints
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.cache.image_cache import ImageCache, build_cache, hash_images
from bubblenet.data.dataset import SealedTestSet, TestSet, TrainValData, seal_test_set
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import NON_SCAN_REASONS
from bubblenet.data.manifest import Manifest, format_items
from bubblenet.data.splits.assignment import apply_predefined_split
from bubblenet.ensembles.prediction_store import PredictionStore
from bubblenet.ensembles.selection import check_ensemble_settings
from bubblenet.experiment.fingerprints import Fingerprint
from bubblenet.experiment.preparation import PreparationContext, PreparedData, Score, Scorer
from bubblenet.experiment.resume import ResumeValidator
from bubblenet.experiment.stored_split import restore_split
from bubblenet.experiment.training_patients import (
    collect_identifiers,
    save_identifiers,
    select_study_identifiers,
)
from bubblenet.gpus import detect_gpus
from bubblenet.hardware import count_usable_cpus
from bubblenet.metrics import scores
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.report.audit.audit_messages import list_data_warnings
from bubblenet.storage.directories import RunDirectory
from bubblenet.tasks.classification.audit import Audit
from bubblenet.tasks.classification.gan_images import generate_images
from bubblenet.tasks.classification.ground_truth import get_ground_truth, select_subgroup_columns
from bubblenet.train.workload import Workload

CPU_GRAD_CAM_TIME_S = 0.1  # Per image at a GPU's image size, on a driver that has no GPU.

WeightPaths = dict[Any, Path | None]  # By `get_weights_key`.


@dataclass(frozen=True, kw_only=True)
class PreparedImages(PreparedData):
    """The preprocessed images of a run.

    Attributes:
        job_runner: The class that runs a job, as `module:Class`.
        generated_images_path: The GAN's images, if any candidate may use them.
        val: The validation set's ground truth.
        subgroups: The table's columns that define subgroups.
        test_groups: The test set's patients and subgroups, with every label set to 0.
        warnings: The warning for each row of the image cache.
        grad_cam_seconds: The time for Grad-CAM on the driver, which workers do not measure.
        measure_workers_per_gpu: Implements `count_workers_per_gpu`.
    """

    test: SealedTestSet[TestSet]
    data: TrainValData
    job_runner: str
    weight_paths: WeightPaths
    generated_images_path: Path | None
    val: LabelledPredictions
    subgroups: list[str]
    training_fingerprints: TrainingFingerprints
    test_groups: LabelledPredictions
    warnings: list[str]
    grad_cam_seconds: float
    measure_workers_per_gpu: Callable[[], int | None]

    def create_workload(self, checkpoint_directory: str | Path) -> Workload:
        return Workload(
            self.config,
            self.data,
            checkpoint_directory,
            self.weight_paths,
            generated_images_path=self.generated_images_path,
            runner=self.job_runner,
        )

    @property
    def scorer(self) -> Scorer:
        return partial(_score_probabilities, self.config.objective, self.data.val.labels)

    @property
    def target_description(self) -> dict[str, str]:
        return {"Classes": format_items(self.data.classes, max_count=10)}

    @property
    def finalization_seconds(self) -> float:
        return self.grad_cam_seconds

    def count_workers_per_gpu(self) -> int | None:
        return self.measure_workers_per_gpu()

    def has_changed_groups(self, run_directory: RunDirectory) -> bool:
        stored_data = run_directory.read_summary()["data"]
        if stored_data["patients_known"] != self.data_summary["patients_known"]:
            return True
        if stored_data["leaky"] != self.data_summary["leaky"]:
            return True
        store = PredictionStore(run_directory.scored)
        return any(
            store.has_split(split) and not _has_same_groups(store.load(split)[0], groups)
            for split, groups in (("val", self.val), ("test", self.test_groups))
        )


class ImagePreparer(ABC):
    """The preparation steps that fine-tuning and feature selection share.

    Attributes:
        job_runner: The class that runs a job, as `module:Class`.
        training_labels: The label of each training image.
    """

    job_runner: str

    def __init__(self, manifest: Manifest, context: PreparationContext) -> None:
        self.context = context
        self.validator = ResumeValidator(context)
        self.audit = self._audit_images(manifest)
        self.training_labels = [s.label for s in self.audit.samples if s.split == "train"]
        self.classes = sorted(set(self.training_labels))

    @property
    def config(self) -> Config:
        return self.validator.resolved.config

    @abstractmethod
    def fit_stage_defaults(self, resolved: ResolvedConfig) -> Settings:
        """Return defaults for the `stages` section."""

    @abstractmethod
    def resolve_weights(self) -> WeightPaths:
        """Check each network, pin its digests in `validator`, and return its weights file."""

    @abstractmethod
    def inspect_images(self, data: TrainValData) -> None:
        """Apply the checks and defaults that need the preprocessed images."""

    def count_workers_per_gpu(self, data: TrainValData) -> int | None:
        return None

    def prepare_images(self) -> PreparedImages:
        audit = self.audit
        context = self.context
        stored_start = self.validator.stored_start
        context.terminal.set_status("Checking the network")
        check_ensemble_settings(self.config.ensemble, self.classes, is_resumed=bool(stored_start))
        subgroups = select_subgroup_columns(audit.samples, self.config.report.subgroups)
        self.validator.apply_defaults(self.fit_stage_defaults)
        weight_paths = self.resolve_weights()
        self.validator.check_data(_list_fingerprints(audit))
        data, test = seal_test_set(audit.samples, self._build_image_cache())
        self.inspect_images(data)

        self.validator.start_run()
        identifiers = collect_identifiers(audit.samples)
        save_identifiers(context.run_directory.path, identifiers)
        audit.write_files(context.run_directory.path)
        for warning in list_data_warnings(audit.findings):
            context.terminal.print_warning(warning)
        generated_images_path = generate_images(
            self.config,
            data,
            stored_start.settings["minutes"] if stored_start else self.config.minutes,
            context.scaling_config,
            context.run_directory.gan_samples,
            context.terminal,
        )
        validation_samples = [audit.samples[row] for row in data.val.rows]
        unlabelled_test_samples = [replace(s, label="") for s in audit.samples if s.split == "test"]
        return PreparedImages(
            config=self.config,
            test=test,
            data_summary=audit.data_summary,
            data=data,
            job_runner=self.job_runner,
            weight_paths=weight_paths,
            generated_images_path=generated_images_path,
            val=get_ground_truth(validation_samples, data.classes, subgroups),
            subgroups=subgroups,
            training_fingerprints=self._build_training_fingerprints(data, identifiers),
            test_groups=get_ground_truth(unlabelled_test_samples, [""], subgroups),
            warnings=audit.warnings,
            grad_cam_seconds=self._estimate_grad_cam_seconds(len(test)),
            measure_workers_per_gpu=partial(self.count_workers_per_gpu, data),
        )

    def _audit_images(self, manifest: Manifest) -> Audit:
        audit = Audit(self.config, manifest, self.context.terminal)
        if self.validator.needs_stored_split(_list_fingerprints(audit)):
            audit = self._audit_stored_split(manifest) or audit
        audit.raise_if_invalid()
        return audit

    def _audit_stored_split(self, manifest: Manifest) -> Audit | None:
        """Return None if the data is not what the run was started on."""
        config = self.config
        samples = [
            replace(sample, split=None, reason="") if sample.reason in NON_SCAN_REASONS else sample
            for sample in manifest.samples
        ]
        samples = [sample for sample in samples if sample.split != "excluded"]
        samples = apply_predefined_split(samples, config.split)
        thread_count = count_usable_cpus()
        decoding = Decoding.from_settings(config.preprocess)
        images = hash_images([sample.source for sample in samples], thread_count, decoding)
        image_stats = describe_images(images, open_cache_root(config), thread_count).stats
        restored_samples = restore_split(
            self.context.run_directory,
            samples,
            [stats.digest for stats in image_stats],
            [sample.label for sample in samples],
        )
        if restored_samples is None:
            return None
        terminal = self.context.terminal
        terminal.print_warning("This run keeps the split that it was started with.")
        return Audit(config, replace(manifest, samples=restored_samples), terminal, keep_split=True)

    def _build_image_cache(self) -> ImageCache:
        image_count = len(self.audit.samples)
        status = f"Preprocessing {image_count:,} images"
        return build_cache(
            self.audit.images,
            self.config.preprocess,
            self.config.stages.sizes,
            open_cache_root(self.config),
            count_usable_cpus(),
            lambda done_count: self.context.terminal.set_status(status, done_count / image_count),
        )

    def _build_training_fingerprints(
        self, data: TrainValData, identifiers: list[str]
    ) -> TrainingFingerprints:
        image_stats = [
            self.audit.profile.image_stats[i] for i in (*data.train.rows, *data.val.rows)
        ]
        fingerprints = TrainingFingerprints.from_hashes(
            (stats.digest for stats in image_stats if not stats.is_blank),
            (stats.sketch for stats in image_stats),
        )
        fingerprints.studies = select_study_identifiers(identifiers)
        fingerprints.appearance = self.audit.appearance_profile
        return fingerprints

    def _estimate_grad_cam_seconds(self, test_image_count: int) -> float:
        uses_cuda = self.context.scaling_config.uses_cuda
        if uses_cuda and self.config.open_test and not detect_gpus().count:
            return CPU_GRAD_CAM_TIME_S * min(self.config.report.grad_cam, test_image_count)
        return 0.0


def _list_fingerprints(audit: Audit) -> list[Fingerprint]:
    return [
        Fingerprint(str(stats.digest), sample.label, str(sample.split), str(sample.source))
        for sample, stats in zip(audit.samples, audit.profile.image_stats, strict=True)
        if sample.split != "excluded"
    ]


def _has_same_groups(first: LabelledPredictions, second: LabelledPredictions) -> bool:
    """Compare the partitions, because renamed groups are numbered differently."""
    pair_count = len(np.unique(np.c_[first.groups, second.groups], axis=0))
    return (
        pair_count == first.groups.max() + 1 == second.groups.max() + 1
        and first.subgroups.keys() == second.subgroups.keys()
        and all(np.array_equal(first.subgroups[k], second.subgroups[k]) for k in first.subgroups)
    )


def _score_probabilities(
    objective: str, labels: scores.Labels, probabilities: scores.Probabilities
) -> Score:
    return Score(
        scores.compute_objective_loss(objective, labels, probabilities),
        scores.compute_log_loss(labels, probabilities),
        scores.compute_accuracy(labels, probabilities),
    )
