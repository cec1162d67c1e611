"""Infer from directory names which levels of a tree contain the patients and the classes."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from bubblenet.data.identity.volume_names import is_acquisition_name
from bubblenet.data.manifest import SPLIT_ALIASES, Sample
from bubblenet.data.readers import masks

PathParts = tuple[str, ...]

# The minimum number of directories in a class for a level to contain patients. Fewer directories
# are more likely to be views or sequences.
MIN_PATIENT_DIRECTORIES = 5
MIN_SHARED_DIRECTORIES = 20  # The minimum if every class has the same directory names.
MIN_NUMBERED_DIRECTORIES = 3  # The minimum if the names are long numbers.
MAX_NUMBERED_CLASSES = 10

_PATIENT_NAME = re.compile(r"(patient|subject|subj?|case|participant|pat|pt|p|id)[\W_]*\d+", re.I)
_EXPLICIT_PATIENT_NAME = re.compile(r"(patient|subject|participant)[\W_]*\d+|sub-[a-z]*\d+", re.I)
# In the BreakHis data set, trailing letters distinguish the slides of one patient.
_BREAKHIS_SLIDE = re.compile(r"SOB_\w+?[_-](\d+-\d+)[A-Z]*")
_LONG_NUMBER = re.compile(r"\d{3}")
_DIGIT = re.compile(r"\d")
_COLLECTION_NAME = re.compile(
    r"(images?|imgs?|batch|part|shard|chunk|fold|set|site|cent(er|re)|hospital|scanner|class|grade"
    r"|type|stage)[\W_]*(\d+|[a-z])|(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?|\d+(x|px|mm)(\d+)?",
    re.I,
)
_SITE_NAME = re.compile(r"(site|cent(er|re)|hospital|batch)[\W_]*\w{1,3}", re.I)
_CLASS_NAME = re.compile(
    r"benign|malignant|(ab)?normal|healthy|cancer|tumou?r|pos(itive)?|neg(ative)?|yes|no", re.I
)
_NON_CLASS_NAME = re.compile(r"images?|imgs?|scans?|dicom|nifti|png|jpe?g|raw|labels?", re.I)


def find_patient_and_class_levels(directories: Collection[PathParts]) -> tuple[int, int] | None:
    """Return the patient level and the class level, or None if there are no class directories.

    The patient level is 1 for `site/patient/class`, and otherwise 0. It applies only if the class
    level is greater than 0.
    """
    has_sites = all(_SITE_NAME.fullmatch(parts[0]) for parts in directories if parts)
    if has_sites and (level := _find_class_level([parts[1:] for parts in directories])):
        return 1, level + 1
    level = _find_class_level(directories)
    return None if level is None else (0, level)


def _find_class_level(directories: Collection[PathParts]) -> int | None:
    """Return 0 for `class/...`, more for `patient/.../class`, and None if there is no class."""
    distinct_paths = {parts for parts in directories if parts}
    top_names = {parts[0] for parts in distinct_paths}
    for level in range(1, max(map(len, distinct_paths), default=0)):
        deep_paths = [parts for parts in distinct_paths if len(parts) > level]
        names = {parts[level] for parts in deep_paths if not masks.is_mask_directory(parts[level])}
        parent_count = len({parts[0] for parts in deep_paths})
        is_shared = 2 <= len(names) <= len(top_names) / 2 < parent_count
        if is_shared and all(map(_can_be_class, names)) and _are_patient_names(top_names, names):
            return level
    has_only_patients = len(top_names) >= MIN_PATIENT_DIRECTORIES and all(
        map(_EXPLICIT_PATIENT_NAME.fullmatch, top_names)
    )
    return None if has_only_patients else 0


def _can_be_class(name: str) -> bool:
    is_structural = name.casefold() in SPLIT_ALIASES or _NON_CLASS_NAME.fullmatch(name)
    return not (is_structural or is_acquisition_name(name) or _PATIENT_NAME.fullmatch(name))


def _are_patient_names(names: set[str], class_names: set[str]) -> bool:
    if all(map(_PATIENT_NAME.fullmatch, names)) or all(map(_is_long_id, names)):
        return True
    criteria = (
        len(names) > MAX_NUMBERED_CLASSES,
        all(_DIGIT.search(name) and not _COLLECTION_NAME.fullmatch(name) for name in names),
        any(map(_CLASS_NAME.fullmatch, class_names)),
    )
    return sum(criteria) >= 2


def find_patient_directories(
    samples: Sequence[Sample],
    subdirectories: Mapping[Path, PathParts],
    accepts_any_name: bool = True,
) -> dict[Path, str]:
    """Return the name of each file's patient directory, if the tree has a patient level.

    Args:
        samples: The included files, with their labels.
        subdirectories: Each file's directories below its class directory.
        accepts_any_name: Whether a level with enough directories counts as patients even if the
            names do not resemble IDs.
    """
    trees: dict[str, set[PathParts]] = defaultdict(set)
    for sample in samples:
        trees[sample.label].add(subdirectories[sample.path])
    explicit_names = {
        parts: _find_explicit_patient(parts) for tree in trees.values() for parts in tree
    }
    if not all(name for parts, name in explicit_names.items() if parts):
        offsets = {label: _count_wrapper_directories(tree) for label, tree in trees.items()}
        subtrees = [{parts[offsets[label] :] for parts in tree} for label, tree in trees.items()]
        level = _find_patient_level(subtrees, accepts_any_name)
        if level is not None:
            suffixes = {
                sample.path: subdirectories[sample.path][offsets[sample.label] + level :]
                for sample in samples
            }
            return {path: parts[0] for path, parts in suffixes.items() if parts}
    names = {sample.path: explicit_names[subdirectories[sample.path]] for sample in samples}
    return {path: name for path, name in names.items() if name}


def find_listed_patient_directories(samples: Sequence[Sample], root: Path) -> dict[Path, str]:
    """Find patient directories for a table or segmentation cases, with optional class levels."""
    keys = {
        sample.path: (os.path.dirname(sample.path), sample.label.casefold())  # noqa: PTH120
        for sample in samples
    }
    parts_by_key = {}
    has_class_directories = True
    for directory, label in set(keys.values()):
        parts = Path(os.path.relpath(directory, root)).parts
        has_class_directories &= label in map(str.casefold, parts)
        skipped_names = (label, os.pardir, *SPLIT_ALIASES)
        parts_by_key[directory, label] = tuple(
            name for name in parts if name.casefold() not in skipped_names
        )
    # The common prefix is the data set's location, which may contain any name.
    prefix_length = len(_get_common_prefix(parts_by_key.values()))
    subdirectories = {path: parts_by_key[key][prefix_length:] for path, key in keys.items()}
    is_unlabelled = not any(sample.label for sample in samples)
    names = find_patient_directories(
        samples, subdirectories, accepts_any_name=has_class_directories or is_unlabelled
    )
    return {path: name for path, name in names.items() if not _COLLECTION_NAME.fullmatch(name)}


def is_id_name(name: str) -> bool:
    is_patient_name = _PATIENT_NAME.fullmatch(name) or _find_explicit_patient((name,))
    return bool(is_patient_name) or _is_long_id(name)


def get_patient_key(name: str) -> str:
    """Return the substring of a directory name that all directories of its patient share."""
    match = _BREAKHIS_SLIDE.fullmatch(name)
    return match[1] if match else name


def _find_explicit_patient(parts: PathParts) -> str:
    for name in parts:
        if _EXPLICIT_PATIENT_NAME.fullmatch(name) or _BREAKHIS_SLIDE.fullmatch(name):
            return name
    return ""


def _is_long_id(name: str) -> bool:
    return bool(_LONG_NUMBER.search(name)) and not (
        _COLLECTION_NAME.fullmatch(name) or is_acquisition_name(name)
    )


def _get_common_prefix(paths: Collection[PathParts]) -> Sequence[str]:
    return os.path.commonprefix(list(paths))  # noqa: RUF071


def _count_wrapper_directories(tree: set[PathParts]) -> int:
    """Count the leading directories without a digit, such as `images`, that all paths share."""
    prefix = _get_common_prefix(tree)
    return next((index for index, name in enumerate(prefix) if _DIGIT.search(name)), len(prefix))


def _find_patient_level(trees: list[set[PathParts]], accepts_any_name: bool) -> int | None:
    """Return the shallowest level that qualifies, because studies are nested below patients."""
    for level in range(max((len(parts) for tree in trees for parts in tree), default=0)):
        names_per_class = [{parts[level] for parts in tree if len(parts) > level} for tree in trees]
        names = set().union(*names_per_class)
        largest_count = max(map(len, names_per_class))
        is_shared = len(trees) > 1 and len(names) < 1.5 * largest_count
        if all(map(_PATIENT_NAME.fullmatch, names)):
            return level
        if all(map(_is_long_id, names)):
            min_count = MIN_PATIENT_DIRECTORIES if is_shared else MIN_NUMBERED_DIRECTORIES
        elif not accepts_any_name or (level and all(map(_COLLECTION_NAME.fullmatch, names))):
            continue
        else:
            min_count = MIN_SHARED_DIRECTORIES if is_shared else MIN_PATIENT_DIRECTORIES
        if largest_count >= min_count:
            return level
    return None
