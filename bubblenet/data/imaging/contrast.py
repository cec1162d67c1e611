"""Contrast stretching: scale an unknown range to 8 bits, with one scale for a file's slices."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_SAMPLE_SIZE = 2**15
TAIL_FRACTION = 0.005
MAX_FINDING_FRACTION = 0.02
TAIL_LEVELS = 90  # Grey levels that are reserved for a region far outside the tissue's range.
MAX_PADDING_VALUE = -1000


class Tail(NamedTuple):
    """One end of the intensity scale."""

    knee: float  # The end of the linear part.
    extreme: float | None = None  # The end of the logarithmic part beyond it, if there is one.


def scale_linearly(values: NDArray, black: float, white: float) -> NDArray[np.uint8]:
    """Map the value `black` to 0 and the value `white` to 255, and clip values beyond them."""
    levels = np.subtract(values, black, dtype=np.result_type(values.dtype, np.float32))
    levels *= 255 / (white - black or 1)
    return np.rint(levels.clip(0, 255, out=levels), out=levels).astype(np.uint8)


def sample_grid(stack: NDArray) -> NDArray:
    """Return a view of every n-th row and column, with at most about `MAX_SAMPLE_SIZE` values."""
    step = _get_sample_step(stack)
    return stack[:, step // 2 % stack.shape[1] :: step, step // 2 % stack.shape[2] :: step]


def sort_finite_values(grid: NDArray) -> NDArray[np.float64]:
    """Return the finite values of `grid` in ascending order."""
    values = grid.astype(np.result_type(grid.dtype, np.float32))  # 16-bit integers sort slowly.
    return np.sort(values[np.isfinite(values)]).astype(np.float64)


def stretch_contrast_version_1(stack: NDArray) -> NDArray[np.uint8]:
    """Apply min-max scaling, and clip values above twice the 99.5th percentile."""
    stack = _replace_non_finite(stack)
    low = stack.min()
    step = math.ceil(math.sqrt(stack.size / 2**22))
    span = float(np.quantile(stack[:, ::step, ::step], 0.995, method="higher")) - float(low)
    limit = np.float64(float(low) + 2 * span if span else np.inf)
    high = max(float(plane.max(where=plane <= limit, initial=low)) for plane in stack)
    return _scale_slices(stack, Tail(float(low)), Tail(high))


def stretch_contrast(stack: NDArray) -> NDArray[np.uint8]:
    """Apply min-max scaling that is robust to outliers.

    Negative padding and isolated outliers, such as hot pixels, are clipped. Adjacent outliers may
    be a finding, so they are mapped logarithmically to `TAIL_LEVELS` reserved grey levels.

    Args:
        stack: (slices, height, width), or with a last axis of channels.
    """
    sample = sort_finite_values(sample_grid(stack))
    stack = _replace_non_finite(stack)
    minimum = float(stack.min())
    if minimum <= MAX_PADDING_VALUE:
        unpadded = sample[sample > minimum]
        if len(unpadded) and minimum / 2 <= unpadded[0] < unpadded[-1]:
            sample = unpadded
            minimum = float(sample[0])
            stack = np.maximum(stack, stack.dtype.type(minimum))
    maximum = float(stack.max())
    if not len(sample):
        return _scale_slices(stack, Tail(minimum), Tail(maximum))
    lower, upper = _estimate_tissue_range(stack, sample)
    span = upper - lower
    dark = Tail(minimum)
    bright = Tail(maximum)
    if span and maximum > upper + span:
        bright = _find_upper_tail(stack, upper, span)
    if span and minimum < lower - span:
        negated = np.negative(stack, dtype=np.result_type(stack.dtype, np.float32))
        knee, extreme = _find_upper_tail(negated, -lower, span)
        dark = Tail(-knee, None if extreme is None else -extreme)
    return _scale_slices(stack, dark, bright)


def _get_sample_step(stack: NDArray) -> int:
    return math.ceil(math.sqrt(stack.size / MAX_SAMPLE_SIZE))


def _replace_non_finite(stack: NDArray) -> NDArray:
    if stack.dtype.kind != "f" or np.isfinite(stack).all():
        return stack
    return np.nan_to_num(stack, nan=0, posinf=0, neginf=0)


def _estimate_tissue_range(stack: NDArray, sample: NDArray[np.float64]) -> tuple[float, float]:
    tail_count = int(TAIL_FRACTION * (len(sample) - 1))
    lower = float(sample[tail_count])
    upper = float(sample[-1 - tail_count])
    # A larger finding raises `upper` to its own level. So does small anatomy in an empty field,
    # but then the remaining values are noise.
    below_finding = float(sample[-1 - int(MAX_FINDING_FRACTION * (len(sample) - 1))])
    if 0 < 8 * (below_finding - lower) < upper - lower and _has_structure(stack, below_finding):
        return lower, below_finding
    return lower, upper


def _has_structure(stack: NDArray, maximum: float, lag: int = 3) -> bool:
    """Return whether the values up to `maximum` are spatially autocorrelated, unlike noise."""
    step = _get_sample_step(stack)
    left = stack[:, ::step, :-lag:step]
    right = stack[:, ::step, lag::step]
    included = np.maximum(left, right) <= np.float64(maximum)
    return bool(included.sum() > 1 and np.corrcoef(left[included], right[included])[0, 1] > 0.7)


def _find_upper_tail(stack: NDArray, upper: float, span: float) -> Tail:
    limit = np.float64(upper + span)
    pair_maximum = max(
        float(np.minimum(first, second).max())
        for plane in stack
        for first, second in ((plane[1:], plane[:-1]), (plane[:, 1:], plane[:, :-1]))
        if first.size
    )
    if pair_maximum > limit:
        return Tail(upper, pair_maximum)
    initial = stack.min()
    return Tail(max(float(plane.max(where=plane <= limit, initial=initial)) for plane in stack))


def _scale_slices(stack: NDArray, dark: Tail, bright: Tail) -> NDArray[np.uint8]:
    span = bright.knee - dark.knee
    first_level = 0 if dark.extreme is None else TAIL_LEVELS
    last_level = 255 if bright.extreme is None else 255 - TAIL_LEVELS
    level_width = span / (last_level - first_level)
    black = dark.knee - first_level * level_width
    white = bright.knee + (255 - last_level) * level_width
    pixels = np.empty(stack.shape, np.uint8)
    for plane, output in zip(stack, pixels, strict=True):
        output[:] = scale_linearly(plane, black, white)
        for (knee, extreme), knee_level, sign in ((dark, first_level, -1), (bright, last_level, 1)):
            if extreme is not None:
                in_tail = plane > np.float64(knee) if sign > 0 else plane < np.float64(knee)
                distances = np.log1p(np.abs(plane[in_tail] - np.float64(knee)) / span)
                fractions = np.minimum(distances / math.log1p(abs(extreme - knee) / span), 1)
                output[in_tail] = np.rint(knee_level + sign * TAIL_LEVELS * fractions)
    return pixels
