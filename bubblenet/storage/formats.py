"""The format-version check that all stored files share."""

from pathlib import Path

from bubblenet.errors import InputError


def check_format_version(stored_version: int, supported_version: int, path: Path | str) -> None:
    """Raise InputError if the format version of `path` is greater than `supported_version`."""
    if stored_version > supported_version:
        raise InputError(
            f"{path} was written by a newer bubblenet (format version {stored_version}; this "
            f"release supports up to {supported_version}). Upgrade bubblenet to open it."
        )
