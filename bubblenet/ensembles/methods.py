"""The registry of ensemble methods."""

from collections.abc import Callable
from functools import partial

from bubblenet.ensembles import stacking, votes, weights
from bubblenet.ensembles.combiner import CombinationRule
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.errors import InputError, format_suggestion

METHODS: dict[str, Callable[[ValidationPredictions], CombinationRule]] = {
    "single": weights.fit_single,
    "average": weights.fit_average,
    "voting": votes.fit_voting,
    "weighted_voting": votes.fit_weighted_voting,
    "bagging": weights.fit_bagging,
    "boosting": votes.fit_boosting,
    "stacking": stacking.fit_stacking,
    "blending": stacking.fit_blending,
    "dcwoa": partial(weights.fit_with_searcher, "dcwoa"),
    "genetic": partial(weights.fit_with_searcher, "ga"),
    "grid": weights.fit_grid,
    "greedy": weights.fit_greedy,
}
# A hybrid averages this many of the best methods. None means all of them.
HYBRID_SIZES = {"hybrid_2": 2, "hybrid_3": 3, "hybrid": None}


def check_method(name: str) -> None:
    """Raise InputError unless `name` is "auto", a hybrid, or methods joined by "+"."""
    if name == "auto" or name in HYBRID_SIZES:
        return
    unknown_names = [component for component in name.split("+") if component not in METHODS]
    if unknown_names:
        valid_names = list(METHODS) if "+" in name else ["auto", *METHODS, *HYBRID_SIZES]
        suggestion = format_suggestion(unknown_names[0], valid_names)
        raise InputError(f"Unknown method '{unknown_names[0]}' in ensemble.method. {suggestion}")
