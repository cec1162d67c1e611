"""Measure the outlier warning rate on unseen patients, and on other modalities.

python benchmarks/audit/unusual_images.py figshare/labels.csv busi/labels.csv ...
"""

import argparse
from pathlib import Path

import numpy as np

from bubblenet.data.audit.appearance import compute_appearance, fit_appearance_profile
from bubblenet.data.imaging.scans import map_scans
from bubblenet.data.readers.manifest_reader import read_manifest

SPLIT_COUNT = 5
HELD_OUT_FRACTION = 0.25


def load_features(table):
    """Return the appearance features and the group index of each image in `table`."""
    samples = [sample for sample in read_manifest(table).samples if sample.split != "excluded"]
    sources = [sample.source for sample in samples]
    features = map_scans(lambda scan: compute_appearance(scan.pixels), sources, 2)
    groups = [sample.group or str(sample.source) for sample in samples]
    return np.array(list(features)), np.unique(groups, return_inverse=True)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    datasets = {table.parent.name: load_features(table) for table in parser.parse_args().tables}
    all_features = [features for features, _ in datasets.values()]
    print("| Trained on | Unseen patients |", *(f"{name} |" for name in datasets))
    for name, (features, groups) in datasets.items():
        rates = []
        for seed in range(SPLIT_COUNT):
            draws = np.random.default_rng(seed).random(groups.max() + 1)
            is_held_out = draws[groups] < HELD_OUT_FRACTION
            profile = fit_appearance_profile(features[~is_held_out], groups[~is_held_out])
            queries = [features[is_held_out], *all_features]
            rates.append([profile.find_outliers(query).mean() for query in queries])
        columns = zip(["", *datasets], np.mean(rates, 0), strict=True)
        print(f"| {name} |", *("|" if key == name else f"{rate:.1%} |" for key, rate in columns))


if __name__ == "__main__":
    main()
