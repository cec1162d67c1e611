"""Measure the coverage of the 95% intervals when one class has a few of 25 simulated patients.

Usage: python benchmarks/coverage_rare_class.py [--samples N] [--classes K] [--rare N...]
"""

import argparse
import sys
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from simulated_cohorts import Population, measure_coverage

# Whether a patient has several slices, and the fraction of the noise that they share.
SLICE_MODELS = [(False, 0.0), (True, 0.35), (True, 0.7)]
SEPARATIONS = [1.2, 2.4]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--rare", type=int, nargs="+", default=[1, 2, 3, 5])
    options = parser.parse_args()
    print("| Rare patients | Metric | Overall | Rare class |")
    for rare_count in options.rare:
        results = [
            measure_coverage(
                Population(rare_count, options.classes, separation, *slices), options.samples
            )
            for separation, slices in product(SEPARATIONS, SLICE_MODELS)
        ]
        for metric in results[0]:
            coverage = np.array([result[metric] for result in results])
            columns = (coverage[:, -1], coverage[:, 0])  # Overall, and the rare class.
            cells = [f"{column.min():.0%} to {column.max():.0%}" for column in columns]
            print(f"| {rare_count} | {metric} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
