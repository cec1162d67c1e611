"""Read a table with the columns path and label, and optionally patient, split and slice."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from bubblenet.data.identity.id_columns import is_patient_heading, normalize_heading
from bubblenet.data.manifest import (
    SPLIT_ALIASES,
    GroupLevel,
    Sample,
    check_image_count,
    format_items,
)
from bubblenet.data.readers import masks
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.data.readers.missing_values import (
    LITERAL_VALUES_HINT,
    find_missing_ids,
    find_missing_labels,
)
from bubblenet.data.readers.sheets import Sheet, read_sheets
from bubblenet.data.readers.split_column import find_split_column
from bubblenet.errors import InputError
from bubblenet.files import to_absolute_path

COLUMN_ALIASES = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "labels"),
    "patient": (
        "patient",
        "patientid",
        "patients",
        "pid",
        "subject",
        "subjectid",
        "caseid",
        "participantid",
        "participant",
        "subj",
        "subjid",
        "mrn",
    ),
    "split": ("split",),
    "slice": ("slice",),
    "fold": ("fold",),  # Recognised but ignored, because each run assigns folds itself.
}
SPLIT_FILE_HEADER = ["path", "label", "group", "split", "reason"]
SPLIT_COLUMN_HINT = "Use train, val, test or excluded in every row, or delete the split column."

_SLICE_RANGE = re.compile(r"(\d{1,9})(?:\.0+)?(?:\s*-\s*(\d{1,9}))?")
_PATIENT_ATTRIBUTE = re.compile(r"patients?(age|sex|gender|weight|size|position)")


@dataclass(frozen=True, slots=True)
class TableRecord:
    """One parsed table row."""

    location: str  # For error messages, such as "row 3".
    path: Path
    cells: dict[str, str]  # Indexed by the keys of COLUMN_ALIASES.
    extras: dict[str, str]  # The other columns, indexed by heading.

    @property
    def is_excluded(self) -> bool:
        return self.cells["split"].casefold() == "excluded"


def read_table(
    table: Path, headers: HeaderCache, literal_values: Collection[str] = ()
) -> tuple[list[Sample], GroupLevel]:
    """Return the samples that a CSV file or workbook lists, and the meaning of their groups."""
    sheets = [sheet for sheet in read_sheets(table, _is_header) if sheet.rows]
    if not sheets:
        raise InputError(f"{table} has a header but no rows.")
    records_by_sheet = [list(_parse_records(table, sheet, sheets)) for sheet in sheets]
    _check_sheets_disjoint(table, sheets, records_by_sheet)
    records = [record for sheet_records in records_by_sheet for record in sheet_records]
    included = [record for record in records if not record.is_excluded]
    _check_required_cells(table, included, literal_values)
    _check_split_cells(table, included)
    _check_slice_cells(table, included, headers)
    extra_headings = list(
        dict.fromkeys(
            heading for sheet_records in records_by_sheet for heading in sheet_records[0].extras
        )
    )
    patient_cells = {record.location: record.cells["patient"] for record in included}
    has_patients = validate_patient_cells(table, patient_cells, literal_values)
    group_level = _get_group_level(sheets[0])
    if group_level == "case" or not has_patients:
        _check_secondary_patient_column(table, included, extra_headings, literal_values)
    samples: list[Sample] = []
    for record in records:
        extras = tuple((heading, record.extras.get(heading, "")) for heading in extra_headings)
        label = record.cells["label"]
        group = record.cells["patient"] if has_patients else ""
        reason = _get_exclusion_reason(record, headers)
        split = "excluded" if reason else SPLIT_ALIASES.get(record.cells["split"].casefold())
        indices = _parse_slice_range(record)[:1] if reason else _get_slice_indices(record, headers)
        for index in indices:
            samples.append(Sample(record.path, label, group, split, reason, index, extras))
        check_image_count(len(samples), table)
    return samples, group_level


def validate_patient_cells(
    table: Path, cells: dict[str, str], literal_values: Collection[str]
) -> bool:
    """Return True if all `cells` contain a patient ID, and False if none does.

    Args:
        table: The table's path, for the error message.
        cells: The values of the patient column, indexed by location, such as "row 3".
        literal_values: Missing-value markers to treat as real IDs.

    Raises:
        InputError: If only some of the cells contain an ID.
    """
    missing_markers = find_missing_ids(cells.values(), literal_values)
    invalid_rows = [
        _describe_cell(location, text)
        for location, text in cells.items()
        if text in missing_markers
    ]
    if len(invalid_rows) == len(cells):
        return False
    # An empty cell is ambiguous: a new patient, or a merged cell that continues the row above.
    remedy = f"Enter an ID, or a new ID if the patient is unknown. {LITERAL_VALUES_HINT}"
    _reject_rows(table, "no patient", invalid_rows, remedy)
    return True


def _check_secondary_patient_column(
    table: Path, records: list[TableRecord], headings: list[str], literal_values: Collection[str]
) -> None:
    """Reject missing-value markers in the first extra column that has a patient heading."""
    heading = next(filter(is_patient_heading, headings), None)
    if heading is None:
        return
    cells = {
        record.location: record.extras[heading] for record in records if record.extras.get(heading)
    }
    validate_patient_cells(table, cells, literal_values)


def _describe_cell(location: str, text: str) -> str:
    return f"{location} ('{text}')" if text else location


def _reject_rows(table: Path, problem: str, invalid_rows: list[str], remedy: str) -> None:
    if invalid_rows:
        raise InputError(f"{table}: {problem} in {format_items(invalid_rows)}. {remedy}")


def _check_sheets_disjoint(
    table: Path, sheets: list[Sheet], records_by_sheet: list[list[TableRecord]]
) -> None:
    """Reject sheets that list the same image, since one is probably a draft or an extract.

    Two split sheets may overlap, because the audit reports that as leakage.
    """
    first_sheet_names: dict[tuple[Path, str], str] = {}
    for sheet, records in zip(sheets, records_by_sheet, strict=True):
        for record in records:
            image = (record.path, record.cells["slice"])
            first_name = first_sheet_names.setdefault(image, sheet.name)
            if first_name == sheet.name:
                continue
            if not {first_name.lower(), sheet.name.lower()} <= SPLIT_ALIASES.keys():
                raise InputError(
                    f"{table}: the sheets '{first_name}' and '{sheet.name}' both list "
                    f"{record.cells['path']}. Hide or delete the sheet that should not be read."
                )


def _check_required_cells(
    table: Path, records: list[TableRecord], literal_values: Collection[str]
) -> None:
    remedy = "Enter a value, or delete the row."
    rows_without_path = [record.location for record in records if not record.cells["path"]]
    _reject_rows(table, "no path", rows_without_path, remedy)

    labels = (record.cells["label"] for record in records)
    missing_markers = find_missing_labels(labels, literal_values)
    rows_without_label = [
        _describe_cell(record.location, record.cells["label"])
        for record in records
        if record.cells["label"] in missing_markers
    ]
    _reject_rows(table, "no label", rows_without_label, f"{remedy} {LITERAL_VALUES_HINT}")

    rows_without_file = [
        f"{record.location} ({record.cells['path']})"
        for record in records
        if not os.path.isfile(record.path)  # noqa: PTH113
    ]
    _reject_rows(table, "no such file", rows_without_file, f"Paths are relative to {table.parent}.")


def _check_split_cells(table: Path, records: list[TableRecord]) -> None:
    if not any(record.cells["split"] for record in records):
        return
    invalid_rows = [
        f"{record.location} ('{record.cells['split']}')"
        for record in records
        if record.cells["split"].casefold() not in SPLIT_ALIASES
    ]
    _reject_rows(table, "unknown split", invalid_rows, SPLIT_COLUMN_HINT)


def _check_slice_cells(table: Path, records: list[TableRecord], headers: HeaderCache) -> None:
    invalid_rows = []
    for record in records:
        text = record.cells["slice"]
        slice_count = headers[record.path].slice_count
        if text and slice_count > 1 and _parse_slice_range(record)[-1] not in range(slice_count):
            invalid_rows.append(f"{record.location} ('{text}', expected 0 to {slice_count - 1})")
    remedy = "Enter a slice index or a range such as 40-60, or leave the cell empty for all slices."
    _reject_rows(table, "invalid slice", invalid_rows, remedy)


def _parse_slice_range(record: TableRecord) -> Sequence[int | None]:
    """Return the indices in the slice cell, or `[None]` if the cell is empty or invalid."""
    match = _SLICE_RANGE.fullmatch(record.cells["slice"])
    if match is None:
        return [None]
    return range(int(match[1]), int(match[2] or match[1]) + 1) or [None]


def _get_slice_indices(record: TableRecord, headers: HeaderCache) -> Sequence[int | None]:
    if not record.cells["slice"]:
        return headers.get_slice_indices(record.path)
    # For a single-image file, the slice cell only records the image's position in its source scan.
    return _parse_slice_range(record) if headers[record.path].slice_count > 1 else [None]


def _get_exclusion_reason(record: TableRecord, headers: HeaderCache) -> str:
    if record.is_excluded:
        return "excluded in the table"
    if masks.is_mask_volume(record.path, record.cells["label"]):
        return masks.MASK_EXCLUSION_REASON
    return headers.non_image_reasons.get(record.path, "")


def _parse_records(table: Path, sheet: Sheet, sheets: list[Sheet]) -> Iterator[TableRecord]:
    columns = _find_columns(table, sheet)
    extra_columns = _find_extra_columns(sheet.header, set(columns.values()))
    empty_cells = dict.fromkeys(COLUMN_ALIASES, "")
    has_multiple_sheets = len(sheets) > 1
    has_split_sheets = has_multiple_sheets and any(
        other.name.lower() in SPLIT_ALIASES for other in sheets
    )
    location_suffix = f" of '{sheet.name}'" if has_multiple_sheets else ""
    for row_number, row in sheet.rows:
        cells = empty_cells | {name: row[index] for name, index in columns.items()}
        if has_split_sheets and not cells["split"]:
            cells["split"] = sheet.name
        extras = {heading: row[index] for heading, index in extra_columns.items()}
        path = resolve_table_path(table, cells["path"])
        yield TableRecord(f"row {row_number}{location_suffix}", path, cells, extras)


def resolve_table_path(table: Path, cell: str) -> Path:
    """Return the absolute path for a cell that contains a path relative to `table`."""
    cell = cell.replace("\\", "/").replace("\0", "?")
    if not cell.isascii():
        # macOS stores accents as combining characters (NFD), and other systems do not (NFC).
        variants = [cell, *(unicodedata.normalize(form, cell) for form in ("NFC", "NFD"))]
        existing = (name for name in variants if os.path.isfile(table.parent / name))  # noqa: PTH113
        cell = next(existing, cell)
    return to_absolute_path(cell, table.parent)


def _is_header(cells: list[str]) -> bool:
    names = {normalize_heading(cell) for cell in cells}
    return bool(names & set(COLUMN_ALIASES["path"]) and names & set(COLUMN_ALIASES["label"]))


def _get_group_level(sheet: Sheet) -> GroupLevel:
    if _is_split_file(sheet):
        return "split"
    names = set(map(normalize_heading, sheet.header))
    patient_alias = next((alias for alias in COLUMN_ALIASES["patient"] if alias in names), None)
    return "case" if patient_alias == "caseid" else "patient"


def _is_split_file(sheet: Sheet) -> bool:
    names = [normalize_heading(heading) for heading in sheet.header]
    return names[:4] == SPLIT_FILE_HEADER[:4] and "patient" not in names


def _find_columns(table: Path, sheet: Sheet) -> dict[str, int]:
    """Return the index of each recognised column."""
    names = [normalize_heading(heading) for heading in sheet.header]
    columns = {}
    if _is_split_file(sheet):
        names[2] = "patient"  # In other tables, "group" usually means a study arm.
        if names[4:5] == ["reason"]:
            columns["reason"] = 4
    for column, aliases in COLUMN_ALIASES.items():
        name = next((alias for alias in aliases if alias in names), None)
        if name is None:
            continue
        if names.count(name) > 1:
            raise InputError(f"{table} has more than one '{name}' column. Rename all but one.")
        columns[column] = names.index(name)
    return resolve_split_column(table, sheet, columns)


def resolve_split_column(table: Path, sheet: Sheet, columns: dict[str, int]) -> dict[str, int]:
    """Add the index of the split column, whatever its heading, to `columns` and return them.

    Raises:
        InputError: If there is no patient column, but a heading resembles one.
    """
    if "split" not in columns or not any(cells[columns["split"]] for _, cells in sheet.rows):
        candidates = [
            index
            for index, heading in enumerate(sheet.header)
            if index not in columns.values() or normalize_heading(heading) == "fold"
        ]
        split_index = find_split_column(sheet, candidates)
        if split_index is not None:
            if "split" in columns:
                columns["unused"] = columns["split"]  # Keep the empty column out of the extras.
            columns["split"] = split_index
    _check_misnamed_patient_column(table, sheet, columns)
    return columns


def _check_misnamed_patient_column(table: Path, sheet: Sheet, columns: dict[str, int]) -> None:
    """Reject a probable patient column: ignoring it would put one patient in several splits."""
    if "patient" in columns or any(map(is_patient_heading, sheet.header)):
        return
    for index, heading in enumerate(sheet.header):
        if index == columns.get("case"):
            continue
        name = normalize_heading(heading)
        matches = get_close_matches(name, ["patient", "patientid", "patientname"], cutoff=0.75)
        if (matches or name == "case") and not _PATIENT_ATTRIBUTE.fullmatch(name):
            raise InputError(
                f"{table} has no 'patient' column, but has '{heading}'. Rename it to 'patient' "
                "if it identifies patients. Otherwise, add an empty 'patient' column."
            )


def _find_extra_columns(header: list[str], recognised_indices: set[int]) -> dict[str, int]:
    """Return the other columns' indices, under headings that are unique within split.csv."""
    extra_columns: dict[str, int] = {}
    for index, heading in enumerate(header):
        if heading and index not in recognised_indices:
            is_duplicate = heading in extra_columns or heading in SPLIT_FILE_HEADER
            extra_columns[f"{heading} (column {index + 1})" if is_duplicate else heading] = index
    return extra_columns
