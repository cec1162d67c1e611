"""The files of one examination, and their representation as a manifest row."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bubblenet.data.manifest import Sample, SplitName

MODALITIES = ("flair", "t1", "t1ce", "t2")
SEG = "seg"
REGIONS = ("whole", "core", "enhancing")  # Each region is a subset of the previous one.
MODALITY_BY_2023_SUFFIX = {"t2f": "flair", "t1n": "t1", "t1c": "t1ce", "t2w": "t2"}
DECATHLON = "decathlon"
LABELS_COLUMN = "mask_labels"  # In split.csv, if some masks have the Decathlon's labels.
# A file's kind is one of `MODALITIES`, or `SEG`.
KIND_BY_SUFFIX = (
    {kind: kind for kind in (*MODALITIES, SEG)} | MODALITY_BY_2023_SUFFIX | {"t1gd": "t1ce"}
)
FILE_NAME_PATTERN = re.compile(
    rf"(?:(.*)[-_. ])?({'|'.join(KIND_BY_SUFFIX)})\.nii(?:\.gz)?", re.IGNORECASE
)


def match_file_name(path: Path) -> re.Match[str] | None:
    """Match a BraTS file name. Group 1 is the case prefix and group 2 is the suffix.

    In Kaggle's copies, the parent directory has the BraTS name and the file has an arbitrary one.
    """
    return FILE_NAME_PATTERN.fullmatch(path.parent.name) or FILE_NAME_PATTERN.fullmatch(path.name)


@dataclass(frozen=True)
class Case:
    """One examination."""

    name: str
    files: dict[str, Path]  # By modality, plus `SEG` if the case has a mask.
    has_decathlon_labels: bool = False

    @classmethod
    def from_row(cls, row: Sample) -> Self:
        """Create the case that `to_row` encoded."""
        cells = dict(row.extras)
        other_files = {kind: Path(cells[kind]) for kind in (*MODALITIES[1:], SEG) if cells[kind]}
        files = {MODALITIES[0]: row.path, **other_files}
        return cls(cells["case"], files, cells.get(LABELS_COLUMN) == DECATHLON)

    def to_row(self, patient: str, split: SplitName | None, extra_cells: dict[str, str]) -> Sample:
        """Return a manifest row without a label, whose path is the FLAIR file."""
        other_files = {kind: str(self.files.get(kind, "")) for kind in (*MODALITIES[1:], SEG)}
        extras = {"case": self.name, **other_files, **extra_cells}
        if self.has_decathlon_labels:
            extras[LABELS_COLUMN] = DECATHLON
        elif extras.get(LABELS_COLUMN) == DECATHLON:
            extras[LABELS_COLUMN] = ""
        return Sample(self.files[MODALITIES[0]], "", patient, split, extras=tuple(extras.items()))

    @property
    def naming_scheme(self) -> str:
        """One of "2018", "2023", "decathlon" and "other".

        BraTS 2023 changed both the file suffixes and the label of the enhancing tumour.
        """
        if self.has_decathlon_labels:
            return DECATHLON
        match = match_file_name(self.files[MODALITIES[0]])
        if not match:
            return "other"
        return "2023" if match[2].lower() in MODALITY_BY_2023_SUFFIX else "2018"
