"""Check the networks to be fine-tuned, and fit the defaults to their measured speed."""

import math
from functools import cache, partial

import numpy as np

from bubblenet.config.layers import Settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.data.cache.access import load_or_compute, open_cache_root
from bubblenet.data.dataset import TrainValData
from bubblenet.data.imaging.laterality import has_lateral_labels
from bubblenet.data.manifest import Manifest
from bubblenet.digests import compute_file_digest
from bubblenet.experiment.preparation import PreparationContext, check_batch_sizes
from bubblenet.hardware import ScalingConfig
from bubblenet.storage.events import NETWORK_CODE_KEY, WEIGHTS_FILES_KEY
from bubblenet.tasks.classification.backbone_variants import list_backbone_variants
from bubblenet.tasks.classification.cpu_defaults import fit_cpu_defaults
from bubblenet.tasks.classification.gpu_defaults import (
    GpuProfiler,
    build_unfitted_stages,
    count_workers_per_gpu,
    fit_gpu_defaults,
)
from bubblenet.tasks.classification.preparation import ImagePreparer, WeightPaths
from bubblenet.train.gpu_profile import GpuProfile, profile_gpu
from bubblenet.train.models.backbones import resolve_initial_weights
from bubblenet.train.models.custom_network import compute_code_digest
from bubblenet.train.plan import plan_stages
from bubblenet.train.preflight import GpuRunner, check_network, measure_cpu_throughput
from bubblenet.train.workload import get_weights_key

CLASSIFICATION_TRAINER = "bubblenet.tasks.classification.trainer:ClassificationTrainer"
PROBE_SIZE = 96  # The image size at which a CPU's throughput is measured.


class FineTuningPreparer(ImagePreparer):
    job_runner = CLASSIFICATION_TRAINER

    def __init__(self, manifest: Manifest, context: PreparationContext) -> None:
        super().__init__(manifest, context)
        self._get_gpu_profiles = create_gpu_profiler(
            self.validator.resolved,
            len(self.training_labels),
            len(self.classes),
            context.run_on_gpu,
        )

    def fit_stage_defaults(self, resolved: ResolvedConfig) -> Settings:
        return fit_image_defaults(
            resolved,
            len(self.training_labels),
            len(self.classes),
            self.context.scaling_config,
            self._get_gpu_profiles,
        )

    def resolve_weights(self) -> WeightPaths:
        config = self.config
        class_count = len(self.classes)
        check_batch_sizes(config, self.context.scaling_config)
        models = list_backbone_variants(config)
        weight_paths = {}
        for model in models:
            path = resolve_initial_weights(model, open_cache_root(config))
            plans = plan_stages(config.model_copy(update={"model": model}))
            sizes = [size for plan in plans for size in (plan.crop_size, plan.size)]
            check_network(model, class_count, sizes, path)
            weight_paths[get_weights_key(model)] = path
        code_digests = [
            compute_code_digest(model, class_count, config.stages.sizes[0])
            for model in models
            if model.is_custom
        ]
        file_digests = [compute_file_digest(model.weights) for model in models if model.weights]
        self.validator.pin_settings(
            {NETWORK_CODE_KEY: code_digests, WEIGHTS_FILES_KEY: file_digests}
        )
        return weight_paths

    def inspect_images(self, data: TrainValData) -> None:
        self.validator.apply_defaults(partial(self._fit_flip_default, data))

    def count_workers_per_gpu(self, data: TrainValData) -> int | None:
        profiles = self._get_gpu_profiles()
        if not profiles:
            return None
        sizes = set(self.config.stages.sizes)
        cache_bytes = sum(math.prod(data.cache.load_images(size).shape) for size in sizes)
        return count_workers_per_gpu(self.config, len(data.train), cache_bytes, profiles)

    def _fit_flip_default(self, data: TrainValData, resolved: ResolvedConfig) -> Settings:
        """Turn horizontal flips off if the label depends on the side of the image."""
        config = resolved.config
        if resolved.is_set("augment.flip") or "augment.flip" in config.search.space:
            return {}
        size = config.stages.sizes[0]
        rows = np.c_[data.train.rows, data.train.labels, data.train.groups].tolist()
        is_lateral = load_or_compute(
            open_cache_root(config),
            ("depends_on_side", data.cache.directory.name, size, rows),
            lambda _: has_lateral_labels(data.cache.load_images(size), data.train),
        )
        if not is_lateral:
            return {}
        self.context.terminal.print_message(
            "The label depends on the side of the image, so augment.flip is set to false."
        )
        return {"augment.flip": False}


def create_gpu_profiler(
    resolved: ResolvedConfig, image_count: int, class_count: int, run_on_gpu: GpuRunner
) -> GpuProfiler:
    """Return a function that measures each backbone when it is first called."""

    @cache
    def get_profiles() -> list[GpuProfile] | None:
        config = resolved.with_defaults(build_unfitted_stages(resolved, image_count)).config
        variants = [
            config.model_copy(update={"model": model}) for model in list_backbone_variants(config)
        ]
        return run_on_gpu(partial(profile_gpu, variants, class_count))

    return get_profiles


def fit_image_defaults(
    resolved: ResolvedConfig,
    image_count: int,
    class_count: int,
    scaling_config: ScalingConfig,
    get_gpu_profiles: GpuProfiler,
) -> Settings:
    """Return defaults for `stages.sizes` and `stages.epochs` on this hardware."""
    if scaling_config.uses_cuda:
        return fit_gpu_defaults(resolved, image_count, scaling_config, get_gpu_profiles)

    def measure_throughput() -> float | None:
        config = resolved.config
        size = config.stages.sizes[0] if resolved.is_set("stages.sizes") else PROBE_SIZE
        model = list_backbone_variants(config)[0]
        check_network(model, class_count, [size], None)
        config = config.model_copy(update={"model": model})
        return measure_cpu_throughput(config, class_count, size, scaling_config.cpus_per_worker)

    return fit_cpu_defaults(resolved, image_count, scaling_config, measure_throughput)
