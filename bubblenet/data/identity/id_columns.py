"""Classify a table's ID columns by their headings."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from enum import Enum, auto


class IdLevel(Enum):
    """The entity that an ID column identifies."""

    PATIENT = auto()
    NAME = auto()  # A patient's name, which is not necessarily unique.
    EXAM = auto()  # A case, study, series, lesion or specimen, which belongs to one patient.
    OTHER = auto()  # An entity that none of the patterns below matches.


_SUFFIX = (
    r"(instanceuid|u?u?id|ids|identifier|no|nr|num|number|code|key|barcode|ref|hash|index|idx)"
)
_PREFIX = (
    r"(anon|anonymi[sz]ed|anonymous|deid|deidentified|hashed|pseudo|orig|original|source|old|new"
    r"|local|global|unique|internal|external|hospital|site|study|trial|dicom|tcia|tcga)"
)
_PERSON = (
    r"(patients?|patiente|paciente|paziente|subject|subj|participant|person|individual|donor"
    r"|volunteer|animal|mouse)"
)
_EXAM = (
    r"(case|study|exam|examination|accession|series|lesion|nodule|scan|slide|wsi|specimen|sample"
    r"|biopsy|encounter|admission|video|volume)"
)
_PATIENT_HEADING = re.compile(
    rf"{_PREFIX}?({_PERSON}|mrn|e?mpi|pid|ptid|u?subjid|pseudonym){_SUFFIX}?\d?"
    rf"|{_PREFIX}?(pat|pt|sub|nhs|chi|medicalrecord|medrec){_SUFFIX}"
    rf"|(id|no|nr|num|numero){_PERSON}|{_PERSON}mrn|hospital(no|number)|medicalrecord|eid|anonid"
)
_NAME_HEADING = re.compile(rf"{_PERSON}s?name")
_EXAM_HEADING = re.compile(
    rf"{_PREFIX}?({_EXAM}|acc|visit|session|episode|hadm|stay|record|eye|tumou?r){_SUFFIX}"
    rf"|id{_EXAM}|(case|slide|video)name"
)
_BARE_EXAM_HEADING = re.compile(_EXAM)
# The scanner protocol assigns series numbers, so they recur across patients.
_SERIES_NUMBER = re.compile(r"series(no|nr|num|number)")
_ANY_ID_HEADING = re.compile(r"(?i:(^|[\W_])u?id)$|[a-z]U?I[Dd]$")
_NON_PATIENT_ENTITY = re.compile(
    r"site|cent(er|re)|hospital|institution|clinic|scanner|device|machine|camera|vendor|protocol"
    r"|class|label|categor|diagnos|finding|target|grade|type|disease|rad|reader|rater|annot|doctor"
    r"|fold|split|set|batch|group|arm|cohort|source|project|trial|view|modality|sequence|sex"
    r"|image|img|file|slice|frame|tile|patch|box|row|instance"
)
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}( .*)?")
_DIGIT = re.compile(r"\d")


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def is_patient_heading(heading: str) -> bool:
    return bool(_PATIENT_HEADING.fullmatch(normalize_heading(heading)))


def get_id_level(heading: str, values: Sequence[str]) -> IdLevel | None:
    """Return the entity that a column identifies, or None if it is not an ID column.

    Missing entries in `values` must be empty strings.
    """
    heading = re.sub(r" \(column \d+\)$", "", heading)
    name = normalize_heading(heading)
    if is_patient_heading(heading) or _is_misspelt_patient_heading(name):
        return IdLevel.PATIENT
    if _NAME_HEADING.fullmatch(name):
        return IdLevel.NAME
    if _EXAM_HEADING.fullmatch(name) and not _SERIES_NUMBER.fullmatch(name):
        return IdLevel.EXAM
    if _BARE_EXAM_HEADING.fullmatch(name):
        # A column named "lesion" or "series" may contain a type or a date instead of an ID.
        distinct_values = set(values) - {""}
        id_count = sum(
            bool(_DIGIT.search(value)) and not _DATE.fullmatch(value) for value in distinct_values
        )
        return IdLevel.EXAM if id_count >= 0.8 * len(distinct_values) else None
    if _ANY_ID_HEADING.search(heading) and not _NON_PATIENT_ENTITY.search(name):
        return IdLevel.OTHER
    return None


def _is_misspelt_patient_heading(name: str) -> bool:
    matches = get_close_matches(name, ["patient", "patientid"], cutoff=0.85)
    return bool(matches) and "patient" not in name
