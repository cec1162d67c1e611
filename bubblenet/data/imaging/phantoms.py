"""Generate synthetic head scans for the demo and the tests. They are not medical data."""

from pathlib import Path

import cv2
import numpy as np

from bubblenet.data.imaging.images import Pixels
from bubblenet.files import write_table

LESION_TYPES = ("diffuse", "ring", "solid")
IMAGE_SIDE_PX = 128


def generate_phantoms(output_directory: Path, patient_count: int, seed: int = 0) -> Path:
    """Write 5 to 9 slices per patient into class directories, and return their table's path."""
    rows = []
    for patient_index in range(patient_count):
        lesion_type = LESION_TYPES[patient_index % len(LESION_TYPES)]
        patient_id = f"phantom{seed or ''}{patient_index:04}"
        (output_directory / lesion_type).mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng([seed, patient_index])
        for slice_index, image in enumerate(_generate_slices(lesion_type, rng)):
            relative_path = f"{lesion_type}/{patient_id}_{slice_index}.png"
            (output_directory / relative_path).write_bytes(cv2.imencode(".png", image)[1].tobytes())
            rows.append((relative_path, lesion_type, patient_id))
    table_path = output_directory / "labels.csv"
    write_table(table_path, ["path", "label", "patient"], rows)
    return table_path


def _generate_slices(lesion_type: str, rng: np.random.Generator) -> list[Pixels]:
    """Slice one head with one lesion at several depths, so that the slices are correlated."""
    y, x = np.mgrid[-1 : 1 : IMAGE_SIDE_PX * 1j, -1 : 1 : IMAGE_SIDE_PX * 1j]
    head_distance = np.hypot(x / rng.uniform(0.62, 0.78), y / rng.uniform(0.76, 0.9))
    anatomy = _generate_texture(rng, 3.0)
    tissue_intensity = rng.uniform(70, 100)
    enhancement = rng.uniform(60, 120)
    centre_x, centre_y = rng.uniform(-0.3, 0.3, 2)
    radius = rng.uniform(0.15, 0.26)
    lesion_distance = np.hypot(x - centre_x, (y - centre_y) * rng.uniform(0.8, 1.25)) / radius
    slices = []
    for depth in np.linspace(-0.7, 0.7, rng.integers(5, 10)):
        boundary_noise = 1 + 0.08 * _generate_texture(rng, 5.0)
        distance = lesion_distance / np.sqrt(1 - depth**2) * boundary_noise
        lesion = {
            "solid": 1 / (1 + np.exp(np.minimum(14 * (distance - 1), 50))),
            "ring": np.exp(-(((distance - 0.9) / 0.2) ** 2)) - 0.4 * (distance < 0.65),
            "diffuse": np.exp(-(distance**2) / 2) * (0.7 + 0.35 * _generate_texture(rng, 1.5)),
        }[lesion_type]
        slice_texture = _generate_texture(rng, 2.0)
        brain = tissue_intensity + 9 * anatomy + 6 * slice_texture + enhancement * lesion
        skull = 190 * np.exp(-(((head_distance - 0.96) / 0.035) ** 2))
        image = brain * (head_distance < 0.88) + skull
        slices.append(np.clip(image + rng.normal(0, 4, image.shape), 0, 255).astype(np.uint8))
    return slices


def _generate_texture(rng: np.random.Generator, sigma_px: float) -> np.ndarray:
    texture = cv2.GaussianBlur(rng.normal(size=(IMAGE_SIDE_PX, IMAGE_SIDE_PX)), (0, 0), sigma_px)
    return texture / texture.std()
