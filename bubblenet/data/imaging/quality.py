"""Measure the entropy, PSNR, SSIM and SNR of an image after each preprocessing step."""

import math
from dataclasses import dataclass
from itertools import chain

import cv2
import numpy as np

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.imaging.images import Pixels
from bubblenet.data.imaging.preprocess import iterate_steps

MAX_SIDE_PX = 512  # SSIM of a 4,000 px image would take seconds and gigabytes.
SSIM_WINDOW_PX = 7
HISTOGRAM_BIN_COUNT = 32


@dataclass(frozen=True)
class StepQuality:
    """The output of a preprocessing step. A metric is None if it is undefined or infinite."""

    name: str
    pixels: Pixels  # As measured: downsampled to at most `MAX_SIDE_PX`.
    entropy: float  # Bits.
    psnr: float | None = None  # Decibels.
    ssim: float | None = None
    snr: float | None = None  # Decibels.

    @property
    def mean(self) -> float:
        return float(self.pixels.mean())

    @property
    def histogram(self) -> list[int]:
        return np.histogram(self.pixels, HISTOGRAM_BIN_COUNT, (0, 256))[0].tolist()


def measure_steps(image: Pixels, settings: Preprocess) -> list[StepQuality]:
    """Measure the original image and then the output of each enabled step.

    The reference for PSNR, SSIM and SNR is the cropped image, or the original if there is no crop.
    """
    # scikit-image is imported lazily, so that an audit with cached results does not load it.
    from skimage.measure import shannon_entropy

    reference_index = 1 if settings.crop else 0
    results: list[StepQuality] = []
    for name, output in chain([("original", image)], iterate_steps(image, settings)):
        pixels = _downsample_image(output)
        entropy = abs(float(shannon_entropy(pixels)))  # A blank image would give -0.0.
        if len(results) <= reference_index:
            results.append(StepQuality(name, pixels, entropy))
            continue
        reference = results[reference_index].pixels
        signal = reference.astype(float)
        noise_power = np.mean((signal - pixels) ** 2)
        psnr = _compute_decibels(255**2, noise_power)
        snr = _compute_decibels(np.mean(signal**2), noise_power)
        ssim = _compute_ssim(reference, pixels)
        results.append(StepQuality(name, pixels, entropy, psnr, ssim, snr))
    return results


def _compute_ssim(reference: Pixels, pixels: Pixels) -> float | None:
    from skimage.metrics import structural_similarity

    if min(pixels.shape[:2]) < SSIM_WINDOW_PX:
        return None
    channel_axis = 2 if pixels.ndim == 3 else None
    return float(
        structural_similarity(
            reference, pixels, win_size=SSIM_WINDOW_PX, data_range=255, channel_axis=channel_axis
        )
    )


def _compute_decibels(signal_power: float, noise_power: float) -> float | None:
    return 10 * math.log10(signal_power / noise_power) if signal_power and noise_power else None


def _downsample_image(image: Pixels) -> Pixels:
    height, width = image.shape[:2]
    scale = min(MAX_SIDE_PX / max(height, width), 1)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
