"""Select an ensemble from saved predictions, write its bundle, and score it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bubblenet.config.schema import Config
from bubblenet.config.sections.results import Ensemble
from bubblenet.data.audit.overlap import TrainingFingerprints
from bubblenet.ensembles.bundle import BundleMetadata, write_bundle
from bubblenet.ensembles.prediction_store import CandidateList, PredictionStore
from bubblenet.ensembles.selection import select_ensemble
from bubblenet.ensembles.validation_predictions import ValidationPredictions
from bubblenet.metrics.assessment import compute_headline_metrics
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.paired import compute_paired_differences
from bubblenet.metrics.positive_class import get_positive_index
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.summary import DataSummary, ResultKind, Scores, Summary
from bubblenet.tasks.classification.summary import build_summary, compute_scores

SUMMARY_MEMBER_FIELDS = {"run", "trial", "stage", "size", "flip_tta"}


class EnsembleBuilder:
    """An ensemble that is selected on construction, from validation predictions only.

    Args:
        candidates: The candidate members.
        validation_truth: The validation set's labels and groups.
        validation_probabilities: Each candidate's probabilities on the validation set.
        config: The configuration, with the `ensemble` settings.
        data_summary: The `data` entry of the summary.
        eligible_count: How many of the first candidates may be selected, or None for all.

    Attributes:
        selected_indices: The indices of the candidates that have a non-zero weight.
    """

    def __init__(
        self,
        candidates: CandidateList,
        validation_truth: LabelledPredictions,
        validation_probabilities: Probabilities,
        config: Config,
        data_summary: DataSummary,
        eligible_count: int | None = None,
    ) -> None:
        self._candidates = candidates
        self._validation_truth = validation_truth
        self._validation_probabilities = validation_probabilities
        self._config = config
        self._data_summary = data_summary
        self._objective = config.ensemble.objective or config.objective
        predictions = ValidationPredictions(
            validation_probabilities[:eligible_count],
            validation_truth.labels,
            validation_truth.groups,
            self._objective,
            config.seed,
        )
        self._selection = select_ensemble(
            predictions,
            self._resolve_ensemble_settings(),
            candidates.classes,
            candidates.milliseconds[:eligible_count],
        )
        member_indices = self._selection.member_indices

        single_combiner = self._selection.fitted_methods["single"].combiner
        single_weights = single_combiner.member_weights
        self._single_combiner = single_combiner.with_members(np.flatnonzero(single_weights))
        self._best_single_index = int(member_indices[single_weights.argmax()])

        combiner = self._selection.fitted_methods[self._selection.method].combiner
        nonzero_indices = np.flatnonzero(combiner.member_weights)
        self._combiner = combiner.with_members(nonzero_indices)
        self.selected_indices = member_indices[nonzero_indices]

    def write_bundle(
        self,
        output_directory: OutputDirectory,
        files: Mapping[str, bytes],
        training_fingerprints: TrainingFingerprints,
    ) -> None:
        """Write the bundle. `files` has the content of the selected members' files, by name."""
        metadata = BundleMetadata(
            classes=self._candidates.classes,
            members=[self._candidates.members[index] for index in self.selected_indices],
            combiner=self._combiner,
            synthetic=self._data_summary["synthetic"],
        )
        write_bundle(output_directory.model, metadata, files, training_fingerprints)

    def score_validation(self, output_directory: OutputDirectory) -> Scores:
        """Save the out-of-fold predictions, and return the summary's `val` entry."""
        probabilities_by_method = {
            name: method.out_of_fold_probabilities
            for name, method in self._selection.fitted_methods.items()
        }
        _, scores = self._score_split(
            output_directory,
            "val",
            self._validation_truth,
            self._validation_probabilities,
            probabilities_by_method,
        )
        return scores

    def score_test(
        self,
        output_directory: OutputDirectory,
        ground_truth: LabelledPredictions,
        candidate_probabilities: Probabilities,
    ) -> tuple[LabelledPredictions, Scores]:
        """Save the ensemble's test predictions, and return them with the summary's `test` entry."""
        member_probabilities = candidate_probabilities[self._selection.member_indices]
        probabilities_by_method = {
            name: method.combiner.predict(member_probabilities)
            for name, method in self._selection.fitted_methods.items()
        }
        return self._score_split(
            output_directory, "test", ground_truth, candidate_probabilities, probabilities_by_method
        )

    def build_summary(self, kind: ResultKind, notes: Sequence[str] = (), **entries: Any) -> Summary:
        """Return a summary that describes the ensemble, with the additional `entries`."""
        candidates = self._candidates
        config = self._config
        candidate_entries = [
            member.model_dump(include=SUMMARY_MEMBER_FIELDS) | {"backbone": member.name}
            for member in candidates.members
        ]
        weights = zip(self.selected_indices, self._combiner.member_weights.tolist(), strict=True)
        milliseconds = self._compute_inference_milliseconds()
        max_milliseconds = config.ensemble.max_milliseconds
        all_notes = list(notes)
        if max_milliseconds and milliseconds > max_milliseconds:
            all_notes.append(
                f"The model takes {milliseconds:.3g} ms per image, which exceeds "
                f"ensemble.max_milliseconds={max_milliseconds:g}."
            )
        return build_summary(
            kind,
            candidates.classes,
            self._data_summary,
            self._combiner.positive_class,
            objective=config.objective,
            ensemble=[candidate_entries[index] | {"weight": weight} for index, weight in weights],
            combiner=self._summarize_combiner(candidate_entries),
            milliseconds={"model": milliseconds, "candidates": candidates.milliseconds},
            seeds={"search": config.seed, "split": config.split.seed},
            split=candidates.split_digest,
            notes=all_notes,
            **entries,
        )

    def _resolve_ensemble_settings(self) -> Ensemble:
        # The candidates include the best of each image size, which must not raise the member count.
        run_count = len({member.run for member in self._candidates.members})
        settings = self._config.ensemble
        max_members = settings.max_members or self._config.max_member_count * run_count
        return settings.model_copy(update={"max_members": max_members})

    def _compute_inference_milliseconds(self) -> float:
        """Return the time per image. Members that share a forward pass count once."""
        candidates = self._candidates
        milliseconds_by_pass = {
            candidates.members[index].forward_pass_key: candidates.milliseconds[index]
            for index in self.selected_indices
        }
        return sum(milliseconds_by_pass.values())

    def _summarize_combiner(self, candidate_entries: list[dict[str, Any]]) -> dict[str, Any]:
        settings = self._config.ensemble
        is_binary = len(self._candidates.classes) == 2
        return {
            "method": self._selection.method,
            "objective": self._objective,
            "temperature": self._combiner.temperature,
            "threshold": self._combiner.threshold if is_binary else None,
            "sensitivity": settings.sensitivity,
            "positive": settings.positive,
            "candidates": candidate_entries,
            "best_single": self._best_single_index,
            # The temperature and threshold of the best single candidate.
            "alone": self._single_combiner.model_dump(),
        }

    def _score_split(
        self,
        output_directory: OutputDirectory,
        split: str,
        ground_truth: LabelledPredictions,
        candidate_probabilities: Probabilities,
        probabilities_by_method: dict[str, Probabilities],
    ) -> tuple[LabelledPredictions, Scores]:
        methods = self._selection.fitted_methods
        positive_index = get_positive_index(self._candidates.classes, self._combiner.positive_class)
        ground_truth = replace(ground_truth, positive_index=positive_index)
        predictions_by_method = {
            name: ground_truth.with_probabilities(probabilities, methods[name].combiner.threshold)
            for name, probabilities in probabilities_by_method.items()
        }
        predictions = predictions_by_method[self._selection.method]
        candidate_predictions = list(map(ground_truth.with_probabilities, candidate_probabilities))
        PredictionStore(output_directory.scored).save(split, predictions, candidate_probabilities)

        scores = compute_scores(predictions, self._data_summary)
        scores["by_method"] = {
            name: compute_headline_metrics(method_predictions)
            for name, method_predictions in predictions_by_method.items()
        }
        scores["by_candidate"] = list(map(compute_headline_metrics, candidate_predictions))
        if split == "test":
            best_single = candidate_predictions[self._best_single_index]
            scores["against_single"] = compute_paired_differences(predictions, best_single)
        return predictions, scores
