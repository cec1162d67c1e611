"""CT encoding, intensity windows, and contrast stretching of images with over 8 bits."""

import cv2
import imagecodecs
import nibabel
import numpy as np
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.pixels import pixel_array
from scan_files import RAMP, RAMP_12_BIT, encode_dicom, encode_image, encode_nifti, write_file

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.config.validation import validate_config
from bubblenet.data.formats import read_scans
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.errors import InputError

CT_ATTRIBUTES = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}
PADDINGS = [-1000, -1024, -1500, -2000, -2048, -3024, -8192, -32768, 32767, 0]


def create_disc(radius):
    rows, columns = np.mgrid[-1:1:96j, -1:1:96j]
    return np.hypot(columns, rows) < radius


def create_head_ct(padding=-2000, finding=0):
    noise = np.random.default_rng(0).normal(0, 4, (96, 96))
    regions = [create_disc(radius) for radius in (0.1, 0.6, 0.7, 0.98)]
    tissues = [30 + finding + noise, 30 + noise, 1400 + 40 * noise, noise - 1000]
    return np.select(regions, tissues, padding).round().astype(np.int16)


def create_mri(seed=0):
    rng = np.random.default_rng(seed)
    texture = cv2.GaussianBlur(rng.normal(size=(96, 96)), (0, 0), 3)
    return np.where(
        create_disc(0.7), 700 + 100 * texture / texture.std(), rng.rayleigh(8, (96, 96))
    )


def encode_slice_as_nifti(plane):
    return encode_nifti(np.ascontiguousarray(plane[::-1, ::-1].T)[..., None])


def measure_contrast(foreground, background):
    """Return the largest difference, over channels, between the means of two sets of pixels."""
    return np.abs(foreground.mean(0) - background.mean(0)).max()


@pytest.fixture
def image_decoder(tmp_path):
    def decode_content(content, **settings):
        decoding = Decoding.from_settings(Preprocess(**settings))
        return read_scans(write_file(tmp_path / "scan", content), decoding)[0].pixels

    return decode_content


@pytest.mark.parametrize("padding", PADDINGS)
def test_ct_encoding_preserves_10_hu_finding_with_any_padding(image_decoder, padding):
    pixels = image_decoder(encode_slice_as_nifti(create_head_ct(padding, finding=10)))
    brain = create_disc(0.6) & ~create_disc(0.1)
    assert measure_contrast(pixels[create_disc(0.1)], pixels[brain]) > 18
    assert padding == 0 or not pixels[0, 0].any()


@pytest.mark.parametrize(
    ("first_hu", "second_hu"), [(-950, -850), (-850, -650), (-100, -40), (120, 170), (700, 1000)]
)
def test_ct_encoding_preserves_contrast_in_lung_fat_and_bone(image_decoder, first_hu, second_hu):
    hu_values = create_head_ct()
    hu_values[48, 47:49] = first_hu, second_hu
    pixels = image_decoder(encode_slice_as_nifti(hu_values)).astype(int)
    assert np.abs(pixels[48, 47] - pixels[48, 48]).max() >= 18


@pytest.mark.parametrize("window", [{}, {"WindowCenter": 600, "WindowWidth": 3000}])
@pytest.mark.parametrize(
    "sop_attributes", [CT_ATTRIBUTES, {"SOPClassUID": uid.SecondaryCaptureImageStorage}]
)
def test_ct_encoding_is_independent_of_file_format(image_decoder, sop_attributes, window):
    hu_values = create_head_ct(-1024)
    stored_values = (hu_values + 1024).astype(np.uint16)
    scaled = nibabel.Nifti1Image(stored_values[::-1, ::-1].T[..., None], np.eye(4))
    scaled.header.set_slope_inter(1, -1024)
    expected = image_decoder(
        encode_dicom(
            stored_values, RescaleSlope=1, RescaleIntercept=-1024, **sop_attributes, **window
        )
    )
    for content in (
        encode_slice_as_nifti(create_head_ct(-3024)),
        encode_slice_as_nifti(np.where(hu_values == -1024, np.nan, hu_values).astype(np.float32)),
        scaled.to_bytes(),
        imagecodecs.tiff_encode(hu_values),
        encode_image((hu_values.astype(int) + 2**15).astype(np.uint16)),
    ):
        np.testing.assert_array_equal(image_decoder(content), expected)


@pytest.mark.parametrize("normal_axis", range(3))
@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (1, -1), (-1, -1)])
@pytest.mark.parametrize("order", [1, -1])
def test_ct_orientation_is_equal_for_dicom_and_nifti(image_decoder, normal_axis, signs, order):
    hu_values = create_head_ct()[:80]
    row_direction, column_direction = (
        np.delete(np.eye(3), normal_axis, 0)[::order] * np.c_[list(signs)]
    )
    cosines = [*row_direction.tolist(), *column_direction.tolist()]
    affine = np.eye(4)
    affine[:3, :3] = (
        np.c_[row_direction, column_direction, np.cross(row_direction, column_direction)]
        * np.c_[[-1, -1, 1]]
    )
    np.testing.assert_array_equal(
        image_decoder(encode_dicom(hu_values, ImageOrientationPatient=cosines, **CT_ATTRIBUTES)),
        image_decoder(nibabel.Nifti1Image(hu_values.T[..., None], affine).to_bytes()),
    )


def test_ct_detection_uses_fat_and_muscle_peaks_without_air(image_decoder):
    path = get_testdata_file("CT_small.dcm", download=False)
    hu_values = (pixel_array(path) - 1024).clip(min=-200)
    content = encode_dicom(hu_values, RescaleSlope=1, RescaleIntercept=0, **CT_ATTRIBUTES)
    np.testing.assert_array_equal(
        image_decoder(encode_slice_as_nifti(hu_values)), image_decoder(content)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "transform",
    [
        lambda mri: mri,
        lambda mri: mri / 8,
        lambda mri: mri - 60,
        lambda mri: mri - mri.mean(),
        lambda mri: (mri - mri.mean()) / mri.std(),
        lambda mri: 3 * (mri - mri.T),
        lambda mri: (mri * 97 % 8192 - 4096) * create_disc(0.7),
        lambda mri: np.where(create_disc(0.98), mri, -1024),
        lambda mri: np.where(create_disc(0.98), mri, -2000),
        lambda mri: np.where(create_disc(0.98), 4 * mri, -1024),
        lambda mri: 100 * (mri - mri.mean()) / mri.std(),
    ],
)
def test_ct_detection_rejects_mri(image_decoder, transform, seed):
    image = transform(create_mri(seed)).astype(np.float32)
    assert image_decoder(encode_slice_as_nifti(image)).ndim == 2


def test_ct_detection_prefers_dicom_modality_to_histogram(image_decoder):
    assert image_decoder(encode_dicom(create_head_ct(), Modality="MR")).ndim == 2


def test_stretch_contrast_ignores_negative_padding(image_decoder):
    padded = np.where(create_disc(0.98), create_mri(), -32768).astype(np.int16)
    pixels = image_decoder(encode_slice_as_nifti(padded))
    assert pixels[create_disc(0.6)].std() > 15
    assert pixels[0, 0] == 0


def test_intensity_window_overrides_ct_detection_and_dicom_window(image_decoder):
    hu_values = np.array([[-1000, 0, 20, 80, 900]], np.int16)
    for content in (
        encode_slice_as_nifti(hu_values),
        encode_dicom(hu_values, WindowCenter=0, WindowWidth=9, **CT_ATTRIBUTES),
    ):
        assert image_decoder(content, intensity_window=[40, 80]).tolist() == [[0, 0, 64, 255, 255]]
        pixels = image_decoder(content, intensity_window=[[40, 80], [0, 2000]])
        assert pixels[0, -1].tolist() == [255, 242, 242]


def test_intensity_window_does_not_affect_8_bit_image(image_decoder):
    np.testing.assert_array_equal(
        image_decoder(encode_image(RAMP), intensity_window=[40, 80]), RAMP
    )


@pytest.mark.parametrize("window", [[40, 0], [40], "brain", [[0, 1]] * 4, [[40, -1]]])
def test_intensity_window_error_states_expected_format(window):
    with pytest.raises(InputError, match=r"intensity_window.*\[centre, width\]"):
        validate_config({"preprocess.intensity_window": window})


@pytest.mark.parametrize("radius", [0.02, 0.05, 0.08, 0.14])
@pytest.mark.parametrize("value", [3000, 20_000, 65_535])
def test_stretch_contrast_separates_bright_finding_from_tissue(image_decoder, radius, value):
    finding = create_disc(radius)
    pixels = image_decoder(encode_image(np.where(finding, value, create_mri()).astype(np.uint16)))
    tissue = pixels[create_disc(0.7) & ~finding]
    assert pixels[finding].min() > int(tissue.max()) + 60
    assert tissue.mean() > 50


def test_stretch_contrast_preserves_finding_despite_hot_pixel(image_decoder):
    image = np.where(create_disc(0.05), 4000, create_mri()).astype(np.uint16)
    expected = image_decoder(encode_image(image))
    image[2, 3] = 65_535
    expected[2, 3] = 255
    np.testing.assert_allclose(image_decoder(encode_image(image)).astype(int), expected, atol=3)


def test_stretch_contrast_ignores_dead_pixel(image_decoder):
    image = RAMP_12_BIT + 30_000
    image[0, 0] = 0
    np.testing.assert_array_equal(image_decoder(encode_image(image)), RAMP)


def test_stretch_contrast_does_not_amplify_background_of_small_anatomy(image_decoder):
    noise = np.random.default_rng(0).rayleigh(8, (96, 96))
    pixels = image_decoder(
        encode_image(np.where(create_disc(0.13), create_mri(), noise).astype(np.uint16))
    )
    assert pixels[~create_disc(0.13)].max() < 20
