import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.imaging.quality import measure_steps

COMPLEMENT = Preprocess(crop=False, complement=True)
SIDES = st.integers(1, 12)


def test_measure_steps_matches_closed_form_values():
    original, complement = measure_steps(np.array([[100, 155]], np.uint8), COMPLEMENT)
    assert (original.name, original.entropy, original.psnr) == ("original", 1, None)
    assert complement.psnr == pytest.approx(20 * math.log10(255 / 55))
    assert complement.snr == pytest.approx(10 * math.log10((100**2 + 155**2) / 2 / 55**2))
    assert original.mean == 127.5
    assert np.flatnonzero(original.histogram).tolist() == [12, 19]
    assert complement.ssim is None  # The image is smaller than the SSIM window.


@pytest.mark.parametrize("channels", [(), (3,)])
def test_measure_steps_uses_cropped_image_as_reference(channels):
    image = np.zeros((90, 90, *channels), np.uint8)
    image[20:70, 20:70] = np.random.default_rng(0).integers(80, 160, (50, 50, *channels))
    original, crop, _, last_step = measure_steps(image, Preprocess(clahe=True, bilateral=True))
    assert crop.entropy > original.entropy
    assert (crop.psnr, crop.ssim, crop.snr) == (None, None, None)
    pair = (crop.pixels, last_step.pixels)
    axis = 2 if channels else None
    assert last_step.psnr == pytest.approx(peak_signal_noise_ratio(*pair))
    assert last_step.ssim == pytest.approx(structural_similarity(*pair, channel_axis=axis))


def test_measure_steps_omits_ratios_for_unchanged_image():
    last_step = measure_steps(np.full((9, 9), 90, np.uint8), Preprocess(bilateral=True))[-1]
    assert (last_step.entropy, last_step.psnr, last_step.ssim, last_step.snr) == (0, None, 1, None)


def test_measure_steps_omits_snr_for_zero_signal():
    last_step = measure_steps(np.zeros((9, 9), np.uint8), COMPLEMENT)[-1]
    assert (last_step.psnr, last_step.snr) == (0, None)


@pytest.mark.parametrize(
    ("shape", "expected_shape"), [((1000, 4000), (128, 512)), ((4000, 1), (512, 1))]
)
def test_measure_steps_downsamples_large_image(shape, expected_shape):
    steps = measure_steps(np.zeros(shape, np.uint8), COMPLEMENT)
    assert [step.pixels.shape for step in steps] == [expected_shape, expected_shape]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(arrays(np.uint8, st.tuples(SIDES, SIDES) | st.tuples(SIDES, SIDES, st.just(3))))
def test_measure_steps_returns_json_compliant_values(image):
    settings = Preprocess(crop="extreme_points", sharpen=True, complement=True, equalise=True)
    steps = measure_steps(image, settings)
    rows = [[step.entropy, step.psnr, step.ssim, step.snr] for step in steps]
    assert json.loads(json.dumps(rows, allow_nan=False)) == rows
    assert all(0 <= step.entropy <= 8 for step in steps)


def test_quality_module_imports_scikit_image_lazily():
    code = "import sys, bubblenet.data.imaging.quality; sys.exit('skimage' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
