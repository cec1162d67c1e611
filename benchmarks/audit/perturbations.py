"""Random perturbations that create near duplicates, as redistribution of a data set does."""

import cv2
import numpy as np


def compress_jpeg(image, rng):
    quality = int(rng.integers(30, 90))
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], -1)


def resize_image(image, rng):
    x_scale = rng.uniform(0.25, 1.5)
    y_scale = x_scale * rng.choice([1, rng.uniform(0.75, 1.3)])
    interpolation = rng.choice([cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC])
    return cv2.resize(image, None, fx=x_scale, fy=y_scale, interpolation=int(interpolation))


def pad_image(image, rng):
    margins = (rng.uniform(0, 0.3, 4) * len(image)).astype(int).tolist()
    intensity = int(rng.choice([0, 0, 128, 255]))
    return cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT, value=[intensity] * 3)


def crop_image(image, rng):
    top, bottom = (rng.uniform(0, 0.2, 2) * image.shape[0]).astype(int)
    left, right = (rng.uniform(0, 0.2, 2) * image.shape[1]).astype(int)
    return image[top : image.shape[0] - bottom, left : image.shape[1] - right]


def flip_image(image, rng):
    return cv2.flip(image, int(rng.integers(2)))


def rotate_by_right_angle(image, rng):
    return np.ascontiguousarray(np.rot90(image, rng.integers(1, 4)))


def adjust_brightness(image, rng):
    """Apply a gain, an offset or a gamma curve."""
    intensities = np.arange(256.0)
    lookup_tables = [
        intensities * rng.uniform(0.6, 1.6),
        intensities + rng.uniform(10, 60),
        255 * (intensities / 255) ** rng.uniform(0.6, 1.5),
    ]
    lookup_table = lookup_tables[rng.integers(len(lookup_tables))]
    return np.clip(lookup_table, 0, 255).round().astype(np.uint8)[image]


def rotate_by_small_angle(image, rng):
    height, width = image.shape[:2]
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-30, 30), 1)
    return cv2.warpAffine(image, rotation, (width, height))


COMPOSABLE_PERTURBATIONS = [
    crop_image,
    pad_image,
    flip_image,
    rotate_by_right_angle,
    resize_image,
    adjust_brightness,
    compress_jpeg,
]


def apply_three_perturbations(image, rng):
    for index in sorted(rng.choice(len(COMPOSABLE_PERTURBATIONS), 3, replace=False)):
        image = COMPOSABLE_PERTURBATIONS[index](image, rng)
    return image


PERTURBATIONS = [*COMPOSABLE_PERTURBATIONS, apply_three_perturbations, rotate_by_small_angle]
