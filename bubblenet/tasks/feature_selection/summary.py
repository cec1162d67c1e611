"""Build the summary entries of a feature-selection run."""

from collections.abc import Mapping
from typing import Any

from bubblenet.config.schema import Config
from bubblenet.metrics.assessment import compute_headline_metrics
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.paired import compute_paired_differences
from bubblenet.storage.events import StageFinished
from bubblenet.tasks.feature_selection.plan import SelectionPlan
from bubblenet.tasks.feature_selection.settings import Features
from bubblenet.tasks.feature_selection.step import FeatureStep
from bubblenet.tasks.feature_selection.text import list_selection_notes

SUMMARY_RESULT_FIELDS = {"trial", "secondary_metric", "tiebreak_loss", "completed_fraction"}


def summarize_selection(
    plan: SelectionPlan, config: Config, predictions_by_trial: Mapping[int, LabelledPredictions]
) -> dict[str, Any]:
    """Return the `features` and `notes` entries.

    `predictions_by_trial` has the joined models' test predictions, if the test set was opened.
    """
    settings = config.get_section(Features)
    planned_steps = [*plan.selection_steps, *plan.get_join_steps()]
    best_accuracy = plan.best_results[plan.kept_networks[0]].metadata["accuracy"]
    features = {
        "optimizers": list(dict.fromkeys(step.selection for step in plan.selection_steps)),
        "scored_on": settings.scored_on,
        "pairs": _summarize_masks(plan),
        "kept": {
            network: plan.scheduler.params[plan.best_results[network].trial]["selection"]
            for network in plan.kept_networks
        },
        "models": _summarize_joined_models(plan, predictions_by_trial),
        "not_extracted": [network for network in plan.networks if network not in plan.best_results],
        "not_run": sum(plan.get_result(step) is None for step in planned_steps),
        "missed_cut": best_accuracy <= settings.keep_above,
    }
    return {"features": features, "notes": list_selection_notes(features)}


def _summarize_masks(plan: SelectionPlan) -> list[dict[str, Any]]:
    """Return an entry for each selection, extraction and control of each network."""
    entries = []
    for network in plan.extracted_networks:
        steps = [step for step in plan.selection_steps if step.networks == [network]]
        steps += [plan.get_extraction_step(network), *plan.get_control_steps(network)]
        for step, result in _list_successful_steps(plan, steps):
            entry = _create_entry(step, result)
            entry["cost"] = result.metadata["cost"]
            entry["curve"] = result.curves.get("selection/cost")
            entries.append(entry)
    return entries


def _summarize_joined_models(
    plan: SelectionPlan, predictions_by_trial: Mapping[int, LabelledPredictions]
) -> list[dict[str, Any]]:
    """Return an entry for each joined model, compared with the first: the SVM."""
    joined_models = _list_successful_steps(plan, plan.get_join_steps())
    _, svm_result = joined_models[0]
    svm_predictions = predictions_by_trial.get(svm_result.trial)
    entries = []
    for step, result in joined_models:
        entry = _create_entry(step, result) | {"test": None, "lead": None}
        predictions = predictions_by_trial.get(result.trial)
        if predictions is not None:
            entry["test"] = compute_headline_metrics(predictions)
            if svm_predictions is not None and result is not svm_result:
                entry["lead"] = compute_paired_differences(svm_predictions, predictions)
        entries.append(entry)
    return entries


def _list_successful_steps(
    plan: SelectionPlan, steps: list[FeatureStep]
) -> list[tuple[FeatureStep, StageFinished]]:
    return [(step, result) for step in steps if (result := plan.get_result(step))]


def _create_entry(step: FeatureStep, result: StageFinished) -> dict[str, Any]:
    """Describe a step, with its accuracy and log loss on the validation set."""
    return {
        "networks": step.networks,
        "selection": step.selection,
        "classifier": step.classifier,
        "features": result.metadata["features"],
        "kept": result.metadata["kept"],
        **result.model_dump(include=SUMMARY_RESULT_FIELDS),
    }
