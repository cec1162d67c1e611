"""The descriptive statistics that the ADSCFGWO paper reports for repeated runs."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from bubblenet.metrics.comparison import describe_sample

TITLES = {
    "mean": "Mean",
    "sd": "SD",
    "min": "Minimum",
    "q1": "25th percentile",
    "median": "Median",
    "q3": "75th percentile",
    "max": "Maximum",
}


def compute_descriptive_statistics(values: NDArray[np.float64]) -> dict[str, float | None]:
    """Compute statistics of non-negative `values`, by title. An undefined statistic is None."""
    size = len(values)
    mean = values.mean()
    has_variance = np.ptp(values) > 0
    standard_error = stats.sem(values) if size > 1 else np.nan
    margin = standard_error * stats.t.ppf(0.975, size - 1)
    median_low, median_high = stats.quantile_test(values).confidence_interval()
    skewness = stats.skew(values, bias=False) if has_variance and size > 2 else np.nan
    kurtosis = stats.kurtosis(values, bias=False) if has_variance and size > 3 else np.nan
    additional_statistics = {
        "10th percentile": np.quantile(values, 0.1),
        "90th percentile": np.quantile(values, 0.9),
        "Range": np.ptp(values),
        "Sum": values.sum(),
        "Standard error of the mean": standard_error,
        "Mean, 95% interval from": mean - margin,
        "Mean, 95% interval to": mean + margin,
        "Median, 95% interval from": median_low,
        "Median, 95% interval to": median_high,
        "Coefficient of variation": standard_error * size**0.5 / mean if mean else np.nan,
        "Geometric mean": stats.gmean(values),
        "Harmonic mean": stats.hmean(values),
        "Quadratic mean": stats.pmean(values, 2),
        "Skewness": skewness,
        "Excess kurtosis": kurtosis,
    }
    statistics = {TITLES[name]: value for name, value in describe_sample(values).items()}
    for title, value in additional_statistics.items():
        statistics[title] = float(value) if np.isfinite(value) else None
    return statistics
