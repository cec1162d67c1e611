"""Resolve `train.precision: auto` on a CPU by timing float32 against bfloat16.

Native bfloat16 instructions do not imply a speed-up: that depends on the processor and the network.
"""

import hashlib
import json
from collections.abc import Callable

import torch
from filelock import FileLock

from bubblenet.config.schema import Config
from bubblenet.config.sections.training import Train
from bubblenet.data.cache.access import make_cache_directory, open_cache_root
from bubblenet.data.cache.checksums import is_intact, write_entry
from bubblenet.train.kernels.fusion import supports_onednn
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.plan import plan_stages
from bubblenet.train.random_state import preserve_random_state
from bubblenet.train.train_step import TrainStep, select_compute_dtype

MIN_BFLOAT16_SPEEDUP = 1.15  # A smaller difference may be timing noise.
TIMING_BATCH_SIZE = 16


def resolve_precision(
    config: Config, device: torch.device, network_name: str, measure_step: Callable[[Train], float]
) -> Train:
    """Return `config.train`, with the faster precision if it is `auto` and `device` is a CPU.

    The timings are cached by processor, torch version and `network_name`, so all workers and later
    runs make the same choice. They leave torch's random state unchanged.

    Args:
        config: The trial's settings.
        device: The device that will train the network.
        network_name: Identifies the network in the cache.
        measure_step: Times training with the given settings. Called only on a processor with
            native bfloat16.
    """
    if config.train.precision != "auto" or device.type != "cpu":
        return config.train
    float32 = config.train.model_copy(update={"precision": "float32"})
    bfloat16 = config.train.model_copy(update={"precision": "bfloat16"})
    has_native_bfloat16 = select_compute_dtype("auto", device) == torch.bfloat16
    if not has_native_bfloat16 or not supports_onednn(torch.bfloat16):
        return float32
    cache_directory = make_cache_directory(open_cache_root(config), "precision")
    path = cache_directory / f"{_compute_cache_key(network_name)}.json"
    with FileLock(path.with_suffix(".lock")):
        if not is_intact(path):
            with preserve_random_state():
                timings = {train.precision: measure_step(train) for train in (float32, bfloat16)}
            write_entry(path, json.dumps(timings).encode())
        timings = json.loads(path.read_bytes())
    return bfloat16 if timings["float32"] >= MIN_BFLOAT16_SPEEDUP * timings["bfloat16"] else float32


def resolve_classifier_precision(config: Config, class_count: int, device: torch.device) -> Train:
    """Call `resolve_precision` for `config.model`, timed at the crop size of the middle stage."""
    plans = plan_stages(config)
    plan = plans[len(plans) // 2]

    def measure_step(settings: Train) -> float:
        network = Classifier(config.model, class_count, plan.size, initialize=False).train()
        network.freeze_backbone(plan.trainable_fraction)
        batch_size = min(plan.batch_size, TIMING_BATCH_SIZE)
        images = torch.rand(batch_size, 3, plan.crop_size, plan.crop_size)
        labels = torch.arange(len(images)) % class_count
        return TrainStep(network, settings, 0.0, device).measure_seconds_per_sample(images, labels)

    return resolve_precision(config, device, config.model.backbone, measure_step)


def _compute_cache_key(network_name: str) -> str:
    capabilities = torch.cpu.get_capabilities()
    # Virtual machines report one name for several generations, so the key has the extensions.
    extensions = sorted(name for name, value in capabilities.items() if value is True)
    key_fields = [capabilities.get("cpu_name"), extensions, torch.__version__, network_name]
    return hashlib.sha256(json.dumps(key_fields).encode()).hexdigest()[:32]
