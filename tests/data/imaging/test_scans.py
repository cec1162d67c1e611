from unittest.mock import Mock

import pytest
from scan_files import RAMP, encode_image, encode_nifti, write_file

from bubblenet.data.imaging import scans
from bubblenet.data.manifest import ImageSource


@pytest.fixture
def sources(tmp_path):
    volume_path = write_file(tmp_path / "volume.nii", encode_nifti())
    return [
        *(ImageSource(volume_path, index) for index in (3, 0, 9, None)),
        ImageSource(tmp_path / "missing.png"),
        ImageSource(write_file(tmp_path / "image.png", encode_image(RAMP))),
    ]


def test_map_scans_yields_results_and_errors_in_order(sources):
    results = scans.map_scans(lambda scan: f"{scan.format} {scan.pixels.min()}", sources, 2)
    assert list(map(str, results)) == [
        "NIfTI 6",
        "NIfTI 0",
        "slice must be between 0 and 3, got 9",
        "a volume of 4 slices, but no slice is specified",
        "no such file or directory",
        "PNG 0",
    ]


def test_map_scans_decodes_volume_once(sources, monkeypatch):
    read_scans = Mock(wraps=scans.read_scans)
    monkeypatch.setattr(scans, "read_scans", read_scans)
    list(scans.map_scans(lambda scan: scan, sources, 2))
    decoded_paths = [call.args[0] for call in read_scans.call_args_list]
    assert decoded_paths.count(sources[0].path) == 1
