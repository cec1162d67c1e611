"""Discovery, validation, reading and resampling of BraTS-style cases."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_csv
from volume_files import rewrite_volume, write_case, write_cases

from bubblenet.config.layers import load_settings
from bubblenet.config.validation import validate_config
from bubblenet.data.imaging.scans import read_scan
from bubblenet.data.manifest import ImageSource
from bubblenet.data.splits.split_file import write_split_file
from bubblenet.data.volumes.case import Case
from bubblenet.data.volumes.nifti_io import read_grid, read_mask
from bubblenet.errors import InputError
from bubblenet.experiment.inputs import read_data
from bubblenet.tasks.segmentation.preprocess import read_brain, resample_volume
from bubblenet.tasks.segmentation.volume_cache import profile_case

KINDS = ("flair", "t1", "t1ce", "t2", "seg")


def read_samples(source, recipe="unet3d", settings=None):
    overrides = {"data.path": source, **(settings or {})}
    return read_data(validate_config(load_settings(recipe, overrides))).samples


def read_cases(source):
    return [Case.from_row(sample) for sample in read_samples(source)]


def create_case(directory):
    name = directory.name
    return Case(name, {kind: directory / f"{name}_{kind}.nii.gz" for kind in KINDS})


def create_table_row(name, extra_cells):
    return {kind: f"{name}/{name}_{kind}.nii.gz" for kind in KINDS} | extra_cells


def write_repeat_scans(root):
    """Write two scans of one patient, and return their table rows."""
    names = [write_case(root, f"BraTS-GLI-00005-00{index}", index).name for index in range(2)]
    return [create_table_row(name, {"Case ID": name, "set": "test"}) for name in names]


def test_find_cases_reads_all_naming_schemes_and_ignores_other_files(tmp_path):
    year_by_name = {
        "Brats18_CBICA_AAA_1": 2018,
        "BraTS2021_00002": 2018,
        "BraTS-GLI-00005-000": 2023,
        "BraTS-GLI-00005-001": 2023,
    }
    other_names = ("mask.nii.gz", "old_seg.nii.gz", "DeepSeg.nii.gz", "a.txt")
    for name, year in year_by_name.items():
        directory = write_case(tmp_path / "HGG", name, 0, year=year)
        for file_name in (*other_names, f"._{name}_t1.nii.gz"):
            (directory / file_name).write_text("not a volume")
    samples = read_samples(tmp_path)
    assert [Case.from_row(sample).name for sample in samples] == sorted(year_by_name)
    assert len({sample.group for sample in samples}) == 3
    masks = [read_mask(Case.from_row(sample)) for sample in samples]
    assert [enhancing_label for _, enhancing_label in masks] == [3, 3, 4, 4]
    assert all((levels == masks[0][0]).all() for levels, _ in masks)


def test_profile_case_is_independent_of_file_layout(tmp_path):
    brats_directory = write_case(tmp_path / "in", "a", 0)
    shutil.copytree(brats_directory, brats_directory / "raw", ignore=shutil.ignore_patterns("*t1*"))
    # Kaggle's layout has each file uncompressed, in a directory with the BraTS name.
    for path in list(write_case(tmp_path / "in", "b", 0).iterdir()):
        directory = path.with_suffix("")
        directory.mkdir()
        nibabel.load(path).to_filename(directory / "0001_final.nii")
        path.unlink()
    brats_case, kaggle_case = read_cases(tmp_path / "in")
    assert profile_case(brats_case, tmp_path) == profile_case(kaggle_case, tmp_path)


def test_read_volume_preserves_labels_and_background_of_scaled_files(tmp_path):
    case = create_case(write_case(tmp_path, "a", 0))
    expected_levels, _ = read_mask(case)
    expected_box = read_brain(case).box
    for kind, dtype in (("seg", np.uint8), ("t1", np.int16)):
        image = nibabel.load(case.files[kind])
        values = np.where(image.get_fdata() > 110, -7.3, image.get_fdata())
        nibabel.Nifti1Image(values, image.affine, dtype=dtype).to_filename(case.files[kind])
    np.testing.assert_array_equal(read_mask(case)[0], expected_levels)
    assert read_brain(case).box == expected_box


def test_case_table_keeps_split_and_groups_repeat_scans(tmp_path):
    samples = read_samples(write_csv(tmp_path / "cases.csv", write_repeat_scans(tmp_path)))
    assert {(sample.group, sample.split) for sample in samples} == {("BraTS-GLI-00005", "test")}


def test_case_table_rejects_misnamed_patient_column(tmp_path):
    rows = [row | {"Patient Name": "A"} for row in write_repeat_scans(tmp_path)]
    with pytest.raises(InputError, match="no 'patient' column"):
        read_samples(write_csv(tmp_path / "cases.csv", rows))


def test_case_table_matches_directory_discovery(tmp_path):
    write_cases(tmp_path, 2)
    rows = [
        {kind.upper(): f"{name}\\{name}_{kind}.nii.gz" for kind in KINDS} | {"Patient ID": "007"}
        for name in ("case00", "case01")
    ]
    samples = read_samples(write_csv(tmp_path / "cases.csv", rows))
    assert [Case.from_row(sample) for sample in samples] == read_cases(tmp_path)
    assert [sample.group for sample in samples] == ["007", "007"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [({"patient": "#N/A"}, "no patient in row 3"), ({"set": ""}, "unknown split in row 3")],
)
def test_case_table_reports_row_of_missing_cell(tmp_path, cells, message):
    write_cases(tmp_path, 2)
    rows = [
        create_table_row("case00", {"patient": "case00", "set": "test"}),
        create_table_row("case01", {"patient": "case01", "set": "test"} | cells),
    ]
    with pytest.raises(InputError, match=message):
        read_samples(write_csv(tmp_path / "cases.csv", rows))


def create_rewriter(transform):
    return partial(rewrite_volume, transform=transform)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:9000])


@pytest.mark.parametrize(
    ("kind", "corrupt_file", "message"),
    [
        ("t1ce", Path.unlink, "case01 has no t1ce"),
        ("flair", Path.unlink, "case01 has no flair"),
        ("t2", create_rewriter(lambda scan: scan[1:]), "t2 file of case01 is not on the grid"),
        ("seg", partial(rewrite_volume, shift_mm=2), "seg file of case01 is not on .* 2 mm apart"),
        ("seg", create_rewriter(lambda mask: mask + 5 * (mask == 2)), "case01 .* label 7"),
        ("seg", create_rewriter(lambda mask: mask + (mask == 2)), "case01 .* label 3"),
        ("t1", create_rewriter(np.zeros_like), "t1 file of case01 is blank"),
        ("t1", create_rewriter(lambda scan: np.stack([scan, scan], 3)), "a single 3-D volume"),
        ("t1", truncate_file, "t1 file of case01 is corrupt"),
    ],
)
def test_case_validation_reports_invalid_file(kind, corrupt_file, message, tmp_path):
    corrupt_file(write_cases(tmp_path / "in", 2) / f"case01/case01_{kind}.nii.gz")
    with pytest.raises(InputError, match=message):
        for case in read_cases(tmp_path / "in"):
            profile_case(case, tmp_path)


@given(
    st.permutations(range(3)), st.lists(st.sampled_from([-6.0, -4, 4, 7]), min_size=3, max_size=3)
)
def test_write_mask_round_trips_on_any_grid(tmp_path_factory, axis_order, steps_mm):
    axes = np.diag(steps_mm)[:, axis_order]
    directory = write_case(tmp_path_factory.mktemp("grid"), "a", 0, axes)
    case = create_case(directory)
    levels, enhancing_label = read_mask(case)
    grid = read_grid(case)
    assert levels.shape == grid.shape
    assert grid.spacing.tolist() == np.abs(steps_mm).tolist()
    grid.write_mask(directory / "out.nii.gz", levels, enhancing_label or 4)
    expected = nibabel.load(case.files["seg"])
    actual = nibabel.load(directory / "out.nii.gz")
    assert np.array_equal(actual.get_fdata(), expected.get_fdata())
    assert np.array_equal(actual.affine, expected.affine)


def compute_centroid(volume):
    return [
        np.average((indices + 0.5) / length, weights=volume)
        for indices, length in zip(np.indices(volume.shape), volume.shape, strict=True)
    ]


@given(st.lists(st.integers(8, 50), min_size=3, max_size=3))
def test_resample_volume_preserves_centroid(shape):
    volume = np.zeros((1, 30, 24, 20), np.float32)
    volume[0, 6:14, 10:19, 5:12] = 1
    actual = compute_centroid(resample_volume(volume, shape)[0])
    np.testing.assert_allclose(actual, compute_centroid(volume[0]), atol=0.015)


def test_slice_manifest_labels_match_decoded_mask_slices(tmp_path):
    for index, axes in enumerate([np.diag([3.0, 3, -3]), np.diag([6.0, -3, 3])[:, [2, 0, 1]]]):
        write_case(tmp_path / "in", f"case{index}", index, axes)
    samples = read_samples(tmp_path / "in", "bcm-cnn")
    assert {(sample.group, sample.label) for sample in samples} == {
        (group, label) for group in ("case0", "case1") for label in ("normal", "tumour")
    }
    for sample in samples:
        mask = read_scan(ImageSource(Path(dict(sample.extras)["mask"]), sample.slice)).pixels
        assert mask.any() == (sample.label == "tumour")


def convert_to_decathlon_labels(labels):
    return np.array([0, 2, 1, 3, 3], np.uint8)[labels.astype(int)]


@pytest.mark.parametrize("year", [2018, 2023])
@pytest.mark.parametrize("name", ["BRATS_001", "case1"])
def test_decathlon_mask_round_trips_with_brats_regions(tmp_path, name, year):
    write_case(tmp_path / "brats", name, 0, year=year)
    (mask_path,) = write_case(tmp_path / "decathlon", name, 0, year=year).glob("*seg*")
    rewrite_volume(mask_path, convert_to_decathlon_labels)
    (brats_case,) = read_cases(tmp_path / "brats")
    (decathlon_case,) = read_cases(tmp_path / "decathlon")
    assert not brats_case.has_decathlon_labels
    assert decathlon_case.has_decathlon_labels
    levels, enhancing_label = read_mask(decathlon_case)
    np.testing.assert_array_equal(levels, read_mask(brats_case)[0])
    output_path = tmp_path / "out.nii.gz"
    read_grid(decathlon_case).write_mask(output_path, levels, enhancing_label, True)
    expected = nibabel.load(mask_path).get_fdata()
    np.testing.assert_array_equal(nibabel.load(output_path).get_fdata(), expected)


@pytest.mark.parametrize(
    ("name", "dataset_json", "mask_labels", "expected"),
    [
        ("a", "", "auto", False),
        ("BRATS_001", "", "auto", True),
        ("BRATS_001", "", "brats", False),
        ("a", "", "decathlon", True),
        ("a", '{"labels": {"0": "background", "1": "edema"}}', "auto", True),
        ("BRATS_001", '{"labels": {"oedema": 2}}', "auto", False),
        ("a", "[not JSON", "auto", False),
    ],
)
def test_decathlon_detection_uses_setting_then_json_then_name(
    tmp_path, name, dataset_json, mask_labels, expected
):
    mask_path = write_case(tmp_path, name, 0) / f"{name}_seg.nii.gz"
    rewrite_volume(mask_path, lambda labels: (labels > 0).astype(float))
    (tmp_path / "dataset.json").write_text(dataset_json)
    (sample,) = read_samples(tmp_path, settings={"data.mask_labels": mask_labels})
    case = Case.from_row(sample)
    assert case.has_decathlon_labels == expected
    write_split_file(tmp_path / "split.csv", [replace(sample, split="train")])
    if expected:
        assert read_cases(tmp_path / "split.csv") == [case]


def test_read_grid_uses_qform_if_sform_is_zero(tmp_path):
    for path in write_case(tmp_path, "a", 0).iterdir():
        image = nibabel.load(path)
        image.header.set_qform(image.affine, code=1)
        image.header.set_sform(np.zeros((4, 4)), code=1)
        nibabel.Nifti1Image(image.get_fdata(), None, image.header).to_filename(path)
    assert read_grid(read_cases(tmp_path)[0]).spacing.tolist() == [3, 3, 3]
