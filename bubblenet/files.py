"""Path handling, atomic file writes, and CSV output that is safe from formula injection."""

import csv
import io
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bubblenet.errors import InputError
from bubblenet.ownership import find_record, remove_output, replace_output

# It accepts a single slash, because `Path` collapses "://" to ":/".
URI_SCHEME_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/+")
# Matches the temporary files of `replace_atomically`.
PARTIAL_FILE_PATTERN = r"\.[^/]+\.[0-9a-f]{8}\.partial"
_FORMULA_PATTERN = re.compile(r"'*(?![+-]?\d+(\.\d+)?$)[=+\-@\t\r]")


def to_absolute_path(path: str | os.PathLike[str], base_directory: Path | None = None) -> Path:
    """Return `path` as an absolute path. `base_directory` defaults to the working directory.

    Unlike `Path.resolve`, this preserves symbolic links, because the image paths in a linked table
    are relative to the link.

    Raises:
        InputError: `path` is a URI.
    """
    if scheme := URI_SCHEME_PATTERN.match(os.fspath(path)):
        # Show only the scheme, since the URI may contain credentials.
        raise InputError(
            f"Expected a local path, got {scheme[1]}://…. Only the --out of run and submit, "
            "without --folds, may be a bucket URI."
        )
    joined = (base_directory or Path.cwd()) / os.path.expanduser(path)  # noqa: PTH111
    if ".." not in joined.parts:
        return joined
    return Path(os.path.normpath(joined.parent.resolve() / joined.name))


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    In a tracked directory, content that bubblenet did not write is first moved to a backup.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        replace_output(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Create the directory of a user-specified `path`, and convert any OSError to InputError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise _create_write_error(path, error.strerror) from None


def check_writable(path: Path) -> None:
    """Raise InputError unless the file `path` can be written. Its directory need not exist."""
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise _create_write_error(path, "it is read-only, or not a regular file")
        directory = next(parent for parent in path.parents if os.path.lexists(parent))
        # This gives a name of the same length as the temporary file of `replace_atomically`.
        prefix = f".{path.name}.partial."
        with tempfile.NamedTemporaryFile("wb", buffering=0, dir=directory, prefix=prefix) as file:
            file.write(b"\0")
    except OSError as error:
        raise _create_write_error(path, error.strerror) from None


def write_directory(directory: Path, contents: Mapping[str, bytes], output_pattern: str) -> None:
    """Replace bubblenet's files in `directory` with `contents`, and keep the user's files.

    Nothing is replaced until all contents are written, and the last entry is renamed last. A file
    is an earlier output if it is recorded, or if its name matches the regex `output_pattern`.
    """
    directory.mkdir(exist_ok=True)
    with ExitStack() as stack:
        for name, content in reversed(list(contents.items())):
            stack.enter_context(replace_atomically(directory / name)).write_bytes(content)
    for path in sorted(directory.iterdir()):
        record = find_record(path)
        is_recorded = record is not None and record.is_recorded(path)
        if path.name not in contents and (is_recorded or re.fullmatch(output_pattern, path.name)):
            remove_output(path)


def write_bytes(path: Path, content: bytes | bytearray) -> None:
    """Replace `path` atomically with `content`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically with `text`, encoded as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Replace `path` atomically with a CSV table."""
    write_bytes(path, encode_csv_rows([header]) + encode_csv_rows(rows))


def serialize_array(array: Any) -> bytes:
    """Return `array` in the .npy format."""
    import numpy as np  # A top-level import would slow down `--help`.

    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def encode_csv_rows(rows: Iterable[Sequence[Any]]) -> bytes:
    """Encode `rows` as UTF-8 CSV, escaping cells that a spreadsheet would evaluate as formulas."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_cell, row) for row in rows)
    return buffer.getvalue().encode("utf-8", "surrogateescape")


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `encode_csv_rows` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell


def _escape_cell(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def _create_write_error(path: Path, reason: str | None) -> InputError:
    return InputError(f"Cannot write {path}: {reason}. Use a different path.")
