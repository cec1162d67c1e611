"""The writer of trials.csv, which has a row for each finished stage."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bubblenet.files import encode_csv_rows, write_bytes
from bubblenet.storage.events import StageFinished

COLUMNS = ("trial", "stage", "size", "status", "loss", "accuracy", "started", "finished")


class TrialTable:
    """The content of trials.csv. Rows are encoded once, so saving thousands of them is cheap.

    Args:
        path: The path of the file.
        parameter_names: The hyperparameters, whose columns follow `COLUMNS`.
        is_leaky: Whether to add the column `split`, which marks a split with patient leakage.
    """

    def __init__(self, path: Path, parameter_names: Sequence[str], is_leaky: bool) -> None:
        self._path = path
        self._parameter_names = parameter_names
        self._constant_columns = {"split": "leaky"} if is_leaky else {}
        header = [*COLUMNS, *parameter_names, *self._constant_columns]
        self._content = bytearray(encode_csv_rows([header]))

    def add_row(self, result: StageFinished, params: Mapping[str, Any]) -> None:
        row = [
            result.trial,
            result.stage,
            result.size,
            "ok" if result.error is None else "failed",
            result.loss,
            result.secondary_metric,
            round(result.start_seconds, 2),
            round(result.elapsed_seconds, 2),
            *map(params.get, self._parameter_names),
            *self._constant_columns.values(),
        ]
        self._content += encode_csv_rows([row])

    def save(self) -> None:
        """Replace the file atomically with all rows."""
        write_bytes(self._path, self._content)
