"""Convert samples to the labels, groups and subgroups that metrics are computed on."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from bubblenet.data.manifest import Sample
from bubblenet.errors import InputError, format_suggestion
from bubblenet.metrics.labelled_predictions import LabelledPredictions, encode_as_integers
from bubblenet.metrics.positive_class import get_positive_index

# Other columns must be listed in `report.subgroups`, because they may identify a person.
DEFAULT_SUBGROUP_COLUMNS = ("site", "centre", "center", "hospital", "scanner", "sex", "gender")
MAX_SUBGROUPS_PER_COLUMN = 50
MISSING_VALUE_SUBGROUP = "not given"  # Stored with the predictions.


def select_subgroup_columns(samples: Sequence[Sample], requested_names: Sequence[str]) -> list[str]:
    """Return the requested or default columns that define at least two subgroups.

    Raises:
        InputError: A requested column does not exist, or has too many distinct values.
    """
    value_counts = Counter(column for column, _ in {cell for s in samples for cell in s.extras})
    column_by_name = {column.casefold(): column for column in sorted(value_counts)}
    for name in requested_names:
        if name.casefold() not in column_by_name:
            if column_by_name:
                remedy = format_suggestion(name, column_by_name.values())
            else:
                remedy = "Set --data to a table that has this column."
            raise InputError(f"Unknown column '{name}' in report.subgroups. {remedy}")
        value_count = value_counts[column_by_name[name.casefold()]]
        if value_count > MAX_SUBGROUPS_PER_COLUMN:
            raise InputError(
                f"Column '{name}' has {value_count} distinct values, but report.subgroups allows "
                f"at most {MAX_SUBGROUPS_PER_COLUMN}. Add a column with binned values."
            )
    names = requested_names or DEFAULT_SUBGROUP_COLUMNS
    columns = filter(None, (column_by_name.get(name.casefold()) for name in names))
    return [column for column in columns if 1 < value_counts[column] <= MAX_SUBGROUPS_PER_COLUMN]


def get_ground_truth(
    samples: Sequence[Sample],
    classes: Sequence[str],
    subgroup_columns: Sequence[str] = (),
    positive_class: str | None = None,
) -> LabelledPredictions:
    """Return the labels with uniform probabilities. `positive_class` is inferred if it is None."""
    index_by_class = {name: index for index, name in enumerate(classes)}
    subgroups = {
        column: np.array([dict(s.extras).get(column) or MISSING_VALUE_SUBGROUP for s in samples])
        for column in subgroup_columns
    }
    return LabelledPredictions(
        np.array([index_by_class[sample.label] for sample in samples]),
        encode_as_integers([sample.group for sample in samples]),
        np.full((len(samples), len(classes)), 1 / len(classes)),
        np.full(len(samples), 0.5),
        subgroups,
        get_positive_index(classes, positive_class),
    )
