import numpy as np
import pytest
from pytest import approx
from scipy import stats

from bubblenet.metrics import comparison

# Five subjects under four drugs. The sums of squares are 698.2 for drugs and 112.8 for error.
DRUG_DATA = np.array(
    [[30, 28, 16, 34], [14, 18, 10, 22], [24, 20, 18, 30], [38, 34, 20, 44], [26, 28, 14, 30]],
    dtype=float,
)
# Student's sleep data, whose paired t is -4.0621.
SLEEP_DATA = np.array(
    [
        [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0],
        [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4],
    ]
).T


@pytest.mark.parametrize("scale", [1.0, 1e-200, 1e200])
def test_anova_matches_reference_values_at_any_scale(scale):
    result = comparison.run_anova(DRUG_DATA * scale)
    assert (result.f, result.df) == (approx((698.2 / 3) / (112.8 / 12)), (3, 12))
    assert result.p == approx(1.993e-5, rel=1e-3)
    assert result.epsilon == approx(0.6049, abs=1e-4)
    assert result.p_corrected == approx(0.00065, abs=1e-5)
    assert result.partial_eta_squared == approx(698.2 / 811)


def test_anova_of_two_methods_equals_paired_t_test():
    result = comparison.run_anova(SLEEP_DATA)
    assert (result.f, result.p, result.epsilon) == approx((4.0621**2, 0.002833, 1), rel=1e-4)


def test_friedman_test_matches_reference_values():
    result = comparison.run_friedman_test(DRUG_DATA)  # The rank sums are 13, 12, 5 and 20.
    assert (result.chi_squared, result.df, result.kendall_w) == approx((13.56, 3, 0.904))
    assert result.p == approx(0.00357, abs=1e-5)


def test_compare_pairs_excludes_tie_and_matches_reference_values():
    (pair,) = comparison.compare_pairs(SLEEP_DATA)
    assert (pair.wins, pair.ties, pair.losses) == (9, 1, 0)
    # Wilcoxon's critical value for 9 differences is 5, so the bounds are the 6th Walsh averages.
    assert (pair.mean_difference, pair.shift) == approx((-1.58, -1.4))
    assert pair.interval == approx((-2.95, -1.05))
    assert pair.cohen_dz == approx(4.0621 / 10**0.5, rel=1e-4)
    assert (pair.statistic, pair.rank_biserial) == (0, 1)
    assert pair.p == pair.p_holm == approx(2 / 2**9)


def test_wilcoxon_p_value_is_exact_for_small_sample():
    (pair,) = comparison.compare_pairs(
        np.array([[1, -2, -3, 4, 5, 6, 7, 8, 9], [0] * 9], dtype=float).T
    )
    # Ten of the 512 sign assignments have a negative rank sum of 5 or less.
    assert (pair.statistic, pair.p, pair.rank_biserial) == approx((5, 2 * 10 / 512, -35 / 45))


@pytest.mark.parametrize("block_count", [5, 9, 80])
def test_wilcoxon_with_tied_ranks_matches_scipy(block_count):
    differences = np.random.default_rng(block_count).choice([-3.0, -1, 1, 2, 3], block_count)
    (pair,) = comparison.compare_pairs(np.column_stack([differences, np.zeros(block_count)]))
    assert (pair.statistic, pair.p) == approx(tuple(stats.wilcoxon(differences)))


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_compare_pairs_interval_excludes_zero_exactly_if_p_is_significant(decimals):
    rng = np.random.default_rng(decimals)
    for _ in range(150):
        block_count = rng.integers(2, 70)
        noise = rng.standard_t(2, block_count)
        differences = (noise + rng.normal(0, 3 / block_count**0.5)).round(decimals)
        (pair,) = comparison.compare_pairs(np.column_stack([differences, np.zeros(block_count)]))
        low, high = pair.interval or (-np.inf, np.inf)
        assert (low > 0 or high < 0) == (pair.p is not None and pair.p < comparison.ALPHA)


def test_compare_pairs_ignores_floating_point_error_in_ranks():
    (pair,) = comparison.compare_pairs(np.array([[0.3, 0.2], [0.1, 0.2]]))
    assert pair.rank_biserial == 0


def test_holm_correction_is_monotonic_and_capped_at_one():
    assert comparison.apply_holm_correction(np.array([0.01, 0.04, 0.03, 0.005])) == approx(
        [0.03, 0.06, 0.06, 0.02]
    )
    assert comparison.apply_holm_correction(np.array([0.9, 0.8])).tolist() == [1, 1]


@pytest.mark.parametrize("method_count", [2, 3, 5])
def test_min_block_count_is_smallest_that_allows_significance(method_count):
    def compute_min_p_value(block_count):
        table = np.outer(np.arange(1.0, block_count + 1), np.arange(method_count))
        return min(pair.p_holm for pair in comparison.compare_pairs(table))

    min_block_count = comparison.compute_min_block_count(method_count)
    assert compute_min_p_value(min_block_count) < comparison.ALPHA
    assert compute_min_p_value(min_block_count - 1) >= comparison.ALPHA


@pytest.mark.parametrize("table", [np.zeros((5, 3)), np.full((5, 3), 0.1), DRUG_DATA[:1]])
def test_statistics_are_undefined_for_all_ties_or_single_block(table):
    assert comparison.run_anova(table) is None
    assert comparison.run_friedman_test(table) is None
    assert {(pair.p_holm, pair.cohen_dz) for pair in comparison.compare_pairs(table)} == {
        (None, None)
    }


def test_constant_difference_has_wilcoxon_result_but_no_anova():
    table = np.arange(8)[:, None] / 10 + [0.0, 0.1]
    (pair,) = comparison.compare_pairs(table)
    assert comparison.run_anova(table) is None
    assert (pair.p, pair.cohen_dz) == (approx(2 / 2**8), None)


def test_compute_ranks_averages_tied_ranks():
    assert comparison.compute_ranks(np.array([[5.0, 1.0, 1.0]])).tolist() == [[3, 1.5, 1.5]]


def test_bootstrap_interval_spans_two_standard_errors_on_each_side():
    samples = np.tile([[0.0, 5.0], [2.0, 5.0]], (200, 1))
    assert comparison.compute_bootstrap_interval(samples) == approx(
        np.array([[0.902, 5], [1.098, 5]]), abs=0.015
    )


def test_bootstrap_interval_is_nan_for_one_sample():
    assert np.isnan(comparison.compute_bootstrap_interval(np.array([[0.0, 5.0]]))).all()


def test_describe_sample_returns_mean_sd_and_quartiles():
    expected = {"mean": 3, "sd": 2.5**0.5, "min": 1, "q1": 2, "median": 3, "q3": 4, "max": 5}
    assert comparison.describe_sample(np.arange(1.0, 6)) == approx(expected)


def test_describe_sample_has_no_sd_for_one_value():
    assert comparison.describe_sample(np.ones(1))["sd"] is None
