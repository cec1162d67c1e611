"""Link images that share an ID, and distinguish IDs from per-patient counters and placeholders."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import median

from bubblenet.data.disjoint_set import DisjointSet

MAX_ALIASES = 4  # This many units may belong to one patient, regardless of the data set's size.
MIN_IDS_PER_PLACEHOLDER = 20

_SMALL_ORDINAL = re.compile(r"\D*0*\d\d?")
_FIRST_ORDINAL = re.compile(r"\D*0*[01]")


def link_equal_values(
    components: DisjointSet[int], nodes: Sequence[int], values: Sequence[str]
) -> None:
    """Merge the nodes that have the same non-empty value."""
    first_nodes: dict[str, int] = {}
    for node, value in zip(nodes, values, strict=True):
        if value:
            first_node = first_nodes.setdefault(value, node)
            if first_node != node:
                components.merge(first_node, node)


def select_identifying_values(
    values: Sequence[str],
    units: Sequence[Hashable],
    min_group_count: float,
    max_value_fraction: float,
) -> set[str]:
    """Return the values that identify a patient: none for a counter, category or constant.

    Args:
        values: A candidate ID for each sample, or "" if it has none.
        units: Each sample's patient according to the sources accepted so far, or else its file.
        min_group_count: Linking must leave this many groups, or one per `MAX_ALIASES` units.
        max_value_fraction: An outlier value that spans a larger fraction of the units is a
            placeholder.
    """
    unit_indices = {unit: index for index, unit in enumerate(dict.fromkeys(units))}
    units_by_value: dict[str, set[int]] = defaultdict(set)
    for value, unit in zip(values, units, strict=True):
        if value:
            units_by_value[value].add(unit_indices[unit])
    if all(len(indices) == 1 for indices in units_by_value.values()):
        return set(units_by_value)
    if _is_counter(units_by_value):
        return set()
    for value in _find_placeholders(units_by_value, max_value_fraction):
        del units_by_value[value]
    sizes = _get_component_sizes(units_by_value)
    unit_count = sum(sizes)
    if max(sizes) == len(unit_indices):
        return set()
    has_giant_component = max(sizes) > max(MAX_ALIASES, unit_count / 2)
    if has_giant_component or len(sizes) < min(min_group_count, unit_count / MAX_ALIASES):
        return set()
    return set(units_by_value)


def _is_counter(units_by_value: dict[str, set[int]]) -> bool:
    """Return whether most units have "1", "L1" or "visit 0", and no value is a large number."""
    most_common = max(units_by_value, key=lambda value: len(units_by_value[value]))
    return (
        bool(_FIRST_ORDINAL.fullmatch(most_common))
        and all(map(_SMALL_ORDINAL.fullmatch, units_by_value))
        and 2 * len(units_by_value[most_common]) > len(set().union(*units_by_value.values()))
    )


def _find_placeholders(units_by_value: dict[str, set[int]], max_value_fraction: float) -> list[str]:
    unit_count = len(set().union(*units_by_value.values()))
    median_size = median(map(len, units_by_value.values()))
    size_limit = max(MAX_ALIASES * median_size, max_value_fraction * unit_count)
    outliers = [value for value, indices in units_by_value.items() if len(indices) > size_limit]
    max_placeholder_count = max(2, len(units_by_value) / MIN_IDS_PER_PLACEHOLDER)
    return outliers if len(outliers) <= max_placeholder_count else []


def _get_component_sizes(units_by_value: dict[str, set[int]]) -> list[int]:
    units = set().union(*units_by_value.values())
    components = DisjointSet(units)
    for first_unit, *other_units in units_by_value.values():
        for unit in other_units:
            components.merge(first_unit, unit)
    return list(Counter(components[unit] for unit in units).values())
