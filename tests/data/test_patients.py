"""Tests for patient IDs from DICOM headers, directories, volume names and patterns."""

import pytest
from scan_files import RAMP, encode_dicom, encode_image, encode_nifti, write_file

from bubblenet import InputError
from bubblenet.data.readers import header_cache
from bubblenet.data.readers.manifest_reader import read_manifest


def read_groups(source, pattern=None, cache_directory=None):
    """Return the origin of the patient IDs, and the group of each included sample."""
    manifest = read_manifest(source, pattern, cache_directory)
    groups = [sample.group for sample in manifest.samples if sample.split != "excluded"]
    return manifest.patients_from, groups


def write_dicom_files(root, *identities):
    """Write one file per (ID, name, study) tuple: the first in class a, the others in class b."""
    for index, (patient_id, name, study) in enumerate(identities):
        content = encode_dicom(
            PatientID=patient_id, PatientName=name, StudyInstanceUID=f"1.{study}"
        )
        write_file(root / ("b" if index else "a") / f"IM{index}", content)
    return root


def format_anonymous_ids(*numbers):
    return [f"anon-{number:04}" for number in numbers]


@pytest.mark.parametrize(
    ("identities", "expected_origin", "expected_groups"),
    [
        ([("9", "A", 1), ("5", "A", 2), ("9", "A", 3)], "headers", format_anonymous_ids(1, 2, 1)),
        ([("9", "A", 1), ("5", "B", 2), ("", "A", 3)], "headers", format_anonymous_ids(1, 2, 1)),
        ([("9", "", 1), ("5", "", 1), ("7", "", 1)], "headers", format_anonymous_ids(1, 2, 3)),
        ([("9", "", 1), ("5", "", 1), ("7", "", 2)], "headers", format_anonymous_ids(1, 1, 2)),
        (
            [("", "Doe^J", 1), ("", "Roe^J", 2), ("", "DOE^J", 3)],
            "headers",
            format_anonymous_ids(1, 2, 1),
        ),
        ([("X1", "A", 1), ("X1", "A", 2), ("X1", "A", 3)], None, ["", "", ""]),
        ([("", "", 1), ("", "", 1), ("", "", 2)], None, ["no-patient-study-0001"] * 2 + [""]),
        ([("9", "", 1), ("Anonymous", "", 2), ("N/A", "", 3)], "headers", ["anon-0001", "", ""]),
    ],
)
def test_read_manifest_groups_by_dicom_headers(
    tmp_path, identities, expected_origin, expected_groups
):
    root = write_dicom_files(tmp_path, *identities)
    assert read_groups(root) == (expected_origin, expected_groups)


@pytest.fixture
def cached_dicom_directory(tmp_path):
    """A directory of two DICOM files whose headers are cached in `tmp_path`."""
    root = write_dicom_files(
        tmp_path / "scans", ("Secret1", "Secret^A", 1), ("Secret2", "Secret^B", 2)
    )
    assert read_groups(root, cache_directory=tmp_path) == ("headers", format_anonymous_ids(1, 2))
    return root


def test_header_cache_stores_no_patient_ids_or_names(cached_dicom_directory, tmp_path):
    assert "secret" not in next(tmp_path.glob("*.json")).read_text().lower()


def test_header_cache_rereads_only_modified_files(cached_dicom_directory, tmp_path, monkeypatch):
    read_file_names = []
    read_header = header_cache.read_header

    def record_read(path):
        read_file_names.append(path.name)
        return read_header(path)

    monkeypatch.setattr(header_cache, "read_header", record_read)
    result = read_groups(cached_dicom_directory, cache_directory=tmp_path)
    assert result == ("headers", format_anonymous_ids(1, 2))
    assert read_file_names == []

    write_file(cached_dicom_directory / "b/IM1", encode_dicom())
    _, groups = read_groups(cached_dicom_directory, cache_directory=tmp_path)
    assert groups == ["anon-0001", ""]
    assert read_file_names == ["IM1"]


def test_read_manifest_links_directories_and_headers(tmp_path):
    for index in range(5):
        write_file(tmp_path / f"a/visit{index}/IM1", encode_dicom(PatientID=f"P{index // 2}"))
    write_file(tmp_path / "b/visit4/photo.png", encode_image(RAMP))
    for name in "uvwx":
        write_file(tmp_path / f"b/{name}/photo.png", encode_image(RAMP))
    _, groups = read_groups(tmp_path)
    assert groups == [*format_anonymous_ids(1, 1, 2, 2, 3), "u", "v", "anon-0003", "w", "x"]


def test_read_manifest_links_table_headers_and_pattern(tmp_path):
    write_dicom_files(tmp_path, ("1", "", 1), ("2", "", 2), ("1", "", 3))
    table = write_file(tmp_path / "t.csv", b"path,label,patient\na/IM0,x,P\nb/IM1,x,Q\nb/IM2,y,R")
    assert read_groups(table) == ("table", ["P", "Q", "P"])
    assert read_groups(table, "^[ab]") == ("table", ["P", "Q", "Q"])
    assert read_groups(tmp_path, r"IM(\d)") == ("pattern", ["0", "1", "0"])
    assert read_groups(tmp_path, "^[ab]") == ("pattern", ["a", "b", "b"])
    write_file(table, b"path,label\na/IM0,x\nb/IM1,x\nb/IM2,y")
    assert read_groups(table) == ("headers", format_anonymous_ids(1, 2, 1))


def test_read_manifest_groups_sequences_of_one_case(tmp_path):
    names = ["a/c1_t1", "a/c1_flair", "a/c1_seg", "a/sub-7_T1w", "b/c1_t1", "b/sub-7_run-2_T2w"]
    for name in names:
        write_file(tmp_path / f"{name}.nii.gz", encode_nifti())
    origin, groups = read_groups(tmp_path)
    assert origin == "volumes"
    assert groups[::4] == ["a/c1", "a/c1", "sub-7", "b/c1", "sub-7"]
    assert len(groups) == 20


@pytest.fixture
def patient_named_directory(tmp_path):
    """A directory of two classes whose file names contain patient IDs."""
    for name in ("a/P1_1.png", "a/P2_1.png", "b/p1_2.png", "b/mask.png"):
        write_file(tmp_path / name, b"")
    return tmp_path


@pytest.mark.parametrize("pattern", [r"(?i)p\d+", r"/(.\d)_(\d)", r"^a/(P\d)|^b/(p\d)"])
def test_patient_pattern_matches_patients_across_classes(patient_named_directory, pattern):
    assert read_groups(patient_named_directory, pattern) == ("pattern", ["P1", "P2", "P1"])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(P", "not a valid regular expression"),
        (r"P\d", "1 of 3 paths: b/p1_2.png"),
        ("z*", "3 of 3"),
    ],
)
def test_patient_pattern_is_rejected_if_invalid_or_unmatched(
    patient_named_directory, pattern, message
):
    with pytest.raises(InputError, match=message):
        read_manifest(patient_named_directory, pattern)
