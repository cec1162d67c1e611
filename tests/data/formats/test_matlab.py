import csv
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from scan_files import RAMP, RAMP_12_BIT, encode_image, encode_matlab, write_file

from bubblenet import InputError
from bubblenet.data.formats import read_header, read_scans
from bubblenet.data.imaging.images import ImageHeader, UnreadableImageError
from bubblenet.data.readers.manifest_reader import read_manifest

FIGSHARE_TABLE = os.environ.get("BUBBLENET_FIGSHARE")


@pytest.mark.parametrize("version", ["6", "7", "7.3"])
def test_figshare_reader_returns_image_mask_label_and_patient(tmp_path, version):
    path = write_file(tmp_path / "1.mat", encode_matlab(version))
    (scan,) = read_scans(path)
    np.testing.assert_array_equal(scan.pixels, RAMP)
    np.testing.assert_array_equal(scan.mask, RAMP_12_BIT > 2000)
    assert read_header(path) == ImageHeader(label="glioma", public_id="MR040240")


@pytest.mark.parametrize("directories", [("", ""), ("Public_1-766", "Public_767-1532/deeper")])
def test_read_manifest_accepts_any_figshare_directory_layout(tmp_path, directories):
    write_file(tmp_path / directories[0] / "1.mat", encode_matlab(label=1, patient="MR1"))
    write_file(tmp_path / directories[0] / "2.mat", encode_matlab("7", label=3, patient="MR1B"))
    write_file(tmp_path / directories[1] / "3.mat", encode_matlab(label=3, patient="100360"))
    write_file(tmp_path / directories[1] / "4.mat", encode_matlab()[:900])
    write_file(tmp_path / directories[1] / "5.mat", encode_matlab(name="results"))
    write_file(tmp_path / "cvind.mat", encode_matlab(name="cvind"))
    write_file(tmp_path / "README.txt", b"About")
    manifest = read_manifest(tmp_path)
    assert manifest.patients_from == "headers"
    assert [(row.label, row.group, row.reason.split(",")[0]) for row in manifest.samples] == [
        ("meningioma", "MR1", ""),
        ("pituitary", "MR1", ""),
        ("pituitary", "100360", ""),
        ("", "", "unreadable: corrupt"),
        ("", "", "a MATLAB file without Figshare's cjdata struct"),
    ]


def test_read_manifest_uses_directory_labels_for_mixed_formats(tmp_path):
    write_file(tmp_path / "yes/1.mat", encode_matlab())
    write_file(tmp_path / "no/1.png", encode_image(RAMP))
    rows = read_manifest(tmp_path).samples
    assert [(row.label, row.group) for row in rows] == [("no", ""), ("yes", "MR040240")]


def test_read_manifest_rejects_single_class(tmp_path):
    with pytest.raises(InputError, match="only the class glioma, with 1 files"):
        read_manifest(write_file(tmp_path / "1.mat", encode_matlab()).parent)


def test_read_manifest_rejects_high_fraction_of_corrupt_files(tmp_path):
    contents = [encode_matlab(label=1), encode_matlab(), encode_matlab()[:900], b""]
    for index, content in enumerate(contents):
        write_file(tmp_path / f"{index}.mat", content)
    with pytest.raises(InputError, match=r"2 of the 4 files .* 2\.mat \(corrupt"):
        read_manifest(tmp_path)


def test_read_scans_rejects_matrix_above_pixel_limit(tmp_path):
    path = write_file(tmp_path / "1.mat", encode_matlab())
    with h5py.File(path, "r+") as file:
        del file["cjdata/image"]
        file.create_dataset("cjdata/image", (60_000, 60_000), np.int16, chunks=(64, 64))
    with pytest.raises(UnreadableImageError, match="100,000,000 pixels"):
        read_scans(path)


@pytest.mark.skipif(FIGSHARE_TABLE is None, reason="BUBBLENET_FIGSHARE is not set")
def test_figshare_reader_matches_jpeg_copies_of_real_files():
    directory = Path(FIGSHARE_TABLE).parent
    with Path(FIGSHARE_TABLE).open(newline="") as file:
        rows_by_stem = {Path(row["path"]).stem: row for row in csv.DictReader(file)}
    rows = read_manifest(directory.parent / "figshare-mat").samples
    assert len(rows) == 24
    for row in rows:
        jpeg_row = rows_by_stem[row.path.stem]
        (scan,) = read_scans(row.path)
        assert (row.label, row.group) == (jpeg_row["label"], jpeg_row["patient"])
        image, mask = (
            read_scans(directory / jpeg_row[name])[0].pixels for name in ("path", "mask")
        )
        assert np.abs(scan.pixels - image.astype(int)).mean() < 2
        assert (scan.mask != (mask > 0)).sum() < 0.02 * scan.mask.sum()
