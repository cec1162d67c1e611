"""DICOM images that are not scans, and scans with burnt-in text."""

import numpy as np
import pytest
from pydicom import uid
from scan_files import encode_dicom, write_file
from support import read_csv, run_quick_search

import bubblenet
from bubblenet.data.formats import read_header, read_scans
from bubblenet.data.imaging.images import LABEL_MAP, LOCALISER, SCREEN_SAVE, NotAnImageError

SECONDARY_CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
LABELS = np.pad(np.kron([[1, 2], [4, 0]], np.ones((8, 8))), 8).astype(np.uint16)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "Modality": "CT"}, LOCALISER),
        ({"SeriesDescription": "AAHead_Scout_MPR"}, LOCALISER),
        ({"SeriesDescription": "3-Plane Loc"}, LOCALISER),
        ({"SeriesDescription": "SURVEY"}, LOCALISER),
        ({"SeriesDescription": "Topogram 0.6 T20f", "Modality": "CT"}, LOCALISER),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], **SECONDARY_CAPTURE}, SCREEN_SAVE),
        ({"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]}, SCREEN_SAVE),
        ({"SeriesDescription": "Dose Report", **SECONDARY_CAPTURE}, SCREEN_SAVE),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.66.7"}, LABEL_MAP),
        ({"Modality": "SEG", **SECONDARY_CAPTURE}, LABEL_MAP),
        ({"SeriesDescription": "Tumour segmentation"}, LABEL_MAP),
    ],
)
def test_read_header_reports_non_scan_reason(tmp_path, attributes, reason):
    with pytest.raises(NotAnImageError, match=reason):
        read_header(write_file(tmp_path / "IM1", encode_dicom(**attributes)))


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "Modality": "CR",
            "ConversionType": "WSD",
            "SeriesDescription": "view: PA",
            **SECONDARY_CAPTURE,
        },
        {"Modality": "US", "BurnedInAnnotation": "YES", **SECONDARY_CAPTURE},
        {"Modality": "DX", "SeriesDescription": "Skeletal survey scout"},
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED"], "SeriesDescription": "Block loco"},
        {"ImageType": ["ORIGINAL", "PRIMARY"], "SeriesDescription": "T1 for segmentation"},
        {"ProtocolName": "Brain with scout"},
    ],
)
def test_read_scans_accepts_diagnostic_images(tmp_path, attributes):
    (scan,) = read_scans(write_file(tmp_path / "IM1", encode_dicom(**attributes)))
    assert not scan.non_scan_reason


@pytest.mark.parametrize(
    ("pixels", "reason"),
    [
        (LABELS, LABEL_MAP),
        (np.uint8(255) * (LABELS > 0), LABEL_MAP),
        (np.random.default_rng(0).poisson(0.5, (32, 32)).astype(np.uint16), ""),
        (0 * LABELS, ""),
    ],
)
def test_read_scans_detects_label_map_from_pixels(tmp_path, pixels, reason):
    (scan,) = read_scans(write_file(tmp_path / "IM1", encode_dicom(pixels)))
    assert scan.non_scan_reason == reason


def write_series(directory, seed, **attributes):
    rng = np.random.default_rng(seed)
    for index in range(24):
        pixels = rng.integers(0, 900, (32, 32)).astype(np.uint16)
        pixels[8:20, 8:20] += 900 * (index % 2)
        content = encode_dicom(pixels, PatientID=f"P{seed}-{index}", **attributes)
        write_file(directory / "ab"[index % 2] / f"{index}.dcm", content)
    return directory


def test_run_evaluate_and_predict_exclude_non_scans(tmp_path):
    expected = {"scout.dcm": LOCALISER, "save.dcm": SCREEN_SAVE}
    expected |= {f"derived{index}.dcm": LABEL_MAP for index in range(4)}
    for seed, name in enumerate(("train", "cohort")):
        directory = write_series(tmp_path / name, seed) / "a"
        write_file(directory / "scout.dcm", encode_dicom(SeriesDescription="localizer"))
        write_file(
            directory / "save.dcm", encode_dicom(ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
        )
        for index in range(4):
            write_file(
                directory / f"derived{index}.dcm", encode_dicom(np.rot90(LABELS, index).copy())
            )
    result = run_quick_search(
        tmp_path / "run", tmp_path / "train", {"stages.sizes": [16]}, trials=1
    )
    options = {"settings": {"report.figures": False}, "quiet": True}
    bubblenet.evaluate(result.model, tmp_path / "cohort", out=tmp_path / "external", **options)
    for table in (tmp_path / "run/split.csv", tmp_path / "external/cohort.csv"):
        rows = [row for row in read_csv(table) if row["split"] == "excluded"]
        assert {row["path"].rpartition("/")[2]: row["reason"] for row in rows} == expected
    unreadable = bubblenet.load(result.model).predict(tmp_path / "cohort").unreadable
    assert {path.name: reason for path, reason in unreadable.items()} == expected


@pytest.mark.parametrize(
    ("attributes", "has_thumbnails"),
    [({"BurnedInAnnotation": "YES"}, False), ({"Modality": "US"}, False), ({}, True)],
)
def test_reports_omit_images_with_burnt_in_text(tmp_path, attributes, has_thumbnails):
    data = write_series(tmp_path / "data", 0, **attributes)
    write_file(data / "a/copy.dcm", (data / "a/0.dcm").read_bytes())
    result = run_quick_search(tmp_path / "run", data, {"stages.sizes": [16]}, trials=1)
    for page in ("audit.html", "report.html"):
        assert ("image/jpeg" in (result.folder / page).read_text()) == has_thumbnails
    assert any(result.folder.rglob("*.jpg")) == has_thumbnails
