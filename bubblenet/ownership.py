"""A record of the files that bubblenet wrote, so that it never overwrites a user's file.

Inside `track_directory` or `track_files`, every write through `bubblenet.files` and every
`remove_output` consults the record. A file whose digest is not recorded is moved to a backup
directory. Commands that can fail early call `check_unchanged` or `check_inputs` first.
"""

import filecmp
import hashlib
import json
import shutil
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from bubblenet.digests import compute_file_digest
from bubblenet.errors import InputError

RECORD_FILE_NAME = ".bubblenet-outputs"
# Other subdirectories contain a nested run, or files that are written once, such as checkpoints.
TRACKED_SUBDIRECTORIES = ("model", "scored", "tables", "figures")
_EMPTY_DIGEST = hashlib.sha256().hexdigest()[:32]


class _Entry(NamedTuple):
    digests: list[str]  # The old and the new digest, in case of a crash before the rename.
    input_digests: list[str]


class OutputRecord:
    """The digests of the outputs in `directory`, stored as JSON lines in the file `record_name`.

    With `names`, only those files are tracked.
    """

    def __init__(self, directory: Path, record_name: str, names: Collection[str] | None) -> None:
        self._directory = directory
        self._path = directory / record_name
        self._names = names
        self._entries = dict(_read_entries(self._path))
        self._declared_inputs: dict[str, list[str]] = {}
        self._backup_directory: Path | None = None
        self._backups: dict[Path, Path] = {}
        self._is_modified = False
        self._lock = threading.RLock()

    def is_tracked(self, path: Path) -> bool:
        """Return whether this record is responsible for `path`, which need not exist."""
        if not path.is_relative_to(self._directory):
            return False
        if self._names is not None:
            return self._get_name(path) in self._names
        components = path.relative_to(self._directory).parts
        is_hidden = path.name.startswith(".")
        return not is_hidden and (len(components) == 1 or components[0] in TRACKED_SUBDIRECTORIES)

    def list_paths(self) -> list[Path]:
        return [self._directory / name for name in self._entries]

    def is_recorded(self, path: Path) -> bool:
        return self._get_name(path) in self._entries

    def check_unchanged(self, paths: Iterable[Path]) -> None:
        """Raise InputError if one of `paths` was modified after bubblenet wrote it."""
        for path in paths:
            if self.is_recorded(path) and path.exists() and not self._is_unchanged(path):
                raise InputError(
                    f"{path} was modified after bubblenet wrote it, and would be overwritten. "
                    "Move or delete it, or write to another location."
                )

    def check_inputs(self, path: Path, inputs: Collection[object]) -> None:
        """Declare the inputs of `path`. Raise InputError if it was written from other inputs.

        Inputs are compared by `repr`. They may be added, but none may be changed or dropped.
        """
        if path.exists() and not self.has_inputs(path, inputs):
            raise InputError(
                f"{path} is a result for other inputs (model, data or settings), and would be "
                "overwritten. Move or delete it, or write to another location."
            )
        self._declared_inputs[self._get_name(path)] = sorted(_hash_inputs(inputs))

    def has_inputs(self, path: Path, inputs: Collection[object]) -> bool:
        """Return whether `inputs` include every input that is recorded for `path`."""
        entry = self._entries.get(self._get_name(path))
        return entry is None or _hash_inputs(inputs).issuperset(entry.input_digests)

    def untrack_file(self, path: Path) -> None:
        """Treat `path` as a user file, which is backed up before different content replaces it."""
        self._entries.pop(self._get_name(path), None)

    def replace(self, source: Path, path: Path) -> None:
        """Rename `source` to `path` and record it. Unrecorded content is backed up first."""
        name = self._get_name(path)
        digest = compute_file_digest(source)
        with self._lock:
            previous_entry = self._entries.get(name, _Entry([], []))
            current_digest = compute_file_digest(path) if path.is_file() else ""
            replaceable_digests = (digest, _EMPTY_DIGEST, *previous_entry.digests)
            if path.exists() and current_digest not in replaceable_digests:
                self._move_to_backup(path)
            digests = [current_digest, digest] if path.exists() else [digest]
            entry = _Entry(digests, self._declared_inputs.get(name, previous_entry.input_digests))
            self._is_modified = True
            with self._path.open("a", encoding="ascii") as file:
                file.write(_format_entry(name, entry))
            self._entries[name] = entry
            source.replace(path)
            self._entries[name] = entry._replace(digests=[digest])

    def remove(self, path: Path) -> None:
        """Delete `path` if it is an unmodified output, and otherwise move it to a backup."""
        with self._lock:
            if self._is_unchanged(path):
                path.unlink()
                self._is_modified = True
            elif path.exists():
                self._move_to_backup(path)

    def close(self) -> None:
        """Compact the record, and report any backups on stderr."""
        with suppress(OSError):  # On a full disk, the appended lines remain valid.
            self._remove_redundant_backups()
            if self._is_modified:
                self._compact_record()
        if self._backups:
            names = list(map(self._get_name, self._backups))
            remainder = f" and {len(names) - 3} more" if len(names) > 3 else ""
            print(
                f"Kept the earlier {', '.join(names[:3])}{remainder} in {self._backup_directory}: "
                "modified, or not recorded as bubblenet's output for these inputs.",
                file=sys.stderr,
            )

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self._directory).as_posix()

    def _is_unchanged(self, path: Path) -> bool:
        entry = self._entries.get(self._get_name(path))
        return entry is not None and path.is_file() and compute_file_digest(path) in entry.digests

    def _move_to_backup(self, path: Path) -> None:
        if self._backup_directory is None or path in self._backups:
            candidates = (self._directory / f"backup-{number}" for number in count(1))
            self._backup_directory = next(
                directory for directory in candidates if not directory.exists()
            )
        backup = self._backup_directory / self._get_name(path)
        backup.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, backup)
        self._backups[path] = backup

    def _remove_redundant_backups(self) -> None:
        for path, backup in list(self._backups.items()):
            if path.is_file() and backup.is_file() and filecmp.cmp(path, backup, shallow=False):
                backup.unlink()
                del self._backups[path]
                remove_empty_directories(backup.parent, self._directory)

    def _compact_record(self) -> None:
        lines = [
            _format_entry(name, entry)
            for name, entry in self._entries.items()
            if (self._directory / name).exists()
        ]
        if not lines:
            self._path.unlink(missing_ok=True)
            return
        temporary_path = self._path.with_name(f"{self._path.name}.partial")
        try:
            temporary_path.write_text("".join(lines), encoding="ascii")
            temporary_path.replace(self._path)
        finally:
            temporary_path.unlink(missing_ok=True)


_open_records: list[OutputRecord] = []


def track_directory(directory: Path) -> AbstractContextManager[OutputRecord]:
    """Track the outputs in a directory that the caller has locked."""
    return _open_record(OutputRecord(directory, RECORD_FILE_NAME, None))


def track_files(path: Path, *siblings: Path) -> AbstractContextManager[OutputRecord]:
    """Track only the specified files. The record is a hidden file named after `path`."""
    names = {file.name for file in (path, *siblings)}
    return _open_record(OutputRecord(path.parent, f".{path.name}.bubblenet", names))


def find_record(path: Path) -> OutputRecord | None:
    """Return the most recently opened record that tracks `path`, if any."""
    return next((record for record in _open_records[::-1] if record.is_tracked(path)), None)


def replace_output(source: Path, path: Path) -> None:
    """Rename `source` to `path`. In a tracked directory, a user file is backed up first."""
    if record := find_record(path):
        record.replace(source, path)
    else:
        source.replace(path)


def remove_output(path: Path) -> None:
    """Delete `path` if it exists. In a tracked directory, a user file is backed up instead."""
    if record := find_record(path):
        record.remove(path)
    else:
        path.unlink(missing_ok=True)


def remove_empty_directories(directory: Path, root: Path) -> None:
    """Remove `directory` and its parents below `root`, up to the first that is not empty."""
    with suppress(OSError):
        while directory != root:
            directory.rmdir()
            directory = directory.parent


@contextmanager
def _open_record(record: OutputRecord) -> Iterator[OutputRecord]:
    _open_records.append(record)
    try:
        yield record
    finally:
        _open_records.remove(record)
        record.close()


def _hash_inputs(inputs: Iterable[object]) -> set[str]:
    return {hashlib.sha256(ascii(value).encode()).hexdigest()[:16] for value in inputs}


def _format_entry(name: str, entry: _Entry) -> str:
    return "\n" + json.dumps([name, *entry])  # The newline terminates a truncated last line.


def _read_entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    """Yield the stored entries. Corrupt lines are skipped, so their files count as user files."""
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                name, digests, inputs = json.loads(line)
                if not Path(name).is_absolute() and ".." not in Path(name).parts:
                    yield name, _Entry(list(digests), list(inputs))
