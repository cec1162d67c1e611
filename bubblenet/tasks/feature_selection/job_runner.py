"""Run one FeatureStep, as a function of the workload and the job."""

import math
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_selection import f_classif
from threadpoolctl import threadpool_limits

from bubblenet.config.schema import Config
from bubblenet.data.dataset import TrainValData
from bubblenet.search.masks import Mask, create_mask_searcher, search_masks
from bubblenet.search.schedulers import Job
from bubblenet.storage.backend import Storage
from bubblenet.storage.stages import get_checkpoint_name
from bubblenet.tasks.feature_selection.feature_cache import FeatureCache
from bubblenet.tasks.feature_selection.mask_cost import MaskCost
from bubblenet.tasks.feature_selection.sampling import draw_selection_sample
from bubblenet.tasks.feature_selection.settings import Features
from bubblenet.tasks.feature_selection.step import (
    ALL_FEATURES,
    RANDOM_MASK,
    SELECTED_FEATURES,
    FeatureStep,
    decode_mask,
    encode_mask,
)
from bubblenet.train.checkpoints import serialize_checkpoint
from bubblenet.train.distributed import DistributedContext
from bubblenet.train.features.extractor import FeatureMatrix
from bubblenet.train.features.heads import MAX_PRECOMPUTED_KERNEL_ROWS, FeatureHead, get_head_type
from bubblenet.train.features.svm import SvmSettings
from bubblenet.train.job_result import Curves, JobResult
from bubblenet.train.trainer import HeartbeatFn
from bubblenet.train.workload import Workload

MAX_VALIDATION_IMAGES = 1000  # For scoring a mask with `features.scored_on: validation`.
FIT_HEARTBEAT_INTERVAL_S = 1
EXTRACTION_TIMEOUT_MESSAGE = (
    "Feature extraction did not finish within the time limit. Extracted features stay in the cache"
)


class DeadlineExceededError(Exception):
    """Feature extraction has reached the job's deadline."""


def get_svm_settings(config: Config) -> SvmSettings:
    features = config.get_section(Features)
    return SvmSettings(features.kernel, features.c, config.train.balance == "weights")


class FeatureJobRunner:
    """Determines a job's feature mask, fits a head to it, and predicts the validation set.

    It has the interface of a Trainer. A job runs in one process, so `distributed` is unused.
    """

    def __init__(
        self,
        workload: Workload[TrainValData],
        job: Job,
        device: torch.device,
        heartbeat: HeartbeatFn,
        distributed: DistributedContext,
    ) -> None:
        self._start_time = time.time()
        self._workload = workload
        self._job = job
        self._send_heartbeat = heartbeat
        self._config = workload.config
        self._data = workload.data
        self._step = FeatureStep(**job.params)
        self._settings = self._config.get_section(Features)
        self._svm = get_svm_settings(self._config)
        self._sample = draw_selection_sample(
            self._data.train, self._settings.folds, self._config.seed
        )
        self._caches = [FeatureCache(workload, name, device) for name in self._step.networks]
        job_deadline = self._start_time + job.time_limit_seconds
        self._deadline = min(job_deadline, workload.deadline or math.inf)
        self._curves: Curves = {}
        self._completed_fraction = 1.0

    def run(self) -> JobResult:
        """Run the job. The result's `metadata` holds the feature counts, timings and scores."""
        step_type = self._step.step
        try:
            metadata = self._extract_features() if step_type == "extract" else {}
        except DeadlineExceededError:
            return JobResult(self._start_time, time.time(), error=EXTRACTION_TIMEOUT_MESSAGE)
        matrices = [cache.load_or_extract_features(self._send_heartbeat) for cache in self._caches]
        with threadpool_limits(torch.get_num_threads(), "blas"):
            if step_type == "select":
                mask = self._search_mask(matrices[0])
            else:
                mask = np.concatenate(
                    [self._build_mask(index, matrix) for index, matrix in enumerate(matrices)]
                )
            features = np.hstack(matrices)
            fit_start_time = time.time()
            del matrices  # `features` is a copy.
            head = self._fit_head_with_heartbeats(features, mask)
            metadata |= {
                "features": len(mask),
                "kept": int(mask.sum()),
                "seconds": time.time() - fit_start_time,
            }
            if step_type == "join":
                self._save_head(head)
            else:
                metadata |= self._score_mask(features, mask)
            probabilities = head.predict_probabilities(features[self._data.val.rows])
        return JobResult(
            self._start_time,
            time.time(),
            probabilities,
            self._curves,
            self._completed_fraction,
            metadata=metadata,
        )

    def _extract_features(self) -> dict[str, Any]:
        def check_deadline() -> None:
            self._send_heartbeat()
            if time.time() > self._deadline:
                raise DeadlineExceededError

        (cache,) = self._caches
        cache.upload_features(cache.load_or_extract_features(check_deadline))
        images = self._data.cache.load_images(self._config.stages.sizes[0])
        return {"milliseconds": cache.extractor.measure_latency_ms(images)}

    def _search_mask(self, features: FeatureMatrix) -> Mask:
        population = self._settings.population
        mask_cost = self._create_mask_cost(features)
        planned_evaluations = population * self._settings.iterations
        searcher = create_mask_searcher(
            self._step.selection,
            features.shape[1],
            population,
            planned_evaluations,
            self._derive_seed(self._step.networks[0]),
            **self._config.search.options,
        )

        def evaluate_mask(mask: Mask) -> float:
            self._send_heartbeat()
            return mask_cost(mask)

        result = search_masks(searcher, evaluate_mask, self._deadline)
        evaluation_count = len(result.best_costs)
        iteration_ends = [*range(population, evaluation_count, population), evaluation_count]
        self._curves["selection/cost"] = [
            (end, result.best_costs[end - 1]) for end in iteration_ends
        ]
        if not searcher.exhausted:
            self._completed_fraction = evaluation_count / planned_evaluations
        return result.mask

    def _build_mask(self, network_index: int, features: FeatureMatrix) -> Mask:
        """Return a network's full mask, its best mask, or a control mask of the same size."""
        step = self._step
        feature_count = features.shape[1]
        if step.selection == ALL_FEATURES:
            return np.ones(feature_count, bool)
        best_mask = decode_mask(step.masks[network_index], feature_count)
        if step.selection == SELECTED_FEATURES:
            return best_mask
        if step.selection == RANDOM_MASK:
            rng = np.random.default_rng(self._derive_seed(step.networks[network_index]))
            return rng.permutation(best_mask)
        return self._rank_by_anova(features) < best_mask.sum()

    def _rank_by_anova(self, features: FeatureMatrix) -> NDArray[np.int64]:
        """Rank the features by decreasing F-statistic on the training set, constant ones last."""
        train = self._data.train
        with warnings.catch_warnings(action="ignore"):  # scikit-learn warns of constant features.
            f_statistics, _ = f_classif(features[train.rows].astype(float), train.labels)
        is_varying = np.ptp(features[train.rows], axis=0) > 0
        return np.argsort(-np.where(is_varying, f_statistics, -1), kind="stable").argsort()

    def _fit_head_with_heartbeats(self, features: FeatureMatrix, mask: Mask) -> FeatureHead:
        """Fit a large training set in a thread, since libsvm may exceed the heartbeat timeout."""
        if len(self._data.train) <= MAX_PRECOMPUTED_KERNEL_ROWS:
            return self._fit_head(features, mask)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self._fit_head, features, mask)
            while not wait([future], timeout=FIT_HEARTBEAT_INTERVAL_S).done:
                self._send_heartbeat()
        return future.result()

    def _fit_head(self, features: FeatureMatrix, mask: Mask) -> FeatureHead:
        """Fit a head, and calibrate it on out-of-fold margins of the selection sample."""
        sample = self._sample
        head_type = get_head_type(self._step.classifier, self._svm.kernel)
        sample_features = features[sample.rows]
        calibration_folds = []
        for fold in sample.folds:
            fold_head = head_type.fit(sample_features[~fold], sample.labels[~fold], mask, self._svm)
            margins = fold_head.compute_margins(torch.from_numpy(sample_features[fold]))
            calibration_folds.append((margins, sample.labels[fold]))
        train = self._data.train if self._step.step == "join" else sample
        head = head_type.fit(features[train.rows], train.labels, mask, self._svm)
        head.fit_calibration(calibration_folds)
        return head

    def _save_head(self, head: FeatureHead) -> None:
        name = get_checkpoint_name(self._job.trial, self._job.stage)
        Storage(self._workload.checkpoint_directory).write(name, serialize_checkpoint(head))

    def _score_mask(self, features: FeatureMatrix, mask: Mask) -> dict[str, Any]:
        mask_cost = self._create_mask_cost(features)
        error_rate = mask_cost.compute_error_rate(mask)
        return {
            "mask": encode_mask(mask),
            "accuracy": 1 - error_rate,
            "cost": mask_cost.compute_cost(error_rate, mask),
        }

    def _create_mask_cost(self, features: FeatureMatrix) -> MaskCost:
        rows = self._sample.rows
        labels = self._sample.labels
        folds = self._sample.folds
        if self._settings.scored_on == "validation":
            val = self._data.val
            stride = math.ceil(len(val) / MAX_VALIDATION_IMAGES)
            rows = np.r_[rows, val.rows[::stride]]
            labels = np.r_[labels, val.labels[::stride]]
            folds = [np.arange(len(rows)) >= len(self._sample.rows)]
        return MaskCost(features[rows], labels, folds, self._svm, self._settings.size_penalty)

    def _derive_seed(self, network: str) -> int:
        """Derive a seed without the trial number, which depends on the workers' timing."""
        return zlib.crc32(f"{self._config.seed} {network} {self._step.selection}".encode())
