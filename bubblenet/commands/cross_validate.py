"""Cross-validation: a run for each fold of the patients, with their test predictions pooled."""

import csv
from pathlib import Path

from bubblenet.commands.run import run_once
from bubblenet.config.layers import Settings, load_settings
from bubblenet.config.resolved import ResolvedConfig, load_config
from bubblenet.errors import InputError
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.results import load_summary
from bubblenet.experiment.split_summary import keep_test_split
from bubblenet.metrics.assessment import compute_headline_metrics
from bubblenet.metrics.labelled_predictions import LabelledPredictions, concatenate_predictions
from bubblenet.report.formatting import list_search_notes
from bubblenet.storage.directories import OutputDirectory, Result, RunDirectory
from bubblenet.storage.summary import Summary
from bubblenet.tasks.classification.summary import build_summary, compute_scores, load_predictions

POOLING_TIME_FRACTION = 0.02  # Reserved from --minutes.
NESTED_NOTE = "In each of {} folds, every choice was made without that fold's test images."
RETRAINED_NOTE = (
    "Not nested: the first of {} folds searched, and each other fold retrained its best candidate. "
    "Their test patients influenced that choice, so the scores may be optimistic."
)


def cross_validate(resolved: ResolvedConfig, out: str | Path, retrain: bool, quiet: bool) -> Result:
    """Run every fold in a subdirectory of `out`.

    With `retrain`, only the first fold searches, and the others train its best candidate.
    """
    config = resolved.config
    fold_count = config.split.folds
    assert fold_count is not None
    config.task_settings.check_command("--folds", "Run each fold with --set split.fold=N.")
    if not config.open_test:
        raise InputError("--folds scores every patient, so it cannot be used with open_test=false.")
    if retrain:
        config.task_settings.check_command(
            "--retrain", "Remove it: every fold runs its own search."
        )
    retrain = retrain and not config.ensemble.fixed  # Fixed members involve no search.
    writer = ResultWriter.from_arguments(out, quiet)
    directory = writer.directory
    results: list[Result] = []
    with directory.lock_for_result("cross-validation", repr((fold_count, retrain))):
        budget = _compute_fold_budget(resolved, directory.path, fold_count, retrain)
        resolved = resolved.with_overrides(budget)
        for fold in range(1, fold_count + 1):
            writer.terminal.print_message(f"\nFold {fold} of {fold_count}", "bold")
            fold_config = resolved.with_overrides({"split.fold": fold})
            results.append(run_once(fold_config, directory.path / f"fold-{fold}", quiet))
            if retrain and fold == 1:
                best_params = results[0].summary["search"]["best"]["params"]
                config_path = RunDirectory(results[0].folder).config
                resolved = load_config(config_path, {"ensemble.fixed": [best_params]})
        summary, predictions = _pool_folds(results, retrain)
        writer.replace_results(summary, predictions, config.report.figures)
    return writer.print_result(summary, results[0].model)


def _pool_folds(results: list[Result], retrain: bool) -> tuple[Summary, LabelledPredictions]:
    first_summary = load_summary(OutputDirectory(results[0].folder))
    fold_predictions = [
        load_predictions(OutputDirectory(result.folder), first_summary, "test")[0]
        for result in results
    ]
    predictions = concatenate_predictions(fold_predictions, _read_test_patients(results))
    data = keep_test_split(first_summary["data"])
    data["test"] = {"images": len(predictions), "groups": int(predictions.groups.max()) + 1}
    data["fold"] = None
    scores = compute_scores(predictions, data)
    scores["by_fold"] = [compute_headline_metrics(fold) for fold in fold_predictions]
    scores["nested"] = not retrain
    notes = [(RETRAINED_NOTE if retrain else NESTED_NOTE).format(len(results))]
    for fold, result in enumerate(results, 1):
        fold_notes = result.summary["notes"] + list_search_notes(result.summary)
        notes += [f"Fold {fold}: {note}" for note in fold_notes]
    summary = build_summary(
        "cross-validation",
        first_summary["classes"],
        data,
        first_summary["positive_class"],
        test=scores,
        test_opened=max(result.summary["test_opened"] for result in results),
        seeds=first_summary["seeds"],
        notes=notes,
    )
    return summary, predictions


def _compute_fold_budget(
    resolved: ResolvedConfig, directory: Path, fold_count: int, retrain: bool
) -> Settings:
    """Return each fold's limits. A resume that sets no budget keeps the stored one."""
    config = resolved.config
    minutes = config.minutes and config.minutes * (1 - POOLING_TIME_FRACTION) / fold_count
    budget = {"minutes": minutes, "trials": config.trials}
    first_config_path = RunDirectory(directory / "fold-1").config
    if not first_config_path.exists():
        return budget
    stored_settings = load_settings(first_config_path, {})
    stored_budget = {key: stored_settings[key] for key in budget}
    if not resolved.has_explicit_budget:
        return stored_budget
    if retrain and budget != stored_budget and (directory / "fold-2").exists():
        raise InputError(
            f"The first fold in {directory} has selected a candidate, and another budget could "
            "change it. Give the same budget, or another --out."
        )
    return budget


def _read_test_patients(results: list[Result]) -> list[str]:
    """Return the patient of each test image. A split by slice has a patient in several folds."""
    patients = []
    fold_by_image: dict[tuple[str, str | None], Path] = {}
    for result in results:
        split_path = RunDirectory(result.folder).split
        with split_path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
            rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
        for row in rows:
            fold = fold_by_image.setdefault((row["path"], row.get("slice")), result.folder)
            if fold != result.folder:
                raise InputError(
                    f"{fold} and {result.folder} share test images, because different versions of "
                    "bubblenet split them. Start the cross-validation again with a new --out."
                )
            patients.append(row["group"])
    return patients
