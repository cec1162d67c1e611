"""Check and time a network in the driver, so that errors appear before any worker starts."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from bubblenet.config.schema import Config
from bubblenet.config.sections.training import Model
from bubblenet.errors import InputError
from bubblenet.train.models.backbones import summarize_error
from bubblenet.train.models.classifier import Classifier
from bubblenet.train.plan import StagePlan, plan_stages
from bubblenet.train.precision import resolve_classifier_precision
from bubblenet.train.random_state import preserve_random_state
from bubblenet.train.train_step import TrainStep, limit_threads

PROBE_BATCH_SIZE = 16

T = TypeVar("T")


class GpuRunner(Protocol):
    """Calls `measure` with a worker's GPU. Returns None if that is not possible."""

    def __call__(self, measure: Callable[[torch.device], T]) -> T | None: ...


def measure_in_process(measure: Callable[[torch.device], T]) -> T | None:
    """Call `measure` with this process's GPU, as a `GpuRunner`.

    Errors are suppressed, since the network's trials fail in the same way and report them.
    """
    device = torch.device("cuda")
    try:
        with preserve_random_state(device):
            return measure(device)
    except Exception:
        return None


@preserve_random_state()
def check_network(
    model: Model, class_count: int, sizes: list[int], weights_path: Path | None
) -> None:
    """Raise an InputError unless the network builds and accepts the smallest and largest size."""
    size = min(sizes)
    try:
        network = Classifier(model, class_count, size, weights_path, initialize=False)
        size = max(sizes)
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, size, size))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Backbone '{model.backbone}' does not accept images of {size} px "
            f"({type(error).__name__}: {summarize_error(error)}). It must accept the shape "
            f"(batch, 3, size, size) for each size in {sorted(set(sizes))}. Change stages.sizes, "
            "augment.window or the network."
        ) from None


def measure_cpu_throughput(
    config: Config, class_count: int, size: int, thread_count: int
) -> float | None:
    """Measure a CPU worker's throughput, in `StagePlan.training_cost` times images per second.

    Returns None if a training step fails. The network's trials will report the error.
    """
    plan = StagePlan(
        size=size,
        crop_size=size,
        epochs=1,
        batch_size=PROBE_BATCH_SIZE,
        lr=0,
        trainable_fraction=plan_stages(config)[-1].trainable_fraction,
    )
    try:
        with limit_threads(thread_count):
            seconds = measure_seconds_per_image(config, class_count, plan, torch.device("cpu"))
        return plan.training_cost / seconds
    except Exception:
        return None


def measure_seconds_per_image(
    config: Config, class_count: int, plan: StagePlan, device: torch.device
) -> float:
    """Measure the duration of a training step on random images, divided by the batch size."""
    with preserve_random_state(device):
        network = Classifier(config.model, class_count, plan.size, initialize=False)
        network.to(device).train()
        network.freeze_backbone(plan.trainable_fraction)
        settings = resolve_classifier_precision(config, class_count, device)
        use_cuda_graph = config.train.cuda_graph and not config.model.is_custom
        train_step = TrainStep(
            network, settings, config.train.lr, device, use_cuda_graph=use_cuda_graph
        )
        images = torch.rand(plan.batch_size, 3, plan.crop_size, plan.crop_size, device=device)
        labels = torch.arange(len(images), device=device) % class_count
        return train_step.measure_seconds_per_sample(images, labels)
