"""Statistical tests for methods that are measured on the same blocks. Lower values are better.

A table has a row for each block and a column for each method. A result that is undefined, such
as a test on a single block or on ties only, is None.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from bubblenet.metrics.bootstrap import draw_bootstrap_weights

Array = NDArray[np.float64]

ALPHA = 0.05
ROUNDING_TOLERANCE = 1e-12  # Smaller relative differences are floating-point error.
RESAMPLE_COUNT = 1000
MAX_EXACT_WILCOXON_SIZE = 50  # Larger samples use the normal approximation, as in scipy.
MAX_SHAPIRO_SIZE = 5000  # For larger samples, scipy's p-value is inaccurate.


@dataclass(frozen=True)
class AnovaResult:
    """The result of a repeated-measures ANOVA with the block as the subject."""

    f: float
    df: tuple[int, int]
    p: float
    epsilon: float  # The Greenhouse-Geisser correction, which is 1 under sphericity.
    p_corrected: float
    partial_eta_squared: float
    shapiro_p: float | None  # Shapiro-Wilk normality test of the residuals.


@dataclass(frozen=True)
class FriedmanResult:
    """The result of a Friedman test, with Kendall's W as the effect size."""

    chi_squared: float
    df: int
    p: float
    kendall_w: float


@dataclass(frozen=True)
class PairwiseComparison:
    """A Wilcoxon signed-rank test of the differences between columns `first` and `second`."""

    first: int
    second: int
    wins: int
    ties: int
    losses: int
    mean_difference: float  # First minus second.
    shift: float | None  # The Hodges-Lehmann estimate, over the untied blocks.
    interval: tuple[float, float] | None  # For `shift`. It excludes 0 exactly if p < ALPHA.
    rank_biserial: float | None  # In [-1, 1]. It is 1 if `first` wins every untied block.
    cohen_dz: float | None  # Positive if `first` is better.
    statistic: float | None
    p: float | None
    p_holm: float | None = None


def compute_ranks(table: Array) -> Array:
    """Rank the methods within each block, from 1 for the best. Ties get the average rank."""
    return stats.rankdata(table, axis=-1)


def compute_bootstrap_interval(samples: Array) -> Array:
    """Compute a 95% percentile bootstrap interval for the mean over the first axis.

    Regrets are skewed, so a t interval would extend below zero. The bounds are NaN for one sample.
    """
    sample_size = len(samples)
    if sample_size < 2:
        return np.full((2, *samples.shape[1:]), np.nan)
    weights = draw_bootstrap_weights(np.random.default_rng(0), sample_size, RESAMPLE_COUNT)
    means = np.tensordot(samples, weights / sample_size, axes=(0, 1))
    return np.quantile(means, [ALPHA / 2, 1 - ALPHA / 2], axis=-1)


def describe_sample(values: Array) -> dict[str, float | None]:
    """Return the mean, the sample standard deviation and the five-number summary."""
    quantiles = np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist()
    return {
        "mean": float(values.mean()),
        "sd": float(values.std(ddof=1)) if len(values) > 1 else None,
        **dict(zip(("min", "q1", "median", "q3", "max"), quantiles, strict=True)),
    }


def compute_residuals(table: Array) -> Array:
    """Compute the residuals of an additive model with block and method effects."""
    centered = table - table.mean(axis=1, keepdims=True)
    residuals = centered - centered.mean(axis=0)
    return np.where(np.abs(residuals) > ROUNDING_TOLERANCE * np.abs(table).max(), residuals, 0.0)


def run_anova(table: Array) -> AnovaResult | None:
    """Run a repeated-measures ANOVA. Return None if all residuals are zero."""
    block_count, method_count = table.shape
    table = table / (np.abs(table).max() or 1.0)  # Squares of very small losses would underflow.
    residuals = compute_residuals(table)
    if not residuals.any():
        return None
    method_sum_of_squares = float(block_count * ((table.mean(axis=0) - table.mean()) ** 2).sum())
    error_sum_of_squares = float((residuals**2).sum())
    method_df = method_count - 1
    error_df = method_df * (block_count - 1)
    f_statistic = (method_sum_of_squares / method_df) / (error_sum_of_squares / error_df)
    epsilon = error_sum_of_squares**2 / (method_df * float(((residuals.T @ residuals) ** 2).sum()))
    shapiro_p = None
    if residuals.size <= MAX_SHAPIRO_SIZE:
        shapiro_p = float(stats.shapiro(residuals.ravel()).pvalue)
    return AnovaResult(
        f=f_statistic,
        df=(method_df, error_df),
        p=float(stats.f.sf(f_statistic, method_df, error_df)),
        epsilon=epsilon,
        p_corrected=float(stats.f.sf(f_statistic, epsilon * method_df, epsilon * error_df)),
        partial_eta_squared=method_sum_of_squares / (method_sum_of_squares + error_sum_of_squares),
        shapiro_p=shapiro_p,
    )


def run_friedman_test(table: Array) -> FriedmanResult | None:
    """Run a Friedman test with tie correction. It requires three methods and two blocks."""
    block_count, method_count = table.shape
    if method_count < 3 or block_count < 2 or not np.ptp(table, axis=1).any():
        return None
    statistic, p_value = map(float, stats.friedmanchisquare(*table.T))
    df = method_count - 1
    return FriedmanResult(statistic, df, p_value, statistic / (block_count * df))


def compare_pairs(table: Array) -> list[PairwiseComparison]:
    """Run a two-sided Wilcoxon signed-rank test on every pair, with Holm's correction over all."""
    column_pairs = itertools.combinations(range(table.shape[1]), 2)
    comparisons = [_compare_pair(table, first, second) for first, second in column_pairs]
    p_values = np.array([1.0 if pair.p is None else pair.p for pair in comparisons])
    return [
        pair if pair.p is None else replace(pair, p_holm=adjusted_p)
        for pair, adjusted_p in zip(
            comparisons, apply_holm_correction(p_values).tolist(), strict=True
        )
    ]


def apply_holm_correction(p_values: Array) -> Array:
    """Adjust `p_values` for multiple comparisons by Holm's (1979) step-down method."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return np.minimum(adjusted, 1.0)[np.argsort(order)]


def compute_min_block_count(method_count: int) -> int:
    """Compute the block count at which winning every block is significant after Holm correction."""
    return math.floor(math.log2(2 * math.comb(method_count, 2) / ALPHA)) + 1


def _compare_pair(table: Array, first: int, second: int) -> PairwiseComparison:
    # Round to 9 significant digits, so that 0.3 - 0.2 and 0.2 - 0.1 get the same rank.
    differences = np.array([float(f"{value:.8e}") for value in table[:, first] - table[:, second]])
    nonzero_differences = differences[differences != 0]
    mean_difference = float(differences.mean())
    standard_deviation = float(differences.std(ddof=1)) if np.ptp(differences) else 0.0
    signed_ranks = np.sign(nonzero_differences) * stats.rankdata(np.abs(nonzero_differences))
    statistic, p_value, critical_value = _run_signed_rank_test(signed_ranks)
    shift, interval = _estimate_shift(nonzero_differences, statistic, critical_value)
    rank_biserial = None
    if len(signed_ranks):  # Adding 0.0 converts -0.0 to 0.0.
        rank_biserial = float((-signed_ranks).sum() / np.abs(signed_ranks).sum() + 0.0)
    return PairwiseComparison(
        first,
        second,
        wins=int((nonzero_differences < 0).sum()),
        ties=len(differences) - len(nonzero_differences),
        losses=int((nonzero_differences > 0).sum()),
        mean_difference=mean_difference,
        shift=shift,
        interval=interval,
        rank_biserial=rank_biserial,
        cohen_dz=-mean_difference / standard_deviation if standard_deviation else None,
        statistic=statistic,
        p=p_value,
    )


def _run_signed_rank_test(signed_ranks: Array) -> tuple[float | None, float | None, float]:
    """Return Wilcoxon's W, its p-value, and the largest W with p < ALPHA (negative if none)."""
    if len(signed_ranks) < 2:
        return None, None, -1.0
    ranks = np.abs(signed_ranks)
    statistic = float(min(ranks[signed_ranks > 0].sum(), ranks[signed_ranks < 0].sum()))
    if len(ranks) > MAX_EXACT_WILCOXON_SIZE:
        null_distribution = stats.norm(ranks.sum() / 2, math.sqrt((ranks**2).sum()) / 2)
        p_value = 2 * float(null_distribution.cdf(statistic))
        return statistic, p_value, float(null_distribution.ppf(ALPHA / 2))
    # With tied ranks, scipy enumerates all sign assignments, which takes up to 1 s for each pair.
    # This convolution gives the null distribution of the doubled rank sum, which is an integer.
    probabilities = np.ones(1)
    for step in (2 * ranks).astype(int):
        probabilities = (np.pad(probabilities, (0, step)) + np.pad(probabilities, (step, 0))) / 2
    p_values = np.minimum(2 * probabilities.cumsum(), 1.0)
    critical_value = (int((p_values < ALPHA).sum()) - 1) / 2
    return statistic, float(p_values[int(2 * statistic)]), critical_value


def _estimate_shift(
    differences: Array, statistic: float | None, critical_value: float
) -> tuple[float | None, tuple[float, float] | None]:
    """Return the median of the Walsh averages, and the interval that inverts Wilcoxon's test."""
    if not len(differences):
        return None, None
    rows, columns = np.triu_indices(len(differences))
    averages = np.sort(differences[rows] + differences[columns]) / 2
    shift = float(np.median(averages))
    if statistic is None or critical_value < 0:
        return shift, None
    low = averages[int(critical_value)]
    high = averages[-1 - int(critical_value)]
    # Differences of equal magnitude and opposite sign can put a bound at 0 when the test rejects 0.
    if statistic <= critical_value and low <= 0 <= high:
        if shift > 0:
            low = averages[averages > 0][0]
        else:
            high = averages[averages < 0][-1]
    return shift, (float(low), float(high))
