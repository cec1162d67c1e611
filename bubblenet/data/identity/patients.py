"""Group images by patient, as the connected components of the links from all ID sources."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from bubblenet.data.disjoint_set import DisjointSet
from bubblenet.data.identity import directory_levels, id_sources
from bubblenet.data.identity.id_columns import IdLevel
from bubblenet.data.identity.id_sources import (
    MIN_GROUPS_FOR_WEAK_SOURCE,
    MIN_GROUPS_TO_MERGE_CASES,
    MIN_GROUPS_TO_MERGE_PATIENTS,
    SKIP_VALIDATION,
    IdKind,
    IdSource,
)
from bubblenet.data.identity.record_linkage import link_equal_values, select_identifying_values
from bubblenet.data.manifest import (
    NO_PATIENT_PREFIX,
    GroupLevel,
    Manifest,
    PatientOrigin,
    Sample,
    normalize_value,
)
from bubblenet.data.readers.header_cache import HeaderCache
from bubblenet.errors import InputError

ORIGIN_BY_KIND: dict[IdKind, PatientOrigin] = {
    IdKind.TABLE: "table",
    IdKind.OTHER_COLUMN: "table",
    IdKind.PATTERN: "pattern",
    IdKind.PRIVATE_ID: "headers",
    IdKind.PUBLIC_ID: "headers",
    IdKind.CASE: "cases",
    IdKind.DIRECTORY: "folders",
    IdKind.VOLUME: "volumes",
}
# These groups are numbered in file order, because a short ID can be recovered from its hash.
_NUMBERED_PREFIXES = {IdKind.PRIVATE_ID: "anon-", IdKind.EXAM: f"{NO_PATIENT_PREFIX}study-"}
# The header reader has already hashed the values of these sources.
_HASHED_PREFIXES = ("dicom", "study", "constant")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InputError(
            f"data.patient_pattern '{pattern}' is not a valid regular expression: {error}. "
            r"For file names such as P17_003.png, use '(P\d+)_'."
        ) from None


def compute_id_digest(text: str) -> str:
    """Return the digest of an ID for `Sample.identifiers`, independent of the ID's source."""
    return hashlib.sha256(normalize_value(text).encode(errors="replace")).hexdigest()[:24]


def assign_patients(
    samples: list[Sample],
    root: Path,
    pattern: re.Pattern[str] | None,
    headers: HeaderCache,
    patient_directories: Mapping[Path, str] | None,
    *,
    literal_values: Collection[str] = (),
    group_level: GroupLevel = "patient",
    case_names: Sequence[str] | None = None,
) -> Manifest:
    """Assign a group and identifiers to each sample that is not excluded.

    The ID sources are applied in order of reliability, and each one is validated against the
    groups that the preceding ones formed.

    Args:
        samples: The samples, with the group and extra columns from their table.
        root: The directory that `pattern` and inferred names are relative to.
        pattern: A regular expression that extracts the patient from a path.
        headers: The file headers.
        patient_directories: Each file's patient directory in a tree of class directories, or
            None to infer the patient directories of listed files.
        literal_values: Missing-value markers to treat as real IDs.
        group_level: The meaning of the existing groups.
        case_names: For segmentation, each sample's case name, used instead of its volume name.
    """
    included = [sample for sample in samples if sample.split != "excluded"]
    columns = id_sources.find_id_columns(included, literal_values, ["case"] if case_names else [])
    linker = _PatientLinker(included)
    has_patient_ids = _link_table_ids(linker, columns, headers, group_level == "case")
    if pattern:
        linker.add_sources(id_sources.get_pattern_source(included, root, pattern))
    has_explicit_ids = linker.has_patient_source
    min_groups_to_merge = (
        MIN_GROUPS_TO_MERGE_PATIENTS if has_patient_ids else MIN_GROUPS_TO_MERGE_CASES
    )
    min_group_count: float
    if case_names is None:
        min_group_count = min_groups_to_merge if has_explicit_ids else SKIP_VALIDATION
        linker.add_sources(*id_sources.get_header_sources(included, headers, min_group_count))
        linker.add_constant_ids(headers)
    linker.add_sources(*id_sources.get_exam_column_sources(included, columns, has_patient_ids))
    if case_names is None:
        min_group_count = MIN_GROUPS_TO_MERGE_CASES if has_explicit_ids else SKIP_VALIDATION
        linker.add_sources(*id_sources.get_volume_sources(included, root, headers, min_group_count))
    else:
        linker.add_sources(*id_sources.get_case_sources(case_names))
    is_trusted = patient_directories is not None and not has_explicit_ids
    if patient_directories is None:
        patient_directories = directory_levels.find_listed_patient_directories(included, root)
    if is_trusted or not linker.has_patient_source:
        min_group_count = SKIP_VALIDATION
    elif all(map(directory_levels.is_id_name, set(patient_directories.values()))):
        min_group_count = min_groups_to_merge
    else:
        min_group_count = MIN_GROUPS_FOR_WEAK_SOURCE
    linker.add_sources(
        *id_sources.get_directory_sources(included, patient_directories, min_group_count)
    )
    linker.add_sources(
        id_sources.get_previous_group_source(included),
        id_sources.get_repeated_file_source(included),
    )
    manifest = linker.build_manifest()
    if group_level == "split" and linker.has_inferred_group_names():
        manifest = replace(manifest, patients_guessed=True)
    linked_samples = iter(manifest.samples)
    return replace(
        manifest,
        samples=[
            sample if sample.split == "excluded" else next(linked_samples) for sample in samples
        ],
    )


def _link_table_ids(
    linker: "_PatientLinker",
    columns: Mapping[IdLevel, dict[str, list[str]]],
    headers: HeaderCache,
    has_case_groups: bool,
) -> bool:
    """Link by the table's patient-level columns, and return whether any contains patient IDs."""
    samples = linker.samples
    patient_columns = columns[IdLevel.PATIENT]
    primary = id_sources.get_primary_source(samples, not (has_case_groups and patient_columns))
    distinct_count = len(set(primary.values) - {""})
    if distinct_count == 1 or (distinct_count and has_case_groups):
        # The primary column may be a constant or a per-patient case counter. Validate it against
        # the alternative ID that has the most distinct values.
        alternatives = [
            *patient_columns.values(),
            [headers[sample.path].private_id for sample in samples],
        ]
        if distinct_count == 1:
            alternatives += columns[IdLevel.EXAM].values()
        units = max(alternatives, key=lambda values: len(set(values)))
        is_comparable = len(set(units)) >= MIN_GROUPS_TO_MERGE_CASES
        if is_comparable and not select_identifying_values(
            primary.values, units, MIN_GROUPS_TO_MERGE_CASES, max_value_fraction=1
        ):
            linker.ignore_source("the column 'case_id'" if has_case_groups else primary.description)
            primary = replace(primary, values=[""] * len(samples))
    linker.add_sources(primary)
    has_patient_ids = any(primary.values) and not has_case_groups
    if not (has_patient_ids or patient_columns):
        patient_columns = columns[IdLevel.NAME]
    for source in id_sources.get_patient_column_sources(patient_columns, has_patient_ids):
        has_patient_ids |= linker.add_sources(source)
    return has_patient_ids


class _PatientLinker:
    """Maintain connected components of files, which each accepted ID source merges further."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        node_indices: dict[tuple[Path, str], int] = {}
        self._nodes = [
            node_indices.setdefault((sample.path, sample.group), len(node_indices))
            for sample in samples
        ]
        self._components = DisjointSet(range(len(node_indices)))
        self._sources: list[IdSource] = []
        self._ignored_sources: list[str] = []

    @property
    def has_patient_source(self) -> bool:
        return any(source.kind in ORIGIN_BY_KIND for source in self._sources)

    def ignore_source(self, description: str) -> None:
        self._ignored_sources.append(description)

    def add_sources(self, *sources: IdSource) -> bool:
        """Link by each source that passes validation, and return whether any did."""
        source_count = len(self._sources)
        for source in sources:
            if not any(source.values):
                continue
            values = self._select_values(source)
            if any(values):
                link_equal_values(self._components, self._nodes, values)
                self._sources.append(replace(source, values=values))
        return len(self._sources) > source_count

    def add_constant_ids(self, headers: HeaderCache) -> None:
        """Record an ID that all files share. It adds no link, but may match another data set."""
        for field in ("private_id", "study"):
            values = [getattr(headers[sample.path], field) for sample in self.samples]
            if len(set(values)) == 1 and values[0]:
                self._sources.append(IdSource(field, None, values, prefix="constant"))

    def has_inferred_group_names(self) -> bool:
        """Return whether the table's groups include names inferred from paths, as in split.csv."""
        groups = {sample.group.rpartition("/")[2] for sample in self.samples}
        inferred_names = {
            value.rpartition("/")[2]
            for source in self._sources
            if source.kind in ORIGIN_BY_KIND and source.kind >= IdKind.CASE
            for value in set(source.values)
        }
        return bool(inferred_names & (groups - {""}))

    def build_manifest(self) -> Manifest:
        roots = [self._components[node] for node in self._nodes]
        primary_ids = self._find_primary_ids(roots)
        names = {}
        named_roots = [root for root in dict.fromkeys(roots) if root in primary_ids]
        for number, root in enumerate(named_roots, start=1):
            kind, value = primary_ids[root]
            prefix = _NUMBERED_PREFIXES.get(kind)
            names[root] = f"{prefix}{number:04}" if prefix else value
        samples = [
            replace(sample, group=names.get(root, ""), identifiers=identifiers)
            if identifiers
            else sample.with_group(names.get(root, ""))
            for sample, root, identifiers in zip(
                self.samples, roots, self._collect_identifiers(), strict=True
            )
        ]
        origins = {
            root: ORIGIN_BY_KIND[kind]
            for root, (kind, _) in primary_ids.items()
            if kind in ORIGIN_BY_KIND
        }
        origin_counts = Counter(origins[root] for root in roots if root in origins)
        identified_roots = {
            root
            for source in self._sources
            if source.is_patient_id
            for root, value in zip(roots, source.values, strict=True)
            if value
        }
        return Manifest(
            samples,
            origin_counts.most_common(1)[0][0] if origin_counts else None,
            patients_guessed=not origins.keys() <= identified_roots,
            ignored_ids=tuple(dict.fromkeys(self._ignored_sources)),
        )

    def _select_values(self, source: IdSource) -> Sequence[str]:
        if source.min_group_count == SKIP_VALIDATION:
            return source.values
        units = [self._components[node] for node in self._nodes]
        max_value_fraction = (
            1 / 4 if source.min_group_count == MIN_GROUPS_TO_MERGE_CASES else 1 / 10
        )
        selected_values = select_identifying_values(
            source.values, units, source.min_group_count, max_value_fraction
        )
        if not selected_values:
            self.ignore_source(source.description)
        return [value if value in selected_values else "" for value in source.values]

    def _find_primary_ids(self, roots: list[int]) -> dict[int, tuple[IdKind, str]]:
        """Return the smallest (kind, value) pair of each component that forms a group."""
        paths: dict[int, set[Path]] = defaultdict(set)
        if any(source.kind == IdKind.EXAM for source in self._sources):
            for sample, root in zip(self.samples, roots, strict=True):
                paths[root].add(sample.path)
        primary_ids: dict[int, tuple[IdKind, str]] = {}
        for source in self._sources:
            if source.kind is None:
                continue
            for root, value in zip(roots, source.values, strict=True):
                if value and (source.kind != IdKind.EXAM or len(paths[root]) > 1):
                    key = source.kind, value
                    primary_ids[root] = min(key, primary_ids.get(root, key))
        return primary_ids

    def _collect_identifiers(self) -> list[tuple[str, ...]]:
        sources = [source for source in self._sources if source.prefix]

        @cache
        def format_identifiers(values: tuple[str, ...]) -> tuple[str, ...]:
            pairs = zip(sources, values, strict=True)
            entries = {_format_identifier(source.prefix, value) for source, value in pairs if value}
            return tuple(sorted(entries - {""}))

        if not sources:
            return [()] * len(self.samples)
        return list(
            map(format_identifiers, zip(*(source.values for source in sources), strict=True))
        )


def _format_identifier(prefix: str, value: str) -> str:
    if prefix in _HASHED_PREFIXES:
        return f"{prefix}:{value}"
    if prefix == "guess":
        value = value.rpartition("/")[2]  # The parent directory is specific to this data set.
    return value and f"{prefix}:{compute_id_digest(value)}"
