"""A result's saved predictions, from which reports, refits and paired tests are computed."""

import io
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import ValidationError

from bubblenet.ensembles.members import AnyMember
from bubblenet.errors import InputError
from bubblenet.files import write_bytes, write_text
from bubblenet.metrics.labelled_predictions import LabelledPredictions
from bubblenet.metrics.scores import Probabilities
from bubblenet.storage.formats import check_format_version
from bubblenet.storage.stored_model import StoredModel, store_as

PREDICTIONS_FORMAT = 2
ARRAY_FIELDS = ("labels", "groups", "probabilities", "thresholds")


class CandidateList(StoredModel):
    """The checkpoints that an ensemble is selected from, as stored in members.json.

    Attributes:
        split_digest: A digest of the images, their labels and their splits.
        milliseconds: Each member's inference time per image, or 0 if it has not been measured.
    """

    format: int = PREDICTIONS_FORMAT
    classes: list[str]
    split_digest: Annotated[str, store_as("split")]
    members: list[AnyMember]
    milliseconds: list[float]


class PredictionStore:
    """A directory with the candidate list and an .npz file for each of `val` and `test`.

    Patients are stored as indices, not as IDs.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._candidates_path = directory / "members.json"

    def has_split(self, split: str) -> bool:
        return self._get_split_path(split).exists()

    def save(
        self,
        split: str,
        predictions: LabelledPredictions,
        member_probabilities: Probabilities | None = None,
    ) -> None:
        """Save the ensemble's `predictions` for `split`, and optionally those of each candidate."""
        arrays: dict[str, Any] = {name: getattr(predictions, name) for name in ARRAY_FIELDS} | {
            "format": PREDICTIONS_FORMAT,
            "members": np.empty(0) if member_probabilities is None else member_probabilities,
            "columns": np.array(list(predictions.subgroups), str),
            "subgroups": np.array(list(predictions.subgroups.values()), str),
        }
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        self._directory.mkdir(exist_ok=True)
        write_bytes(self._get_split_path(split), buffer.getvalue())

    def load(
        self, split: str, positive_index: int | None = None
    ) -> tuple[LabelledPredictions, Probabilities]:
        """Load the ensemble's predictions for `split`, and each candidate's probabilities.

        Raises:
            InputError: The file is missing or corrupt, or has a newer format version.
        """
        path = self._get_split_path(split)
        try:
            with np.load(path) as file:
                arrays = dict(file)
        except Exception:  # The exception type depends on which part of the file is corrupt.
            raise _create_unreadable_file_error(path) from None
        check_format_version(int(arrays["format"]), PREDICTIONS_FORMAT, self._directory)
        predictions = LabelledPredictions(
            **{name: arrays[name] for name in ARRAY_FIELDS},
            subgroups=dict(zip(arrays["columns"].tolist(), arrays["subgroups"], strict=True)),
            positive_index=positive_index,
        )
        return predictions, arrays["members"]

    def save_candidates(self, candidates: CandidateList) -> None:
        write_text(self._candidates_path, candidates.model_dump_json(indent=1))

    def load_candidates(self) -> CandidateList:
        try:
            candidates = CandidateList.model_validate_json(self._candidates_path.read_bytes())
        except (OSError, ValidationError):
            raise _create_unreadable_file_error(self._candidates_path) from None
        check_format_version(candidates.format, PREDICTIONS_FORMAT, self._directory)
        return candidates

    def _get_split_path(self, split: str) -> Path:
        return self._directory / f"{split}.npz"


def _create_unreadable_file_error(path: Path) -> InputError:
    return InputError(f"{path} is missing or corrupt. Pass the full directory of a completed run.")
