"""The `features` section, and how feature selection interprets the shared settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from bubblenet.config.fields import (
    PER_STAGE_KEYS,
    CaseInsensitive,
    Fraction,
    SearcherName,
    Section,
    define_setting,
    ensure_list,
)
from bubblenet.config.sections.training import Model
from bubblenet.config.task_settings import IgnoredSettings
from bubblenet.errors import InputError, format_suggestion
from bubblenet.tasks.classification.settings import ClassificationSettings

if TYPE_CHECKING:
    from bubblenet.config.schema import Config

IGNORED_KEYS = (
    "model.",
    "train.",
    "gan.",
    "augment.",
    "stages.",
    "search.space",
    "search.starts",
    "baselines",
    "data.mask_labels",
)
# model.weights and model.options are rejected with remedies of their own.
READ_KEYS = ("model.pretrained", "model.weights", "model.options", "train.balance", "stages.sizes")

BackboneNames = Annotated[list[str], BeforeValidator(ensure_list), Field(max_length=100)]


class Features(Section):
    """The frozen networks, the search for a mask of their features, and the SVM."""

    backbones: BackboneNames = define_setting(
        [],
        "Frozen networks to extract features with. If any is listed, the run performs "
        "[feature selection](../guides/feature-selection.md) and trains no network",
    )
    weights: dict[str, Path] = define_setting(
        {}, "Weights file for each backbone, such as `{legacy_xception: xception.safetensors}`"
    )
    optimizers: Annotated[list[SearcherName], BeforeValidator(ensure_list)] = define_setting(
        ["gwo", "aso", "mpa", "woa", "hho", "boa", "bat", "firefly"],
        "[Searchers](../guides/searchers.md) that optimise the feature masks. `--searcher` "
        "overrides the list, and `[]` keeps all features",
    )
    population: Annotated[int, Field(ge=2, le=1000)] = define_setting(
        10, "Population size of each optimizer"
    )
    iterations: Annotated[int, Field(ge=1, le=1000)] = define_setting(
        50, "Iterations of each optimizer, which scores `population * iterations` masks"
    )
    size_penalty: Fraction = define_setting(
        0.01, "Weight w in a mask's cost: (1 - w) · error rate + w · fraction of features selected"
    )
    scored_on: Literal["folds", "validation"] = define_setting(
        "folds",
        "Data that masks are scored on. `folds` cross-validates over the training patients. "
        "`validation` uses the validation set, which leaks it into the selection",
    )
    folds: Annotated[int, Field(ge=2, le=20)] = define_setting(
        3, "Number of cross-validation folds, with `scored_on: folds`"
    )
    keep: PositiveInt | None = define_setting(
        2, "Maximum number of networks whose selected features are concatenated; `null` for all"
    )
    keep_above: Fraction = define_setting(
        0.0, "Accuracy that a network's best mask must exceed for its features to be concatenated"
    )
    kernel: Annotated[Literal["rbf", "linear", "cubic"], CaseInsensitive] = define_setting(
        "rbf", "Kernel function of the SVM classifier"
    )
    c: Annotated[float, Field(gt=0, le=1e4)] = define_setting(
        10.0, "Regularisation parameter C of the SVM: the penalty for margin violations"
    )

    @model_validator(mode="after")
    def _reject_duplicate_names(self) -> Self:
        for key, names in (("backbones", self.backbones), ("optimizers", self.optimizers)):
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"'{duplicates[0]}' is listed twice in {key}; remove one")
        return self


class FeatureSelectionSettings(ClassificationSettings):
    """`task: classify` with any `features.backbones`. A trial is a network and an optimizer."""

    sections = {"features": Features}
    optional_commands = ("ablate", "audit", "ensemble", "--folds")
    has_single_stage = True

    @property
    def description(self) -> str:
        return "features.backbones (as in the recipe wbm-dlnets)"

    def matches_config(self, config: "Config") -> bool:
        return super().matches_config(config) and bool(self.list_network_names(config))

    def matches_result(self, metadata: Mapping[str, Any]) -> bool:
        return super().matches_result(metadata) and bool(metadata.get("features"))

    def list_network_names(self, config: "Config") -> list[str]:
        return config.get_section(Features).backbones

    def list_searcher_names(self, config: "Config") -> list[str]:
        """Return `features.optimizers`, or `search.searcher` if that is set."""
        if config.search.searcher == "auto":
            return config.get_section(Features).optimizers
        return [config.search.searcher]

    def list_ignored_settings(self, config: "Config") -> list[IgnoredSettings]:
        context = f"{self.description}, which trains no network"
        return [IgnoredSettings(context, IGNORED_KEYS, READ_KEYS)]

    def get_forced_settings(self, config: "Config") -> dict[str, Any]:
        _check_compatibility(config)
        pair_count = len(self.list_network_names(config)) * len(config.searcher_names)
        settings = {
            "search.space": {},
            "search.starts": [],
            "trials": config.trials or pair_count or 1,
            "stages.sizes": config.stages.sizes[-1:],
        }
        for key in PER_STAGE_KEYS:
            if isinstance(value := config.get_setting(key), list):
                settings[key] = value[-1]
        return settings


def get_extractor_models(config: "Config") -> dict[str, Model]:
    """Return the settings of each frozen network, by backbone name."""
    features = config.get_section(Features)
    pretrained = config.model.pretrained
    return {
        name: Model(backbone=name, pretrained=pretrained, weights=features.weights.get(name))
        for name in features.backbones
    }


def _check_compatibility(config: "Config") -> None:
    balance = config.train.balance
    conflicts = {
        "ensemble.fixed": config.ensemble.fixed,
        "model.options": config.model.options,
        "model.weights (use features.weights)": config.model.weights,
        f"train.balance: {balance}": balance not in ("none", "weights"),
        "several cluster.gpus for a job": max(config.cluster.requested_gpus, default=0) > 1,
    }
    for setting, is_used in conflicts.items():
        if is_used:
            raise InputError(f"features.backbones cannot be used with {setting}. Remove one.")
    features = config.get_section(Features)
    for name in features.weights:
        if name not in features.backbones:
            hint = format_suggestion(name, features.backbones)
            raise InputError(
                f"features.weights has '{name}', which features.backbones lacks. {hint}"
            )


SETTINGS = FeatureSelectionSettings()
