"""The append-only event log in JSON Lines, from which resuming and all tables are derived."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from bubblenet.errors import InputError, LeaseLostError
from bubblenet.storage.backend import Storage
from bubblenet.storage.events import JOURNAL_FORMAT, AnyEvent, Event, RunAborted
from bubblenet.storage.formats import check_format_version

EventT = TypeVar("EventT", bound=Event)

_EVENT_ADAPTER: TypeAdapter[Event] = TypeAdapter(AnyEvent)


class Journal:
    """The durable log of a run's events.

    Args:
        path: The journal file, which need not exist.
        bucket: Remote storage with one object for each event. If it is set, an event is committed
            once it is in the bucket, and the file is a replica that may lag behind.

    Attributes:
        events: The events after the last `RunAborted`.

    Raises:
        InputError: The journal is corrupt, or has a newer format version.
    """

    def __init__(self, path: Path, bucket: Storage | None = None) -> None:
        self.path = path
        self.events: list[Event] = []
        self._bucket = bucket
        self._line_count = 0
        content = path.read_bytes() if path.exists() else b""
        # Bytes after the last newline are from an interrupted write, which was never committed.
        self._committed_bytes = content.rfind(b"\n") + 1
        try:
            for line in content[: self._committed_bytes].splitlines():
                self._apply_event(self._parse_event(line))
        except InputError:
            if bucket is None:
                raise
            path.unlink()  # The replica is rebuilt from the bucket below.
            self.events = []
            self._line_count = 0
            self._committed_bytes = 0
        if bucket is not None:
            while (remote_line := bucket.read(self._next_object_name)) is not None:
                self._write_line(remote_line, self._parse_event(remote_line))

    @property
    def elapsed_seconds(self) -> float:
        """The run's elapsed time at its latest event."""
        return max((event.elapsed_seconds for event in self.events), default=0.0)

    def append(self, event: Event) -> None:
        """Store `event` durably. Raise LeaseLostError if another driver has appended an event."""
        line = event.model_dump_json().encode() + b"\n"
        bucket = self._bucket
        if bucket is not None and not bucket.create_exclusive(self._next_object_name, line):
            raise LeaseLostError
        self._write_line(line, event)

    def get_events(self, event_type: type[EventT]) -> list[EventT]:
        return [event for event in self.events if isinstance(event, event_type)]

    @property
    def _next_object_name(self) -> str:
        return f"{self._line_count + 1:07}.json"

    def _write_line(self, line: bytes, event: Event) -> None:
        with self.path.open("a+b") as file:
            # Check for a second writer, since locks are node-local on some shared file systems.
            file.seek(self._committed_bytes)
            if b"\n" in file.read():
                raise LeaseLostError
            file.truncate(self._committed_bytes)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._committed_bytes += len(line)
        self._apply_event(event)

    def _apply_event(self, event: Event) -> None:
        self._line_count += 1
        self.events.append(event)
        if isinstance(event, RunAborted):
            self.events = []

    def _parse_event(self, line: bytes) -> Event:
        try:
            content = json.loads(line)
            if isinstance(content, dict) and "format" in content:
                check_format_version(content["format"], JOURNAL_FORMAT, self.path)
            return _EVENT_ADAPTER.validate_python(content)
        except (json.JSONDecodeError, UnicodeDecodeError, ValidationError):
            raise InputError(
                f"Line {self._line_count + 1} of {self.path} is corrupt. Restore the file from a "
                "backup, or start a new run with a different --out."
            ) from None
