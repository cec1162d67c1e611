"""Selection of the ensemble method by cross-validation over the validation patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from bubblenet.config.sections.results import Ensemble
from bubblenet.ensembles.calibration import fit_temperature, fit_threshold
from bubblenet.ensembles.combiner import CombinationRule, Combiner, apply_temperature
from bubblenet.ensembles.methods import HYBRID_SIZES, METHODS, check_method
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.errors import InputError, format_suggestion
from bubblenet.metrics.positive_class import find_class, resolve_positive_class
from bubblenet.metrics.scores import Probabilities, compute_log_loss, compute_objective_loss

FOLD_COUNT = 5
# Both methods resist overfitting, and a choice between them on 20 patients would be mostly noise.
DEFAULT_METHOD = "bagging+stacking"
# Another method replaces the default if it has a lower loss in MIN_WIN_RATE of the bootstrap
# resamples, and there are at least MIN_PATIENT_COUNT patients.
MIN_WIN_RATE = 0.975
MIN_PATIENT_COUNT = 10
RESAMPLE_COUNT = 200
# A win requires this margin, since a nearly identical method can be slightly better every time.
MIN_RELATIVE_IMPROVEMENT = 0.01


@dataclass(frozen=True)
class FittedMethod:
    """A method's combiner, and each image's prediction by rules fitted without its patient."""

    combiner: Combiner
    out_of_fold_probabilities: Probabilities


@dataclass(frozen=True)
class EnsembleSelection:
    """The result of `select_ensemble`.

    Attributes:
        member_indices: The members that satisfy the limits. The combiners' weights refer to these.
        fitted_methods: Every fitted method, by name.
        method: The name of the selected method.
    """

    member_indices: NDArray[np.intp]
    fitted_methods: dict[str, FittedMethod]
    method: str


def check_ensemble_settings(
    settings: Ensemble, classes: Sequence[str], is_resumed: bool = False
) -> None:
    """Raise InputError if `settings` are invalid for `classes`.

    With `is_resumed`, `settings.positive` is not checked: earlier versions accepted an unused one.
    """
    check_method(settings.method)
    if settings.sensitivity is not None and len(classes) != 2:
        raise InputError(
            f"ensemble.sensitivity requires 2 classes, got {len(classes)}. Remove the setting."
        )
    if settings.positive is not None and not is_resumed:
        check_positive_class(settings.positive, classes)


def check_positive_class(name: str, classes: Sequence[str]) -> None:
    """Raise InputError unless `name` is one of exactly two `classes`."""
    if find_class(classes, name) is None:
        suggestion = format_suggestion(name, classes)
        raise InputError(f"ensemble.positive must be a class name, got '{name}'. {suggestion}")
    if len(classes) != 2:
        raise InputError(
            f"ensemble.positive has no effect with {len(classes)} classes, since rates are "
            "reported one-vs-rest for each class. Remove the setting."
        )


@threadpool_limits.wrap(limits=1)  # The matrix products are too small to gain from threads.
def select_ensemble(
    validation: ValidationPredictions,
    settings: Ensemble,
    classes: Sequence[str],
    latencies_ms: Sequence[float],
) -> EnsembleSelection:
    """Fit and calibrate every method, and select the one that `settings.method` specifies.

    `latencies_ms` has each member's inference time per image, for `settings.max_milliseconds`.
    """
    member_indices = _select_members(validation, settings, np.array(latencies_ms))
    validation = replace(
        validation, member_probabilities=validation.member_probabilities[member_indices]
    )
    labels = validation.labels
    rules, out_of_fold = _cross_fit_methods(validation)
    positive_class = resolve_positive_class(classes, settings.positive)

    def average_methods(names: Sequence[str]) -> FittedMethod:
        mean = np.mean([out_of_fold[name] for name in names], axis=0)
        combiner = Combiner(rules=[rules[name] for name in names], positive_class=positive_class)
        if settings.calibrate:
            combiner.temperature = fit_temperature(mean, labels, validation.patient_count)
        calibrated = apply_temperature(torch.from_numpy(mean), combiner.temperature).numpy()
        if positive_class is not None:
            combiner.threshold = fit_threshold(
                calibrated, labels, classes.index(positive_class), settings.sensitivity
            )
        return FittedMethod(combiner, calibrated)

    def compute_rank_key(name: str) -> tuple[float, float]:
        probabilities = fitted[name].out_of_fold_probabilities
        objective_loss = compute_objective_loss(validation.objective, labels, probabilities)
        return objective_loss, compute_log_loss(labels, probabilities)

    fitted = {name: average_methods([name]) for name in METHODS}
    ranked_names = sorted((name for name in METHODS if name != "single"), key=compute_rank_key)
    for hybrid_name, size in HYBRID_SIZES.items():
        fitted[hybrid_name] = average_methods(ranked_names[:size])
    fitted[DEFAULT_METHOD] = average_methods(DEFAULT_METHOD.split("+"))
    method = settings.method
    if method == "auto":
        method = min(fitted, key=compute_rank_key)
        if not _is_significantly_better(fitted[method], fitted[DEFAULT_METHOD], validation):
            method = DEFAULT_METHOD
    elif method not in fitted:
        fitted[method] = average_methods(method.split("+"))
    return EnsembleSelection(member_indices, fitted, method)


def _cross_fit_methods(
    validation: ValidationPredictions,
) -> tuple[dict[str, CombinationRule], dict[str, Probabilities]]:
    """Return each method's rule, fitted on all patients, and its out-of-fold probabilities."""
    folds = validation.create_folds(FOLD_COUNT)
    training_sets = [validation.select_rows(~fold) for fold in folds]
    member_probabilities = torch.from_numpy(validation.member_probabilities)
    rules = {}
    out_of_fold = {}
    for name, fit_rule in METHODS.items():
        rules[name] = fit_rule(validation)
        # With a single patient there are no folds, and these in-sample probabilities remain.
        out_of_fold[name] = rules[name].apply(member_probabilities).numpy()
        for fold, training_set in zip(folds, training_sets, strict=True):
            fold_probabilities = member_probabilities[:, torch.from_numpy(fold)]
            out_of_fold[name][fold] = fit_rule(training_set).apply(fold_probabilities).numpy()
    return rules, out_of_fold


def _is_significantly_better(
    candidate: FittedMethod, baseline: FittedMethod, validation: ValidationPredictions
) -> bool:
    if validation.patient_count < MIN_PATIENT_COUNT:
        return False

    def compute_loss(method: FittedMethod, rows: NDArray[np.intp]) -> float:
        probabilities = method.out_of_fold_probabilities[rows]
        return compute_objective_loss(validation.objective, validation.labels[rows], probabilities)

    rng = np.random.default_rng(validation.seed)
    resamples = (validation.draw_bootstrap_rows(rng) for _ in range(RESAMPLE_COUNT))
    max_loss_ratio = 1 - MIN_RELATIVE_IMPROVEMENT
    win_count = sum(
        compute_loss(candidate, rows) < max_loss_ratio * compute_loss(baseline, rows)
        for rows in resamples
    )
    return win_count >= MIN_WIN_RATE * RESAMPLE_COUNT


def _select_members(
    validation: ValidationPredictions, settings: Ensemble, latencies_ms: NDArray
) -> NDArray[np.intp]:
    """Select members by greedy forward selection within the count and latency limits.

    Each step adds the member that minimises the loss of the unweighted mean. If no member is
    within the latency limit, the fastest one is selected.
    """
    member_count = len(validation.member_probabilities)
    max_count = min(settings.max_members or member_count, member_count)
    remaining_ms = settings.max_milliseconds or math.inf
    identity = np.eye(member_count)
    selection_mask = np.zeros(member_count)
    for selected_count in range(1, max_count + 1):
        eligible = np.flatnonzero((selection_mask == 0) & (latencies_ms <= remaining_ms))
        if not len(eligible):
            break
        losses = validation.compute_losses((selection_mask + identity[eligible]) / selected_count)
        best_index = eligible[losses.argmin()]
        selection_mask[best_index] = 1
        remaining_ms -= latencies_ms[best_index]
    if not selection_mask.any():
        return latencies_ms.argsort()[:1]
    return np.flatnonzero(selection_mask)
