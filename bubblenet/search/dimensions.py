"""The kinds of parameter, and the mapping of each to one coordinate of the unit cube."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bubblenet.errors import InputError

Array = NDArray[np.float64]

Integer = int | np.integer

Number = Integer | float | np.floating


@dataclass(frozen=True)
class Dimension(ABC):
    """The domain of one parameter, with a mapping between its values and coordinates in [0, 1].

    With `when={"optimizer": ["sgd"]}`, the parameter is active only if `optimizer` is "sgd".
    """

    when: Mapping[str, Sequence[Any]] = field(default_factory=dict, kw_only=True)

    @property
    @abstractmethod
    def value_count(self) -> int | None:
        """The number of distinct values, or None for a continuous range."""

    @abstractmethod
    def decode(self, coordinate: float) -> Any:
        """Return the value at `coordinate`."""

    @abstractmethod
    def encode(self, value: Any) -> float:
        """Return the coordinate of `value`. Raises ValueError if it is outside the domain."""

    def to_setting(self) -> dict[str, Any]:
        """Return the dimension as an entry of the `search.space` setting."""
        return asdict(self)

    def snap_coordinates(self, coordinates: Array) -> Array:
        """Return the coordinates that `encode` gives for the values at `coordinates`."""
        if self.value_count is None:
            return coordinates
        return snap_to_bin_centres(coordinates, self.value_count)

    def compute_grid(self) -> Array:
        """Return the coordinate of every value of a discrete dimension."""
        assert self.value_count is not None
        return (np.arange(self.value_count) + 0.5) / self.value_count


def snap_to_bin_centres(coordinates: Any, bin_count: Any) -> Any:
    return (np.minimum(np.floor(coordinates * bin_count), bin_count - 1) + 0.5) / bin_count


@dataclass(frozen=True)
class Float(Dimension):
    """A real-valued parameter in the closed interval [low, high].

    Args:
        low: The lower bound, inclusive.
        high: The upper bound, inclusive.
        log: Whether to search on a logarithmic scale. Requires `low > 0`.
        step: If set, restricts the values to low, low + step, low + 2 * step and so on.
        when: Maps earlier discrete parameters to the values that activate this parameter.

    Raises:
        InputError: If a bound is not finite, `low > high`, `step <= 0`, or `log` is set with
            `low <= 0`.

    Example:
        >>> learning_rate = Float(1e-4, 1e-2, log=True)
        >>> momentum = Float(0.5, 0.99, when={"optimizer": ["sgd"]})
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("low", self.low), ("high", self.high), ("step", self.step or 0)):
            if not isinstance(value, Number) or not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, got {value!r}.")
        if self.low > self.high:
            raise InputError(f"A range requires low <= high, got low={self.low}, high={self.high}.")
        if self.log and self.low <= 0:
            raise InputError(f"A log range requires low > 0, got low={self.low}.")
        if self.step is not None and self.step <= 0:
            raise InputError(f"step must be > 0, got {self.step}.")

    @cached_property
    def value_count(self) -> int | None:
        if self.step is None:
            return 1 if self.low == self.high else None
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    def to_setting(self) -> dict[str, Any]:
        # Convert the bounds, so that Float(0, 1) is not read back as an integer range.
        value_type = type(self.decode(0.0))
        return super().to_setting() | {"low": value_type(self.low), "high": value_type(self.high)}

    def decode(self, coordinate: float) -> float:
        value = self._to_values(coordinate)
        if self.step is not None:
            # Remove the rounding error, so that -0.3 + 3 * 0.1 is 0. Adding 0.0 normalises -0.0.
            magnitude = max(abs(self.low), abs(self.high), self.step)
            value = round(float(value), 14 - math.floor(math.log10(magnitude))) + 0.0
        return float(min(max(value, self.low), self.high))

    def encode(self, value: float) -> float:
        if not self.low <= value <= self.high:
            raise ValueError(f"{value} is outside {self.low} to {self.high}")
        return float(self.snap_coordinates(np.clip(self._to_coordinates(value), 0.0, 1.0)))

    def snap_coordinates(self, coordinates: Array) -> Array:
        if self.log and self.step is not None:
            return self._to_coordinates(self._to_values(coordinates))
        return super().snap_coordinates(coordinates)

    def compute_grid(self) -> Array:
        if self.log and self.step is not None and self.value_count is not None:
            return self._to_coordinates(self.low + np.arange(self.value_count) * self.step)
        return super().compute_grid()

    def _compute_padded_bounds(self) -> tuple[float, float]:
        """Return the bounds, padded by half a step so that the end values get full bins."""
        if self.step is None:
            return self.low, self.high
        assert self.value_count is not None
        lower_step = min(self.step, self.low) if self.log else self.step
        return self.low - lower_step / 2, self.low + (self.value_count - 0.5) * self.step

    def _to_values(self, coordinates: Any) -> Any:
        low, high = self._compute_padded_bounds()
        values = low * (high / low) ** coordinates if self.log else low + (high - low) * coordinates
        if self.step is None:
            return values
        assert self.value_count is not None
        indices = np.floor((values - self.low) / self.step + 0.5)
        return self.low + np.minimum(np.maximum(indices, 0), self.value_count - 1) * self.step

    def _to_coordinates(self, values: Any) -> Any:
        low, high = self._compute_padded_bounds()
        if low == high:
            return np.full_like(values, 0.5, dtype=float)
        if self.log:
            return np.log(values / low) / math.log(high / low)
        return (values - low) / (high - low)


@dataclass(frozen=True)
class Int(Float):
    """An integer parameter in the closed interval [low, high].

    Args:
        low: The lower bound, inclusive.
        high: The upper bound, inclusive.
        log: Whether to search on a logarithmic scale. Requires `low > 0`.
        step: The distance between consecutive values, starting from `low`.
        when: Maps earlier discrete parameters to the values that activate this parameter.

    Raises:
        InputError: If `low`, `high` or `step` is not an integer, `low > high`, `step <= 0`, or
            `log` is set with `low <= 0`.

    Example:
        >>> units = Int(256, 1024, step=64)
    """

    low: int
    high: int
    step: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("low", self.low), ("high", self.high), ("step", self.step)):
            if value is None or value % 1:
                raise InputError(f"{name} of an Int range must be an integer, got {value!r}.")

    def decode(self, coordinate: float) -> int:
        return round(self._to_values(coordinate))

    def encode(self, value: float) -> float:
        coordinate = super().encode(value)
        if value % 1:
            raise ValueError(f"{value} is not an integer")
        return coordinate


@dataclass(frozen=True)
class _Enumerated(Dimension):
    values: Sequence[Any]

    def __post_init__(self) -> None:
        # A set is rejected: its order varies between processes, and so would a seeded search.
        is_sequence = isinstance(self.values, Sequence | np.ndarray)
        if not is_sequence or isinstance(self.values, str) or len(self.values) == 0:
            raise InputError(f"values must be a list of at least one value, got {self.values!r}.")
        object.__setattr__(self, "values", tuple(self.values))

    @property
    def value_count(self) -> int:
        return len(self.values)

    def decode(self, coordinate: float) -> Any:
        return self.values[min(int(coordinate * self.value_count), self.value_count - 1)]

    def encode(self, value: Any) -> float:
        return (find_index(self.values, value) + 0.5) / self.value_count


def find_index(values: Sequence[Any], value: Any) -> int:
    """Return the index of `value`. Unlike `list.index`, this distinguishes 1, 1.0 and True."""
    matches = [index for index, item in enumerate(values) if item is value or item == value]
    if not matches:
        raise ValueError(f"{value!r} is not one of {list(values)}")
    return next((index for index in matches if type(values[index]) is type(value)), matches[0])


class Ordinal(_Enumerated):
    """A discrete parameter with ordered values: searchers treat adjacent values as similar.

    Args:
        values: A non-empty sequence, in the order that the searcher should assume.
        when: Maps earlier discrete parameters to the values that activate this parameter.

    Raises:
        InputError: If `values` is empty, a string or not a sequence.

    Example:
        >>> batch_size = Ordinal([16, 32, 64])
    """


class Choice(_Enumerated):
    """A categorical parameter, whose values have no order.

    Args:
        values: A non-empty sequence of objects of any type.
        when: Maps earlier discrete parameters to the values that activate this parameter.

    Raises:
        InputError: If `values` is empty, a string or not a sequence.

    Example:
        >>> activation = Choice(["relu", "tanh"])
    """
