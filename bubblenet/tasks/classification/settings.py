"""How classification interprets the configuration. It uses only the shared sections."""

from typing import TYPE_CHECKING, get_args

from bubblenet.config.fields import Objective
from bubblenet.config.task_settings import IgnoredSettings, TaskSettings

if TYPE_CHECKING:
    from bubblenet.config.schema import Config

TASK_NAME = "classify"


class ClassificationSettings(TaskSettings):
    name = TASK_NAME
    objectives = get_args(Objective)
    optional_commands: tuple[str, ...] = (
        "ablate",
        "audit",
        "baselines",
        "compare",
        "ensemble",
        "--folds",
        "--retrain",
    )

    def list_ignored_settings(self, config: "Config") -> list[IgnoredSettings]:
        groups = [IgnoredSettings(self.description, ("data.mask_labels",))]
        if not config.baselines:  # The baselines include an SVM on frozen features.
            context = f"{self.description} unless features.backbones is set"
            groups.append(IgnoredSettings(context, ("features.",)))
        return groups


SETTINGS = ClassificationSettings()
