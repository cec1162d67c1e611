"""Derive each stage's hyperparameters from a trial's settings. This imports no torch."""

from dataclasses import dataclass
from typing import TypeVar

from bubblenet.config.schema import Config

T = TypeVar("T")

# Equation numbers refer to the DCWOA and Xception paper in docs/papers.md.
# Beta by image size, from equation (12).
PAPER_BETA_BY_SIZE = {100: 1.0, 128: 1.05, 244: 1.1, 256: 1.15, 299: 1.2}
MIN_BATCH_SIZE = 24  # BatchNorm statistics are noisy in smaller batches.
# The size-independent cost of an image, from the optimizer and the per-layer overhead.
FIXED_COST_PIXELS = 40**2
FIRST_TRAINABLE_FRACTION = 0.4
LAST_TRAINABLE_FRACTION = 0.55
DEFAULT_CROP_FRACTION = 0.75
CROP_SIZE_MULTIPLE = 8  # Strided layers waste computation on other sizes.


@dataclass(frozen=True)
class StagePlan:
    """The hyperparameters of one stage.

    Attributes:
        size: The side length of the images.
        crop_size: The side length of the training crops.
        epochs: The number of epochs, which may be fractional.
        batch_size: The number of samples in a training step.
        lr: The learning rate.
        trainable_fraction: The fraction of the backbone's blocks that train, from its output.
        flip_tta: Whether predictions use horizontal flips as test-time augmentation.
    """

    size: int
    crop_size: int
    epochs: float
    batch_size: int
    lr: float
    trainable_fraction: float
    flip_tta: bool = False

    @property
    def training_cost(self) -> float:
        """A cost proportional to the training time. A backward pass costs two forward passes."""
        pixel_count = self.crop_size**2 + FIXED_COST_PIXELS
        return self.epochs * pixel_count * (1 + 2 * self.trainable_fraction)

    @property
    def prediction_cost(self) -> float:
        """The time to predict an image, relative to the time to train on one."""
        pass_count = 2 if self.flip_tta else 1
        return pass_count * self.size**2 * self.epochs / self.training_cost


def plan_stages(config: Config) -> list[StagePlan]:
    """Return one plan for each of `stages.sizes`."""
    uses_flip_tta = config.augment.flip and config.augment.flip_in_prediction
    last_stage = len(config.stages.sizes) - 1
    return [
        StagePlan(
            size=size,
            crop_size=_compute_crop_size(config, size),
            epochs=_get_stage_value(config.stages.epochs, stage),
            batch_size=_compute_batch_size(config, stage),
            lr=_compute_learning_rate(config, stage),
            trainable_fraction=_compute_trainable_fraction(config, stage),
            flip_tta=uses_flip_tta and stage == last_stage,
        )
        for stage, size in enumerate(config.stages.sizes)
    ]


def format_stage_plans(config: Config) -> str:
    """Return a description such as "88 px for 1, 128 px for 2 epochs"."""
    descriptions = [
        f"{config.format_size(plan.size)} for {plan.epochs:g}" for plan in plan_stages(config)
    ]
    return f"{', '.join(descriptions)} epochs"


def _get_stage_value(setting: T | list[T], stage: int) -> T:
    return setting[stage] if isinstance(setting, list) else setting


def _compute_crop_size(config: Config, size: int) -> int:
    if crop_size := config.task_settings.get_crop_size(config):
        return crop_size
    # A custom network may accept only the sizes in `stages.sizes`.
    default_fraction = 1 if config.model.is_custom else DEFAULT_CROP_FRACTION
    crop_fraction = config.augment.window or default_fraction
    if crop_fraction == 1:
        return size
    multiple_count = max(round(crop_fraction * size / CROP_SIZE_MULTIPLE), 1)
    return min(multiple_count * CROP_SIZE_MULTIPLE, size)


def _compute_batch_size(config: Config, stage: int) -> int:
    """Scale a single `train.batch_size` inversely with the image size."""
    batch_size = config.train.batch_size
    if isinstance(batch_size, list):
        return batch_size[stage]
    sizes = config.stages.sizes
    return max(round(batch_size * sizes[0] / sizes[stage]), min(batch_size, MIN_BATCH_SIZE))


def _compute_learning_rate(config: Config, stage: int) -> float:
    settings = config.train
    if settings.lr_rule == "decay":
        return settings.lr * settings.lr_decay**stage
    sizes = config.stages.sizes
    beta = PAPER_BETA_BY_SIZE.get(sizes[stage], 1.0)
    factor = beta ** (sizes[stage] / sizes[0])  # Equation (11)
    return settings.lr * min(max(factor, 0.1), 10.0)  # Equation (13)


def _compute_trainable_fraction(config: Config, stage: int) -> float:
    if config.stages.unfreeze is not None:
        return _get_stage_value(config.stages.unfreeze, stage)
    if config.task_settings.default_trainable_fraction is not None:
        return config.task_settings.default_trainable_fraction
    if config.model.may_have_random_weights:
        return 1.0  # Frozen blocks would keep their random weights.
    last_stage = len(config.stages.sizes) - 1
    progress = stage / last_stage if last_stage else 1
    return (
        FIRST_TRAINABLE_FRACTION + (LAST_TRAINABLE_FRACTION - FIRST_TRAINABLE_FRACTION) * progress
    )
