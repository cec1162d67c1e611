import numpy as np
import pytest
import tifffile
from scan_files import RAMP, RAMP_12_BIT

from bubblenet.data.formats import read_header, read_scans, tiff
from bubblenet.data.imaging.images import UnreadableImageError

SLIDE = np.random.default_rng(0).integers(0, 256, (128, 192, 3), dtype=np.uint8)
TILED = {"tile": (16, 16)}
COLOUR = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])
REDUCED = {"subfiletype": 1}


@pytest.fixture
def tiff_decoder(tmp_path):
    def decode_pages(*pages):
        path = tmp_path / "slide.tif"
        with tifffile.TiffWriter(path) as file:
            for pixels, options in pages:
                file.write(pixels, metadata=None, **options)
        scans = read_scans(path)
        assert read_header(path).slice_count == len(scans)
        return [scan.pixels for scan in scans]

    return decode_pages


@pytest.mark.parametrize("layout", [{}, TILED, TILED | {"compression": "zlib"}])
@pytest.mark.parametrize("flag", [{}, REDUCED])
def test_read_scans_returns_base_level_of_pyramid(tiff_decoder, layout, flag):
    levels = [(SLIDE[::step, ::step], layout | flag) for step in (2, 4)]
    np.testing.assert_array_equal(tiff_decoder((SLIDE, layout), *levels), [SLIDE])


def test_read_scans_returns_base_level_of_subifd_pyramid(tiff_decoder):
    pages = (SLIDE, TILED | {"subifds": 1}), (SLIDE[::2, ::2], TILED | REDUCED)
    np.testing.assert_array_equal(tiff_decoder(*pages), [SLIDE])


def test_read_scans_skips_slide_label_and_thumbnail(tiff_decoder):
    pages = (SLIDE, TILED), (SLIDE[::8, ::8], {}), (SLIDE[::4, ::4], TILED), (SLIDE[:9, :40], {})
    np.testing.assert_array_equal(tiff_decoder(*pages), [SLIDE])


def test_read_scans_skips_thumbnails_between_slices(tiff_decoder):
    thumbnail = SLIDE[:20, :20], REDUCED
    actual = tiff_decoder(thumbnail, (SLIDE, {}), thumbnail, (SLIDE[::-1], {}))
    np.testing.assert_array_equal(actual, [SLIDE, SLIDE[::-1]])


def test_read_scans_selects_largest_level_within_pixel_limit(tiff_decoder, monkeypatch):
    monkeypatch.setattr(tiff, "MAX_PIXELS", 10_000)
    levels = [(SLIDE[::step, ::step], TILED | REDUCED) for step in (2, 4)]
    np.testing.assert_array_equal(tiff_decoder((SLIDE, TILED), *levels), [SLIDE[::2, ::2]])


def test_read_scans_rejects_smaller_page_with_different_content(tiff_decoder):
    with pytest.raises(UnreadableImageError, match="several pages"):
        tiff_decoder((SLIDE, {}), (SLIDE[64:, 96:], {}))


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (4080 - RAMP_12_BIT, {"photometric": "miniswhite"}, RAMP),
        (1 - RAMP / np.float32(255), {"photometric": "miniswhite"}, RAMP),
        (RAMP >> 1, {"bitspersample": 7}, RAMP),
        (
            np.dstack([RAMP_12_BIT, RAMP_12_BIT * 0]),
            {"photometric": "minisblack", "extrasamples": [2]},
            RAMP,
        ),
        (COLOUR, {"compression": "jpeg2000", "tile": (32, 32)}, COLOUR),
        (
            np.moveaxis(COLOUR, -1, 0) * np.uint16(16),
            {"photometric": "rgb", "planarconfig": "separate"},
            COLOUR,
        ),
    ],
)
def test_read_scans_decodes_uncommon_sample_layouts(tiff_decoder, samples, options, expected):
    np.testing.assert_allclose(tiff_decoder((samples, options))[0].astype(int), expected, atol=1)
