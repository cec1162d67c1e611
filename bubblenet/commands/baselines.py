"""`compare` with `baselines: true`: compare the tuned network with simpler models."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bubblenet.benchmark.runner import Comparison
from bubblenet.commands.run import run_once
from bubblenet.config.fields import PER_STAGE_KEYS
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import MODEL_OPTION_PREFIX, Config
from bubblenet.ensembles.members import FeatureMember
from bubblenet.ensembles.prediction_store import PredictionStore
from bubblenet.ensembles.selection import select_ensemble
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.errors import InputError
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.metrics.assessment import compute_metric_report
from bubblenet.metrics.labelled_predictions import LabelledPredictions, concatenate_predictions
from bubblenet.metrics.paired import compute_paired_differences
from bubblenet.report.formatting import MIN_COMPLETE_FRACTION, format_count, list_search_notes
from bubblenet.storage.directories import OutputDirectory, Result
from bubblenet.tasks.classification.summary import build_summary, compute_scores, load_predictions
from bubblenet.tasks.classification.text import format_headline
from bubblenet.tasks.feature_selection.text import CLASSIFIER_TITLES

# These titles are also keys of the summary.
TUNED_TITLE = "Tuned network"
UNTUNED_TITLE = "Untuned network"

ModelPredictions = dict[str, list[LabelledPredictions]]  # By title, with one entry for each seed.


def compare_with_baselines(
    resolved: ResolvedConfig, out: str | Path, seed_count: int, quiet: bool
) -> Comparison:
    config = resolved.config
    _check_config(config, seed_count)
    writer = ResultWriter.from_arguments(out, quiet)
    directory = writer.directory
    variants = {
        TUNED_TITLE: ("tuned", resolved),
        UNTUNED_TITLE: ("untuned", resolved.with_overrides({"ensemble.fixed": [{}]})),
    }
    models: ModelPredictions = {title: [] for title in variants}
    results = []
    with directory.lock_for_result("comparison-of-models"):
        for seed in range(config.seed, config.seed + seed_count):
            for title, (name, variant) in variants.items():
                writer.terminal.print_message(f"\n{title}, seed {seed}", "bold")
                seeded_variant = variant.with_overrides({"seed": seed})
                result = run_once(seeded_variant, directory.path / f"{name}-{seed}", quiet)
                predictions, _ = load_predictions(
                    OutputDirectory(result.folder), result.summary, "test"
                )
                results.append(result)
                models[title].append(predictions)
        notes = _list_notes([result.summary for result in results], seed_count)
        writer.terminal.print_message("\nClassical models", "bold")
        classical_config = _derive_feature_config(resolved)
        results.append(run_once(classical_config, directory.path / "classical", quiet))
        models |= _predict_classical_models(results[-1], config)
        if len({result.summary["split"] for result in results}) > 1:
            raise InputError("The data changed during the comparison. Give another --out.")
        first_summary = results[0].summary
        model_scores = _score_models(models, seed_count)
        predictions = models[TUNED_TITLE][0]
        summary = build_summary(
            "baselines",
            first_summary["classes"],
            first_summary["data"],
            config.ensemble.positive,
            test=compute_scores(predictions, first_summary["data"]) | {"models": model_scores},
            test_opened=sum(result.summary["test_opened"] for result in results),
            seeds=first_summary["seeds"],
            notes=notes,
        )
        writer.replace_results(summary, predictions, config.report.figures)
    writer.terminal.print_message("")
    for title, scores in model_scores.items():
        writer.terminal.print_message(f"{title:<20} accuracy {scores['accuracy']:.1%}")
    result = writer.print_result(summary, results[0].model)
    return Comparison(directory.path, directory.report, format_headline(summary), result.summary)


def _check_config(config: Config, seed_count: int) -> None:
    config.task_settings.check_command("baselines", "Set baselines=false.")
    if config.ensemble.fixed:
        raise InputError("baselines=true requires a search. Remove ensemble.fixed.")
    searches_options = any(key.startswith(MODEL_OPTION_PREFIX) for key in config.varied_keys)
    if config.model.options or searches_options:
        raise InputError(
            "baselines=true does not support model.options. Name a function that needs none."
        )
    if not config.open_test:
        raise InputError("baselines=true requires open_test=true.")
    if not isinstance(seed_count, int) or seed_count < 1:
        raise InputError(f"--seeds must be an integer >= 1, got {seed_count!r}.")
    if config.split.is_cross_validation:
        raise InputError("baselines=true requires one split. Set split.fold with split.folds.")


def _list_notes(summaries: list[dict[str, Any]], seed_count: int) -> list[str]:
    """`summaries` alternate between the tuned and the untuned network."""
    searches = [summary["search"] for summary in summaries]
    candidate_count = np.mean([search["candidates"] for search in searches[::2]])
    notes = [
        f"Models are compared over {format_count(seed_count, 'run')}, whose searches tried "
        f"{candidate_count:.3g} candidates each. Every run scored the test set. The rest of this "
        "page describes the first run."
    ]
    min_fraction = min(search["least_completed"] for search in searches)
    if min_fraction < MIN_COMPLETE_FRACTION:
        notes.append(f"The time limit stopped some networks at {min_fraction:.0%} of their epochs.")
    return notes + sorted({note for summary in summaries for note in list_search_notes(summary)})


def _derive_feature_config(resolved: ResolvedConfig) -> ResolvedConfig:
    """Return a run on all frozen features of the same backbone, which needs no time limit."""
    config = resolved.config
    model = config.model
    requested_gpus = config.cluster.requested_gpus
    dropped_keys = (*PER_STAGE_KEYS, "train.balance")
    settings = {key: value for key, value in resolved.settings.items() if key not in dropped_keys}
    settings |= {
        "cluster.gpus": min([*requested_gpus, 1]) if requested_gpus else None,
        "features.backbones": [model.backbone],
        "features.optimizers": [],
        "features.weights": {model.backbone: str(model.weights)} if model.weights else {},
        "model.weights": None,
        "search.searcher": "auto",
        "minutes": None,
        "trials": 1,
    }
    return ResolvedConfig.from_settings(settings)


def _predict_classical_models(result: Result, config: Config) -> ModelPredictions:
    """Give each classical model its own temperature and threshold, as the networks have."""
    directory = OutputDirectory(result.folder)
    store = PredictionStore(directory.scored)
    candidates = store.load_candidates()
    val, val_probabilities = store.load("val")
    test, test_probabilities = load_predictions(directory, result.summary, "test")
    models = {}
    for index, member in enumerate(candidates.members):
        if isinstance(member, FeatureMember) and member.classifier != "svm":
            validation = ValidationPredictions(val_probabilities[[index]], val.labels, val.groups)
            selection = select_ensemble(validation, config.ensemble, candidates.classes, [0])
            combiner = selection.fitted_methods["single"].combiner
            probabilities = combiner.predict(test_probabilities[[index]])
            predictions = test.with_probabilities(probabilities, combiner.threshold)
            models[CLASSIFIER_TITLES[member.classifier]] = [predictions]
    return models


def _score_models(models: ModelPredictions, seed_count: int) -> dict[str, Any]:
    """Pool the seeds with each patient as one group, so that intervals are over patients."""

    def pool_seeds(runs: list[LabelledPredictions]) -> LabelledPredictions:
        repeats = [replace(run, subgroups={}) for run in runs * (seed_count // len(runs))]
        return concatenate_predictions(repeats, np.tile(repeats[0].groups, seed_count).tolist())

    tuned_predictions = pool_seeds(models[TUNED_TITLE])
    scores = {}
    for title, runs in models.items():
        predictions = pool_seeds(runs)
        accuracies = [float((run.predicted_labels == run.labels).mean()) for run in runs]
        lead = None
        if title != TUNED_TITLE:
            lead = compute_paired_differences(tuned_predictions, predictions)["accuracy"]
        scores[title] = compute_metric_report(predictions) | {
            "accuracies": accuracies,
            "lead": lead,
        }
    return scores
