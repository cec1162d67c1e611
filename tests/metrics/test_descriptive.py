import numpy as np
import pytest

from bubblenet.metrics.descriptive import compute_descriptive_statistics


def test_descriptive_statistics_match_reference_values():
    statistics = compute_descriptive_statistics(np.array([1.0, 2, 4, 8]))
    standard_error = (28.75 / 12) ** 0.5
    expected = {
        "Mean": 3.75,
        "Range": 7,
        "Sum": 15,
        "Geometric mean": 8**0.5,
        "Harmonic mean": 32 / 15,
        "Quadratic mean": 21.25**0.5,
        "Standard error of the mean": standard_error,
        "Skewness": 1.13762,
        "Mean, 95% interval to": 3.75 + 3.182446 * standard_error,
    }
    assert {name: statistics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("values", "expected"), [([1.0, 2, 4, 8], None), (range(1, 12), 2)])
def test_median_interval_requires_six_values(values, expected):
    statistics = compute_descriptive_statistics(np.array(values, float))
    assert statistics["Median, 95% interval from"] == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, 0.9])
def test_descriptive_statistics_handle_constant_values(value):
    statistics = compute_descriptive_statistics(np.full(11, value))
    assert statistics["Skewness"] is None
    assert statistics["Range"] == 0
    assert statistics["Geometric mean"] == pytest.approx(value)
