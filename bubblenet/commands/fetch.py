"""The `fetch` command: download and extract a public data set, and print its attribution."""

import shlex
import shutil
from pathlib import Path

from bubblenet.data.downloads import figshare
from bubblenet.data.downloads.archives import extract_downloads, is_extraction_complete
from bubblenet.errors import InputError, RunError, format_suggestion
from bubblenet.files import to_absolute_path
from bubblenet.report.terminal import Terminal
from bubblenet.storage.locking import lock_directory

ARTICLE_ID = 1512427
ARTICLE_VERSION = 8  # A published version is immutable, so every user gets the same files.
ARTICLE_URL = f"https://doi.org/10.6084/m9.figshare.{ARTICLE_ID}.v{ARTICLE_VERSION}"
ATTRIBUTION = (
    f"Brain tumor dataset, by Jun Cheng: {ARTICLE_URL}\n"
    "Licence: CC BY 4.0 (https://creativecommons.org/licenses/by/4.0/). "
    "Credit the author wherever you use it."
)
# The slices and the README. cvind.mat contains the author's folds, which bubblenet does not read.
DOWNLOAD_SUFFIXES = (".zip", ".txt")


def fetch_dataset(name: str, out: str | Path, quiet: bool = False) -> Path:
    """Download a data set into `out`, and return the absolute path to pass as `data`."""
    if name != "figshare":
        raise InputError(f"There is no data set '{name}'. {format_suggestion(name, ['figshare'])}")
    terminal = Terminal(quiet)
    output_directory = to_absolute_path(out)
    slice_directory = output_directory / "slices"
    state_directory = output_directory / ".figshare"
    download_directory = state_directory / "downloads"
    checksum_path = state_directory / "checksums.json"
    with (
        lock_directory(output_directory, state_directory, "download"),
        terminal.show_live_status(),
    ):
        try:
            terminal.set_status("Verifying existing files")
            if is_extraction_complete(slice_directory, checksum_path):
                terminal.print_message("All files are present and match their checksums.")
            else:
                paths = _download_files(download_directory, output_directory, terminal)
                terminal.set_status("Extracting")
                extract_downloads(paths, slice_directory, checksum_path)
            shutil.rmtree(download_directory, ignore_errors=True)
        except RunError as error:
            raise RunError(
                f"{error} Run the same command again to resume, or download the zip files at "
                f"{ARTICLE_URL} in a browser and extract them into one directory."
            ) from None
        except OSError as error:
            raise RunError(
                f"Cannot store the data in {output_directory}: {error.strerror or error}. "
                "Fix the cause and run the same command again, or use another --out."
            ) from None
    terminal.print_message(f"\n{ATTRIBUTION}\n\nTo train on it:")
    terminal.print_message(
        f"  bubblenet run --data {shlex.quote(str(output_directory))} --out runs/figshare", "bold"
    )
    return output_directory


def _download_files(
    download_directory: Path, output_directory: Path, terminal: Terminal
) -> list[Path]:
    terminal.set_status("Requesting the file list from Figshare")
    files = [
        file
        for file in figshare.list_files(ARTICLE_ID, ARTICLE_VERSION)
        if file.name.endswith(DOWNLOAD_SUFFIXES)
    ]
    if not any(file.name.endswith(".zip") for file in files):
        raise RunError("Figshare lists no archives for this data set.")
    total_bytes = sum(file.size for file in files)
    existing_bytes = sum(file.size for file in files if (download_directory / file.name).exists())
    # The slices are already compressed, so extraction needs about the archives' size again.
    _check_free_space(output_directory, 2 * total_bytes - existing_bytes)
    download_directory.mkdir(parents=True, exist_ok=True)
    terminal.print_message(
        f"Fetching {len(files)} files, {total_bytes / 1e6:.0f} MB, from {ARTICLE_URL}"
    )
    paths = []
    completed_bytes = 0

    def on_progress(current_file_bytes: int) -> None:
        received_bytes = completed_bytes + current_file_bytes
        terminal.set_status(
            f"Downloading: {received_bytes / 1e6:.0f} of {total_bytes / 1e6:.0f} MB",
            received_bytes / total_bytes,
        )

    for file in files:
        paths.append(figshare.download_file(file, download_directory, on_progress))
        completed_bytes += file.size
        terminal.print_message(f"{file.size / 1e6:>7.1f} MB  {file.name}  checksum verified")
    return paths


def _check_free_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"Download and extraction require {required_bytes / 1e9:.1f} GB, but {directory} has "
            f"{free_bytes / 1e9:.1f} GB free. Free some disk space, or use another --out."
        )
