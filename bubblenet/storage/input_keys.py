"""Keys that identify an output's inputs, for comparison with those of an existing output."""

from contextlib import suppress
from pathlib import Path

from bubblenet.digests import compute_file_digest


def compute_model_key(directory: Path) -> list[str]:
    """Return the digests of a bundle's metadata and weights, which are independent of its path."""
    paths = [directory / "bundle.json", *sorted(directory.glob("member-*.safetensors"))]
    return [compute_file_digest(path) for path in paths]


def get_file_key(path: Path) -> tuple[str, int, int]:
    """Return the path, size and modification time. Hashing every scan would delay start-up."""
    with suppress(OSError):
        status = path.stat()
        return str(path), status.st_size, status.st_mtime_ns
    return str(path), 0, 0
