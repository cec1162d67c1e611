"""Search spaces, and their mapping to the unit cube in which every optimizer works."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.errors import InputError, format_suggestion
from bubblenet.search.dimensions import (
    Array,
    Dimension,
    Float,
    snap_to_bin_centres,
)

Params = dict[str, Any]

# The coordinate of a conditional parameter whose condition does not hold.
INACTIVE_COORDINATE = 0.5


class Space(Mapping[str, Dimension]):
    """A search space: a read-only, ordered mapping from parameter names to dimensions.

    A point is an array with one coordinate in [0, 1] per parameter, in the mapping's order.

    Args:
        dimensions: Dimensions by name, for names that are not Python identifiers.
        **keyword_dimensions: Further dimensions by name.

    Raises:
        InputError: If a value is not a `Float`, `Int`, `Ordinal` or `Choice`, or if a `when`
            condition does not list valid values of an earlier discrete parameter.

    Example:
        >>> space = Space(
        ...     {"train.lr": Float(1e-4, 1e-2, log=True)},
        ...     optimizer=Choice(["adam", "sgd"]),
        ...     momentum=Float(0.5, 0.99, when={"optimizer": ["sgd"]}),
        ... )
        >>> list(space)
        ['train.lr', 'optimizer', 'momentum']
    """

    def __init__(
        self, dimensions: Mapping[str, Dimension] | None = None, /, **keyword_dimensions: Dimension
    ) -> None:
        self._dimensions = {**(dimensions or {}), **keyword_dimensions}
        self._dimensions_by_column = list(self._dimensions.values())
        self._conditions = self._parse_conditions()
        discrete = {
            column: dimension
            for column, dimension in enumerate(self._dimensions_by_column)
            if dimension.value_count is not None
        }
        self._log_dimensions = {
            column: dimension
            for column, dimension in discrete.items()
            if isinstance(dimension, Float) and dimension.log
        }
        # Columns with equal-width bins are snapped in one vectorised operation, because a feature
        # mask has thousands of them.
        linear_columns = [column for column in discrete if column not in self._log_dimensions]
        self._linear_columns = np.array(linear_columns, dtype=int)
        self._linear_bin_counts = np.array(
            [discrete[column].value_count for column in linear_columns], dtype=float
        )

    def __getitem__(self, name: str) -> Dimension:
        return self._dimensions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._dimensions)

    def __len__(self) -> int:
        return len(self._dimensions)

    def __repr__(self) -> str:
        return f"Space({self._dimensions})"

    def snap_points(self, points: Array) -> Array:
        """Return the canonical point of each configuration.

        Coordinates are clipped to [0, 1] and moved to the grid of discrete dimensions. Inactive
        parameters get `INACTIVE_COORDINATE`.
        """
        snapped = np.clip(points, 0.0, 1.0, dtype=float)
        snapped[..., self._linear_columns] = snap_to_bin_centres(
            snapped[..., self._linear_columns], self._linear_bin_counts
        )
        for column, dimension in self._log_dimensions.items():
            snapped[..., column] = dimension.snap_coordinates(snapped[..., column])
        if not self._conditions:
            return snapped
        return np.where(self.compute_active_mask(snapped), snapped, INACTIVE_COORDINATE)

    def compute_active_mask(self, snapped_points: Array) -> NDArray[np.bool_]:
        """Return a mask of the coordinates whose parameters' conditions hold."""
        is_active = np.ones(snapped_points.shape, dtype=bool)
        for column, conditions in self._conditions.items():
            for parent, enabling_coordinates in conditions:
                distances = np.abs(snapped_points[..., parent, None] - enabling_coordinates)
                is_active[..., column] &= is_active[..., parent] & (distances < 1e-12).any(axis=-1)
        return is_active

    def compute_key(self, point: Array) -> bytes:
        """Return a key that is equal for two points exactly if they are the same configuration."""
        return (self.snap_points(point).round(12) + 0.0).tobytes()

    def decode(self, point: Array) -> Params:
        """Return the values of the active parameters at `point`."""
        snapped = self.snap_points(point)
        columns = zip(
            self._dimensions.items(),
            snapped.tolist(),
            self.compute_active_mask(snapped),
            strict=True,
        )
        return {
            name: dimension.decode(coordinate)
            for (name, dimension), coordinate, is_active in columns
            if is_active
        }

    def encode(self, params: Mapping[str, Any], default_point: Array | None = None) -> Array:
        """Return the point of `params`.

        Args:
            params: Values by parameter name. Parameters may be omitted.
            default_point: The coordinates of omitted parameters. Defaults to the centre.

        Raises:
            InputError: If a name is not in the space, or a value is outside its dimension.
        """
        unknown_name = next((name for name in params if name not in self._dimensions), None)
        if unknown_name is not None:
            raise InputError(
                f"'{unknown_name}' is not in the search space. "
                f"{format_suggestion(unknown_name, self)}"
            )
        if default_point is None:
            point = np.full(len(self), INACTIVE_COORDINATE)
        else:
            point = default_point.copy()
        for column, name in enumerate(self):
            if name in params:
                point[column] = self._encode_value(name, params[name])
        return point

    def count(self) -> float:
        """Return the number of distinct configurations, which is infinite if any is continuous."""
        # Count each group of columns that conditions connect separately. Otherwise ten independent
        # switches would take 2^10 steps.
        groups = {column: {column} for column in range(len(self))}
        for column, conditions in self._conditions.items():
            group = groups[column].union(*(groups[parent] for parent, _ in conditions))
            groups.update(dict.fromkeys(group, group))
        return math.prod(
            self._count_group_configurations(group)
            for column, group in groups.items()
            if column == min(group)
        )

    def iterate_grid(self) -> Iterator[Array]:
        """Yield every configuration of a discrete space. Inactive parameters cause duplicates."""
        grids = (dimension.compute_grid() for dimension in self.values())
        for coordinates in itertools.product(*grids):
            yield np.array(coordinates, dtype=float)

    def _parse_conditions(self) -> dict[int, list[tuple[int, list[float]]]]:
        """Map each conditional column to its parent columns and their enabling coordinates."""
        columns = {name: column for column, name in enumerate(self._dimensions)}
        conditions: dict[int, list[tuple[int, list[float]]]] = {}
        for name, dimension in self._dimensions.items():
            if not isinstance(dimension, Dimension):
                raise InputError(
                    f"'{name}' must be a Float, Int, Ordinal or Choice, got {dimension!r}."
                )
            for parent, values in dimension.when.items():
                is_earlier = columns.get(parent, math.inf) < columns[name]
                if not is_earlier or self[parent].value_count is None:
                    raise InputError(
                        f"'{name}' depends on '{parent}', which must be a discrete parameter "
                        "listed before it."
                    )
                if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                    raise InputError(
                        f"'{name}' needs a list of the values of '{parent}' that activate it, "
                        f"got {values!r}."
                    )
                coordinates = [self._encode_value(parent, value) for value in values]
                conditions.setdefault(columns[name], []).append((columns[parent], coordinates))
        return conditions

    def _count_group_configurations(self, columns: set[int]) -> float:
        dimensions = self._dimensions_by_column
        parents = list(
            {parent for column in columns for parent, _ in self._conditions.get(column, ())}
        )
        leaf_counts = {
            column: float(dimensions[column].value_count or math.inf)
            for column in columns.difference(parents)
        }
        if not parents:
            return math.prod(leaf_counts.values())
        branch_counts = {}
        parent_grids = (dimensions[parent].compute_grid() for parent in parents)
        for coordinates in itertools.product(*parent_grids):
            point = np.full(len(self), INACTIVE_COORDINATE)
            point[parents] = coordinates
            is_active = self.compute_active_mask(self.snap_points(point))
            branch_counts[self.compute_key(point)] = math.prod(
                count for column, count in leaf_counts.items() if is_active[column]
            )
        return sum(branch_counts.values())

    def _encode_value(self, name: str, value: Any) -> float:
        try:
            return self[name].encode(value)
        except (ValueError, TypeError) as error:
            raise InputError(f"'{name}' cannot be {value!r}: {error}.") from None
