"""A results table and its cell types, which render as HTML, CSV and LaTeX."""

from dataclasses import dataclass
from typing import Any

# The number of columns that fit on a page, excluding the row labels.
MAX_LATEX_COLUMNS = 5
MAX_LATEX_COLUMNS_WITH_INTERVALS = 3
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}"}  # LaTeX would parse these as options of the preceding line break.
)


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its confidence interval."""

    value: float | None
    interval: list[float] | None = None


@dataclass(frozen=True)
class SubsetScore:
    """The score of a feature subset, and the size of that subset."""

    value: float | None
    feature_count: int | None


class Label(str):
    """A name that CSV files store, with a more descriptive `display_text` for HTML and LaTeX.

    Programs read the CSV files, so the stored name must not change.
    """

    display_text: str

    def __new__(cls, csv_name: str, display_text: str) -> "Label":
        label = super().__new__(cls, csv_name)
        label.display_text = display_text
        return label


_CSV_COLUMN_SUFFIXES = {Estimate: ("", " low", " high"), SubsetScore: ("", " features")}


@dataclass(frozen=True)
class Table:
    """A table whose first column holds the row labels.

    Attributes:
        positive_class: The class that rates such as recall refer to, if the table has any.
    """

    title: str
    header: list[str]
    rows: list[list[Any]]
    note: str = ""
    positive_class: str | None = None

    def to_spreadsheet(self) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the unrounded rows, with interval bounds in separate columns."""
        header = [
            name + suffix
            for name, cell in zip(self.header, self.rows[0], strict=True)
            for suffix in _CSV_COLUMN_SUFFIXES.get(type(cell), ("",))
        ]
        rows = [[value for cell in row for value in _expand_cell(cell)] for row in self.rows]
        if self.positive_class is None:
            return header, rows
        return [*header, "Positive class"], [[*row, self.positive_class] for row in rows]

    def to_latex(self) -> str:
        """Return LaTeX source for the booktabs package. A wide table is split to fit the page."""
        has_intervals = any(isinstance(cell, Estimate) for cell in self.rows[0])
        column_count = MAX_LATEX_COLUMNS_WITH_INTERVALS if has_intervals else MAX_LATEX_COLUMNS
        return "\n".join(
            self._render_latex_columns(start, start + column_count)
            for start in range(1, len(self.header), column_count)
        )

    def _render_latex_columns(self, start: int, stop: int) -> str:
        def render_row(row: list[Any]) -> str:
            texts = (" ".join(format_cell(cell)) for cell in [row[0], *row[start:stop]])
            return " & ".join(map(_escape_latex, texts)) + r" \\"

        caption = f"{self.title}. {self.note if start == 1 else 'Continued.'}"
        alignments = "l" + "r" * len(self.header[start:stop])
        lines = [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_escape_latex(caption)}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            render_row(self.header),
            r"\midrule",
            *map(render_row, self.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def format_cell(cell: Any) -> tuple[str, str]:
    """Return the text of `cell`, and its interval or feature count (empty if it has neither)."""
    if isinstance(cell, Label):
        return cell.display_text, ""
    if isinstance(cell, SubsetScore):
        return _format_value(cell.value), f"({cell.feature_count})" if cell.feature_count else ""
    if isinstance(cell, Estimate):
        interval = "({:.3f} to {:.3f})".format(*cell.interval) if cell.interval else ""
        return _format_value(cell.value), interval
    return _format_value(cell), ""


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < abs(value) < 0.01 else f"{value:.3f}"
    return "n/a" if value is None else str(value)


def _expand_cell(cell: Any) -> list[Any]:
    if isinstance(cell, SubsetScore):
        return [cell.value, cell.feature_count]
    if isinstance(cell, Estimate):
        return [cell.value, *(cell.interval or (None, None))]
    return [cell]


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)
