"""Extract candidate patient IDs from table columns, file headers and paths."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from statistics import median

from bubblenet.data.identity import directory_levels, volume_names
from bubblenet.data.identity.id_columns import IdLevel, get_id_level
from bubblenet.data.identity.record_linkage import MAX_ALIASES
from bubblenet.data.manifest import NO_PATIENT_PREFIX, Sample, format_items, get_canonical_spellings
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.data.readers.missing_values import find_missing_ids
from bubblenet.errors import InputError

# Values of `IdSource.min_group_count`, for a source that merges groups which earlier sources
# distinguish. The more likely the source is to identify sites or batches, the higher the value.
SKIP_VALIDATION = 0
MIN_GROUPS_TO_MERGE_CASES = 6
MIN_GROUPS_TO_MERGE_PATIENTS = 20
MIN_GROUPS_FOR_WEAK_SOURCE = math.inf

_DUMMY_NUMBER = re.compile(r"0+|9{3,}")
_DIGIT = re.compile(r"\d")


class IdKind(IntEnum):
    """The kind of an ID source. A group is named after its ID of the lowest kind."""

    TABLE = 0
    OTHER_COLUMN = 1
    PATTERN = 2
    PRIVATE_ID = 3
    PUBLIC_ID = 4
    CASE = 5
    DIRECTORY = 6
    VOLUME = 7
    # The remaining kinds keep images together, but do not distinguish patients.
    PREVIOUS_GROUP = 8
    EXAM = 9


@dataclass(frozen=True)
class IdSource:
    """A candidate ID for each sample. Samples with equal IDs are linked into one group.

    Attributes:
        description: The name that the audit reports if the source is ignored.
        kind: The source's kind, or None if it links samples without naming their group.
        values: One ID per sample, or "" where the source does not apply.
        min_group_count: The validation threshold; see `select_identifying_values`.
        prefix: The prefix of the source's entries in `Sample.identifiers`, or "" to add none.
        is_patient_id: Whether the values are explicit patient IDs, as opposed to inferred ones.
    """

    description: str
    kind: IdKind | None
    values: Sequence[str]
    min_group_count: float = SKIP_VALIDATION
    prefix: str = ""
    is_patient_id: bool = False


def get_primary_source(samples: Sequence[Sample], is_patient_id: bool) -> IdSource:
    values = [
        "" if sample.group.startswith(NO_PATIENT_PREFIX) else sample.group for sample in samples
    ]
    return IdSource(
        "the patient column", IdKind.TABLE, values, prefix="table", is_patient_id=is_patient_id
    )


def get_previous_group_source(samples: Sequence[Sample]) -> IdSource:
    """Return the groups without a patient that an earlier run wrote to split.csv."""
    values = [
        sample.group if sample.group.startswith(NO_PATIENT_PREFIX) else "" for sample in samples
    ]
    return IdSource("the group column", IdKind.PREVIOUS_GROUP, values)


def find_id_columns(
    samples: Sequence[Sample], literal_values: Collection[str], skipped_headings: Collection[str]
) -> dict[IdLevel, dict[str, list[str]]]:
    """Return the extra ID columns by level and heading, with missing values replaced by ""."""
    cells: dict[str, list[str]] = defaultdict(lambda: [""] * len(samples))
    for index, sample in enumerate(samples):
        for heading, text in sample.extras:
            cells[heading][index] = text
    columns: dict[IdLevel, dict[str, list[str]]] = {level: {} for level in IdLevel}
    for heading, texts in cells.items():
        if heading in skipped_headings or get_id_level(heading, []) is None:
            continue
        missing_markers = find_missing_ids(texts, literal_values)
        missing_markers |= _find_dummy_numbers(texts) - set(literal_values)
        values = _unify_spellings(["" if text in missing_markers else text for text in texts])
        if len(set(values)) > 1 and (level := get_id_level(heading, values)):
            columns[level][heading] = values
    return columns


def _find_dummy_numbers(texts: Sequence[str]) -> set[str]:
    """Return values such as 000000 that are too frequent to be the first ID of a sequence."""
    counts = Counter(texts)
    max_count = MAX_ALIASES * median(counts.values())
    return {text for text in filter(_DUMMY_NUMBER.fullmatch, counts) if counts[text] > max_count}


def get_patient_column_sources(
    columns: Mapping[str, list[str]], has_patient_ids: bool
) -> Iterator[IdSource]:
    for heading, values in columns.items():
        distinct_values = set(values) - {""}
        is_id_like = len(distinct_values) > 2 and all(map(_DIGIT.search, distinct_values))
        is_trusted = is_id_like and not has_patient_ids
        min_group_count = SKIP_VALIDATION if is_trusted else MIN_GROUPS_TO_MERGE_CASES
        has_patient_ids |= is_id_like
        description = f"the column '{heading}'"
        yield IdSource(
            description, IdKind.OTHER_COLUMN, values, min_group_count, "table", is_patient_id=True
        )


def get_exam_column_sources(
    samples: Sequence[Sample],
    columns: Mapping[IdLevel, dict[str, list[str]]],
    has_patient_ids: bool,
) -> Iterator[IdSource]:
    candidates = dict(columns[IdLevel.EXAM])
    if not has_patient_ids:
        for heading, values in columns[IdLevel.OTHER].items():
            if not _is_row_number(samples, values):
                candidates[heading] = values
    min_group_count = MIN_GROUPS_FOR_WEAK_SOURCE if has_patient_ids else MIN_GROUPS_TO_MERGE_CASES
    # Order by descending cardinality: a counter has few values, and can be detected only against
    # the groups that the preceding columns form.
    for heading, values in sorted(candidates.items(), key=lambda item: -len(set(item[1]))):
        prefix = "exam" if heading in columns[IdLevel.EXAM] else ""
        yield IdSource(f"the column '{heading}'", IdKind.EXAM, values, min_group_count, prefix)


def _is_row_number(samples: Sequence[Sample], values: Sequence[str]) -> bool:
    """Return whether the values repeat only because numbering restarts per split or class."""
    keys = {
        (sample.split, sample.label, value) for sample, value in zip(samples, values, strict=True)
    }
    return len(keys) == len(samples) and all(map(str.isdecimal, values))


def get_pattern_source(samples: Sequence[Sample], root: Path, pattern: re.Pattern[str]) -> IdSource:
    patients = {}
    unmatched_paths = []
    for path in dict.fromkeys(sample.path for sample in samples):
        relative_path = os.path.relpath(path, root).replace(os.sep, "/")
        match = pattern.search(relative_path)
        # Use the first non-empty capture group, so that each alternative can define one.
        patient = match and next(filter(None, match.groups() or [match[0]]), "").strip()
        if patient:
            patients[path] = patient
        else:
            unmatched_paths.append(relative_path)
    if unmatched_paths:
        raise InputError(
            f"data.patient_pattern '{pattern.pattern}' finds no patient in "
            f"{len(unmatched_paths):,} of {len(unmatched_paths) + len(patients):,} paths: "
            f"{format_items(unmatched_paths, 3)}. "
            "Change it to match every path, or list the patients in a table."
        )
    values = _unify_spellings(_get_sample_values(samples, patients))
    return IdSource(
        "data.patient_pattern", IdKind.PATTERN, values, prefix="pattern", is_patient_id=True
    )


def get_header_sources(
    samples: Sequence[Sample], headers: HeaderCache, min_group_count: float
) -> list[IdSource]:
    """Return the sources for the DICOM patient, the Figshare patient and the DICOM study."""
    file_headers = {sample.path: headers[sample.path] for sample in samples}
    ids = _drop_constant_values({path: header.private_id for path, header in file_headers.items()})
    names = _drop_constant_values(
        {path: header.private_name for path, header in file_headers.items()}
    )
    studies = _drop_constant_values({path: header.study for path, header in file_headers.items()})
    # Two patients may share a name, so a name only replaces a missing ID and never merges IDs.
    ids_by_name = {names[path]: value for path, value in ids.items() if path in names}
    patients = {path: ids_by_name.get(name, name) for path, name in names.items()} | ids
    private_ids = _get_sample_values(samples, patients)
    public_ids = _unify_spellings([file_headers[sample.path].public_id for sample in samples])
    study_ids = _get_sample_values(samples, studies)
    return [
        IdSource(
            "DICOM PatientID",
            IdKind.PRIVATE_ID,
            private_ids,
            min_group_count,
            "dicom",
            is_patient_id=True,
        ),
        IdSource(
            "Figshare's PID", IdKind.PUBLIC_ID, public_ids, prefix="figshare", is_patient_id=True
        ),
        IdSource("DICOM StudyInstanceUID", IdKind.EXAM, study_ids, min_group_count, "study"),
    ]


def _drop_constant_values(values: dict[Path, str]) -> dict[Path, str]:
    """Return the non-empty values, or none if an anonymiser gave most files one constant value."""
    non_empty = {path: value for path, value in values.items() if value}
    is_constant = len(set(non_empty.values())) == 1 and len(non_empty) > len(values) / 2
    return {} if is_constant else non_empty


def get_directory_sources(
    samples: Sequence[Sample], names: Mapping[Path, str], min_group_count: float
) -> Iterator[IdSource]:
    values = _unify_spellings(_get_sample_values(samples, names))
    keys = {name: directory_levels.get_patient_key(name) for name in set(values)}
    yield IdSource("directory names", IdKind.DIRECTORY, values, min_group_count, "guess")
    if any(key != name for name, key in keys.items()):
        yield IdSource("directory names", None, [keys[name] for name in values], min_group_count)


def get_case_sources(case_names: Sequence[str]) -> Iterator[IdSource]:
    values = _unify_spellings([volume_names.get_case_patient(name) for name in case_names])
    keys = volume_names.find_patient_keys(case_names)
    yield IdSource("case names", IdKind.CASE, values)
    yield IdSource(
        "case names", None, [keys[name] for name in case_names], MIN_GROUPS_TO_MERGE_CASES, "guess"
    )


def get_volume_sources(
    samples: Sequence[Sample], root: Path, headers: HeaderCache, min_group_count: float
) -> Iterator[IdSource]:
    paths = dict.fromkeys(sample.path for sample in samples)
    names = {
        path: volume_names.get_volume_name(path, root)
        for path in paths
        if headers[path].slice_count > 1
    }
    nifti_paths = list(filter(volume_names.is_nifti, paths))
    patients = volume_names.find_volume_patients(nifti_paths, {sample.label for sample in samples})
    values = _unify_spellings(
        _get_sample_values(samples, volume_names.shorten_names(names, patients))
    )
    yield IdSource("volume names", IdKind.VOLUME, values, min_group_count)
    keys = {path: f"{scope}/{key}" for path, (scope, key) in patients.items()}
    yield IdSource(
        "volume names", IdKind.EXAM, _get_sample_values(samples, keys), min_group_count, "guess"
    )


def get_repeated_file_source(samples: Sequence[Sample]) -> IdSource:
    """Link two patients who list the same image. With more, it is a blank slice or title card."""
    entries = {(sample.path, sample.slice, sample.group) for sample in samples}
    counts = Counter((path, index) for path, index, _ in entries)
    values = [
        str(sample.source) if counts[sample.path, sample.slice] == 2 else "" for sample in samples
    ]
    return IdSource("paths", None, values)


def _get_sample_values(samples: Sequence[Sample], values_by_path: Mapping[Path, str]) -> list[str]:
    if not values_by_path:
        return [""] * len(samples)
    return [values_by_path.get(sample.path, "") for sample in samples]


def _unify_spellings(values: list[str]) -> list[str]:
    spellings = get_canonical_spellings(values)
    return [spellings[value] for value in values]
