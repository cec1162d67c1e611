"""The segmentation task. Each method imports its implementation, which is slow to load."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.errors import InputError
from bubblenet.experiment.task import EvaluationRequest, PredictionRequest, Task
from bubblenet.tasks.segmentation.settings import SETTINGS

if TYPE_CHECKING:
    from bubblenet.data.manifest import Manifest, Sample
    from bubblenet.experiment.cost import CostEstimate
    from bubblenet.experiment.multi_fidelity import MultiFidelitySearch
    from bubblenet.experiment.preparation import PreparationContext
    from bubblenet.experiment.search_runner import RunContext
    from bubblenet.hardware import ScalingConfig
    from bubblenet.report.result.presenter import Presenter
    from bubblenet.storage.directories import OutputDirectory, Result
    from bubblenet.storage.summary import Summary
    from bubblenet.tasks.segmentation.preparation import PreparedVolumes
    from bubblenet.tasks.segmentation.segmenter import Segmenter


class SegmentationTask(Task):
    """Trains U-Nets at shrinking voxel sizes, and averages the best checkpoints."""

    settings = SETTINGS

    @property
    def presenter(self) -> "Presenter":
        from bubblenet.tasks.segmentation.presenter import SegmentationPresenter

        return SegmentationPresenter()

    def read_data(self, config: Config) -> "Manifest":
        from bubblenet.data.volumes.discovery import build_case_manifest, find_cases, validate_cases
        from bubblenet.experiment.inputs import resolve_data_path

        _check_monai_installed()
        settings = config.data
        source = resolve_data_path(config)
        cases = find_cases(source, settings.literal_values)
        cases = validate_cases(cases, source, require_masks=True)
        return build_case_manifest(
            cases, source, settings.patient_pattern, settings.literal_values, settings.mask_labels
        )

    def prepare(self, manifest: "Manifest", context: "PreparationContext") -> "PreparedVolumes":
        from bubblenet.tasks.segmentation.preparation import prepare_volumes

        return prepare_volumes(manifest, context)

    def preload_finalizer(self) -> None:
        import_module("bubblenet.tasks.segmentation.finalization")
        import_module("bubblenet.tasks.segmentation.presenter")

    def finalize(
        self, prepared: "PreparedVolumes", search: "MultiFidelitySearch", context: "RunContext"
    ) -> "Summary":
        from bubblenet.tasks.segmentation.finalization import finalize_run

        return finalize_run(prepared, search, context)

    def estimate_cost(
        self,
        resolved: ResolvedConfig,
        samples: Sequence["Sample"],
        scaling_config: "ScalingConfig",
    ) -> "CostEstimate":
        from bubblenet.tasks.segmentation.cost import estimate_segmentation_cost

        return estimate_segmentation_cost(resolved, samples, scaling_config)

    def load_model(self, model_directory: Path) -> "Segmenter":
        _check_monai_installed()
        from bubblenet.tasks.segmentation.segmenter import Segmenter

        return Segmenter(model_directory)

    def write_predictions(self, request: PredictionRequest) -> None:
        _check_monai_installed()
        from bubblenet.tasks.segmentation.inference import predict_masks

        predict_masks(request)

    def evaluate(self, request: EvaluationRequest) -> "Result":
        from bubblenet.tasks.segmentation.inference import evaluate_segmenter

        return evaluate_segmenter(request)

    def upgrade_summary(self, directory: "OutputDirectory", summary: dict[str, Any]) -> None:
        from bubblenet.tasks.segmentation.summary_upgrade import recompute_region_intervals

        recompute_region_intervals(summary)


def _check_monai_installed() -> None:
    if not find_spec("monai"):
        raise InputError("Segmentation requires MONAI: pip install 'bubblenet[volumes]'.")


TASK = SegmentationTask()
