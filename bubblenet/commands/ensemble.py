"""The `ensemble` command: select a new ensemble from the saved predictions of finished runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bubblenet.config.layers import flatten_settings
from bubblenet.config.resolved import load_config
from bubblenet.config.schema import Config
from bubblenet.data.manifest import format_items
from bubblenet.ensembles.bundle import Bundle
from bubblenet.ensembles.members import Member
from bubblenet.ensembles.prediction_store import CandidateList, PredictionStore
from bubblenet.ensembles.selection import check_ensemble_settings
from bubblenet.errors import InputError
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.results import load_finished_run
from bubblenet.experiment.task import get_stored_task, get_task
from bubblenet.experiment.test_set_usage import count_test_openings, record_test_opening
from bubblenet.experiment.training_patients import load_identifiers, save_identifiers
from bubblenet.files import to_absolute_path
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.directories import Result, RunDirectory
from bubblenet.storage.summary import Summary
from bubblenet.tasks.classification.ensemble_builder import EnsembleBuilder
from bubblenet.train.checkpoints import CorruptCheckpointError

MUTABLE_KEY_PREFIXES = ("ensemble.", "report.figures", "open_test", "seed")
TRAINING_KEYS = ("ensemble.members", "ensemble.fixed")  # These decide which checkpoints exist.


def refit_ensemble(
    run_paths: Sequence[str | Path], out: str | Path, settings: Mapping[str, Any], quiet: bool
) -> Result:
    unique_paths = dict.fromkeys(to_absolute_path(path).resolve() for path in run_paths)
    if not unique_paths:
        raise InputError("Give at least one run directory.")
    runs, summaries = zip(
        *(load_finished_run(path, "ensemble") for path in unique_paths), strict=True
    )
    config = _load_ensemble_config(runs[0], settings)
    candidates = _concatenate_candidates(runs)
    is_positive_set = "ensemble.positive" in flatten_settings(settings)
    check_ensemble_settings(config.ensemble, candidates.classes, is_resumed=not is_positive_set)
    if not is_positive_set:
        _check_same_positive_class(summaries)
    untested_paths = [
        str(run.path) for run in runs if not PredictionStore(run.scored).has_split("test")
    ]
    if untested_paths and settings.get("open_test"):
        raise InputError(
            f"There are no test predictions in {format_items(untested_paths)}. Resume each run "
            "with open_test=true."
        )
    should_test = config.open_test and not untested_paths

    writer = ResultWriter.from_arguments(out, quiet)
    directory = writer.directory
    with directory.lock_for_result("ensemble", repr(sorted(run.path for run in runs))):
        members = [member.model_dump() for member in candidates.members]
        directory.check_inputs((candidates.split_digest, members, config.ensemble, config.seed))
        builder = EnsembleBuilder(
            candidates, *_concatenate_predictions(runs, "val"), config, summaries[0]["data"]
        )
        files: dict[str, bytes] = {}
        for index in builder.selected_indices:
            member = candidates.members[index]
            files |= _read_member_files(runs[member.run], member)
        training_fingerprints = Bundle(runs[0].model).load_training_fingerprints()
        opening_notes = record_test_opening(runs) if should_test else []
        opening_count = count_test_openings(runs)
        if len(opening_notes) == len(runs):  # No journal could record this opening.
            opening_count += 1
        writer.clear_results(get_task(config))
        builder.write_bundle(directory, files, training_fingerprints)
        save_identifiers(directory.path, load_identifiers(runs[0].path))
        validation_scores = builder.score_validation(directory)
        test_scores = None
        if should_test:
            _, test_scores = builder.score_test(directory, *_concatenate_predictions(runs, "test"))
        summary = builder.build_summary(
            "ensemble",
            _list_leak_notes(summaries) + opening_notes,
            test=test_scores,
            val=validation_scores,
            test_opened=opening_count,
        )
        writer.write_report(summary, config.report.figures)
    return writer.print_result(summary, directory.model)


def _load_ensemble_config(run: RunDirectory, settings: Mapping[str, Any]) -> Config:
    config = load_config(run.config, {"open_test": True, **settings}).config
    for key in flatten_settings(settings):
        if not key.startswith(MUTABLE_KEY_PREFIXES) or key in TRAINING_KEYS:
            raise InputError(
                f"{key} cannot change without training again. Use 'bubblenet run' for that, or "
                "ensemble.max_members for a smaller model."
            )
    return config


def _check_same_positive_class(summaries: Sequence[Summary]) -> None:
    names = {str(summary["positive_class"]) for summary in summaries}
    if len(names) > 1:
        raise InputError(
            f"The runs have different positive classes: {format_items(sorted(names))}. "
            "Select one with --set ensemble.positive=CLASS."
        )


def _list_leak_notes(summaries: Sequence[Summary]) -> list[str]:
    notes = set()
    for summary in summaries:
        notes.update(get_stored_task(summary).presenter.list_leak_notes(summary))
    return sorted(notes)


def _concatenate_candidates(runs: Sequence[RunDirectory]) -> CandidateList:
    candidate_lists = [PredictionStore(run.scored).load_candidates() for run in runs]
    members = []
    milliseconds = []
    for index, candidates in enumerate(candidate_lists):
        if candidates.split_digest != candidate_lists[0].split_digest:
            raise InputError(
                f"{runs[0].path} and {runs[index].path} differ in their images, labels or split, "
                "so one may have trained on the other's test patients. Combine only runs with "
                "the same data and split settings."
            )
        members += [member.model_copy(update={"run": index}) for member in candidates.members]
        milliseconds += candidates.milliseconds
    return candidate_lists[0].model_copy(update={"members": members, "milliseconds": milliseconds})


def _concatenate_predictions(
    runs: Sequence[RunDirectory], split: str
) -> tuple[LabelledPredictions, Probabilities]:
    """Return the ground truth of `split`, and the probabilities of every run's candidates."""
    predictions, probabilities = zip(
        *(PredictionStore(run.scored).load(split) for run in runs), strict=True
    )
    return predictions[0], np.concatenate(probabilities)


def _read_member_files(run: RunDirectory, member: Member) -> dict[str, bytes]:
    try:
        return member.read_files(run.stages)
    except CorruptCheckpointError as error:
        raise InputError(
            f"{run.path} has no usable checkpoint of trial {member.trial} at {member.size} px: "
            f"{error}. Restore its checkpoints directory or, if it was interrupted, finish the run."
        ) from None
