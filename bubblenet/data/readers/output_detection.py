"""Detect bubblenet's output directories, so that their plots and masks are not read as input."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

# A directory is an output directory if it contains all files of any one set.
_MARKER_FILE_SETS = (
    {".bubblenet-outputs"},
    {".evaluation"},
    {".ensemble"},
    {".ablation"},
    {".cross-validation"},
    {".comparison-of-models"},
    {"journal.jsonl", ".lock"},
    {"journal.jsonl", "config.yaml"},
    {"audit.json", "audit.html"},
    {"comparison.json", ".lock"},
    {"summary.json", "report.html"},
)
_OVERLAY_NAME = re.compile(r"\d+-.*\.png|\..*")
_MASK_TABLE_NAME = "volumes.csv"
_MASK_TABLE_HEADER = b"case,whole_ml,"


def is_output_directory(directory: Path, file_names: Collection[str]) -> bool:
    """Return whether a bubblenet command wrote `directory`, which contains `file_names`."""
    names = set(file_names)
    # The marker file is a sibling of the directory and may remain after the overlays are deleted,
    # so check the file names too.
    has_overlay_names = names and all(map(_OVERLAY_NAME.fullmatch, names))
    if has_overlay_names and directory.with_name(f".{directory.name}.bubblenet-overlays").exists():
        return True
    if _MASK_TABLE_NAME in names:
        with suppress(OSError), (directory / _MASK_TABLE_NAME).open("rb") as file:
            if file.read(len(_MASK_TABLE_HEADER)) == _MASK_TABLE_HEADER:
                return True
    return any(marker_files <= names for marker_files in _MARKER_FILE_SETS)
