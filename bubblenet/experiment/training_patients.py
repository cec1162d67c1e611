"""Match a cohort's patient IDs against those that a model was trained or tuned on.

An identifier has the form `kind:digest`. A short ID can be recovered from its digest by brute
force, so the identifiers stay in the run directory. A bundle contains only those of study UIDs.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

from bubblenet.data.identity.patients import compute_id_digest
from bubblenet.data.manifest import Sample
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.errors import InputError
from bubblenet.files import write_text
from bubblenet.storage.directories import SPLIT_FILE_NAME

IDENTIFIERS_FILE_NAME = "identifiers.json"
SAME_ID_REASON = "the training data has a patient with this ID (see data.same_patient_ids)"
STUDY_PREFIX = "study:"
GLOBALLY_UNIQUE_KINDS = ("study", "figshare")
# IDs are sequential if they cover this fraction of a range of integers that starts at 0 or 1.
MIN_SEQUENTIAL_ID_DENSITY = 0.8
MAX_ZERO_PADDED_DIGITS = 6


def collect_identifiers(samples: Iterable[Sample]) -> list[str]:
    """Return the sorted identifiers of the training and validation samples."""
    return sorted(_merge_identifiers(s for s in samples if s.split in ("train", "val")))


def select_study_identifiers(identifiers: list[str]) -> list[str]:
    """Return the identifiers that a bundle may contain: a study UID is too long to brute-force."""
    return [identifier for identifier in identifiers if identifier.startswith(STUDY_PREFIX)]


def save_identifiers(run_directory: Path, identifiers: list[str]) -> None:
    write_text(run_directory / IDENTIFIERS_FILE_NAME, json.dumps(identifiers))


def load_identifiers(run_directory: Path) -> list[str]:
    """Return the saved identifiers, or else those of the images that split.csv lists."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads((run_directory / IDENTIFIERS_FILE_NAME).read_bytes())
    try:
        return collect_identifiers(read_manifest(run_directory / SPLIT_FILE_NAME).samples)
    except InputError:
        return []


def match_patients(
    samples: Sequence[Sample],
    training_identifiers: Iterable[str],
    same_patient_ids: bool | None,
    is_seen: Sequence[bool],
) -> tuple[list[bool], int]:
    """Return whether each sample has a training ID, and the number of coincidental matches.

    Args:
        samples: The cohort.
        training_identifiers: The identifiers of the training and validation images.
        same_patient_ids: Whether equal IDs denote the same patient. If None, they do unless the
            cohort's IDs are sequential from 0 or 1, which is common in unrelated data sets.
        is_seen: Whether each sample is a training image. A training image with a matching ID
            proves that both data sets use the same IDs.
    """
    training_digests = {
        digest
        for kind, digest in map(_parse_identifier, training_identifiers)
        if kind != "constant"
    }
    cohort_identifiers = _merge_identifiers(samples)
    matches = set()
    local_matches = set()
    for identifier in cohort_identifiers:
        kind, digest = _parse_identifier(identifier)
        if digest in training_digests:
            matches.add(identifier)
            if kind not in GLOBALLY_UNIQUE_KINDS:
                local_matches.add(identifier)

    coincidences: set[str] = set()
    if same_patient_ids is False:
        coincidences = local_matches
    elif same_patient_ids is None and local_matches:
        seen_identifiers = _merge_identifiers(compress(samples, is_seen))
        if local_matches.isdisjoint(seen_identifiers):
            coincidences = local_matches & _find_sequential_identifiers(cohort_identifiers)
    matches -= coincidences
    return [not matches.isdisjoint(sample.identifiers) for sample in samples], len(coincidences)


def _merge_identifiers(samples: Iterable[Sample]) -> set[str]:
    return {identifier for sample in samples for identifier in sample.identifiers}


def _parse_identifier(identifier: str) -> tuple[str, str]:
    kind, _, digest = identifier.partition(":")
    return kind, digest


def _find_sequential_identifiers(identifiers: set[str]) -> set[str]:
    """Return the identifiers of each kind whose IDs are the integers from 0 or 1, with few gaps."""
    digests_by_kind = defaultdict(set)
    for kind, digest in map(_parse_identifier, identifiers):
        digests_by_kind[kind].add(digest)
    sequential_identifiers: set[str] = set()
    for kind, digests in digests_by_kind.items():
        if _is_sequential(digests):
            sequential_identifiers.update(f"{kind}:{digest}" for digest in digests)
    return sequential_identifiers


def _is_sequential(digests: set[str]) -> bool:
    numbers = range(int(len(digests) / MIN_SEQUENTIAL_ID_DENSITY) + 1)
    return any(
        digests <= {compute_id_digest(f"{number:0{width}}") for number in numbers}
        for width in range(1, MAX_ZERO_PADDED_DIGITS + 1)
    )
