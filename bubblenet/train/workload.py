"""The inputs that all jobs of a run share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from bubblenet.config.schema import Config
from bubblenet.config.sections.training import Model
from bubblenet.storage.backend import Storage

DataT = TypeVar("DataT")  # A task's training and validation data, which has a `cache` attribute.


@dataclass(frozen=True)
class Workload(Generic[DataT]):
    """Everything that a worker needs to run a job, apart from the job itself.

    Attributes:
        config: The run's configuration, without a trial's parameters.
        data: The training and validation data.
        checkpoint_directory: A local path or a URI.
        weight_paths: The initial weights file of each model, by `get_weights_key`.
        deadline: The `time.time()` by which training must end.
        test_image_count: The number of images that the ensemble must predict within the time limit.
        may_extend_last_stage: Whether the last stage may run longer than planned.
        generated_images_path: The GAN's images, if `train.balance` may be `gan`.
        grace_seconds: How long a job may run after `deadline`.
        runner: The class that runs a job, as `module:Class`.
    """

    config: Config
    data: DataT
    checkpoint_directory: str | Path
    weight_paths: dict[tuple[str, bool, Path | None], Path | None]
    deadline: float | None = None
    test_image_count: int = 0
    may_extend_last_stage: bool = False
    generated_images_path: Path | None = None
    grace_seconds: float = 0.0
    runner: str = field(kw_only=True)

    def estimate_ensemble_size(self, last_stage: int) -> float:
        """Estimate the ensemble size for budgeting inference.

        This counts the finished last-stage checkpoints, plus 1 for the current job and 0.5 for
        earlier stages, and is capped at `max_member_count`.
        """
        file_names = Storage(self.checkpoint_directory).list_files()
        finished_count = sum(name.endswith(f"-{last_stage}.safetensors") for name in file_names)
        return min(finished_count + 1.5, self.config.max_member_count)

    def estimate_evaluation_images(self, last_stage: int) -> float:
        """Estimate the number of predictions that a last stage must reserve time for."""
        # Grad-CAM costs about one prediction: it has no flip augmentation, but no layer fusion.
        grad_cam_count = min(self.config.report.grad_cam, self.test_image_count)
        return self.test_image_count * self.estimate_ensemble_size(last_stage) + grad_cam_count


def get_weights_key(model: Model) -> tuple[str, bool, Path | None]:
    """Return the settings that determine a model's initial weights."""
    return model.backbone, model.pretrained, model.weights
