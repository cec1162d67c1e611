"""The classification task. Each method imports its implementation, which is slow to load."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.config.task_settings import TaskSettings
from bubblenet.experiment.task import EvaluationRequest, PredictionRequest, Task
from bubblenet.tasks.classification.settings import SETTINGS

if TYPE_CHECKING:
    from bubblenet.data.manifest import Manifest, Sample
    from bubblenet.ensembles.bundle import Bundle
    from bubblenet.experiment.cost import CostEstimate
    from bubblenet.experiment.preparation import PreparationContext
    from bubblenet.experiment.search_runner import RunContext, SearchRunner
    from bubblenet.hardware import ScalingConfig
    from bubblenet.report.result.presenter import Presenter
    from bubblenet.storage.directories import OutputDirectory, Result
    from bubblenet.storage.summary import Summary
    from bubblenet.tasks.classification.finalization import ClassifierSearch
    from bubblenet.tasks.classification.preparation import PreparedImages


class ClassificationTask(Task):
    """Fine-tunes networks at growing image sizes, and ensembles their checkpoints."""

    settings: TaskSettings = SETTINGS

    @property
    def presenter(self) -> "Presenter":
        from bubblenet.tasks.classification.presenter import ClassificationPresenter

        return ClassificationPresenter()

    def read_data(self, config: Config) -> "Manifest":
        if config.data.slices_of:
            from bubblenet.tasks.classification.volume_slices import read_volume_slices

            if manifest := read_volume_slices(config, config.data.slices_of):
                return manifest
        return super().read_data(config)

    def prepare(self, manifest: "Manifest", context: "PreparationContext") -> "PreparedImages":
        from bubblenet.tasks.classification.fine_tuning_preparation import FineTuningPreparer

        return FineTuningPreparer(manifest, context).prepare_images()

    def create_search(self, prepared: "PreparedImages", context: "RunContext") -> "SearchRunner":
        from bubblenet.tasks.classification.search import FineTuningSearch

        return FineTuningSearch(prepared, context)

    def preload_finalizer(self) -> None:
        import_module("bubblenet.tasks.classification.finalization")
        import_module("bubblenet.tasks.classification.presenter")

    def finalize(
        self, prepared: "PreparedImages", search: "ClassifierSearch", context: "RunContext"
    ) -> "Summary":
        from bubblenet.tasks.classification.finalization import finalize_run

        return finalize_run(prepared, search, context)

    def estimate_cost(
        self,
        resolved: ResolvedConfig,
        samples: Sequence["Sample"],
        scaling_config: "ScalingConfig",
    ) -> "CostEstimate":
        from bubblenet.tasks.classification.cost import estimate_fine_tuning_cost

        return estimate_fine_tuning_cost(resolved, samples, scaling_config)

    def load_model(self, model_directory: Path) -> "Bundle":
        from bubblenet.ensembles.bundle import Bundle

        return Bundle(model_directory)

    def write_predictions(self, request: PredictionRequest) -> None:
        from bubblenet.tasks.classification.prediction import write_predictions

        write_predictions(request)

    def evaluate(self, request: EvaluationRequest) -> "Result":
        from bubblenet.tasks.classification.evaluation import evaluate_models

        return evaluate_models(request)

    def export_model(self, model_directory: Path, out: str | Path) -> float:
        from bubblenet.tasks.classification.export import export_model

        return export_model(model_directory, out)

    def upgrade_summary(self, directory: "OutputDirectory", summary: dict[str, Any]) -> None:
        from bubblenet.tasks.classification.summary_upgrade import upgrade_summary

        upgrade_summary(directory, summary)


TASK = ClassificationTask()
