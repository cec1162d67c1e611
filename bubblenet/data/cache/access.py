"""Access to the cache, which stores results under a key of the image content and the settings."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from bubblenet.config.schema import Config
from bubblenet.data.cache.array_store import ArrayStore
from bubblenet.data.cache.checksums import CACHE_VERSION, is_intact, write_entry
from bubblenet.data.cache.entries import USE_MARKER
from bubblenet.data.cache.leases import mark_used
from bubblenet.data.cache.session import open_cache
from bubblenet.errors import InputError


def open_cache_root(config: Config) -> Path:
    """Return a writable cache directory, leased so that this command's entries are not evicted."""
    root = get_configured_root(config)
    with translate_write_errors(root):
        return open_cache(root)


def get_configured_root(config: Config) -> Path:
    """Return `data.cache`, else `$BUBBLENET_CACHE`, else the user's cache directory."""
    default_root = os.environ.get("BUBBLENET_CACHE") or platformdirs.user_cache_dir("bubblenet")
    return config.data.cache or Path(default_root).absolute()


def make_cache_directory(root: Path, name: str) -> Path:
    """Create a cache subdirectory that only its owner can read, because it stores patient scans.

    A new kind of directory must be added to `entries.ENTRY_KINDS`, or it is never evicted.
    """
    directory = root / name
    mark_used(directory / USE_MARKER)
    with translate_write_errors(root):
        if re.search("-[0-9a-f]{32}$", name) and directory.is_file():  # A corrupt entry.
            directory.unlink()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):
        (directory / USE_MARKER).touch()
    return directory


def open_store(root: Path, name: str, key: object) -> ArrayStore:
    """Return the store of per-image results that were computed with the parameters in `key`."""
    return ArrayStore(make_cache_directory(root, f"{name}-{compute_key(key)}"))


def load_or_compute(root: Path, key: object, compute: Callable[[Path], Any]) -> Any:
    """Return the JSON value cached under `key`, and call `compute` to create it on a cache miss.

    `compute` receives a directory for temporary files.
    """
    path = make_cache_directory(root, "audits") / f"{compute_key(key)}.json"
    if not is_intact(path):
        with translate_write_errors(root):
            write_entry(path, json.dumps(compute(path.parent)).encode())
    return json.loads(path.read_bytes())


def compute_key(components: object) -> str:
    """Return a 32-digit hexadecimal digest of the cache version and `repr(components)`."""
    return hashlib.sha256(repr((CACHE_VERSION, components)).encode()).hexdigest()[:32]


def check_disk_space(directory: Path, required_bytes: float, root: Path) -> None:
    """Raise InputError if `directory`, in the cache `root`, has less than `required_bytes` free."""
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"The image cache needs {required_bytes / 1e9:.1f} GB, but {root} has "
            f"{free_bytes / 1e9:.1f} GB free. Set data.cache to another directory, or use smaller "
            "image sizes."
        )


@contextmanager
def translate_write_errors(root: Path) -> Iterator[None]:
    """Raise an OSError from writing the cache in `root` as an InputError with a remedy."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {root}: {error.strerror}. "
            "Set data.cache to another directory."
        ) from None
