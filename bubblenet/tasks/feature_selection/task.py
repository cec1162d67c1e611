"""The feature-selection task. Each method imports its implementation, which is slow to load."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.tasks.classification.task import ClassificationTask
from bubblenet.tasks.feature_selection.settings import SETTINGS, Features

if TYPE_CHECKING:
    from bubblenet.data.manifest import Manifest, Sample
    from bubblenet.experiment.cost import CostEstimate
    from bubblenet.experiment.preparation import PreparationContext
    from bubblenet.experiment.search_runner import RunContext, SearchRunner
    from bubblenet.hardware import ScalingConfig
    from bubblenet.report.result.presenter import Presenter
    from bubblenet.tasks.classification.preparation import PreparedImages


class FeatureSelectionTask(ClassificationTask):
    """Selects among the features of frozen networks, and fits classical models to them.

    It shares classification's data preparation, bundle and evaluation.
    """

    settings = SETTINGS
    is_cpu_bound = True

    @property
    def presenter(self) -> "Presenter":
        from bubblenet.tasks.feature_selection.presenter import FeatureSelectionPresenter

        return FeatureSelectionPresenter()

    def check_search(self, config: Config) -> None:
        from bubblenet.search.masks import create_mask_searcher

        population = config.get_section(Features).population
        for name in config.searcher_names:
            create_mask_searcher(name, 2, population, 1, 0, **config.search.options)

    def prepare(self, manifest: "Manifest", context: "PreparationContext") -> "PreparedImages":
        from bubblenet.tasks.feature_selection.preparation import FeatureSelectionPreparer

        return FeatureSelectionPreparer(manifest, context).prepare_images()

    def create_search(self, prepared: "PreparedImages", context: "RunContext") -> "SearchRunner":
        from bubblenet.tasks.feature_selection.search import FeatureSelectionSearch

        return FeatureSelectionSearch(prepared, context)

    def estimate_cost(
        self,
        resolved: ResolvedConfig,
        samples: Sequence["Sample"],
        scaling_config: "ScalingConfig",
    ) -> "CostEstimate":
        from bubblenet.tasks.feature_selection.cost import estimate_selection_cost

        return estimate_selection_cost(resolved, samples, scaling_config)


TASK = FeatureSelectionTask()
