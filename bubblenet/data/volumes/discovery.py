"""Discover and validate the cases in a directory or a table."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from bubblenet.data.identity.id_columns import is_patient_heading, normalize_heading
from bubblenet.data.identity.patients import assign_patients, compile_pattern
from bubblenet.data.identity.volume_names import is_acquisition_name
from bubblenet.data.manifest import (
    SPLIT_ALIASES,
    GroupLevel,
    Manifest,
    SplitName,
    format_items,
    get_canonical_spellings,
)
from bubblenet.data.readers.directory_tree import find_images
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.data.readers.sheets import MissingHeaderError, Sheet, read_sheets
from bubblenet.data.readers.tables import (
    COLUMN_ALIASES,
    SPLIT_COLUMN_HINT,
    resolve_split_column,
    resolve_table_path,
    validate_patient_cells,
)
from bubblenet.data.volumes.case import (
    DECATHLON,
    FILE_NAME_PATTERN,
    KIND_BY_SUFFIX,
    LABELS_COLUMN,
    MODALITIES,
    SEG,
    Case,
    match_file_name,
)
from bubblenet.data.volumes.labels import find_decathlon_cases
from bubblenet.data.volumes.nifti_io import check_geometry
from bubblenet.errors import InputError

MAX_CASES = 100_000
CASE_COLUMN_ALIASES = {
    **{
        modality: [suffix for suffix, kind in KIND_BY_SUFFIX.items() if kind == modality]
        for modality in MODALITIES
    },
    SEG: [SEG, "segmentation", "mask", "label"],
    "case": ["case", "caseid", "id", "name"],
    "patient": [name for name in COLUMN_ALIASES["patient"] if name != "caseid"],
    "split": ["split"],
}
CASE_COLUMN_ALIASES["flair"].append("path")  # As in split.csv.
FILE_NAME_HINT = (
    "files such as CASE_flair.nii.gz, _t1, _t1ce, _t2 and _seg, "
    "or CASE-t2f.nii.gz, -t1n, -t1c, -t2w and -seg"
)

_FilesByPrefix = dict[str, dict[str, Path]]


@dataclass
class DiscoveredCase:
    """A case before validation, which may lack files."""

    name: str
    files: dict[str, Path]
    patient: str = ""
    split: SplitName | None = None
    extra_cells: dict[str, str] = field(default_factory=dict)
    group_level: GroupLevel = "patient"


def find_cases(source: Path, literal_values: Collection[str] = ()) -> list[DiscoveredCase]:
    """Return the cases in a directory or a table, or the case that includes the file `source`.

    The result is empty if `source` contains another type of data.
    """
    if source.is_dir():
        return _find_in_directory(source)
    if not source.is_file():
        raise InputError(f"{source} does not exist. Pass a directory or a table of cases.")
    if FILE_NAME_PATTERN.fullmatch(source.name):
        return [case for case in _find_in_directory(source.parent) if source in case.files.values()]
    try:
        sheets = read_sheets(source, _is_header)
    except MissingHeaderError:
        return []
    return [case for sheet in sheets for case in _parse_sheet(source, sheet, literal_values)]


def validate_cases(
    cases: list[DiscoveredCase], source: Path, require_masks: bool
) -> list[DiscoveredCase]:
    """Return `cases` sorted by name, each with only its required files.

    Raises:
        InputError: A file is missing, a name is repeated or invalid, or a case's grids differ.
    """
    if not cases:
        raise InputError(
            f"{source} contains no cases. Pass a directory with {FILE_NAME_HINT}; or a table with "
            "the columns flair, t1, t1ce, t2 and seg."
        )
    if len(cases) > MAX_CASES:
        raise InputError(f"{source} has {len(cases):,} cases; the limit is {MAX_CASES:,}.")
    required_kinds = (*MODALITIES, SEG) if require_masks else MODALITIES
    errors = []
    for case in cases:
        case.files = {kind: case.files[kind] for kind in required_kinds if kind in case.files}
        existing_kinds = {kind for kind, path in case.files.items() if path.is_file()}
        if missing_kinds := [kind for kind in required_kinds if kind not in existing_kinds]:
            errors.append(f"{case.name} has no {' or '.join(missing_kinds)} file")
    if errors:
        raise InputError(
            f"In {source}, {format_items(errors)}. Add the files, or list only the complete cases "
            "in a table."
        )
    name_counts = Counter(case.name.casefold() for case in cases)
    repeated_names = sorted({case.name for case in cases if name_counts[case.name.casefold()] > 1})
    if repeated_names:
        raise InputError(
            f"{source} has several cases named {format_items(repeated_names)}. Rename or remove "
            "the duplicates."
        )
    for case in cases:
        if re.search(r"[/\\\0]", case.name):
            raise InputError(
                f"A case name is used as a file name and must not contain a slash or a null "
                f"character, got '{case.name}'."
            )
        check_geometry(Case(case.name, case.files))
    return sorted(cases, key=lambda case: case.name)


def build_case_manifest(
    entries: list[DiscoveredCase],
    source: Path,
    patient_pattern: str | None,
    literal_values: Collection[str] = (),
    mask_labels: str = "auto",
) -> Manifest:
    """Return a manifest with one row per case, grouped by the patient rules of classification."""
    cases = [Case(entry.name, entry.files) for entry in entries]
    if mask_labels == "auto":
        declared_labels = {entry.name: entry.extra_cells.get(LABELS_COLUMN) for entry in entries}
        decathlon_names = {name for name, labels in declared_labels.items() if labels == DECATHLON}
        undeclared_cases = [case for case in cases if not declared_labels[case.name]]
        decathlon_names |= find_decathlon_cases(undeclared_cases)
    else:
        decathlon_names = {case.name for case in cases if mask_labels == DECATHLON}
    patient_ids = get_canonical_spellings([entry.patient for entry in entries])
    rows = [
        replace(case, has_decathlon_labels=case.name in decathlon_names).to_row(
            patient_ids[entry.patient], entry.split, entry.extra_cells
        )
        for case, entry in zip(cases, entries, strict=True)
    ]
    return assign_patients(
        rows,
        source if source.is_dir() else source.parent,
        compile_pattern(patient_pattern) if patient_pattern else None,
        HeaderCache(),
        None,
        literal_values=literal_values,
        group_level=entries[0].group_level,
        case_names=[case.name for case in cases],
    )


def _find_in_directory(root: Path) -> list[DiscoveredCase]:
    directories: dict[Path, _FilesByPrefix] = defaultdict(lambda: defaultdict(dict))
    for path in find_images(root):
        if match := match_file_name(path):
            directory = path.parents[1 if match[0] == path.parent.name else 0]
            directories[directory][match[1] or ""][KIND_BY_SUFFIX[match[2].lower()]] = path
    complete_directories = {
        directory
        for directory, files_by_prefix in directories.items()
        if any(len(files) >= len(MODALITIES) for files in files_by_prefix.values())
    }
    cases = []
    for directory, files_by_prefix in directories.items():
        is_inside_case = not complete_directories.isdisjoint(directory.parents)
        if is_inside_case and directory not in complete_directories:
            continue  # For example, a subdirectory with some of a case's raw scans.
        directory_names = directory.parts[len(root.parts) :]
        splits = (SPLIT_ALIASES.get(name.casefold()) for name in directory_names)
        cases += _select_cases(directory, files_by_prefix, next(filter(None, splits), None))
    _disambiguate_names(cases, root)
    return cases


def _select_cases(
    directory: Path, files_by_prefix: _FilesByPrefix, split: SplitName | None
) -> list[DiscoveredCase]:
    """Return the cases of one directory, ignoring backups such as old_seg.nii.gz or a full copy."""
    directory_prefixes = [prefix for prefix in files_by_prefix if prefix == directory.name]
    multi_file_prefixes = [prefix for prefix, files in files_by_prefix.items() if len(files) > 1]
    scan_prefixes = [prefix for prefix, files in files_by_prefix.items() if files.keys() != {SEG}]
    unprefixed_files = files_by_prefix.get("", {})
    cases = []
    for prefix in directory_prefixes or multi_file_prefixes or scan_prefixes:
        files = files_by_prefix[prefix]
        if SEG not in files and len(multi_file_prefixes) == 1 and SEG in unprefixed_files:
            files[SEG] = unprefixed_files[SEG]
        cases.append(DiscoveredCase(prefix or directory.name, files, split=split))
    return cases


def _disambiguate_names(cases: list[DiscoveredCase], root: Path) -> None:
    """Replace repeated case names with directory names, in place."""
    name_counts = Counter(case.name for case in cases)
    for case in cases:
        if name_counts[case.name] > 1:  # For example, scan_flair.nii.gz in each patient directory.
            case.name = next(iter(case.files.values())).parent.name
    name_counts = Counter(case.name for case in cases)
    for case in cases:
        parent_names = next(iter(case.files.values())).relative_to(root).parts[:-1]
        # For example, a directory visit1 in each patient directory.
        if name_counts[case.name] > 1 and is_acquisition_name(case.name):
            case.name = "_".join(parent_names[-2:]) or case.name


def _is_header(cells: list[str]) -> bool:
    kinds = {KIND_BY_SUFFIX.get(normalize_heading(cell)) for cell in cells}
    return len(kinds & set(MODALITIES)) > 1


def _parse_sheet(
    table: Path, sheet: Sheet, literal_values: Collection[str]
) -> list[DiscoveredCase]:
    headings = [normalize_heading(cell) for cell in sheet.header]
    group_level: GroupLevel = "patient"
    if headings[:3] == ["path", "label", "group"]:  # A split.csv file.
        headings[2] = "patient"
        group_level = "split"
    columns = resolve_split_column(table, sheet, _match_columns(headings))
    extra_indices = [
        index
        for index, heading in enumerate(headings)
        if heading not in ("", "label", "reason", "fold") and index not in columns.values()
    ]
    filled_columns = {
        key: index for key, index in columns.items() if any(row[index] for _, row in sheet.rows)
    }
    has_patient_column = "patient" in filled_columns
    patient_like_indices = (
        index for index in extra_indices if is_patient_heading(sheet.header[index])
    )
    patient_index = filled_columns.get("patient", next(patient_like_indices, None))
    cases = []
    patient_cells = {}
    for row_number, row in sheet.rows:
        cells = {key: row[index] for key, index in filled_columns.items()}
        split = SPLIT_ALIASES.get(cells.get("split", sheet.name).casefold())
        if split == "excluded":
            continue
        if "split" in cells and not split:
            raise InputError(
                f"{table}: unknown split in row {row_number} ('{cells['split']}'). "
                f"{SPLIT_COLUMN_HINT}"
            )
        if patient_index is not None and (has_patient_column or row[patient_index]):
            patient_cells[f"row {row_number}"] = row[patient_index]
        files = {
            kind: resolve_table_path(table, cells[kind])
            for kind in (*MODALITIES, SEG)
            if cells.get(kind)
        }
        name = cells.get("case") or _infer_case_name(files.get("flair")) or f"row {row_number}"
        extra_cells = {sheet.header[index]: row[index] for index in extra_indices}
        patient = cells.get("patient", "")
        cases.append(DiscoveredCase(name, files, patient, split, extra_cells, group_level))
    if validate_patient_cells(table, patient_cells, literal_values):
        return cases
    return [replace(case, patient="") for case in cases]


def _match_columns(headings: list[str]) -> dict[str, int]:
    """Return, for each key of `CASE_COLUMN_ALIASES`, the column of its first matching alias."""
    columns = {}
    for key, aliases in CASE_COLUMN_ALIASES.items():
        if matches := [alias for alias in aliases if alias in headings]:
            columns[key] = headings.index(matches[0])
    return columns


def _infer_case_name(flair_path: Path | None) -> str:
    if flair_path is None:
        return ""
    if match := match_file_name(flair_path):
        return match[1] or flair_path.parent.name
    return flair_path.name.partition(".")[0]
