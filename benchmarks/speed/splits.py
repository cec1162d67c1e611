"""The patient-level split that all arms of a seed share."""

import csv
import hashlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from arms import ArmFailedError
from machine import build_environment

from bubblenet.files import unescape_cell


@dataclass(frozen=True, order=True)
class Sample:
    path: str
    label: str
    patient: str
    split: str


class Split:
    """The included samples of a split.csv, sorted by path."""

    def __init__(self, path: Path) -> None:
        self.samples = sorted(
            Sample(row["path"], row["label"], row["group"], row["split"])
            for row in read_table(path)
            if row["split"] != "excluded"
        )
        self.classes = sorted({sample.label for sample in self.samples})

    def list_samples(self, split_name: str) -> list[Sample]:
        return [sample for sample in self.samples if sample.split == split_name]

    def list_examples(self, split_name: str) -> list[tuple[str, int]]:
        """Return the path and class index of each sample in a split."""
        samples = self.list_samples(split_name)
        return [(sample.path, self.classes.index(sample.label)) for sample in samples]

    @property
    def digest(self) -> str:
        """A hash that uses file names, not paths, so that the data can move between arms."""
        rows = [
            (Path(sample.path).name, sample.label, sample.patient, sample.split)
            for sample in self.samples
        ]
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]

    def encode_test_set(self) -> dict[str, np.ndarray]:
        """Return each test image's class and patient as indices, which do not reveal the IDs."""
        samples = self.list_samples("test")
        indices: dict[str, int] = {}
        patients = [indices.setdefault(sample.patient, len(indices)) for sample in samples]
        labels = [self.classes.index(sample.label) for sample in samples]
        return {"labels": np.array(labels, np.int16), "patients": np.array(patients, np.int32)}


def create_split(table: Path, seed: int, output_directory: Path, cache_directory: Path) -> Split:
    """Run `bubblenet audit`, with a separate cache so that no arm starts with a warm one."""
    command = [sys.executable, "-m", "bubblenet", "audit", str(table)]
    command += ["--out", str(output_directory), "--set", f"split.seed={seed}"]
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    process = subprocess.run(
        command,
        cwd=output_directory.parent,
        env=build_environment(BUBBLENET_CACHE=cache_directory),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise ArmFailedError(f"the audit failed: {process.stderr.strip()}")
    return Split(output_directory / "split.csv")


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [
            {column: unescape_cell(cell) for column, cell in row.items()}
            for row in csv.DictReader(file)
        ]
