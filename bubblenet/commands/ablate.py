"""The `ablate` command: repeat a run without some components, and compare on its test set."""

from collections.abc import Sequence
from pathlib import Path

from bubblenet.commands.run import run_once
from bubblenet.config.layers import Settings, load_settings
from bubblenet.config.resolved import ResolvedConfig, load_config
from bubblenet.config.schema import Config
from bubblenet.ensembles.combiner import Combiner
from bubblenet.errors import InputError, format_suggestion
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.results import load_finished_run
from bubblenet.experiment.resume import get_preprocess_version
from bubblenet.experiment.task import get_task
from bubblenet.experiment.test_set_usage import count_test_openings, record_test_opening
from bubblenet.metrics.assessment import compute_headline_metrics
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.paired import COMPARED_METRICS, compute_paired_differences
from bubblenet.storage.directories import OutputDirectory, Result, RunDirectory
from bubblenet.storage.events import RunStarted
from bubblenet.storage.summary import Summary
from bubblenet.tasks.classification.summary import build_summary, compute_scores, load_predictions
from bubblenet.tasks.classification.text import format_differences
from bubblenet.train.plan import plan_stages

SINGLE_SEED_NOTE = (
    "Each variant was trained once. The intervals cover the sampling of test patients, but not "
    "the variation between seeds."
)


def run_ablation(
    path: str | Path, out: str | Path, components: Sequence[str], quiet: bool
) -> Result:
    run_directory, run_summary = load_finished_run(path, "ablate")
    if run_summary["test"] is None:
        raise InputError(
            f"The test set of {run_directory.path} has not been scored. Rerun it with "
            "open_test=true first."
        )
    config = load_config(run_directory.config, {}).config
    overrides_by_component = _get_disabling_overrides(config, components)
    variant_configs = {
        component: _load_variant_config(run_directory, config, overrides)
        for component, overrides in overrides_by_component.items()
        if overrides
    }
    writer = ResultWriter.from_arguments(out, quiet)
    with writer.directory.lock_for_result("ablation", str(run_directory.path)):
        opening_notes = record_test_opening([run_directory])
        predictions, _ = load_predictions(run_directory, run_summary, "test")
        comparisons = {}
        for component in overrides_by_component:
            if component == "ensemble":
                variant = _predict_with_best_member(run_directory, run_summary)
            else:
                writer.terminal.print_message(f"\nWithout {component}", "bold")
                variant_path = writer.directory.path / f"without-{component}"
                result = run_once(variant_configs[component], variant_path, quiet)
                _check_same_split(run_directory, run_summary, result)
                variant, _ = load_predictions(OutputDirectory(result.folder), run_summary, "test")
            comparisons[component] = {
                "scores": compute_headline_metrics(variant, COMPARED_METRICS),
                "differences": compute_paired_differences(variant, predictions),
            }
        summary = build_summary(
            "ablation",
            run_summary["classes"],
            run_summary["data"],
            run_summary["positive_class"],
            test=compute_scores(predictions, run_summary["data"]) | {"without": comparisons},
            test_opened=count_test_openings([run_directory]) + len(opening_notes),
            seeds=run_summary["seeds"],
            notes=[SINGLE_SEED_NOTE, *opening_notes],
        )
        writer.replace_results(summary, predictions, config.report.figures)
    for component, comparison in comparisons.items():
        differences = format_differences(comparison["differences"])
        writer.terminal.print_message(f"Without {component}: {differences}")
    return writer.print_result(summary, run_directory.model)


def _get_disabling_overrides(config: Config, components: Sequence[str]) -> dict[str, Settings]:
    """Return the overrides that disable each of `components`, or each that the run used."""
    sizes = config.stages.sizes
    all_overrides: dict[str, Settings] = {
        "attention": {"model.squeeze_excite": False, "model.spatial_attention": False},
        "balancing": {"train.balance": "none"},
        "progressive": {"stages.sizes": [sizes[-1]] * len(sizes)},
        "ensemble": {},  # The best checkpoint's saved predictions need no training.
    }
    used_components = [
        component
        for component, overrides in all_overrides.items()
        if not overrides or _has_effect(config, overrides)
    ]
    for component in components:
        if component not in all_overrides:
            hint = format_suggestion(component, all_overrides)
            raise InputError(f"There is no component '{component}'. {hint}")
        if component not in used_components:
            raise InputError(
                f"The run did not use {component}. It used: {', '.join(used_components)}."
            )
    return {component: all_overrides[component] for component in components or used_components}


def _has_effect(config: Config, overrides: Settings) -> bool:
    return any(
        value != override
        for key, override in overrides.items()
        for value in config.get_possible_values(key)
    )


def _load_variant_config(
    run_directory: RunDirectory, config: Config, overrides: Settings
) -> ResolvedConfig:
    """Return the run's configuration with `overrides`, validated before any training starts."""
    fixed_members = [
        {key: value for key, value in member.items() if key not in overrides}
        for member in config.ensemble.fixed
    ]
    settings = load_settings(
        run_directory.config, overrides | {"ensemble.fixed": fixed_members, "open_test": True}
    )
    if "stages.sizes" in overrides and "train.batch_size" not in config.varied_keys:
        settings["train.batch_size"] = [plan.batch_size for plan in plan_stages(config)]
    run_started = run_directory.open_journal().get_events(RunStarted)[0]
    settings["preprocess.version"] = get_preprocess_version(run_started)
    if "stages.epochs" in run_started.defaults:
        settings.pop("stages.epochs", None)  # The variant is fitted to the same time limit.
    resolved = ResolvedConfig.from_settings(settings)
    get_task(resolved.config).check_search(resolved.config)
    return resolved


def _predict_with_best_member(run_directory: RunDirectory, summary: Summary) -> LabelledPredictions:
    assert summary["combiner"] is not None
    predictions, member_probabilities = load_predictions(run_directory, summary, "test")
    combiner = Combiner.model_validate(summary["combiner"]["alone"])
    probabilities = combiner.predict(member_probabilities[[summary["combiner"]["best_single"]]])
    return predictions.with_probabilities(probabilities, combiner.threshold)


def _check_same_split(run_directory: RunDirectory, summary: Summary, variant: Result) -> None:
    if variant.summary["split"] != summary["split"]:
        raise InputError(
            f"The data of {run_directory.path} has changed since it ran, or an earlier version "
            "split it differently. Restore the data, or repeat the run with a new --out."
        )
