"""The temporary spool of decoded images."""

import tempfile

import numpy as np

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.cache.spool import ImageSpool
from bubblenet.data.imaging import scans
from bubblenet.data.imaging.preprocess import preprocess_image
from bubblenet.data.manifest import ImageSource


def test_image_spool_redecodes_only_scans_beyond_size_limit(phantom_table, tmp_path, monkeypatch):
    sources = [ImageSource(path) for path in sorted(phantom_table.parent.glob("ring/*.png"))[:3]]
    expected = [scans.read_scan(source).pixels for source in sources]
    settings = Preprocess(clahe=True)
    view = settings, 16
    decoded_paths = []
    original_read_scans = scans.read_scans

    def record_decoding(path, decoding):
        decoded_paths.append(path)
        return original_read_scans(path, decoding)

    with tempfile.TemporaryFile(dir=tmp_path) as file:
        spool = ImageSpool(file, [view], max_scan_bytes=2 * expected[0].nbytes)
        spool.decode_missing(sources, threads=1)
        monkeypatch.setattr(scans, "read_scans", record_decoding)
        spool.decode_missing(sources, threads=1)
        for source, scan, pixels in zip(sources, spool.read_scans(sources), expected, strict=True):
            np.testing.assert_array_equal(scan.pixels, pixels)
            np.testing.assert_array_equal(
                spool.read_views(source)[view], preprocess_image(pixels, settings, [16])[0]
            )
    assert decoded_paths == [sources[2].path]
