"""The layout of output directories and run directories."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from bubblenet.config.schema import MODEL_OPTION_PREFIX, Config
from bubblenet.errors import InputError
from bubblenet.files import write_text
from bubblenet.ownership import find_record
from bubblenet.storage.backend import Storage, parse_bucket_uri
from bubblenet.storage.journal import Journal
from bubblenet.storage.locking import lock_directory
from bubblenet.storage.mirror import EVENTS_PREFIX, BucketMirror
from bubblenet.storage.stages import StageFiles
from bubblenet.storage.summary import Summary, validate_summary

JOURNAL_FILE_NAME = "journal.jsonl"
SPLIT_FILE_NAME = "split.csv"
# These resume nested runs, so a modified result is moved to a backup instead of stopping them.
RESUMABLE_KINDS = ("cross-validation", "ablation", "comparison-of-models")


@dataclass(frozen=True)
class Result:
    """The outputs of `run`, `ensemble`, `ablate` or `evaluate`.

    Attributes:
        folder: The output directory. For a run in a bucket, this is its local mirror.
        model: The model directory, which `bubblenet.load` accepts. It is the first fold's model
            for a cross-validation, and the input model for `ablate` and `evaluate`.
        summary: The contents of summary.json.
    """

    folder: Path
    model: Path
    summary: dict[str, Any] = field(repr=False)


class OutputDirectory:
    """The paths of the files that every command that scores a model writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.model = path / "model"
        self.test_predictions = path / "test_predictions.csv"
        self.scored = path / "scored"
        self.tables = path / "tables"
        self.figures = path / "figures"
        self.scan_images = self.figures / "scans"

    def get_scan_image_path(self, row_index: int) -> Path:
        return self.scan_images / f"row-{row_index}.jpg"

    @contextmanager
    def lock_for_result(self, kind: str, subject: str = "") -> Iterator[None]:
        """Lock a directory that is new, or has an earlier result of the same `kind` and `subject`.

        Raises:
            InputError: The directory has other contents, or a result that the user has modified.
        """
        marker = self.path / f".{kind}"
        if (self.path / JOURNAL_FILE_NAME).exists():
            raise InputError(f"{self.path} contains a run. Use a new or empty directory as --out.")
        subject_digest = hashlib.sha256(os.fsencode(subject)).hexdigest()
        with lock_directory(self.path, marker, kind) as record:
            if self.summary.exists() and marker.read_bytes() != subject_digest.encode():
                raise InputError(f"{self.path} contains another {kind}. Use another --out.")
            if kind not in RESUMABLE_KINDS:
                record.check_unchanged(record.list_paths())
            write_text(marker, subject_digest)
            try:
                yield
            finally:
                if not any(self.path.glob("[!.]*")):
                    marker.unlink()

    @contextmanager
    def lock_for_report(self) -> Iterator[None]:
        """Lock a finished result. Raises InputError if the user has modified its report's files."""
        with lock_directory(self.path, self.summary, "run") as record:
            generated_paths = [*self.tables.glob("*"), *self.figures.glob("*.*")]
            record.check_unchanged([self.summary, self.report, *generated_paths])
            yield

    def check_inputs(self, inputs: object) -> None:
        """Raise InputError if the result has other `inputs`. Requires `lock_for_result`."""
        for path in (self.summary, self.model / "bundle.json"):
            record = find_record(path)
            assert record is not None, "The directory must be locked."
            record.check_inputs(path, [inputs])

    def write_summary(self, summary: Summary) -> None:
        validate_summary(summary)
        write_text(self.summary, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def read_summary(self) -> dict[str, Any]:
        return json.loads(self.summary.read_bytes())


class RunDirectory(OutputDirectory):
    """The paths of a run's files.

    Attributes:
        storage: The durable location of the run: a local directory or a bucket.
        path: The local directory. For a bucket, it is a mirror under `mirror_root`.
    """

    def __init__(self, out: str | Path, mirror_root: Path = Path()) -> None:
        uri = parse_bucket_uri(out)
        mirror_path = mirror_root / hashlib.sha256(str(uri).encode()).hexdigest()[:12]
        super().__init__(mirror_path if uri else Path(out).expanduser().resolve())
        self.storage = Storage(uri or self.path)
        self.journal = self.path / JOURNAL_FILE_NAME
        self._mirror = BucketMirror(self.storage, self.journal) if uri else None
        self.config = self.path / "config.yaml"
        self.split = self.path / SPLIT_FILE_NAME
        self.fingerprints = self.path / "fingerprints.csv"
        self.trials = self.path / "trials.csv"
        self.gan_samples = self.path / "gan_samples.png"
        self.tensorboard = self.path / "tensorboard"
        self.stages = StageFiles(self.storage)
        self.log = self.path / "run.log"

    @property
    def has_results(self) -> bool:
        try:
            self.read_summary()
        except (FileNotFoundError, ValueError):
            return False
        return self.model.exists() and self.report.exists()

    def lock(self) -> AbstractContextManager[object]:
        """Return a context that holds the bucket's lease, or the local directory's lock."""
        if self._mirror:
            return self._mirror.hold_lease()
        return lock_directory(self.path, self.journal, "run")

    def open_journal(self) -> Journal:
        bucket_events = self.storage / EVENTS_PREFIX.rstrip("/") if self._mirror else None
        return Journal(self.journal, bucket_events)

    def publish(self) -> None:
        """Make the results durable: upload them to the bucket, or flush them to the local disk."""
        if self._mirror:
            self._mirror.publish()
            return
        paths = [self.summary, self.report, self.test_predictions]
        paths += [*self.model.iterdir(), *self.scored.glob("*")]
        for path in paths:
            # The user may have added subdirectories or read-only files.
            if path.is_file() and os.access(path, os.W_OK):
                with path.open("ab") as file:
                    os.fsync(file.fileno())

    def write_config(self, config: Config) -> None:
        """Write config.yaml, without the fixed values of the searched settings."""
        settings = config.model_dump(mode="json")
        for key, parameter in config.search.space.items():
            # A conditional parameter keeps its fixed value, which applies when `when` is not met.
            if not parameter.when and not key.startswith(MODEL_OPTION_PREFIX):
                section, name = key.split(".")
                del settings[section][name]
            settings["search"]["space"][key] = parameter.model_dump(exclude_defaults=True)
        yaml = YAML()
        yaml.width = 4096  # Do not wrap long paths.
        buffer = io.StringIO()
        yaml.dump(settings, buffer)
        write_text(self.config, buffer.getvalue())
