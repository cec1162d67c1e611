"""Read the header and rows of a CSV file or workbook as text cells."""

import csv
import datetime
import itertools
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bubblenet.data.imaging.images import MAX_BYTES
from bubblenet.data.manifest import check_image_count
from bubblenet.errors import InputError
from bubblenet.files import unescape_cell

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
CSV_DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20  # A title and notes may precede the header.
MAX_CELLS = 20_000_000
# calamine has a higher cell limit, and only the message distinguishes that error from others.
_CALAMINE_CELL_LIMIT_MESSAGE = "Cell limit exceeded"

HeaderPredicate = Callable[[list[str]], bool]


class MissingHeaderError(InputError):
    """No row at the start of a table contains the required column headings."""


@dataclass(frozen=True)
class Sheet:
    """A worksheet or CSV file. Each row is a one-based row number and one cell per heading."""

    name: str
    header: list[str]
    rows: list[tuple[int, list[str]]]


def read_sheets(table: Path, is_header: HeaderPredicate) -> list[Sheet]:
    """Return every visible sheet that has a row for which `is_header` is true.

    Raises:
        MissingHeaderError: If no sheet has a header.
        InputError: If the file cannot be read or parsed.
    """
    if table.name.startswith("~$"):
        raise InputError(f"{table} is an Excel lock file. Specify {table.name[2:]} instead.")
    try:
        if table.suffix.lower() in WORKBOOK_SUFFIXES:
            return _read_workbook(table, is_header)
        return [_read_csv(table, is_header)]
    except UnicodeDecodeError:
        raise InputError(f"{table} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise InputError(f"{table} cannot be read as CSV: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {table}: {error.strerror}.") from None


def _create_missing_header_error(table: Path, first_lines: list[str]) -> MissingHeaderError:
    first_line = next((line.strip()[:100] for line in first_lines if line.strip()), "")
    content = f"begins with {first_line!r}" if first_line else "is empty"
    return MissingHeaderError(
        f"{table} requires a header with the columns path and label, and optionally patient, "
        f"but it {content}."
    )


def _create_cell_limit_error(table: Path) -> InputError:
    return InputError(
        f"{table} has a sheet that exceeds the limit of {MAX_CELLS:,} cells. "
        "Delete any cells far below or to the right of the data."
    )


def _read_csv(table: Path, is_header: HeaderPredicate) -> Sheet:
    with table.open(encoding="utf-8-sig", newline="") as file:
        first_lines = list(itertools.islice(file, HEADER_SEARCH_LINES))
        for line_number, line in enumerate(first_lines, start=1):
            for delimiter in CSV_DELIMITERS:
                header = _normalize_cells(next(csv.reader([line], delimiter=delimiter), []))
                if is_header(header):
                    data_lines = itertools.chain(first_lines[line_number:], file)
                    rows = _parse_csv_rows(table, data_lines, line_number, delimiter, header)
                    return Sheet("", header, list(rows))
    raise _create_missing_header_error(table, first_lines)


def _normalize_cells(cells: list[str]) -> list[str]:
    return [unescape_cell(cell.strip()) for cell in cells]


def _parse_csv_rows(
    table: Path, lines: Iterator[str], header_line_number: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    # Without strict=True, one unclosed quote would merge all later rows into a single cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    line_number = header_line_number + 1
    try:
        for cells in map(_normalize_cells, reader):
            check_image_count(reader.line_num, table)
            if any(cells[len(header) :]):
                raise InputError(
                    f"{table}: row {line_number} has more cells than the header. "
                    f"Quote any value that contains '{delimiter}'."
                )
            if any(cells) and cells != header:
                yield line_number, cells + [""] * (len(header) - len(cells))
            line_number = header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{table}: row {line_number} has a quote that is not closed at the end of its cell "
            f"({error}). Close or remove the quote."
        ) from None


def _read_workbook(table: Path, is_header: HeaderPredicate) -> list[Sheet]:
    grids = _read_visible_grids(table)
    sheets = []
    for name, grid in grids.items():
        first_rows = enumerate(grid[:HEADER_SEARCH_LINES])
        header_index = next((index for index, row in first_rows if is_header(row)), None)
        if header_index is None:
            continue
        header = grid[header_index]
        data_rows = enumerate(grid[header_index + 1 :], start=header_index + 2)
        rows = [(number, cells) for number, cells in data_rows if any(cells) and cells != header]
        sheets.append(Sheet(name, header, rows))
    if not sheets:
        first_lines = [
            ", ".join(filter(None, row))
            for grid in grids.values()
            for row in grid[:HEADER_SEARCH_LINES]
        ]
        raise _create_missing_header_error(table, first_lines)
    return sheets


def _read_visible_grids(table: Path) -> dict[str, list[list[str]]]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    table.open("rb").close()  # Raise the operating system's error if the file cannot be opened.
    has_merge_data = table.suffix.lower() != ".ods"  # calamine reports no merged cells for ODS.
    grids = {}
    try:
        _check_uncompressed_size(table)
        with CalamineWorkbook.from_path(table) as workbook:
            for metadata in workbook.sheets_metadata:
                is_worksheet = metadata.typ == SheetTypeEnum.WorkSheet
                if is_worksheet and metadata.visible == SheetVisibleEnum.Visible:
                    name = metadata.name
                    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merge_data)
                    grids[name] = _read_grid(table, sheet, has_merge_data)
    except InputError:
        raise
    except Exception as error:
        if str(error).startswith(_CALAMINE_CELL_LIMIT_MESSAGE):
            raise _create_cell_limit_error(table) from None
        raise InputError(
            f"{table} is corrupt, password-protected or not a workbook. "
            "Open it and save it again as .xlsx or 'CSV UTF-8'."
        ) from None
    return grids


def _check_uncompressed_size(table: Path) -> None:
    if not zipfile.is_zipfile(table):
        return
    with zipfile.ZipFile(table) as archive:
        size_bytes = sum(member.file_size for member in archive.infolist())
    if size_bytes > MAX_BYTES:
        raise InputError(f"{table} exceeds the limit of 1 GiB when decompressed. Save it as CSV.")


def _read_grid(table: Path, sheet: "CalamineSheet", has_merge_data: bool) -> list[list[str]]:
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > MAX_CELLS:
        raise _create_cell_limit_error(table)
    grid = [
        _normalize_cells([_format_cell(cell) for cell in row])
        for row in sheet.to_python(skip_empty_area=False)
    ]
    if has_merge_data:
        # Copy a merged cell, such as a patient ID that spans several slices, to each of its rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            for row in grid[top + 1 : bottom + 1]:
                row[left : left + 1] = grid[top][left : left + 1]
    return grid


def _format_cell(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):  # Excel stores every number as a float and displays 15 digits.
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)
