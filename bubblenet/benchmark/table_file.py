"""Read a tuning table from CSV: parameter columns, `loss`, and optional `stage` and `seconds`."""

import csv
import math
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.benchmark.table_problem import TableProblem, create_table_problem
from bubblenet.data.manifest import MISSING_VALUE_MARKERS, format_items
from bubblenet.errors import InputError
from bubblenet.search.dimensions import Array

LOSS_COLUMN = "loss"
STAGE_COLUMN = "stage"
SECONDS_COLUMN = "seconds"
RESULT_COLUMNS = (LOSS_COLUMN, STAGE_COLUMN, SECONDS_COLUMN)
FAILURE_MARKERS = (*MISSING_VALUE_MARKERS, "failed")


def read_table_file(path: Path) -> TableProblem:
    """Read and validate a tuning table. Raises InputError with the rows that are invalid."""
    line_numbers, columns = _read_columns(path)

    def check_column(column: str, is_invalid: NDArray[np.bool_], expected: str) -> None:
        if is_invalid.any():
            cells = compress(zip(line_numbers, columns[column], strict=True), is_invalid)
            rows = [f"row {line_number} ('{cell}')" for line_number, cell in cells]
            raise InputError(
                f"{path}: {column} must be {expected}, but is not in {format_items(rows)}."
            )

    losses = _parse_numbers(columns[LOSS_COLUMN])
    is_failure = np.array([cell.casefold() in FAILURE_MARKERS for cell in columns[LOSS_COLUMN]])
    check_column(
        LOSS_COLUMN, np.isnan(losses) & ~is_failure, "a number with a decimal point, or empty"
    )
    stages = np.zeros(len(line_numbers))
    if STAGE_COLUMN in columns:
        stages = _parse_numbers(columns[STAGE_COLUMN])
        check_column(STAGE_COLUMN, ~np.isfinite(stages), "a number")
    seconds = None
    if SECONDS_COLUMN in columns:
        seconds = _parse_numbers(columns[SECONDS_COLUMN])
        has_duration = np.isfinite(seconds) & (seconds > 0)
        check_column(SECONDS_COLUMN, ~has_duration & np.isfinite(losses), "a number > 0")
        seconds[~has_duration] = np.nan
    parameters = {
        name: _encode_levels(cells) for name, cells in columns.items() if name not in RESULT_COLUMNS
    }
    if not parameters:
        raise InputError(f"{path} has no parameters. Add a column for each parameter.")
    return create_table_problem(
        path.name,
        {name: levels for name, (levels, _) in parameters.items()},
        np.column_stack([level_indices for _, level_indices in parameters.values()]),
        np.unique(stages, return_inverse=True)[1],
        losses,
        seconds,
    )


def _read_columns(path: Path) -> tuple[list[int], dict[str, Sequence[str]]]:
    """Return the line number of each data row, and the cells by column name."""
    rows = _read_rows(path)
    raw_header = rows.pop(min(rows)) if rows else []
    header = [name.lower() if name.lower() in RESULT_COLUMNS else name for name in raw_header]
    if LOSS_COLUMN not in header or not rows:
        actual = f"Its header is {format_items(raw_header)}." if raw_header else "It is empty."
        raise InputError(
            f"{path} needs a header with a 'loss' column and a column for each parameter, and at "
            f"least one data row. {actual}"
        )
    duplicate_names = [name for name in header if header.count(name) > 1]
    if duplicate_names:
        raise InputError(
            f"{path} has more than one '{duplicate_names[0]}' column. Rename all but one."
        )
    ragged_rows = [f"row {number}" for number, row in rows.items() if len(row) != len(header)]
    if ragged_rows:
        raise InputError(
            f"{path} has {len(header)} columns in its header, but a different number in "
            f"{format_items(ragged_rows)}."
        )
    return list(rows), dict(zip(header, zip(*rows.values(), strict=True), strict=True))


def _read_rows(path: Path) -> dict[int, list[str]]:
    """Return the non-empty rows by line number. The delimiter is detected from the header."""
    rows = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header_line = file.read(4096).lstrip().partition("\n")[0]
            file.seek(0)
            reader = csv.reader(file, delimiter=max(",;\t", key=header_line.count))
            for raw_row in reader:
                row = [cell.strip() for cell in raw_row]
                if any(row):
                    rows[reader.line_num] = row
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f"{path} is not a UTF-8 CSV table. Save it as 'CSV UTF-8'.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return rows


def _parse_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _parse_numbers(cells: Sequence[str]) -> Array:
    return np.array([_parse_number(cell) for cell in cells])


def _encode_levels(cells: Sequence[str]) -> tuple[list[Any], list[int]]:
    """Return a column's sorted distinct values, and each cell's index among them.

    The values are numbers if every cell is numeric, and otherwise strings.
    """
    values: dict[str, Any] = {cell: _parse_number(cell) for cell in set(cells)}
    if not all(math.isfinite(value) for value in values.values()):
        values = {cell: cell for cell in values}
    elif all(value.is_integer() for value in values.values()):
        values = {cell: int(value) for cell, value in values.items()}
    indices = {level: index for index, level in enumerate(sorted(set(values.values())))}
    return list(indices), [indices[values[cell]] for cell in cells]
