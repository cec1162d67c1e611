"""Write a comparison's summary.json, CSV tables, figures and self-contained report.html."""

import base64
import json
from pathlib import Path
from typing import Any

from bubblenet.files import write_table, write_text
from bubblenet.metrics.comparison import ALPHA
from bubblenet.ownership import remove_output
from bubblenet.report.comparison import formatting
from bubblenet.report.comparison.figures import OPTIONAL_FIGURE_NAMES, render_figures
from bubblenet.report.comparison.formatting import Summary
from bubblenet.report.html import render_template
from bubblenet.storage.comparison import ComparisonDirectory

Row = dict[str, Any]


def write_outputs(directory: ComparisonDirectory, summary: Summary) -> None:
    """Write all outputs, and delete earlier figures that `summary` no longer has."""
    write_text(directory.summary, json.dumps(summary, indent=1) + "\n")
    for name, rows in _build_tables(summary).items():
        _write_rows(directory.path / f"{name}.csv", rows)
    figures = render_figures(summary)
    directory.figures.mkdir(exist_ok=True)
    for name, svg in figures.items():
        write_text(directory.figures / f"{name}.svg", svg)
    for name in OPTIONAL_FIGURE_NAMES:
        if name not in figures:
            remove_output(directory.figures / f"{name}.svg")
    write_text(directory.report, _render_page(summary, figures))


def _build_tables(summary: Summary) -> dict[str, list[Row]]:
    return {
        "searches": [
            {**search, "best_params": json.dumps(search["best_params"], ensure_ascii=False)}
            for search in summary["searches"]
        ],
        "searchers": [_build_searcher_row(searcher) for searcher in summary["searchers"]],
        "pairs": [_build_pair_row(pair) for pair in summary["pairs"]],
        "curves": [
            {
                "searcher": name,
                summary["curve_axis"]: point,
                **{statistic: values[index] for statistic, values in curve.items()},
            }
            for name, curve in summary["curves"].items()
            for index, point in enumerate(summary["curve_points"])
        ],
    }


def _build_searcher_row(searcher: dict[str, Any]) -> Row:
    swarm = searcher["swarm"] or {}
    return {
        "searcher": searcher["name"],
        "mean_rank": searcher["mean_rank"],
        **{f"regret_{statistic}": value for statistic, value in searcher["regret"].items()},
        "without_result": searcher["without_result"],
        **searcher["effort"],
        "population": swarm.get("population"),
        "synchronous": swarm.get("synchronous"),
    }


def _build_pair_row(pair: dict[str, Any]) -> Row:
    row = dict(pair)
    low, high = row.pop("interval") or (None, None)
    return row | {"difference_low": low, "difference_high": high}


def _write_rows(path: Path, rows: list[Row]) -> None:
    write_table(path, list(rows[0]), (list(row.values()) for row in rows))


def _render_page(summary: Summary, figures: dict[str, str]) -> str:
    images = {name: base64.b64encode(svg.encode()).decode() for name, svg in figures.items()}
    values = {"summary": summary, "images": images, "formatting": formatting, "alpha": ALPHA}
    return render_template(
        "comparison/page.html", {"format_number": formatting.format_number}, **summary, **values
    )
