"""Write a result's tables and figures, and report.html, which embeds them."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

from bubblenet.files import write_bytes, write_table, write_text
from bubblenet.ownership import remove_output
from bubblenet.report import formatting
from bubblenet.report.html import render_template
from bubblenet.report.result.presenter import Presenter
from bubblenet.report.result.search_tables import SEARCH_TABLE_NAMES
from bubblenet.report.result.table import Table, format_cell
from bubblenet.storage.directories import OutputDirectory
from bubblenet.storage.events import StageFinished
from bubblenet.storage.summary import Summary


def remove_report_files(directory: OutputDirectory, presenter: Presenter) -> None:
    """Delete the files of an earlier result, and no others."""
    paths = [directory.summary, directory.report, directory.test_predictions]
    for name in (*presenter.table_names, *SEARCH_TABLE_NAMES):
        paths += [directory.tables / f"{name}.csv", directory.tables / f"{name}.tex"]
    for name in presenter.figure_names:
        paths += [directory.figures / f"{name}.pdf", directory.figures / f"{name}.svg"]
    for path in (*paths, *_list_scan_images(directory), directory.scored / "test.npz"):
        remove_output(path)


def write_report_files(
    directory: OutputDirectory,
    presenter: Presenter,
    summary: Summary,
    stage_results: Sequence[StageFinished],
    draw_figures: bool,
) -> None:
    """Write each table as CSV and LaTeX, and each figure as PDF and SVG."""
    directory.tables.mkdir(exist_ok=True)
    directory.figures.mkdir(exist_ok=True)
    leak_columns = {"split": "leaky"} if summary["data"]["leaky"] else {}
    for name, table in _build_nonempty_tables(presenter, summary).items():
        header, rows = table.to_spreadsheet()
        marked_rows = ([*row, *leak_columns.values()] for row in rows)
        write_table(directory.tables / f"{name}.csv", [*header, *leak_columns], marked_rows)
        write_text(directory.tables / f"{name}.tex", table.to_latex())
    if draw_figures:
        _write_figures(directory, presenter, summary, stage_results)


def write_page(directory: OutputDirectory, presenter: Presenter, summary: Summary) -> None:
    """Write report.html, with the figures and scan images that are in `directory`."""
    figure_paths = (directory.figures / f"{name}.svg" for name in presenter.figure_names)
    values = {
        "summary": summary,
        "scores": summary["test"] or summary["val"],
        "tables": _build_nonempty_tables(presenter, summary),
        "figures": {p.stem: _encode_data_uri(p, "svg+xml") for p in figure_paths if p.exists()},
        "scan_images": {p.stem: _encode_data_uri(p, "jpeg") for p in _list_scan_images(directory)},
        "presenter": presenter,
        "formatting": formatting,
        "format_cell": format_cell,
        **presenter.get_template_values(),
    }
    write_text(directory.report, render_template(presenter.template, {}, **summary, **values))


def _build_nonempty_tables(presenter: Presenter, summary: Summary) -> dict[str, Table]:
    return {name: table for name, table in presenter.build_tables(summary).items() if table.rows}


def _list_scan_images(directory: OutputDirectory) -> list[Path]:
    paths = directory.scan_images.glob("row-*.jpg")
    return [path for path in paths if re.fullmatch(r"row-\d+", path.stem)]


def _write_figures(
    directory: OutputDirectory,
    presenter: Presenter,
    summary: Summary,
    stage_results: Sequence[StageFinished],
) -> None:
    from bubblenet.report import style  # matplotlib takes half a second to import.

    leak_label = formatting.format_leak_label(summary["data"]).strip()
    with style.apply_style():
        for name, figure in presenter.create_figures(directory, summary, stage_results):
            if leak_label:
                figure.suptitle(leak_label, fontsize=9)
            write_bytes(directory.figures / f"{name}.pdf", style.render_pdf(figure))
            figure.set_layout_engine("none")  # Reuse the layout, which takes half of the time.
            write_text(directory.figures / f"{name}.svg", style.render_svg(figure))


def _encode_data_uri(path: Path, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(path.read_bytes()).decode()}"
