"""The `evaluate` command: score a model on an external cohort, excluding its training data."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from bubblenet.data.cache.access import (
    make_cache_directory,
    open_cache_root,
    translate_write_errors,
)
from bubblenet.data.cache.spool import ImageSpool
from bubblenet.data.manifest import (
    ImageSource,
    Manifest,
    format_exclusions,
    format_items,
    normalize_value,
)
from bubblenet.data.splits import leakage_groups
from bubblenet.data.splits.split_file import write_split_file
from bubblenet.ensembles.bundle import Bundle
from bubblenet.ensembles.prediction_store import PredictionStore
from bubblenet.ensembles.predictions import Predictions
from bubblenet.ensembles.selection import check_positive_class
from bubblenet.errors import InputError, format_suggestion
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.split_summary import count_exclusions, measure_split
from bubblenet.experiment.task import EvaluationRequest, get_task
from bubblenet.experiment.test_set_usage import find_runs_with_test_images, record_test_opening
from bubblenet.hardware import count_usable_cpus
from bubblenet.metrics.paired import compute_paired_differences
from bubblenet.metrics.positive_class import resolve_positive_class
from bubblenet.report.formatting import format_count
from bubblenet.storage.directories import OutputDirectory, Result
from bubblenet.storage.input_keys import compute_model_key
from bubblenet.storage.summary import DataSummary, Scores
from bubblenet.tasks.classification.cohort_filter import (
    SEEN_IMAGE_REASON,
    FilteredCohort,
    filter_cohort,
)
from bubblenet.tasks.classification.explanations import explain_predictions
from bubblenet.tasks.classification.ground_truth import get_ground_truth, select_subgroup_columns
from bubblenet.tasks.classification.summary import build_summary, compute_scores
from bubblenet.tasks.classification.summary_upgrade import get_stored_positive_class

COHORT_FILE_NAME = "cohort.csv"
TUMOUR_SUFFIX_PATTERN = re.compile(r"[\W_]+tumou?rs?$")


def evaluate_models(request: EvaluationRequest) -> Result:
    """Score a model on a cohort, and compare it with `request.against` if that is set."""
    return _CohortEvaluator(request).evaluate_cohort()


class _CohortEvaluator:
    """One evaluation. The constructor validates the request and writes nothing."""

    def __init__(self, request: EvaluationRequest) -> None:
        config = request.config
        samples = request.manifest.samples
        self._config = config
        self._manifest = request.manifest
        self._bundles = _load_bundles(request)
        self._bundle = self._bundles[0]
        self._class_by_label = _match_classes(
            {sample.label for sample in samples}, self._bundle.classes, request.class_mapping
        )
        self._positive_class = _resolve_model_positive_class(self._bundle, config.ensemble.positive)
        self._subgroup_columns = select_subgroup_columns(samples, config.report.subgroups)
        self._writer = ResultWriter.from_arguments(request.out, request.quiet)
        self._directory = self._writer.directory
        self._terminal = self._writer.terminal
        if config.data.path and config.data.path.is_relative_to(self._directory.path):
            raise InputError(
                f"--out must not contain the cohort, got {self._directory.path}. "
                "Use a different --out."
            )

    def evaluate_cohort(self) -> Result:
        config = self._config
        model_directories = [bundle.directory for bundle in self._bundles]
        subject = repr((model_directories, config.data.path, sorted(self._class_by_label.items())))
        with (
            self._directory.lock_for_result("evaluation", subject),
            self._terminal.show_live_status(),
            _open_spool(self._bundles, open_cache_root(config)) as spool,
        ):
            cohort = filter_cohort(
                self._manifest, self._bundles, self._class_by_label, config, spool, self._terminal
            )
            model_keys = list(map(compute_model_key, model_directories))
            self._directory.check_inputs(
                (model_keys, cohort.samples, sorted(cohort.digests), config.ensemble)
            )
            data_summary = _summarize_cohort(self._manifest, cohort, self._bundle)
            self._report_exclusions(cohort, data_summary)
            opening_notes = record_test_opening(
                find_runs_with_test_images(cohort.digests, model_directories)
            )
            self._writer.clear_results(get_task(config))
            summary = build_summary(
                "evaluation",
                self._bundle.classes,
                data_summary,
                positive_class=self._positive_class,
                test=self._score_cohort(cohort, data_summary, spool),
                notes=opening_notes + _list_cohort_notes(data_summary, self._class_by_label),
            )
            self._writer.write_report(summary, config.report.figures)
        files = {"Predictions": self._directory.test_predictions}
        return self._writer.print_result(summary, self._bundle.directory, files)

    def _report_exclusions(self, cohort: FilteredCohort, data_summary: DataSummary) -> None:
        """Write cohort.csv and print the overlap. Raise InputError if every sample is excluded."""
        cohort_path = self._directory.path / COHORT_FILE_NAME
        write_split_file(cohort_path, cohort.samples)
        self._terminal.print_message(
            f"The model has seen {data_summary['overlap']:,} of "
            f"{format_count(len(cohort.samples), 'image')}."
        )
        if not cohort.test_samples:
            raise InputError(
                f"Every image was excluded; {cohort_path} lists the reasons."
                f"{format_exclusions(cohort.samples)} The model's classes are "
                f"{format_items(self._bundle.classes, 10)}. To rename a class of the cohort, "
                "pass --map FROM=TO."
            )

    def _score_cohort(
        self, cohort: FilteredCohort, data_summary: DataSummary, spool: ImageSpool
    ) -> Scores:
        """Save the first model's predictions, and return the summary's `test` entry."""
        samples = [replace(s, label=self._class_by_label[s.label]) for s in cohort.test_samples]
        ground_truth = get_ground_truth(
            samples, self._bundle.classes, self._subgroup_columns, self._positive_class
        )
        sources = [sample.source for sample in samples]
        with translate_write_errors(open_cache_root(self._config)):
            spool.decode_missing(sources, count_usable_cpus())
        tables = [self._predict_images(bundle, sources, spool) for bundle in self._bundles]
        predictions, *other_predictions = [
            ground_truth.with_probabilities(table.probabilities, table.threshold)
            for table in tables
        ]
        replace(tables[0], warnings=cohort.warnings).to_csv(self._directory.test_predictions)
        PredictionStore(self._directory.scored).save("test", predictions)

        scores = compute_scores(predictions, data_summary)
        scores["grad_cam"] = explain_predictions(
            self._bundle, samples, predictions, self._config, self._directory, spool.read_scans
        )
        if other_predictions:
            scores["against_other"] = compute_paired_differences(predictions, other_predictions[0])
        return scores

    def _predict_images(
        self, bundle: Bundle, sources: list[ImageSource], spool: ImageSpool
    ) -> Predictions:
        probabilities = bundle.predict_prepared(
            map(spool.read_views, sources),
            lambda done_count: self._terminal.set_prediction_progress(done_count, len(sources)),
        )
        return Predictions(bundle.classes, probabilities, bundle.threshold, sources, {})


def _load_bundles(request: EvaluationRequest) -> list[Bundle]:
    bundle = Bundle(request.model_directory)
    if not request.against:
        return [bundle]
    other_bundle = Bundle(request.against)
    if other_bundle.classes != bundle.classes:
        raise InputError(
            f"--against must have the model's classes ({format_items(bundle.classes, 10)}), got "
            f"{format_items(other_bundle.classes, 10)}."
        )
    return [bundle, other_bundle]


@contextmanager
def _open_spool(bundles: Sequence[Bundle], cache_root: Path) -> Iterator[ImageSpool]:
    directory = make_cache_directory(cache_root, "spool")
    with translate_write_errors(cache_root):
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    with file:
        yield ImageSpool(file, [view for bundle in bundles for view in bundle.views])


def _match_classes(
    labels: set[str], classes: Sequence[str], class_mapping: Mapping[str, str]
) -> dict[str, str]:
    """Map the cohort's labels to the model's classes, by `class_mapping` or else by name.

    Case is ignored. `glioma_tumor` matches `glioma`, provided that no other class matches.
    """
    for label, name in class_mapping.items():
        if label not in labels:
            raise InputError(
                f"The cohort has no class '{label}'. {format_suggestion(label, sorted(labels))}"
            )
        if name not in classes:
            raise InputError(f"The model has no class '{name}'. {format_suggestion(name, classes)}")
    class_by_label = dict(class_mapping)
    for normalize in (normalize_value, _remove_tumour_suffix):
        for label in sorted(labels - class_by_label.keys()):
            matches = [name for name in classes if normalize(name) == normalize(label)]
            if len(matches) == 1:
                class_by_label[label] = matches[0]
    return class_by_label


def _remove_tumour_suffix(text: str) -> str:
    return TUMOUR_SUFFIX_PATTERN.sub("", text.casefold())


def _resolve_model_positive_class(bundle: Bundle, configured_class: str | None) -> str | None:
    """Return the evaluation's `ensemble.positive` if it is set, and otherwise the model's."""
    if configured_class is not None:
        check_positive_class(configured_class, bundle.classes)
    name = configured_class or bundle.metadata.combiner.positive_class
    if name is None:
        # An earlier version stored it only in the summary beside the bundle.
        with suppress(OSError, ValueError, KeyError, TypeError):
            summary = OutputDirectory(bundle.directory.resolve().parent).read_summary()
            if summary["classes"] == bundle.classes:
                name = get_stored_positive_class(summary)
    return resolve_positive_class(bundle.classes, name)


def _summarize_cohort(manifest: Manifest, cohort: FilteredCohort, bundle: Bundle) -> DataSummary:
    return {
        "test": measure_split(cohort.samples, "test"),
        "overlap": sum(sample.reason == SEEN_IMAGE_REASON for sample in cohort.samples),
        "excluded": count_exclusions(cohort.samples),
        "patients_known": all(map(leakage_groups.has_patient, cohort.test_samples)),
        "patients_from": manifest.patients_from,
        "patients_guessed": manifest.patients_guessed,
        "coincident_ids": cohort.coincident_id_count,
        "warnings": dict(Counter(filter(None, cohort.warnings))),
        "synthetic": bundle.metadata.synthetic,
        "leaky": False,
    }


def _list_cohort_notes(data_summary: DataSummary, class_by_label: dict[str, str]) -> list[str]:
    notes = [
        f"{format_count(image_count, 'image')} excluded (listed in {COHORT_FILE_NAME}): {reason}."
        for reason, image_count in data_summary["excluded"].items()
    ]
    if data_summary["overlap"]:
        notes.append(
            "This cohort overlaps with the training data. Its remaining images may be from the "
            "same patients, so this is not an external validation."
        )
    if data_summary["coincident_ids"]:
        notes.append(
            f"The training data shares {format_count(data_summary['coincident_ids'], 'ID')} with "
            "this cohort. They were treated as different patients. If they are the same "
            "patients, set data.same_patient_ids=true."
        )
    notes += [
        f"{format_count(image_count, 'scored image')} with the warning '{warning}'; see "
        "test_predictions.csv."
        for warning, image_count in data_summary["warnings"].items()
    ]
    if not data_summary["patients_known"]:
        notes.append(
            "Patients are unknown, so the confidence intervals treat similar slices as one patient."
        )
    if data_summary["synthetic"]:
        notes.append("This model was trained only on synthetic phantoms, not on real scans.")
    mappings = [f"{label} to {name}" for label, name in class_by_label.items() if label != name]
    if mappings:
        notes.append(f"Labels were mapped to the model's classes: {', '.join(mappings)}.")
    return notes
