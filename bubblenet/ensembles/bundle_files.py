"""Reading and writing of a bundle directory, which contains safetensors weights and JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from bubblenet.errors import InputError
from bubblenet.files import write_directory
from bubblenet.storage.formats import check_format_version

BUNDLE_FORMAT = 2  # Members of format 1 have no `preprocess.version`.
METADATA_FILE_NAME = "bundle.json"
WEIGHTS_PATTERN = r"(member(-\d+)+|network-[0-9a-f]+)\.safetensors"

ModelT = TypeVar("ModelT", bound=BaseModel)


class _TaskHeader(BaseModel):
    task: str = "classify"


def resolve_bundle_directory(path: str | Path) -> Path:
    """Return the absolute bundle directory, given that directory or its run directory."""
    directory = Path(path).expanduser().absolute()
    if (directory / "model" / METADATA_FILE_NAME).exists():
        return directory / "model"
    return directory


def read_bundle_task(directory: Path) -> str:
    """Return the name of the task that the bundle in `directory` was trained for."""
    return read_bundle_json(directory / METADATA_FILE_NAME, _TaskHeader).task


def write_bundle_files(directory: Path, metadata: BaseModel, files: Mapping[str, bytes]) -> None:
    """Write a bundle, replacing an existing one only once it is complete. User files are kept."""
    contents = {**files, METADATA_FILE_NAME: metadata.model_dump_json(indent=2).encode()}
    write_directory(directory, contents, WEIGHTS_PATTERN)


def read_bundle_json(path: Path, model_type: type[ModelT]) -> ModelT:
    """Parse a bundle's JSON file. Raise InputError if it is missing, corrupt or too new."""
    try:
        content = json.loads(path.read_bytes())
        check_format_version(content.get("format", BUNDLE_FORMAT), BUNDLE_FORMAT, path.parent)
        return model_type.model_validate(content)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path.parent} is not a model directory: {path.name} is missing. "
            "Pass the 'model' directory of a completed run."
        ) from None
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, AttributeError, TypeError):
        raise create_corrupt_bundle_error(path) from None


def create_corrupt_bundle_error(path: Path) -> InputError:
    return InputError(f"{path} is corrupt. Copy the complete model directory again.")
