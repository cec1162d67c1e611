"""File access for a directory that all nodes can reach, on a file system or in an S3 bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import fsspec

from bubblenet.errors import InputError, RunError
from bubblenet.files import URI_SCHEME_PATTERN, replace_atomically


class StorageError(RunError):
    """A storage operation failed. The failure is not attributed to a trial."""


def parse_bucket_uri(location: str | Path) -> str | None:
    """Return `location` as a normalised S3 URI, or None if it is a local path.

    Raises:
        InputError: The URI has another scheme, credentials, a query string or no prefix.
    """
    scheme = URI_SCHEME_PATTERN.match(str(location))
    if not scheme:
        return None
    uri = f"s3://{str(location)[scheme.end() :].rstrip('/')}"
    # The messages omit the location, since it may contain credentials.
    if scheme[1].lower() != "s3":
        raise InputError(f"--out must be a directory or s3://BUCKET/PREFIX, got {scheme[1]}://.")
    if "@" in uri or "?" in uri:
        raise InputError(
            "--out must not contain credentials or options, since it is written to logs. Assign "
            "each node a role, or set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
            "AWS_ENDPOINT_URL."
        )
    if not urlsplit(uri).path:
        raise InputError("--out requires a prefix after the bucket name, as in s3://BUCKET/PREFIX.")
    return uri


class Storage:
    """Files under a local directory or an S3 prefix, addressed by relative name.

    Writes are atomic. A failed operation raises StorageError.
    """

    def __init__(self, location: str | Path) -> None:
        self.location = str(location)
        self.is_remote = self.location.startswith("s3://")
        try:
            self._file_system = fsspec.filesystem(
                "s3" if self.is_remote else "file", use_listings_cache=False
            )
        except ImportError:
            raise InputError(
                "An s3:// location requires s3fs on every node: pip install 'bubblenet[s3]'."
            ) from None

    def __truediv__(self, subdirectory: str) -> "Storage":
        return Storage(self.get_location(subdirectory))

    def get_location(self, name: str) -> str:
        return f"{self.location}/{name}"

    def read(self, name: str) -> bytes | None:
        """Return the content of a file, or None if it does not exist."""
        with self._translate_errors("read", name), suppress(FileNotFoundError):
            return self._file_system.cat_file(self.get_location(name))
        return None

    def write(self, name: str, content: bytes) -> None:
        """Write a file, and return once it is durable. A local directory must already exist."""
        location = self.get_location(name)
        with self._translate_errors("write", name):
            if self.is_remote:
                self._file_system.pipe_file(location, content)
                return
            with (
                replace_atomically(Path(location)) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

    def create_exclusive(self, name: str, content: bytes) -> bool:
        """Create a file unless it exists, and return True on success.

        Exactly one of several concurrent writers succeeds.
        """
        try:
            with self._translate_errors("write", name):
                self._file_system.pipe_file(self.get_location(name), content, mode="create")
        except StorageError:  # S3 implementations report an existing object with different errors.
            existing_content = self.read(name)
            if existing_content is None:
                raise
            return existing_content == content  # A retry conflicts with its own first attempt.
        return True

    def delete(self, name: str) -> None:
        """Delete a file if it exists."""
        with self._translate_errors("delete", name), suppress(FileNotFoundError):
            self._file_system.rm_file(self.get_location(name))

    def list_files(self) -> set[str]:
        """Return the relative names of all files, recursively."""
        root = self._file_system._strip_protocol(self.location)
        with self._translate_errors("list", ""):
            names = [path.removeprefix(f"{root}/") for path in self._file_system.find(root)]
        # S3 web consoles create an empty object as the marker of a directory.
        return {name for name in names if name and name != root and not name.endswith("/")}

    @contextmanager
    def _translate_errors(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The S3 client's exceptions do not derive from OSError.
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise StorageError(f"Cannot {action} {self.get_location(name)}: {reason}") from error
