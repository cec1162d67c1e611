import os
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scan_files import RAMP, RAMP_12_BIT, encode_image, write_file

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.formats import read_scans
from bubblenet.data.imaging.images import UnreadableImageError
from bubblenet.data.imaging.preprocess import crop_to_outline, preprocess_image


@pytest.fixture
def image_decoder(tmp_path):
    return lambda content: read_scans(write_file(tmp_path / "脑 é.JPG", content))[0].pixels


@pytest.mark.parametrize(
    ("mode", "format_name"),
    [("L", "BMP"), ("LA", "PNG"), ("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "TIFF")],
)
def test_read_scans_returns_greyscale_for_any_pillow_mode(image_decoder, mode, format_name):
    pixels = image_decoder(encode_image(Image.fromarray(RAMP).convert(mode), format_name))
    np.testing.assert_allclose(pixels.astype(int), RAMP, atol=1)


@pytest.mark.parametrize(
    ("mode", "format_name"),
    [("RGB", "PNG"), ("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "TIFF"), ("RGB", "WEBP")],
)
def test_read_scans_returns_rgb_channel_order(image_decoder, mode, format_name):
    image = Image.new("RGB", (8, 8), (200, 50, 10)).convert(mode)
    np.testing.assert_allclose(
        image_decoder(encode_image(image, format_name))[0, 0], [200, 50, 10], atol=3
    )


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
def test_read_scans_preserves_precision_of_12_bit_colour(image_decoder, encode):
    colour = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])
    np.testing.assert_array_equal(image_decoder(encode(colour.astype(np.uint16) * 16)), colour)


@pytest.mark.parametrize(
    ("image", "format_name", "expected"),
    [
        (RAMP, "PNG", "PNG"),
        (RAMP_12_BIT, "PNG", "16-bit PNG"),
        (RAMP, "JPEG", "JPEG"),
        (RAMP, "WEBP", "WebP"),
        (RAMP.astype(np.float32), "TIFF", "float TIFF"),
    ],
)
def test_read_scans_detects_format_from_content(tmp_path, image, format_name, expected):
    (scan,) = read_scans(write_file(tmp_path / "a.jpg", encode_image(image, format_name)))
    assert scan.format == expected


def test_read_scans_rejects_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(UnreadableImageError, match="not a regular file"):
        read_scans(tmp_path / "a.png")


@pytest.mark.parametrize("image", [RAMP.astype(np.uint16) * 16, RAMP.astype(np.float32) / 255 - 3])
def test_read_scans_stretches_high_bit_depth_to_full_range(image_decoder, image):
    np.testing.assert_array_equal(image_decoder(encode_image(Image.fromarray(image), "TIFF")), RAMP)


def test_read_scans_clips_hot_pixel(image_decoder):
    image = RAMP.astype(np.uint16) * 16
    image[0, -1] = 65535
    np.testing.assert_array_equal(image_decoder(encode_image(Image.fromarray(image))), RAMP)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_scans_applies_exif_orientation(image_decoder, format_name, orientation):
    image = Image.fromarray(RAMP // 2 + np.arange(32, dtype=np.uint8)[:, None] * 3)
    image.getexif()[0x0112] = orientation
    pixels = image_decoder(encode_image(image, format_name, exif=image.getexif()))
    np.testing.assert_allclose(pixels.astype(int), ImageOps.exif_transpose(image), atol=4)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_read_scans_rejects_truncated_file(image_decoder, format_name, kept_fraction):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8)
    content = encode_image(Image.fromarray(noise), format_name)
    with pytest.raises(UnreadableImageError, match="corrupt"):
        image_decoder(content[: int(kept_fraction * len(content))])


def test_read_scans_rejects_png_above_pixel_limit(image_decoder):
    content = encode_image(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + content[24:29]
    with pytest.raises(UnreadableImageError, match="100,000,000 pixels"):
        image_decoder(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_read_scans_rejects_tiff_above_pixel_limit(image_decoder):
    content = encode_image(np.zeros((7, 7), np.uint8), "TIFF")
    content = content.replace(struct.pack("<II", 1, 7), struct.pack("<II", 1, 60_000))
    with pytest.raises(UnreadableImageError, match="100,000,000 pixels"):
        image_decoder(content)


def test_read_scans_uses_one_scale_for_tiff_pages(tmp_path):
    content = encode_image(
        RAMP_12_BIT, "TIFF", save_all=True, append_images=[Image.fromarray(RAMP_12_BIT // 4)]
    )
    scans = read_scans(write_file(tmp_path / "a.tif", content))
    assert [scan.pixels.max() for scan in scans] == [255, 64]


def test_read_scans_rejects_tiff_pages_of_different_sizes(image_decoder):
    with pytest.raises(UnreadableImageError, match="several pages"):
        image_decoder(
            encode_image(RAMP, "TIFF", save_all=True, append_images=[Image.new("L", (4, 4))])
        )


def test_crop_to_outline_ignores_small_artefact():
    image = np.zeros((200, 200), np.uint8)
    image[40:160, 60:150] = 120
    image[5:7, 5:7] = 255
    np.testing.assert_allclose(crop_to_outline(image).shape, (120, 90), atol=3)


def test_crop_to_outline_keeps_blank_image():
    assert crop_to_outline(np.zeros((50, 60), np.uint8)).shape == (50, 60)


def test_clahe_increases_variance_and_bilateral_filter_reduces_it():
    low_contrast_image = np.random.default_rng(0).normal(100, 4, (128, 128)).astype(np.uint8)

    def compute_deviation(**steps):
        settings = Preprocess(**{"crop": False, **steps})
        return preprocess_image(low_contrast_image, settings, [128])[0].std()

    assert compute_deviation(bilateral=True) < compute_deviation() / 2
    assert compute_deviation(clahe=True) > 2 * compute_deviation()


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([(), (3,)]), st.integers(1, 256))
def test_preprocess_image_returns_each_requested_size(height, width, channels, upper_bound):
    image = np.random.default_rng(0).integers(0, upper_bound, (height, width, *channels), np.uint8)
    small, large = preprocess_image(image, Preprocess(), [16, 48])
    channel_count = 3 if channels else 1
    assert small.shape == (16, 16, channel_count)
    assert large.shape == (48, 48, channel_count)
    assert large.dtype == np.uint8
