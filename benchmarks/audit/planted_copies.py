"""Compare the audit's recall of injected duplicates with that of perceptual hashing.

pip install imagehash
python benchmarks/audit/planted_copies.py figshare/labels.csv [--coarse]
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import cv2
import imagehash
import numpy as np
from perturbations import PERTURBATIONS
from PIL import Image

from bubblenet.data.audit import descriptions
from bubblenet.data.audit.dataset_profile import profile_dataset
from bubblenet.data.cache.image_cache import hash_images
from bubblenet.data.manifest import ImageSource
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.hardware import count_usable_cpus

DUPLICATES_PER_PERTURBATION = 200
HASH_BITS = 64
MAX_HASH_DISTANCES = (4, 10)


def detect_with_audit(paths, cache_directory):
    """Return, by method name, the reported pairs and a predicate for whether two indices match."""
    image_set = hash_images([ImageSource(path) for path in paths], 2)
    profile = profile_dataset(image_set, cache_directory, count_usable_cpus())
    pairs = [(first, second) for first, second, _ in profile.near_duplicates]
    pairs += [
        (original_index, index)
        for index, original_index in enumerate(profile.get_original_indices())
        if original_index != index
    ]
    clusters = profile.get_duplicate_clusters()
    return {"audit": (pairs, lambda first, second: clusters[first] == clusters[second])}


def detect_with_phash(paths, _):
    """Return results as `detect_with_audit` does, from the pHash of all eight orientations."""
    hashes = []
    for path in paths:
        image = np.array(Image.open(path).convert("L").resize((32, 32), Image.LANCZOS))
        views = [
            np.rot90(reflection, rotation_count)
            for reflection in (image, image.T)
            for rotation_count in range(4)
        ]
        hashes.append([imagehash.phash(Image.fromarray(view)).hash.ravel() for view in views])
    signs = np.array(hashes, np.float32) * 2 - 1
    dot_products = np.max([signs[:, 0] @ signs[:, view].T for view in range(8)], 0)
    distances = (HASH_BITS - dot_products) / 2
    results = {}
    for max_distance in MAX_HASH_DISTANCES:
        is_match = np.minimum(distances, distances.T) <= max_distance
        pairs = np.argwhere(np.triu(is_match, 1)).tolist()
        results[f"pHash {max_distance}"] = pairs, is_match.item
    return results


def inject_duplicates(paths, patients, directory):
    """Write near duplicates to `directory`, and append them to `paths` and `patients`.

    Returns the perturbation name, the original index and the new index of each duplicate.
    """
    rng = np.random.default_rng(1)
    duplicate_count = DUPLICATES_PER_PERTURBATION * len(PERTURBATIONS)
    injected = []
    for index, original_index in enumerate(rng.permutation(len(paths))[:duplicate_count]):
        perturb_image = PERTURBATIONS[index % len(PERTURBATIONS)]
        injected.append((perturb_image.__name__, int(original_index), len(paths)))
        paths.append(directory / f"{index}.png")
        patients.append(patients[original_index])
        image = cv2.imread(str(paths[original_index]), cv2.IMREAD_GRAYSCALE)
        cv2.imwrite(str(paths[-1]), perturb_image(image, rng))
    return injected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--coarse", action="store_true", help="use the search for large data sets")
    options = parser.parse_args()
    if options.coarse:
        descriptions.MAX_FINE_IMAGES = 0
    samples = read_manifest(options.table).samples
    paths = [sample.path for sample in samples]
    patients = [sample.group for sample in samples]
    with tempfile.TemporaryDirectory() as directory:
        injected = inject_duplicates(paths, patients, Path(directory))
        for detect_duplicates in (detect_with_audit, detect_with_phash):
            start_time = time.process_time()
            results = detect_duplicates(paths, Path(directory))
            cpu_time_s = time.process_time() - start_time
            for method, (pairs, is_match) in results.items():
                detected_counts = Counter(
                    name for name, first, second in injected if is_match(first, second)
                )
                false_count = sum(patients[first] != patients[second] for first, second in pairs)
                print(
                    f"{method}: {detected_counts.total()} of {len(injected)} detected, "
                    f"in {cpu_time_s:.0f} CPU s"
                )
                print(f"  {dict(detected_counts)}")
                print(f"  {false_count} of {len(pairs)} pairs link different patients")


if __name__ == "__main__":
    main()
