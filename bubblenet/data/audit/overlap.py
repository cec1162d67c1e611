"""Detection of a model's training images from hashes that cannot be inverted into the images.

A sketch is a 256-bit SimHash (Charikar, 2002): the signs of random projections of an image's fine
texture. Duplicates agree in most bits, and unrelated images in about half.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from bubblenet.data.audit.appearance import AppearanceProfile
from bubblenet.data.audit.hamming import compute_nearest_distances, count_differing_bits
from bubblenet.data.imaging.images import Pixels

SKETCH_BITS = 256
TEXTURE_SIZE = 64  # Pixels per side.
# SARTAJ's duplicates of Figshare slices differ in under 20 bits, and other patients in 60 or more.
MAX_DIFFERING_BITS = 44
# Images that share a scanner's on-screen frame all have small distances. A duplicate must therefore
# also be much closer to its original than to the training image at a rank within these bounds.
MIN_BACKGROUND_RANK = 8
MAX_BACKGROUND_RANK = 40
BACKGROUND_MARGIN_BITS = 8
CONTRAST_FLOOR = 0.5  # In grey levels. It keeps normalisation from amplifying flat regions.
ROUNDING_MARGIN = 2e-3  # Over ten times the largest float32 error of a projection.
SKETCH_BATCH_SIZE = 32
VIEW_COUNT = 8  # The original orientation, and its seven reflections and 90-degree rotations.


class TrainingFingerprints(BaseModel):
    """Hashes of a model's training images, sorted so that their order reveals nothing."""

    digests: list[str] = []  # Digests of the exact pixels.
    sketches: list[str] = []
    studies: list[str] = []  # Digests of study UIDs.
    appearance: AppearanceProfile | None = None

    @classmethod
    def from_hashes(cls, digests: Iterable[str], sketches: Iterable[str]) -> "TrainingFingerprints":
        return cls(digests=sorted(set(digests)), sketches=sorted(set(sketches) - {""}))

    def match_images(
        self, digests: Sequence[str], sketches: Sequence[str], threads: int = 1
    ) -> NDArray[np.bool_]:
        """Return whether each image is a training image or a near duplicate of one.

        `sketches` must have been computed with `all_views=True`.
        """
        training_digests = set(self.digests)
        is_match = np.array([digest in training_digests for digest in digests], bool)
        has_sketch = np.array([bool(sketch) for sketch in sketches], bool)
        query_indices = np.flatnonzero(~is_match & has_sketch)
        queries = _parse_sketches([sketches[index] for index in query_indices.tolist()])
        codes = _parse_sketches(self.sketches)
        is_view_match = compute_nearest_distances(queries, codes, threads) <= MAX_DIFFERING_BITS
        for index in np.flatnonzero(is_view_match):
            is_view_match[index] = _is_distinctive_match(queries[index], codes)
        is_match[query_indices] = is_view_match.reshape(-1, VIEW_COUNT).any(1)
        return is_match


def compute_sketches(thumbnails: Sequence[Pixels], all_views: bool = False) -> list[str]:
    """Return each thumbnail's sketch in hexadecimal, or "" for a blank thumbnail.

    With `all_views`, the sketches of the seven other orientations are appended to each string.
    Pass SKETCH_BATCH_SIZE thumbnails at a time, for an efficient matrix product.
    """
    textures = np.array([_compute_texture(thumbnail) for thumbnail in thumbnails])
    projections = _project_views(_stack_views(textures) if all_views else textures[:, None])
    # BLAS rounding depends on the matrix shape. Bundles store the signs from the product of one
    # image's eight views, so a projection that is close to zero is recomputed in that shape.
    view_count = projections.shape[1]
    for index in np.flatnonzero((np.abs(projections) < ROUNDING_MARGIN).any((1, 2))):
        projections[index] = _project_views(_stack_views(textures[[index]]))[0, :view_count]
    codes = np.packbits(projections > 0).reshape(len(thumbnails), -1)
    return [
        code.tobytes().hex() if thumbnail.any() else ""
        for code, thumbnail in zip(codes, thumbnails, strict=True)
    ]


def _is_distinctive_match(query: NDArray[np.uint8], codes: NDArray[np.uint8]) -> bool:
    rank = min(len(codes) // 2, MAX_BACKGROUND_RANK)
    if rank < MIN_BACKGROUND_RANK:
        return True
    distances = count_differing_bits(codes, query[None])
    nearest_distance, background_distance = np.partition(distances, [0, rank])[[0, rank]].tolist()
    return nearest_distance <= max(background_distance - BACKGROUND_MARGIN_BITS, 0) / 2


def _compute_texture(thumbnail: Pixels) -> NDArray[np.float32]:
    shape = TEXTURE_SIZE, TEXTURE_SIZE
    image = cv2.resize(thumbnail.astype(np.float32), shape, interpolation=cv2.INTER_AREA)
    detail = cv2.GaussianBlur(image, (0, 0), 0.8) - cv2.GaussianBlur(image, (0, 0), 1.6)
    # Local contrast normalisation keeps the outline, which all heads share, from dominating.
    return detail / np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 2.0) + CONTRAST_FLOOR**2)


def _stack_views(textures: NDArray[np.float32]) -> NDArray[np.float32]:
    views = [
        np.rot90(reflection, rotation_count, (1, 2))
        for reflection in (textures, textures[:, ::-1])
        for rotation_count in range(4)
    ]
    return np.stack(views, 1)


def _project_views(views: NDArray[np.float32]) -> NDArray[np.float32]:
    """Map (images, views, TEXTURE_SIZE, TEXTURE_SIZE) to (images, views, SKETCH_BITS)."""
    projections = views.reshape(-1, TEXTURE_SIZE**2) @ _get_projection_matrix().T
    return projections.reshape(len(views), -1, SKETCH_BITS)


def _parse_sketches(sketches: Sequence[str]) -> NDArray[np.uint8]:
    return np.frombuffer(bytes.fromhex("".join(sketches)), np.uint8).reshape(-1, SKETCH_BITS // 8)


@cache
def _get_projection_matrix() -> NDArray[np.float32]:
    # Stored bundles depend on this matrix. It is derived from a hash function, because the output
    # of numpy's random generators may change between releases.
    random_bytes = b"".join(
        hashlib.shake_128(bytes([bit])).digest(TEXTURE_SIZE**2 // 8) for bit in range(SKETCH_BITS)
    )
    bits = np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(SKETCH_BITS, -1)
    return bits.astype(np.float32) * np.float32(2) - np.float32(1)
