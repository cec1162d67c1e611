"""Tests for the assignment of samples to splits and folds."""

import pickle
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bubblenet import InputError
from bubblenet.config.sections.data import Split
from bubblenet.data.audit.dataset_profile import DatasetProfile, ImageStats
from bubblenet.data.cache.image_cache import ImageCache
from bubblenet.data.dataset import seal_test_set
from bubblenet.data.manifest import Sample
from bubblenet.data.splits.assignment import split_samples

ALL_SPLITS = {"train", "val", "test"}


def create_cohort(patient_counts, seed=0):
    """Create `patient_counts[i]` patients of class i, each with 1 to 29 images."""
    rng = np.random.default_rng(seed)
    return [
        Sample(Path(f"{label}/{patient}/{image}"), f"class{label}", f"{label}-{patient}")
        for label, patient_count in enumerate(patient_counts)
        for patient in range(patient_count)
        for image in range(rng.integers(1, 30))
    ]


def run_split(samples, digests=None, near_duplicates=(), similar_pairs=(), **settings):
    digests = digests or [str(sample.path) for sample in samples]
    image_stats = [ImageStats(digest=digest) for digest in digests]
    profile = DatasetProfile(image_stats, near_duplicates, similar_pairs)
    return split_samples(samples, profile, Split(**settings))


def collect_splits_per_key(keys, result):
    """Return, for each distinct key, the set of splits that contain its samples."""
    splits_by_key = defaultdict(set)
    for key, sample in zip(keys, result, strict=True):
        if sample.split != "excluded":
            splits_by_key[key].add(sample.split)
    return list(splits_by_key.values())


def assert_no_leakage(keys, result):
    assert all(len(splits) == 1 for splits in collect_splits_per_key(keys, result))


def assert_all_classes_in_all_splits(samples, result):
    labels = [sample.label for sample in samples]
    assert all(splits == ALL_SPLITS for splits in collect_splits_per_key(labels, result))


def get_groups(samples):
    return [sample.group for sample in samples]


def get_excluded_indices(samples):
    return [index for index, sample in enumerate(samples) if sample.split == "excluded"]


def predefine_test_split(samples, is_test=lambda sample: sample.group.endswith("-0")):
    return [replace(sample, split="test" if is_test(sample) else "train") for sample in samples]


def add_site_column(samples):
    """Distribute the patients over the sites A, B and C."""
    return [
        replace(sample, extras=(("Site", "ABC"[int(sample.group[2:]) % 3]),)) for sample in samples
    ]


@given(
    st.lists(st.integers(3, 25), min_size=2, max_size=5),
    st.integers(0, 1000),
    st.floats(0.05, 0.45),
    st.floats(0.05, 0.45),
)
def test_split_separates_patients_and_covers_all_classes(
    patient_counts, seed, val_fraction, test_fraction
):
    samples = create_cohort(patient_counts, seed)
    result = run_split(samples, seed=seed, val=val_fraction, test=test_fraction)
    assert_no_leakage(get_groups(samples), result)
    assert_all_classes_in_all_splits(samples, result)


@given(st.integers(0, 1000))
def test_split_keeps_duplicates_and_multi_class_patients_together(seed):
    rng = np.random.default_rng(seed)
    samples = create_cohort([20, 20, 20], seed)
    digests = [str(sample.path) for sample in samples]
    for duplicate, original, relabelled in rng.integers(len(samples), size=(6, 3)):
        digests[duplicate] = digests[original]
        samples[relabelled] = replace(samples[relabelled], label="class0")
    result = run_split(samples, digests, seed=seed)
    assert_no_leakage(digests, result)
    assert_no_leakage(get_groups(samples), result)


def test_split_matches_fractions_within_each_class():
    result = run_split(create_cohort([80, 40, 30]))
    class_totals = Counter(sample.label for sample in result)
    image_counts = Counter((sample.label, sample.split) for sample in result)
    for (label, split), image_count in image_counts.items():
        expected = 0.7 if split == "train" else 0.15
        assert image_count / class_totals[label] == pytest.approx(expected, abs=0.04)


def test_split_is_determined_by_seed():
    samples = create_cohort([20, 20])
    assert run_split(samples, seed=1) == run_split(samples, seed=1) != run_split(samples, seed=2)


def test_split_keeps_predefined_test_split_and_excludes_overlap():
    samples = predefine_test_split(create_cohort([6, 6]))
    samples.append(Sample(Path("leaked"), "class0", "0-0", "train"))
    result = run_split(samples)
    expected = [sample.split == "test" for sample in samples]
    assert [sample.split == "test" for sample in result] == expected
    assert result[-1].split == "excluded"
    assert "is in test" in result[-1].reason
    assert {sample.label for sample in result if sample.split == "val"} == {"class0", "class1"}


def test_split_excludes_duplicates_with_conflicting_labels():
    samples = create_cohort([9, 9])
    result = run_split([*samples, replace(samples[0], label="class1")])
    assert get_excluded_indices(result) == [0, len(samples)]


def test_split_rejects_too_few_patients_and_reports_counts():
    with pytest.raises(InputError, match="class1 2, class0 9"):
        run_split(create_cohort([9, 2]))


def test_split_rejects_single_class():
    with pytest.raises(InputError, match="two or more classes"):
        run_split(create_cohort([9]))


def test_split_rejects_test_class_without_training_images():
    cohort = create_cohort([5, 5, 2])
    samples = predefine_test_split(cohort, lambda sample: sample.label == "class2")
    with pytest.raises(InputError, match="no training image: class2"):
        run_split(samples)


def test_sealed_test_set_cannot_be_pickled():
    _, sealed = seal_test_set(run_split(create_cohort([9, 9])), ImageCache(Path()))
    with pytest.raises(TypeError, match="stays in the driver"):
        pickle.dumps(sealed)


def test_sealed_test_set_records_access_and_returns_remaining_samples():
    samples = run_split(create_cohort([9, 9]))
    data, sealed = seal_test_set(samples, ImageCache(Path()))
    events = []
    test_set = sealed.open(lambda: events.append("opened"))
    assert events == ["opened"]
    indices = [*data.train.rows, *data.val.rows, *test_set.subset.rows]
    assert sorted(indices) == list(range(len(samples)))


@given(st.integers(2, 6), st.integers(0, 1000))
def test_folds_test_each_patient_exactly_once(fold_count, seed):
    samples = create_cohort([8, 12, 20], seed)
    test_counts = Counter()
    for fold in range(1, fold_count + 1):
        result = run_split(samples, folds=fold_count, fold=fold, seed=seed)
        assert_no_leakage(get_groups(samples), result)
        assert all((sample.fold == fold) == (sample.split == "test") for sample in result)
        assert len({sample.label for sample in result if sample.split == "test"}) == 3
        test_counts.update(sample.path for sample in result if sample.split == "test")
    assert test_counts == Counter(sample.path for sample in samples)


def test_folds_override_predefined_split():
    samples = create_cohort([9, 9])
    assert run_split(predefine_test_split(samples), folds=3) == run_split(samples, folds=3)


def test_hold_out_uses_site_as_test_split_and_excludes_overlap():
    samples = add_site_column(create_cohort([12, 12]))
    other_site_sample = replace(samples[0], path=Path("visit"), extras=(("Site", "B"),))
    *result, other_site_result = run_split([*samples, other_site_sample], hold_out="a")
    expected = [sample.extras[0][1] == "A" for sample in samples]
    assert [sample.split == "test" for sample in result] == expected
    assert other_site_result.split == "excluded"


def test_hold_out_rejects_unknown_site():
    samples = add_site_column(create_cohort([12, 12]))
    with pytest.raises(InputError, match=r"no image has the Site 'D'.*A, B, C"):
        run_split(samples, hold_out="D")


def test_hold_out_rejects_unknown_column():
    samples = add_site_column(create_cohort([12, 12]))
    with pytest.raises(InputError, match=r"column 'scanner'.*Site"):
        run_split(samples, hold_out="A", hold_out_column="scanner")


def test_hold_out_rejects_sample_without_site():
    samples = add_site_column(create_cohort([12, 12]))
    with pytest.raises(InputError, match="requires a Site for every image"):
        run_split([*samples, replace(samples[0], extras=())], hold_out="A")


def test_split_by_slice_divides_patients_and_keeps_group_names():
    samples = create_cohort([9, 9])
    result = run_split(samples, by="slice")
    assert get_groups(result) == get_groups(samples)
    assert max(map(len, collect_splits_per_key(get_groups(samples), result))) == 3


def test_split_excludes_conflicting_near_duplicates_only_across_patients():
    samples = create_cohort([9, 9])
    last = len(samples) - 1
    adjacent_slice = replace(samples[0], path=Path("next slice"), label="class1")
    near_duplicates = [(0, last + 1, 0.9), (20, last, 0.9)]
    result = run_split([*samples, adjacent_slice], near_duplicates=near_duplicates)
    assert get_excluded_indices(result) == [20, last]


@given(st.integers(0, 1000))
def test_split_limits_size_of_similar_image_groups(seed):
    samples = [
        Sample(Path(str(index)), "large" if index < 400 else "small") for index in range(424)
    ]
    order = np.random.default_rng(seed).permutation(423).tolist()
    result = run_split(
        samples, similar_pairs=[(index, index + 1, 0.9) for index in order], seed=seed
    )
    assert_no_leakage(get_groups(result), result)
    group_sizes = Counter(get_groups(result))
    assert len(group_sizes) < 50
    assert max(group_sizes.values()) <= 40
    assert {sample.split for sample in result if sample.label == "small"} == ALL_SPLITS


def test_split_does_not_merge_known_patients_by_similarity():
    samples = create_cohort([9, 9])
    similar_pairs = [(index, index + 1, 0.99) for index in range(len(samples) - 1)]
    assert run_split(samples, similar_pairs=similar_pairs) == run_split(samples)


def test_split_merges_patients_and_excludes_all_variants_of_conflicting_image():
    samples = create_cohort([9, 9])
    variants = [replace(samples[0], path=Path(name)) for name in "ab"]
    last = len(samples) - 1
    near_duplicates = [(0, last, 0.9), (0, last + 1, 0.9), (last + 1, last + 2, 0.9)]
    result = run_split([*samples, *variants], near_duplicates=near_duplicates)
    assert get_excluded_indices(result) == [0, last, last + 1, last + 2]
    assert result[1].group == result[last - 1].group


def test_split_allows_label_change_within_long_slice_series():
    labels = ["no" if index < 20 or (index % 2 and index > 40) else "yes" for index in range(100)]
    samples = [Sample(Path(str(index)), label) for index, label in enumerate(labels)]
    result = run_split(samples, near_duplicates=[(index, index + 1, 0.8) for index in range(39)])
    assert len({(sample.group, sample.split) for sample in result[:40]}) == 1
    assert result[0].split != "excluded"


@given(st.integers(0, 1000))
def test_split_covers_all_classes_with_multi_class_patients(seed):
    rng = np.random.default_rng(seed)
    samples = [Sample(Path(f"normal{patient}"), "normal", str(patient)) for patient in range(30)]
    for label in "abc":
        patients = rng.choice(30, 6, replace=False)
        samples += [Sample(Path(f"{label}{patient}"), label, str(patient)) for patient in patients]
    assert_all_classes_in_all_splits(samples, run_split(samples, seed=seed))


def test_split_error_reports_duplicate_count():
    samples = [Sample(Path(str(index)), "ab"[index // 10]) for index in range(20)]
    with pytest.raises(InputError, match=r"a 1, b 10.*9 of the images are duplicates"):
        run_split(samples, near_duplicates=[(index, index + 1, 0.9) for index in range(9)])
