"""Prepare the images and the frozen networks for feature selection."""

from bubblenet.config.layers import Settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.dataset import TrainValData
from bubblenet.storage.events import EXTRACTORS_KEY
from bubblenet.tasks.classification.preparation import ImagePreparer, WeightPaths
from bubblenet.tasks.feature_selection.sampling import draw_selection_sample
from bubblenet.tasks.feature_selection.settings import Features, get_extractor_models
from bubblenet.train.features.extractor import cache_extractor_checkpoint
from bubblenet.train.models.backbones import DEFAULT_INPUT_SIZE, get_pretraining_size
from bubblenet.train.workload import get_weights_key


class FeatureSelectionPreparer(ImagePreparer):
    job_runner = "bubblenet.tasks.feature_selection.job_runner:FeatureJobRunner"

    def fit_stage_defaults(self, resolved: ResolvedConfig) -> Settings:
        return fit_extraction_size(resolved)

    def resolve_weights(self) -> WeightPaths:
        config = self.config
        paths = {
            get_weights_key(model): cache_extractor_checkpoint(
                model, config.stages.sizes[0], config.seed, open_cache_root(config)
            )
            for model in get_extractor_models(config).values()
        }
        self.validator.pin_settings({EXTRACTORS_KEY: [path.stem for path in paths.values()]})
        return dict(paths)

    def inspect_images(self, data: TrainValData) -> None:
        # This raises InputError if there are too few patients for the folds.
        draw_selection_sample(data.train, self.config.get_section(Features).folds, self.config.seed)


def fit_extraction_size(resolved: ResolvedConfig) -> Settings:
    """Return the largest pretraining size of the networks as the default `stages.sizes`."""
    models = get_extractor_models(resolved.config).values()
    size = max(get_pretraining_size(model) or DEFAULT_INPUT_SIZE for model in models)
    return {} if resolved.is_set("stages.sizes") else {"stages.sizes": [size]}
