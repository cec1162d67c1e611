"""The results of `Bundle.predict`, by image and by patient."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bubblenet.data.identity.patients import assign_patients, compile_pattern
from bubblenet.data.manifest import ImageSource, Sample, format_items
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.errors import InputError, translate_storage_errors
from bubblenet.files import write_table
from bubblenet.metrics.labelled_predictions import compute_group_means, predict_labels
from bubblenet.metrics.scores import Probabilities

PATIENT_PATTERN_HINT = (
    "Pass a regular expression that captures the patient ID in each path, such as "
    r"'(P\d+)_' or '([^/]+)/'."
)


@dataclass(frozen=True)
class _PredictionTable:
    classes: list[str]
    probabilities: Probabilities
    threshold: float

    @property
    def labels(self) -> list[str]:
        """The predicted class of each row."""
        return [self.classes[index] for index in predict_labels(self.probabilities, self.threshold)]

    @translate_storage_errors()
    def _write_csv(
        self, path: str | Path, key_column: str, keys: Sequence[Any], **extra_columns: Any
    ) -> None:
        header = [key_column, "label", *(f"p_{name}" for name in self.classes), *extra_columns]
        probability_columns = self.probabilities.round(8).T.tolist()
        columns = [map(str, keys), self.labels, *probability_columns, *extra_columns.values()]
        write_table(Path(path), header, zip(*columns, strict=True))


@dataclass(frozen=True)
class PatientPredictions(_PredictionTable):
    """Predictions with a row for each patient, as `Predictions.by_patient` returns them.

    Attributes:
        classes: The class names.
        probabilities: The mean over each patient's images, of shape (patients, classes).
        threshold: For two classes, the decision threshold on the second class's probability.
        labels: The predicted class of each patient.
        patients: The patient IDs, in sorted order.
        images: The number of images of each patient.
        first_paths: Each patient's first file. It identifies a patient whose ID comes from a file
            header, since such IDs are replaced by numbers.
        warnings: For each patient, a message with the number of images that have a warning, or "".

    Example:
        >>> by_patient = model.predict("new_scans/").by_patient()
        >>> dict(zip(by_patient.patients, by_patient.labels))
    """

    patients: list[str]
    images: list[int]
    first_paths: list[Path]
    warnings: list[str]

    def to_csv(self, path: str | Path) -> None:
        """Write the columns `patient`, `label`, `p_<class>`, `images`, `first_path`, `warning`.

        Args:
            path: The output file, which is replaced atomically. Its directory must exist.

        Raises:
            RunError: The file system is full, read-only or inaccessible.
        """
        self._write_csv(
            path,
            "patient",
            self.patients,
            images=self.images,
            first_path=map(str, self.first_paths),
            warning=self.warnings,
        )


@dataclass(frozen=True)
class Predictions(_PredictionTable):
    """Predictions with a row for each image or slice, as `Bundle.predict` returns them.

    Attributes:
        classes: The class names.
        probabilities: Calibrated probabilities of shape (rows, classes).
        threshold: For two classes, the decision threshold on the second class's probability.
        labels: The predicted class of each row.
        paths: The file of each row.
        slices: The slice index of each row, or None for a 2D image.
        sources: The file and slice index of each row.
        unreadable: The reason why a file has no row, by path.
        warnings: A warning for each row, such as "blank image", or "".

    Example:
        >>> predictions = bubblenet.load("runs/first/model").predict("new_scans/")
        >>> print(predictions.paths, predictions.labels, predictions.probabilities)
        >>> predictions.to_csv("predictions.csv")
    """

    sources: list[ImageSource]
    unreadable: dict[Path, str]
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.warnings:
            self.warnings.extend([""] * len(self.sources))

    @property
    def paths(self) -> list[Path]:
        """The file of each row."""
        return [source.path for source in self.sources]

    @property
    def slices(self) -> list[int | None]:
        """The slice index of each row, or None for a 2D image."""
        return [source.slice for source in self.sources]

    def to_csv(self, path: str | Path) -> None:
        """Write the columns `path`, `label`, `p_<class>`, `slice` (for volumes) and `warning`.

        Args:
            path: The output file, which is replaced atomically. Its directory must exist.

        Raises:
            RunError: The file system is full, read-only or inaccessible.
        """
        has_volumes = any(index is not None for index in self.slices)
        slice_column = {"slice": self.slices} if has_volumes else {}
        self._write_csv(path, "path", self.paths, **slice_column, warning=self.warnings)

    def by_patient(self, pattern: str | None = None) -> PatientPredictions:
        r"""Average the probabilities over each patient's images.

        Args:
            pattern: A regular expression that captures the patient ID in each path, relative to
                the paths' common directory. By default, patients are identified from the file
                headers, and each volume is one patient.

        Returns:
            A row for each patient.

        Raises:
            InputError: `pattern` is invalid, or the patient of an image cannot be identified.

        Example:
            >>> predictions.by_patient(r"(P\d+)_").to_csv("patients.csv")
        """
        patient_by_path = identify_patients(self.paths, pattern)
        unidentified_paths = [str(path) for path, patient in patient_by_path.items() if not patient]
        if unidentified_paths:
            raise InputError(
                f"Cannot identify the patient of {format_items(unidentified_paths, 3)}. "
                f"{PATIENT_PATTERN_HINT}"
            )
        patients, first_rows, groups = np.unique(
            [patient_by_path[path] for path in self.paths], return_index=True, return_inverse=True
        )
        warning_counts = np.bincount(groups, [bool(warning) for warning in self.warnings])
        return PatientPredictions(
            classes=self.classes,
            probabilities=compute_group_means(groups, self.probabilities),
            threshold=self.threshold,
            patients=patients.tolist(),
            images=np.bincount(groups).tolist(),
            first_paths=[self.sources[row].path for row in first_rows],
            warnings=[
                f"images with a warning: {count:.0f}" if count else "" for count in warning_counts
            ],
        )


def identify_patients(paths: Sequence[Path], pattern: str | None) -> dict[Path, str]:
    """Return the patient ID of each path, or "" for a path whose patient is unknown.

    `pattern` is matched against the paths relative to their common directory. Without it, the IDs
    come from file headers and volumes. Raises InputError if no patient can be identified.
    """
    samples = [Sample(path, "") for path in dict.fromkeys(paths)]
    headers = HeaderCache()
    root = Path(os.path.commonpath([path.parent for path in paths]))
    compiled_pattern = compile_pattern(pattern) if pattern else None
    samples = assign_patients(samples, root, compiled_pattern, headers, {}).samples
    if any(sample.group for sample in samples):
        return {sample.path: sample.group for sample in samples}
    # `assign_patients` ignores an ID that all files have, since in a training set it is an
    # anonymiser's placeholder. At inference, the files may belong to a single examination.
    examinations = {(headers[path].private_id, headers[path].study) for path in paths}
    patient_id, study_id = next(iter(examinations))
    if len(examinations) > 1 or not (patient_id and study_id):
        raise InputError(f"Cannot identify the patient of any image. {PATIENT_PATTERN_HINT}")
    return dict.fromkeys(paths, "anon-0001")
