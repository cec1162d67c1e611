"""The output directory of `bubblenet compare`: its settings, and a record of each search."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

from bubblenet.errors import InputError
from bubblenet.files import to_absolute_path, write_bytes, write_text
from bubblenet.storage.formats import check_format_version
from bubblenet.storage.locking import lock_directory
from bubblenet.storage.stored_model import StoredModel, store_as

COMPARISON_FORMAT = 1


class SearchKey(NamedTuple):
    """The identity of one search in a comparison."""

    task: str
    searcher: str
    seed: int


class SearchRecord(StoredModel):
    """The result of one search. The lists have an entry for each stage, in completion order.

    Attributes:
        losses: The loss of each stage, or None if it failed.
        finish_times: The completion time of each stage, on the simulated clock.
        best_params: The parameters of the best trial at the last stage.
        errors: The number of failed stages, by error message.
        cost: The workers' total time on the simulated clock.
        searcher_seconds: The searcher's wall-clock time, which the simulated clock excludes.
        versions: The package versions that produced the result.
    """

    key: SearchKey
    trials: list[int] = []
    stages: list[int] = []
    losses: list[float | None] = []
    finish_times: Annotated[list[float], store_as("finished")] = []
    best_params: dict[str, Any] | None = None
    errors: dict[str, int] = {}
    cost: float = 0.0
    searcher_seconds: float = 0.0
    versions: dict[str, str] = {}


class ComparisonSetup(BaseModel):
    """The content of comparison.json."""

    format: PositiveInt = COMPARISON_FORMAT
    settings: dict[str, Any] = {}  # Every setting that affects the result of a search.


class ComparisonDirectory:
    """The paths and stored records of a comparison."""

    def __init__(self, path: str | Path) -> None:
        self.path = to_absolute_path(path)
        self.setup = self.path / "comparison.json"
        self.searches = self.path / "searches"
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.figures = self.path / "figures"

    def lock(self) -> AbstractContextManager[object]:
        return lock_directory(self.path, self.setup, "comparison")

    def read_settings(self) -> dict[str, Any]:
        """Return the settings of the stored searches, or {} before `initialize` is called."""
        if not self.setup.exists():
            return {}
        try:
            content = json.loads(self.setup.read_bytes())
            check_format_version(content["format"], COMPARISON_FORMAT, self.setup)
            return ComparisonSetup.model_validate(content).settings
        except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, TypeError, KeyError):
            raise InputError(
                f"{self.setup} is corrupt, or was not written by bubblenet. Use a different --out."
            ) from None

    def check_settings_unchanged(self, settings: Mapping[str, Any]) -> None:
        """Raise InputError if a stored setting has a different value in `settings`.

        A key that only one side has, such as that of an added table, is not a conflict.
        """
        for name, stored_value in self.read_settings().items():
            if settings.get(name, stored_value) != stored_value:
                raise InputError(
                    f"{self.path} contains a different comparison: {name} was {stored_value!r} "
                    f"and is now {settings[name]!r}. Use the same settings to resume it, or a "
                    "different --out."
                )

    def initialize(self, settings: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Merge `settings` into the stored settings, and write `files`, by name."""
        setup = ComparisonSetup(settings={**self.read_settings(), **settings})
        write_text(self.setup, setup.model_dump_json(indent=2) + "\n")
        self.searches.mkdir(exist_ok=True)
        for name, content in files.items():
            write_bytes(self.path / name, content)

    def save_record(self, record: SearchRecord) -> None:
        write_text(self._get_record_path(record.key), record.model_dump_json() + "\n")

    def load_record(self, key: SearchKey) -> SearchRecord | None:
        """Return the stored record for `key`, or None if that search has not completed."""
        path = self._get_record_path(key)
        try:
            return SearchRecord.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{path} is corrupt. Delete it to rerun that search.") from None

    def count_records(self) -> int:
        return sum(1 for _ in self.searches.glob("*.json"))

    def _get_record_path(self, key: SearchKey) -> Path:
        slug = re.sub(r"[^A-Za-z0-9]+", "-", f"{key.task} {key.searcher}").strip("-")[:80]
        digest = hashlib.sha256(json.dumps([key.task, key.searcher]).encode()).hexdigest()[:8]
        return self.searches / f"{slug}-{digest}-{key.seed}.json"
