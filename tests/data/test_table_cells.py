"""Tests for numbers, missing values, split columns and repeated rows in tables."""

import pytest
from scan_files import encode_nifti, encode_workbook, write_file
from support import write_csv

from bubblenet import InputError
from bubblenet.config.layers import load_settings
from bubblenet.config.validation import validate_config
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.experiment.inputs import read_data


def write_columns(root, **columns):
    """Write a table with `columns`, default path and label columns, and the files it lists."""
    row_count = len(next(iter(columns.values())))
    defaults = {"path": [f"{index:02}.png" for index in range(row_count)], "label": "a" * row_count}
    columns = defaults | columns
    for name in columns["path"]:
        write_file(root / name, encode_nifti() if name.endswith(".gz") else b"")
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return write_csv(root / "labels.csv", rows)


def read_samples(path, **data_settings):
    overrides = {f"data.{key}": value for key, value in data_settings.items()}
    config = validate_config(load_settings(None, {"data.path": path, **overrides}))
    return read_data(config).samples


def test_read_table_unifies_integer_spellings(tmp_path):
    cells = ["17", "17.0", "17.00", "17,0", "007", "7.0", "1e+05", "100000", "1.1", "1.10"]
    expected = ["17", "17", "17", "17", "007", "7.0", "100000", "100000", "1.1", "1.10"]
    samples = read_samples(write_columns(tmp_path, patient=cells, label=cells))
    assert [sample.group for sample in samples] == expected
    assert [sample.label for sample in samples] == expected


@pytest.mark.parametrize(
    "marker", ["NA", "nan", "NaN", "#N/A", "n/a", "<NA>", "NULL", "#REF!", "?"]
)
@pytest.mark.parametrize("column", ["patient", "label"])
def test_read_table_rejects_missing_value_unless_literal(tmp_path, column, marker):
    table = write_columns(tmp_path, **{column: ["x", marker, "y"]})
    with pytest.raises(InputError, match=f"no {column} in row 3 .*data.literal_values"):
        read_samples(table)
    sample = read_samples(table, literal_values=marker)[1]
    assert marker == (sample.label if column == "label" else sample.group)


def test_read_table_rejects_missing_value_in_secondary_patient_column(tmp_path):
    with pytest.raises(InputError, match=r"no patient in row 3 \('#N/A'\)"):
        read_samples(write_columns(tmp_path, case_id="123", mrn=["5", "#N/A", "6"]))


def test_read_table_accepts_minus_label_with_plus_label(tmp_path):
    samples = read_samples(write_columns(tmp_path, label="+-"))
    assert [sample.label for sample in samples] == ["+", "-"]


def test_read_directory_tree_rejects_nan_class_unless_literal(tmp_path):
    for label in ("a", "nan"):
        write_file(tmp_path / label / "1.png", b"")
    with pytest.raises(InputError, match="class directory 'nan'"):
        read_samples(tmp_path)
    assert len(read_samples(tmp_path, literal_values=["nan"])) == 2


@pytest.mark.parametrize("heading", ["partition", "Set", "fold", "used for"])
@pytest.mark.parametrize("cell", ["", "holdout", "tset", "NA", "3"])
def test_split_column_reports_row_of_invalid_cell(tmp_path, heading, cell):
    table = write_columns(tmp_path, **{heading: ["train", "test", cell, "Train"]})
    with pytest.raises(InputError, match=rf"unknown split in row 4 \('{cell}'\)"):
        read_samples(table)


@pytest.mark.parametrize("cells", [["test", "", "", ""], ["dev", "dev", "dev", "hold-out"]])
def test_split_column_rejects_mostly_invalid_cells(tmp_path, cells):
    with pytest.raises(InputError, match="unknown split"):
        read_samples(write_columns(tmp_path, subset=cells))


def test_split_column_prefers_non_empty_column(tmp_path):
    samples = read_samples(write_columns(tmp_path, split=["", ""], partition=["train", "test"]))
    assert [sample.split for sample in samples] == ["train", "test"]


def test_split_column_ignores_note_and_quality_columns(tmp_path):
    table = write_columns(tmp_path, note=["test"] + [""] * 29, quality=["valid", "blurred"] * 15)
    assert {sample.split for sample in read_samples(table)} == {None}


def test_read_table_rejects_unknown_sheet_among_split_sheets(tmp_path):
    sheets = {}
    for name in ("train", "test", "holdout"):
        image = write_file(tmp_path / f"{name}.png", b"")
        sheets[name] = [["path", "label"], [image.name, "a"]]
    with pytest.raises(InputError, match="unknown split in row 2 of 'holdout'"):
        read_samples(write_file(tmp_path / "t.xlsx", encode_workbook(sheets)))


@pytest.mark.parametrize("split", ["train", "test"])
def test_read_manifest_merges_repeated_rows(tmp_path, split):
    table = write_columns(
        tmp_path,
        path=["1.png", "./1.png", "2.png", "2.png", "3.png", "3.png"],
        label="aAabbb",
        patient="PPQQRS",
        split=[split] * 6,
        x_min="123456",
    )
    assert [(sample.path.name, sample.split, sample.group) for sample in read_samples(table)] == [
        ("1.png", split, "P"),
        ("2.png", "excluded", "Q"),
        ("3.png", split, "R"),
    ]


def test_read_manifest_merges_overlapping_slice_ranges(tmp_path):
    table = write_columns(tmp_path, path=["v.nii.gz"] * 2, slice=["0-2", "1-3"])
    assert [sample.slice for sample in read_manifest(table).samples] == [0, 1, 2, 3]


def test_slice_step_subsamples_each_volume(tmp_path):
    names = ["1.png", "u.nii.gz", "v.nii.gz", "w.nii.gz"]
    table = write_columns(tmp_path, path=names, slice=["", "", "2-3", "0"])
    assert [sample.slice for sample in read_samples(table, slice_step=2)] == [None, 1, 3, 3, 0]


def test_slice_step_is_rejected_without_volumes(tmp_path):
    with pytest.raises(InputError, match="slice_step is 2, but the data contains no multi-slice"):
        read_samples(write_columns(tmp_path, label="ab"), slice_step=2)
