"""Render heat maps and segmentation masks over scans, as encoded images."""

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.images import Pixels

THUMBNAIL_SIZE_PX = 200
OVERLAY_OPACITY = 0.6
OUTLINE_BGR = (255, 255, 0)  # Cyan, which the heat map's colour map does not contain.
# Indexed by the value of the label map: background, oedema, necrosis and enhancing tumour.
REGION_COLOURS_BGR = np.array([(0, 0, 0), (233, 180, 86), (0, 94, 213), (66, 228, 240)])
DISPLAY_WINDOW = (-2.5, 4)  # The normalised intensities that map to black and white.


def render_overlay_png(pixels: Pixels, heat_map: NDArray[np.float32]) -> bytes:
    """Return a PNG of `heat_map` blended over `pixels`, at the scan's resolution."""
    overlay = _blend_heat_map(_convert_to_bgr(pixels), heat_map)
    return cv2.imencode(".png", overlay)[1].tobytes()


def render_scan_with_overlay(
    pixels: Pixels, heat_map: NDArray[np.float32], mask: NDArray[np.bool_] | None
) -> bytes:
    """Return a JPEG thumbnail of the scan beside its heat map, with `mask` outlined."""
    scale = THUMBNAIL_SIZE_PX / max(heat_map.shape)
    size = [max(round(length * scale), 1) for length in heat_map.shape[::-1]]

    def resize_image(image: NDArray) -> NDArray:
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA)

    thumbnail = resize_image(_convert_to_bgr(pixels))
    overlay = _blend_heat_map(thumbnail, resize_image(heat_map))
    if mask is not None:
        resized_mask = resize_image(mask.astype(np.uint8))
        contours, _ = cv2.findContours(resized_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(overlay, contours, -1, OUTLINE_BGR)
    return cv2.imencode(".jpg", np.hstack([thumbnail, overlay]))[1].tobytes()


def render_regions(
    scan: NDArray[np.float32],
    true_labels: NDArray[np.uint8],
    predicted_labels: NDArray[np.uint8],
    spacing: list[float],
) -> bytes:
    """Return a JPEG thumbnail of one axial slice: alone, with the true and the predicted labels.

    The slice has the largest true tumour area, or the largest predicted area if there is no tumour.
    """
    reference_labels = true_labels if true_labels.any() else predicted_labels
    slice_index = np.count_nonzero(reference_labels, axis=(0, 1)).argmax()
    extents_mm = np.array(scan.shape[:2]) * spacing[:2]
    size = [max(round(THUMBNAIL_SIZE_PX * extent / extents_mm.max()), 1) for extent in extents_mm]

    def resize_slice(plane: NDArray, interpolation: int) -> NDArray:
        oriented_plane = np.ascontiguousarray(plane[::-1, ::-1].T)
        return cv2.resize(oriented_plane, size, interpolation=interpolation)

    intensities = scan[..., slice_index]
    grey_levels = np.where(intensities == 0, 0, np.interp(intensities, DISPLAY_WINDOW, (0, 255)))
    thumbnail = _convert_to_bgr(resize_slice(grey_levels.astype(np.uint8), cv2.INTER_LINEAR))
    panels = [thumbnail]
    for volume_labels in (true_labels, predicted_labels):
        labels = resize_slice(volume_labels[..., slice_index], cv2.INTER_NEAREST_EXACT)
        panels.append(_blend_colours(thumbnail, REGION_COLOURS_BGR[labels], labels > 0))
    return cv2.imencode(".jpg", np.hstack(panels))[1].tobytes()


def _convert_to_bgr(pixels: Pixels) -> NDArray:
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR if pixels.ndim == 2 else cv2.COLOR_RGB2BGR)


def _blend_heat_map(image: NDArray, heat_map: NDArray) -> NDArray:
    heat_map = heat_map.clip(0, 1)
    colours = cv2.applyColorMap((230 * heat_map).astype(np.uint8), cv2.COLORMAP_INFERNO)
    return _blend_colours(image, colours, heat_map)


def _blend_colours(image: NDArray, colours: NDArray, weights: NDArray) -> NDArray:
    alpha = OVERLAY_OPACITY * weights[..., None]
    return np.ascontiguousarray((1 - alpha) * image + alpha * colours, np.uint8)
