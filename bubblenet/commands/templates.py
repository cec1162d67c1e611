"""The `recipes` and `launchers` commands: copy packaged files for the user to edit."""

import json
from pathlib import Path

from bubblenet.config.recipes import RECIPE_DIRECTORY, list_recipes
from bubblenet.config.reference import build_json_schema
from bubblenet.errors import InputError, format_suggestion
from bubblenet.files import to_absolute_path

LAUNCHER_DIRECTORY = RECIPE_DIRECTORY / "launchers"
SCHEMA_FILE_NAME = "bubblenet.schema.json"


def write_launchers(out: Path) -> list[Path]:
    """Copy the cluster launcher templates into the directory `out`, and return their paths."""
    directory = to_absolute_path(out)
    sources = sorted(path for path in LAUNCHER_DIRECTORY.iterdir() if path.is_file())
    return _write_files({directory / source.name: source.read_bytes() for source in sources})


def copy_recipe(name: str, out: Path) -> list[Path]:
    """Copy a recipe to the file or directory `out`, and return the paths that were written.

    The JSON schema is written beside it, so that an editor can complete and validate the settings.
    """
    recipe_paths = list_recipes()
    if name not in recipe_paths:
        raise InputError(f"There is no recipe '{name}'. {format_suggestion(name, recipe_paths)}")
    source = recipe_paths[name]
    destination = to_absolute_path(out)
    if destination.is_dir():
        destination /= source.name
    schema_directive = f"# yaml-language-server: $schema={SCHEMA_FILE_NAME}\n".encode()
    schema = json.dumps(build_json_schema(), indent=1).encode()
    return _write_files(
        {destination: schema_directive + source.read_bytes()},
        generated_files={destination.with_name(SCHEMA_FILE_NAME): schema},
    )


def _write_files(
    editable_files: dict[Path, bytes], generated_files: dict[Path, bytes] | None = None
) -> list[Path]:
    """Write all files, unless that would overwrite an editable file with different content."""
    files = editable_files | (generated_files or {})
    try:
        for path, content in editable_files.items():
            if path.exists() and path.read_bytes() != content:
                raise InputError(f"{path} exists with different content. Use another --out.")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot use {error.filename} for --out: {error.strerror}.") from None
    return list(files)
