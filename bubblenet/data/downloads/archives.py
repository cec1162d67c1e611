"""Extract downloads into a directory atomically, and verify the extracted files."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from bubblenet.data.downloads.figshare import compute_md5
from bubblenet.errors import InputError, RunError
from bubblenet.files import write_text


def is_extraction_complete(directory: Path, checksums_path: Path) -> bool:
    """Return whether `directory` contains every file that `extract_downloads` recorded.

    Raises:
        InputError: If one of the files has been modified.
    """
    if not checksums_path.exists():
        return False
    checksums = json.loads(checksums_path.read_text(encoding="utf-8"))
    return not _find_missing_files(directory, checksums)


def extract_downloads(downloads: Sequence[Path], directory: Path, checksums_path: Path) -> None:
    """Extract the ZIP archives and copy the other downloads into `directory`.

    Existing files are never overwritten. The MD5 checksums are written to `checksums_path`.
    """
    staging_directory = checksums_path.with_name("unpacking")
    shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process may have left it.
    staging_directory.mkdir()
    try:
        for path in downloads:
            _extract_file(path, staging_directory)
        files = sorted(path for path in staging_directory.rglob("*") if path.is_file())
        checksums = {
            path.relative_to(staging_directory).as_posix(): compute_md5(path) for path in files
        }
        write_text(checksums_path, json.dumps(checksums))
        if not directory.exists():
            # Rename atomically, because training on a partial data set would raise no error.
            staging_directory.rename(directory)
            return
        for name in _find_missing_files(directory, checksums):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).rename(directory / name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _extract_file(path: Path, directory: Path) -> None:
    if path.suffix != ".zip":
        shutil.copy(path, directory)
        return
    try:
        with zipfile.ZipFile(path) as archive:
            # `extractall` strips `..` and roots from member names and creates no symbolic links,
            # so it cannot write outside `directory`.
            archive.extractall(directory)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise RunError(f"Cannot extract {path.name}: {error}.") from None


def _find_missing_files(directory: Path, checksums: dict[str, str]) -> list[str]:
    """Return the names that do not exist in `directory`. Raise InputError for a modified file."""
    missing_names = []
    for name, checksum in checksums.items():
        path = directory / name
        if not (path.exists() or path.is_symlink()):
            missing_names.append(name)
        elif not path.is_file() or compute_md5(path) != checksum:
            raise InputError(
                f"{path} differs from the published file and was not overwritten. "
                "Move or delete it to download it again, or specify another --out."
            )
    return missing_names
