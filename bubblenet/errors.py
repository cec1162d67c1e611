"""Exceptions that the command line shows as one message instead of a traceback."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
# numpy, tempfile and safetensors report a full disk with these messages and without its errno.
_FULL_DISK_PATTERN = (
    r"\d+ requested and \d+ written|No usable temporary directory|No space left on device"
)


class InputError(ValueError):
    """Invalid user input, such as a setting, an argument or a data file.

    The message names the cause and the remedy. The command line exits with status 2.

    Example:
        >>> try:
        ...     bubblenet.load("missing/model")
        ... except bubblenet.InputError as error:
        ...     print(error)
    """


class RunError(RuntimeError):
    """A failure of a run with valid input, such as a full disk.

    The message names the cause. The command line exits with status 1.
    """


class LeaseLostError(RunError):
    """Another driver process is writing to the same run."""

    def __str__(self) -> str:
        return "Another driver has taken over this run, so this driver is stopping."


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Convert errors from a full, read-only or inaccessible file system to RunError."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
            cause = f"Cannot access {error.filename or 'a file'}: {error.strerror}"
        elif re.search(_FULL_DISK_PATTERN, str(error)):
            cause = f"Cannot write a file: No space left on device ({error})"
        else:
            raise
        raise RunError(
            f"{cause}. Check the free space and permissions of the output directory, the cache "
            "and TMPDIR, and run the command again."
        ) from error


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or lists all of them."""
    valid_names = list(valid_names)
    matches = get_close_matches(name, valid_names, n=1, cutoff=0.7)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {', '.join(valid_names)}."
