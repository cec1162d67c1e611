"""The `model`, `train`, `gan`, `augment` and `stages` sections."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from bubblenet.config.fields import (
    CaseInsensitive,
    FactorRange,
    Fraction,
    PairLength,
    PerStage,
    Section,
    UnitInterval,
    define_setting,
)

ActivationName = Annotated[Literal["relu", "tanh", "sigmoid", "gelu", "silu"], CaseInsensitive]
OptimizerName = Annotated[
    Literal["adam", "adamw", "adamax", "nadam", "rmsprop", "sgd"], CaseInsensitive
]
ImageSize = Annotated[int, Field(ge=16, le=2048)]


class Model(Section):
    """The architecture and the initial weights of a candidate's network."""

    backbone: str = define_setting(
        "efficientnet_b0",
        "Name of a timm model, or a [custom network](../guides/configuration.md#custom-networks) "
        "as `module:function`",
    )
    options: dict[str, JsonValue] = define_setting(
        {}, "Keyword arguments of a custom network. Set or search one as `model.options.NAME`"
    )
    pretrained: bool = define_setting(
        True, "Whether to start from timm's weights, which are downloaded once from huggingface.co"
    )
    weights: Path | None = define_setting(
        None, "Safetensors or PyTorch state dict file to load in place of the pretrained weights"
    )
    squeeze_excite: bool = define_setting(
        False, "Whether to add channel attention to the backbone's last feature map"
    )
    spatial_attention: bool = define_setting(
        False, "Whether to add spatial attention to the backbone's last feature map"
    )
    head: Literal["linear", "one_dense", "three_dense"] = define_setting(
        "linear",
        "Architecture of the [classifier head](../guides/configuration.md#heads). Defaults to "
        "`three_dense` if `model.units` or `model.activation` is set or searched",
    )
    units: PositiveInt = define_setting(512, "Width of the head's first dense layer")
    activation: ActivationName = define_setting(
        "relu", "Activation function of the head's dense layers"
    )
    dropout: Fraction = define_setting(0.2, "Dropout probability in the head")

    @property
    def is_custom(self) -> bool:
        """Whether `backbone` has the form `module:function`, and so is not a timm name."""
        return ":" in self.backbone

    @property
    def may_have_random_weights(self) -> bool:
        """Whether the initial weights may be random. A custom network might load its own."""
        return self.weights is None and (self.is_custom or not self.pretrained)


class Train(Section):
    """The optimizer, the learning rate schedule and the loss."""

    optimizer: OptimizerName = define_setting(
        "adamw", "Gradient optimizer. Its state is reset at each stage"
    )
    lr: PositiveFloat = define_setting(3e-3, "Learning rate of the first stage")
    lr_rule: Literal["decay", "paper"] = define_setting(
        "decay",
        "Learning rate rule across stages. `decay` multiplies the rate by `train.lr_decay` at each "
        "stage. `paper` uses lr · β^(size / first size), clipped to a factor of 10, where β is "
        "1.05, 1.1, 1.15 and 1.2 at 128, 244, 256 and 299 px, and 1 at other sizes",
    )
    lr_decay: PositiveFloat = define_setting(
        0.7, "Learning rate factor from one stage to the next, with `lr_rule: decay`"
    )
    schedule: Literal["one_cycle", "constant", "step"] = define_setting(
        "one_cycle", "Learning rate schedule within a stage"
    )
    drop_factor: Annotated[float, Field(gt=0, le=1)] = define_setting(
        0.1, "Learning rate factor of each drop, with `schedule: step`"
    )
    drop_epochs: PositiveFloat = define_setting(
        10.0, "Epochs between learning rate drops, with `schedule: step`"
    )
    weight_decay: NonNegativeFloat = define_setting(
        0.0, "Weight decay coefficient. Biases and normalisation layers are exempt"
    )
    momentum: Fraction = define_setting(0.9, "Momentum of the `sgd` optimizer")
    label_smoothing: Fraction = define_setting(0.0, "Label smoothing of the cross-entropy loss")
    batch_size: PerStage[Annotated[int, Field(ge=2)]] = define_setting(
        32,
        "Batch size of the first stage, or a list with one value per stage. A single value "
        "decreases in inverse proportion to the image size, down to 24",
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = define_setting(
        "auto",
        "Floating-point format of training. `auto` uses 16 bits on a GPU that supports them "
        "natively, and on a CPU where they are measured to be faster",
    )
    cuda_graph: bool = define_setting(
        True,
        "Whether to replay each GPU training step as one "
        "[CUDA graph](../guides/configuration.md#gpus)",
    )
    balance: Annotated[Literal["none", "weights", "oversample", "gan"], CaseInsensitive] = (
        define_setting("none", "[Class balancing](../guides/balancing.md) method")
    )
    restore_prior: bool = define_setting(
        False,
        "Whether to correct the probabilities to the training set's class frequencies after "
        "balanced training",
    )
    generated_share: Fraction = define_setting(
        0.25, "Fraction of each class's training images that is synthetic, with `balance: gan`"
    )


class Gan(Section):
    """The GAN of `train.balance: gan`.

    It is separate from `Train`, because all candidates use one GAN, so it cannot be searched.
    """

    steps: PositiveInt = define_setting(1000, "Number of training steps of the GAN")
    size: Literal[16, 32, 64, 128, 256] = define_setting(
        64, "Side length of the generated images, in pixels"
    )


class Augment(Section):
    """The random transformations of training images, and test-time augmentation."""

    strength: Annotated[float, Field(ge=0, le=3)] = define_setting(
        1.0,
        "Multiplier of the rotation, shift, shear, zoom, brightness and contrast magnitudes. A "
        "factor sampled from `[low, high]` is raised to this power",
    )
    window: Annotated[float, Field(ge=0.25, le=1)] | None = define_setting(
        None,
        "Side of the random training crop as a fraction of the image side, rounded to 8 pixels. "
        "Defaults to 0.75, or to 1 for a custom network or one with a fixed input size. Use 1 if "
        "a small finding at the image border can determine the label",
    )
    rotation: Annotated[float, Field(ge=0, le=180)] = define_setting(
        15.0, "Maximum rotation angle, in degrees"
    )
    shift: UnitInterval | Annotated[list[UnitInterval], PairLength] = define_setting(
        0.06, "Maximum translation as a fraction of the image side, or `[horizontal, vertical]`"
    )
    shear: Annotated[float, Field(ge=0, le=25)] = define_setting(
        0.0, "Maximum shear angle, in degrees"
    )
    zoom: FactorRange = define_setting(
        0.12,
        "Range of the zoom factor: a number x for e^-x to e^x, or `[low, high]` for a uniform "
        "distribution. A factor above 1 zooms out",
    )
    brightness: FactorRange = define_setting(
        0.15, "Range of the brightness factor, in the format of `augment.zoom`"
    )
    contrast: FactorRange = define_setting(
        0.15, "Range of the contrast factor, in the format of `augment.zoom`"
    )
    flip: bool = define_setting(
        True,
        "Whether to flip images horizontally with probability 0.5. Defaults to false if "
        "[the label depends on laterality](../guides/preprocessing.md#flips)",
    )
    flip_in_prediction: bool = define_setting(
        True,
        "Test-time augmentation: with `augment.flip`, last-stage checkpoints average their scores "
        "over an image and its horizontal flip, which doubles the inference time",
    )
    flip_vertical: bool = define_setting(
        False, "Whether to flip images vertically with probability 0.5"
    )
    fill: Annotated[Literal["black", "nearest", "reflect"], CaseInsensitive] = define_setting(
        "black", "Padding mode for pixels that a transformation samples outside the image"
    )
    interpolation: Annotated[Literal["bilinear", "bicubic"], CaseInsensitive] = define_setting(
        "bilinear", "Interpolation method of the geometric transformations"
    )


class Stages(Section):
    """The rungs of successive halving: one stage for each image size."""

    sizes: Annotated[list[ImageSize], Field(min_length=1)] = define_setting(
        [64, 96, 128],
        "Image side length of each stage, in pixels. By default, "
        "[derived](../guides/configuration.md#stages) from the data, hardware and time limit",
    )
    epochs: PerStage[PositiveFloat] = define_setting(
        3.0,
        "Epochs per stage, which may be fractional: one number, or one per stage. By default, "
        "[derived](../guides/configuration.md#stages) from the data, hardware and time limit",
    )
    unfreeze: PerStage[UnitInterval] | None = define_setting(
        None,
        "Trainable fraction of the backbone's blocks, counted from the output: one number, or one "
        "per stage. By default it increases from 0.4 to 0.55, or is 1 if the initial weights may "
        "be random",
    )
    order: Literal["promote", "search_first"] = define_setting(
        "promote",
        "Scheduling policy. `promote` is successive halving. `search_first` searches at the first "
        "size, trains the best candidate through the other stages, and ensembles its checkpoints",
    )
    reduction: Annotated[int, Field(ge=2)] = define_setting(
        3, "Reduction factor of successive halving: 1 in n candidates is promoted to the next stage"
    )

    @model_validator(mode="after")
    def _validate_size_order(self) -> Self:
        if self.sizes != sorted(self.sizes):
            raise ValueError(
                f"sizes must be non-decreasing, got {self.sizes}; write {sorted(self.sizes)}"
            )
        return self
