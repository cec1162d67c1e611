"""The local working copy of a run in an S3 bucket, and the driver's lease on that run."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from bubblenet.errors import InputError, LeaseLostError, RunError
from bubblenet.ownership import RECORD_FILE_NAME, track_directory
from bubblenet.storage.backend import Storage, StorageError
from bubblenet.storage.locking import create_locked_error, create_unrelated_files_error

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())

LEASE_FILE_NAME = ".lease"
LEASE_RENEWAL_INTERVAL_S = 3.0
LEASE_TIMEOUT_S = 12.0
PUBLISH_INTERVAL_S = 10.0
TRANSFER_THREAD_COUNT = 16
EVENTS_PREFIX = "journal/"  # Each event is one object, since S3 does not support appending.
# These are written directly to the bucket.
UNMIRRORED_PREFIXES = (EVENTS_PREFIX, "checkpoints/", "predictions/")
# A local deletion is propagated to the bucket only under these prefixes.
DELETABLE_PREFIXES = (
    "model/",
    "tensorboard/",
    "scored/",
    "tables/",
    "figures/",
    "test_predictions.csv",
    "backup-",  # A backup is deleted if it is identical to the file that replaced it.
)

_FileVersion = tuple[int, int]  # The modification time in nanoseconds, and the size in bytes.


class BucketMirror:
    """Synchronises a local directory with a run in a bucket, under an exclusive lease.

    Args:
        bucket: The run's remote location.
        journal_path: The path of the journal, at the top level of the local directory.
    """

    def __init__(self, bucket: Storage, journal_path: Path) -> None:
        self._bucket = bucket
        self._journal_path = journal_path
        self._directory = journal_path.parent
        self._owner_id = secrets.token_hex(8).encode()
        self._published_versions: dict[str, _FileVersion] = {}
        self._publish_lock = threading.Lock()

    @contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Acquire the lease and download the run. Publish changes periodically and on exit.

        Raises:
            InputError: The bucket is inaccessible or contains unrelated files, or another driver
                holds the lease.
        """
        try:
            names = {name for name in self._bucket.list_files() if not _is_hidden(name)}
            if names and not any(name.startswith(EVENTS_PREFIX) for name in names):
                raise create_unrelated_files_error(self._bucket.location, min(names), "run")
            self._acquire_lease()
        except StorageError as error:
            raise InputError(f"{error}. Check the bucket name and the credentials.") from None
        try:
            with _call_periodically(self._renew_lease, LEASE_RENEWAL_INTERVAL_S):
                self._download_run()
                try:
                    with (
                        track_directory(self._directory),
                        _call_periodically(self.publish, PUBLISH_INTERVAL_S),
                    ):
                        yield
                finally:
                    with suppress(RunError):  # It would mask the exception that stopped the run.
                        self.publish()
        finally:
            with suppress(RunError):
                self._check_lease()
                self._bucket.delete(LEASE_FILE_NAME)

    def publish(self) -> None:
        """Upload the changed local files, and propagate local deletions to the bucket."""
        with self._publish_lock, ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as executor:
            self._check_lease()
            versions = self._read_file_versions()
            changed_names = {
                name for name in versions if self._published_versions.get(name) != versions[name]
            }
            # JSON files refer to other files, so they are uploaded last.
            json_names = {name for name in changed_names if name.endswith(".json")}
            for names in (changed_names - json_names, json_names):
                list(executor.map(self._upload_file, names))
            deleted_names = [
                name
                for name in self._published_versions.keys() - versions.keys()
                if name.startswith(DELETABLE_PREFIXES)
            ]
            if self._journal_path.exists():  # Otherwise the local cache was cleared externally.
                list(executor.map(self._bucket.delete, deleted_names))
            self._published_versions = versions

    def _acquire_lease(self) -> None:
        """Create the lease, after deleting an existing one that is not renewed in time.

        Polling for a change of content requires no clock synchronisation between machines.
        """
        initial_lease = self._bucket.read(LEASE_FILE_NAME)
        deadline = time.monotonic() + LEASE_TIMEOUT_S
        lease = initial_lease
        while lease is not None and lease == initial_lease:
            time.sleep(LEASE_RENEWAL_INTERVAL_S / 3)
            lease = self._bucket.read(LEASE_FILE_NAME)
            if lease == initial_lease and time.monotonic() > deadline:
                self._bucket.delete(LEASE_FILE_NAME)
                lease = None
        token = self._generate_lease_token()
        if lease is not None or not self._bucket.create_exclusive(LEASE_FILE_NAME, token):
            raise create_locked_error(self._bucket.location, "run")

    def _renew_lease(self) -> None:
        self._check_lease()
        self._bucket.write(LEASE_FILE_NAME, self._generate_lease_token())

    def _check_lease(self) -> None:
        if not (self._bucket.read(LEASE_FILE_NAME) or b"").startswith(self._owner_id):
            raise LeaseLostError

    def _generate_lease_token(self) -> bytes:
        return self._owner_id + secrets.token_hex(8).encode()

    def _download_run(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        # Discard an earlier copy, except for the files that the user has added or modified.
        with track_directory(self._directory) as record:
            for path in record.list_paths():
                record.remove(path)
        for path in (self._journal_path, self._directory / "run.log"):
            path.unlink(missing_ok=True)
        with ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as executor:
            list(executor.map(self._download_file, filter(_is_mirrored, self._bucket.list_files())))
        self._published_versions = self._read_file_versions()

    def _download_file(self, name: str) -> None:
        path = self._directory / name
        if not path.is_relative_to(self._directory):
            return
        content = self._bucket.read(name)
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def _upload_file(self, name: str) -> None:
        with suppress(FileNotFoundError):  # The run may have deleted the file since it was listed.
            self._bucket.write(name, (self._directory / name).read_bytes())

    def _read_file_versions(self) -> dict[str, _FileVersion]:
        versions = {}
        for name in filter(_is_mirrored, Storage(self._directory).list_files()):
            with suppress(FileNotFoundError):
                status = (self._directory / name).stat()
                versions[name] = status.st_mtime_ns, status.st_size
        return versions


def _is_hidden(name: str) -> bool:
    return any(component.startswith(".") for component in name.split("/"))


def _is_mirrored(name: str) -> bool:
    if name == RECORD_FILE_NAME:
        return True
    return not (_is_hidden(name) or name.startswith(UNMIRRORED_PREFIXES))


@contextmanager
def _call_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` in a background thread for the duration of the block."""
    stop_event = threading.Event()

    def repeat_until_stopped() -> None:
        while not stop_event.wait(interval_seconds):
            try:
                function()
            except RunError as error:  # If it persists, the next journal append stops the run.
                logger.warning("%s", error)

    thread = threading.Thread(target=repeat_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
