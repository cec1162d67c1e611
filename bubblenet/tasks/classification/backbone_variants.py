"""Enumerate the networks that a search may train."""

from itertools import product
from typing import Any

from bubblenet.config.schema import MODEL_OPTION_PREFIX, Config
from bubblenet.config.sections.training import Model

BACKBONE_KEYS = ("model.backbone", "model.pretrained", "model.weights")


def list_backbone_variants(config: Config) -> list[Model]:
    """Return the model settings for each possible backbone and source of weights."""
    if config.ensemble.fixed:
        return [config.with_params(member).model for member in config.ensemble.fixed]
    variants = []
    for values in product(*map(config.get_possible_values, BACKBONE_KEYS)):
        params = dict(zip(BACKBONE_KEYS, values, strict=True))
        variants.append(config.with_params(params | _get_first_options(config, params)).model)
    return variants


def _get_first_options(config: Config, params: dict[str, Any]) -> dict[str, Any]:
    """Return one value for each searched `model.options` entry that applies with `params`."""
    return {
        key: parameter.boundary_values[0]
        for key, parameter in config.search.space.items()
        if key.startswith(MODEL_OPTION_PREFIX)
        and all(params[k] in values for k, values in parameter.when.items() if k in params)
    }
