"""Detection of metadata features that predict the class."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet.data.audit.descriptions import ImageStats
from bubblenet.data.audit.shortcuts import measure_shortcuts
from bubblenet.data.manifest import Sample

SLICES_PER_PATIENT = 5


def find_flagged_features(patients):
    """Return the features with a warning. Each patient is a `(label, site, ImageStats)` tuple."""
    samples = []
    image_stats = []
    for patient_index, (label, site, stats) in enumerate(patients):
        for slice_index in range(SLICES_PER_PATIENT):
            extras = ("site", site), ("file", f"{patient_index}-{slice_index}")
            samples.append(Sample(Path(), label, str(patient_index), extras=extras))
            image_stats.append(stats)
    results = measure_shortcuts(samples, image_stats)
    assert len(results) == 4  # The column "file" has unique values, so it is not a feature.
    return {result["feature"] for result in results if result["warning"]}


def create_stats(size=256, file_format="PNG", border_intensity=0):
    return ImageStats(
        format=file_format, width=size, height=size, border_intensity=border_intensity
    )


@pytest.mark.parametrize(
    ("positive_site", "positive_stats", "expected"),
    [
        ("A", create_stats(), set()),
        ("A", create_stats(size=512), {"image size"}),
        ("A", create_stats(file_format="JPEG"), {"file format"}),
        ("A", create_stats(border_intensity=255), {"border"}),
        ("B", create_stats(), {"the column 'site'"}),
    ],
)
def test_measure_shortcuts_flags_only_predictive_features(positive_site, positive_stats, expected):
    negatives = [("no", "A", create_stats())] * 60
    positives = [("yes", positive_site, positive_stats)] * 12
    assert find_flagged_features(negatives + positives) == expected


@given(st.integers(0, 1000))
def test_measure_shortcuts_ignores_patient_specific_image_size(seed):
    labels = np.random.default_rng(seed).permutation(["no", "yes"] * 12)
    patients = [
        (label, "A", create_stats(size=round(64 * 1.15**index)))
        for index, label in enumerate(labels)
    ]
    assert find_flagged_features(patients) == set()
