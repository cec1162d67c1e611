"""Tests for reading CSV files, workbooks and directory trees into a manifest."""

import datetime
import subprocess
import sys

import pytest
from scan_files import encode_nifti, encode_workbook, write_file

from bubblenet import InputError
from bubblenet.data.readers.manifest_reader import read_manifest

IMAGE_NAMES = ("im/a.png", "im/b.png", "im/c é.png")
VALID_CSV = "path,label,patient\nim/a.png,glioma,007\nim/b.png,None,7\nim/c é.png,glioma,8\n"
HEADER = ["path", "label", "patient"]
ROWS = [["im/a.png", "glioma", "007"], ["im/b.png", "None", 7], ["im/c é.png", "glioma", 8.0]]

IMPORT_CHECK_SCRIPT = """
import sys
from pathlib import Path

from bubblenet.data.imaging.scans import read_scan
from bubblenet.data.readers.manifest_reader import read_manifest

read_scan(read_manifest(Path(sys.argv[1])).samples[0].source)
print({"pydicom", "nibabel", "h5py", "python_calamine", "scipy"} & set(sys.modules))
"""


def create_empty_files(root, *names):
    for name in names:
        write_file(root / name, b"")
    return root


def read_tree_samples(root, *names):
    return read_manifest(create_empty_files(root, *names)).samples


def read_csv_samples(root, content):
    create_empty_files(root, *IMAGE_NAMES)
    table = write_file(root / "t.csv", content if isinstance(content, bytes) else content.encode())
    return read_manifest(table).samples


def read_workbook_samples(root, sheets, edit=lambda workbook: None, name="t.xlsx"):
    create_empty_files(root, *IMAGE_NAMES)
    return read_manifest(write_file(root / name, encode_workbook(sheets, edit))).samples


def test_read_table_preserves_cell_text(tmp_path):
    samples = read_csv_samples(tmp_path, VALID_CSV)
    assert [(sample.path, sample.label, sample.group) for sample in samples] == [
        (tmp_path / "im/a.png", "glioma", "007"),
        (tmp_path / "im/b.png", "None", "7"),
        (tmp_path / "im/c é.png", "glioma", "8"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace("é", "e\u0301"),
        VALID_CSV.replace(",", ";"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        VALID_CSV.replace("/", "\\"),
        VALID_CSV.replace("\n", "\n,,\n\n"),
        "My scans,,\n\n" + VALID_CSV,
        VALID_CSV.replace("path,label,patient", "Path, Label ,Patient ID"),
        VALID_CSV.replace("\n", ",\n"),
        "\n".join([VALID_CSV.splitlines()[0], *reversed(VALID_CSV.splitlines()[1:])]),
    ],
)
def test_read_table_accepts_csv_dialects(tmp_path, text):
    assert read_csv_samples(tmp_path, text) == read_csv_samples(tmp_path, VALID_CSV)


def test_read_table_unifies_label_spellings(tmp_path):
    samples = read_csv_samples(tmp_path, VALID_CSV.replace("None", "Glioma "))
    assert {sample.label for sample in samples} == {"glioma"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.replace("b.png", "missing.png"), r"no such file in row 3 \(im/missing.png\)"),
        (VALID_CSV.replace("None", ""), "no label in row 3"),
        (VALID_CSV.replace(",7", ","), "no patient in row 3"),
        (VALID_CSV.replace("None", "low, grade"), "row 3 has more cells"),
        (VALID_CSV.replace("patient", "pateint"), "has 'pateint'"),
        (VALID_CSV.replace("patient", "split"), r"unknown split in row 2 \('007'\)"),
        (VALID_CSV.replace("patient", "Label"), "more than one 'label'"),
        (VALID_CSV.replace("label", "kind"), "columns path and label"),
        (VALID_CSV.replace("007", '"007'), "row 2 has a quote that is not closed"),
        (VALID_CSV.encode("cp1252"), "CSV UTF-8"),
        ("path,label\n", "no rows"),
        ("", "it is empty"),
    ],
)
def test_read_table_rejects_invalid_csv(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_csv_samples(tmp_path, content)


def test_read_table_detects_split_column_with_other_heading(tmp_path):
    samples = read_csv_samples(tmp_path, "path,label,set\nim/a.png,x,Train\nim/b.png,y,testing\n")
    assert [sample.split for sample in samples] == ["train", "test"]


@pytest.mark.parametrize("label", ["Unknown", "None", "no", "0", "<script>", "=1+1"])
def test_read_table_accepts_arbitrary_label_text(tmp_path, label):
    assert read_csv_samples(tmp_path, VALID_CSV.replace("None", label))[1].label == label


def test_read_table_keeps_extra_columns_with_unified_spelling(tmp_path):
    lines = [
        "path,label, Site ,group,PatientSex,",
        "im/a.png,x,St Mary,1,F,",
        "im/b.png,y,ST  mary,,M,",
        "im/c é.png,y,St Mary,,M,",
    ]
    samples = read_csv_samples(tmp_path, "\n".join(lines))
    assert [sample.extras for sample in samples[:2]] == [
        (("Site", "St Mary"), ("group (column 4)", "1"), ("PatientSex", "F")),
        (("Site", "St Mary"), ("group (column 4)", ""), ("PatientSex", "M")),
    ]


def test_read_table_selects_slices_and_excludes_mask_volumes(tmp_path):
    for name in ("u.nii.gz", "v.nii.gz", "v_seg.nii.gz"):
        write_file(tmp_path / name, encode_nifti())
    lines = ["v.nii.gz,a,1-2", "v.nii.gz,b,0.0", "u.nii.gz,a,", "v_seg.nii.gz,a,", "im/a.png,a,70"]
    *scans, mask = read_csv_samples(tmp_path, "\n".join(["path,label,slice", *lines]))
    assert [(sample.path.name[0], sample.slice, sample.label) for sample in scans] == [
        ("a", None, "a"),
        *(("u", index, "a") for index in range(4)),
        ("v", 0, "b"),
        ("v", 1, "a"),
        ("v", 2, "a"),
    ]
    assert mask.reason == "identified as a mask"


@pytest.mark.parametrize("text", ["4", "-1", "mid", "2-1", "0-999999999"])
def test_read_table_rejects_invalid_slice(tmp_path, text):
    write_file(tmp_path / "v.nii", encode_nifti())
    with pytest.raises(InputError, match=rf"invalid slice in row 2 \('{text}', expected 0 to 3\)"):
        read_csv_samples(tmp_path, f"path,label,slice\nv.nii,a,{text}")


@pytest.mark.parametrize(("group", "origin"), [("no-patient-1", None), ("P1", "table")])
def test_read_table_accepts_split_file(tmp_path, group, origin):
    create_empty_files(tmp_path, "a.png")
    (tmp_path / "split.csv").write_text(
        "path,label,group,split,reason,slice,fold,site,subject\n"
        f"a.png,x,{group},train,,,2,'=A,s\n"
        f"a.png,x,{group},val,,,1,B,s\n"
        "missing.nii,y,,excluded,blank,3,,B,s\n"
    )
    manifest = read_manifest(tmp_path / "split.csv")
    assert manifest.patients_from == origin
    assert [
        (sample.group, sample.split, sample.slice, sample.fold, dict(sample.extras))
        for sample in manifest.samples
    ] == [
        (group, "train", None, None, {"site": "=A", "subject": "s"}),
        (group, "val", None, None, {"site": "B", "subject": "s"}),
        ("", "excluded", 3, None, {"site": "B", "subject": "s"}),
    ]


def test_read_directory_tree_accepts_mixed_formats(tmp_path):
    samples = read_tree_samples(tmp_path, "a/1.png", "b/1.png", "c/1.dcm", "c/notes.txt")
    assert [sample.label for sample in samples] == ["a", "b", "c"]


def test_read_directory_tree_skips_system_files_and_excludes_masks(tmp_path):
    system_files = [
        "a/._1.jpg",
        "a/Thumbs.db",
        "a/.DS_Store",
        ".ipynb_checkpoints/x.png",
        "__MACOSX/a/1.jpg",
    ]
    images = ["a/1.JPG", "a/1_mask.png", "a/masks/2.png", "脑/deep/2.jpeg"]
    create_empty_files(tmp_path, *images, *system_files)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    samples = read_manifest(tmp_path).samples
    assert [(sample.path.name, sample.label) for sample in samples if sample.split is None] == [
        ("1.JPG", "a"),
        ("2.jpeg", "脑"),
    ]
    assert [sample.reason for sample in samples if sample.split] == ["identified as a mask"] * 2


def test_read_directory_tree_uses_split_directories_above_classes(tmp_path):
    samples = read_tree_samples(
        tmp_path, "Training/a/1.png", "Training/b/1.png", "TEST/a/1.png", "valid/b/1.png"
    )
    assert sorted((sample.split, sample.label) for sample in samples) == [
        ("test", "a"),
        ("train", "a"),
        ("train", "b"),
        ("val", "b"),
    ]


@pytest.fixture
def class_split_tree(tmp_path):
    """A directory with the layout class/split/patient/image."""
    names = [f"{label}/{split}/P{label}/1.png" for label in "12" for split in ("test", "train")]
    return create_empty_files(tmp_path, *names)


def test_read_directory_tree_uses_split_directories_below_classes(class_split_tree):
    samples = read_manifest(class_split_tree).samples
    assert [(sample.label, sample.split, sample.group) for sample in samples] == [
        (label, split, f"P{label}") for label in "12" for split in ("test", "train")
    ]


def test_read_directory_tree_rejects_image_outside_split_directories(class_split_tree):
    with pytest.raises(InputError, match="these images are outside them"):
        read_tree_samples(class_split_tree, "1/holdout/1.png")


def test_read_directory_tree_treats_distinct_subdirectories_as_patients(tmp_path):
    names = [f"{label}/{label}{index}/1.png" for label in "ab" for index in range(5)]
    assert len({sample.group for sample in read_tree_samples(tmp_path, *names)}) == 10


def test_read_directory_tree_does_not_treat_shared_subdirectories_as_patients(tmp_path):
    names = [f"{label}/{view}/1.png" for label in "ab" for view in "ABCDE"]
    assert {sample.group for sample in read_tree_samples(tmp_path, *names)} == {""}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "contains no JPEG"),
        (["1.png"], "no class directories"),
        (["a/1.png", "a/2.png"], "only the class directory a, with 2 images"),
        (["1.png", "~$t.xlsx", "t.xlsx"], "/t.xlsx lists the images"),
        (["images/a/1.png", "masks/1.png", "labels.csv"], "labels.csv lists the images"),
        (["train/a/1.png", "b/1.png"], "and other image directories"),
    ],
)
def test_read_directory_tree_rejects_invalid_layout(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read_tree_samples(tmp_path, *names)


def test_read_directory_tree_finds_two_classes_in_br35h_layout(tmp_path):
    samples = read_tree_samples(
        tmp_path, "yes/1.jpg", "no/1.jpg", "pred/1.jpg", "Br35H-Mask-RCNN/TRAIN/1.jpg"
    )
    assert [sample.label for sample in samples if sample.split is None] == ["no", "yes"]
    assert "'pred' is treated as unlabelled" in samples[2].reason


def test_read_directory_tree_allows_unlabelled_directory_at_split_level(tmp_path):
    samples = read_tree_samples(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "pred/1.jpg")
    assert [sample.split for sample in samples] == ["excluded", "train", "train"]


@pytest.mark.parametrize(
    "sheets",
    [
        {"scans": [HEADER, *ROWS]},
        {"scans": [[], ["My scans"], *([None, *row] for row in [HEADER, [], *ROWS])]},
        {"notes": [["Read me"]], "empty": [], "scans": [HEADER, *ROWS]},
        {"first": [HEADER, ROWS[0]], "second": [row[::-1] for row in [HEADER, *ROWS[1:]]]},
    ],
)
def test_read_workbook_matches_equivalent_csv(tmp_path, sheets):
    assert read_workbook_samples(tmp_path, sheets) == read_csv_samples(tmp_path, VALID_CSV)


def test_read_workbook_converts_merged_cells_dates_and_numbers(tmp_path):
    rows = [
        ["path", "label", "patient", "scan_date"],
        ["im/a.png", 0, 12345678901, datetime.datetime(2020, 3, 4)],
        ["im/b.png", True, None, 0.1 + 0.2],
    ]
    samples = read_workbook_samples(
        tmp_path, {"scans": rows}, lambda workbook: workbook["scans"].merge_cells("C2:C3")
    )
    assert [(sample.label, sample.group, sample.extras[0][1]) for sample in samples] == [
        ("0", "12345678901", "2020-03-04"),
        ("TRUE", "12345678901", "0.3"),
    ]


def test_read_workbook_uses_sheet_names_as_splits_and_skips_hidden_sheets(tmp_path):
    def hide_old_sheet(workbook):
        workbook["old"].sheet_state = "hidden"

    sheets = {"Train": [HEADER, *ROWS[:2]], "Test": [HEADER, ROWS[2]], "old": [HEADER, *ROWS]}
    samples = read_workbook_samples(tmp_path, sheets, hide_old_sheet)
    assert [sample.split for sample in samples] == ["train", "train", "test"]


@pytest.mark.parametrize(
    ("sheets", "name", "message"),
    [
        ({"a": [HEADER, *ROWS], "b": [HEADER, ROWS[0]]}, "t.xlsx", "'a' and 'b' both list"),
        ({"a": [HEADER, ROWS[0]], "b": [[], HEADER, ["im/b.png"]]}, "t.xlsx", "row 3 of 'b'"),
        ({"a": [["file", "kind"]]}, "t.xlsx", "begins with 'file, kind'"),
        ({"a": [HEADER, *ROWS]}, "~$t.xlsx", "lock file. Specify t.xlsx"),
    ],
)
def test_read_workbook_rejects_invalid_workbook(tmp_path, sheets, name, message):
    with pytest.raises(InputError, match=message):
        read_workbook_samples(tmp_path, sheets, name=name)


@pytest.mark.parametrize("rows", [[], [HEADER]])
def test_read_workbook_rejects_sheet_above_cell_limit(tmp_path, rows):
    with pytest.raises(InputError, match="limit of 20,000,000 cells"):
        read_workbook_samples(
            tmp_path, {"a": rows}, lambda workbook: workbook["a"].cell(2**20, 2**14, "x")
        )


def test_read_manifest_imports_no_heavy_library_for_raster_images(phantom_table):
    command = [sys.executable, "-c", IMPORT_CHECK_SCRIPT, phantom_table]
    assert subprocess.check_output(command, text=True) == "set()\n"
