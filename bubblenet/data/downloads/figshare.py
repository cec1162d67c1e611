"""List and download an article's files with the Figshare API v2."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import requests
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from bubblenet.errors import RunError

API_URL = "https://api.figshare.com/v2"
READ_TIMEOUT_S = 60.0  # A connection fails if it delivers no data for this long.
CHUNK_SIZE_BYTES = 1 << 16


class ArticleFile(BaseModel):
    """The fields of the API's `PublicFile` that a download requires."""

    # The name becomes a local path, so it must not contain a directory.
    name: Annotated[str, Field(pattern=r"^\w[\w .()-]*$")]
    size: NonNegativeInt
    download_url: str
    computed_md5: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class _Article(BaseModel):
    files: list[ArticleFile]


def list_files(article_id: int, version: int) -> list[ArticleFile]:
    """List the files of an article with at most ten. Longer lists need the paginated endpoint."""
    url = f"{API_URL}/articles/{article_id}/versions/{version}"
    with _open_url(url, "the file list") as response:
        try:
            return _Article.model_validate_json(response.content).files
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "response body"
            raise RunError(
                f"{url} returned an invalid file list ({location}: {first_error['msg']}). "
                "A proxy or login page may have intercepted the request."
            ) from None


def download_file(file: ArticleFile, directory: Path, on_progress: Callable[[int], None]) -> Path:
    """Download `file` into `directory`, unless a valid copy exists, and return its path.

    The file gets its final name only after its checksum is verified. `on_progress` is called with
    the number of bytes received so far.
    """
    path = directory / file.name
    partial_path = directory / ".partial"
    if path.exists() and compute_md5(path) == file.computed_md5:
        return path
    try:
        with _open_url(file.download_url, file.name) as response, partial_path.open("wb") as output:
            for chunk in response.iter_content(CHUNK_SIZE_BYTES):
                output.write(chunk)
                on_progress(output.tell())
                if output.tell() > file.size:  # An unbounded response must not fill the disk.
                    break
        if compute_md5(partial_path) != file.computed_md5:
            raise RunError(
                f"The download of {file.name} is corrupt: its MD5 checksum does not match the "
                "one that Figshare lists."
            )
        return partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


@contextmanager
def _open_url(url: str, description: str) -> Iterator[requests.Response]:
    prefix = f"Cannot download {description} from {urlsplit(url).netloc}"
    try:
        with requests.get(url, stream=True, timeout=READ_TIMEOUT_S) as response:
            # `raise_for_status` would miss the empty 202 with which the firewall blocks scripts.
            if response.status_code != 200:
                raise RunError(
                    f"{prefix}: the server returned HTTP {response.status_code}. "
                    "The service may be unavailable, or may block automated requests."
                )
            yield response
    except requests.RequestException as error:
        cause = _describe_root_cause(error)
        raise RunError(f"{prefix}: {cause}. Check the network and proxy settings.") from None


def _describe_root_cause(error: BaseException) -> str:
    """Describe the innermost exception, without the verbose connection-pool wrappers."""
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection was interrupted"
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return f"timed out after {READ_TIMEOUT_S:g} s without data"
    return getattr(error, "strerror", None) or str(error)
