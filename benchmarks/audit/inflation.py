"""Measure how much of a slice-level split's accuracy inflation grouping similar slices removes.

python benchmarks/audit/inflation.py figshare/labels.csv

The model is an SVM on frozen EfficientNet-b0 features, which is fast enough for many splits.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from bubblenet.config.schema import Config
from bubblenet.config.sections.data import Split
from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.audit.dataset_profile import profile_dataset
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.cache.image_cache import build_cache, hash_images
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.data.splits.assignment import split_samples

IMAGE_SIZE = 160
SEED_COUNT = 8
FOLD_COUNT = 5
THREAD_COUNT = 2


@torch.inference_mode()
def extract_features(images):
    network = timm.create_model("efficientnet_b0", pretrained=True, num_classes=0).eval()
    batches = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2).split(16)
    inputs = ((batch.expand(-1, 3, -1, -1) / 255 - 0.45) / 0.225 for batch in batches)
    return torch.cat([network(batch) for batch in inputs])


def cross_validate_accuracy(samples, profile, kernel, **split_settings):
    labels = np.array([sample.label for sample in samples])
    assigned_samples = split_samples(samples, profile, Split(folds=FOLD_COUNT, **split_settings))
    folds = np.array([sample.fold or 0 for sample in assigned_samples])
    is_correct = []
    for fold in range(1, FOLD_COUNT + 1):
        is_test = folds == fold
        is_train = ~is_test & (folds > 0)
        model = SVC(C=10, kernel="precomputed").fit(kernel[is_train][:, is_train], labels[is_train])
        is_correct.extend(model.predict(kernel[is_test][:, is_train]) == labels[is_test])
    return np.mean(is_correct)


def main(table):
    samples = read_manifest(Path(table)).samples
    root = open_cache_root(Config())
    image_set = hash_images([sample.source for sample in samples], THREAD_COUNT)
    profile = profile_dataset(image_set, root, THREAD_COUNT)
    settings = Preprocess(clahe=True, bilateral=True)
    cache = build_cache(image_set, settings, [IMAGE_SIZE], root, THREAD_COUNT)
    kernel = rbf_kernel(scale(extract_features(cache.load_images(IMAGE_SIZE)).double().numpy()))
    samples_without_ids = [replace(sample, group="") for sample in samples]
    variants = {
        "by slice": (samples_without_ids, profile, "slice"),
        "duplicates grouped": (samples_without_ids, replace(profile, similar_pairs=[]), "patient"),
        "similar slices grouped": (samples_without_ids, profile, "patient"),
        "by patient": (samples, profile, "patient"),
    }
    for name, (variant_samples, variant_profile, split_unit) in variants.items():
        scores = [
            cross_validate_accuracy(
                variant_samples, variant_profile, kernel, by=split_unit, seed=seed
            )
            for seed in range(SEED_COUNT)
        ]
        print(f"{name}: {np.mean(scores):.1%} (from {min(scores):.1%} to {max(scores):.1%})")
    for min_cosine in (0.7, 0.8):
        is_same_patient = [
            samples[first].group == samples[second].group
            for first, second, cosine in profile.similar_pairs
            if cosine >= min_cosine
        ]
        print(
            f"Similar slices with cosine >= {min_cosine}: {len(is_same_patient)} pairs, "
            f"{np.mean(is_same_patient):.0%} from one patient"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
