"""The mapping from configurations to feature vectors, in which distance measures dissimilarity."""

from typing import NamedTuple

import numpy as np

from bubblenet.search.dimensions import Array, Choice
from bubblenet.search.space import Space

# The additive effect of an ordered parameter is a cosine series. A frequency is a number of
# half-periods across the range.
COSINE_FREQUENCIES = np.arange(1, 5)
COSINE_AMPLITUDES = COSINE_FREQUENCIES**-2.0 * np.sqrt(2 / (COSINE_FREQUENCIES**-4.0).sum())
# Less than 1, because a cosine has zero slope at its ends and a loss need not.
COSINE_SPAN = 0.8


class Features(NamedTuple):
    """The embedding of configurations, with one row per configuration.

    Attributes:
        position: The input of the Matérn kernel.
        effects: A basis for additive functions, which have one term per parameter.
        eccentricity: The scaled squared distance from the centre of the ranges, from 0 to 1.
    """

    position: Array
    effects: Array
    eccentricity: Array


class Embedding:
    """Maps snapped points to `Features`.

    An ordered parameter keeps its coordinate. A `Choice` is one-hot encoded, so that its values
    are equidistant. An inactive parameter lies at the centroid of its values.

    Attributes:
        is_categorical: For each parameter, whether it is a `Choice`.
        position_parameters: The parameter index of each column of `Features.position`.
        effect_parameters: The parameter index of each column of `Features.effects`.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.is_categorical = np.array(
            [isinstance(dimension, Choice) for dimension in space.values()], dtype=bool
        )
        categories = [
            (column, index, dimension.value_count)
            for column, dimension in enumerate(space.values())
            if isinstance(dimension, Choice)
            for index in range(dimension.value_count)
        ]
        self._category_columns, self._category_indices, self._category_counts = (
            np.array(categories, dtype=int).reshape(-1, 3).T
        )
        ordered_columns = np.flatnonzero(~self.is_categorical)
        self.position_parameters = np.concatenate([self._category_columns, ordered_columns])
        self.effect_parameters = np.concatenate(
            [self._category_columns, ordered_columns.repeat(len(COSINE_FREQUENCIES))]
        )

    def compute_features(self, snapped_points: Array) -> Features:
        parameter_count = len(self.space)
        indices = np.floor(snapped_points[:, self._category_columns] * self._category_counts)
        is_active = self.space.compute_active_mask(snapped_points)[:, self._category_columns]
        one_hot = ((indices == self._category_indices) - 1 / self._category_counts) * is_active
        offsets = snapped_points[:, ~self.is_categorical] - 0.5
        phases = (COSINE_SPAN * offsets[..., None] + 0.5) * (np.pi * COSINE_FREQUENCIES)
        cosines = (np.cos(phases) * COSINE_AMPLITUDES).reshape(len(snapped_points), -1)
        return Features(
            position=np.hstack([one_hot / np.sqrt(2), offsets]),
            effects=np.hstack([one_hot, cosines]) / np.sqrt(parameter_count),
            eccentricity=4 * (offsets**2).sum(axis=1) / parameter_count,
        )
