"""File digests."""

import hashlib
from pathlib import Path


def compute_file_digest(path: Path, length: int = 32) -> str:
    """Return the first `length` hexadecimal digits of a file's SHA-256 digest."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:length]
