import itertools
import struct

import nibabel
import numpy as np
import pytest
from scan_files import encode_nifti, write_file

from bubblenet.data.formats import read_header, read_scans
from bubblenet.data.imaging.images import UnreadableImageError

VOLUME = np.random.default_rng(0).integers(0, 1000, (6, 5, 4)).astype(np.int16)


@pytest.fixture
def nifti_decoder(tmp_path):
    def decode_content(content):
        path = write_file(tmp_path / "v.nii.gz", content)
        stack = np.stack([scan.pixels for scan in read_scans(path)])
        assert read_header(path).slice_count == len(stack)
        return stack

    return decode_content


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1, 5, 1), (5, 1, 1)])
def test_read_scans_is_independent_of_axis_order(nifti_decoder, spacing):
    image = nibabel.Nifti1Image(VOLUME, np.diag([*spacing, 1]))
    expected = nifti_decoder(image.to_bytes())
    for order in itertools.permutations(range(3)):
        for directions in itertools.product([1, -1], repeat=3):
            reoriented = image.as_reoriented(np.column_stack([order, directions]))
            np.testing.assert_array_equal(nifti_decoder(reoriented.to_bytes()), expected)


@pytest.mark.parametrize(
    ("spacing", "shape"),
    [
        ((1, 1, 1.2), (4, 5, 6)),
        ((1.2, 1, 1), (4, 5, 6)),
        ((1, 5, 1), (5, 4, 6)),
        ((5, 1, 1), (6, 4, 5)),
    ],
)
def test_read_scans_maps_ras_corner_to_origin_of_last_slice(nifti_decoder, spacing, shape):
    volume = np.zeros((6, 5, 4), np.uint8)
    volume[-1, -1, -1] = 9
    stack = nifti_decoder(encode_nifti(volume, spacing))
    assert stack.shape == shape
    assert np.argwhere(stack).tolist() == [[shape[0] - 1, 0, 0]]


def test_read_scans_uses_one_scale_per_volume(nifti_decoder):
    volume = np.ones((6, 5, 4), np.float32) * [0, 1, 2, 3]
    volume[0, 0, 0] = np.nan
    assert nifti_decoder(encode_nifti(volume)).max((1, 2)).tolist() == [0, 85, 170, 255]


def test_read_scans_accepts_nifti_2_and_singleton_fourth_axis(nifti_decoder):
    expected = nifti_decoder(encode_nifti(VOLUME))
    for content in (
        encode_nifti(VOLUME[..., None]),
        encode_nifti(VOLUME, image_class=nibabel.Nifti2Image),
    ):
        np.testing.assert_array_equal(nifti_decoder(content), expected)


def test_read_scans_returns_one_slice_for_2d_image(nifti_decoder):
    assert nifti_decoder(encode_nifti(VOLUME[..., 0])).shape == (1, 5, 6)


def encode_with_declared_shape(*shape):
    content = encode_nifti(compress=False)
    return content[:42] + struct.pack("<3h", *shape) + content[48:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_nifti(np.stack([VOLUME] * 2, -1)), "4-D series of 2 volumes"),
        (encode_nifti(VOLUME.astype(np.complex64)), "complex"),
        (encode_with_declared_shape(30_000, 30_000, 4), "100,000,000 pixels"),
        (encode_with_declared_shape(2000, 2000, 2000), "1 GiB"),
        (encode_with_declared_shape(6, 5, 9), "corrupt"),
        (encode_nifti()[:-8] + bytes(8), "corrupt"),
    ],
    ids=range(6),
)
def test_read_scans_reports_why_nifti_is_unreadable(nifti_decoder, content, message):
    with pytest.raises(UnreadableImageError, match=message):
        nifti_decoder(content)


def encode_with_invalid_sform(value, qform_code):
    image = nibabel.Nifti1Image(VOLUME, None)
    image.header.set_qform(np.diag([-1.0, 5, 1, 1]), code=qform_code)
    image.header["sform_code"] = 2
    image.header["srow_x"] = value
    return image.to_bytes()


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_read_scans_uses_qform_if_sform_is_invalid(nifti_decoder, value):
    expected = nifti_decoder(encode_nifti(VOLUME, (-1, 5, 1)))
    np.testing.assert_array_equal(
        nifti_decoder(encode_with_invalid_sform(value, qform_code=1)), expected
    )


def test_read_scans_rejects_invalid_sform_without_qform(nifti_decoder):
    with pytest.raises(UnreadableImageError, match="no orientation"):
        nifti_decoder(encode_with_invalid_sform(0, qform_code=0))
