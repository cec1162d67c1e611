"""Read a directory of class directories, with optional split directories above or below them."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from bubblenet.data.formats import SUPPORTED_FORMATS, is_image
from bubblenet.data.identity import directory_levels
from bubblenet.data.identity.directory_levels import PathParts
from bubblenet.data.manifest import (
    MAX_UNREADABLE_FRACTION,
    SPLIT_ALIASES,
    Sample,
    SplitName,
    check_image_count,
    format_exclusions,
    format_items,
)
from bubblenet.data.readers import masks
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.data.readers.missing_values import LITERAL_VALUES_HINT
from bubblenet.data.readers.output_detection import is_output_directory
from bubblenet.data.readers.sheets import WORKBOOK_SUFFIXES
from bubblenet.errors import InputError
from bubblenet.files import to_absolute_path

# cvind.mat contains the cross-validation indices of the Figshare data set.
IGNORED_NAMES = ("__macosx", "@eadir", "dicomdir", "cvind.mat")
# Use the labels in file headers if this fraction of the readable files has one. It is below 1
# because such data sets may include a few preview images.
MIN_EMBEDDED_LABEL_FRACTION = 0.9

_UNLABELLED_DIRECTORY = re.compile(r"pred|predict(ions?)?|unlabell?ed|inference", re.IGNORECASE)


def find_images(root: Path) -> list[Path]:
    """List the images below `root` in a fixed order, skipping system files and bubblenet output."""
    images: list[Path] = []
    for parent, subdirectories, file_names in os.walk(
        root, followlinks=True, onerror=_raise_read_error
    ):
        directory = Path(parent)
        if directory != root and is_output_directory(directory, file_names):
            subdirectories.clear()
            continue
        resolved = directory.resolve()
        # Skip symbolic links to an ancestor, which would form a cycle.
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not _is_ignored(name) and not resolved.is_relative_to((directory / name).resolve())
        )
        images += [
            directory / name
            for name in sorted(file_names)
            if not _is_ignored(name) and is_image(directory / name)
        ]
        check_image_count(len(images), root)
    return images


def collect_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return the distinct scans among the files and directories in `paths`, without masks."""
    return partition_images(paths)[0]


def partition_images(paths: Iterable[str | os.PathLike[str]]) -> tuple[list[Path], list[Path]]:
    """Return the scans and the masks among the files and directories in `paths`.

    If `paths` contains only files and all of them appear to be masks, they are treated as scans.
    """
    has_mask_name: dict[Path, bool] = {}
    has_directory = False
    for raw_path in paths:
        path = to_absolute_path(raw_path)
        if not path.exists():
            raise InputError(f"{raw_path} does not exist. Specify image files or directories.")
        has_directory |= path.is_dir()
        files = find_images(path) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{raw_path} contains no {SUPPORTED_FORMATS} images.")
        for file in files:
            # The directories from `path` downwards, or only the parent if `path` is a file.
            start = min(len(path.parts), len(file.parts) - 1) - 1
            has_mask_name[file] = masks.is_mask(file, "", file.parts[start:-1])
    mask_paths = {path for path, is_mask in has_mask_name.items() if is_mask}
    mask_paths |= masks.find_masks_by_content(
        [path for path in has_mask_name if path not in mask_paths]
    )
    if mask_paths and len(mask_paths) == len(has_mask_name):
        if has_directory:
            raise InputError(
                f"Every image was identified as a mask, for example {min(mask_paths)}. Specify "
                "the scans, or list these files individually to classify them anyway."
            )
        mask_paths.clear()
    return [path for path in has_mask_name if path not in mask_paths], sorted(mask_paths)


def read_directory_tree(
    root: Path, headers: HeaderCache, literal_values: Collection[str] = ()
) -> tuple[list[Sample], dict[Path, str]]:
    """Return the samples below `root`, and the patient directory name of each file that has one."""
    parents = {path: path.relative_to(root).parts[:-1] for path in find_images(root)}
    if not parents:
        raise InputError(
            f"{root} contains no {SUPPORTED_FORMATS} images.{_format_table_hint(root)}"
        )
    split_depth = _get_split_depth(root, parents.values())
    labelled_count = sum(bool(headers[path].label) for path in parents)
    readable_count = len(parents) - len(headers.read_errors) - len(headers.non_image_reasons)
    patient_directories: dict[Path, str] = {}
    if labelled_count and labelled_count >= MIN_EMBEDDED_LABEL_FRACTION * readable_count:
        _check_headers_readable(root, headers)
        file_samples = [
            _create_sample_from_header(path, parts, split_depth, headers)
            for path, parts in parents.items()
        ]
    else:
        file_samples, patient_directories = _read_class_directories(
            root, parents, split_depth, headers
        )
        _check_nan_class(root, file_samples, literal_values)
    _check_class_count(root, file_samples, headers)
    samples = []
    for sample in file_samples:
        if sample.split == "excluded" or headers[sample.path].slice_count == 1:
            samples.append(sample)
        else:
            slice_indices = headers.get_slice_indices(sample.path)
            samples += [replace(sample, slice=index) for index in slice_indices]
        check_image_count(len(samples), root)
    return samples, patient_directories


def _get_split_depth(root: Path, parents: Iterable[PathParts]) -> int:
    """Return 1 if the top-level directories are split directories, and 0 otherwise."""
    top_names = {parts[0] for parts in parents if parts and not _is_unlabelled(parts[:1])}
    split_names = {name for name in top_names if name.casefold() in SPLIT_ALIASES}
    if not split_names:
        return 0
    if other_names := sorted(top_names - split_names):
        raise InputError(
            f"{root} contains both split directories ({format_items(sorted(split_names))}) and "
            f"other image directories ({format_items(other_names)}). Move one of the two sets "
            "elsewhere, or list the images in a table."
        )
    return 1


def _read_class_directories(
    root: Path, parents: dict[Path, PathParts], split_depth: int, headers: HeaderCache
) -> tuple[list[Sample], dict[Path, str]]:
    """Return one sample per file, and the patient directories above or below the class level."""
    labelled_directories = [
        parts[split_depth:]
        for parts in set(parents.values())
        if not _is_unlabelled(parts[: split_depth + 1])
    ]
    levels = directory_levels.find_patient_and_class_levels(labelled_directories)
    if levels is None:
        raise InputError(
            f"{root} has one directory per patient, such as {max(labelled_directories)[0]}, but "
            "no class directories. Add class directories, or list the images in a table."
            f"{_format_table_hint(root)}"
        )
    patient_level, class_level = levels
    samples = [
        _create_sample_from_path(path, parts, split_depth, class_level, headers)
        for path, parts in parents.items()
    ]
    mask_paths = masks.find_masks_by_content(
        [sample.path for sample in samples if not sample.reason]
    )
    samples = [
        sample.with_exclusion(masks.MASK_EXCLUSION_REASON) if sample.path in mask_paths else sample
        for sample in samples
    ]
    if not split_depth:
        below_class = {path: parts[class_level + 1 :] for path, parts in parents.items()}
        samples = _apply_split_below_classes(samples, below_class)
    included = [sample for sample in samples if sample.split != "excluded"]
    if class_level:
        index = split_depth + patient_level
        return samples, {sample.path: parents[sample.path][index] for sample in included}
    # Drop the class directory and, if there is one, the split directory.
    subdirectories = {
        sample.path: parents[sample.path][2 if sample.split else 1 :] for sample in included
    }
    return samples, directory_levels.find_patient_directories(included, subdirectories)


def _apply_split_below_classes(
    samples: list[Sample], subdirectories: dict[Path, PathParts]
) -> list[Sample]:
    """Interpret `class/train/image` and `class/test/image` as a predefined split."""
    splits = {
        sample.path: _parse_split(subdirectories[sample.path], split_depth=1)
        for sample in samples
        if sample.split != "excluded"
    }
    split_names = set(splits.values()) - {None}
    if "train" not in split_names or len(split_names) == 1:
        return samples
    if unassigned := [str(path) for path, split in splits.items() if split is None]:
        raise InputError(
            "The class directories contain split directories, but these images are outside "
            f"them: {format_items(unassigned, 3)}. Move the images into train, val or test, or "
            "list all images in a table."
        )
    return [
        sample if sample.reason else replace(sample, split=splits[sample.path])
        for sample in samples
    ]


def _is_unlabelled(parts: PathParts) -> bool:
    return any(map(_UNLABELLED_DIRECTORY.fullmatch, parts))


def _create_sample_from_path(
    path: Path, parts: PathParts, split_depth: int, class_level: int, headers: HeaderCache
) -> Sample:
    class_index = split_depth + class_level
    for name in parts[: class_index + 1]:
        if _UNLABELLED_DIRECTORY.fullmatch(name):
            return Sample(path, "").with_exclusion(f"directory '{name}' is treated as unlabelled")
    if len(parts) <= class_index:
        return Sample(path, "").with_exclusion("not in a class directory")
    sample = Sample(path, parts[class_index], split=_parse_split(parts, split_depth))
    if masks.is_mask(path, sample.label, parts[split_depth + 1 :]):
        return sample.with_exclusion(masks.MASK_EXCLUSION_REASON)
    if path in headers.non_image_reasons:
        return sample.with_exclusion(headers.non_image_reasons[path])
    return sample


def _create_sample_from_header(
    path: Path, parts: PathParts, split_depth: int, headers: HeaderCache
) -> Sample:
    sample = Sample(path, headers[path].label, split=_parse_split(parts, split_depth))
    if path in headers.read_errors:
        return sample.with_read_error(headers.read_errors[path])
    if not sample.label:
        reason = headers.non_image_reasons.get(path, "no embedded label, unlike the other files")
        return sample.with_exclusion(reason)
    if split_depth and sample.split is None:
        return sample.with_exclusion("not in a split directory")
    return sample


def _parse_split(parts: PathParts, split_depth: int) -> SplitName | None:
    return SPLIT_ALIASES.get(parts[0].casefold()) if split_depth and parts else None


def _check_headers_readable(root: Path, headers: HeaderCache) -> None:
    """Limit the unreadable files here: they have no label, so the audit does not count them."""
    errors = [f"{path.relative_to(root)} ({error})" for path, error in headers.read_errors.items()]
    if len(errors) > max(1, MAX_UNREADABLE_FRACTION * len(headers)):
        raise InputError(
            f"{len(errors):,} of the {len(headers):,} files in {root} cannot be read: "
            f"{format_items(errors, max_count=3)}. Repair or remove them."
        )


def _check_nan_class(root: Path, samples: list[Sample], literal_values: Collection[str]) -> None:
    """Reject `nan/`, which a script creates when it sorts files by a column with empty cells."""
    if "nan" in literal_values:
        return
    if any(sample.label == "nan" and not sample.reason for sample in samples):
        raise InputError(
            f"{root} has a class directory 'nan', which denotes a missing label. "
            f"Move it elsewhere. {LITERAL_VALUES_HINT}"
        )


def _check_class_count(root: Path, samples: list[Sample], headers: HeaderCache) -> None:
    included = [sample for sample in samples if sample.split != "excluded"]
    classes = {sample.label for sample in included}
    if len(classes) > 1:
        return
    if included and headers[included[0].path].label in classes:
        raise InputError(
            f"{root} has only the class {included[0].label}, with {len(included):,} files."
            f"{format_exclusions(samples)} Specify a directory with at least two classes."
        )
    content = f"only the class directory {included[0].label}" if classes else "no class directories"
    raise InputError(
        f"{root} has {content}, with {len(samples):,} images in total.{format_exclusions(samples)} "
        "Specify the directory that contains one subdirectory per class, with at least two "
        f"classes.{_format_table_hint(root)}"
    )


def _is_ignored(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in IGNORED_NAMES


def _format_table_hint(root: Path) -> str:
    tables = sorted(
        path
        for path in root.iterdir()
        if path.suffix.lower() in (".csv", *WORKBOOK_SUFFIXES) and not _is_ignored(path.name)
    )
    return f" If {tables[0]} lists the images, specify that file instead." if tables else ""


def _raise_read_error(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.")
