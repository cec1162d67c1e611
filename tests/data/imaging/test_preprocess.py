import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.imaging.preprocess import (
    compute_crop_region,
    crop_to_extreme_points,
    crop_to_outline,
    iterate_steps,
    preprocess_image,
)

SIDES = st.integers(1, 40)
IMAGES = arrays(np.uint8, st.tuples(SIDES, SIDES) | st.tuples(SIDES, SIDES, st.just(3)))
SETTINGS = st.builds(
    Preprocess,
    crop=st.sampled_from([True, False, "extreme_points"]),
    **dict.fromkeys(["sharpen", "complement", "equalise", "clahe", "bilateral"], st.booleans()),
)


def apply_step(step, image):
    [(_, output)] = iterate_steps(image, Preprocess(**{"crop": False, step: True}))
    return output


def convert_to_colour(image):
    return np.dstack([image, image // 2, image // 3])


def test_clahe_and_bilateral_filter_match_opencv_reference():
    image = np.random.default_rng(0).integers(60, 200, (64, 64), np.uint8)
    clahe = cv2.createCLAHE(clipLimit=2.0, tileGridSize=(8, 8))
    expected = cv2.bilateralFilter(clahe.apply(image), 5, 30, 3)
    np.testing.assert_array_equal(
        preprocess_image(image, Preprocess(clahe=True, bilateral=True), [64])[0][..., 0], expected
    )


def test_iterate_steps_uses_fixed_order():
    step_names = Preprocess.model_fields.keys() - {"version", "intensity_window"}
    settings = Preprocess(**dict.fromkeys(step_names, True) | {"crop": "extreme_points"})
    assert [name for name, _ in iterate_steps(np.zeros((9, 9), np.uint8), settings)] == [
        "crop to extreme points",
        "sharpening",
        "complement",
        "histogram equalisation",
        "CLAHE",
        "bilateral filter",
    ]


def create_two_component_image():
    image = np.zeros((200, 300), np.uint8)
    image[40:160, 30:130] = 150
    image[60:120, 200:260] = 150
    cv2.rectangle(image, (0, 0), (299, 199), 255)  # A one-pixel white border.
    cv2.putText(image, "R 12", (150, 185), cv2.FONT_HERSHEY_PLAIN, 1, 255)
    return image


@pytest.mark.parametrize("convert", [np.asarray, convert_to_colour])
def test_crop_to_extreme_points_keeps_largest_component(convert):
    cropped = crop_to_extreme_points(convert(create_two_component_image()))
    np.testing.assert_allclose(cropped.shape[:2], (120, 100), atol=3)


@pytest.mark.parametrize("convert", [np.asarray, convert_to_colour])
def test_crop_to_outline_keeps_all_large_components(convert):
    cropped = crop_to_outline(convert(create_two_component_image()))
    np.testing.assert_allclose(cropped.shape[:2], (120, 230), atol=3)


@pytest.mark.parametrize("crop", [crop_to_outline, crop_to_extreme_points])
@pytest.mark.parametrize("convert", [np.asarray, convert_to_colour])
@pytest.mark.parametrize("spot_intensity", [0, 255])
def test_crop_keeps_blank_image_with_small_artefact(crop, convert, spot_intensity):
    image = np.zeros((80, 90), np.uint8)
    image[30:40, 30:40] = spot_intensity
    np.testing.assert_array_equal(crop(convert(image)), convert(image))


def test_sharpening_overshoots_at_edges_and_saturates():
    image = np.array([[100, 100, 120, 120, 250, 250]] * 3, np.uint8)
    assert apply_step("sharpen", image)[1].tolist() == [100, 80, 140, 0, 255, 250]


@given(IMAGES)
def test_complement_inverts_intensities(image):
    assert (apply_step("complement", image).astype(int) + image == 255).all()


def test_histogram_equalisation_spaces_levels_uniformly():
    image = np.array([[100, 101, 102, 110]], np.uint8)
    assert apply_step("equalise", image).tolist() == [[0, 85, 170, 255]]


@pytest.mark.parametrize("step", ["equalise", "clahe"])
def test_contrast_steps_preserve_hue(step):
    grey = np.random.default_rng(0).integers(100, 130, (128, 128), np.uint8)
    output = apply_step(step, np.dstack([grey + 20, grey, grey])).astype(int)
    assert output[..., 1].std() > 1.5 * grey.std()
    assert np.median(output[..., 0] - output[..., 1]) == pytest.approx(20, abs=1)


@given(IMAGES, SETTINGS)
def test_preprocess_image_accepts_any_settings_without_mutating_input(image, settings):
    original = image.copy()
    small, large = preprocess_image(image, settings, [8, 48])
    channels = 3 if image.ndim == 3 else 1
    assert (small.shape, large.shape) == ((8, 8, channels), (48, 48, channels))
    assert all(output.dtype == np.uint8 for _, output in iterate_steps(image, settings))
    np.testing.assert_array_equal(image, original)


def create_organ_image(side=96, noise=0):
    image = np.random.default_rng(0).rayleigh(noise, (side, side)).astype(np.uint8)
    return cv2.circle(image, (side // 2, side // 2), side // 4, 90, cv2.FILLED)


@pytest.mark.parametrize(("side", "noise"), [(96, 0), (96, 3), (512, 3)])
@pytest.mark.parametrize("axes", [(2, 2), (7, 7), (5, 10)])
@pytest.mark.parametrize("value", [35, 200])
@pytest.mark.parametrize("position", [(0.12, 0.5), (0.88, 0.15), (0.5, 0.88)])
def test_crop_region_includes_detached_finding(side, noise, axes, value, position):
    centre = tuple(int(side * fraction) for fraction in position)
    finding = cv2.ellipse(np.zeros((side, side), np.uint8), centre, axes, 0, 0, 360, 1, cv2.FILLED)
    image = np.where(finding, np.uint8(value), create_organ_image(side, noise))
    region = compute_crop_region(image, Preprocess())
    assert finding[region].sum() == finding.sum()
    assert image[region].size < 0.7 * image.size


@pytest.mark.parametrize("noise", [0, 3, 8])
def test_crop_region_matches_version_1_without_finding(noise):
    image = create_organ_image(256, noise)
    cv2.putText(image, "R 12 AXIAL", (5, 20), cv2.FONT_HERSHEY_PLAIN, 1, 255)
    assert compute_crop_region(image, Preprocess()) == compute_crop_region(
        image, Preprocess(version=1)
    )
