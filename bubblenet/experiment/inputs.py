"""Locate and list a run's images. This imports no torch, so input errors are reported at once."""

from functools import partial
from pathlib import Path

from filelock import FileLock

from bubblenet.config.schema import Config
from bubblenet.data.cache.access import make_cache_directory, open_cache_root
from bubblenet.data.cache.checksums import ensure_files
from bubblenet.data.imaging.phantoms import generate_phantoms
from bubblenet.data.manifest import Manifest
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.errors import InputError
from bubblenet.experiment.task import get_task


def read_data(config: Config) -> Manifest:
    """List the samples, as the task that `config` selects reads them."""
    return get_task(config).read_data(config)


def resolve_data_path(config: Config) -> Path:
    """Return `data.path`, or the table of the phantoms that `data.phantoms` generates."""
    if config.data.path is not None:
        return config.data.path
    patient_count = config.data.phantoms
    if patient_count is None:
        raise InputError(
            "No images were given. Add --data with a directory of class directories or a table, "
            "or try 'bubblenet run demo --out DIR'."
        )
    directory = make_cache_directory(open_cache_root(config), f"phantoms-{patient_count}")
    table = directory / "labels.csv"
    with FileLock(directory / ".lock"):
        generate = partial(generate_phantoms, directory, patient_count)
        ensure_files(directory, [table.name, "*/phantom*_*.png"], generate)
    return table


def read_labelled_images(config: Config) -> Manifest:
    """Read the table or the class directories that `config` names."""
    return read_manifest(
        resolve_data_path(config),
        config.data.patient_pattern,
        make_cache_directory(open_cache_root(config), "headers"),
        literal_values=config.data.literal_values,
        slice_step=config.data.slice_step,
    )
