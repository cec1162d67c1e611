"""Build the summary of a classification result, and load its saved predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

from bubblenet.ensembles.prediction_store import PredictionStore
from bubblenet.experiment.result_writer import create_summary
from bubblenet.metrics.assessment import assess_predictions
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.positive_class import get_positive_index, resolve_positive_class
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.summary import DataSummary, ResultKind, Scores, Summary
from bubblenet.tasks.classification.settings import TASK_NAME


def build_summary(
    kind: ResultKind,
    classes: Sequence[str],
    data: DataSummary,
    positive_class: str | None = None,
    **entries: Any,
) -> Summary:
    """Return a summary with `entries`. `positive_class` is inferred if it is None."""
    positive_class = resolve_positive_class(classes, positive_class)
    return create_summary(kind, TASK_NAME, classes, data, positive_class=positive_class, **entries)


def load_predictions(
    directory: OutputDirectory, summary: Mapping[str, Any], split: str
) -> tuple[LabelledPredictions, Probabilities]:
    """Return the ensemble's and the candidates' predictions, with `summary`'s positive class."""
    positive_index = get_positive_index(summary["classes"], summary["positive_class"])
    return PredictionStore(directory.scored).load(split, positive_index)


def compute_scores(predictions: LabelledPredictions, data: DataSummary) -> Scores:
    """Return the `test` or `val` entry of a summary."""
    has_patient_ids = data["patients_known"] and not data["leaky"]
    return {"leaky": data["leaky"], **assess_predictions(predictions, has_patient_ids)}
