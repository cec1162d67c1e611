"""Select the ensemble, write its bundle, and only then open the test set."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bubblenet.ensembles.bundle import Bundle
from bubblenet.ensembles.members import FeatureMember, FineTunedMember
from bubblenet.ensembles.prediction_store import CandidateList, PredictionStore
from bubblenet.ensembles.predictions import Predictions
from bubblenet.experiment.result_writer import ResultWriter
from bubblenet.experiment.search_runner import RunContext
from bubblenet.experiment.task import get_task
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.events import RunStarted, StageFinished
from bubblenet.storage.summary import Summary
from bubblenet.tasks.classification.ensemble_builder import EnsembleBuilder
from bubblenet.tasks.classification.explanations import explain_predictions
from bubblenet.tasks.classification.ground_truth import get_ground_truth
from bubblenet.tasks.classification.preparation import PreparedImages

TIMING_IMAGE_COUNT = 16


class OpenedTestSet(NamedTuple):
    ground_truth: LabelledPredictions
    rows: NDArray[np.int64]  # In the image cache.


class ClassifierSearch(Protocol):
    """A finished search whose results classify images.

    Attributes:
        eligible_count: How many of the first members may be selected, or None for all.
    """

    eligible_count: int | None

    def load_intact_members(self) -> tuple[list[StageFinished], Probabilities]:
        """Return the candidates for the ensemble, and their validation probabilities."""

    def create_member(self, result: StageFinished) -> FineTunedMember | FeatureMember:
        """Return the bundle's description of a candidate."""

    def predict_members(
        self, results: Sequence[StageFinished], rows: NDArray[np.int64], use_workers: bool
    ) -> tuple[Probabilities, list[float]]:
        """Return each member's probabilities for `rows`, and its milliseconds per image."""

    def build_summary_entries(self, test_set: OpenedTestSet | None) -> dict[str, Any]:
        """Return the entries of the summary that describe the search."""


def finalize_run(
    prepared: PreparedImages, search: ClassifierSearch, context: RunContext
) -> Summary:
    """Write the bundle and the predictions, and return the run's summary."""
    config = prepared.config
    classes = prepared.data.classes
    run_directory = context.run_directory
    results, validation_probabilities = search.load_intact_members()
    candidates = CandidateList(
        classes=classes,
        split_digest=context.journal.get_events(RunStarted)[0].data_digest,
        members=[
            search.create_member(result).with_probe(len(classes), run_directory.stages)
            for result in results
        ],
        milliseconds=[0] * len(results),
    )
    if config.ensemble.max_milliseconds or not config.open_test:
        rows = prepared.data.train.rows[:TIMING_IMAGE_COUNT]
        _, candidates.milliseconds = search.predict_members(results, rows, use_workers=False)
    builder = EnsembleBuilder(
        candidates,
        prepared.val,
        validation_probabilities,
        config,
        prepared.data_summary,
        search.eligible_count,
    )
    files: dict[str, bytes] = {}
    for index in builder.selected_indices:
        files |= candidates.members[index].read_files(run_directory.stages)
    ResultWriter(run_directory).clear_results(get_task(config))
    builder.write_bundle(run_directory, files, prepared.training_fingerprints)
    validation_scores = builder.score_validation(run_directory)

    test_scores = None
    opened_test_set = None
    if config.open_test:
        test_set = prepared.test.open(context.record_test_opening)
        rows = test_set.subset.rows
        ground_truth = get_ground_truth(
            test_set.rows, classes, prepared.subgroups, config.ensemble.positive
        )
        opened_test_set = OpenedTestSet(ground_truth, rows)
        probabilities, milliseconds = search.predict_members(results, rows, use_workers=True)
        if not any(candidates.milliseconds):  # Otherwise report the times that the limit used.
            candidates.milliseconds = milliseconds
        predictions, test_scores = builder.score_test(run_directory, ground_truth, probabilities)
        bundle = Bundle(run_directory.model)
        sources = [sample.source for sample in test_set.rows]
        warnings = [prepared.warnings[row] for row in rows]
        table = Predictions(
            classes, predictions.probabilities, bundle.threshold, sources, {}, warnings
        )
        table.to_csv(run_directory.test_predictions)
        test_scores["grad_cam"] = explain_predictions(
            bundle, test_set.rows, predictions, config, run_directory
        )
    PredictionStore(run_directory.scored).save_candidates(candidates)
    return builder.build_summary(
        "run",
        test=test_scores,
        val=validation_scores,
        test_opened=context.count_test_openings(),
        **search.build_summary_entries(opened_test_set),
    )
