"""Exclusive access to output directories, and protection of existing output files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bubblenet.errors import InputError
from bubblenet.files import check_writable
from bubblenet.ownership import OutputRecord, track_directory, track_files

LOCK_FILE_NAME = ".lock"


@contextmanager
def lock_directory(
    directory: Path, marker: Path, kind: str, option: str = "--out"
) -> Iterator[OutputRecord]:
    """Lock an output directory, and yield the record that tracks the writes to it.

    If the block exits before `marker` is written, the lock file and a new directory are removed.

    Args:
        directory: It must be new or empty, or contain `marker`.
        marker: The file that identifies a directory as an output of this `kind`.
        kind: The name of the output in error messages, such as "run".
        option: The command-line option that specified `directory`.

    Raises:
        InputError: The directory contains unrelated files, is locked, or is inaccessible.
    """
    lock = FileLock(directory / LOCK_FILE_NAME, timeout=0)
    try:
        is_new = not directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
        visible_names = [path.name for path in directory.iterdir() if not path.name.startswith(".")]
        if visible_names and not marker.exists():
            raise create_unrelated_files_error(directory, min(visible_names), kind, option)
        lock.acquire()
    except Timeout:
        raise create_locked_error(directory, kind, option) from None
    except OSError as error:
        raise InputError(f"Cannot use {directory} for {option}: {error.strerror}.") from None
    try:
        with track_directory(directory) as record:
            yield record
    finally:
        lock.release()
        if not marker.exists():
            (directory / LOCK_FILE_NAME).unlink(missing_ok=True)
            if is_new and not any(directory.iterdir()):
                directory.rmdir()


@contextmanager
def guard_output_files(path: Path, *siblings: Path) -> Iterator[OutputRecord]:
    """Track output files in one directory, which may also contain unrelated files.

    Raises:
        InputError: A file cannot be written, or was modified after bubblenet wrote it.
    """
    paths = [path, *siblings]
    for output_path in paths:
        check_writable(output_path)
    with track_files(*paths) as record:
        record.check_unchanged(paths)
        yield record


def create_unrelated_files_error(
    location: Path | str, file_name: str, kind: str, option: str = "--out"
) -> InputError:
    article = "an" if kind[0] in "aeiou" else "a"
    return InputError(
        f"{location} contains files, such as {file_name}, and is not {article} {kind} directory. "
        f"Set {option} to a new or empty directory."
    )


def create_locked_error(location: Path | str, kind: str, option: str = "--out") -> InputError:
    return InputError(
        f"Another {kind} is in progress in {location}. Wait for it to finish, or use a different "
        f"{option}."
    )
