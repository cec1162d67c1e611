"""Detect Medical Segmentation Decathlon masks, which swap the BraTS labels 1 and 2."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from bubblenet.data.volumes.case import DECATHLON, SEG, Case
from bubblenet.data.volumes.nifti_io import read_volume

SAMPLE_SIZE = 8  # The approximate number of masks that are read for each naming scheme.
MIN_SURFACE_FRACTION = 2 / 3

_DECATHLON_NAME = re.compile(r"BRATS_\d{3}(?!\d)")
_DECATHLON_DIRECTORY = re.compile(r"Task0*1_BrainTumou?r|labelsT[rs]", re.I)
_BRATS_NAME = re.compile(r"brats-[a-z]+-\d+-\d{3}|brats(1[789]|20(21)?)_.+", re.I)
_OEDEMA = re.compile(r"o?edema", re.I)


def find_decathlon_cases(cases: Sequence[Case]) -> set[str]:
    """Return the names of the cases whose masks have 1 for oedema and 2 for the non-enhancing core.

    The evidence, in order of precedence, is a `dataset.json`, a BraTS case name, the label that
    surrounds the tumour, and the Decathlon's file names.
    """
    subsets = defaultdict(list)
    declarations: dict[Path, bool | None] = {}
    for case in cases:
        directories = case.files[SEG].parents[:3]
        for directory in directories:
            if directory not in declarations:
                declarations[directory] = _read_declaration(directory / "dataset.json")
        candidates = (declarations[directory] for directory in directories)
        declaration = next((value for value in candidates if value is not None), None)
        subsets[declaration, _detect_decathlon_from_names(case), case.naming_scheme].append(case)
    names: set[str] = set()
    for (declaration, has_decathlon_name, _), subset in subsets.items():
        is_decathlon = declaration
        if is_decathlon is None and has_decathlon_name is not False:
            is_decathlon = _detect_decathlon_from_geometry(subset)
        if is_decathlon is None:
            is_decathlon = has_decathlon_name
        if is_decathlon:
            names.update(case.name for case in subset)
    return names


def uses_decathlon_labels(case: Case, training_schemes: Collection[str]) -> bool:
    """Return whether the mask that is predicted for `case` should have the Decathlon's labels.

    `training_schemes` has each `Case.naming_scheme` of the model's training cases.
    """
    has_decathlon_name = _detect_decathlon_from_names(case)
    is_new_scheme = case.naming_scheme not in training_schemes
    if DECATHLON not in training_schemes:
        return bool(has_decathlon_name) and is_new_scheme
    return is_new_scheme if has_decathlon_name is None else has_decathlon_name


def _read_declaration(path: Path) -> bool | None:
    """Return whether a dataset.json gives oedema the label 1, or None if it does not say."""
    # The Decathlon maps labels to names, and nnU-Net maps names to labels.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for pair in json.loads(path.read_bytes())["labels"].items():
            texts = set(map(str, pair))
            if any(map(_OEDEMA.search, texts)) and texts & {"1", "2"}:
                return "1" in texts
    return None


def _detect_decathlon_from_names(case: Case) -> bool | None:
    if _BRATS_NAME.fullmatch(case.name):
        return False
    directories = (name for path in case.files.values() for name in path.parts[-4:-1])
    if _DECATHLON_NAME.match(case.name) or any(map(_DECATHLON_DIRECTORY.fullmatch, directories)):
        return True
    return None


def _detect_decathlon_from_geometry(cases: Sequence[Case]) -> bool | None:
    """Return whether label 1 is oedema, or None if the masks are inconclusive.

    Oedema surrounds the core, so it forms most of the tumour's outer surface.
    """
    surface = np.zeros(5)
    has_label_3 = False
    for case in cases[:: max(len(cases) // SAMPLE_SIZE, 1)]:
        labels = np.rint(read_volume(case, SEG)).clip(0, 4).astype(np.uint8)
        counts = np.bincount(labels.ravel(), minlength=5)
        if counts[4]:
            return False
        has_label_3 |= bool(counts[3])
        if counts[1] and counts[2]:
            surface += _count_surface_faces(labels)
    if not has_label_3 or max(surface[1:3]) <= MIN_SURFACE_FRACTION * sum(surface[1:3]):
        return None
    return bool(surface[1] > surface[2])


def _count_surface_faces(labels: np.ndarray) -> np.ndarray:
    """Count, for each label, the voxel faces that it shares with the background."""
    faces = np.zeros(5)
    for axis in range(labels.ndim):
        stack = np.moveaxis(labels, axis, 0)
        for inner, outer in ((stack[1:], stack[:-1]), (stack[:-1], stack[1:])):
            faces += np.bincount(inner[(outer == 0) & (inner != 0)], minlength=5)
    return faces
