"""Build a manifest from the directory or table that `--data` specifies."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from bubblenet.data.identity.patients import assign_patients, compile_pattern
from bubblenet.data.manifest import GroupLevel, Manifest, normalize_samples
from bubblenet.data.readers.directory_tree import read_directory_tree
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.data.readers.sample_selection import merge_repeated_samples, subsample_slices
from bubblenet.data.readers.tables import read_table
from bubblenet.errors import InputError


def read_manifest(
    source: Path,
    patient_pattern: str | None = None,
    cache_directory: Path | None = None,
    *,
    literal_values: Collection[str] = (),
    slice_step: int = 1,
) -> Manifest:
    """Read a labelled data set and group its images by patient.

    Args:
        source: A directory of class directories, or a CSV file or workbook.
        patient_pattern: A regular expression that extracts the patient from a relative path.
        cache_directory: A private directory in which file headers are cached between runs.
        literal_values: Missing-value markers, such as "NA", to treat as real values.
        slice_step: Keep one of every `slice_step` slices of each volume.

    Raises:
        InputError: If `source` does not exist or is not a valid data set.
    """
    pattern = compile_pattern(patient_pattern) if patient_pattern else None
    cache_key = hashlib.sha256(bytes(source.absolute())).hexdigest()[:32]
    headers = HeaderCache(cache_directory and cache_directory / f"headers-{cache_key}.json")
    group_level: GroupLevel = "patient"
    patient_directories = None
    if source.is_dir():
        samples, patient_directories = read_directory_tree(source, headers, literal_values)
    elif source.is_file():
        samples, group_level = read_table(source, headers, literal_values)
    else:
        raise InputError(
            f"{source} does not exist. "
            "Specify a directory of class directories, or a CSV or Excel table."
        )
    headers.save()
    manifest = assign_patients(
        normalize_samples(samples),
        source if source.is_dir() else source.parent,
        pattern,
        headers,
        patient_directories,
        literal_values=literal_values,
        group_level=group_level,
    )
    samples = merge_repeated_samples(manifest.samples)
    return replace(manifest, samples=subsample_slices(samples, slice_step))
