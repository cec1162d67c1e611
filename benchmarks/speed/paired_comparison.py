"""Compare two arms on the same test patients."""

import numpy as np
from results import Result, find_mismatched_keys

RESAMPLE_COUNT = 10_000
IMPROVEMENT_SIGNS = np.array([1, -1])  # For accuracy and log loss.

Pair = tuple[Result, Result]  # bubblenet's result and the baseline's.


def pair_results(
    bubblenet_results: dict[int, Result], baseline_results: dict[int, Result]
) -> tuple[dict[int, Pair], dict[int, list[str]]]:
    """Return the comparable pairs by seed, and the mismatched keys of the other seeds."""
    pairs = {}
    mismatches = {}
    for seed in sorted(bubblenet_results.keys() & baseline_results.keys()):
        result = bubblenet_results[seed]
        baseline = baseline_results[seed]
        if keys := find_mismatched_keys(result.metadata, baseline.metadata):
            mismatches[seed] = keys
        else:
            pairs[seed] = (result, baseline)
    return pairs, mismatches


def bootstrap_difference(pairs: list[Pair]) -> np.ndarray:
    """Return (mean difference, low, high) for accuracy and for log loss, averaged over seeds.

    The 95% interval is a percentile bootstrap over each seed's test patients.
    """
    rng = np.random.default_rng(0)
    observed_means = []
    resampled_means = []
    for result, baseline in pairs:
        differences = result.compute_image_scores()[-1] - baseline.compute_image_scores()[-1]
        image_counts = np.bincount(result.patients)
        patient_sums = np.stack(
            [np.bincount(result.patients, column) for column in differences.T], axis=1
        )
        indices = rng.integers(len(image_counts), size=(RESAMPLE_COUNT, len(image_counts)))
        observed_means.append(differences.mean(0))
        resampled_means.append(
            patient_sums[indices].sum(1) / image_counts[indices].sum(1, keepdims=True)
        )
    interval = np.quantile(np.mean(resampled_means, axis=0), [0.025, 0.975], axis=0)
    return np.vstack([np.mean(observed_means, axis=0), interval]).T


def compute_mean_curve(results: list[Result]) -> tuple[np.ndarray, np.ndarray]:
    """Return mean seconds and scores at the points common to all results.

    Only early points can be missing, so the curves are aligned at their ends.
    """
    point_count = min(len(result.times) for result in results)
    times = np.mean([result.times[-point_count:] for result in results], axis=0)
    scores = np.mean([result.scores[-point_count:] for result in results], axis=0)
    return times, scores


def compute_seconds_to_match(pairs: list[Pair]) -> list[float | None]:
    """Return when the baseline's mean curve first matches bubblenet's accuracy and log loss."""
    _, target_scores = compute_mean_curve([result for result, _ in pairs])
    times, scores = compute_mean_curve([baseline for _, baseline in pairs])
    is_matched = (scores - target_scores[-1]) * IMPROVEMENT_SIGNS >= -1e-12
    return [times[column.argmax()] if column.any() else None for column in is_matched.T]
