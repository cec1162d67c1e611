"""The `predict` and `evaluate` commands for a segmentation model."""

import csv
from dataclasses import replace
from itertools import compress
from pathlib import Path

from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.identity.patients import compute_id_digest
from bubblenet.data.manifest import Sample
from bubblenet.data.volumes.case import REGIONS, Case
from bubblenet.data.volumes.threads import map_in_threads
from bubblenet.errors import InputError
from bubblenet.experiment.result_writer import ResultWriter, create_summary
from bubblenet.experiment.split_summary import keep_test_split
from bubblenet.experiment.task import EvaluationRequest, PredictionRequest, get_task
from bubblenet.experiment.test_set_usage import find_runs_with_test_images, record_test_opening
from bubblenet.experiment.training_patients import SAME_ID_REASON, match_patients
from bubblenet.files import to_absolute_path, unescape_cell
from bubblenet.report.formatting import format_count
from bubblenet.report.terminal import Terminal
from bubblenet.storage.directories import SPLIT_FILE_NAME, Result
from bubblenet.storage.input_keys import compute_model_key
from bubblenet.tasks.segmentation.preparation import summarize_case_split
from bubblenet.tasks.segmentation.scores import score_cases
from bubblenet.tasks.segmentation.segmenter import VOLUME_TABLE_NAME, Segmenter
from bubblenet.tasks.segmentation.settings import TASK_NAME
from bubblenet.tasks.segmentation.volume_cache import profile_case

SEEN_PATIENT_REASON = "the model was trained or tuned on this patient"


def predict_masks(request: PredictionRequest) -> None:
    if request.by_patient or request.patient_pattern or request.overlays:
        raise InputError(
            "A segmentation model takes only --out. Remove --by-patient, --patient-pattern and "
            "--overlays."
        )
    terminal = Terminal()
    with terminal.show_live_status():
        results = Segmenter(request.model_directory).predict(
            request.paths,
            request.out,
            lambda done_count, total: terminal.set_status("Segmenting", done_count / total),
        )
    masks = format_count(len(results), "mask")
    directory = to_absolute_path(request.out)
    terminal.print_message(f"Wrote {masks} and {VOLUME_TABLE_NAME} to {directory}")


def evaluate_segmenter(request: EvaluationRequest) -> Result:
    """Score a model on the cases of a cohort that it was not trained or tuned on."""
    if request.class_mapping or request.against:
        raise InputError("--map and --against require a classification model. Remove them.")
    config = request.config
    model_directory = request.model_directory
    segmenter = Segmenter(model_directory)
    cases = list(map(Case.from_row, request.manifest.samples))
    cache_root = open_cache_root(config)
    profiles = map_in_threads(lambda index: profile_case(cases[index], cache_root), len(cases))
    digests = [profile.scans_digest for profile in profiles]
    samples = _exclude_seen_patients(
        request, [d in segmenter.metadata.training_digests for d in digests]
    )
    test_samples = [sample for sample in samples if sample.split == "test"]
    if not test_samples:
        raise InputError(
            "The model was trained or tuned on all of these patients. If their IDs only "
            "coincide with the training data's, set data.same_patient_ids=false."
        )
    writer = ResultWriter.from_arguments(request.out, request.quiet)
    directory = writer.directory
    subject = repr((model_directory, config.data.path))
    with directory.lock_for_result("evaluation", subject), writer.terminal.show_live_status():
        directory.check_inputs((compute_model_key(model_directory), profiles, samples))
        runs = find_runs_with_test_images(set(digests), [model_directory])
        opening_notes = record_test_opening(runs)
        writer.clear_results(get_task(config))
        writer.terminal.set_status(f"Segmenting {format_count(len(test_samples), 'case')}")
        data = keep_test_split(summarize_case_split(config, request.manifest, samples))
        notes = [
            f"{format_count(count, 'case')} excluded: {reason}."
            for reason, count in data["excluded"].items()
        ]
        scores = score_cases(segmenter.segment_brain, test_samples, directory, config.report.scans)
        summary = create_summary(
            "evaluation", TASK_NAME, REGIONS, data, test=scores, notes=notes + opening_notes
        )
        writer.write_report(summary, config.report.figures)
    return writer.print_result(summary, model_directory)


def _exclude_seen_patients(request: EvaluationRequest, is_seen: list[bool]) -> list[Sample]:
    """Return the cohort, with each sample either in the test split or excluded."""
    samples = request.manifest.samples
    training_ids = _read_training_ids(request.model_directory.parent)
    same_patient_ids = request.config.data.same_patient_ids
    has_known_id, _ = match_patients(samples, training_ids, same_patient_ids, is_seen)
    reasons = {sample.group: SAME_ID_REASON for sample in compress(samples, has_known_id)}
    reasons |= {sample.group: SEEN_PATIENT_REASON for sample in compress(samples, is_seen)}
    return [
        sample.with_exclusion(reasons[sample.group])
        if sample.group in reasons
        else replace(sample, split="test")
        for sample in samples
    ]


def _read_training_ids(run_directory: Path) -> list[str]:
    """Return the training and validation patients of a run's split.csv, as `kind:digest`."""
    split_path = run_directory / SPLIT_FILE_NAME
    try:
        with split_path.open(newline="", encoding="utf-8", errors="replace") as file:
            rows = [row for row in csv.DictReader(file) if row["split"] in ("train", "val")]
        return [f"patient:{compute_id_digest(unescape_cell(row['group']))}" for row in rows]
    except (OSError, KeyError, ValueError, csv.Error):  # The bundle is not in a run directory.
        return []
