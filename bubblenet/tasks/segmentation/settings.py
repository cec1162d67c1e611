"""The `volume` section, and how segmentation interprets the shared settings."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from bubblenet.config.fields import Section, UnitInterval, define_setting
from bubblenet.config.task_settings import IgnoredSettings, TaskSettings

if TYPE_CHECKING:
    from bubblenet.config.schema import Config

TASK_NAME = "segment"
FIELD_OF_VIEW_MM = 240  # An entry of `stages.sizes` is the number of voxels across this length.

IGNORED_KEYS = (
    "model.",
    "preprocess.",
    "gan.",
    "ensemble.",
    "baselines",
    "data.slices_of",
    "data.slice_step",
    "split.by",
    "stages.unfreeze",
    "train.balance",
    "train.restore_prior",
    "train.generated_share",
    "train.label_smoothing",
    "train.cuda_graph",
    "augment.window",
    "augment.shift",
    "augment.shear",
    "augment.fill",
    "augment.interpolation",
    "report.grad_cam",
    "report.subgroups",
)
READ_KEYS = ("ensemble.members", "ensemble.fixed", "preprocess.version")


class Volume(Section):
    """The U-Net, its training patches and its sliding-window inference."""

    width: Annotated[int, Field(ge=2, le=128)] = define_setting(
        8, "Number of channels in the U-Net's first level. Defaults to 32 on a GPU"
    )
    patch: Annotated[int, Field(ge=32, le=256, multiple_of=16)] = define_setting(
        32, "Side length of a patch in voxels, a multiple of 16. Defaults to 96 on a GPU"
    )
    tumour_share: UnitInterval = define_setting(
        0.5, "Fraction of the training patches that are sampled around a tumour voxel"
    )
    dice_weight: UnitInterval = define_setting(
        0.5, "Weight w in the loss w · Dice loss + (1 - w) · cross-entropy"
    )
    overlap: Annotated[float, Field(ge=0, le=0.75)] = define_setting(
        0.25, "Fraction by which adjacent patches overlap in sliding-window inference"
    )


class SegmentationSettings(TaskSettings):
    name = TASK_NAME
    objectives = ("dice",)
    recipe = "unet3d"
    sections = {"volume": Volume}
    searchable_prefixes = ("volume.",)
    secondary_metric_name = "whole-tumour Dice"
    default_trainable_fraction = 1.0

    def list_ignored_settings(self, config: "Config") -> list[IgnoredSettings]:
        return [IgnoredSettings(self.description, IGNORED_KEYS, READ_KEYS)]

    def get_crop_size(self, config: "Config") -> int:
        return config.get_section(Volume).patch

    def format_size(self, size: int) -> str:
        return f"{FIELD_OF_VIEW_MM / size:.3g} mm"


SETTINGS = SegmentationSettings()
